"""`diffperf explain`: what each design parameter is worth."""

from pathlib import Path
from typing import Annotated, Any

import typer

from diffperf.cli.cache import use_compilation_cache
from diffperf.cli.common import (
    JsonFlag,
    SetOption,
    apply_settings,
    open_hardware,
    print_json,
    print_table,
    require_finite,
)
from diffperf.cli.studies import StudyHardwareOption, names_study, open_study
from diffperf.errors import unknown
from diffperf.units import format_quantity

_NEGLIGIBLE = 5e-4
"""An elasticity below this prints as 0.000."""


def command(
    workload: Annotated[
        list[str],
        typer.Argument(
            metavar="STUDY.toml | OP NAME=VALUE...",
            help="A study file, or one workload: 'gemm m=4096 n=4096 k=4096', or "
            "'llm model=llama-3-70b phase=decode batch=32 tp=8'.",
        ),
    ],
    hardware: StudyHardwareOption = None,
    settings: SetOption = None,
    by: Annotated[str, typer.Option(help="Rank by time, energy, area or cost.")] = "time",
    top: Annotated[int, typer.Option(min=1, help="Parameters to print and draw.")] = 15,
    fitted: Annotated[
        bool, typer.Option("--fitted", help="Include the parameters that calibration sets.")
    ] = False,
    smooth: Annotated[bool, typer.Option("--smooth", help="Use the smooth simulator.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the chart to a .png, .svg or .pdf.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank the design parameters by their effect on time, energy, area and cost.

    With each slope comes the result of a real step of +10%.
    """
    from diffperf.design import specs
    from diffperf.design.metrics import format_metric, format_value
    from diffperf.design.mix import Mix
    from diffperf.design.sensitivities import FIGURES, STEP, sensitivities
    from diffperf.hardware.area import MM2
    from diffperf.report.figures import check_figure_path, save_figure

    if (by := by.strip().lower()) not in FIGURES:
        raise unknown("figure for --by", by, FIGURES)
    if plot:
        check_figure_path(plot)
    use_compilation_cache()
    if names_study(workload):
        study = open_study(Path(workload[0]), hardware, settings)
        design, mix = study.hardware, study.weighted_mix()
    else:
        unchanged = open_hardware(hardware or "h100", None)
        design = apply_settings(unchanged, settings)
        mix = Mix.of(specs.build_workload(specs.parse_words(workload), hardware=unchanged))

    found = sensitivities(design, mix, fitted=fitted, smooth=smooth)
    rows = found.rows(by)
    time, energy, area, cost = (float(found.totals[figure]) for figure in FIGURES)
    require_finite([time, energy], design)
    title = (
        f"{design.name}: {format_quantity(time, 's')}, {format_quantity(energy, 'J')}, "
        f"{area / MM2:.0f} mm2, {format_metric('cost', cost)}"
    )

    def matters(row: dict[str, Any], figure: str) -> bool:
        return max(abs(row[figure]), abs(row["step"][figure]) / STEP) >= _NEGLIGIBLE

    shown = [row for row in rows if matters(row, "time") or matters(row, by)][:top]
    if plot:
        from diffperf.report.design import plot_sensitivities

        save_figure(plot_sensitivities(shown, title), plot)
    if as_json:
        totals = {"time_s": time, "energy_j": energy, "area_mm2": area / MM2, "cost_usd": cost}
        totals |= {f"{name}_s": float(found.totals[name]) for name in found.serving}
        print_json({"hardware": design.name, **totals, "elasticities": rows})
        return
    lines = []
    for row in shown:
        path, step = row["parameter"], row["step"]
        slopes, changes = [f"{row[x]:+.3f}" for x in FIGURES], [f"{step[x]:+.1%}" for x in FIGURES]
        served = [f"{row[x]:+.3f}" for x in found.serving]
        lines.append([path, format_value(path, row["value"]), *slopes, *served])
        lines.append(["  a step to", format_value(path, step["value"]), *changes])
    title += "\nThe % change for 1% more of a parameter, then the result of a real step"
    print_table(["parameter", "value", *FIGURES, *found.serving], lines, title)
