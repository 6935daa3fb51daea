"""The simulator: pure JAX functions from hardware and a workload to a `Result`."""

import functools
import math
from typing import Any, overload

import jax
import numpy as np

from diffperf.arrays import on_device
from diffperf.errors import InputError
from diffperf.hardware.model import Hardware

# Importing a model registers it with `evaluate`.
from diffperf.kernels import families  # noqa: F401
from diffperf.kernels.base import Kernel
from diffperf.kernels.profile import Profile
from diffperf.models.result import StepResult, row_by_row, run_step
from diffperf.models.step import Step
from diffperf.program import Program
from diffperf.serving.server import require_fit, serve_step
from diffperf.sim import network  # noqa: F401
from diffperf.sim.compiling import inside_jit
from diffperf.sim.dispatch import broadcasting, common_shape, evaluate
from diffperf.sim.folding import called_specialised
from diffperf.sim.result import Result
from diffperf.sim.stages import as_stage, run_stage
from diffperf.sim.timeline import ProgramResult
from diffperf.sim.vectorising import are_many
from diffperf.workload import Workload, traced

_FEW_STEPS = 4096
_FEW_DESIGNS = 2048
"""For more designs than this, a program's padded schedules would take too much memory."""
_REMEDIES = {
    "shared_memory": "use a smaller tile or fewer stages",
    "registers": "use a smaller tile, or more warps if one thread would need over 255",
    "tensor_memory": "use a smaller tile",
    "threads": "use fewer warps",
}
_PROFILED = "a profiled kernel", "profile a build of it with smaller blocks"
_quick_to_run = jax.jit(evaluate, static_argnums=2)


@evaluate.register(Step)
@broadcasting
def _step(step: Step, hw: Hardware, smooth: bool) -> Result:
    return (serve_step if step.phase == "serve" else run_step)(step, hw, smooth)


@overload
def simulate(hardware: Hardware, workload: Step, *, smooth: bool = False) -> StepResult: ...
@overload
def simulate(hardware: Hardware, workload: Program, *, smooth: bool = False) -> ProgramResult: ...
@overload
def simulate(hardware: Hardware, workload: Workload, *, smooth: bool = False) -> Result: ...
def simulate(hardware: Hardware, workload: Workload, *, smooth: bool = False) -> Result:
    """Simulate a kernel, a collective, a program or a model step.

    Leaves of either argument may be arrays, which broadcast. The call works under `jax.jit`,
    `jax.vmap` and `jax.grad`. Outside `jax.jit`, each kind of kernel is traced once, and other
    sizes, shapes, programs and models reuse that trace.

    By default the value is stepped, with whole waves, stages and one tiling, and derivatives
    with respect to counts and capacities follow the trend of those steps. With `smooth=True`
    the value is relaxed too, and derivatives match finite differences.

    A precision that the GPU lacks, or a tile that does not fit its SMs, raises `InputError`, or
    gives an infinite time where tracing hides it.
    """
    if not isinstance(hardware, Hardware):
        raise InputError(
            f"simulate needs hardware first, not a {type(hardware).__name__}; "
            "get it from dp.load_hardware"
        )
    if not isinstance(workload, Workload):
        raise InputError(
            f"cannot simulate a {type(workload).__name__}; pass a workload such as dp.Gemm"
        )
    for dtype in sorted(workload.precisions()):
        hardware.require(dtype)
    result = unchecked(workload, hardware, bool(smooth))
    if not traced(result.time) and np.isinf(result.time).any():
        require_room(workload, hardware)
    if isinstance(workload, Step) and workload.strict:
        require_fit(workload, hardware, result)
    return on_device(result)


def require_room(work: Workload, hw: Hardware) -> None:
    """Raise for a kernel whose block needs more of a resource than an SM has."""
    if isinstance(work, Program):
        # Ops lie along one more axis than the designs.
        hw = Hardware.from_values(
            {path: x[..., None] for path, x in hw.values().items()}, hw.origin
        )
        for table in work.tables:
            require_room(table, hw)
    if not isinstance(work, Kernel):
        return
    counters = unchecked(work, hw, False).counters
    for name, remedy in _REMEDIES.items():
        room = np.ravel(counters[f"blocks_by_{name}"])
        if room.min() < 0.9999:
            which = f" (number {room.argmin() + 1})" if room.size > 1 else ""
            need = f"{1 / room.min():.2f} times the" if room.min() else "more"
            than = "of" if room.min() else "than there are for it on"
            what, advice = _PROFILED if isinstance(work, Profile) else ("a tile", remedy)
            raise InputError(
                f"{what}{which} does not fit: one block needs {need} {name.replace('_', ' ')} "
                f"{than} an SM of {hw.name}; {advice}"
            )


def unchecked(work: Workload, hw: Hardware, smooth: bool) -> Result:
    """`simulate` without its checks. It chooses how much is compiled as one piece."""
    # The axis of a program's leaves is its ops, and not a batch.
    rows, whole = ((hw,), (work,)) if isinstance(work, Program) else ((work, hw), ())
    shape = common_shape(jax.tree.leaves(rows))
    if isinstance(work, Step) and _few_steps(work, hw):
        return row_by_row(work, hw, smooth)
    if are_many(math.prod(shape)):
        return _over_many(rows, whole, smooth)
    # Dropping the code that a fixed workload never runs halves the time that XLA takes to compile.
    # Under `jax.shard_map`, even constants belong to a device, and cannot be worked out ahead.
    if inside_jit() and not traced(work) and not jax.sharding.get_abstract_mesh().manual_axes:
        return called_specialised(evaluate, (work, hw), smooth)
    if inside_jit() or jax.default_backend() != "cpu":
        return _quick_to_run(work, hw, smooth)
    is_one = isinstance(work, Program) or (isinstance(work, Step) and not np.ndim(work.batch))
    if is_one and math.prod(shape) <= _FEW_DESIGNS and not _is_mapped((work, hw)):
        return evaluate(work, hw, smooth)  # Its kernels and its schedule are stages.
    return run_stage(_evaluate, rows, whole, smooth)


def _few_steps(work: Step, hw: Hardware) -> bool:
    """Whether an array of steps is quicker to build one by one than to compile as a whole."""
    if not np.size(work.batch) or not np.ndim(work.batch) or common_shape(jax.tree.leaves(hw)):
        return False
    few = np.size(work.batch) <= _FEW_STEPS and not (inside_jit() or traced(work) or _is_mapped(hw))
    return few or len(work.models) > 1


def _evaluate(rows: tuple[Any, ...], whole: tuple[Any, ...], smooth: bool) -> Result:
    work, hw = *whole, *rows
    return evaluate(work, hw, smooth)


@functools.partial(jax.jit, static_argnums=2)
def _over_many(rows: tuple[Any, ...], whole: tuple[Any, ...], smooth: bool) -> Result:
    return as_stage(_evaluate, rows, whole, smooth)


def _is_mapped(arguments: Any) -> bool:
    """Whether `jax.vmap` hides a batch in them. A gradient's tracers have values."""
    tracers = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.core.Tracer))
    return any(x.to_concrete_value() is None for x in tracers)
