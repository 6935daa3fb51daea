"""Fit each server's overheads to measured runs on all GPUs, and score them on held-out groups.

    python -m calibration.fit_serving --inferencemax TABLE --power TABLE

It writes calibration/reports/serving.md, and its part of diffperf/hardware/fits/runtime.json.
"""

import argparse
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import diffperf as dp
from calibration import serving_runs, whole_runs
from calibration.reporting import markdown, percent, write_report
from diffperf.fit.baseline import fitted_roofline
from diffperf.fit.loop import Problem
from diffperf.fit.metrics import HELD_OUT
from diffperf.fit.targets import Target, first_token_target, moving
from diffperf.measurements.table import Table

_STEPS = 24
_KINDS = {"serve": "dense", "serve_experts": "experts"}
_FITTED_ROWS = {"serve": 110, "serve_experts": 50}
"""The rows of each family that one GPU gives to the fit, drawn at random from its training groups.
More do not change the values."""
_NEW_STACK, _NEW_STACK_ROWS = "trtllm", 20
"""The stack that stands in for one that diffperf has never seen, and the runs to fit it to."""
_LIMITS = np.array([5, 10, 15, 20, 30, 50, 75, 100]) * 1e-3
"""Limits on the time per token to plan for, in seconds."""
_LEAST_RUNS = 10
"""A case with fewer runs than this is not planned."""
_TOLERANCE, _LEAST_THROUGHPUT = 1.2, 0.9
"""A good pick takes at most this times the limit, and has this share of the best throughput."""
_TIE_BREAK = 1e-9
"""Where no run is predicted to meet the limit, this weight makes the fastest one the pick."""


class Runs(NamedTuple):
    """One family on one GPU."""

    gpu: str
    family: str
    table: Table
    target: Target

    @property
    def held_out(self) -> np.ndarray:
        return self.table.group_hash() < HELD_OUT

    def column(self, name: str) -> np.ndarray:
        return np.array(self.table.arrow[name].to_pylist())

    def targets(self, rows: np.ndarray) -> list[Target]:
        target = self.target.only(rows)
        return [target, *first_token_target(self.table.take(rows), target)]

    def errors(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """log(predicted / measured) of these rows: the time per token, then to the first token."""
        return np.array([x.linearised(values, np.arange(len(rows)))[0] for x in self.targets(rows)])


def _read(path: Path) -> tuple[list[Runs], int]:
    """The runs of every GPU and family, and how many were dropped as impossible."""
    every, dropped = [], 0
    for gpu, table in serving_runs.tables(path).items():
        hardware = dp.load_hardware(gpu)
        possible = serving_runs.possible(table, hardware)
        kept, dropped = table.take(possible), dropped + int((~possible).sum())
        for family, rows in kept.families().items():
            every.append(Runs(gpu, family, kept.take(rows), Target.of(kept.take(rows), hardware)))
    return every, dropped


def _solve(every: list[Runs]) -> np.ndarray:
    drawn = (np.random.default_rng(0).permutation(np.flatnonzero(~x.held_out)) for x in every)
    targets = (
        x.targets(rows[: _FITTED_ROWS[x.family]]) for x, rows in zip(every, drawn, strict=True)
    )
    return whole_runs.solve(list(itertools.chain(*targets)), _STEPS)


def _cells(errors: np.ndarray) -> list[object]:
    """The runs, the mean and median errors per token, and the median error of the first token."""
    per_token, first = np.abs(np.expm1(errors))
    return [len(first), *map(percent, (per_token.mean(), np.median(per_token), np.median(first)))]


def _new_stack(every: list[Runs]) -> list[object]:
    """Fit one stack from its priors to a few dense runs on H200, and score its others there."""
    runs = next(x for x in every if (x.gpu, x.family) == ("h200", "serve"))
    own = runs.column("stack") == _NEW_STACK
    known = np.random.default_rng(0).permutation(np.flatnonzero(own))[:_NEW_STACK_ROWS]
    targets = runs.targets(known)
    free = tuple(path for path in moving(targets) if _NEW_STACK in path)
    values = Problem(targets, dp.load_hardware("h100", fitted=False), free).solve(_STEPS, 0)
    return _cells(runs.errors(values, np.setdiff1d(np.flatnonzero(own), known)))


def _round_limits(times: np.ndarray) -> np.ndarray:
    return _LIMITS[(times.min() < _LIMITS) & (times.max() > _LIMITS)]


def _quartiles(times: np.ndarray) -> np.ndarray:
    return np.quantile(times, [0.25, 0.5, 0.75])


def _picks(runs: Runs, errors: np.ndarray, limits: Callable[..., np.ndarray]) -> Iterator[bool]:
    """For each model, stack, precision, traffic and limit: whether the planned pick is good."""
    gpus = runs.table.numbers("tp") * np.nan_to_num(runs.table.numbers("dp"), nan=1)
    measured = np.array([runs.table.time, runs.table.numbers("ttft_ms") * 1e-3])
    clients, outputs = (runs.table.numbers(x) for x in ("concurrency", "output_tokens"))

    def figures(tpot: np.ndarray, ttft: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The time per token, and the output tokens a second of one GPU."""
        return tpot, clients * outputs / (ttft + outputs * tpot) / gpus

    real_tpot, real_rate = figures(*measured)
    planned_tpot, planned_rate = figures(*(measured * np.exp(errors)))
    cases = defaultdict(list)
    names = ("name", "stack", "dtype", "input_tokens", "output_tokens")
    for row, key in enumerate(zip(*map(runs.column, names), strict=True)):
        cases[key].append(row)
    for rows in (np.array(x) for x in cases.values() if len(x) >= _LEAST_RUNS):
        for limit in limits(real_tpot[rows]):
            merit = planned_rate * (planned_tpot <= limit) - _TIE_BREAK * planned_tpot
            pick = rows[np.argmax(merit[rows])]
            best = real_rate[rows][real_tpot[rows] <= limit].max()
            in_time = real_tpot[pick] <= _TOLERANCE * limit
            yield in_time and real_rate[pick] >= _LEAST_THROUGHPUT * best


def _pick_lines(every: list[Runs], errors: list[np.ndarray]) -> Iterator[list[object]]:
    for label, limits in {"5 to 100 ms": _round_limits, "The runs' quartiles": _quartiles}.items():
        good: dict[str, list[bool]] = {kind: [] for kind in (*_KINDS.values(), "all")}
        for runs, own in zip(every, errors, strict=True):
            for pick in _picks(runs, own, limits):
                good[_KINDS[runs.family]].append(pick)
                good["all"].append(pick)
        yield from ([label, kind, len(x), percent(float(np.mean(x)))] for kind, x in good.items())


def _repeat_line(every: list[Runs], family: str) -> list[object]:
    """How well one measurement of a configuration predicts another of the same."""
    names = ("name", "stack", "dtype", "input_tokens", "output_tokens", "concurrency")
    times = defaultdict(list)
    for runs in (x for x in every if x.family == family):
        layout = (np.nan_to_num(runs.table.numbers(x), nan=1) for x in ("tp", "dp", "ep"))
        for time, *key in zip(runs.table.time, *map(runs.column, names), *layout, strict=True):
            times[runs.gpu, *key].append(time)
    pairs = np.array([x for each in times.values() for x in itertools.permutations(each, 2)])
    repeated = sum(len(each) > 1 for each in times.values())
    widest = f"{(pairs[:, 0] / pairs[:, 1]).max():.1f}x"
    return [_KINDS[family], repeated, *whole_runs.errors(*pairs.T), widest]


def _throughput(every: list[Runs], values: np.ndarray) -> list[object]:
    parts = []
    for runs in every:
        seen = runs.column("seen_tokens_per_s")
        if len(rows := np.flatnonzero(runs.held_out & (seen != None))):  # noqa: E711
            hardware = runs.target.hardware.replace(whole_runs.named(values))
            rate = dp.predict(runs.table.take(rows), hardware).tokens_per_second
            parts.append(rate / seen[rows].astype(float))
    ratios = np.concatenate(parts)
    return ["Throughput, held out", len(ratios), *whole_runs.errors(ratios, np.ones_like(ratios))]


def _power(path: Path, values: np.ndarray) -> list[list[object]]:
    predicted: list[Any] = []
    measured, limits = [], []
    for gpu in dp.read_table(path).labels("gpu"):
        table = dp.read_table(path, gpu=gpu)
        hardware = dp.load_hardware(gpu).replace(whole_runs.named(values))
        predicted.append(dp.predict(table, hardware).power)
        measured.append(table.numbers("power_w"))
        limits.append(np.full(len(table), float(hardware.power.tdp)))
    watts, real, tdp = (np.concatenate(x) for x in (predicted, measured, limits))
    constant = tdp * np.median(real / tdp)
    models = {"Power, nothing fitted to it": watts, "Power, one fitted share of the TDP": constant}
    return [[name, len(real), *whole_runs.errors(x, real)] for name, x in models.items()]


def _pooled_lines(every: list[Runs], errors: list[np.ndarray]) -> list[list[object]]:
    """The held-out errors over all GPUs: by family, and of the dense runs by source."""

    def line(label: str, families: Container[str], nightly: bool | None = None) -> list[object]:
        parts = []
        for runs, own in zip(every, errors, strict=True):
            if runs.family in families:
                rows = runs.held_out
                if nightly is not None:  # Only the nightly runs state their number of requests.
                    rows = rows & (np.isfinite(runs.table.numbers("requests")) == nightly)
                parts.append(own[:, rows])
        return [label, *_cells(np.concatenate(parts, axis=1)), "", ""]

    return [
        line("all dense", ["serve"]),
        line("all experts", ["serve_experts"]),
        line("all", ["serve", "serve_experts"]),
        line("all dense, InferenceMAX", ["serve"], nightly=True),
        line("all dense, NVIDIA's", ["serve"], nightly=False),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, source in {
        "inferencemax": "SemiAnalysis's InferenceMAX runs of October 2025",
        "power": "the chat task of github.com/ml-energy/leaderboard (commit 0cd52da)",
    }.items():
        parser.add_argument(f"--{name}", type=Path, required=True, metavar="TABLE", help=source)
    paths = parser.parse_args()
    warnings.simplefilter("ignore", dp.DiffperfWarning)
    every, dropped = _read(paths.inferencemax)
    values = _solve(every)
    errors = [runs.errors(values, np.arange(len(runs.table))) for runs in every]

    lines, records = [], defaultdict(list)
    for runs, own in zip(every, errors, strict=True):
        known, test = runs.table.take(~runs.held_out), runs.table.take(runs.held_out)
        fit = whole_runs.record(runs.target.hardware, runs.family, known, own[0, ~runs.held_out])
        records[runs.family].append(fit)
        unseen = own[:, runs.held_out]
        inside = (fit.interval[0] <= -unseen[0]) & (-unseen[0] <= fit.interval[1])
        roofline = whole_runs.errors(fitted_roofline(runs.target.hardware, known, test), test.time)
        kind = _KINDS[runs.family]
        lines.append([f"{runs.gpu}, {kind}", *_cells(unseen), percent(inside.mean()), roofline[0]])
    whole_runs.ship(whole_runs.named(values), records)
    lines += _pooled_lines(every, errors)

    dense = {runs.gpu: runs for runs in every if runs.family == "serve"}
    blind = _solve([dense["h100"], dense["h200"]])
    b200 = dense["b200"].errors(blind, np.arange(len(dense["b200"].table)))
    header = ["Runs", "Per token, mean", "Median", "First token, median"]
    write_report(
        "serving",
        "Serving",
        "calibration.fit_serving",
        "NVIDIA's runs and SemiAnalysis's InferenceMAX. The runs of one model on one GPU, number "
        "of GPUs and traffic are held out together, whichever source and stack they are from. "
        f"Dropped: {dropped}, whose prompts alone would need more than the tensor cores' "
        "peak, and so came from a prefix cache. Each stack has one set of values for all GPUs.",
        markdown(["Held out", *header, "In the 90% interval", "Fitted roofline"], lines),
        markdown(
            ["Dense runs", *header],
            [
                ["B200, fitted to H100 and H200 alone", *_cells(b200)],
                [
                    f"TensorRT-LLM on H200, from the priors and {_NEW_STACK_ROWS} other runs",
                    *_new_stack(every),
                ],
            ],
        ),
        markdown(
            ["Figure", "Runs", "Mean error", "Median"],
            [_throughput(every, values), *_power(paths.power, values)],
        ),
        "Planning among the measured configurations, fitted ones too. A case is a model, GPU, "
        "stack, precision and traffic with ten runs or more, and a limit on the time per token. "
        "A pick is good if it measured at most 20% over the limit, and has 90% of the best "
        "throughput that meets it. A quartile lies on or beside a measured run, so that the "
        "slightest error excludes that run.",
        markdown(["Limits", "Models", "Cases", "Good picks"], list(_pick_lines(every, errors))),
        "Some configurations were measured more than once, with other versions of the stack or "
        "with settings that the tables do not state. Here one such run's time per token is taken "
        "as the prediction of another's. Some pairs are one run that both sources list.",
        markdown(
            ["Models", "Configurations", "Mean error", "Median", "Widest pair"],
            [_repeat_line(every, family) for family in _KINDS],
        ),
        markdown(["Parameter", "Value", "Prior"], whole_runs.value_rows(whole_runs.named(values))),
    )


if __name__ == "__main__":
    main()
