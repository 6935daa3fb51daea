"""The least work that a workload asks of any GPU, counted from its sizes alone."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from diffperf.dtypes import COMPUTED
from diffperf.errors import InputError
from diffperf.kernels.base import Kernel
from diffperf.models.inference import inference_program
from diffperf.models.step import Step
from diffperf.models.training import training_program
from diffperf.program import NESTED, Pause, Program
from diffperf.sim.collective import COLLECTIVES, Collective
from diffperf.sim.dispatch import broadcasting
from diffperf.sim.experts import Dispatch
from diffperf.sim.framework import PLAIN
from diffperf.workload import Workload


class Totals(NamedTuple):
    flops: Array
    """By precision: the last axis has an entry for each of `COMPUTED`."""
    memory_bytes: Array
    """Each input and output, counted once."""
    link_bytes: Array
    """What one GPU must send or receive."""


def _kernel(dtype_code: ArrayLike, flops: ArrayLike, memory_bytes: Array) -> Totals:
    by_dtype = jax.nn.one_hot(jnp.asarray(dtype_code, int), len(COMPUTED))
    return Totals(jnp.asarray(flops)[..., None] * by_dtype, memory_bytes, 0 * memory_bytes)


@functools.singledispatch
def demand(work: Workload) -> Totals:
    """Traceable. Sizes that are arrays give arrays, and a program gives its totals."""
    raise InputError(f"cannot count a {type(work).__name__}; pass a workload such as dp.Gemm")


@demand.register
def _of_kernel(work: Kernel) -> Totals:
    least = work.demand()
    return _kernel(least.dtype_code, least.flops, jnp.asarray(least.memory_bytes))


def _links_only(link_bytes: Array) -> Totals:
    return _kernel(0, 0 * link_bytes, 0 * link_bytes)._replace(link_bytes=link_bytes)


@demand.register
def _collective(work: Collective) -> Totals:
    sends_all = (work.op_code == COLLECTIVES.index("send_recv")) & (work.gpus > 1)
    return _links_only(work.bytes * jnp.where(sends_all, 1, 1 - 1 / work.gpus))


@demand.register
def _dispatch(work: Dispatch) -> Totals:
    return _links_only(jnp.asarray(work.link_bytes()))


@demand.register
def _pause(work: Pause) -> Totals:
    return _links_only(jnp.zeros_like(work.seconds))


@demand.register
def _program(work: Program) -> Totals:
    tables = [demand(table) for table in work.tables]
    starts = np.cumsum([0, *(len(table.memory_bytes) for table in tables)])
    # One row for each row of the tables, and then one for each block as it is summed.
    rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), *tables)
    for block, repeats in zip(work.blocks, work.repeats, strict=True):
        places = [row + starts[-1 if table == NESTED else table] for table, row in block.sources]
        factors = np.array([getattr(PLAIN, name, 1) for name in block.factors])
        runs_here = repeats * ~np.array(block.remote) * factors
        runs = jnp.zeros_like(rows.memory_bytes).at[np.array(places)].add(runs_here)
        rows = Totals(*(jnp.concatenate([x, _total(runs, x)[None]]) for x in rows))
    return Totals(*(x[-1] for x in rows))


def _total(runs: Array, rows: Array) -> Array:
    return jnp.sum(runs * rows.T, axis=-1)


@demand.register
def _step(work: Step) -> Totals:
    """One GPU of the last pipeline stage, with software that adds nothing."""

    def one(step: Step, *_: object) -> Totals:
        if step.phase == "train":
            return demand(training_program(step, step.rank()))
        if step.phase == "serve":  # A decode step, with its share of the prompts.
            mean_context = step.context + step.output_tokens / 2
            prompts = step.batch / step.output_tokens
            decode = one(step.replace(phase="decode", context=mean_context))
            prefill = one(step.replace(phase="prefill", batch=1.0, microbatch=1.0))
            return Totals(*(x + prompts * y for x, y in zip(decode, prefill, strict=True)))
        return demand(inference_program(step, step.rank()))

    return broadcasting(one)(work, None, False)
