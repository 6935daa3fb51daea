"""Figures of predicted against measured time."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from diffperf.files import PathLike
from diffperf.fit.validate import Validation
from diffperf.report.figures import save_figure
from diffperf.units import format_quantity

MODEL, ROOFLINE, GUIDE = "#1f5fa8", "#e0a050", "#444444"
"""The colours of diffperf, of the fitted roofline, and of guide lines."""
_PANEL_INCHES = 3.5
_MOST_COLUMNS = 3
_MOST_POINTS = 4000
_ROWS_PER_BIN = 10
_MOST_BINS = 12


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, _MOST_COLUMNS)
    rows = math.ceil(count / columns)
    zoom = 1.5 if count == 1 else 1.0
    size = (columns * _PANEL_INCHES * zoom, (rows * height + 0.35) * zoom)
    figure = Figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.grid(color="#e8ebf0", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.set_xlabel("measured time", fontsize=9)
    return figure, panels


def _time_axis(axes: Axes, which: str, times: np.ndarray) -> None:
    """A logarithmic axis around these seconds, wide enough to hold two labels."""
    low, high = times.min() / 1.5, times.max() * 1.5
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low, high)})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=7))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_quantity(value, "s")))
    axis.set_minor_formatter(NullFormatter())


def _legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9
    )
    for handle in legend.legend_handles:
        if hasattr(handle, "set_sizes"):
            handle.set(sizes=[25], alpha=1)  # type: ignore[union-attr]


def correlation_figure(validation: Validation) -> Figure:
    """For each family, predicted against measured time, drawn on top of the fitted roofline's."""
    families = validation.table.families()
    figure, panels = _panels(len(families), _PANEL_INCHES)
    for axes, (family, every) in zip(panels, families.items(), strict=True):
        rows = np.random.default_rng(0).permutation(every)[:_MOST_POINTS]
        measured = validation.table.time[rows]
        size, alpha = (14, 0.85) if len(rows) < 300 else (4, 0.45)
        series = (
            ("fitted roofline", validation.roofline_time[rows], ROOFLINE),
            ("diffperf", validation.prediction.time[rows], MODEL),
        )
        for label, time, colour in series:
            axes.scatter(
                measured, time, size, colour, alpha=alpha, lw=0, label=label, rasterized=True
            )
        shown = np.concatenate([measured, *(time for _, time, _ in series)])
        for which in "xy":
            _time_axis(axes, which, shown[shown > 0])
        axes.plot(axes.get_xlim(), axes.get_xlim(), color=GUIDE, lw=0.7, label="exact")
        ours, roofline = validation.by_family[family], validation.roofline[family]
        lines = [f"mean error {ours.mape:.1%} (roofline {roofline.mape:.1%})"]
        if ours.pearson_r is not None and ours.log_pearson_r is not None:
            lines.append(f"r = {ours.pearson_r:.4f}, of logs {ours.log_pearson_r:.4f}")
        axes.text(0.04, 0.97, "\n".join(lines), transform=axes.transAxes, va="top", fontsize=8)
        axes.set_title(f"{family} ({ours.rows:,} rows)", fontsize=10)
        axes.set_ylabel("predicted time", fontsize=9)
    _legend(figure, panels[0])
    return figure


def error_figure(validation: Validation) -> Figure:
    """For each family, the signed error against the measured time."""
    families = validation.table.families()
    figure, panels = _panels(len(families), 0.75 * _PANEL_INCHES)
    for axes, (family, rows) in zip(panels, families.items(), strict=True):
        rows = rows[np.argsort(validation.table.time[rows])]
        measured = validation.table.time[rows]
        errors = validation.prediction.time[rows] / measured - 1
        bins = np.array_split(
            np.arange(len(rows)), np.clip(len(rows) // _ROWS_PER_BIN, 1, _MOST_BINS)
        )
        centres = [np.median(measured[part]) for part in bins]
        low, middle, high = np.transpose([np.quantile(errors[b], [0.05, 0.5, 0.95]) for b in bins])
        axes.fill_between(centres, low, high, color=MODEL, alpha=0.18, lw=0, label="5th to 95th")
        axes.plot(centres, middle, "o-", color=MODEL, ms=3, label="median")
        if len(rows) < _ROWS_PER_BIN * _MOST_BINS:
            axes.scatter(measured, errors, 8, GUIDE, lw=0)
        axes.axhline(0, color=GUIDE, lw=0.7)
        _time_axis(axes, "x", measured if len(bins) < _MOST_BINS else np.array(centres))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_title(family, fontsize=10)
        axes.set_ylabel("predicted / measured - 1", fontsize=9)
    _legend(figure, panels[0])
    return figure


def plot_correlation(validation: Validation, path: PathLike) -> None:
    """Write the correlation figure as .png, .svg or .pdf."""
    save_figure(correlation_figure(validation), path)
