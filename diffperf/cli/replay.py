"""`diffperf replay`: run a PyTorch profiler trace on other hardware."""

from pathlib import Path
from typing import Annotated, SupportsFloat

import typer

from diffperf.cli.common import (
    HardwareOption,
    JsonFlag,
    SetOption,
    note,
    open_hardware,
    print_json,
    print_table,
    require_finite,
    say,
)
from diffperf.units import format_quantity

_UNKNOWN = "not understood"


def command(
    trace: Annotated[
        Path,
        typer.Argument(readable=False, help="A .json or .json.gz trace recorded with shapes."),
    ],
    hardware: HardwareOption = "h100",
    settings: SetOption = None,
    dtype: Annotated[
        str | None, typer.Option(help="Run the matmuls and attention in this precision.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Simulate the kernels of a PyTorch profiler trace on any hardware."""
    import numpy as np

    from diffperf.measurements.readers.kineto import largest_unknown
    from diffperf.measurements.replay import replay
    from diffperf.sim.timeline import ProgramResult
    from diffperf.simulation import simulate

    target = open_hardware(hardware, settings)
    recorded = replay(trace, dtype=dtype)
    for line in recorded.notes:
        note(f"note: {line}")
    result = simulate(target, recorded.program)
    assert isinstance(result, ProgramResult)
    require_finite(result.time, target)

    kinds = np.array([each.row["op"] if each.row else _UNKNOWN for each in recorded.activities])
    measured = np.array([each.duration for each in recorded.activities]) * 1e-6
    predicted = np.asarray(result.end - result.start, dtype=float)
    by_op = {
        kind: {
            "calls": int((kinds == kind).sum()),
            "measured_s": measured[kinds == kind].sum(),
            "predicted_s": predicted[kinds == kind].sum(),
        }
        for kind in sorted(set(kinds.tolist()), key=lambda kind: -measured[kinds == kind].sum())
    }
    unknown = largest_unknown(recorded.activities)
    if as_json:
        print_json(
            {
                "hardware": target.name,
                "recorded_on": recorded.gpu,
                "time_s": result.time,
                "exposed_communication_s": result.exposed_communication,
                "measured_busy_s": recorded.busy,
                "measured_span_s": recorded.span,
                "understood": recorded.understood,
                "by_op": by_op,
                "not_understood_s": {name: time * 1e-6 for name, time in unknown},
            }
        )
        return

    def seconds(value: SupportsFloat) -> str:
        return format_quantity(float(value), "s")

    lines = [
        [kind, f"{part['calls']:,}", seconds(part["measured_s"]), seconds(part["predicted_s"])]
        for kind, part in by_op.items()
    ]
    lines.append(["GPU busy", f"{len(kinds):,}", seconds(recorded.busy), seconds(result.time)])
    print_table(
        ["op", "calls", f"measured on {recorded.gpu}", f"predicted on {target.name}"], lines
    )
    say(f"\n{recorded.understood:.1%} of the GPU time is understood and simulated.")
    if unknown:
        names = ", ".join(name for name, _ in unknown)
        say(f"The rest keeps its measured time; it is mostly {names}.")
    idle = max(recorded.span - recorded.busy, 0)
    say(f"The GPU also stood idle for {seconds(idle)}, which is not replayed.")
