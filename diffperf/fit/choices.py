"""Picking among a library's discrete choices, which no gradient can move."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from diffperf.fit import loss
from diffperf.fit.rows import CHUNK
from diffperf.fit.targets import Target
from diffperf.hardware.model import PARAMETERS

TILE_CHOICES = {path: spec.choices for path, spec in PARAMETERS.items() if spec.choices}
"""Which GEMM tiles a library has built: each parameter, and the values that it may take."""

_ROWS = 2 * CHUNK
_LEAST_GAIN = 20.0
"""How far a change must lower the loss, in the prior's units. A smaller gain may be chance."""


def better_choices(
    targets: Sequence[Target], values: np.ndarray, paths: Sequence[str]
) -> dict[str, float]:
    """The choices that fit the rows clearly better than the present ones, if there are any.

    Each family's median error is taken out first, since the other parameters will absorb it.
    """
    samples = [target.sample(_ROWS, np.random.default_rng(0)) for target in targets]

    def cost(changes: dict[str, float]) -> float:
        total = 0.0
        for target, rows in zip(targets, samples, strict=True):
            residual = with_choices(target, changes).linearised(values, rows)[0]
            # Padded to one length, so that JAX compiles the error once.
            error = loss.robust_error(np.resize(residual - np.median(residual), _ROWS))
            total += target.weight * float(np.mean(np.asarray(error)[: len(rows)]))
        return total

    present = {path: float(targets[0].hardware.get(path)) for path in paths}
    options = [
        {path: float(x) for path, x in zip(paths, picked, strict=True) if x != present[path]}
        for picked in itertools.product(*({present[path], *TILE_CHOICES[path]} for path in paths))
    ]
    # Each change must earn its place, so one that makes no difference is never made.
    return min(options, key=lambda changes: cost(changes) + _LEAST_GAIN * len(changes))


def with_choices(target: Target, changes: dict[str, float]) -> Target:
    return dataclasses.replace(target, hardware=target.hardware.replace(changes))
