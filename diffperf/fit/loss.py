"""The calibration loss: correlation, scale and the prior.

Correlation alone proves little, since a datasheet roofline has r = 0.99 and is 45% off. So each
family adds 1 - r to a robust error on log time, which pins the scale.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

TYPICAL_ERROR = 0.04
"""The scale of the log error, which weighs the rows against the prior."""
MOST_ROWS = 600
"""A family counts as this many independent rows at most. That balances the families, and
allows for neighbouring shapes erring together."""

_CORNER = 0.01
"""The log error is squared below this and absolute above."""
_OUTLIER = 0.7
"""Beyond about this log error, a row's pull fades."""


def robust_error(residual: Array | np.ndarray) -> Array:
    absolute = jnp.sqrt(residual**2 + _CORNER**2) - _CORNER
    return _OUTLIER * jnp.arctan(absolute / _OUTLIER)


def curvature(residual: Array) -> Array:
    """The slope of `robust_error` over the residual: its weight in reweighted least squares."""
    smooth = jnp.sqrt(residual**2 + _CORNER**2)
    return 1 / (smooth * (1 + ((smooth - _CORNER) / _OUTLIER) ** 2))


def family_loss(predicted: Array, measured: Array, mask: Array) -> Array:
    """The mean robust error plus 1 - Pearson r, over the log times that `mask` selects."""
    residual = predicted - measured
    error = jnp.sum(mask * robust_error(residual)) / jnp.maximum(mask.sum(), 1)
    # Outliers count for little in the correlation too.
    weight = mask / (1 + (jax.lax.stop_gradient(residual) / _OUTLIER) ** 4)
    weight = weight / jnp.maximum(weight.sum(), 1e-9)
    x, y = predicted - weight @ predicted, measured - weight @ measured
    # The floor keeps r defined, and flat, for rows that all take the same time.
    floor = TYPICAL_ERROR**2
    r = (weight @ (x * y) + floor) / jnp.sqrt((weight @ x**2 + floor) * (weight @ y**2 + floor))
    return error + (1 - r)


def prior_loss(log_values: Array, log_prior: np.ndarray, spread: np.ndarray) -> Array:
    """A normal prior on each parameter's logarithm."""
    return 0.5 * jnp.sum(((log_values - log_prior) / spread) ** 2)
