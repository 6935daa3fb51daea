"""A transformer's step: its program's timeline, its memory and its throughput."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.arrays import xp
from diffperf.dtypes import DTYPES
from diffperf.hardware.model import Hardware
from diffperf.kernels.gemm import Gemm
from diffperf.kernels.moe import Moe
from diffperf.models import footprint
from diffperf.models.inference import inference_program
from diffperf.models.step import Step
from diffperf.models.training import training_program
from diffperf.program import Program
from diffperf.sim import framework
from diffperf.sim.dispatch import evaluate
from diffperf.sim.sm import precision
from diffperf.sim.stages import prepare, run_stage
from diffperf.sim.timeline import ProgramResult, Schedule, run_program
from diffperf.workload import traced


class StepResult(ProgramResult):
    """A simulated step. Times and energy are those of a GPU in the last pipeline stage."""

    memory: dict[str, Array]
    """Bytes on the fullest GPU: weights, kv_cache, activations, gradients and optimizer."""
    memory_bytes: Array
    reserve_bytes: Array
    """What a trainer needs besides: the CUDA context, and what its allocator holds unused."""
    fits: Array
    """Whether both together are within the GPU's capacity."""
    tokens_per_second: Array
    """Over all GPUs: tokens trained on, prefilled, or generated."""
    mfu: Array
    """Useful FLOP/s over the datasheet's peak in the step's precision."""
    sequences: Array
    """The sequences in the step: `batch`, or the most that a server runs at once."""

    @property
    def kv_cache_bytes(self) -> Array:
        return self.memory["kv_cache"]


class _Needs(NamedTuple):
    """What a step does and holds, however long it takes."""

    memory: footprint.Memory
    reserve: Array
    sequences: Array
    tokens: Array
    flops: Array
    dtype_code: Array


def run_step(step: Step, hw: Hardware, smooth: bool) -> StepResult:
    """Simulate one step of prefill, decode or training on one design."""
    program, needs = build(step, hw)
    software = framework.PLAIN
    if step.phase == "train":
        software = run_stage(_trainer, (hw, step.stack_code, step.pp, step.gpus, step.ep))
    result = run_program(program, hw, smooth, software)
    timeline = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return StepResult(**timeline | run_stage(_totals, (needs, result.time, hw), ()))


def row_by_row(steps: Step, hw: Hardware, smooth: bool) -> StepResult:
    """Simulate an array of steps that are not traced, on one design, each distinct one once.

    Their programs differ, so the schedule has only the outermost ops.
    """
    keys = np.stack([np.ravel(x) for x in jax.tree.leaves(steps)], axis=1)
    _, first, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    distinct = jax.tree.map(lambda x: np.ravel(x)[first], steps)
    results = [evaluate(step, hw, smooth) for step in distinct.rows()]

    def outermost(result: Any) -> Any:
        times = (
            x[-1:] for x in (result.schedule.start, result.schedule.end, result.schedule.repeat)
        )
        return dataclasses.replace(result, schedule=Schedule((), *times))

    index = inverse.reshape(np.shape(steps.batch))
    return jax.tree.map(lambda *xs: xp.stack(xs)[index], *map(outermost, results))


def build(step: Step, hw: Hardware) -> tuple[Program, _Needs]:
    """One step's program, as this GPU runs it."""
    leaves, tree = jax.tree.flatten(step)
    if traced(leaves):
        program, needs = prepare(_build, step)
    else:
        dtype = jax.dtypes.canonicalize_dtype(float)
        program, needs = _build_cached(tree, tuple(map(float, leaves)), dtype)
    return supported_program(program, step, hw), needs


def supported_program(program: Program, step: Step, hw: Hardware) -> Program:
    """The program, with a quantised checkpoint's products in precisions that the GPU has."""
    if not step.model.is_quantised:
        return program
    return eqx.tree_at(lambda x: x.tables, program, tuple(supported(x, hw) for x in program.tables))


def supported(work: Any, hw: Hardware) -> Any:
    """`supported_program`, for one table of kernels."""
    if not isinstance(work, Gemm | Moe):
        return work
    given = work.dtype_code, work.weights_dtype_code, hw.sm.fp8_ratio, hw.sm.fp4_ratio
    return eqx.tree_at(lambda x: x.dtype_code, work, run_stage(_supported, given, ()))


def _supported(given: tuple[Array, ...], _: tuple[()]) -> Array:
    """Servers widen the weights where the tensor cores lack their precision. Where those have
    fp4, they multiply mxfp4 weights by fp8 activations."""
    dtype, weights, fp8_ratio, fp4_ratio = given
    code = DTYPES.index
    is_fp8, is_fp4 = (dtype == code("fp8")) | (dtype == code("fp8_block")), dtype == code("fp4")
    lacking = (is_fp8 & (fp8_ratio == 0)) | (is_fp4 & (fp4_ratio == 0))
    native_mxfp4 = (weights == code("mxfp4")) & (fp4_ratio > 0)
    return jnp.where(native_mxfp4, code("fp8"), jnp.where(lacking, code("bf16"), dtype))


@functools.lru_cache(64)
def _build_cached(tree: Any, values: tuple[float, ...], dtype: Any) -> tuple[Program, _Needs]:
    """The programs of recent steps are kept, since building one takes longer than running it."""
    return _build(tree.unflatten(np.array(values, dtype)))


def _build(step: Step) -> tuple[Program, _Needs]:
    rank, training = step.rank(), step.phase == "train"
    memory = (footprint.training_memory if training else footprint.inference_memory)(step, rank)
    program = (training_program if training else inference_program)(step, rank)
    global_batch = step.batch * (1 if training else step.dp)
    tokens = global_batch * (1 if step.phase == "decode" else step.context)
    flops = global_batch / step.gpus * footprint.sequence_flops(step)
    reserve = footprint.reserve(step, memory)
    return program, _Needs(memory, reserve, step.batch, tokens, flops, step.peak_code)


def _trainer(given: tuple[Any, ...], _: tuple[()]) -> framework.Framework:
    return framework.trainer(*given)


def _totals(given: tuple[_Needs, Array, Hardware], _: tuple[()]) -> dict[str, Any]:
    """The fields that a step's result has beyond its program's."""
    needs, time, hw = given
    total = jnp.asarray(sum(needs.memory))
    return {
        "flops": needs.flops,
        "memory": needs.memory._asdict(),
        "memory_bytes": total,
        "reserve_bytes": needs.reserve,
        "fits": total + needs.reserve <= hw.dram.capacity,
        "tokens_per_second": needs.tokens / time,
        "mfu": needs.flops / (time * peak_rate(needs.dtype_code, hw)),
        "sequences": needs.sequences,
    }


def peak_rate(dtype_code: Array, hw: Hardware) -> Array:
    """The datasheet's FLOP/s in a precision."""
    rate = precision(hw, dtype_code).rate
    rated = jnp.where(dtype_code == DTYPES.index("fp32"), 1, hw.sm.rated_fraction)
    return hw.sm.count * hw.sm.clock * rated * rate
