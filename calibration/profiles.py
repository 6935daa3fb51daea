"""Fit ordinary CUDA code to profiled kernels, and score it on benchmarks that the fit never saw.

    python -m calibration.profiles TABLE

It writes calibration/reports/profiles.md, and the intervals to diffperf/hardware/fits. The values
that it finds belong, rounded, in diffperf/hardware/software.py, where all GPUs share them.
"""

import argparse
import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from calibration.reporting import markdown, percent, write_report
from diffperf.files import write_text
from diffperf.fit import domain, uncertainty
from diffperf.fit.baseline import fitted_roofline
from diffperf.fit.carry import on_both, shift
from diffperf.fit.loop import Problem
from diffperf.fit.metrics import held_out, metrics
from diffperf.fit.predict import Prediction, predict
from diffperf.fit.rows import FITTED, simulate_rows
from diffperf.fit.targets import Target, moving
from diffperf.hardware.files import FITS, load_hardware
from diffperf.hardware.model import Hardware
from diffperf.hardware.origin import FamilyFit
from diffperf.measurements.readers import read_table
from diffperf.measurements.table import Table

GPUS = ("h100", "a100-40gb", "a10", "rtx3080")
_STEPS = 600
_SEED = 0
_UNSEEN = ("tensor_flops",)
"""Counters that are 0 in every fitted row. Their range is recorded all the same, so that a kernel
which has them counts as outside the fit."""

Tables = Mapping[str, Table]
Values = Mapping[str, float]


def problem_of(training: Tables) -> Problem:
    targets = [Target.of(rows, load_hardware(gpu)) for gpu, rows in training.items()]
    free = [path for path in moving(targets) if path.startswith(("warps.", "timer."))]
    return Problem(targets, load_hardware("h100", fitted=False), tuple(free))


def at_profiled_clock(gpu: str, table: Table, values: Values) -> Hardware:
    """The GPU as the profiler ran it, at its base clock."""
    clock = np.median(table.numbers("sm_clock_mhz")) * 1e6
    return load_hardware(gpu).replace({**values, "sm.clock": clock})


def same_kernels(first: Table, second: Table) -> tuple[Table, Table]:
    ids = [table.numbers("kernel_id") for table in (first, second)]
    _, left, right = np.intersect1d(ids[0], ids[1], return_indices=True)
    return first.take(left), second.take(right)


def _times(gpu: str, table: Table, values: Values) -> np.ndarray:
    return simulate_rows(load_hardware(gpu).replace(values), table, lambda result: result.time)


def _fitted(problem: Problem, solution: np.ndarray) -> dict[str, float]:
    return {path: float(f"{solution[FITTED.index(path)]:.4g}") for path in problem.free}


def _carry_width(training: Tables, values: Values) -> float:
    """The width of the interval of a time that is carried from one GPU to another.

    It is the factor on the square root of `shift` that covers 90% of the kernels of all pairs.
    """
    needed = []
    for old, new in itertools.permutations(training, 2):
        before, after = same_kernels(training[old], training[new])
        source, target = (at_profiled_clock(gpu, training[gpu], values) for gpu in (old, new))
        first, second = on_both(before, source, target)
        error = np.log(after.time / before.time * first.time / second.time)
        beyond = np.maximum(error**2 - domain.REPEATABILITY**2, 0)
        needed.append(np.sqrt(beyond / shift(first, second)))
    return float(np.quantile(np.concatenate(needed), 0.9))


def _without_each_gpu(training: Tables) -> dict[str, Values]:
    """For each GPU, the values of a fit to the other GPUs."""
    problems = {gpu: problem_of({x: t for x, t in training.items() if x != gpu}) for gpu in GPUS}
    return {gpu: _fitted(each, each.solve(_STEPS // 3, _SEED)) for gpu, each in problems.items()}


def _transfer_width(training: Tables, values: Values, unseen: Mapping[str, Values]) -> float:
    """What a GPU's absence from the fit adds to the 90% half-width of its kernels."""
    added = []
    for gpu, rows in training.items():
        own, without = (
            np.quantile(np.abs(np.log(_times(gpu, rows, each) / rows.time)), 0.9)
            for each in (values, unseen[gpu])
        )
        added.append(without**2 - own**2)
    return float(np.sqrt(max(np.mean(added), 0)))


def _record(gpu: str, rows: Table, interval: tuple[float, float]) -> FamilyFit:
    ranges = domain.ranges(rows).items()
    return FamilyFit(
        gpu=gpu,
        stack="HeCBench",
        data_sha256=rows.digest(),
        seed=_SEED,
        interval=interval,
        ranges={name: ends for name, ends in ranges if ends[0] < ends[1] or name in _UNSEEN},
        datasheet=domain.datasheet(load_hardware(gpu), "kernel"),
    )


def fit(training: Tables, unseen: Mapping[str, Values]) -> str:
    """Write the intervals of the shared fit. Returns its values, as a table."""
    problem = problem_of(training)
    solution = problem.solve(_STEPS, _SEED)
    posterior = uncertainty.posterior(problem, solution, len(training))
    values = _fitted(problem, solution)
    records = map(_record, training, training.values(), posterior.intervals)
    document = {
        "carry": round(_carry_width(training, values), 3),
        "transfer": round(_transfer_width(training, values, unseen), 3),
        "fits": [record.model_dump(exclude_none=True) for record in records],
    }
    write_text(FITS / "profiles.json", json.dumps(document, indent=1) + "\n")
    lines = [
        [f"`{path}`", *(f"{x:.3g}" for x in (each.prior, values[path], each.low, each.high))]
        for path, each in posterior.estimates.items()
    ]
    return markdown(["Shared value", "In the catalogue", "Fitted", "5%", "95%"], lines)


def _scores(found: Prediction, measured: np.ndarray, *others: np.ndarray) -> list[object]:
    """The rows, the mean and median errors, the coverage, and the mean error of `others`."""
    figures = metrics(found.time, measured)
    covered = float(np.mean((found.low <= measured) & (measured <= found.high)))
    means = [metrics(times, measured).mape for times in others]
    return [len(measured), *map(percent, (figures.mape, figures.median_ape, covered, *means))]


def _from_counters(training: Tables, test: Tables, unseen: Mapping[str, Values]) -> str:
    lines = []
    for gpu, rows in test.items():
        found = predict(rows, gpu)
        roofline = fitted_roofline(load_hardware(gpu), training[gpu], rows)
        others = (_times(gpu, rows, unseen[gpu]), roofline)
        lines.append([gpu, *_scores(found, rows.time, *others)])
    header = ["GPU", "Kernels", "Mean error", "Median", "In the 90% interval"]
    return markdown([*header, "Mean, GPU held out too", "Mean, roofline"], lines)


def _carried(training: Tables, test: Tables, pairs: Iterable[tuple[str, str]]) -> str:
    lines = []
    for old, new in pairs:
        before, after = same_kernels(test[old], test[new])
        found = predict(before, at_profiled_clock(new, after, {}), measured_on=old)
        known = same_kernels(training[old], training[new])
        constant = np.median(known[1].time / known[0].time)
        lines.append([old, new, *_scores(found, after.time, before.time * constant)])
    header = ["From", "To", "Kernels", "Mean error", "Median", "In the 90% interval"]
    return markdown([*header, "Mean, one constant"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "table",
        type=Path,
        help="the Nsight Compute profiles of github.com/scientific-computing-user/gpuFLOPBench "
        "(commit d77dd5b), as a diffperf table whose `kernel_id` joins the GPUs",
    )
    path = parser.parse_args().table
    tables = {gpu: read_table(path, gpu=gpu) for gpu in GPUS}
    training = {gpu: table.take(~held_out(table)) for gpu, table in tables.items()}
    test = {gpu: table.take(held_out(table)) for gpu, table in tables.items()}
    unseen = _without_each_gpu(training)
    values = fit(training, unseen)
    write_report(
        "profiles",
        "Any kernel, from its profile",
        "calibration.profiles TABLE",
        "HeCBench's CUDA kernels, profiled by github.com/scientific-computing-user/gpuFLOPBench at "
        "the base clock with flushed caches. One set of values is fitted to all four GPUs. The "
        "kernels of one benchmark are held out together, and all figures are of held-out ones.",
        "## From counters alone",
        _from_counters(training, test, unseen),
        "## From a profile and its time on another GPU",
        "The baseline multiplies each time by the median ratio of the training kernels.",
        _carried(training, test, itertools.permutations(GPUS, 2)),
        "## The values",
        values,
    )


if __name__ == "__main__":
    main()
