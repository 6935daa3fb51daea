"""Accuracy figures, and the split that keeps them honest."""

import numpy as np

from diffperf.errors import InputError
from diffperf.hardware.origin import Metrics
from diffperf.measurements.table import Table

HELD_OUT = 0.2
"""The default share of the groups that no fit sees."""


def metrics(predicted: np.ndarray, measured: np.ndarray) -> Metrics:
    errors = np.abs(predicted / measured - 1)
    return Metrics(
        rows=len(errors),
        mape=errors.mean(),
        median_ape=np.median(errors),
        p95_ape=np.quantile(errors, 0.95),
        pearson_r=_pearson(predicted, measured),
        log_pearson_r=_pearson(np.log(predicted), np.log(measured)),
    )


def _pearson(x: np.ndarray, y: np.ndarray) -> float | None:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) > 0 and np.ptp(y) > 0 else None


def held_out(table: Table, share: float = HELD_OUT) -> np.ndarray:
    """A mask of whole groups, chosen by a stable hash, so no seed or row order changes it.

    Every family with two groups or more has at least one on each side.
    """
    if not 0 <= share < 1:
        raise InputError(f"the held-out share must be from 0 to below 1, but got {share}")
    hashes = table.group_hash()
    mask = hashes < share
    if share:
        for rows in table.families().values():
            mask[rows] |= hashes[rows] == hashes[rows].min()
            mask[rows] &= hashes[rows] < hashes[rows].max()
    return mask
