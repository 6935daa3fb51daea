"""`diffperf amdahl`: how much of a chip to specialise."""

import math
from pathlib import Path
from typing import Annotated

import typer

from diffperf.cli.cache import use_compilation_cache
from diffperf.cli.common import (
    HardwareOption,
    JsonFlag,
    SetOption,
    open_hardware,
    print_json,
    print_table,
    require_finite,
)
from diffperf.errors import InputError

_LABELS = {
    "scalable_fraction": "scalable fraction S",
    "efficiency_ratio": "efficiency ratio R",
    "allocation": "optimal allocation x*",
    "speedup": "speedup at x*",
    "critical_fraction": "critical fraction 1 - 1/R",
    "critical_ratio": "critical ratio 1/(1 - S)",
    "given_allocation": "allocation x",
    "given_speedup": "speedup at x",
    "classical_speedup": "Amdahl's speedup",
    "gustafson_speedup": "Gustafson's speedup",
}


def command(
    workload: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP NAME=VALUE...]",
            help="A workload to estimate S and R from: 'gemm m=4096 n=4096 k=4096', or "
            "'llm model=llama-3-8b phase=prefill'.",
        ),
    ] = None,
    scalable_fraction: Annotated[
        float | None, typer.Option(help="S: the share of work that needs programmable hardware.")
    ] = None,
    efficiency_ratio: Annotated[
        float | None, typer.Option(help="R: how many times more efficient specialised hardware is.")
    ] = None,
    allocation: Annotated[
        float | None, typer.Option(help="x: also give the speedup with this share specialised.")
    ] = None,
    parallel_fraction: Annotated[
        float | None,
        typer.Option(help="The parallel share of the work, for Amdahl's and Gustafson's laws."),
    ] = None,
    processors: Annotated[
        float | None, typer.Option(help="The processors for those laws; needs --parallel-fraction.")
    ] = None,
    hardware: HardwareOption = "h100",
    settings: SetOption = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the phase diagram to a .png, .svg or .pdf."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the best share of resources for specialised hardware."""
    import jax

    from diffperf.analytic import amdahl
    from diffperf.design import specs
    from diffperf.report.analytic import plot_phase_diagram
    from diffperf.report.figures import check_figure_path, save_figure
    from diffperf.simulation import simulate

    if plot:
        check_figure_path(plot)
    if (parallel_fraction is None) != (processors is None):
        raise InputError("give --parallel-fraction and --processors together")
    s, r = scalable_fraction, efficiency_ratio
    if workload:
        if s is not None or r is not None:
            raise InputError("S and R are estimated from the workload; drop it or drop the options")
        use_compilation_cache()
        work = specs.build_workload(specs.parse_words(workload))
        gpu = open_hardware(hardware, settings)
        require_finite(simulate(gpu, work).time, gpu)
        found = amdahl.estimate(gpu, work)
        s, r = float(found.scalable_fraction), float(found.efficiency_ratio)
        allocation = float(found.present_allocation) if allocation is None else allocation
    elif settings or hardware != "h100":
        raise InputError("--hardware and --set apply to a workload; add one, or drop them")

    document: dict[str, float] = {}
    with jax.enable_x64(True):  # So that every printed digit is right.
        if s is not None and r is not None:
            document |= _allocation_form(s, r, allocation)
        elif any(x is not None for x in (s, r, allocation)) or (processors is None and not plot):
            raise InputError("give --scalable-fraction and --efficiency-ratio, or a workload")
        if parallel_fraction is not None and processors is not None:
            document["classical_speedup"] = float(amdahl.classical(parallel_fraction, processors))
            document["gustafson_speedup"] = float(amdahl.gustafson(parallel_fraction, processors))
    if plot:
        points = {} if s is None or r is None else {f"S = {s:.3g}, R = {r:.3g}": (s, r)}
        save_figure(plot_phase_diagram(points), plot)
    if as_json:
        print_json(document)
    elif document:
        shown = {name: f"{x:.6g}" if math.isfinite(x) else "none" for name, x in document.items()}
        print_table(["", ""], [[_LABELS[name], text] for name, text in shown.items()])
        if document.get("allocation") == 0:
            typer.echo("Specialise nothing: R is not above the critical ratio.")


def _allocation_form(s: float, r: float, x: float | None) -> dict[str, float]:
    from diffperf.analytic import amdahl

    figures = {
        "scalable_fraction": s,
        "efficiency_ratio": r,
        "allocation": float(amdahl.optimal_allocation(s, r)),
        "speedup": float(amdahl.optimal_speedup(s, r)),
        "critical_fraction": float(amdahl.critical_fraction(r)),
        "critical_ratio": float(amdahl.critical_ratio(s)),
    }
    if x is not None:
        figures |= {"given_allocation": x, "given_speedup": float(1 / amdahl.time(x, s, r))}
    return figures
