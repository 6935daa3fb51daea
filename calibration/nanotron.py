"""Calibrate on 100 runs of one cluster, and predict its others: time, memory and best layout.

    python -m calibration.nanotron CSV

It writes calibration/reports/nanotron.md, and Nanotron's values in the shipped runtime fit.
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np

import diffperf as dp
from calibration import training_runs, whole_runs
from calibration.reporting import markdown, percent, write_report
from diffperf.fit.baseline import fitted_roofline
from diffperf.hardware.model import PARAMETERS
from diffperf.models import footprint

_CALIBRATED = 100
_LEAST_LAYOUTS = 5
"""A pick among fewer layouts than this is not scored."""


def _memory(rows: list[training_runs.Row], capacity: float) -> list[object]:
    """The runs, and how often the verdict on memory is right, too strict and too lenient."""
    ((_, steps),) = dp.read_table(rows).workloads()
    needs = [(x, footprint.training_memory(x, x.rank())) for x in steps.rows()]  # type: ignore[attr-defined]
    fits = np.array([sum(x) + footprint.reserve(step, x) <= capacity for step, x in needs])
    ran = np.array([row["fits"] for row in rows])
    shares = (fits == ran).mean(), (~fits[ran]).mean(), fits[~ran].mean()
    return [len(rows), *map(percent, shares)]


def _losses(rows: list[training_runs.Row], time: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """For each model, batch and count of GPUs: how much slower the predicted best really is."""
    cases = defaultdict(list)
    for index, row in enumerate(rows):
        cases[row["model"], row["batch"], row["gpus_used"]].append(index)
    enough = [np.array(each) for each in cases.values() if len(each) >= _LEAST_LAYOUTS]
    return np.array([measured[x[time[x].argmin()]] / measured[x].min() - 1 for x in enough])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="the runs of Hugging Face's Ultra-Scale Playbook")
    warnings.simplefilter("ignore", dp.DiffperfWarning)
    every = training_runs.nanotron(parser.parse_args().csv)
    ran = [row for row in every if row["fits"]]
    ran = [ran[i] for i in np.random.default_rng(0).permutation(len(ran))]
    known, rest = (dp.read_table(x) for x in (ran[:_CALIBRATED], ran[_CALIBRATED:]))

    own = {path: spec.prior or 0 for path, spec in PARAMETERS.items() if "nanotron" in path}
    h100 = dp.load_hardware("h100").replace(own)
    fit = dp.calibrate(known, h100, parameters=[*own, "nic.efficiency"], holdout=0, steps=200)
    values = {path: float(fit.hardware.get(path)) for path in fit.parameters}
    whole_runs.ship({path: x for path, x in values.items() if path in own}, {})

    models = {
        "Calibrated": dp.predict(rest, fit.hardware).time,
        "Fitted roofline": fitted_roofline(h100, known, rest),
    }
    lines = []
    for name, time in models.items():
        losses = _losses(ran[_CALIBRATED:], time, rest.time)
        picks = len(losses), percent(losses.mean()), percent(np.median(losses))
        lines.append([name, len(rest), *whole_runs.errors(time, rest.time), *picks])
    write_report(
        "nanotron",
        "One cluster, after calibrating on 100 of its runs",
        "calibration.nanotron CSV",
        "Nanotron on 8 to 512 H100s, measured for Hugging Face's Ultra-Scale Playbook. Pipelines "
        "from before that project fixed them are left out. The calibrated runs are drawn at "
        "random. A pick is the layout that is predicted to be fastest, among the other runs of one "
        "model on one number of GPUs. Its loss is how much longer it took than their fastest.",
        "The cluster's state changed between runs: on 512 GPUs, its all-reduce ran at 13 GB/s on "
        "some days and at 175 on others. No row says so to the model.",
        markdown(["Model", "Runs", "Mean error", "Median", "Picks", "Mean loss", "Median"], lines),
        markdown(
            ["Runs", '"Fits" is right', "Ran, but said not to fit", "Failed, but said to fit"],
            [_memory(every, float(h100.dram.capacity))],
        ),
        markdown(["Parameter", "Value", "Prior"], whole_runs.value_rows(values)),
    )


if __name__ == "__main__":
    main()
