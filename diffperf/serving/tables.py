"""What each part of a server's step costs at the grid's sizes, from batched simulator calls."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from diffperf.arrays import xp
from diffperf.hardware.model import Hardware
from diffperf.kernels.elementwise import Elementwise
from diffperf.kernels.gemm import Gemm
from diffperf.kernels.moe import Moe
from diffperf.models.inference import block_ops, end_ops, send
from diffperf.models.parts import Batch, Mixer, Sequences
from diffperf.models.rank import element_bytes, present
from diffperf.models.result import supported
from diffperf.models.step import Step
from diffperf.program import Op
from diffperf.serving import grid
from diffperf.sim.blocks import Cost
from diffperf.sim.collective import Collective
from diffperf.sim.compiling import inside_jit
from diffperf.sim.experts import Dispatch
from diffperf.sim.result import CAUSES
from diffperf.sim.stages import prepare
from diffperf.sim.timeline import table_cost
from diffperf.workload import traced

KINDS = ("matmul", "fp8_matmul", "fp4_matmul", "experts", "prompt_experts", "attention",
         "prompt_attention", "streaming", "network")  # fmt: skip
"""The kinds of kernel. A stack has a factor for each, which scales its time above the floor."""
COLUMNS = ("time", "floor", "flops", "dram_bytes", "energy", *CAUSES)
"""The floor is the time of the tensor cores, DRAM or the links alone. The energy is that above
unused, and the causes are in seconds."""

_PROMPT_TOKENS = 4096
"""Short prompts are timed as a batch of about this many tokens, as they usually run together."""


def _ops(step: Step) -> Iterator[tuple[str, Op, Any]]:
    """Each op of the whole model, with the part of the grid that its sizes cover, and its runs."""
    model, rank, (tokens,) = step.model, step.rank(), grid.points("own")
    without_attention, (chunks, history) = Batch((), tokens), grid.points("prompt")
    together = np.maximum(_PROMPT_TOKENS // chunks, 1)
    batch, length = grid.points("decode")
    queries = 1 + step.traffic.draft_tokens
    # For each part with attention: the sequences that are timed, and the share of a cell in that.
    attending = {
        "decode": (Sequences(batch, queries, xp.maximum(length, queries)), 1),
        "prompt": (Sequences(together, chunks, chunks + history), 1 / together),
    }
    for kind, count in zip(model.kinds, model.counts, strict=True):
        for op in block_ops(step, rank, kind, without_attention):
            yield "shared" if isinstance(op.work, Moe | Dispatch) else "own", op, count
        mixers = [x for x in kind.parts(model.hidden, step.tp) if isinstance(x, Mixer)]
        for mixer, (part, (sequences, share)) in itertools.product(mixers, attending.items()):
            for op in mixer.forward(rank, Batch.of(sequences)):
                yield part, op, count * share
    if present(step.pp - 1):
        yield "own", Op(send(step, rank, tokens, step.tp * rank.expert_replicas)), step.pp - 1
    embedding, norm, *head = end_ops(step, rank, without_attention, tokens)
    yield from (("own", op, 1) for op in (embedding, norm))
    yield from (("head", op, 1) for op in head)


def _kind(work: Any, part: str) -> Any:
    """The place in `KINDS` of a kernel, for each of the part's cells."""
    place = KINDS.index
    if isinstance(work, Gemm):
        width = element_bytes(work.dtype_code)
        narrow = xp.where(width < 1, place("fp4_matmul"), place("fp8_matmul"))
        return xp.where(width < 2, narrow, place("matmul"))
    if isinstance(work, Moe):
        large = grid.points(part)[0] > grid.LARGEST_DECODE
        return np.where(large, place("prompt_experts"), place("experts"))
    if isinstance(work, Elementwise):
        return place("streaming")
    if isinstance(work, Collective | Dispatch):
        return place("network")
    return place("prompt_attention" if part == "prompt" else "attention")


def _gathered(step: Step) -> list[tuple[Any, Any, Any, Any]]:
    """For each type of kernel: all its rows, and each row's cell, runs, and place in `KINDS`."""
    rows = defaultdict(list)
    for part, op, runs in _ops(step):
        cells = np.arange(grid.CELLS)[grid.PLACES[part]]
        columns = op.work, cells, runs * op.repeat, _kind(op.work, part)
        rows[type(op.work)].append(
            jax.tree.map(lambda x, like=cells: xp.broadcast_to(x, like.shape), columns)
        )
    return [jax.tree.map(lambda *xs: xp.concatenate(xs), *each) for each in rows.values()]


def _columns(cost: Cost, bandwidth: Any) -> Any:
    """[row, column]: the `COLUMNS` of some kernels."""
    tensor, link = (cost.stalls[:, CAUSES.index(cause)] for cause in ("tensor", "link"))
    dram_bytes = cost.totals[:, 1]
    floor = xp.minimum(xp.maximum(tensor + link, dram_bytes / bandwidth), cost.time)
    return xp.concatenate([cost.time[:, None], floor[:, None], cost.totals, cost.stalls], 1)


def _summed(given: Any) -> Any:
    """[kind, cell, column]: the rows of every type of kernel, added up by kind and by cell."""
    (parts, bandwidth), sums = given, []
    for cost, cells, runs, kind in parts:
        values = _columns(cost, bandwidth) * runs[:, None]
        by_kind = (kind == np.arange(len(KINDS))[:, None])[..., None] * values
        sums.append((cells == np.arange(grid.CELLS)[:, None]).astype(values.dtype) @ by_kind)
    return sum(sums)


def _simulated(step: Step, hw: Hardware, smooth: bool) -> Any:
    parts = []
    for work, *rest in prepare(_gathered, step):
        if step.model.is_quantised:
            work = supported(work, hw)
        parts.append((table_cost(work, hw, smooth), *rest))
    return prepare(_summed, (parts, hw.dram.bandwidth))


@functools.lru_cache(512)
def _kept(tree: Any, values: bytes, dtype: Any, smooth: bool) -> Any:
    """`_simulated`, from a step and a design that are flattened so that they can be hashed."""
    step, hw = tree.unflatten(map(np.asarray, np.frombuffer(values, dtype)))
    return _simulated(step, hw, smooth)


def step_tables(step: Step, hw: Hardware, smooth: bool) -> Any:
    """[kind, cell, column]: the costs of one rank's share of all stages.

    They do not depend on the traffic or on the stack, so those of recent layouts are kept.
    """
    if traced(step, hw) or inside_jit():
        return _simulated(step, hw, smooth)
    # What the tables do not depend on is set to a constant, so that it is no part of the key.
    one, dtype = np.ones((), step.tp.dtype), jax.dtypes.canonicalize_dtype(float)
    unused = dict.fromkeys(
        ("batch", "context", "output_tokens", "microbatch", "dp", "stack_code"), one
    )
    traffic = type(step.traffic)(*[0 * one] * len(step.traffic))
    layout = step.replace(
        **unused, traffic=traffic._replace(draft_tokens=step.traffic.draft_tokens)
    )
    bare = dataclasses.replace(hw, runtime=jax.tree.map(lambda _: one, hw.runtime))
    leaves, tree = jax.tree.flatten((layout.alone(), bare))
    return _kept(tree, np.array(leaves, dtype).tobytes(), dtype, smooth)
