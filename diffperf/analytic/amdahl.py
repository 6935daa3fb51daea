"""Amdahl's law, Gustafson's, and how much of a chip to specialise.

In the allocation form a share `x` of the resources goes to specialised hardware that is `R`
times as efficient as programmable hardware. A value-scalable fraction `S` of the work runs only
on the programmable rest. Relative to a wholly programmable chip, the time is

    T(x) = (1 - S) / (1 + (R - 1) x) + S / (1 - x)

The thresholds `S_c = 1 - 1/R` and `R_c = 1 / (1 - S)` are those of arXiv 2603.20654. This `T`
is our reconstruction that yields them. Every function broadcasts and is differentiable.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from diffperf.analytic.roofline import roofline
from diffperf.errors import InputError
from diffperf.hardware.area import area
from diffperf.hardware.model import Hardware
from diffperf.sim.relax import with_trend
from diffperf.simulation import simulate
from diffperf.workload import LARGEST_SIZE, Workload, traced

__all__ = [
    "Estimate",
    "classical",
    "critical_fraction",
    "critical_ratio",
    "estimate",
    "gustafson",
    "optimal_allocation",
    "optimal_speedup",
    "time",
]

_NEAR_ZERO = 1e-6
"""Where a derivative is infinite at 0, it is taken at this value instead."""


def _checked(name: str, value: Any, valid: Callable[[Any], Any], wanted: str) -> Array:
    """`value` as floats. It is checked unless it is traced."""
    if traced(value):
        return jnp.asarray(value, dtype=float)
    try:
        numbers = np.asarray(value, dtype=float)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a number, but got {value!r:.60}") from None
    if (wrong := ~valid(numbers)).any():
        raise InputError(f"{name} must be {wanted}, but got {numbers[wrong][0]:g}")
    return jnp.asarray(numbers)


def _fraction(name: str, value: Any) -> Array:
    return _checked(name, value, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")


def _positive(name: str, value: Any) -> Array:
    return _checked(name, value, lambda x: (x > 0) & (x <= LARGEST_SIZE), "above 0 and finite")


def _inputs(scalable_fraction: Any, efficiency_ratio: Any) -> tuple[Array, Array]:
    return (
        _fraction("the scalable fraction", scalable_fraction),
        _positive("the efficiency ratio", efficiency_ratio),
    )


def _off_zero(x: Array) -> Array:
    """`x`, with each 0 replaced by `_NEAR_ZERO`. Its derivative is still that of `x`."""
    return x + _NEAR_ZERO * (x == 0)


def _root(x: Array) -> Array:
    """The square root, with a finite derivative at 0."""
    return with_trend(jnp.sqrt(x), jnp.sqrt(_off_zero(x)))


def _quotient(top: ArrayLike, bottom: Array) -> Array:
    """`top / bottom` for numbers that are not negative, with 0 / 0 = 0."""
    near = top / _off_zero(bottom)
    return with_trend(jnp.where((bottom == 0) & (near > 0), jnp.inf, near), near)


def classical(parallel_fraction: ArrayLike, processors: ArrayLike) -> Array:
    """Amdahl's speedup of a fixed problem: `1 / (1 - p + p / n)`."""
    p = _fraction("the parallel fraction", parallel_fraction)
    return 1 / (1 - p + p / _positive("the number of processors", processors))


def gustafson(parallel_fraction: ArrayLike, processors: ArrayLike) -> Array:
    """Gustafson's speedup of a problem that grows to fill the machine: `1 - p + p n`."""
    p = _fraction("the parallel fraction", parallel_fraction)
    return 1 - p + p * _positive("the number of processors", processors)


def time(allocation: ArrayLike, scalable_fraction: ArrayLike, efficiency_ratio: ArrayLike) -> Array:
    """`T(x)`. It is infinite at `x = 1` unless `S = 0`."""
    x = _fraction("the allocation", allocation)
    s, r = _inputs(scalable_fraction, efficiency_ratio)
    return (1 - s) / (1 - x + r * x) + _quotient(s, 1 - x)


def critical_fraction(efficiency_ratio: ArrayLike) -> Array:
    """`S_c = 1 - 1/R`: from this scalable fraction up, nothing should be specialised."""
    return 1 - 1 / _positive("the efficiency ratio", efficiency_ratio)


def critical_ratio(scalable_fraction: ArrayLike) -> Array:
    """`R_c = 1 / (1 - S)`: the efficiency that specialisation must exceed. Infinite at `S = 1`."""
    return _quotient(1.0, 1 - _fraction("the scalable fraction", scalable_fraction))


def _specialised(scalable_fraction: Any, efficiency_ratio: Any) -> tuple[Array, Array, Array]:
    """Where specialising pays, and `S` and `R`.

    Where it does not pay, `S` and `R` get stand-ins that keep the unused branch's gradient finite.
    """
    s, r = _inputs(scalable_fraction, efficiency_ratio)
    # The margin keeps S = 0.9, R = 10 on the threshold although 0.9 is not a binary fraction.
    pays = s < 1 - 1 / r - jnp.finfo(s.dtype).eps
    return pays, jnp.where(pays, s, 0.5), jnp.where(pays, r, 4.0)


def optimal_allocation(scalable_fraction: ArrayLike, efficiency_ratio: ArrayLike) -> Array:
    """The `x` that minimises `T`: `(a - b) / (a + (R - 1) b)` with `a = sqrt((1 - S)(R - 1))`
    and `b = sqrt(S)`, and exactly 0 from the threshold on, where its derivative is 0 too."""
    pays, s, r = _specialised(scalable_fraction, efficiency_ratio)
    a, b = jnp.sqrt((1 - s) * (r - 1)), _root(s)
    return jnp.where(pays, (a - b) / (a + (r - 1) * b), 0.0)


def optimal_speedup(scalable_fraction: ArrayLike, efficiency_ratio: ArrayLike) -> Array:
    """`1 / T(x*) = R / (sqrt(1 - S) + sqrt(S (R - 1)))**2`, and 1 from the threshold on."""
    pays, s, r = _specialised(scalable_fraction, efficiency_ratio)
    return jnp.where(pays, r / (jnp.sqrt(1 - s) + _root(s) * jnp.sqrt(r - 1)) ** 2, 1.0)


class Estimate(eqx.Module):
    """The allocation form's inputs for one workload on one GPU."""

    scalable_fraction: Array
    efficiency_ratio: Array
    present_allocation: Array
    """The tensor cores' share of this GPU's silicon."""

    @property
    def allocation(self) -> Array:
        return optimal_allocation(self.scalable_fraction, self.efficiency_ratio)

    @property
    def speedup(self) -> Array:
        """The speedup of the optimum over a wholly programmable chip."""
        return optimal_speedup(self.scalable_fraction, self.efficiency_ratio)

    @property
    def headroom(self) -> Array:
        """The speedup of the optimum over this GPU."""
        now = time(self.present_allocation, self.scalable_fraction, self.efficiency_ratio)
        return now * self.speedup


def estimate(hardware: Hardware, workload: Workload, *, smooth: bool = False) -> Estimate:
    """`S` and `R` from a simulation, with tensor cores as the specialised hardware.

    The resource is silicon. `R` is the tensor peak for each unit of tensor area, at the
    workload's precisions, over the fp32 peak for each unit of all the other area. `S` is the
    value at which `T` divides the time as the simulator does: into the tensor FLOPs at peak,
    and everything else.
    """
    result, roofs = simulate(hardware, workload, smooth=smooth), roofline(hardware, workload)
    silicon = area(hardware)
    x = silicon.blocks["tensor"] / silicon.total
    rate = roofs.tensor_flops / _off_zero(roofs.tensor_time)
    rate = jnp.where(roofs.tensor_flops > 0, rate, hardware.peak("fp16"))
    r = rate / hardware.peak("fp32") * (1 - x) / x
    tensor_share = jnp.minimum(roofs.tensor_time / _off_zero(result.time), 1)
    # Each term of T is work over a speed, so each part's work is its time times that speed.
    specialised_work = tensor_share * (1 - x + r * x)
    scalable_work = (1 - tensor_share) * (1 - x)
    s = scalable_work / (scalable_work + specialised_work)
    return Estimate(*jnp.broadcast_arrays(s, r, x))
