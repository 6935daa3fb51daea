"""Reasons to doubt an optimum: a parameter that is free, at a bound, or far from any real GPU."""

import functools
from collections.abc import Collection, Mapping

import jax
import numpy as np

from diffperf.design.coupling import DESIGN_PARAMETERS, is_feature
from diffperf.design.metrics import format_value
from diffperf.design.problem import Problem
from diffperf.hardware.area import UNPRICED
from diffperf.hardware.files import load_hardware

VALIDATED = (
    *("v100", "a100", "a100-40gb", "h100", "h200", "b200", "gb200", "gb300"),
    *("a10", "rtx3080", "l40s", "rtx-pro-6000"),
)
"""The GPUs on which the simulator has been compared with measurements."""

_FAR = 2
"""A value is far from those GPUs at this many times their most, or this far below their least."""
_AT_BOUND = 0.01
"""Of its range. The descent's coordinates come no nearer to a bound than 0.7%."""
_IN_DOLLARS = ("dram.capacity", "package.node", "package.enabled_fraction", "power.tdp")
_IN_WATTS = ("power", "energy", "energy_delay")
_OFF_THE_GPU = ("link.domain", "link.switch_reduction", "nic.bandwidth")


def unrestrained(problem: Problem, judged_by: Collection[str]) -> list[str]:
    """A caution for the free parameters that none of these metrics would charge for."""
    if problem.custom:  # The user's own function may charge for anything.
        return []
    names = problem.paths
    priced = {*_IN_DOLLARS} if "cost" in judged_by else set()
    if "dram.stacks" not in names:
        priced.add("dram.capacity")  # It takes the stacks that it needs.
    if any(name in judged_by for name in _IN_WATTS):
        priced.add("power.tdp")
    free = [x for x in names if (x in UNPRICED or x not in DESIGN_PARAMETERS) and x not in priced]
    reasons = {
        "costs no area or power in this study, so only the bounds restrain it": free,
        "is paid for mostly in switches and network adapters, which this study does not count": [
            x for x in names if x in _OFF_THE_GPU
        ],
    }
    return [f"improving {', '.join(paths)} {why}" for why, paths in reasons.items() if paths]


def at_bounds(problem: Problem, values: Mapping[str, float]) -> list[str]:
    """A caution for each free parameter that its bounds, and not a trade, have settled."""
    found = []
    grids = zip(*jax.device_get((problem.grain, problem.lowest, problem.highest)), strict=True)
    for (path, value), (grain, low, high) in zip(values.items(), grids, strict=True):
        if path not in problem.paths or is_feature(path) or low == high:
            continue
        place = np.log(value / low) / np.log(high / low) if low > 0 else value / high
        near = 1e-6 if grain else _AT_BOUND
        if not near < place < 1 - near:
            side, bound = ("lower", low) if place < 0.5 else ("upper", high)
            found.append(
                f"{path} ends at its {side} bound, {format_value(path, float(bound))}, so the "
                "bound and not a trade-off decides it; widen the bounds to find its best value"
            )
    return found


def far_from_validated(values: Mapping[str, float]) -> list[str]:
    """A caution for each value at which the simulator has never been checked."""
    found = []
    for path, value in values.items():
        low, high = _validated_ranges().get(path, (0, np.inf))
        if value * _FAR < low or value > high * _FAR:
            ends = dict.fromkeys(format_value(path, end) for end in (low, high))
            found.append(
                f"{path} = {format_value(path, value)} is far outside the validated GPUs "
                f"({' to '.join(ends)}), so the result is an extrapolation"
            )
    return found


@functools.cache
def _validated_ranges() -> dict[str, tuple[float, float]]:
    gpus = jax.device_get([load_hardware(name, fitted=False).values() for name in VALIDATED])
    columns = {path: [float(gpu[path]) for gpu in gpus] for path in DESIGN_PARAMETERS}
    return {path: (min(column), max(column)) for path, column in columns.items()}
