"""Fit the trainers' costs to published runs, and score them with whole models held out.

    python -m calibration.fit_training --bridge CSV --other CSV --mpt CSV --megatron CSV

It writes calibration/reports/training.md, and its part of diffperf/hardware/fits/runtime.json.
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import diffperf as dp
from calibration import training_runs, whole_runs
from calibration.reporting import markdown, percent, write_report
from diffperf.fit.targets import Target
from diffperf.measurements.demand import demand
from diffperf.measurements.table import Table

_SOURCES = {
    "bridge": "the performance summaries of github.com/NVIDIA-NeMo/Megatron-Bridge (commit "
    "067f987), as a diffperf table",
    "other": "the tables of github.com/NVIDIA/NeMo (35029a0) and pytorch/torchtitan (b5bcd76), and "
    "table 4 of the Llama 3 paper",
    "mpt": "the H100 bf16 benchmarks of github.com/mosaicml/llm-foundry (8c8dd48)",
    "megatron": "the weak-scaling table of github.com/NVIDIA/Megatron-LM (d98e8a6)",
}
"""Each key is a flag, and the function of `training_runs` that reads its file."""
_FOLDS = 7
_STEPS = 80
_HELD = ("runtime.torchtitan_handoff",)
"""Only one model's runs pipeline with torchtitan, so no held-out run can check this value. Left
free, it takes up that model's other errors, at fifty times its prior."""


class Runs(NamedTuple):
    """One family of one source, on one GPU."""

    source: str
    family: str
    table: Table
    target: Target

    @property
    def label(self) -> str:
        return f"{self.source}, experts" if self.family == "train_experts" else self.source

    @property
    def groups(self) -> np.ndarray:
        return np.array(self.table.arrow["group"].to_pylist())

    @property
    def mfu(self) -> np.ndarray:
        hw = self.target.hardware
        peaks = [float(hw.peak(x.as_py() or "bf16")) for x in self.table.arrow["dtype"]]
        return demand(self.table).flops / (self.table.time * peaks)


def _read(source: str, path: Path) -> list[Runs]:
    rows, found = getattr(training_runs, source)(path), []
    for gpu in dict.fromkeys(row["gpu"] for row in rows):
        own = [{"dtype": "bf16"} | row for row in rows if row["gpu"] == gpu]
        table, hardware = dp.read_table(own, need_time=True), training_runs.hardware(gpu)
        for family, chosen in table.families().items():
            part = table.take(chosen)
            found.append(Runs(source, family, part, Target.of(part, hardware)))
    return found


def _folds(every: list[Runs]) -> list[np.ndarray]:
    """Each row's fold. A model is in one fold, whichever source has it."""
    names = sorted({group for runs in every for group in runs.groups})
    return [np.searchsorted(names, runs.groups) % _FOLDS for runs in every]


def _constant_mfu_errors(every: list[Runs], folds: list[np.ndarray]) -> list[np.ndarray]:
    """The baseline's log errors. It takes the other folds' median MFU of the same kind of run.

    A kind is a source, a family and a precision.
    """
    kinds = [
        np.array([f"{runs.label} {x}" for x in runs.table.arrow["dtype"].to_pylist()])
        for runs in every
    ]
    mfu = [runs.mfu for runs in every]
    all_mfu, all_kinds, all_folds = map(np.concatenate, (mfu, kinds, folds))

    def usual(kind: str, fold: int) -> float:
        others = all_folds != fold
        alike = others & (all_kinds == kind)
        return float(np.median(all_mfu[alike if alike.any() else others]))

    return [
        np.log(own / [usual(*each) for each in zip(kind, fold, strict=True)])
        for own, kind, fold in zip(mfu, kinds, folds, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for source, text in _SOURCES.items():
        parser.add_argument(f"--{source}", type=Path, required=True, metavar="CSV", help=text)
    paths = vars(parser.parse_args())
    warnings.simplefilter("ignore", dp.DiffperfWarning)
    every = [runs for source, path in paths.items() for runs in _read(source, path)]
    folds = _folds(every)

    def fitted_without(fold: int) -> np.ndarray:
        targets = [
            runs.target.only(np.flatnonzero(own != fold))
            for runs, own in zip(every, folds, strict=True)
            if np.any(own != fold)
        ]
        return whole_runs.solve(targets, _STEPS, _HELD)

    unseen = [np.zeros(len(runs.table)) for runs in every]
    for fold in range(_FOLDS):
        values = fitted_without(fold)
        for runs, own, residuals in zip(every, folds, unseen, strict=True):
            if len(rows := np.flatnonzero(own == fold)):
                residuals[rows] = runs.target.linearised(values, rows)[0]
    values = fitted_without(-1)  # No row is in that fold, so this fits to all of them.
    seen = [runs.target.linearised(values, np.arange(len(runs.table)))[0] for runs in every]

    by_label: dict[str, list[np.ndarray]] = defaultdict(list)
    by_family: dict[str, list[np.ndarray]] = defaultdict(list)
    for runs, *columns in zip(every, unseen, seen, _constant_mfu_errors(every, folds), strict=True):
        by_label[runs.label].append(np.exp(columns))
        by_family[runs.family].append(columns[0])
    lines = []
    for label, parts in by_label.items():
        held, own, constant = np.concatenate(parts, axis=1)
        means = (percent(np.abs(x - 1).mean()) for x in (own, constant))
        lines.append([label, len(held), *whole_runs.errors(held, np.ones_like(held)), *means])

    records = defaultdict(list)
    for family, gpu in dict.fromkeys((x.family, x.table.labels("gpu")[0]) for x in every):
        if gpu != training_runs.TITAN_GPU:
            alike = [x.table for x in every if (x.family, x.table.labels("gpu")) == (family, [gpu])]
            rows_of_gpu, spread = dp.read_table(alike), np.concatenate(by_family[family])
            hardware = dp.load_hardware(gpu)
            records[family].append(whole_runs.record(hardware, family, rows_of_gpu, spread))
    whole_runs.ship(whole_runs.named(values), records)
    write_report(
        "training",
        "The time of an optimiser step",
        "calibration.fit_training",
        "Published runs on H100 to GB300, none dropped. One set of values serves every GPU. Each "
        f"model's runs are predicted by a fit without them, in {_FOLDS} folds; Megatron-LM's "
        "table is one model. The baseline is one MFU for each source and precision, from the same "
        "folds. The mechanisms were chosen with these tables in view.",
        markdown(["Source", "Runs", "Mean error", "Median", "Shipped fit", "Constant MFU"], lines),
        markdown(["Parameter", "Value", "Prior"], whole_runs.value_rows(whole_runs.named(values))),
    )


if __name__ == "__main__":
    main()
