"""A server's run as a JAX function of its costs.

The scheduler runs on the host, also under `jax.jit` and `jax.vmap`, so each design is scheduled
afresh. Its derivatives come with it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from diffperf.models.step import Trace
from diffperf.serving import grid
from diffperf.serving.figures import Figures, Load, differentiate_run, simulate_run
from diffperf.serving.scheduler import Rules
from diffperf.serving.settings import on_host
from diffperf.workload import traced

_FIGURES = len(Figures._fields)
_THROUGHPUT = Figures._fields.index("tokens_per_second")


def run_server(times: Array, load: Load, rules: Rules, trace: Trace | None) -> tuple[Array, Array]:
    """`simulate_run`, for arguments that may be traced. `times` has the seconds of each cell."""
    run = _differentiable_run if traced(times, load, rules) else _run
    return run(times, load, rules, trace)


def _call_host(
    function: Callable[..., Any],
    shapes: Sequence[tuple[int, ...]],
    times: Array,
    load: Load,
    rules: Rules,
    trace: Trace | None,
) -> Any:
    """Call a function of `figures`, whose results have these shapes.

    If a kernel cannot run, its time is infinite, and so are all results.
    """
    dtype = times.dtype

    def call(times: Any, load: Load, rules: Rules) -> Any:
        if not np.isfinite(times).all():
            return tuple(np.full(shape, np.inf, dtype) for shape in shapes)
        load, rules = jax.device_get((load, rules))
        results = function(np.asarray(times, float), *on_host(load, rules, trace))
        return tuple(np.asarray(x, dtype) for x in results)

    if not traced(times, load, rules):
        return call(times, load, rules)
    types = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return jax.pure_callback(call, types, times, load, rules, vmap_method="sequential")


def _run(times: Array, load: Load, rules: Rules, trace: Trace | None) -> Any:
    return _call_host(simulate_run, [(_FIGURES,), (grid.CELLS,)], times, load, rules, trace)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _differentiable_run(times: Array, load: Load, rules: Rules, trace: Trace | None) -> Any:
    return _run(times, load, rules, trace)


@_differentiable_run.defjvp
def _run_jvp(trace: Trace | None, primals: Any, tangents: Any) -> Any:
    """The hardware moves the figures through the cells' times and through the cache's room."""
    (times, load, rules), (d_times, _, d_rules) = primals, tangents
    figures, usage = _differentiable_run(times, load, rules, trace)
    shapes = [(_FIGURES,), (_FIGURES, grid.CELLS), (_FIGURES,)]
    _, by_time, by_room = _call_host(differentiate_run, shapes, times, load, rules, trace)
    d_figures = by_time @ d_times + by_room * d_rules.room
    # Work is done as fast as tokens come out.
    d_usage = usage * (d_figures[_THROUGHPUT] / figures[_THROUGHPUT])
    return (figures, usage), (d_figures, d_usage)
