"""Predict GPUs whose measurements the fit has not seen.

    python -m calibration.transfer

It writes calibration/reports/transfer.md, and the widths that these errors give to the intervals
of unfitted hardware and of what-if ratios: diffperf/hardware/fits/transfer.json.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from statistics import geometric_mean

import numpy as np

from calibration.fit_shipped import training_rows
from calibration.reporting import markdown, percent, write_report
from diffperf.files import write_text
from diffperf.fit import domain
from diffperf.fit.baseline import fitted_roofline
from diffperf.fit.metrics import held_out, metrics
from diffperf.fit.rows import FITTED, simulate_rows
from diffperf.hardware.files import FITS, load_hardware
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.measurements import bundled
from diffperf.measurements.table import Table

FAMILIES = ("gemm_bf16", "attention_prefill", "attention_decode")
CASES = {
    "h200": ("h100",),
    "gb200": ("b200",),
    "gb300": ("b200",),
    "l40s": ("a100",),
    "rtx-pro-6000": ("a100",),
    "b200": ("h100", "a100"),
    "a100": ("h100", "b200"),
}
"""Each GPU, and those whose rows may be used to predict it. The first is its nearest relative."""
_RATIO_PAIRS = (("h100", "h200"), ("b200", "gb200"), ("h100", "b200"))
"""The upgrades whose predicted speedups are scored."""


def only(table: Table, families: Iterable[str]) -> Table:
    present = table.families()
    return table.take(np.concatenate([present[name] for name in families if name in present]))


def held_out_rows(gpu: str) -> Table:
    table = bundled.load(gpu)
    return table.take(held_out(table))


def times(hardware: Hardware, table: Table) -> np.ndarray:
    return simulate_rows(hardware, table, lambda result: result.time)


def _fitted_paths(hardware: Hardware) -> list[str]:
    assert hardware.origin.fit
    return list(hardware.origin.fit.parameters)


def unseen(gpu: str) -> Hardware:
    """The GPU's datasheet with its nearest relative's fitted values, as `base` would give them."""
    relative = load_hardware(CASES[gpu][0])
    borrowed = {path: relative.get(path) for path in FITTED if not PARAMETERS[path].pinned}
    return load_hardware(gpu, fitted=False).replace(borrowed)


def blended(gpu: str) -> Hardware:
    """Its datasheet with the geometric mean of each value's prior and of its other GPUs' fits."""
    datasheet, votes = load_hardware(gpu, fitted=False), defaultdict(list)
    for other in map(load_hardware, CASES[gpu]):
        for path in _fitted_paths(other):
            votes[path].append(float(other.get(path)))
    return datasheet.replace(
        {path: geometric_mean([*x, float(datasheet.get(path))]) for path, x in votes.items()}
    )


def same_shapes(first: Table, second: Table) -> tuple[Table, Table]:
    """The rows of two tables of one family that have the same shape, in the same order."""
    keys = [np.stack(list(table.columns()[0][1].values()), axis=1) for table in (first, second)]
    labels = np.unique(np.concatenate(keys), axis=0, return_inverse=True)[1].ravel()
    _, left, right = np.intersect1d(labels[: len(first)], labels[len(first) :], return_indices=True)
    return first.take(left), second.take(right)


def _distance(first: str, second: str, family: str) -> float:
    return domain.distance(
        *(domain.datasheet(load_hardware(gpu), family) for gpu in (first, second))
    )


def _half_width(log_errors: np.ndarray) -> float:
    """Half the width of the interval about 0 that holds 90% of these errors."""
    return float(np.quantile(np.abs(log_errors), 0.9))


def _time_errors(models: dict[str, Hardware], slopes: dict[str, list[float]]) -> str:
    """The table of errors in time.

    It also adds to `slopes`, by family, how much the interval widens for each unit of distance
    between a GPU's datasheet and its relative's.
    """
    lines = []
    for gpu, known in CASES.items():
        relative, test = load_hardware(known[0]), held_out_rows(gpu)
        assert relative.origin.fit
        for family in test.families():
            inherited = len(known) == 1 and family in relative.origin.fit.families
            if family not in FAMILIES and not inherited:
                continue
            rows = only(test, [family])
            predicted = times(models[gpu], rows)
            roofline = fitted_roofline(
                models[gpu], only(training_rows(known[0]), [family]), rows, relative
            )
            errors = [
                percent(metrics(time, rows.time).mape)
                for time in (predicted, times(blended(gpu), rows), roofline)
            ]
            lines.append([gpu, ", ".join(known), family, len(rows), *errors])
            own = np.mean(np.abs(relative.origin.fit.families[family].interval))
            added = np.sqrt(max(_half_width(np.log(predicted / rows.time)) ** 2 - own**2, 0))
            if how_far := _distance(gpu, known[0], family):
                slopes[family].append(added / how_far)
    return markdown(["GPU", "Others", "Family", "Rows", "Borrowed", "Blended", "Roofline"], lines)


def _ratio_errors(models: dict[str, Hardware], slopes: dict[str, list[float]]) -> str:
    """The table of errors in speedups. It adds to `slopes` as `_time_errors` does."""
    lines = []
    for old, new in _RATIO_PAIRS:
        baseline, candidate = load_hardware(old), load_hardware(new)
        for family in FAMILIES:
            before, after = same_shapes(*(only(held_out_rows(gpu), [family]) for gpu in (old, new)))
            measured, start = before.time / after.time, times(baseline, before)
            shipped, blind = start / times(candidate, after), start / times(models[new], after)
            peak = np.full(len(before), float(candidate.peak("bf16") / baseline.peak("bf16")))
            errors = [percent(metrics(ratio, measured).mape) for ratio in (shipped, blind, peak)]
            lines.append([f"{old} to {new}", family, len(before), *errors])
            slopes[family].append(
                _half_width(np.log(blind / measured)) / _distance(old, new, family)
            )
    return markdown(
        ["Speedup", "Family", "Shapes", "Catalogue fits", "New GPU unseen", "Peak ratio"], lines
    )


def main() -> None:
    models = {gpu: unseen(gpu) for gpu in CASES}
    slopes: dict[str, dict[str, list[float]]] = {
        "time": defaultdict(list),
        "ratio": defaultdict(list),
    }
    by_time, by_ratio = _time_errors(models, slopes["time"]), _ratio_errors(models, slopes["ratio"])
    widths = {
        kind: {family: round(float(np.median(values)), 3) for family, values in found.items()}
        for kind, found in slopes.items()
    }
    write_text(FITS / "transfer.json", json.dumps({"format_version": 1, **widths}, indent=1) + "\n")
    write_report(
        "transfer",
        "Hardware that the fit has not seen",
        "calibration.transfer",
        "Each GPU is its catalogue datasheet plus values fitted on other GPUs. The figures are "
        'mean errors on its held-out groups. "Borrowed" takes the fit of the first of the others, '
        'as a hardware file does from its `base`. "Blended" takes the geometric mean of the '
        "others' fits and the priors. The roofline is fitted to the first of the others.",
        "The priors and the mechanisms were chosen with H100's, H200's, B200's and A100's training "
        "rows in view, and L40S's were looked at too. GB300's and RTX PRO 6000's rows were first "
        "opened for this table.",
        by_time,
        "The mean error of each shape's simulated speedup, against its measured speedup:",
        by_ratio,
    )


if __name__ == "__main__":
    main()
