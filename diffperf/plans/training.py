"""The layouts of a training run that fit, on the front of time against memory.

Every layout's memory is counted. Times are simulated for those that a rough estimate puts near the
front, and each simulation corrects the estimates of the layouts that have the same kernels.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from diffperf.errors import InputError
from diffperf.hardware.model import Hardware
from diffperf.models import footprint
from diffperf.models.layers import Model
from diffperf.models.layout import divisors, expert_choices, most_chunks
from diffperf.models.step import RECOMPUTE, SHARDINGS, Step
from diffperf.models.transformer import llm
from diffperf.plans.choices import NODE_GPUS, options, tensor_widths
from diffperf.plans.front import Layout, front
from diffperf.simulation import unchecked
from diffperf.units import format_quantity
from diffperf.workload import names

_COUNTS = ("tp", "pp", "dp", "cp", "ep", "microbatch", "interleave")
CHOICES = (*_COUNTS, "recompute", "sharding")

_LEAST_TOKENS = 1024
"""The fewest tokens of one sequence that a context-parallel rank is given."""
_MOST_TOKENS = 2**16
"""The most tokens on one rank in a microbatch of several sequences."""
_RECOMPUTE_COST = np.array([1, 1.33, 1.05])
"""Roughly the factor by which each of `RECOMPUTE` lengthens a step."""
_MARGIN = 1.06
"""A layout is simulated if its estimate is within this factor of the time that it must beat."""
_MOST_SIMULATED = 300
_NO_RIVAL, _CANNOT_RUN = 1e9, 1e30
"""Finite seconds that stand for an infinite time to beat, and for an infinite simulated time."""


def _doublings(most: float) -> list[int]:
    return [2**i for i in range(int(math.log2(max(most, 1))) + 1)]


def _layouts(
    model: Model, gpus: int, batch: int, context: int, domain: int, fixed: Mapping[str, Any]
) -> Iterator[tuple[Any, ...]]:
    """The values of `CHOICES` in each layout that uses all of the GPUs."""
    widths = options(fixed, "tp", tensor_widths(model, domain))
    depths = options(fixed, "pp", [pp for pp in divisors(gpus) if pp <= len(model.layers)])
    usual_rings = [cp for cp in _doublings(context / _LEAST_TOKENS) if context % cp == 0]
    for tp, pp, cp in itertools.product(widths, depths, options(fixed, "cp", usual_rings)):
        dp, spare = divmod(gpus, tp * pp * cp)
        if spare or batch % dp or fixed.get("dp", dp) != dp:
            continue
        valid_ep = expert_choices(model, gpus // pp)
        # Spreading experts over less than a node would only leave more of them on each GPU.
        least_ep = min(domain, NODE_GPUS, valid_ep[-1])
        most_sequences = _MOST_TOKENS * cp / context
        sizes = [x for x in divisors(batch // dp) if x == 1 or x <= most_sequences]
        shardings = ["optimizer", "full"] if pp == 1 and dp * cp > 1 else ["optimizer"]
        for ep, microbatch, sharding in itertools.product(
            options(fixed, "ep", [ep for ep in valid_ep if ep >= least_ep]),
            options(fixed, "microbatch", sizes),
            options(fixed, "sharding", shardings),
        ):
            microbatches, left_over = divmod(batch // dp, microbatch)
            if left_over or ep not in valid_ep:
                continue
            most = most_chunks(model, pp) if pp > 1 and microbatches % pp == 0 else 1
            for chunks, recompute in itertools.product(
                options(fixed, "interleave", _doublings(most)),
                options(fixed, "recompute", RECOMPUTE),
            ):
                if chunks in range(1, most + 1):
                    yield tp, pp, dp, cp, ep, microbatch, chunks, recompute, sharding


def _rough(steps: Step) -> np.ndarray:
    """The time, up to a factor: bubbles, the fullest stage and recomputation."""
    layers = len(steps.model.layers)
    uneven = np.ceil(layers / steps.pp) * steps.pp / layers
    bubble = (steps.pp - 1) / (steps.interleave * steps.microbatches)
    return (uneven + bubble) * _RECOMPUTE_COST[np.asarray(steps.recompute_code, int)]


def _needed(step: Step) -> tuple[float, float]:
    """The bytes of tensors on the fullest GPU, and those that the trainer needs besides."""
    memory = footprint.training_memory(step, step.rank())
    return float(sum(memory)), float(footprint.reserve(step, memory))


def plan_training(
    hw: Hardware, model: Model, gpus: int, batch: int, context: int, **given: Any
) -> tuple[list[Layout], list[Layout]]:
    """The front, the fastest first, and every layout that was simulated.

    Of `given`, the `CHOICES` are held fixed.
    """
    fixed = {name: given.pop(name) for name in CHOICES if name in given}
    rows = list(_layouts(model, gpus, batch, context, int(hw.link.domain), fixed))
    if not rows:
        held = "".join(f", {name}={value}" for name, value in fixed.items())
        raise InputError(
            f"no layout divides a batch of {batch} among {gpus} GPUs{held}; make the batch a "
            "multiple of the GPUs, or use a number of GPUs with more divisors"
        )
    columns: dict[str, Any] = dict(
        zip(CHOICES, map(np.array, zip(*rows, strict=True)), strict=True)
    )
    given.setdefault("stack", "megatron")
    steps = llm(model, "train", batch=batch, context=context, **columns, **given)
    for dtype in sorted(steps.precisions()):
        hw.require(dtype)
    memory, reserve = np.array([_needed(step) for step in steps.rows()]).T
    if not (fits := memory + reserve <= float(hw.dram.capacity)).any():
        least = int(np.argmin(memory + reserve))
        layout = ", ".join(f"{name}={x}" for name, x in zip(CHOICES, rows[least], strict=True))
        raise InputError(
            f"no layout fits: the smallest ({layout}) needs "
            f"{format_quantity(memory[least] + reserve[least], 'B')} on each GPU, and {hw.name} "
            f"has {format_quantity(float(hw.dram.capacity), 'B')}; use more GPUs"
        )
    layouts = _simulate_promising(hw, steps, memory, fits)
    return front(layouts, lambda x: (x["time_s"], x["memory_bytes"])), layouts


def _simulate_promising(
    hw: Hardware, steps: Step, memory: np.ndarray, fits: np.ndarray
) -> list[Layout]:
    """Simulate, one at a time, the layouts that may beat all that need no more memory."""
    each, rough, by_memory = list(steps.rows()), _rough(steps), np.argsort(memory)
    # Layouts with the same kernels are a family, which has one ratio of true to rough time.
    alike = np.stack([steps.tp, steps.cp, steps.ep, steps.microbatch, steps.sharding_code], axis=1)
    family = np.unique(alike, axis=0, return_inverse=True)[1].ravel()
    scale, time = np.full(family.max() + 1, np.inf), np.full(len(each), np.inf)
    layouts: list[Layout] = []
    for turn in range(_MOST_SIMULATED):
        # A family that is not yet known is taken to be as good as the best.
        assumed = np.where(np.isinf(scale), scale.min(), scale)
        estimate = rough * assumed[family] if layouts else rough
        to_beat = np.empty(len(each))
        to_beat[by_memory] = np.minimum.accumulate(time[by_memory])
        candidates = fits & np.isinf(time) & (estimate < _MARGIN * to_beat)
        if not candidates.any():
            break
        # Two turns in three go to the fastest, and the third to the greatest gain on the front.
        rank = estimate / np.minimum(to_beat, _NO_RIVAL) if turn % 3 == 2 else estimate
        row = int(np.argmin(np.where(candidates, rank, np.inf)))
        result: Any = unchecked(each[row], hw, False)
        time[row] = min(float(result.time), _CANNOT_RUN)
        scale[family[row]] = min(scale[family[row]], time[row] / rough[row])
        layouts.append(_layout(each[row], result))
    return layouts


def _layout(step: Step, result: Any) -> Layout:
    return {name: int(getattr(step, name)) for name in _COUNTS} | {
        "recompute": names(step.recompute_code, RECOMPUTE),
        "sharding": names(step.sharding_code, SHARDINGS),
        "stack": step.stack,
        "time_s": float(result.time),
        "memory_bytes": round(float(result.memory_bytes)),
        "tokens_per_second": float(result.tokens_per_second),
        "mfu": float(result.mfu),
        "bottleneck": max(result.stalls, key=lambda cause: float(result.stalls[cause])),
    }
