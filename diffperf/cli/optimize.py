"""`diffperf optimize`: the best buildable design within a study's limits."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffperf.cli.cache import use_compilation_cache
from diffperf.cli.common import JsonFlag, SetOption, note, print_json, print_table, progress_bar
from diffperf.cli.studies import ReportOption, StudyArgument, StudyHardwareOption, open_study
from diffperf.files import check_outputs

if TYPE_CHECKING:
    from diffperf.design.search import Optimum


def command(
    study_file: StudyArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the design as a hardware file (.toml or .json)."),
    ] = None,
    report: ReportOption = None,
    hardware: StudyHardwareOption = None,
    settings: SetOption = None,
    seed: Annotated[int | None, typer.Option(help="Use this seed in place of the study's.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the best buildable design within a study's limits."""
    from diffperf.hardware.files import save_hardware
    from diffperf.report import design as tables

    check_outputs(out, report)
    use_compilation_cache()
    study = open_study(study_file, hardware, settings)
    with progress_bar("Optimising") as progress:
        best = study.optimize(progress=progress, **({} if seed is None else {"seed": seed}))
    if out:
        save_hardware(best.hardware, out)
        note(f"Wrote {out}")
    if report:
        from diffperf.report.explorer.optimum import study_optimum_page

        study_optimum_page(best, study).write(report)
        note(f"Wrote {report}")

    if as_json:
        print_json(
            {
                "study": study.name,
                "objective": best.objective,
                **_design(best),
                "baseline": _with_units(best.baseline),
                "limits": _with_units(best.limits),
                "calls": best.calls,
                "pareto": best.pareto,
                "front": [_design(point) for point in best.front],
                "out": out and str(out),
            }
        )
        return
    print_table(*tables.metric_table(best), f"{study.name}: the least {best.objective}")
    print_table(*tables.parameter_table(best, study.hardware), "\nDesign")
    if best.front:
        print_table(*tables.front_table(best), f"\nPareto front against {best.pareto}")


def _design(design: "Optimum") -> dict[str, Any]:
    metrics = _with_units(design.metrics)
    chosen = {"parameters": design.values, "derived": design.derived}
    return {**chosen, "metrics": metrics, "warnings": design.warnings}


def _with_units(metrics: dict[str, float]) -> dict[str, float]:
    from diffperf.design.metrics import COLUMNS

    return {COLUMNS[name][0]: value / COLUMNS[name][1] for name, value in metrics.items()}
