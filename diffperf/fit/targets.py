"""What a fit aims at: measured rows, with the model's residuals and Jacobian on them."""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diffperf.fit import loss
from diffperf.fit.rows import CHUNK, FITTED, fitted_values, in_chunks, linearise, pick
from diffperf.fit.runs import Runs, runs_of
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.measurements.table import Table
from diffperf.models.step import Step
from diffperf.workload import Workload

_FIRST_TOKEN_IMPORTANCE = 0.25
"""Times to first token scatter about four times as much as times per token, and count less."""


@dataclasses.dataclass(frozen=True)
class Target:
    """One family's training rows on one GPU."""

    hardware: Hardware
    work: Workload
    measured: np.ndarray
    """Log seconds, or log watts if `is_power`."""
    groups: np.ndarray
    """Each row's hold-out group."""
    importance: float = 1.0
    is_power: bool = False
    runs: Runs | None = None
    """Set if the rows are training or serving runs, which have their own way to a Jacobian."""

    @classmethod
    def of(
        cls, table: Table, hardware: Hardware, importance: float = 1.0, is_power: bool = False
    ) -> "Target":
        """The times, or the power readings, of rows of one kind."""
        ((_, work),) = table.workloads()
        measured = table.numbers("power_w") if is_power else table.time
        runs = runs_of(hardware, work) if isinstance(work, Step) else None
        return cls(hardware, work, np.log(measured), table.group_hash(), importance, is_power, runs)

    @property
    def weight(self) -> float:
        """What one unit of this family's loss costs, in units of the prior's."""
        return self.importance * min(len(self.measured), loss.MOST_ROWS) / loss.TYPICAL_ERROR

    @functools.cached_property
    def own_values(self) -> np.ndarray:
        return fitted_values(self.hardware)

    def only(self, rows: np.ndarray) -> "Target":
        """Some of its rows. Whole runs keep what has been worked out for them."""
        return dataclasses.replace(
            self,
            work=pick(self.work, rows),
            measured=self.measured[rows],
            groups=self.groups[rows],
            runs=self.runs.only(rows) if self.runs else None,
        )

    def chunk(self, values: np.ndarray, rows: np.ndarray, exact: bool = True) -> tuple[Any, Any]:
        """The predicted logarithms of `CHUNK` rows, and their Jacobian.

        `values` holds the `FITTED` parameters. Where it is NaN, this GPU keeps its own. Unless
        `exact` is set, whole runs may be extrapolated from nearby values.
        """
        power = np.full(CHUNK, self.is_power)
        values = np.where(np.isnan(values), self.own_values, values)
        values = np.asarray(values, self.hardware.sm.count.dtype)
        if self.runs:
            return self.runs.linearise(values, rows, exact)
        return linearise(self.hardware, values, pick(self.work, rows), power)

    def linearised(self, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals of some rows, predicted less measured, and their Jacobian."""
        logs, jacobian = in_chunks(lambda i: self.chunk(values, rows[i]), len(rows), CHUNK)
        return logs - self.measured[rows], jacobian.astype(float)

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Up to `count` distinct rows."""
        return random.choice(len(self.measured), min(count, len(self.measured)), replace=False)


def targets_of(
    table: Table, hardware: Hardware, importance: Mapping[str, float] | None = None
) -> dict[str, Target]:
    """The table's measured times, by family."""
    return {
        family: Target.of(table.take(rows), hardware, (importance or {}).get(family, 1.0))
        for family, rows in table.families().items()
    }


def first_token_target(table: Table, target: Target) -> list[Target]:
    """The times to first token of the servers whose times per token are `target`, if any."""
    if not (target.runs and table.serves.all()):
        return []
    seconds = table.numbers("ttft_ms") * 1e-3
    if not len(rows := np.flatnonzero(seconds > 0)):
        return []
    first_tokens = dataclasses.replace(
        target,
        measured=np.log(seconds),
        runs=target.runs.first_tokens(),
        importance=_FIRST_TOKEN_IMPORTANCE * target.importance,
    )
    return [first_tokens.only(rows)]


def moving(targets: Sequence[Target], pinned: bool = False) -> tuple[str, ...]:
    """The fitted parameters that these rows depend on, with or without the `pinned` ones."""

    def moved(target: Target) -> np.ndarray:
        rows = target.sample(4 * CHUNK, np.random.default_rng(0))
        return np.abs(target.linearised(target.own_values, rows)[1]).max(axis=0) > 1e-5

    with concurrent.futures.ThreadPoolExecutor(2) as pool:  # Two targets compile at once.
        moves = np.any(list(pool.map(moved, targets)), axis=0)
    paths = itertools.compress(FITTED, moves)
    return tuple(path for path in paths if pinned or not PARAMETERS[path].pinned)
