"""Fit the silicon's shared values to microbenchmarks, and score the catalogue on them.

    python -m calibration.microbenchmarks FOLDER

It writes calibration/reports/microbenchmarks.md. The values that it finds belong, rounded, in
diffperf/hardware/chip.py and software.py, where they are pinned.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from calibration import curves
from calibration.curves import Curve, hardware_of
from calibration.reporting import markdown, percent, write_report
from diffperf.fit.loop import Problem
from diffperf.fit.rows import FITTED, pick
from diffperf.fit.targets import Target
from diffperf.hardware.files import load_hardware
from diffperf.simulation import simulate

SCORED = ("a100_80", "gh200", "l40")
"""The cards that the report scores."""
SHARED = (
    *("sm.block_latency", "launch.gap", "launch.first_wave", "launch.dispatch"),
    *("l2.queueing", "l2.write_cost", "l2.remote_copies", "l2.duplication"),
    *("l2.hit_limit", "l2.miss_limit", "l2.retention", "dram.efficiency", "dram.queueing"),
)
"""The parameters that are fitted, with one value for all cards."""
_STEPS = 60
_CURVE_ROWS = 36
"""Each curve gives this many evenly spaced rows to the fit, however finely it was sampled."""


def fit(training: Sequence[Curve]) -> dict[str, float]:
    alike = defaultdict(list)
    for curve in training:
        rows = np.linspace(0, len(curve.seconds) - 1, _CURVE_ROWS).round().astype(int)
        sample = pick(curve.kernel, rows), np.log(curve.seconds[rows])
        alike[curve.card, jax.tree.structure(curve.kernel)].append(sample)
    targets = []
    for (card, _), samples in alike.items():
        kernel, times = jax.tree.map(lambda *parts: np.concatenate(parts), *samples)
        targets.append(Target(hardware_of(card), kernel, times, np.zeros(len(times))))
    values = Problem(targets, load_hardware("h100"), SHARED).solve(_STEPS, 0)
    return {path: float(values[FITTED.index(path)]) for path in SHARED}


def error(curve: Curve, seconds: np.ndarray) -> float:
    """The mean error of the latency or the rate."""
    ratio = seconds / curve.seconds
    return float(np.mean(np.abs((ratio if curve.table == "latency" else 1 / ratio) - 1)))


def predicted(curve: Curve, values: dict[str, float]) -> np.ndarray:
    return np.asarray(simulate(hardware_of(curve.card).replace(values), curve.kernel).time)


def _lines(card: str, every: Sequence[Curve]) -> list[list[object]]:
    unseen = fit([curve for curve in every if curve.card != card])
    own = [curve for curve in every if curve.card == card]
    errors = np.array(
        [[error(x, t) for t in (predicted(x, {}), predicted(x, unseen), x.naive)] for x in own]
    )
    tables = np.array([curve.table for curve in own])
    parts = {name: tables == name for name in dict.fromkeys(tables)}
    parts["all"] = np.ones(len(tables), bool)
    return [
        [card, name, rows.sum(), *map(percent, errors[rows].mean(axis=0))]
        for name, rows in parts.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        type=Path,
        help="the results of github.com/RRZE-HPC/gpu-benches, a CSV a benchmark",
    )
    every = curves.load(parser.parse_args().folder)
    shipped = load_hardware("h100")
    values = [[f"`{k}`", f"{shipped.get(k):.3g}", f"{x:.3g}"] for k, x in fit(every).items()]
    write_report(
        "microbenchmarks",
        "Bandwidth and latency curves",
        "calibration.microbenchmarks FOLDER",
        "Measured by github.com/RRZE-HPC/gpu-benches, and described here as `TileKernel`s. Each "
        'figure is the mean over curves of a curve\'s mean error. "Card held out" refits the '
        "shared values below to the other five cards. A card's own L2 bandwidth and latencies are "
        "read from the plateaus of its curves in every column. The baseline takes the peak rate, "
        "or the latency, of the first level that holds the data.",
        markdown(
            ["Card", "Benchmark", "Curves", "Catalogue", "Card held out", "Baseline"],
            [line for card in SCORED for line in _lines(card, every)],
        ),
        markdown(["Shared value", "In the catalogue", "Fitted to all cards"], values),
    )


if __name__ == "__main__":
    main()
