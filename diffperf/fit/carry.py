"""Carrying measured times to another GPU, by the ratio that the simulator gives between the two."""

from typing import Any, NamedTuple

import numpy as np

from diffperf.errors import InputError
from diffperf.fit import domain
from diffperf.fit.rows import simulate_rows
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import Kernel, at_clocks
from diffperf.kernels.profile import Profile
from diffperf.measurements.physics import check_physics
from diffperf.measurements.sources import check_one_gpu
from diffperf.measurements.table import Table
from diffperf.serving.result import ServeResult
from diffperf.sim.launch import ENGINES
from diffperf.sim.result import CAUSES, Result
from diffperf.workload import Workload

_RESOURCES = (*ENGINES, "l2", "dram")


class Outcome(NamedTuple):
    """What a prediction takes from each row's result."""

    time: np.ndarray
    power: np.ndarray
    cause: np.ndarray
    """The place in `CAUSES` of the largest stall."""
    utilisation: np.ndarray
    """[row, resource]: how busy each of a kernel's engines, the L2 and the DRAM are."""
    ttft: np.ndarray
    """Seconds to the first token; NaN unless the row is a server."""
    tokens_per_second: np.ndarray
    """NaN unless the row is a server."""
    fits: np.ndarray
    """False if a training step, or a server with one request, exceeds the GPUs' memory."""

    @classmethod
    def of(cls, result: Result) -> "Outcome":
        time = np.asarray(result.time, float)
        used = [result.counters.get(f"{name}_utilisation", 0 * time) for name in _RESOURCES]
        cause = np.argmax([result.stalls[name] for name in CAUSES], axis=0)
        power = np.asarray(result.energy) / np.where(time > 0, time, 1)
        ttft: Any
        tokens_per_second: Any
        if isinstance(result, ServeResult):
            ttft, tokens_per_second = result.ttft, result.tokens_per_second
            fits = np.asarray((result.unfit_request == 0) & result.prefill_fits)
        else:
            ttft = tokens_per_second = np.full_like(time, np.nan)
            fits = np.broadcast_to(getattr(result, "fits", True), time.shape)
        return cls(time, power, cause, np.stack(used, -1), ttft, tokens_per_second, fits)


def shift(first: Outcome, second: Outcome) -> np.ndarray:
    """How far the balance between a kernel's resources differs on two GPUs.

    It is the root mean square of the log ratios of their utilisations, with the busier ones
    counting for more. At 0 all resources scale alike, and an error about which binds cancels.
    """
    before, after = first.utilisation + 1e-9, second.utilisation + 1e-9
    weights = before + after
    return np.sqrt(np.sum(weights * np.log(after / before) ** 2, -1) / weights.sum(-1))


def on_both(table: Table, source: Hardware, target: Hardware) -> tuple[Outcome, Outcome]:
    """The rows simulated as they were measured on `source`, and as they would run on `target`.

    Locked clocks describe the measurement, so they do not apply to `target`.
    """

    def moved(work: Workload) -> Workload:
        if isinstance(work, Profile):
            return work.measured_on(source)
        return work.unlocked() if isinstance(work, Kernel) else work

    return simulate_rows(source, table, Outcome.of), simulate_rows(target, table, Outcome.of, moved)


def _with_first_tokens(table: Table, first: Outcome, second: Outcome, carried: Outcome) -> Outcome:
    """`carried`, with the servers' times to first token carried too, and the throughput that
    follows. Each client of a closed loop sends its next request when the last one ends."""
    with np.errstate(invalid="ignore"):  # An overloaded server has an infinite time.
        ttft = table.numbers("ttft_ms") * 1e-3 * second.ttft / first.ttft
        ttft = np.where(ttft > 0, ttft, second.ttft)
        gaps = table.numbers("output_tokens") - 1
        faster = (second.ttft + gaps * second.time) / (ttft + gaps * carried.time)
    faster = np.where(table.numbers("concurrency") > 0, faster, 1)
    return carried._replace(ttft=ttft, tokens_per_second=second.tokens_per_second * faster)


def _library_width(table: Table, source: Hardware, target: Hardware, family: str) -> np.ndarray:
    """Each row's half-width, by how far `target` is from `source` at the row's locked clocks."""
    locks = np.nan_to_num([table.numbers(x) for x in ("sm_clock_mhz", "memory_mhz")])
    distinct, which = np.unique(locks, axis=1, return_inverse=True)
    errors = [domain.ratio_error(at_clocks(source, *mhz), target, family) for mhz in distinct.T]
    return np.hypot(domain.REPEATABILITY, errors)[which]


def carry(table: Table, source: Hardware, target: Hardware) -> tuple[Outcome, np.ndarray]:
    """The rows as measured on `source`, moved to `target`, with the 90% half-width of log time.

    A row's power and time to first token are carried too where it has them, and otherwise
    simulated.
    """
    if len(untimed := np.flatnonzero(~(table.time > 0))):
        raise InputError(
            f"row {untimed[0] + 1} has no measured time to carry from {source.name}; give every "
            "row a time_us, or predict without measured_on"
        )
    check_one_gpu(table)
    check_physics(table, source, refuse=False)
    first, second = on_both(table, source, target)
    if len(unrun := np.flatnonzero(np.isinf(first.time))):
        raise InputError(
            f"row {unrun[0] + 1} cannot run on {source.name}, so it was not measured there; check "
            "the GPU's name, and the row's precision and block size"
        )
    measured_watts, tdps = table.numbers("power_w"), (source.power.tdp, target.power.tdp)
    # Only a short burst exceeds the limit, and then the measurement or the model shows by how much.
    most = np.maximum(second.power, float(tdps[1]) * np.maximum(measured_watts / float(tdps[0]), 1))
    watts = np.minimum(measured_watts * second.power / first.power, most)
    carried = second._replace(
        time=table.time * second.time / first.time,
        power=np.where(np.isnan(watts), second.power, watts),
    )
    if table.serves.any():
        carried = _with_first_tokens(table, first, second, carried)
    width = domain.carry_error(shift(first, second))
    for family, rows in table.families().items():
        if family != "kernel":  # A library may run other code on another GPU.
            width[rows] = _library_width(table.take(rows), source, target, family)
    return carried, width
