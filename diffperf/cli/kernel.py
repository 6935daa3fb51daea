"""`diffperf kernel`: simulate one kernel or collective."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffperf.cli.accuracy import check_plot_and_outputs
from diffperf.cli.cache import use_compilation_cache
from diffperf.cli.common import (
    JsonFlag,
    SetOption,
    apply_settings,
    note,
    open_hardware,
    print_json,
    print_table,
    require_finite,
    say,
)
from diffperf.cli.studies import StudyHardwareOption, names_study, open_study
from diffperf.errors import InputError, unknown
from diffperf.report.causes import MEANINGS
from diffperf.report.wording import LEAST_SHOWN_SHARE
from diffperf.units import format_quantity

if TYPE_CHECKING:
    from diffperf.hardware.model import Hardware
    from diffperf.workload import Workload


def command(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="OP NAME=VALUE... | STUDY.toml",
            help="As in: gemm m=4096 n=4096 k=4096, or kernel profile=FILE. Or a study file "
            "with one kernel, which may be your own.",
        ),
    ],
    hardware: StudyHardwareOption = None,
    settings: SetOption = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Write one SM's engines as a trace for Perfetto."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw one SM's engines to a .png, .svg or .pdf."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Simulate one kernel or collective: its time, its stalls, its counters and its mapping.

    With --set, it also gives the speedup over the unchanged hardware, with a 90% interval.
    """
    import jax
    import numpy as np

    from diffperf.fit.domain import trust_in
    from diffperf.fit.speedup import Speedup, speedup
    from diffperf.report.chrome import save_trace
    from diffperf.report.engines import plot_engines
    from diffperf.report.figures import save_figure
    from diffperf.simulation import simulate

    check_plot_and_outputs(plot, trace)
    name, work, baseline, timed_on = _open(words, hardware)
    gpu = apply_settings(baseline, settings)
    result = jax.device_get(simulate(gpu, work))
    require_finite(result.time, gpu)
    low, high, outside = trust_in(gpu, work)
    if timed_on:  # A measured time is as sure as the ratio that carries it.
        carried = speedup(timed_on, gpu, work)
        low, high = np.log([carried.low, carried.high]) - np.log(carried.ratio)
    instant = not result.time  # A collective on one GPU has nothing to send.
    answer: dict[str, Any] = {
        "time_s": result.time,
        "low_s": result.time * np.exp(low),
        "high_s": result.time * np.exp(high),
        "outside": outside,
        "cycles": result.cycles,
        "energy_j": result.energy,
        "power_w": 0.0 if instant else result.power,
        "flops": result.flops,
        "bottleneck": result.bottleneck,
        "stalls": result.stalls,
        "mapping": result.mapping,
    }
    if result.counters:
        answer |= {"counters": result.counters, "occupancy_limit": result.occupancy_limit}
    if trace:
        save_trace(work, trace, gpu)  # type: ignore[arg-type]
    if plot:
        save_figure(plot_engines(work, gpu), plot)  # type: ignore[arg-type]
    if settings:
        try:
            gain = Speedup(*np.ones(3)) if instant else speedup(baseline, gpu, work)
            answer["speedup"] = gain._asdict()
        except InputError as error:
            note(f"note: there is no speedup to give, since without the changes {error}")
    if as_json:
        print_json(answer)
    elif instant:
        say("On one GPU, a collective has nothing to send and takes no time.")
    else:
        _print(answer, name, gpu.name)


def _open(
    words: list[str], hardware: str | None
) -> tuple[str, "Workload", "Hardware", "Hardware | None"]:
    """The name of the work, the work, the GPU before any --set, and the GPU on which the command
    line says that it was timed, if any."""
    from diffperf.design.specs import build_workload, parse_words
    from diffperf.hardware.files import load_hardware
    from diffperf.kernels.profile import Profile
    from diffperf.measurements.table import OPS

    if not names_study(words):
        arguments = parse_words(words)
        if arguments["op"].lower() not in OPS:
            raise unknown("op", arguments["op"], OPS)
        gpu = open_hardware(hardware or "h100", None)
        work = build_workload(arguments, hardware=gpu)
        _require_one(str(arguments.get("profile", words[0])), work)
        timed = isinstance(work, Profile) and work.scale != 1
        timed_on = load_hardware(arguments.get("measured_on", gpu)) if timed else None
        return arguments["op"].lower(), work, gpu, timed_on
    use_compilation_cache()
    study = open_study(Path(words[0]), hardware, None)
    mix = study.mix()
    _require_one(words[0], *mix.workloads)
    return mix.names[0], mix.workloads[0], study.hardware, None


def _require_one(source: str, work: "Workload", *others: "Workload") -> None:
    import jax
    import numpy as np

    from diffperf.kernels.profile import Profile
    from diffperf.models.step import Step

    if others or isinstance(work, Step) or any(map(np.ndim, jax.tree.leaves(work))):
        pick = ", or pick one with kernel=NAME" if isinstance(work, Profile) and not others else ""
        raise InputError(
            f"{source} holds more than one kernel; use `diffperf explain` for it{pick}"
        )


def _counter_rows(answer: dict[str, Any]) -> list[list[str]]:
    counters, limit = answer["counters"], answer["occupancy_limit"].replace("_", " ")
    used = {
        name.removesuffix("_utilisation"): share
        for name, share in sorted(counters.items(), key=lambda item: -item[1])
        if name.endswith("_utilisation") and share > LEAST_SHOWN_SHARE
    }
    dram, l2 = (format_quantity(counters[name], "B") for name in ("dram_bytes", "l2_bytes"))
    return [
        ["In use", ", ".join(f"{name} {share:.0%}" for name, share in used.items())],
        [
            "Traffic",
            f"{l2} through L2 ({counters['l2_hit_rate']:.0%} of reads hit), {dram} of DRAM",
        ],
        [
            "Occupancy",
            f"{counters['occupancy']:.0%} of the threads; blocks on an SM: at most "
            f"{counters['blocks_per_sm']:.0f}, limited by {limit}",
        ],
    ]


def _print(answer: dict[str, Any], op: str, gpu: str) -> None:
    time, low, high = (format_quantity(answer[key], "s") for key in ("time_s", "low_s", "high_s"))
    shares = sorted(
        ((x / answer["cycles"], cause) for cause, x in answer["stalls"].items()), reverse=True
    )
    say(f"This {op} takes {time} on {gpu}; nine measurements in ten would give {low} to {high}.")
    largest, bottleneck = shares[0]
    say(f"The largest part, {largest:.0%}, goes to {MEANINGS[bottleneck]}.")
    if "speedup" in answer:
        say(
            "With the changes it runs {ratio:.3f} times as fast "
            "(90% interval: {low:.3f} to {high:.3f}).".format(**answer["speedup"])
        )
    if answer["outside"]:
        say(f"The range is widened because this lies outside the fit ({answer['outside']}).")
    rows = []
    if answer["flops"]:
        rows.append(["Rate", format_quantity(answer["flops"] / answer["time_s"], "FLOP/s")])
    rows += [
        ["Energy", f"{format_quantity(answer['energy_j'], 'J')} at {answer['power_w']:.0f} W"],
        [
            "Time spent on",
            ", ".join(
                f"{cause} {share:.0%}" for share, cause in shares if share > LEAST_SHOWN_SHARE
            ),
        ],
        ["Mapping", ", ".join(f"{name} {value:.4g}" for name, value in answer["mapping"].items())],
    ]
    rows += _counter_rows(answer) if "counters" in answer else []
    say()
    print_table(["", ""], rows)
