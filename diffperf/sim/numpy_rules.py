"""JAX's operations as NumPy functions of many rows.

Every array has its rows along one more axis, the last, whose length is 1 where all rows share a
value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

Rule = Callable[..., Any]

ELEMENTWISE: dict[str, Rule] = {
    **{name: getattr(np, name) for name in ("add", "abs", "ceil", "floor", "exp", "log", "sqrt")},
    **{name: getattr(np, name) for name in ("exp2", "expm1", "log1p", "sign", "square", "tanh")},
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "pow": np.power,
    "rem": np.fmod,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "div": np.true_divide,  # The cast of its result rounds whole numbers towards zero.
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": np.asarray,
    "stop_gradient": np.asarray,
}
_REDUCTIONS: dict[str, Rule] = {"reduce_sum": np.sum, "reduce_max": np.max, "reduce_min": np.min}


def numpy_rule(equation: JaxprEqn) -> Rule | None:
    """The function that does to each row what the equation does, if there is one here."""
    avals: list[Any] = [x.aval for x in (equation.outvars[0], *equation.invars)]
    (shape, *sizes), dtype, params = [x.shape for x in avals], avals[0].dtype, equation.params
    match equation.primitive.name:
        case "select_n" if len(sizes) == 3:
            return lambda which, off, on: np.where(which, on, off)
        case "div" if dtype.kind == "f":
            return np.divide
        case "div" | "pow" | "convert_element_type" as name:
            return lambda *xs: ELEMENTWISE[name](*xs).astype(dtype)
        case name if name in ELEMENTWISE:
            return ELEMENTWISE[name]
        case "integer_pow":
            return lambda x: x ** params["y"]
        case "round" if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return np.rint
        case "bitcast_convert_type" if sizes[0] == shape:
            return lambda x: x.view(dtype)
        case name if name in _REDUCTIONS:
            return lambda x: _REDUCTIONS[name](x, params["axes"]).astype(dtype)
        case "argmax":
            return lambda x: x.argmax(*params["axes"]).astype(dtype)
        case "iota":
            return lambda: np.indices(shape, dtype)[params["dimension"], ..., None]
        case "empty2":
            return lambda: np.zeros((*shape, 1), dtype)
        case "squeeze" | "reshape" as name if name == "squeeze" or params["dimensions"] is None:
            return lambda x: x.reshape(*shape, x.shape[-1])
        case "broadcast_in_dim":
            lengths = dict(zip(params["broadcast_dimensions"], sizes[0], strict=True))
            placed = [lengths.get(axis, 1) for axis in range(len(shape))]
            return lambda x: np.broadcast_to(x.reshape(*placed, x.shape[-1]), (*shape, x.shape[-1]))
        case "transpose":
            return lambda x: x.transpose(*params["permutation"], len(shape))
        case "slice":
            strides = params["strides"] or [1] * len(shape)
            part = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            return lambda x: x[part]
        case "pad" if _only_adds_at_the_ends(params["padding_config"]):
            starts = (low for low, *_ in params["padding_config"])
            part = tuple(slice(low, low + n) for low, n in zip(starts, sizes[0], strict=True))
            return functools.partial(_padded, shape, part)
        case "stack":
            return lambda *xs: np.stack(with_equal_rows(xs), params["axis"])
        case "concatenate":
            return lambda *xs: np.concatenate(with_equal_rows(xs), params["dimension"])
        case "unstack":
            return lambda x: np.moveaxis(x, params["axis"], 0)
        case "split":
            return lambda x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "dynamic_slice" if len(sizes[0]) == 1 and shape == (1,):
            return lambda x, index: _taken(x, index)[None]
        case "gather" if params["slice_sizes"] == (1,) and sizes[1][-1] == 1:
            return functools.partial(_gathered, shape, params)
    return None


def with_equal_rows(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    rows = max(x.shape[-1] for x in arrays)
    return [x if x.shape[-1] == rows else np.broadcast_to(x, (*x.shape[:-1], rows)) for x in arrays]


def _only_adds_at_the_ends(padding: Sequence[tuple[int, int, int]]) -> bool:
    return all(low >= 0 and high >= 0 and between == 0 for low, high, between in padding)


def _padded(shape: tuple[int, ...], part: Any, x: np.ndarray, filler: np.ndarray) -> np.ndarray:
    x, filler = with_equal_rows([x, filler])
    result = np.full((*shape, x.shape[-1]), filler)
    result[part] = x
    return result


def _taken(vector: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Each row's entry at its own index, or the nearest entry if that is out of range."""
    return vector[index.clip(0, len(vector) - 1), np.arange(vector.shape[-1])]


def _gathered(shape: Any, params: Any, vector: np.ndarray, indices: np.ndarray) -> np.ndarray:
    index, filler = indices.reshape(*shape, indices.shape[-1]), params["fill_value"]
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return _taken(vector, index)
    return np.where((index >= 0) & (index < len(vector)), _taken(vector, index), filler)
