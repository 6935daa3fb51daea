"""Specialising a function to what stays fixed.

A study or a caller's `jax.jit` often varies only some of the hardware's parameters. The simulator
has every variant of every kernel and picks among them with `where`, so most of its code is then
dead or constant. This works that part out in NumPy, before JAX differentiates or XLA compiles.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.interpreters import partial_eval

from diffperf.sim.numpy_rules import ELEMENTWISE, numpy_rule

Packed = tuple[tuple[bytes, Any, tuple[int, ...]] | None, ...]
"""Leaves in a form that can be hashed: the bytes, type and shape of each, or None if it varies."""

_NEUTRAL = {"add": 0, "add_any": 0, "mul": 1, "and": True, "or": False}
_NEUTRAL_ON_THE_RIGHT = {"sub": 0, "div": 1}
_ABSORBING = {"mul": 0, "and": False, "or": True}
_PLACE_OF_BODY = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def specialised(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`function` for arguments like `examples`, with all that does not depend on them worked out.

    A product with a fixed zero is zero, even where the other factor is infinite.
    """
    whole, returned = jax.make_jaxpr(function, return_shape=True)(*examples)
    folded = jax.make_jaxpr(lambda *leaves: _fold(whole, leaves, {}))(*jax.tree.leaves(examples))
    pruned, _ = partial_eval.dce_jaxpr(folded.jaxpr, [True] * len(folded.out_avals), True)
    run, tree = jaxpr_as_fun(ClosedJaxpr(pruned, folded.consts)), jax.tree.structure(returned)
    return lambda *arguments: jax.tree.unflatten(tree, run(*jax.tree.leaves(arguments)))


def called_specialised(function: Callable[..., Any], arguments: Any, *static: Hashable) -> Any:
    """`function(*arguments, *static)`, specialised to the leaves that are not traced.

    Calls in which those leaves are equal share one trace.
    """
    leaves, tree = jax.tree.flatten(arguments)
    varies = [not _is_known(leaf) for leaf in leaves]
    return _jitted(function, tree, packed(leaves, varies), static)(list(compress(leaves, varies)))


@functools.lru_cache(64)
def _jitted(function: Callable[..., Any], tree: Any, fixed: Packed, static: Any) -> Any:
    def run(varied: list[Any]) -> Any:
        return function(*tree.unflatten(unpacked(fixed, varied)), *static)

    return jax.jit(lambda varied: specialised(run, varied)(varied))


def packed(leaves: Sequence[Any], varies: Sequence[bool]) -> Packed:
    arrays = (None if flag else np.asarray(x) for x, flag in zip(leaves, varies, strict=True))
    return tuple(x if x is None else (x.tobytes(), x.dtype, x.shape) for x in arrays)


def unpacked(fixed: Packed, varied: Sequence[Any]) -> list[Any]:
    """All the leaves again, with `varied` in the places of those that vary."""
    given = iter(varied)
    return [constants(np.frombuffer(*x[:2]).reshape(x[2])) if x else next(given) for x in fixed]


def constants(tree: Any) -> Any:
    """The same values in NumPy. A single number becomes a scalar, so that a model's `+=` cannot
    change it in place."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[()], tree)


def _is_known(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)


def _is_all(value: Any, number: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(np.all(value == number))


def _fold(closed: ClosedJaxpr, arguments: Sequence[Any], seen: dict[Any, Any]) -> list[Any]:
    """Trace the equations that have an unknown input. `seen` has those that are traced already."""
    jaxpr: Jaxpr = closed.jaxpr
    given = *closed.consts, *arguments
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

    def read(atom: Any) -> Any:
        value = atom.val if isinstance(atom, Literal) else values[atom]
        return np.asarray(value, atom.aval.dtype) if _is_known(value) else value

    for equation in jaxpr.eqns:
        outputs = _equation(equation, [read(x) for x in equation.invars], seen)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _equation(equation: JaxprEqn, inputs: list[Any], seen: dict[Any, Any]) -> Sequence[Any]:
    name, params, known = equation.primitive.name, equation.params, all(map(_is_known, inputs))
    if name == "jit" or (name in _PLACE_OF_BODY and known):
        return _fold(params[_PLACE_OF_BODY[name]], inputs, seen)
    if name == "cond" and _is_known(inputs[0]):
        return _fold(params["branches"][int(inputs[0])], inputs[1:], seen)
    if known and (result := in_numpy(equation, inputs)) is not None:
        return [result]
    if known:
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            return [np.asarray(x) for x in bind(equation, inputs)]
    if name == "scan":
        return _scan(equation, inputs)
    if (simpler := simplified(name, inputs)) is not None:
        return [_like(equation, simpler)]
    if name not in ELEMENTWISE and name != "broadcast_in_dim":
        return bind(equation, inputs)
    identities = ((x.shape, x.tobytes()) if _is_known(x) else id(x) for x in inputs)
    key = name, equation.outvars[0].aval, params.get("broadcast_dimensions"), *identities
    if key not in seen:
        seen[key] = bind(equation, inputs), inputs  # The inputs must keep their ids.
    return seen[key][0]


def in_numpy(equation: JaxprEqn, inputs: Sequence[Any]) -> np.ndarray | None:
    """The result, if NumPy has the operation."""
    if equation.primitive.multiple_results or (rule := numpy_rule(equation)) is None:
        return None
    with np.errstate(all="ignore"):
        return _like(equation, rule(*(np.asarray(x)[..., None] for x in inputs))[..., 0])


def _like(equation: JaxprEqn, value: Any) -> Any:
    """With the shape and type of the equation's result."""
    wanted: Any = equation.outvars[0].aval
    if _is_known(value):
        return np.broadcast_to(np.asarray(value).astype(wanted.dtype), wanted.shape)
    return value if value.shape == wanted.shape else jax.numpy.broadcast_to(value, wanted.shape)


def bind(equation: JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """The outputs of the equation's operation on these inputs."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def simplified(name: str, inputs: list[Any]) -> Any:
    """One of the inputs, if it is the result whatever the others are."""
    if name == "select_n":
        which, *cases = inputs
        return next((case for i, case in enumerate(cases) if _is_all(which, i)), None)
    if name in _NEUTRAL_ON_THE_RIGHT and _is_all(inputs[1], _NEUTRAL_ON_THE_RIGHT[name]):
        return inputs[0]
    if name in _NEUTRAL and (name in ("add", "add_any", "mul") or inputs[0].dtype == bool):
        for one, other in (inputs, inputs[::-1]):
            if _is_all(one, _NEUTRAL[name]):
                return other
            if name in _ABSORBING and _is_all(one, _ABSORBING[name]):
                return one
    return None


def _scan(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    """The same loop, with its body specialised to what is the same in every iteration."""
    params = equation.params
    fixed, carried = params["num_consts"], params["num_consts"] + params["num_carry"]
    scanned = inputs[carried:]
    steady = [x[0] if _is_known(x) and np.all(x == x[:1]) else None for x in scanned]

    def body(carry: Any, sliced: Any) -> Any:
        now = [x if same is None else same for x, same in zip(sliced, steady, strict=True)]
        outputs = _fold(params["jaxpr"], [*inputs[:fixed], *carry, *now], {})
        return outputs[: len(carry)], outputs[len(carry) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(body, inputs[fixed:carried], scanned, **options)
    return [*carry, *stacked]
