"""A function of one row, laid out so that XLA runs it fast over many rows on a CPU.

`jax.vmap` puts the rows first, so the processor's vectors would lie along a program's few ops. Here
the rows come last. And XLA, left to itself, splits the arithmetic at every division and copies all
that leads up to it into each part. Here each value is either stored once or kept within one loop.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from diffperf.sim.folding import bind
from diffperf.sim.graph import Body, Operation, Value, flattened

_DEAR = {"div", "rem", "sqrt", "rsqrt", "exp", "exp2", "log", "log1p", "pow", "tanh", "logistic"}
"""XLA stores the result of one of these if it has two readers."""
_ELEMENTWISE = _DEAR | {
    *("add", "add_any", "sub", "mul", "neg", "abs", "sign", "square", "integer_pow"),
    *("max", "min", "clamp", "floor", "ceil", "round", "is_finite", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"),
    *("convert_element_type", "bitcast_convert_type"),
}
_MANY = 2**15
_CHUNK = 8192
"""Rows whose stored values fit in the processor's cache."""
_REPEATED = 12
"""Up to this many operations cost less to repeat than their result costs to store and load."""


def are_many(rows: int) -> bool:
    """Whether a CPU has so many rows to run that running fast matters more than compiling fast."""
    return rows >= _MANY and jax.default_backend() == "cpu"


def mapped(function: Callable[..., Any], count: int, *rows: Any) -> Any:
    """`jax.vmap` over the first axis of all leaves. On a CPU it is faster, and has no gradient."""
    if jax.default_backend() != "cpu":
        return jax.vmap(function, axis_size=count)(*rows)
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)
    closed, returned = jax.make_jaxpr(function, return_shape=True)(*one)
    leaves = jax.tree.leaves(rows)
    results = over_rows(closed, leaves, [True] * len(leaves), count)
    return jax.tree.unflatten(jax.tree.structure(returned), results)


def over_rows(
    closed: ClosedJaxpr, arguments: Sequence[Any], varies: Sequence[bool], count: int
) -> list[Array]:
    """Like `jax.vmap` over the first axis of the arguments that vary, but not differentiable."""
    whole, chunks = flattened(closed, varies), -(-count // _CHUNK)
    size = -(-count // chunks)

    def in_chunks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, chunks * size - count), *[(0, 0)] * (x.ndim - 1)], mode="edge")
        return padded.reshape(chunks, size, *x.shape[1:])

    def chunk(rows: list[Array | None]) -> list[Array]:
        pairs = zip(arguments, rows, strict=True)
        given = [x if own is None else jnp.moveaxis(own, 0, -1) for x, own in pairs]
        return [jnp.moveaxis(x, -1, 0) for x in _run(whole, given, {}, size)]

    if chunks == 1:
        return chunk([x if flag else None for x, flag in zip(arguments, varies, strict=True)])
    rows = [in_chunks(x) if flag else None for x, flag in zip(arguments, varies, strict=True)]
    _, results = lax.scan(lambda _, rows: (None, chunk(rows)), None, rows, chunks)
    return [x.reshape(chunks * size, *x.shape[2:])[:count] for x in results]


def _is_fusible(operation: Operation) -> bool:
    return operation.name in _ELEMENTWISE and operation.outputs[0].varies


def _loops(body: Body, is_stored: Callable[[Value, int], bool]) -> dict[Value, set[Value]]:
    """For each elementwise value, the stored values in whose loops it is worked out.

    `is_stored` decides for a value that several loops read, given their number.
    """
    loops: dict[Value, set[Value]] = collections.defaultdict(set)
    forced = set(body.results)
    for operation in reversed(body.operations):
        if not _is_fusible(operation):
            forced.update(operation.inputs, *(inner.captured for inner in operation.bodies))
            continue
        (value,) = operation.outputs
        readers = len(loops[value]) if value.dtype.kind == "f" else 1
        if value in forced or (readers > 1 and is_stored(value, readers)):
            loops[value] = {value}
        for x in operation.inputs:
            if x.shape == value.shape:
                loops[x] |= loops[value]
            else:
                forced.add(x)
    return loops


def _stored(body: Body) -> set[Value]:
    """The values that are read from outside a loop, or that would cost too much to repeat."""
    sizes = collections.Counter(x for each in _loops(body, lambda *_: True).values() for x in each)
    loops = _loops(body, lambda value, readers: sizes[value] * (readers - 1) > _REPEATED)
    return {value for value, each in loops.items() if value in each}


def _run(body: Body, arguments: Sequence[Any], outer: dict[Value, Any], count: int) -> list[Array]:
    """A body's results, each with its rows along a last axis."""
    arrays = outer | dict(zip(body.parameters, arguments, strict=True))
    stored = _stored(body)

    def read(value: Value) -> Any:
        return arrays[value] if value.constant is None else value.constant

    @functools.cache
    def spread(value: Value, shape: tuple[int, ...]) -> Array:
        axes = [*range(len(value.shape)), *[len(shape)] * value.varies]
        return lax.broadcast_in_dim(read(value), (*shape, count), axes)

    for operation in body.operations:
        first, inputs = operation.outputs[0], operation.inputs
        if not first.varies:
            outputs = bind(operation.equation, [read(x) for x in inputs])
        elif _is_fusible(operation):
            (result,) = bind(operation.equation, [spread(x, first.shape) for x in inputs])
            outputs = [_kept(result) if first in stored else _passed_on(operation, result)]
        elif operation.name == "broadcast_in_dim":
            axes = (*operation.equation.params["broadcast_dimensions"], len(first.shape))
            outputs = [lax.broadcast_in_dim(read(inputs[0]), (*first.shape, count), axes)]
        elif operation.name == "scan":
            carry = [spread(x, x.shape) for x in inputs[: operation.equation.params["num_carry"]]]
            outputs = _scan(operation, carry, list(map(read, inputs[len(carry) :])), arrays, count)
        elif operation.name == "cond":
            outputs = _cond(operation, read(inputs[0]), arrays, count)
        else:
            row_axes = [len(x.shape) if x.varies else None for x in inputs]
            on_rows = jax.vmap(functools.partial(bind, operation.equation), (row_axes,), -1)
            outputs = on_rows([read(x) for x in inputs])
        arrays.update(zip(operation.outputs, outputs, strict=True))
    return [spread(x, x.shape) for x in body.results]


def _kept(result: Array) -> Array:
    """Divided by a 1 that XLA cannot see, so that it stores the result. It removes barriers."""
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    return lax.div(result, (lax.eq(result, result) | lax.ne(result, result)).astype(result.dtype))


def _passed_on(operation: Operation, result: Array) -> Array:
    """A dear result gets one reader that does nothing, and which XLA does not remove."""
    if operation.name not in _DEAR or not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    number = jnp.finfo(result.dtype)
    return lax.reduce_precision(result, number.nexp, number.nmant)


def _scan(
    scan: Operation, carry: list[Array], scanned: list[Any], outer: dict[Value, Any], count: int
) -> list[Array]:
    def step(carry: list[Array], now: list[Any]) -> tuple[list[Array], list[Array]]:
        results = _run(scan.bodies[0], [*carry, *now], outer, count)
        return results[: len(carry)], results[len(carry) :]

    params = scan.equation.params
    carry, stacked = lax.scan(step, carry, scanned, params["length"], params["reverse"])
    return [*carry, *stacked]


def _cond(cond: Operation, index: Array, outer: dict[Value, Any], count: int) -> list[Array]:
    """A side that no row takes is not run."""
    sides = [functools.partial(_run, body, [], outer, count) for body in cond.bodies]
    if not cond.inputs[0].varies:
        return lax.switch(index, sides)
    outputs = [jnp.zeros((*x.shape, count), x.dtype) for x in cond.outputs]
    for number, side in enumerate(sides):
        taken = lax.cond(jnp.any(index == number), side, lambda kept=outputs: kept)
        outputs = [jnp.where(index == number, *pair) for pair in zip(taken, outputs, strict=True)]
    return outputs
