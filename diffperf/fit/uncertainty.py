"""How well the rows settle each parameter, and how far the fit misses them.

The posterior is approximated as normal in the parameters' logarithms, around the fit.
"""

import dataclasses

import numpy as np
from scipy.linalg import block_diag
from scipy.sparse.csgraph import connected_components
from scipy.special import stdtrit

from diffperf.fit import loss
from diffperf.fit.loop import Problem
from diffperf.hardware.model import PARAMETERS
from diffperf.hardware.origin import Estimate, FitRecord

Z90 = 1.645
"""A normal distribution's 90% interval, in standard deviations."""

_ROWS = 8192
_MAD_TO_SIGMA = 1.4826
_LEAST_NOISE = 0.005
_ROBUST_VARIANCE = 1.3
"""The robust loss gives up this much efficiency against least squares on normal noise."""
_IDENTIFIED = 0.5
"""Rows identify a parameter if they narrow its prior to this share or less."""
_CONFOUNDED = 0.85
"""Two parameters whose errors correlate more than this cannot be told apart."""
_AT_BOUND = 0.02
"""Within this share of its range, on a log scale, a parameter sits at its bound."""


@dataclasses.dataclass(frozen=True)
class Posterior:
    covariance: np.ndarray
    estimates: dict[str, Estimate]
    intervals: list[tuple[float, float]]
    """For each family, the 5th and 95th percentiles of log(measured / predicted)."""


def posterior(problem: Problem, values: np.ndarray, families: int) -> Posterior:
    """The posterior around the solution `values`.

    The first `families` of the problem's targets also get an interval of their error.
    """
    precision = np.diag(problem.spread**-2.0)
    samples = []
    for target in problem.targets:
        rows = target.sample(_ROWS, np.random.default_rng(0))
        residual, jacobian = target.linearised(values, rows)
        noise = max(_MAD_TO_SIGMA * np.median(np.abs(residual)), _LEAST_NOISE)
        if len(rows) < 2 * len(problem.free):  # So few rows can be matched by chance.
            noise = max(noise, loss.TYPICAL_ERROR)
        independent = min(len(target.measured), loss.MOST_ROWS) / len(rows)
        scaled = jacobian[:, problem.columns] * np.sqrt(independent / _ROBUST_VARIANCE) / noise
        precision += scaled.T @ scaled
        samples.append((residual, scaled, target.groups[rows]))
    covariance = np.linalg.inv(precision)

    intervals = [
        _interval(_left_out(residual, scaled, groups, covariance), len(np.unique(groups)))
        for residual, scaled, groups in samples[:families]
    ]

    estimates = {}
    deviations = np.sqrt(np.diag(covariance))
    for path, value, sigma in zip(problem.free, values[problem.columns], deviations, strict=True):
        spec = PARAMETERS[path]
        place = np.log(value / spec.low) / np.log(spec.high / spec.low)
        estimates[path] = Estimate(
            prior=float(problem.start.get(path)),
            low=max(value * np.exp(-Z90 * sigma), spec.low),
            high=min(value * np.exp(Z90 * sigma), spec.high),
            identified=bool(sigma <= _IDENTIFIED * spec.spread),
            at_bound=not _AT_BOUND < place < 1 - _AT_BOUND,
        )
    return Posterior(covariance, estimates, intervals)


def _left_out(
    residual: np.ndarray, scaled: np.ndarray, groups: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """To first order, the residuals that each group would have in a fit without it."""
    unseen, precision = np.zeros_like(residual), np.linalg.inv(covariance)
    group_starts = np.flatnonzero(np.diff(np.sort(groups))) + 1
    for rows in np.split(np.argsort(groups), group_starts):
        jacobian, errors = scaled[rows], residual[rows]
        # The two forms are equal by the Woodbury identity. Each solves the smaller system.
        if len(rows) < len(covariance):
            leverage = jacobian @ covariance @ jacobian.T
            unseen[rows] = np.linalg.solve(np.eye(len(rows)) - leverage, errors)
        else:
            move = np.linalg.solve(precision - jacobian.T @ jacobian, jacobian.T @ errors)
            unseen[rows] = errors + jacobian @ move
    return unseen


def _interval(unseen: np.ndarray, groups: int) -> tuple[float, float]:
    """The 90% interval of log(measured / predicted) for a row of a group that was not fitted."""
    # Rows of a group err together, so few groups say less about the next one than many do.
    widening = stdtrit(max(groups - 1, 4), 0.95) / Z90 * np.sqrt(1 + 1 / groups)
    low, high = widening * np.quantile(-unseen, [0.05, 0.95], method="weibull")
    return min(float(low), 0.0), max(float(high), 0.0)


def confounded(names: list[str], covariance: np.ndarray) -> list[tuple[str, ...]]:
    """Sets of parameters that the rows cannot tell apart: one can stand in for another."""
    deviations = np.sqrt(np.diag(covariance))
    linked = np.abs(covariance / np.outer(deviations, deviations)) > _CONFOUNDED
    count, labels = connected_components(linked)
    sets = [tuple(np.array(names)[labels == label].tolist()) for label in range(count)]
    return [members for members in sets if len(members) > 1]


def merged(previous: FitRecord | None, new: Posterior) -> tuple[dict[str, Estimate], np.ndarray]:
    """The new estimates, with the previous ones of the parameters that were left alone."""
    if previous is None:
        return new.estimates, new.covariance
    kept = [i for i, path in enumerate(previous.parameters) if path not in new.estimates]
    old = {path: e for path, e in previous.parameters.items() if path not in new.estimates}
    old_covariance = previous.covariance_matrix()[np.ix_(kept, kept)]
    return old | new.estimates, block_diag(old_covariance, new.covariance)
