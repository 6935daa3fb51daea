"""Measuring a table on the local device, saving it after every row."""

import dataclasses
import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import pyarrow as pa

from diffperf.dtypes import canonical_dtype
from diffperf.errors import DiffperfWarning, InputError, unknown
from diffperf.files import PathLike
from diffperf.measurements import shapes, timing
from diffperf.measurements.readers import read_table, vocabulary
from diffperf.measurements.readers.limits import MAX_ROWS
from diffperf.measurements.readers.sheet import columns_of
from diffperf.measurements.shapes import MEASURED_OPS, Shape
from diffperf.measurements.table import Table
from diffperf.measurements.writer import check_table_path, write_table


@dataclasses.dataclass(frozen=True)
class Measured:
    table: Table
    failed: int
    """Shapes that the device could not run."""
    interrupted: bool


def _table(rows: list[Shape]) -> Table:
    """The columns that describe the work come before those of the measurement."""
    columns = columns_of(rows)
    order = sorted(columns, key=lambda name: name not in vocabulary.COLUMNS)
    return Table(pa.table(columns).select(order))


def _device(index: int) -> Any:
    devices = jax.local_devices()
    if not 0 <= index < len(devices):
        listed = ", ".join(f"{i} ({each.device_kind})" for i, each in enumerate(devices))
        raise InputError(f"there is no device {index}; JAX sees {listed}")
    return devices[index]


def _earlier_rows(path: PathLike, source: dict[str, str]) -> list[Shape]:
    if not Path(path).expanduser().exists():
        return []
    table = read_table(path, need_time=True)
    for column in ("gpu", "stack"):
        if table.labels(column) != [source[column]]:
            raise InputError(
                f"cannot resume {path}: its {column} is not {source[column]!r}; name a new file"
            )
    return table.arrow.to_pylist()


def measure(
    path: PathLike,
    *,
    rows: int | None = None,
    ops: Sequence[str] = MEASURED_OPS,
    dtype: str = "bf16",
    device: int = 0,
    seed: int = 0,
    seconds: float | None = None,
    resume: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Measured:
    """Time `rows` shapes, or as many as fit in `seconds`, and keep the table at `path` current.

    With `resume`, the rows already at `path` stay and their shapes are not timed again.
    """
    started = time.monotonic()
    check_table_path(path)
    ops, dtype = [vocabulary.choice("op", op) for op in ops], canonical_dtype(dtype)
    for op in ops:
        if op not in MEASURED_OPS:
            raise unknown("op to measure", op, MEASURED_OPS)
    if dtype not in timing.STORAGE:
        raise unknown("dtype to measure", dtype, timing.STORAGE)
    if seed < 0 or not all(limit is None or limit > 0 for limit in (rows, seconds)):
        raise InputError("rows and seconds must be positive, and the seed 0 or more")
    bench = timing.Bench(_device(device), seed)
    source = bench.source()
    budget = shapes.CPU if bench.device.platform == "cpu" else shapes.ACCELERATOR
    count = min(rows or budget.rows, MAX_ROWS)
    plan = list(itertools.islice(shapes.spread(ops, dtype, budget, seed), count))
    done = _earlier_rows(path, source) if resume else []
    if bench.timer == "cupti":
        source["timer"] = "kernel"

    failures, interrupted = [], False
    try:
        for number, shape in enumerate(plan):
            if progress:
                progress(number, len(plan))
            if seconds and done and time.monotonic() - started > seconds:
                break
            if any(shape.items() <= row.items() for row in done):
                continue
            try:
                done.append(shape | {"time_us": round(bench.seconds(shape) * 1e6, 3)} | source)
            except (RuntimeError, NotImplementedError, ValueError) as error:
                first_line = str(error).strip().partition("\n")[0]
                failures.append(f"{shape['op']}: {first_line[:200]}")
                continue
            write_table(_table(done), path)
        else:
            if progress:
                progress(len(plan), len(plan))
    except KeyboardInterrupt:
        if not done:
            raise
        interrupted = True
        write_table(_table(done), path)
    if not done:
        raise InputError(f"the device ran none of the shapes ({failures[0]}); try another --dtype")
    if failures:
        message = f"the device could not run {len(failures)} of the shapes ({failures[0]})"
        warnings.warn(message, DiffperfWarning, stacklevel=2)
    return Measured(_table(done), len(failures), interrupted)
