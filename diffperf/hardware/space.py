"""Bounded, well-scaled coordinates for optimising hardware."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from diffperf.errors import InputError
from diffperf.hardware.changes import resolve
from diffperf.hardware.model import Hardware, parameter

_EDGE = 1e-6
"""A value on a bound is encoded this share of the way inside, where its logit is finite."""


# Not an `eqx.Module`, whose methods hash by value: `jax.jit(space.decode)` could not hash arrays.
@jax.tree_util.register_pytree_node_class
class Space:
    """Chosen parameters of a GPU as an unconstrained vector.

    Gradients in SI units are near 1e-18, below Adam's epsilon. Here each coordinate is the
    logit of the parameter's place between its bounds on a log scale (linear if the lower
    bound is zero), so every vector decodes to a design within bounds and steps of 0.1 suit
    all of them.

        space = Space(hw, {"sm.count": (64, 192), "dram.bandwidth": ("2 TB/s", "8 TB/s")})
        jax.grad(lambda z: simulate(space.decode(z), work).time)(space.encode(hw))
    """

    hardware: Hardware
    names: tuple[str, ...]
    low: Array
    high: Array

    def __init__(self, hardware: Hardware, bounds: Mapping[str, Sequence[float | str]]):
        if not bounds:
            raise InputError("a space needs at least one parameter with (low, high) bounds")
        pairs = []
        for path, pair in bounds.items():
            current = hardware.get(path)
            if not _is_pair(pair):
                raise InputError(
                    f"the bounds of {path} must be a pair (low, high), not {pair!r:.60}"
                )
            low, high = (float(resolve(path, parameter(path), bound, current)) for bound in pair)
            if not low < high:
                raise InputError(f"the bounds of {path} must rise, but are {low:g} and {high:g}")
            pairs.append((low, high))
        self.hardware = hardware
        self.names = tuple(bounds)
        self.low, self.high = (jnp.asarray(side, dtype=float) for side in np.array(pairs).T)

    def encode(self, hardware: Hardware) -> Array:
        """The coordinates of a design. A value outside its bounds goes to the nearer one."""
        values = jnp.stack(jnp.broadcast_arrays(*map(hardware.get, self.names)), axis=-1)
        return self.coordinates(values)

    def coordinates(self, values: ArrayLike) -> Array:
        """The inverse of `values`."""
        values = jnp.clip(values, self.low, self.high)
        logarithmic, low = self._scale()
        place = jnp.where(
            logarithmic,
            jnp.log(jnp.where(logarithmic, values, 1) / low) / jnp.log(self._span()),
            values / self.high,
        )
        return jax.scipy.special.logit(jnp.clip(place, _EDGE, 1 - _EDGE))

    def values(self, coordinates: ArrayLike) -> Array:
        """The parameters in SI units, along the last axis in the order of `names`."""
        place = jax.nn.sigmoid(jnp.asarray(coordinates, dtype=float))
        logarithmic, low = self._scale()
        values = jnp.where(logarithmic, low * self._span() ** place, self.high * place)
        # Rounding may overshoot a bound. Clip the value, but keep its gradient.
        return values + jax.lax.stop_gradient(jnp.clip(values, self.low, self.high) - values)

    def decode(self, coordinates: ArrayLike) -> Hardware:
        """The design at these coordinates. Leading axes give a batch of designs."""
        if np.shape(coordinates)[-1:] != (len(self.names),):
            raise InputError(
                f"expected {len(self.names)} coordinates on the last axis, "
                f"but got shape {np.shape(coordinates)}"
            )
        values = self.values(coordinates)
        return self.hardware.replace({path: values[..., i] for i, path in enumerate(self.names)})

    def __repr__(self) -> str:
        return f"Space({', '.join(self.names)})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        return (self.hardware, self.low, self.high), self.names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: Sequence[Any]) -> "Space":
        space = object.__new__(cls)
        space.names = names
        space.hardware, space.low, space.high = children
        return space

    def _scale(self) -> tuple[Array, Array]:
        """Which parameters are on a log scale, and their lower bounds. The others get a safe 1."""
        logarithmic = self.low > 0
        return logarithmic, jnp.where(logarithmic, self.low, 1)

    def _span(self) -> Array:
        """The upper bound over the lower. A linear parameter gets 2, whose logarithm is not 0."""
        logarithmic, low = self._scale()
        return jnp.where(logarithmic, self.high / low, 2)


def _is_pair(bounds: Any) -> bool:
    if not isinstance(bounds, list | tuple):
        return getattr(bounds, "shape", None) == (2,)
    return len(bounds) == 2 and not any(isinstance(x, list | tuple) or np.ndim(x) for x in bounds)
