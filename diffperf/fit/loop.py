"""The optimiser: an optax loop over minibatches, then Gauss-Newton steps to settle it."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from diffperf.fit import loss
from diffperf.fit.rows import CHUNK, FITTED, fitted_values
from diffperf.fit.targets import Target
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.hardware.space import Space

Progress = Callable[[int, int], None]

_LEARNING_RATE = 0.08
_SETTLING_STEPS = 10
_SETTLING_ROWS = 16 * CHUNK
_LARGEST_MOVE = 0.7
"""The most that one coordinate changes in one Gauss-Newton step."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """Targets, the parameters that are free to fit them, and their prior."""

    targets: Sequence[Target]
    start: Hardware
    """Where the fit starts, and the centre of the prior."""
    free: tuple[str, ...]

    @property
    def columns(self) -> np.ndarray:
        """The free parameters' indices in `FITTED`, and so in a Jacobian."""
        return np.array([FITTED.index(path) for path in self.free], int)

    @property
    def spread(self) -> np.ndarray:
        """The prior's standard deviation of each free parameter's logarithm."""
        return np.array([PARAMETERS[path].spread for path in self.free])

    def solve(self, steps: int, seed: int, progress: Progress | None = None) -> np.ndarray:
        """The `FITTED` parameters at the least loss; NaN for those that are not free."""
        report = progress or (lambda done, total: None)
        total = steps * 3 // 2  # Settling is reported as the last third.
        search = _Search(self, np.random.default_rng(seed))
        coordinates = search.descend(steps, lambda step: report(step, total))
        coordinates = search.settle(
            coordinates,
            lambda step: report(steps + step * (total - steps) // _SETTLING_STEPS, total),
        )
        report(total, total)
        return search.values(coordinates)


class _Search:
    """A problem in the bounded coordinates of a `Space`."""

    def __init__(self, problem: Problem, random: np.random.Generator):
        self.problem, self.random, self.columns = problem, random, problem.columns
        bounds = {path: (PARAMETERS[path].low, PARAMETERS[path].high) for path in problem.free}
        space = Space(problem.start, bounds)
        # A start on a bound would have no gradient.
        self.start = np.clip(jax.jit(space.encode)(problem.start), -5, 5)
        self.decode = jax.jit(space.values)
        self.log_slope = jax.jit(jax.grad(lambda z: jnp.log(space.values(z)).sum()))
        centre = np.log(np.clip(fitted_values(problem.start)[self.columns], space.low, space.high))
        self.prior = jax.jit(
            jax.value_and_grad(
                lambda z: loss.prior_loss(jnp.log(space.values(z)), centre, problem.spread)
            )
        )

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        values = np.full(len(FITTED), np.nan)
        values[self.columns] = self.decode(coordinates)
        return values

    def descend(self, steps: int, report: Callable[[int], None]) -> np.ndarray:
        """Adam, with one minibatch of each family in every step."""
        schedule = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, steps // 20, steps + 1)
        optimiser = optax.adam(schedule, b2=0.99)

        @jax.jit
        def update(coordinates: Array, state: optax.OptState, by_log: Array) -> tuple:
            gradient = by_log * self.log_slope(coordinates) + self.prior(coordinates)[1]
            change, state = optimiser.update(gradient, state)
            return optax.apply_updates(coordinates, change), state

        weights = [target.weight for target in self.problem.targets]
        coordinates, state = self.start, optimiser.init(self.start)
        for step in range(steps):
            values = self.values(coordinates)
            gradients = [self._minibatch_gradient(each, values) for each in self.problem.targets]
            by_log = (weights @ np.array(gradients))[self.columns]
            coordinates, state = update(coordinates, state, by_log)
            report(step)
        return np.asarray(coordinates)

    def _minibatch_gradient(self, target: Target, values: np.ndarray) -> Array:
        """The gradient of one family's loss by the logarithms of the `FITTED` parameters."""
        rows = target.sample(CHUNK, self.random)
        padded, mask = np.resize(rows, CHUNK), np.arange(CHUNK) < len(rows)
        predicted, jacobian = target.chunk(values, padded, exact=False)
        return _gradient_by_parameter(predicted, jacobian, target.measured[padded], mask)

    def settle(self, coordinates: np.ndarray, report: Callable[[int], None]) -> np.ndarray:
        """Levenberg-Marquardt steps, which follow the narrow valleys that Adam crawls along."""
        samples = [target.sample(_SETTLING_ROWS, self.random) for target in self.problem.targets]
        current, damping = self._quadratic_model(coordinates, samples), 1e-3
        for step in range(_SETTLING_STEPS):
            value, gradient, hessian = current
            damped = hessian + np.diag(damping * np.diag(hessian) + 1e-3)
            move = np.clip(np.linalg.solve(damped, -gradient), -_LARGEST_MOVE, _LARGEST_MOVE)
            moved = (coordinates + move).astype(coordinates.dtype)
            trial = self._quadratic_model(moved, samples)
            if trial[0] < value:
                coordinates, current, damping = moved, trial, damping / 5
            else:
                damping *= 10
            report(step)
        return coordinates

    def _quadratic_model(
        self, coordinates: np.ndarray, samples: Sequence[np.ndarray]
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, its gradient and its Gauss-Newton Hessian."""
        values, slope = self.values(coordinates), np.asarray(self.log_slope(coordinates), float)
        value, gradient = jax.device_get(self.prior(coordinates))
        hessian = np.diag((slope / self.problem.spread) ** 2)
        for target, rows in zip(self.problem.targets, samples, strict=True):
            residual, jacobian = target.linearised(values, rows)
            jacobian = jacobian[:, self.columns] * slope
            # Padded to one length, so that the loss compiles once.
            measured = np.resize(target.measured[rows], _SETTLING_ROWS)
            predicted = np.resize(residual, _SETTLING_ROWS) + measured
            mask = np.arange(_SETTLING_ROWS) < len(rows)
            family_loss, by_row, curvature = jax.device_get(_loss_terms(predicted, measured, mask))
            value = value + target.weight * float(family_loss)
            gradient = gradient + target.weight * by_row[mask] @ jacobian
            hessian += target.weight / len(rows) * (jacobian.T * curvature[mask]) @ jacobian
        return value, gradient, hessian


@jax.jit
def _gradient_by_parameter(
    predicted: Array, jacobian: Array, measured: Array, mask: Array
) -> Array:
    return jax.grad(loss.family_loss)(predicted, measured, mask) @ jacobian


@jax.jit
def _loss_terms(predicted: Array, measured: Array, mask: Array) -> tuple[Array, Array, Array]:
    """A family's loss, and its gradient and curvature by each row's prediction."""
    value, gradient = jax.value_and_grad(loss.family_loss)(predicted, measured, mask)
    return value, gradient, loss.curvature(predicted - measured)
