"""`diffperf calibrate`: fit the simulator to measurements."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from diffperf.cli.accuracy import (
    PlotOption,
    ReportOption,
    TablesArgument,
    check_plot_and_outputs,
    print_accuracy,
)
from diffperf.cli.common import (
    HardwareOption,
    JsonFlag,
    SetOption,
    note,
    open_hardware,
    print_json,
    progress_bar,
    say,
)
from diffperf.cli.tables import PoolFlag, Reading, open_tables, reads_tables
from diffperf.errors import DiffperfWarning, InputError

if TYPE_CHECKING:
    from diffperf.fit.calibrate import Calibration
    from diffperf.fit.validate import Validation

_POOR = 0.15
"""A mean error above this is several times what the model reaches on sound measurements."""


@reads_tables
def command(
    tables: TablesArgument = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the fitted hardware: .json or .toml.")
    ] = None,
    hardware: HardwareOption = "h100",
    settings: SetOption = None,
    fit: Annotated[
        list[str] | None,
        typer.Option(metavar="PARAMETER", help="Fit only this parameter. Repeatable."),
    ] = None,
    steps: Annotated[int, typer.Option(help="Adam steps.")] = 600,
    seed: Annotated[
        int, typer.Option(help="Seed of the minibatches. It does not change the held-out rows.")
    ] = 0,
    holdout: Annotated[
        float, typer.Option(help="The share of the groups of rows to hold out for scoring.")
    ] = 0.2,
    plot: PlotOption = None,
    report: ReportOption = None,
    pool: PoolFlag = False,
    as_json: JsonFlag = False,
    *,
    reading: Reading,
) -> None:
    """Fit the simulator to measurements, and print its held-out accuracy."""
    from diffperf.fit.calibrate import calibrate
    from diffperf.fit.validate import score
    from diffperf.hardware.files import save_hardware

    check_plot_and_outputs(plot, out, report)
    if plot and not holdout:
        raise InputError("--plot shows the held-out rows; raise --holdout above 0")
    start = open_hardware(hardware, settings)
    table = open_tables(tables, reading, need_time=True) if tables else None
    with progress_bar("Calibrating") as progress:
        calibration = calibrate(
            table,
            start,
            parameters=fit,
            steps=steps,
            seed=seed,
            holdout=holdout,
            pool=pool,
            progress=progress,
        )
    if out:
        save_hardware(calibration.hardware, out)
        note(f"Wrote {out}; use it with --hardware {out}")
    if plot or report:
        from diffperf.report.calibration import write_report
        from diffperf.report.correlation import plot_correlation

        if plot and calibration.held_out:
            plot_correlation(calibration.held_out, plot)
        if report:
            write_report(calibration, report)
    # With no rows held out, the fitted rows still show whether the model can follow them.
    rows = calibration.training
    accuracy = calibration.held_out or score(calibration.hardware, rows, rows)
    _warn_if_poor(accuracy)
    if as_json:
        print_json(calibration.to_dict())
    else:
        _print(calibration, accuracy)


def _warn_if_poor(accuracy: "Validation") -> None:
    for family, figures in accuracy.by_family.items():
        error, roofline = figures.mape, accuracy.roofline[family].mape
        verdicts = []
        if error > _POOR:
            verdicts.append("poor")
        if error >= roofline:
            verdicts.append("no better than a roofline")
        if verdicts:
            warnings.warn(
                f"the {family} fit is {' and '.join(verdicts)}: its times are off by {error:.1%} "
                f"on average, and a roofline's by {roofline:.1%}. Check --hardware and the time's "
                "unit, or measure more shapes",
                DiffperfWarning,
                stacklevel=2,
            )


def _print(calibration: "Calibration", accuracy: "Validation") -> None:
    from diffperf.measurements.readers.skipped import counted

    summary, overall = calibration.to_dict(), accuracy.overall
    rows = "that the fit never saw" if calibration.held_out else "that it was fitted to"
    roofline = accuracy.to_dict()["roofline"]["overall"]["mape"]
    say(
        f"The fitted model's times are off by {overall.mape:.1%} on average, on "
        f"{counted(overall.rows, 'row')} {rows}.\nA roofline, which knows only peak arithmetic "
        f"and memory bandwidth, is off by {roofline:.1%}.\n"
    )
    print_accuracy(
        accuracy, f"Accuracy on {'held-out groups' if calibration.held_out else 'the fitted rows'}"
    )
    say(f"\nFitted {len(calibration.parameters)} parameters to {len(calibration.training):,} rows.")
    picked = [f"{path}={value:g}" for path, value in calibration.choices.items()]
    lists = [
        ("Your library's tiles differ from ours", picked),
        ("Pushed to the edge of their range", summary["at_bound"]),
        ("Not settled by the rows", summary["unidentified"]),
        *(("The rows cannot tell apart", names) for names in calibration.confounded),
    ]
    for label, names in lists:
        if names:
            say(f"{label}: {', '.join(names)}")
