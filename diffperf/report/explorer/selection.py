"""Which rows of a sweep go on its page: the exact fronts, and a random sample of the rest.

The file is read twice, a row group at a time, so memory grows only with the fronts.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diffperf.design.fronts import Front
from diffperf.design.summary import FITS, feasible_rows
from diffperf.design.sweep import Sweep
from diffperf.hardware.model import PARAMETERS
from diffperf.report.explorer.page import ExactFront

MAIN = ("area_mm2", "time_s")
"""The metrics of the main front, which the page opens with."""

_TRADED = ("time_s", "area_mm2", "energy_j", "power_w", "cost_usd", "ttft_s", "gpu_time_s")
"""A front is found for each pair of these."""
_SAMPLE = 50_000
_MOST_ON_MAIN = 200_000
_MOST_ON_OTHERS = 20_000
"""The rows on all other fronts together, few enough to leave room for the sample."""
_MOST_GROUPS = 256
"""The most combinations of the workload's sizes that each get a main front of their own."""


class Selection(NamedTuple):
    table: pa.Table
    """The main front, then the other fronts, then the sample."""
    fronts: list[ExactFront]
    feasible: int
    """The number of feasible rows in the whole sweep."""


def select(sweep: Sweep) -> Selection:
    random = np.random.default_rng(0)
    with pq.ParquetFile(sweep.path) as file:
        feasible, found = _fronts(file, tuple(x for x in sweep.axes if x not in PARAMETERS))
        main = found.pop((MAIN, ()))
        # A front that is too long for the page keeps its ends and a random part of the rest.
        rows = _joined(main[:1], main[-1:], random.permutation(main)[:_MOST_ON_MAIN])
        fronts, most = [ExactFront(MAIN, len(main))], len(rows) + _MOST_ON_OTHERS
        for (metrics, within), front in sorted(found.items(), key=lambda item: len(item[1])):
            if len(more := _joined(rows, front)) <= most:
                rows = more
                fronts.append(ExactFront(metrics, len(rows), within))
        rows = _joined(rows, random.choice(sweep.rows, min(_SAMPLE, sweep.rows), replace=False))
        wanted = np.sort(rows)
        parts = [
            group.take(wanted[(wanted >= first) & (wanted < first + len(group))] - first)
            for first, group in _groups(file)
        ]
    return Selection(pa.concat_tables(parts).take(np.searchsorted(wanted, rows)), fronts, feasible)


def _groups(
    file: pq.ParquetFile, names: Sequence[str] | None = None
) -> Iterator[tuple[int, pa.Table]]:
    """Pairs of the number of a row group's first row, and that group."""
    first = 0
    for index in range(file.num_row_groups):
        yield first, (group := file.read_row_group(index, names))
        first += len(group)


def _fronts(file: pq.ParquetFile, sizes: tuple[str, ...]) -> tuple[int, dict[Any, np.ndarray]]:
    """The number of feasible rows, and the rows of each front under its metrics and `within`.

    Designs are only comparable on the same work, so the main front is also found for each
    combination of the workload's `sizes`, unless there are too many.
    """
    metrics = [name for name in _TRADED if name in file.schema_arrow.names]
    pairs = {MAIN: Front()}
    pairs |= {x: Front() for x in itertools.combinations(metrics, 2) if set(x) != set(MAIN)}
    by_sizes: dict[tuple[Any, ...], Front] = defaultdict(Front)
    feasible = 0
    for first, group in _groups(file, [*metrics, *FITS, *sizes]):
        fits = feasible_rows(group)
        rows, group = first + np.flatnonzero(fits), group.filter(fits)
        feasible += len(rows)
        figures = {name: group[name].to_numpy().astype(float) for name in metrics}
        for pair, front in pairs.items():
            front.add(rows, *(figures[name] for name in pair))
        if not sizes:
            continue
        places = group.select(sizes).append_column("row", pa.array(np.arange(len(rows))))
        alike = places.group_by(sizes, use_threads=False).aggregate([("row", "list")])
        for index in range(min(len(alike), _MOST_GROUPS + 1)):
            own = alike["row_list"][index].values.to_numpy()
            key = tuple(alike[name][index].as_py() for name in sizes)
            by_sizes[key].add(rows[own], *(figures[name][own] for name in MAIN))
        if len(by_sizes) > _MOST_GROUPS:
            sizes = ()
    found: dict[Any, np.ndarray] = {(pair, ()): front.rows for pair, front in pairs.items()}
    if sizes and by_sizes:
        found[MAIN, sizes] = np.concatenate([front.rows for front in by_sizes.values()])
    return feasible, found


def _joined(*parts: np.ndarray) -> np.ndarray:
    """The row numbers of all parts in order, without repeats."""
    rows = np.concatenate(parts)
    return rows[np.sort(np.unique(rows, return_index=True)[1])]
