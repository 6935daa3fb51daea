"""Score the shipped fits on their held-out groups.

    python -m calibration.accuracy

It writes calibration/reports/accuracy.md, which a test holds the fits to, and the plot in
docs/correlation.png.
"""

from pathlib import Path

import numpy as np

from calibration.fit_shipped import FITTED_GPUS, power_is_settled
from calibration.reporting import markdown, percent, write_report
from diffperf.fit.metrics import held_out
from diffperf.fit.rows import simulate_rows
from diffperf.fit.validate import Validation, score, validate
from diffperf.hardware.files import load_hardware
from diffperf.measurements import bundled
from diffperf.report.correlation import plot_correlation
from diffperf.sim.experts import MODES

PLOT = Path(__file__).parent.parent / "docs" / "correlation.png"
_HEADER = [
    "GPU",
    "Family",
    "Stack",
    "Rows",
    "Mean error",
    "Roofline",
    "Median",
    "r",
    "log r",
    "In 90% interval",
]
FAR_SLOWER = 2.0
"""A row that took this many times its prediction is counted apart from the others."""


def _lines(gpu: str, validation: Validation) -> list[list[object]]:
    table = validation.table
    return [
        [
            gpu,
            family,
            ", ".join(table.take(table.families()[family]).labels("stack")),
            figures.rows,
            f"{figures.mape:.2%}",
            percent(validation.roofline[family].mape),
            percent(figures.median_ape),
            f"{figures.pearson_r:.4f}",
            f"{figures.log_pearson_r:.4f}",
            percent(validation.coverage[family]),
        ]
        for family, figures in validation.by_family.items()
    ]


def score_part(gpu: str, part: str) -> Validation:
    """The shipped fit on the held-out groups of one part of the bundled rows."""
    table = bundled.load(gpu, part)
    mask = held_out(table)
    return score(load_hardware(gpu), table.take(mask), table.take(~mask))


def _part(part: str) -> str:
    lines = [line for gpu in FITTED_GPUS for line in _lines(gpu, score_part(gpu, part))]
    return markdown(_HEADER, lines)


def _dispatch() -> str:
    """The errors of expert dispatch. Few groups span nodes, so fitted rows are shown too."""
    table = bundled.load("h100", "layers")
    rows = table.families()["dispatch"]
    table, mask = table.take(rows), held_out(table)[rows]
    time = simulate_rows(load_hardware("h100"), table, lambda result: result.time)
    error, gpus, lines = np.abs(time / table.time - 1), table.numbers("gpus"), []
    for mode, name in enumerate(MODES):
        for count in np.unique(gpus):
            kept = (gpus == count) & (table.numbers("mode") == mode)
            sides = [error[kept & side] for side in (mask, ~mask)]
            lines.append([name, int(count), *(percent(x.mean()) if len(x) else "" for x in sides)])
    return markdown(["DeepEP's mode on H100", "GPUs", "Held out", "Fitted rows"], lines)


def _moe_tail(validation: Validation) -> str:
    rows = validation.table.families()["moe"]
    ratio = validation.prediction.time[rows] / validation.table.time[rows]
    slow, error = ratio < 1 / FAR_SLOWER, np.abs(ratio - 1)
    return (
        f"On H100, {percent(slow.mean())} of the held-out MoE rows took over {FAR_SLOWER:g} times "
        f"their prediction. They make up {100 * error[slow].sum() / len(rows):.1f} points of the "
        f"mean error above, and the other rows err by {percent(error[~slow].mean())}."
    )


def _power() -> str:
    table = bundled.load("b200", "power")
    mask, settled, watts = held_out(table), power_is_settled(table), table.numbers("power_w")
    predicted = simulate_rows(load_hardware("b200"), table, lambda result: result.power)
    lines = []
    for name, kept in (
        ("Runs that fill the sensor's window", settled),
        ("All runs", np.ones_like(settled)),
    ):
        test, constant = kept & mask, np.median(watts[kept & ~mask])
        errors = [f"{np.abs(x / watts[test] - 1).mean():.2%}" for x in (predicted[test], constant)]
        lines.append([name, test.sum(), *errors])
    return markdown(["Held-out B200 attention", "Rows", "Mean error", "One constant"], lines)


def _parameters() -> str:
    lines = []
    for gpu in FITTED_GPUS:
        fit = load_hardware(gpu).origin.fit
        estimates = fit.parameters if fit else {}
        bound = [f"`{path}`" for path, estimate in estimates.items() if estimate.at_bound]
        lines.append(
            [
                gpu,
                len(estimates),
                sum(e.identified for e in estimates.values()),
                ", ".join(bound) or "none",
            ]
        )
    return markdown(["GPU", "Fitted", "Settled by the rows", "At a bound"], lines)


def main() -> None:
    validations = {gpu: validate(hardware=gpu) for gpu in FITTED_GPUS}
    plot_correlation(validations["h100"], PLOT)
    write_report(
        "accuracy",
        "Held-out accuracy of the shipped fits",
        "calibration.accuracy",
        "## The default rows",
        markdown(
            _HEADER, [line for gpu, each in validations.items() for line in _lines(gpu, each)]
        ),
        _moe_tail(validations["h100"]),
        "## Newer layers and formats",
        _part("layers"),
        _dispatch(),
        "## Batched GEMM and non-causal attention at odd sizes",
        _part("off_grid"),
        "## Board power",
        "The sensor averages over a second, and a kernel is repeated 3,000 times at most. So a "
        "kernel under 333 us mostly reads what ran before it, and such rows are not fitted to.",
        _power(),
        "## Parameters",
        _parameters(),
    )


if __name__ == "__main__":
    main()
