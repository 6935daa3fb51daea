"""`diffperf compare`: is the upgrade worth it?"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffperf.cli.cache import use_compilation_cache
from diffperf.cli.common import (
    JsonFlag,
    SetOption,
    apply_settings,
    note,
    note_fit,
    print_json,
    print_table,
    say,
)
from diffperf.errors import InputError
from diffperf.units import format_quantity, parse_quantity

if TYPE_CHECKING:
    from diffperf.analytic.comparison import AcceleratorComparison, SimulatedComparison


def command(
    baseline: Annotated[str, typer.Argument(help="A catalogue name or a hardware file.")],
    candidate: Annotated[
        str, typer.Argument(help="The GPU to compare with it. --set changes this one.")
    ],
    workload: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP NAME=VALUE...]",
            help="A workload to simulate on both: 'gemm m=4096 n=4096 k=4096', or "
            "'llm model=llama-3-8b phase=decode batch=32'.",
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(help="Precision of both peaks and of the workload.  [default: fp16]"),
    ] = None,
    hours: Annotated[
        str | None,
        typer.Option(
            metavar="NUMBER", help="Convert these device hours on the baseline to the candidate."
        ),
    ] = None,
    settings: SetOption = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the workload's roofline to a .png, .svg or .pdf."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two GPUs by their datasheets, and on a workload."""
    import jax

    from diffperf.analytic.comparison import AcceleratorComparison
    from diffperf.design import specs
    from diffperf.hardware.files import load_hardware
    from diffperf.report.analytic import plot_roofline
    from diffperf.report.figures import check_figure_path, save_figure

    if plot and not workload:
        raise InputError("--plot draws a workload; add one, such as: gemm m=4096 n=4096 k=4096")
    if plot:
        check_figure_path(plot)
    arguments = specs.parse_words(workload) if workload else {}
    device_hours = None if hours is None else parse_quantity(hours, "", "--hours")

    def compare() -> AcceleratorComparison:
        gpus = load_hardware(baseline), apply_settings(load_hardware(candidate), settings)
        return AcceleratorComparison(*gpus, precision or arguments.get("dtype"), device_hours)

    # The datasheets are read in float64, so that every printed digit is right. The simulation
    # below loads the GPUs again at the default precision.
    with jax.enable_x64(True):
        document, rows = _datasheets(compare())
    explanation = ""
    if arguments:
        use_compilation_cache()
        comparison = compare()
        note_fit(comparison.baseline)
        note_fit(comparison.candidate)
        if "dtype" in specs.arguments_of(arguments):
            arguments.setdefault("dtype", comparison.dtype)
        work = specs.build_workload(arguments, hardware=comparison.baseline)
        run = jax.device_get(comparison.simulate(work))
        document["simulated"], more = _simulated(run, device_hours)
        rows, explanation = rows + more, document["simulated"]["explanation"]
        for role in ("baseline", "candidate"):
            if not getattr(getattr(run, role), "fits", True):
                note(f"warning: the model does not fit in the memory of {document[role]}")
        if plot:
            save_figure(plot_roofline(work, comparison.baseline, comparison.candidate), plot)
    if as_json:
        print_json(document)
        return
    print_table(["", document["baseline"], document["candidate"], "ratio"], rows)
    if explanation:
        say(f"\n{explanation}")


def _row(label: str, before: Any, after: Any, unit: str) -> list[str]:
    values = float(before), float(after)
    cells = [format_quantity(x, unit) if unit else f"{x:,.3f}" for x in values]
    return [label, *cells, f"{values[1] / values[0]:.4f}" if values[0] else ""]


def _datasheets(comparison: "AcceleratorComparison") -> tuple[dict[str, Any], list[list[str]]]:
    gpus, dtype = (comparison.baseline, comparison.candidate), comparison.dtype
    names = ["peak_ratio", "tdp_ratio", "efficiency_ratio"]
    names += ["baseline_device_hours", "candidate_device_hours"]
    values = {name: getattr(comparison, name) for name in names}
    document: dict[str, Any] = {"baseline": gpus[0].name, "candidate": gpus[1].name}
    document["precision"] = dtype
    document |= {name: None if x is None else float(x) for name, x in values.items()}
    peaks, tdps = [gpu.peak(dtype) for gpu in gpus], [gpu.power.tdp for gpu in gpus]
    rows = [
        _row(f"dense {dtype} peak", peaks[0], peaks[1], "FLOP/s"),
        _row("TDP", tdps[0], tdps[1], "W"),
        _row("peak over TDP", peaks[0] / tdps[0], peaks[1] / tdps[1], "FLOP/J"),
    ]
    if (hours := document["baseline_device_hours"]) is not None:
        rows.append(_row("device hours at peak", hours, document["candidate_device_hours"], ""))
    return document, rows


def _simulated(
    run: "SimulatedComparison", hours: float | None
) -> tuple[dict[str, Any], list[list[str]]]:
    explanation = run.explain()
    document = {
        "speedup": run.speedup,
        "energy_ratio": run.energy_ratio,
        "baseline_time_s": run.baseline.time,
        "candidate_time_s": run.candidate.time,
        "baseline_energy_j": run.baseline.energy,
        "candidate_energy_j": run.candidate.energy,
        "candidate_device_hours": None if hours is None else hours / run.speedup,
        "shortfall": run.shortfall,
        "explanation": explanation,
    }
    rows = [
        _row("simulated time", run.baseline.time, run.candidate.time, "s"),
        _row("simulated energy", run.baseline.energy, run.candidate.energy, "J"),
    ]
    if hours is not None:
        rows.append(_row("simulated device hours", hours, hours / run.speedup, ""))
    return document, rows
