"""The fitted roofline that every accuracy figure stands beside.

For each family it has an overhead, an efficiency of compute and one of bandwidth, and the
sharpness of the maximum between them.
"""

from typing import Any

import numpy as np
from scipy.optimize import least_squares

from diffperf.dtypes import DTYPES
from diffperf.hardware.model import Hardware
from diffperf.measurements.demand import demand
from diffperf.measurements.table import Table
from diffperf.models import footprint
from diffperf.models.layers import Experts
from diffperf.models.step import Step
from diffperf.sim.collective import COLLECTIVES

_ROWS = 10_000
"""The most rows of a family that are fitted."""
_START = np.log([4e-6, 0.75, 0.8, 2.0])
"""The logarithms of the overhead in seconds, the two efficiencies and the sharpness."""
_BOUNDS = np.log([[1e-8, 1e-3, 1e-3, 1.0], [1.0, 4.0, 8.0, 16.0]])
_USABLE_MEMORY = 0.9
"""The share of DRAM that a server gives to its weights and its cache."""


def _served(hardware: Hardware, step: Step) -> tuple[float, float, float]:
    """A server's FLOPs, bytes and dtype code in a step that gives each running request a token."""
    rank, length = step.rank(), step.context + step.output_tokens / 2
    weights = footprint.without_cache(step, rank, 0, 0).weights.max()
    cache = footprint.state_bytes(step, rank, length).max()
    with_room = (_USABLE_MEMORY * float(hardware.dram.capacity) - weights) / cache
    batch = np.clip(with_room, 1, max(step.traffic.concurrency / step.dp, 1))
    token, prompt = (footprint.sequence_flops(step.replace(phase=x)) for x in ("decode", "prefill"))
    touched = 1.0  # The share of the weights that some token of the batch needs.
    if routed := [kind for kind in step.model.kinds if isinstance(kind, Experts)]:
        missed_by_one_token = 1 - routed[0].top_k / routed[0].experts
        touched = 1 - missed_by_one_token ** (batch * rank.expert_replicas)
    flops = batch * (token + prompt / step.output_tokens) / step.tp
    return flops, weights * step.pp * touched + batch * cache, step.peak_code


def _limits(hardware: Hardware, table: Table) -> np.ndarray:
    """Each row's seconds at peak compute, and at peak DRAM or link bandwidth."""
    flops, memory_bytes, link_bytes = demand(table)
    sm = hardware.sm
    peaks = np.array(hardware.rates()) * float(sm.count * sm.clock * sm.rated_fraction)
    peak = np.full(len(table), peaks[0])
    for rows, columns in table.columns():
        if "input_tokens" in columns:
            steps: Any = table.take(rows).workloads()[0][1]
            flops[rows], memory_bytes[rows], codes = np.transpose(
                [_served(hardware, x) for x in steps.rows()]
            )
            peak[rows] = np.maximum(peaks[codes.astype(int)], peaks[DTYPES.index("fp16")])
        elif "dtype" in columns:
            peak[rows] = peaks[columns["dtype"].astype(int)]
        # `demand` is a lower bound. A fair roofline counts the traffic that is typical.
        if {"ep", "experts"} <= columns.keys():
            ep, top_k = columns["ep"], columns["top_k"]
            used = np.minimum(columns["experts"], columns["tokens"] * top_k) / ep
            memory_bytes[rows] *= np.maximum(used / np.ceil(top_k / ep), 1)
        if "op" in columns:  # An all-reduce sends its bytes twice.
            link_bytes[rows] *= 1 + (columns["op"] == COLLECTIVES.index("all_reduce"))
    moving = np.where(
        link_bytes > 0,
        link_bytes / float(hardware.link.bandwidth),
        memory_bytes / float(hardware.dram.bandwidth),
    )
    return np.stack([flops / np.maximum(peak, 1), moving]) + 1e-15


def _log_time(logs: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The logarithm of the overhead plus a p-norm of the two `limits` over their efficiencies."""
    log_overhead, log_efficiencies, sharpness = logs[0], logs[1:3, None], np.exp(logs[3])
    log_compute, log_moving = np.log(limits) - log_efficiencies
    log_norm = np.logaddexp(sharpness * log_compute, sharpness * log_moving) / sharpness
    return np.logaddexp(log_overhead, log_norm)


def _fit(limits: np.ndarray, time: np.ndarray) -> np.ndarray:
    def residual(logs: np.ndarray) -> np.ndarray:
        return _log_time(logs, limits) - np.log(time)

    return least_squares(residual, _START, bounds=_BOUNDS, loss="soft_l1", f_scale=0.02).x


def fitted_roofline(
    hardware: Hardware, training: Table, table: Table, trained_on: Hardware | None = None
) -> np.ndarray:
    """Seconds for `table`'s rows, from a roofline fitted to `training`'s family by family.

    `trained_on` is the GPU that `training` was measured on, if it is another.
    """
    known, wanted = _limits(trained_on or hardware, training), _limits(hardware, table)
    time = np.zeros(len(table))
    for family, rows in table.families().items():
        sample = training.families()[family]
        sample = np.random.default_rng(0).permutation(sample)[:_ROWS]
        logs = _fit(known[:, sample], training.time[sample])
        time[rows] = np.exp(_log_time(logs, wanted[:, rows]))
    return time
