"""The HTML report of a calibration or a validation."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from diffperf.files import PathLike
from diffperf.fit.calibrate import Calibration
from diffperf.fit.uncertainty import Z90
from diffperf.fit.validate import Validation
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.measurements.table import LAYOUTS
from diffperf.report.correlation import GUIDE, MODEL, ROOFLINE, correlation_figure, error_figure
from diffperf.report.html import Page
from diffperf.report.wording import format_correlation
from diffperf.units import format_quantity

_WORST_ROWS = 20
_SIZE_EDGES = (0, 1e-5, 1e-4, 1e-3, 1e-2, np.inf)
"""Seconds. The table of error by size has a column between each two of them."""
_LABEL_COLUMNS = ("name", "kernel", "kernel_name", "label", "operator", "kernel_source")
"""Columns in which a user's table may name its rows."""
_LONGEST_LABEL = 120
_FEW_ROWS = 30
_MOST_UNFOLDED = 20
_PARAMETERS_IN_ONE_COLUMN = 30


def _accuracy(page: Page, validation: Validation, kind: str) -> None:
    """`kind` says which rows these are: "held-out" or "measured"."""
    overall, roofline = validation.overall, validation.to_dict()["roofline"]["overall"]
    page.facts(
        {
            f"{kind.capitalize()} rows": f"{overall.rows:,}",
            "Mean error": f"{overall.mape:.1%}",
            "Fitted roofline's": f"{roofline['mape']:.1%}",
            "Median error": f"{overall.median_ape:.1%}",
            "Pearson r": format_correlation(overall.pearson_r),
        }
    )
    if few := [name for name, each in validation.by_family.items() if each.rows < _FEW_ROWS]:
        page.warning(
            f"Fewer than {_FEW_ROWS} {kind} rows stand behind the figures of {', '.join(few)}."
        )
    page.section("Accuracy by family")
    header = ["family", "rows", "mean error", "roofline's", "median", "95th percentile", "r"]
    page.table(
        [*header, "r of logs", "within the 90% interval"],
        [
            [
                family,
                f"{each.rows:,}",
                *(
                    f"{error:.1%}"
                    for error in (
                        each.mape,
                        validation.roofline[family].mape,
                        each.median_ape,
                        each.p95_ape,
                    )
                ),
                format_correlation(each.pearson_r),
                format_correlation(each.log_pearson_r),
                f"{validation.coverage[family]:.0%}",
            ]
            for family, each in validation.by_family.items()
        ],
        "Errors are absolute, as a share of the measured time.",
    )
    page.figure(correlation_figure(validation), f"Predicted against measured time on {kind} rows.")
    _by_size(page, validation)
    _worst_rows(page, validation)


def _by_size(page: Page, validation: Validation) -> None:
    measured = validation.table.time
    errors = np.abs(validation.prediction.time / measured - 1)
    spans = list(itertools.pairwise(_SIZE_EDGES))

    def heading(low: float, high: float) -> str:
        start, end = (format_quantity(edge, "s") for edge in (low, high))
        return f"under {end}" if low == 0 else f"over {start}" if np.isinf(high) else f"to {end}"

    def cell(rows: np.ndarray, low: float, high: float) -> str:
        inside = rows[(low <= measured[rows]) & (measured[rows] < high)]
        return f"{errors[inside].mean():.1%} ({len(inside):,})" if len(inside) else "-"

    page.section("Error by size")
    page.table(
        ["family", *(heading(*span) for span in spans)],
        [
            [family, *(cell(rows, *span) for span in spans)]
            for family, rows in validation.table.families().items()
        ],
        "Mean error (and rows) by measured time.",
    )
    page.figure(
        error_figure(validation),
        "Signed error by measured time. Above 0, the prediction is too long.",
    )


def _worst_rows(page: Page, validation: Validation) -> None:
    table, prediction = validation.table, validation.prediction
    worst = np.argsort(-np.abs(np.log(prediction.time / table.time)))[:_WORST_ROWS]
    labels = [name for name in table.arrow.column_names if name.lower() in _LABEL_COLUMNS]
    lines = []
    for index, row in zip(worst, table.arrow.take(worst).to_pylist(), strict=True):
        layout = LAYOUTS[row["op"]]
        # Optional columns are shown where they differ from their default, which may be the name of
        # another column.
        shown = [name for name in layout.required if name != "op"] + [
            name
            for name, default in layout.optional.items()
            if row.get(name) not in (None, row.get(default, default))
        ]
        label = next((str(row[name]) for name in labels if row[name] is not None), "")
        lines.append(
            [
                *([label[:_LONGEST_LABEL]] if labels else []),
                row["op"],
                ", ".join(f"{name}\u00a0{row[name]}" for name in shown),
                format_quantity(table.time[index], "s"),
                format_quantity(prediction.time[index], "s"),
                f"{prediction.time[index] / table.time[index] - 1:+.0%}",
                prediction.bottleneck[index],
            ]
        )
    page.section("Worst rows")
    header = ["op", "shape", "measured", "predicted", "error", "bottleneck"]
    page.table([*(["name"] if labels else []), *header], lines)


def _draw_parameters(axes: Axes, calibration: Calibration, paths: list[str]) -> None:
    estimates = [calibration.parameters[path] for path in paths]
    prior, low, high, identified = np.transpose(
        [(each.prior, each.low, each.high, each.identified) for each in estimates]
    )
    value = np.array([float(calibration.hardware.get(path)) for path in paths])
    reach = np.exp(Z90 * np.array([PARAMETERS[path].spread for path in paths]))
    places = np.arange(len(paths))
    axes.hlines(places, 1 / reach, reach, "#e4e8ee", lw=7, label="the prior's 90% range")
    for rows, colour, label in (
        (identified > 0, MODEL, "settled by the rows"),
        (identified == 0, ROOFLINE, "left to the prior"),
    ):
        axes.hlines(places[rows], (low / prior)[rows], (high / prior)[rows], colour, lw=1.6)
        axes.plot((value / prior)[rows], places[rows], "o", color=colour, ms=4, label=label)
    axes.axvline(1, color=GUIDE, lw=0.7)
    axes.set(xscale="log", ylim=(len(paths) - 0.4, -0.6), xlabel="fitted value / prior")
    axes.set_yticks(places, paths)
    axes.tick_params(labelsize=8)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)


def parameter_figure(calibration: Calibration) -> Figure:
    """Each fitted value and its interval, as multiples of its prior."""
    paths = list(calibration.parameters)
    parts = np.array_split(paths, 1 if len(paths) <= _PARAMETERS_IN_ONE_COLUMN else 2)
    size = (5 + 2.7 * len(parts), 1.1 + 0.19 * len(parts[0]))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(parts), sharex=True, squeeze=False)[0]
    for axes, part in zip(panels, parts, strict=True):
        _draw_parameters(axes, calibration, part.tolist())
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    return figure


def _parameters(page: Page, calibration: Calibration) -> None:
    estimates = calibration.parameters
    page.section("Parameters")
    settled = sum(each.identified for each in estimates.values())
    page.text(
        f"The fit moved {len(estimates)} parameters, and the rows settle {settled} of them. "
        "Every other parameter keeps the value that it had."
    )
    if at_bound := [path for path, each in estimates.items() if each.at_bound]:
        page.warning(
            f"At a physical bound: {', '.join(at_bound)}. The rows hold something that the "
            "model lacks, so distrust what-if answers that lean on these."
        )
    for group in calibration.confounded:
        page.text(f"The rows cannot tell apart: {', '.join(group)}.")
    page.figure(parameter_figure(calibration), "Fitted values and their 90% intervals.")
    lines = []
    for path, each in estimates.items():
        spec = PARAMETERS[path]
        numbers = (each.prior, float(calibration.hardware.get(path)), each.low, each.high)
        state = "at a bound" if each.at_bound else "rows" if each.identified else "prior"
        lines.append([path, *(format_quantity(x, spec.unit) for x in numbers), state, spec.meaning])
    header = ["parameter", "prior", "fitted", "5%", "95%", "settled by", "meaning"]
    page.table(header, lines, "Values and meanings", folded=len(lines) > _MOST_UNFOLDED)


def _record(page: Page, hardware: Hardware) -> None:
    if not hardware.origin.fit:
        return
    page.section("What the hardware was fitted to")
    page.table(
        ["family", "gpu", "stack", "held-out error", "seed", "SHA-256 of the rows"],
        [
            [
                family,
                fit.gpu,
                fit.stack,
                f"{fit.held_out.mape:.1%}" if fit.held_out else "-",
                fit.seed,
                fit.data_sha256[:16],
            ]
            for family, fit in hardware.origin.fit.families.items()
        ],
    )


def write_report(calibration: Calibration, path: PathLike) -> None:
    """Write one self-contained page on a fit: its accuracy, its worst rows and its parameters."""
    training = calibration.training
    sources = [*training.labels("gpu"), *training.labels("stack")]
    subtitle = f"Fitted to {len(training):,} rows" + (f" ({', '.join(sources)})" if sources else "")
    page = Page(f"Calibration of {calibration.hardware.name}", subtitle)
    if calibration.held_out:
        _accuracy(page, calibration.held_out, "held-out")
    else:
        page.warning("No rows were held out, so this fit's accuracy is unknown.")
    _parameters(page, calibration)
    _record(page, calibration.hardware)
    page.write(path)


def write_validation_report(validation: Validation, hardware: Hardware, path: PathLike) -> None:
    """The same page for hardware that was compared with measurements and not fitted to them."""
    table = validation.table
    page = Page(
        f"Validation of {hardware.name}", ", ".join(table.labels("gpu") + table.labels("stack"))
    )
    _accuracy(page, validation, "measured")
    _record(page, hardware)
    page.write(path)
