"""Results as HTML tables, for notebooks. Each kind of result lists its tables as rows of text."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow.parquet as pq

from diffperf.design.metrics import format_metric, format_value
from diffperf.design.search import Optimum
from diffperf.design.sensitivities import FIGURES, Sensitivities
from diffperf.design.sweep import Sweep
from diffperf.fit.calibrate import Calibration
from diffperf.fit.predict import Prediction
from diffperf.fit.validate import Validation
from diffperf.hardware.model import Hardware
from diffperf.measurements.table import Table
from diffperf.plans import Plan
from diffperf.report import design
from diffperf.report.html import render
from diffperf.report.layouts import layout_table
from diffperf.report.wording import LEAST_SHOWN_SHARE
from diffperf.sim.result import CAUSES, Result
from diffperf.units import format_quantity
from diffperf.workload import traced

_MOST_ROWS = 12
_MOST_COLUMNS = 24
_DATASHEET = (
    *("sm.count", "sm.clock", "sm.tensor_rate", "sm.shared_capacity", "l2.capacity"),
    *("dram.capacity", "dram.bandwidth", "link.bandwidth", "link.domain", "power.tdp"),
)
_RESULT = {
    "time": ("time", "s"),
    "ttft": ("time to first token", "s"),
    "tokens_per_second": ("tokens a second", ""),
    "mfu": ("MFU", "%"),
    "energy": ("energy", "J"),
    "power": ("power", "W"),
    "memory_bytes": ("memory", "B"),
    "fits": ("fits", ""),
    "compute": ("compute", "s"),
    "exposed_communication": ("exposed communication", "s"),
    "bubble": ("pipeline bubble", "s"),
    "host": ("waiting for the host", "s"),
}
"""The label and unit of each field that is shown, where a result has it."""


class Block(NamedTuple):
    """One table."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    total: int = 0
    """The number of rows, if `rows` are only the first of them."""


def as_html(result: Any) -> str | None:
    """None where there are no values to show, so that a notebook falls back to the plain text."""
    if traced(result) or not (blocks := list(_blocks(result))):
        return None
    return render("notebook.html", blocks=blocks, most_rows=_MOST_ROWS, most_columns=_MOST_COLUMNS)


@functools.singledispatch
def _blocks(result: Any) -> Iterator[Block]:
    raise TypeError(f"a {type(result).__name__} has no tables")


def _numeric(tree: Any) -> bool:
    """Whether every leaf is a number. JAX also builds pytrees of shapes, of axes and of None."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: leaf is None)
    return all(isinstance(leaf, jax.Array | np.ndarray | np.generic | float) for leaf in leaves)


def _quantity(value: Any, unit: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not math.isfinite(value):
        return str(value)
    if unit == "%":
        return f"{value:.1%}"
    return f"{value:,.0f}" if not unit and abs(value) >= 1000 else format_quantity(value, unit)


def _parameter(path: str, value: float) -> str:
    return format_value(path, value) if math.isfinite(value) else str(value)


def _by_element(caption: str, columns: dict[str, tuple[Any, Callable[[Any], str]]]) -> Block:
    """A table of arrays that broadcast. `columns` has each array and its formatter by label.

    It has a row for each element, or a row for each label if all the arrays are scalars.
    """
    arrays = np.broadcast_arrays(*(values for values, _ in columns.values()))
    shape, count = arrays[0].shape, arrays[0].size
    places = [np.unravel_index(index, shape) for index in range(min(count, _MOST_ROWS))]
    shows = [show for _, show in columns.values()]
    cells = [[show(x[at].item()) for x, show in zip(arrays, shows, strict=True)] for at in places]
    if not shape:
        return Block(caption, (), list(zip(columns, cells[0], strict=True)))
    rows = [[", ".join(map(str, at)), *row] for at, row in zip(places, cells, strict=True)]
    return Block(f"{caption}, of shape {shape}", ["index", *columns], rows, count)


@_blocks.register
def _result(result: Result) -> Iterator[Block]:
    if not _numeric(result):
        return
    columns: dict[str, tuple[Any, Callable[[Any], str]]] = {}
    for name, (label, unit) in _RESULT.items():
        if hasattr(result, name) and (name in ("time", "fits") or np.any(getattr(result, name))):
            label = "time per output token" if name == "time" and hasattr(result, "tpot") else label
            columns[label] = getattr(result, name), functools.partial(_quantity, unit=unit)
    yield _by_element("Simulated", columns | {"bottleneck": (result.bottleneck, str)})
    if np.ndim(result.time) or not 0 < (cycles := float(result.cycles)) < math.inf:
        return
    shares = sorted(((float(result.stalls[x]) / cycles, x) for x in CAUSES), reverse=True)
    rows = [(cause, f"{share:.1%}") for share, cause in shares if share >= LEAST_SHOWN_SHARE]
    yield Block("Where the time goes", (), rows)
    if result.mapping:
        mapping = [
            (name, _quantity(float(x), "Hz" if name == "clock" else ""))
            for name, x in result.mapping.items()
        ]
        yield Block("Mapping", (), mapping)


@_blocks.register
def _hardware(hardware: Hardware) -> Iterator[Block]:
    if not _numeric(hardware):
        return
    values = hardware.values()
    paths = dict.fromkeys([*(path for path, x in values.items() if np.ndim(x)), *_DATASHEET])
    # JAX's transformations drop the origin, and what they return may be a gradient, in other units.
    transformed = "_origin" not in vars(hardware)
    caption = "Hardware from a JAX transformation, without units" if transformed else hardware.name
    columns: dict[str, Any] = {
        path: (
            values[path],
            "{:.4g}".format if transformed else functools.partial(_parameter, path),
        )
        for path in paths
    }
    yield _by_element(caption, columns)


def _cell(name: str, value: Any) -> str:
    return "" if value is None else format_value(name, value)


def _arrow_block(caption: str, rows: Any, total: int) -> Block:
    """The first rows of an Arrow table, without the columns that are empty in them."""
    first = rows[:_MOST_ROWS]
    names = [name for name in first.column_names if first[name].null_count < len(first)]
    cells = [[_cell(name, row[name]) for name in names] for row in first.to_pylist()]
    return Block(caption, names, cells, total)


@_blocks.register
def _table(table: Table) -> Iterator[Block]:
    yield _arrow_block("Measurements", table.arrow, len(table))


@_blocks.register
def _prediction(prediction: Prediction) -> Iterator[Block]:
    rows = prediction.to_table().arrow
    added = [name for name in rows.column_names if name not in prediction.table.arrow.column_names]
    ordered = rows.select([*added, *(name for name in rows.column_names if name not in added)])
    yield _arrow_block("Predictions, with 90% intervals", ordered, len(rows))


@_blocks.register
def _validation(validation: Validation, caption: str = "Accuracy") -> Iterator[Block]:
    roofline = {"all": validation.to_dict()["roofline"]["overall"]["mape"]}
    roofline |= {family: each.mape for family, each in validation.roofline.items()}
    rows = [
        [
            name,
            f"{x.rows:,}",
            *map("{:.1%}".format, (x.mape, x.median_ape, x.p95_ape, roofline[name])),
        ]
        for name, x in ({"all": validation.overall} | validation.by_family).items()
    ]
    header = "family", "rows", "mean error", "median", "95th percentile", "roofline's mean"
    yield Block(caption, header, rows)


@_blocks.register
def _calibration(calibration: Calibration) -> Iterator[Block]:
    if calibration.held_out:
        yield from _validation(calibration.held_out, "Accuracy on held-out groups")
    rows = [
        [
            path,
            *(_parameter(path, x) for x in (float(calibration.hardware.get(path)), e.low, e.high)),
            "at a bound" if e.at_bound else "" if e.identified else "not settled by the rows",
        ]
        for path, e in calibration.parameters.items()
    ]
    caption = f"Parameters fitted to {len(calibration.training):,} rows, with 90% intervals"
    yield Block(caption, ("parameter", "value", "low", "high", ""), rows, len(rows))


@_blocks.register
def _sensitivities(found: Sensitivities) -> Iterator[Block]:
    if not _numeric(found) or np.ndim(found.totals["time"]):
        return
    rows = [
        [
            row["parameter"],
            _parameter(row["parameter"], row["value"]),
            *(f"{row[name]:+.3f}" for name in FIGURES),
            f"{row['step']['time']:+.1%}",
        ]
        for row in found.rows()
    ]
    header = "parameter", "value", *FIGURES, "time after +10%"
    yield Block("Elasticities: the % change for 1% more", header, rows, len(rows))


@_blocks.register
def _optimum(best: Optimum) -> Iterator[Block]:
    caption = (
        f"The least {best.objective}: {format_metric(best.objective, best.metrics[best.objective])}"
    )
    rows = [
        (name, _cell(name, value), "free" if name in best.values else "follows")
        for name, value in (best.values | best.derived).items()
    ]
    yield Block(caption, ("parameter", "design", ""), rows)
    yield Block("Its figures", *design.metric_table(best))
    if best.front:
        yield Block(f"The front against {best.pareto}", *design.front_table(best), len(best.front))
    if best.warnings:
        yield Block("Warnings", (), [[message] for message in best.warnings])


@_blocks.register
def _sweep(sweep: Sweep) -> Iterator[Block]:
    with pq.ParquetFile(sweep.path) as file:
        first = file.read_row_group(0)[:_MOST_ROWS]
    yield Block(sweep.path.name, *design.row_table(first, sweep.axes), sweep.rows)


@_blocks.register
def _plan(plan: Plan) -> Iterator[Block]:
    caption = f"{plan.title}, {plan.best['stack']}: the front, the best first"
    yield Block(caption, *layout_table(plan.front), len(plan.front))
