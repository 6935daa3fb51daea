"""A traced function of one row, run over many rows in NumPy, with nothing compiled.

XLA takes 5 to 30 seconds to compile a kernel model or its derivative. NumPy runs the same
operations in some tens of milliseconds, for one row or a thousand. Every array has its rows along
a last axis, whose length is 1 where all rows share a value.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from diffperf.sim.folding import bind
from diffperf.sim.graph import Body, Operation, Value, flattened
from diffperf.sim.numpy_rules import Rule, numpy_rule, with_equal_rows

Arrays = dict[Value, np.ndarray]
Interpreter = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
Missing = Callable[[Operation], Rule]
"""What to do about an operation that has no rule in NumPy."""

_MOST_AT_ONCE = 4096
"""Rows of a loop's iterations that run together. Longer arrays gain nothing."""


class _Step(NamedTuple):
    rule: Rule
    inputs: list[Value]
    output: Value | list[Value]
    spent: list[Value]
    """The values that nothing reads after this step."""


class _UnsupportedError(Exception):
    """NumPy has no rule here for an operation."""


def interpreted(closed: ClosedJaxpr) -> Interpreter | None:
    """The jaxpr as a function of arrays with their rows last; None if NumPy lacks an operation."""
    try:
        return _interpreter(closed, _refuse)
    except _UnsupportedError:
        return None


def mostly_interpreted(closed: ClosedJaxpr) -> Interpreter:
    """Like `interpreted`, but XLA runs each operation that NumPy lacks, so any jaxpr will do."""
    return _interpreter(closed, _compiled_alone)


def _interpreter(closed: ClosedJaxpr, missing: Missing) -> Interpreter:
    run = _function(flattened(closed, [True] * len(closed.in_avals)), missing)

    def quietly(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):  # The unused side of a `where` may divide by zero.
            return run(arguments, [])

    return quietly


def _reads(operation: Operation) -> list[Value]:
    return [*operation.inputs, *(x for body in operation.bodies for x in body.captured)]


def _function(body: Body, missing: Missing) -> Rule:
    """From a body's parameters, and the values that it captures, to its results."""
    steps, needed = [], dict.fromkeys(body.results)
    for operation in reversed(body.operations):
        inputs, outputs = _reads(operation), operation.outputs
        spent = [x for x in dict.fromkeys(inputs) if x not in needed]
        needed.update(dict.fromkeys(spent))
        several = operation.equation.primitive.multiple_results
        rule = _rule(operation, missing)
        steps.append(_Step(rule, inputs, outputs if several else outputs[0], spent))
    steps.reverse()
    constants = {x: np.asarray(x.constant)[..., None] for x in needed if x.constant is not None}

    def run(arguments: Sequence[np.ndarray], captured: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = zip((*body.parameters, *body.captured), (*arguments, *captured), strict=True)
        arrays: Arrays = constants | dict(given)
        for rule, inputs, output, spent in steps:
            result = rule(*map(arrays.__getitem__, inputs))
            if isinstance(output, list):
                arrays.update(zip(output, result, strict=True))
            else:
                arrays[output] = result
            for value in spent:
                del arrays[value]
        return [arrays[x] for x in body.results]

    return run


def _rule(operation: Operation, missing: Missing) -> Rule:
    if operation.bodies:
        return (_scan if operation.name == "scan" else _cond)(operation, missing)
    return numpy_rule(operation.equation) or missing(operation)


def _refuse(operation: Operation) -> Rule:
    raise _UnsupportedError(operation.name)


def _compiled_alone(operation: Operation) -> Rule:
    """XLA runs this one operation, which takes a few hundredths of a second to compile."""
    compiled = jax.jit(jax.vmap(lambda *xs: bind(operation.equation, xs), -1, -1))

    def run(*inputs: np.ndarray) -> Any:
        outputs = [np.asarray(x) for x in compiled(*with_equal_rows(inputs))]
        return outputs if operation.equation.primitive.multiple_results else outputs[0]

    return run


def _scan(scan: Operation, missing: Missing) -> Rule:
    """What does not depend on the carry runs for all iterations at once, as further rows."""
    (body,), params, own = scan.bodies, scan.equation.params, len(scan.inputs)
    carried, length = params["num_carry"], params["length"]
    before, looped = _split_at_the_carry(body, carried)
    run_before, run_looped = _function(before, missing), _function(looped, missing)
    order = -1 if params["reverse"] else 1

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        carry, captured, given = list(inputs[:carried]), inputs[own:], []
        rows = max(x.shape[-1] for x in inputs)
        at_once = max(_MOST_AT_ONCE // rows, 1)
        for first in range(0, length, at_once)[::order]:
            count = min(at_once, length - first)
            scanned = [_as_rows(x[first : first + count], rows) for x in inputs[carried:own]]
            found = run_before(
                scanned, [x if x.shape[-1] == 1 else np.tile(x, count) for x in captured]
            )
            for index in range(count)[::order]:
                part = slice(index * rows, (index + 1) * rows)
                now = [x if x.shape[-1] == 1 else x[..., part] for x in found]
                results = run_looped([*carry, *now], captured)
                carry = results[:carried]
                given.append(results[carried:])
        return [*carry, *(np.stack(with_equal_rows(x)) for x in zip(*given[::order], strict=True))]

    return run


def _split_at_the_carry(body: Body, carried: int) -> tuple[Body, Body]:
    """The part of a loop's body that reads no carry, and the rest, which reads that part."""
    dependent = set(body.parameters[:carried])
    first, second = [], []
    for operation in body.operations:
        if dependent.intersection(_reads(operation)):
            dependent.update(operation.outputs)
            second.append(operation)
        else:
            first.append(operation)
    read = dict.fromkeys((*(x for each in second for x in _reads(each)), *body.results))
    passed = [x for x in read if x.body is body and x not in dependent]
    return (
        Body(body.depth, body.parameters[carried:], first, passed, body.captured),
        Body(body.depth, body.parameters[:carried] + passed, second, body.results, body.captured),
    )


def _as_rows(iterations: np.ndarray, rows: int) -> np.ndarray:
    """[iteration, ..., row] as [..., iteration and row], one iteration's rows after another's."""
    whole = np.broadcast_to(iterations, (*iterations.shape[:-1], rows))
    return np.concatenate(list(whole), axis=-1)


def _cond(cond: Operation, missing: Missing) -> Rule:
    """A side that no row takes is not run."""
    sides = [_function(body, missing) for body in cond.bodies]
    ends = np.cumsum([0, *(len(body.captured) for body in cond.bodies)])

    def run(index: np.ndarray, *captured: np.ndarray) -> list[np.ndarray]:
        outputs: list[np.ndarray] = []
        for number in np.unique(index):
            taken = sides[number]([], captured[ends[number] : ends[number + 1]])
            pairs = zip(taken, outputs or taken, strict=True)
            outputs = [np.where(index == number, *pair) for pair in pairs]
        return outputs

    return run
