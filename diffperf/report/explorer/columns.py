"""What the page needs to know of a column: its role, its label and the unit to show it in."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.hardware.model import PARAMETERS
from diffperf.units import format_quantity, parse_quantity

Role = Literal["axis", "follows", "metric", "bottleneck", "command", "unfit", "caution", "row"]
"""What a column is to the page:

- `axis`: a value that the sweep, the optimiser or the planner chose.
- `follows`: a hardware parameter that changed as a consequence of the axes.
- `metric`, `bottleneck`: what the simulator found.
- `command`: a command line that reproduces the row.
- `unfit`: why the row is infeasible, or empty if it is feasible.
- `caution`: a line for each reason to doubt the row.
- `row`: the row's number in the sweep's file.
"""


class Figure(NamedTuple):
    label: str
    unit: str = ""
    more_is_better: bool = False


FIGURES = {
    "time_s": Figure("time", "s"),
    "energy_j": Figure("energy", "J"),
    "energy_delay_js": Figure("energy \N{MULTIPLICATION SIGN} time", "J s"),
    "power_w": Figure("power", "W"),
    "area_mm2": Figure("area", "mm²"),
    "die_area_mm2": Figure("area of a die", "mm²"),
    "shoreline_fraction": Figure("die edge taken", "%"),
    "memory_bytes": Figure("memory needed", "B"),
    "memory_fraction": Figure("memory taken", "%"),
    "cost_usd": Figure("cost", "$"),
    "ttft_s": Figure("time to first token", "s"),
    "tpot_s": Figure("time per token", "s"),
    "gpu_time_s": Figure("GPU time per token", "s"),
    "usd_per_token_per_second": Figure("cost of a token/s", "$"),
    "tokens_per_second": Figure("throughput", "tokens/s", True),
    "tokens_per_second_per_gpu": Figure("throughput of a GPU", "tokens/s", True),
    "dollars_per_million_tokens": Figure("price of a million tokens", "$"),
    "mfu": Figure("MFU", "%", True),
}
_PREFIXED = ("s", "J", "Hz", "B", "B/s", "J/B", "J/FLOP", "J/cycle", "FLOP", "m")
"""The units that take a prefix, as in ms or GiB."""


def figure_of(name: str) -> Figure:
    """A column's label and unit. One that diffperf does not know is shown under its name."""
    if name in PARAMETERS:
        return Figure(name, PARAMETERS[name].unit)
    if name.startswith("time_s."):
        return Figure(f"time of {name.removeprefix('time_s.')}", "s")
    return FIGURES.get(name, Figure(name))


def describe(name: str, role: Role, values: pa.ChunkedArray) -> dict[str, Any]:
    """A column as the page's script reads it, without its values."""
    label, unit, more_is_better = figure_of(name)
    numeric = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    shown, scale = _shown_unit(unit, values.to_numpy()) if numeric else ("", 1.0)
    return {
        "name": name,
        "role": role,
        "label": label,
        "numeric": numeric,
        "unit": shown,
        "scale": scale,
        "moreIsBetter": more_is_better,
        "parameterUnit": unit if name in PARAMETERS else None,
    }


def plain(values: pa.ChunkedArray) -> list[Any]:
    """Values for JSON. A float32 gets the fewest digits that tell it from every other."""
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.string())
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_finite(values), values, None).cast(pa.string()).cast(pa.float64())
    return values.to_pylist()


def _shown_unit(unit: str, values: np.ndarray) -> tuple[str, float]:
    """The prefixed unit that suits a column's median, and its size in the column's own unit."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if unit not in _PREFIXED or not sizes.size:
        return unit, 0.01 if unit == "%" else 1.0
    shown = format_quantity(float(np.median(sizes)), unit).split()[1]
    return shown, parse_quantity(f"1 {shown}", unit, shown)
