"""Fit a GPU's parameters to measurements, and record what was done."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diffperf.errors import DiffperfWarning, InputError
from diffperf.files import PathLike
from diffperf.fit import domain, uncertainty
from diffperf.fit.choices import TILE_CHOICES, better_choices, with_choices
from diffperf.fit.inputs import measured_table
from diffperf.fit.loop import Problem, Progress
from diffperf.fit.metrics import HELD_OUT, held_out
from diffperf.fit.rows import FITTED, fitted_values
from diffperf.fit.targets import Target, first_token_target, moving, targets_of
from diffperf.fit.validate import Validation, score
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import PARAMETERS, Hardware, parameter
from diffperf.hardware.origin import Estimate, FamilyFit, FitRecord
from diffperf.kernels.base import TIMERS
from diffperf.measurements.table import LAYOUTS, Table
from diffperf.shown import Shown

STEPS = 600
BUNDLED_IMPORTANCE = {
    "gemm_bf16": 16.0,
    "attention_prefill": 4.0,
    "attention_decode": 3.0,
    "moe": 0.5,
}
"""The cleanest of the bundled tables have most say in the parameters that all kernels share."""

_ENOUGH_FOR_AN_INTERVAL = 30
"""A family with fewer rows gets an interval no narrower than the one it had before the fit."""


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration(Shown):
    """A fit. Save it with `save_hardware(calibration.hardware, path)`."""

    hardware: Hardware
    held_out: Validation | None
    """Accuracy on groups that the fit never saw. None if no rows were held out."""
    training: Table
    parameters: dict[str, Estimate]
    """The parameters that moved. Their values are in `hardware`."""
    confounded: list[tuple[str, ...]]
    """Sets of parameters that the rows cannot tell apart."""
    seed: int
    choices: dict[str, float] = dataclasses.field(default_factory=dict)
    """The library's choices of GEMM tiles that the fit changed, with their new values."""

    def to_dict(self) -> dict[str, Any]:
        estimates = self.parameters.items()
        return {
            "held_out": self.held_out.to_dict() if self.held_out else None,
            "training_rows": len(self.training),
            "seed": self.seed,
            "parameters": {
                path: {"value": float(self.hardware.get(path)), "unit": PARAMETERS[path].unit}
                | estimate.model_dump()
                for path, estimate in estimates
            },
            "at_bound": [path for path, estimate in estimates if estimate.at_bound],
            "unidentified": [path for path, estimate in estimates if not estimate.identified],
            "confounded": self.confounded,
            "choices": self.choices,
        }


def calibrate(
    table: Any = None,
    hardware: Hardware | PathLike = "h100",
    *,
    parameters: Sequence[str] | None = None,
    steps: int = STEPS,
    seed: int = 0,
    holdout: float = HELD_OUT,
    pool: bool = False,
    progress: Progress | None = None,
) -> Calibration:
    """Fit `hardware` to a table, a list of tables, or its bundled measurements.

    With your own table, the fit starts from `hardware` and uses it as the prior. It moves only
    the parameters that your rows depend on, and of those that all kernels share, none unless
    the table has both GEMM and attention rows; `parameters` overrides that choice. GEMM rows
    also pick which tiles the library has. With the bundled measurements it starts afresh from
    the published priors.

    A `holdout` share of the groups is kept from the fit and scored. `seed` draws the
    minibatches. `pool` lets rows of different GPUs or stacks be fitted as one.
    `progress(done, total)` is called as the fit goes.
    """
    if steps < 1:
        raise InputError(f"steps must be at least 1, but got {steps}")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, but got {seed}")
    for path in parameters or ():
        if note := parameter(path).retired:
            warnings.warn(f"{path} no longer has an effect; {note}", DiffperfWarning, stacklevel=2)
        elif not parameter(path).fitted and path not in TILE_CHOICES:
            raise InputError(f"{path} is stated by the datasheet, not fitted; change it instead")
    hardware = load_hardware(hardware)
    rows = measured_table(table, hardware, pool=pool, fitting=True)
    mask = held_out(rows, holdout)
    if holdout and not mask.any():
        mask = _held_out_rows(rows, holdout)
    training = rows.take(~mask)

    if progress:
        progress(0, steps)
    targets = targets_of(training, hardware, None if table is not None else BUNDLED_IMPORTANCE)
    all_targets = list(targets.values())
    for family, chosen in training.families().items():
        all_targets += first_token_target(training.take(chosen), targets[family])
    free = _free_parameters(all_targets, training, hardware, parameters)
    choices = []
    if table is not None and "gemm" in training.labels("op"):
        choices = [path for path in TILE_CHOICES if parameters is None or path in parameters]
    if not free and not choices:
        raise InputError("none of the chosen parameters affects these rows; choose others")
    start = hardware
    if table is None:
        start = hardware.replace({path: PARAMETERS[path].prior or 0 for path in free})
    problem = Problem(all_targets, start, tuple(free))
    problem, values = _solve_with_choices(problem, choices, steps, seed, progress)
    picked = {path: float(problem.start.get(path)) for path in choices}
    changed = {path: value for path, value in picked.items() if value != hardware.get(path)}
    calibration = conclude(problem, values, targets, training, rows.take(mask), seed)
    return dataclasses.replace(calibration, choices=changed)


def _held_out_rows(table: Table, share: float) -> np.ndarray:
    """Evenly spaced rows, for a table in which each family is a single group."""
    warnings.warn(
        "the table has too few groups to hold any out, so single rows are held out; their error "
        "flatters the fit",
        DiffperfWarning,
        stacklevel=3,
    )
    mask = np.zeros(len(table), bool)
    for rows in table.families().values():
        mask[rows[1 :: max(round(1 / share), 2)]] = True
    return mask


def _free_parameters(
    targets: Sequence[Target], table: Table, hardware: Hardware, named: Sequence[str] | None
) -> list[str]:
    """The parameters to fit, among those that the rows depend on."""
    free = list(moving(targets, pinned=named is not None))
    if named is not None:
        return [path for path in free if path in named]
    timers = np.concatenate([np.ravel(getattr(x.work, "timer_code", ())) for x in targets])
    if TIMERS.index("graph") not in timers:
        # The rows cannot then tell the timer's cost from a setup cost that all kernels share.
        # Holding one kernel's setup fixed gives that cost to the timer.
        held = [path for path in free if path.endswith(".setup")][:1]
        free = [path for path in free if path not in held]
    ops = table.labels("op")
    if not hardware.origin.fit or {"gemm", "attention"} <= {*ops}:
        return free
    # A change to what all kernels share would disturb those that the table does not have.
    own = {"timer"}.union(*(LAYOUTS[op].parameters for op in ops))
    return [path for path in free if path.partition(".")[0] in own]


def _solve_with_choices(
    problem: Problem, paths: Sequence[str], steps: int, seed: int, progress: Progress | None
) -> tuple[Problem, np.ndarray]:
    """Pick the library's tiles and fit the rest. Repeat once if the fit favours other tiles."""
    values = fitted_values(problem.start)
    for turn in range(2):
        changes = better_choices(problem.targets, values, paths) if paths else {}
        if turn and not changes:
            break
        targets = [with_choices(target, changes) for target in problem.targets]
        problem = Problem(targets, problem.start.replace(changes), problem.free)
        values = problem.solve(steps, seed, progress) if problem.free else values
    return problem, values


def conclude(
    problem: Problem,
    values: np.ndarray,
    targets: Mapping[str, Target],
    training: Table,
    test: Table,
    seed: int,
) -> Calibration:
    """Turn a solution into hardware with its fit record, and score it on `test`.

    `targets` has one target for each family of `training`. The problem's targets begin with
    these, and may go on with others, such as power readings, that get no record.
    """
    start = problem.start
    posterior = uncertainty.posterior(problem, values, len(targets))
    previous = start.origin.fit
    families = dict(previous.families) if previous else {}
    family_rows = training.families()
    for family, interval in zip(targets, posterior.intervals, strict=True):
        rows = training.take(family_rows[family])
        if len(rows) < _ENOUGH_FOR_AN_INTERVAL:
            low, high = domain.trust(start, rows)[:2]
            interval = (min(interval[0], low.max()), max(interval[1], high.min()))
        families[family] = FamilyFit(
            gpu=start.name,
            stack=", ".join(rows.labels("stack")) or "not stated",
            data_sha256=rows.digest(),
            seed=seed,
            interval=interval,
            ranges=domain.ranges(rows),
            datasheet=domain.datasheet(start, family),
        )
    estimates, covariance = uncertainty.merged(previous, posterior)
    fitted = start.replace({path: values[FITTED.index(path)] for path in problem.free})

    def recorded() -> Hardware:
        fit = FitRecord(
            families=families, parameters=estimates, covariance=FitRecord.pack(covariance)
        )
        return Hardware.from_values(fitted.values(), start.origin.model_copy(update={"fit": fit}))

    validation = score(recorded(), test, training) if len(test) else None
    for family, figures in validation.by_family.items() if validation else ():
        families[family] = families[family].model_copy(update={"held_out": figures})
    confounded = uncertainty.confounded(list(problem.free), posterior.covariance)
    return Calibration(recorded(), validation, training, posterior.estimates, confounded, seed)
