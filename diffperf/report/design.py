"""Tables and figures for design studies."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from diffperf.design.metrics import COLUMNS, format_metric, format_value
from diffperf.design.search import Optimum
from diffperf.design.sensitivities import FIGURES
from diffperf.hardware.area import MM2, area
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.report.figures import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = tuple[list[str], list[list[str]]]
"""A header, and rows of text."""

_BINDING = 0.99
"""A metric that comes to this share of its limit has reached it."""


def metric_table(best: Optimum) -> Rows:
    """Each metric of an optimum, beside the baseline's and its limit."""
    rows = []
    for name, value in best.metrics.items():
        before, limit = best.baseline[name], best.limits.get(name)
        if value or before:
            figures = format_metric(name, before), format_metric(name, value)
            bound = "" if limit is None else format_metric(name, limit)
            if limit is not None and value >= _BINDING * limit:
                bound += " (reached)"
            rows.append([name, *figures, _change(before, value), bound])
    return ["metric", "baseline", "design", "change", "limit"], rows


def parameter_table(best: Optimum, base: Hardware) -> Rows:
    """What the optimiser chose, and the parameters that changed as a consequence."""
    rows = []
    for path, value in (best.values | best.derived).items():
        if path not in PARAMETERS:
            rows.append([path, "", format_value(path, value), "", "mapping"])
            continue
        before = float(base.get(path))
        if path in best.values or not np.isclose(before, value, rtol=1e-4, atol=0):
            figures = format_value(path, before), format_value(path, value)
            how = "free" if path in best.values else "follows"
            rows.append([path, *figures, _change(before, value), how])
    return ["parameter", "baseline", "design", "change", ""], rows


def front_table(best: Optimum) -> Rows:
    """Each point of the Pareto front: its two metrics and its chosen values."""
    names = str(best.pareto), best.objective
    return [*names, *best.values], [
        [
            *(format_metric(name, point.metrics[name]) for name in names),
            *(format_value(path, value) for path, value in point.values.items()),
        ]
        for point in best.front
    ]


def row_table(rows: pa.Table, axes: Sequence[str]) -> Rows:
    """Some rows of a sweep."""
    names = "time", "energy", "power", "area", "shoreline", "cost"
    return [*axes, *names, "bottleneck"], [
        [
            *(format_value(axis, row[axis]) for axis in axes),
            *(format_metric(name, row[COLUMNS[name][0]] * COLUMNS[name][1]) for name in names),
            row["bottleneck"],
        ]
        for row in rows.to_pylist()
    ]


def plot_sensitivities(rows: Sequence[dict[str, Any]], title: str = "") -> "Figure":
    """Rows of `Sensitivities.rows` as bars: the slopes, beside the results of real steps."""
    figure, (slopes, steps) = new_figure(1, 2, (5, 1.4 + 0.42 * len(rows)), sharey=True)
    places = np.arange(len(rows))
    for offset, name in zip((-0.3, -0.1, 0.1, 0.3), FIGURES, strict=True):
        slopes.barh(places + offset, [row[name] for row in rows], 0.2, label=name)
        steps.barh(places + offset, [100 * row["step"][name] for row in rows], 0.2)
    slopes.set_yticks(places, [row["parameter"] for row in rows])
    slopes.invert_yaxis()
    for panel, change in ((slopes, "1% more, by the slope"), (steps, "a step of +10%")):
        panel.axvline(0, color="black", linewidth=0.8)
        panel.set_xlabel(f"% change for {change}")
    figure.suptitle(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(FIGURES), frameon=False)
    return figure


def plot_areas(designs: dict[str, Hardware], panel: Any = None) -> "Figure":
    """Each design's area, block by block."""
    if panel is None:
        _, (panel,) = new_figure(size=(8.5, 1.5 + 0.5 * len(designs)))
    blocks = [area(design).blocks for design in designs.values()]
    places, left = np.arange(len(designs)), np.zeros(len(designs))
    for name in blocks[0]:
        sizes = np.array([design[name] for design in blocks]) / MM2
        if sizes.any():
            panel.barh(places, sizes, 0.7, left, label=name.replace("_", " "))
            left += sizes
    panel.set_yticks(places, list(designs), parse_math=False)
    panel.invert_yaxis()
    panel.set_xlabel("area (mm²)")
    panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8, ncols=2)
    return panel.figure


def _change(before: float, after: float) -> str:
    return f"{(after - before) / abs(before):+.1%}" if before else ""
