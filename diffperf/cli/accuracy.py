"""What `calibrate` and `validate` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from diffperf.cli.common import print_table
from diffperf.files import check_outputs
from diffperf.report.wording import format_correlation

if TYPE_CHECKING:
    from diffperf.fit.validate import Validation

TablesArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[TABLE]...",
        help="Measurements in any format that `import` reads. Default: the bundled ones.",
    ),
]
PlotOption = Annotated[Path | None, typer.Option(help="Plot predicted against measured time.")]
ReportOption = Annotated[Path | None, typer.Option(help="Write a self-contained HTML report.")]


def check_plot_and_outputs(plot: Path | None, *others: Path | None) -> None:
    """Refuse an output path before the work starts."""
    check_outputs(plot, *others)
    if plot:
        from diffperf.report.figures import check_figure_path

        check_figure_path(plot)


def print_accuracy(validation: "Validation", title: str) -> None:
    rows = [
        [
            family,
            f"{figures.rows:,}",
            *(f"{error:.1%}" for error in (figures.mape, figures.median_ape, figures.p95_ape)),
            format_correlation(figures.pearson_r),
            format_correlation(figures.log_pearson_r),
            f"{validation.roofline[family].mape:.1%}",
        ]
        for family, figures in validation.by_family.items()
    ]
    print_table(["Family", "Rows", "Mean", "Median", "95th", "r", "log r", "Roofline"], rows, title)
    typer.echo("Errors are of time. Roofline is a fitted roofline's mean error on the same rows.")
