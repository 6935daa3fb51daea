"""The least work that each row of a table asks of any GPU, in double precision."""

from typing import NamedTuple

import jax
import numpy as np

from diffperf.kernels.base import Kernel
from diffperf.measurements.table import Table
from diffperf.models import state
from diffperf.models.footprint import sequence_flops
from diffperf.models.step import Step
from diffperf.sim.experts import Dispatch


class RowDemand(NamedTuple):
    flops: np.ndarray
    memory_bytes: np.ndarray
    """The inputs and outputs, each counted once."""
    link_bytes: np.ndarray
    """What one GPU must send or receive."""


def _of_run(step: Step) -> tuple[float, float]:
    """One GPU's FLOPs and bytes in an optimiser step, or for one token of a server's request."""
    if step.phase == "train":
        return sequence_flops(step) * step.batch / step.gpus, 0
    blocks_by_kind = step.model.before[-1]
    weights = state.weights(step, step.rank())
    # Every token reads the dense weights, but it may reach none of this GPU's experts.
    dense_bytes = weights.stored_bytes * weights.dense / (weights.dense + weights.experts)
    return sequence_flops(step) / (step.tp * step.pp), blocks_by_kind @ dense_bytes / step.pp


def demand(table: Table) -> RowDemand:
    flops, memory, link = np.zeros((3, len(table)))
    for (rows, work), (_, columns) in zip(table.workloads(), table.columns(), strict=True):
        if isinstance(work, Step):
            flops[rows], memory[rows] = np.transpose([_of_run(step) for step in work.rows()])
        elif isinstance(work, Kernel):
            least = jax.tree.map(np.float64, work).demand()
            flops[rows] = least.flops if least.quoted_flops is None else least.quoted_flops
            memory[rows] = least.memory_bytes if least.fewest_bytes is None else least.fewest_bytes
        elif isinstance(work, Dispatch):
            link[rows] = jax.tree.map(np.float64, work).link_bytes()
        else:
            link[rows] = columns["bytes"] * (1 - 1 / columns["gpus"])
    return RowDemand(flops, memory, link)
