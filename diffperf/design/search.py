"""Solving a design problem: one optimum, a front of them, or why there is none."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from diffperf.design.descent import descend
from diffperf.design.metrics import format_metric, parse_limit
from diffperf.design.problem import Goal, Problem, measure
from diffperf.design.rounding import BATCH, excess, refine
from diffperf.errors import DiffperfWarning, InputError
from diffperf.hardware.model import Hardware, parameter
from diffperf.shown import Shown
from diffperf.sim.compiling import quick_jit

_SMALL = 0.02  # Of the baseline's figure: above this, a metric is on a log scale.
_FARTHEST_START = 3  # In coordinates: 5% of a parameter's range from its bound.
_REMEDY = "raise the limit or widen the bounds"
_REMEDIES = {
    "memory": "allow more dram.stacks, or spread the model over more GPUs",
    "block": "allow smaller tiles or fewer stages, or more shared memory and registers",
    "die_area": "allow more package.dies, or widen the bounds",
    "shoreline": "allow fewer dram.stacks or link.count, more area or more package.dies",
}
_changes = quick_jit(Problem.changes, runs_once=True)
_encode = jax.jit(lambda problem, values: problem.space.coordinates(values))
_decode = jax.jit(lambda problem, starts: jax.vmap(problem.space.values)(starts))


@dataclasses.dataclass(frozen=True)
class Optimum(Shown):
    """A buildable design. Its figures come from the stepped simulator, in SI units."""

    hardware: Hardware = dataclasses.field(repr=False)
    values: dict[str, float]
    """The free parameters, and the mappings that were chosen."""
    derived: dict[str, float]
    """The parameters that followed from them, or from the power limit."""
    objective: str
    metrics: dict[str, float]
    limits: dict[str, float]
    baseline: dict[str, float]
    """The metrics of the hardware that the study started from."""
    calls: int
    """The designs that were simulated, with or without a gradient."""
    history: np.ndarray = dataclasses.field(repr=False)
    """Rows of (calls so far, best feasible objective so far)."""
    pareto: str | None = None
    front: tuple["Optimum", ...] = dataclasses.field(default=(), repr=False)
    """Designs that no other beats on both `objective` and `pareto`, in rising order of that."""
    warnings: tuple[str, ...] = ()
    """Reasons to doubt it: parameters that cost nothing, end at a bound, or are far from those of
    the validated GPUs."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `optimize` that steer the search."""

    restarts: int
    steps: int
    rounds: int
    smooth: bool
    seed: int


class Search:
    """Solves one problem for any objective and limits, with one compilation."""

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        progress: Callable[[int, int], None] | None,
        planned: int,
    ):
        self.problem, self.settings = problem, settings
        self._progress, self._solved, self._planned = progress, 0, planned
        self._report()
        self._home = np.array(problem.vector(), problem.grain.dtype)
        figures = np.asarray(measure(problem, np.tile(self._home, (BATCH, 1)))[0], float)
        self.baseline = dict(zip(problem.metric_names, figures.tolist(), strict=True))
        self._scales = _SMALL * np.where(np.isfinite(figures) & (figures != 0), abs(figures), 1)
        self.calls = BATCH

    def limit(self, name: str, given: Any) -> float:
        # A board's power budget is its TDP, whatever this mix happens to draw.
        own = float(self.problem.space.hardware.power.tdp) if name == "power" else None
        return parse_limit(name, given, own or self.baseline[name])

    def solve(self, target: str, limits: dict[str, float], near: Sequence[Optimum] = ()) -> Optimum:
        """The best design found, or the one that is least over its limits."""
        problem, settings, imposed = self.problem, self.settings, {}
        limits = {name: limit for name, limit in limits.items() if limit < math.inf}
        if "power" in limits and "power.tdp" not in problem.space.names:
            imposed = {"power.tdp": max(limits["power"], parameter("power.tdp").low)}
            powered = problem.space.hardware.replace(imposed)
            problem = eqx.tree_at(lambda p: p.space.hardware, problem, powered)
        goal = self._goal(target, limits)

        random = np.random.default_rng(settings.seed)
        starts = random.logistic(size=(settings.restarts, len(self._home)))
        starts[0] = _encode(problem, self._home)
        starts = starts.clip(-_FARTHEST_START, _FARTHEST_START).astype(goal.limits.dtype)
        if settings.steps:
            ends = descend(problem, goal, starts, settings.steps, settings.smooth)
        else:  # The gradient is the slowest part to compile.
            ends = _decode(problem, starts)
        known = [self._home, *(problem.vector(design.values) for design in near)]
        seeds = np.concatenate([ends, np.array(known, ends.dtype)])
        found, history = refine(
            problem, goal, seeds, jax.random.key(settings.seed), settings.rounds
        )

        descended = self.calls + settings.restarts * settings.steps
        calls = descended + BATCH * np.arange(1, len(history) + 1)
        self.calls = int(calls[-1])
        self._solved += 1
        self._report()
        changes = jax.device_get(_changes(problem, found.values[0]))
        derived = {path: float(value) for path, value in (changes | imposed).items()}
        places = found.values[0][len(problem.paths) :].tolist()
        return Optimum(
            hardware=_renamed(self.problem.space.hardware.replace(derived), target),
            values={path: derived.pop(path) for path in problem.paths}
            | (problem.mappings.chosen(places) if problem.mappings else {}),
            derived=derived,
            objective=target,
            metrics=dict(zip(problem.metric_names, found.metrics[0].tolist(), strict=True)),
            limits=limits,
            baseline=self.baseline,
            calls=self.calls,
            history=np.stack([calls, history], axis=1),
        )

    def broken(self, design: Optimum) -> list[str]:
        """The metrics that are over their limits, or are not finite."""
        goal = self._goal(design.objective, design.limits)
        with np.errstate(invalid="ignore"):
            over = excess(self.problem, goal, np.array(list(design.metrics.values())))
        return [name for name, amount in zip(design.metrics, over, strict=True) if amount]

    def diagnose(self, nearest: Optimum, failed: list[str]) -> InputError:
        """Say which limit no design meets, or else which ones conflict."""
        if undefined := [name for name in failed if not math.isfinite(nearest.metrics[name])]:
            return InputError(f"{undefined[0]} is not finite for any design that was tried")

        def against(name: str, design: Optimum) -> str:
            value, limit = design.metrics[name], nearest.limits[name]
            return f"{format_metric(name, value)} against a limit of {format_metric(name, limit)}"

        def without(name: str) -> dict[str, float]:
            return {other: limit for other, limit in nearest.limits.items() if other != name}

        for name in failed:
            least = self.solve(name, {name: nearest.limits[name]}, [nearest])
            if self.broken(least):
                return InputError(
                    f"the study is infeasible: the least {name} found within the bounds is "
                    f"{against(name, least)}; {_REMEDIES.get(name, _REMEDY)}"
                )
        culprits = [
            name
            for name in nearest.limits
            if name in failed or not self.broken(self.solve(failed[0], without(name), [nearest]))
        ]
        misses = " and ".join(f"{name} {against(name, nearest)}" for name in failed)
        return InputError(
            f"the study is infeasible: no design was found that meets the limits on "
            f"{' and '.join(culprits)} together with the rest; the nearest has {misses}; {_REMEDY}"
        )

    def _goal(self, target: str, limits: Mapping[str, float]) -> Goal:
        names = self.problem.metric_names
        rows = [name == target for name in names], [limits.get(name, np.inf) for name in names]
        return Goal(*np.array([*rows, self._scales], jax.dtypes.canonicalize_dtype(float)))

    def _report(self) -> None:
        if self._progress:
            self._progress(self._solved, max(self._planned, self._solved))


def trace_front(search: Search, best: Optimum, traded: str, points: int | list[float]) -> Optimum:
    """Minimise the objective under each of several limits on another metric."""
    target, designs = best.objective, [best]
    if isinstance(points, int):
        leanest = search.solve(traded, best.limits, [best])
        ends = leanest.metrics[traded], best.metrics[traded]
        spaced = np.geomspace if min(ends) > 0 else np.linspace
        limits = spaced(*ends, points)[1:-1].tolist()
        designs.append(dataclasses.replace(leanest, objective=target))
    else:
        limits = sorted(points)
    for limit in limits:
        design = search.solve(target, best.limits | {traded: limit}, [best, designs[-1]])
        if search.broken(design):
            message = f"no design was found with {traded} within {format_metric(traded, limit)}"
            warnings.warn(f"{message}; the front leaves it out", DiffperfWarning, stacklevel=3)
        else:
            designs.append(design)

    front: list[Optimum] = []
    for design in sorted(designs, key=lambda d: (d.metrics[traded], d.metrics[target])):
        if not front or design.metrics[target] < front[-1].metrics[target]:
            front.append(design)
    ceiling = best.limits.get(traded, math.inf)
    allowed = [best, *(d for d in designs if d.limits.get(traded, math.inf) <= ceiling)]
    winner = min(allowed, key=lambda design: design.metrics[target])
    return dataclasses.replace(
        winner, limits=best.limits, history=best.history, pareto=traded, front=tuple(front)
    )


def _renamed(design: Hardware, objective: str) -> Hardware:
    record = {
        "name": f"{design.name}-optimized",
        "description": f"{design.name}, redesigned for the least {objective}",
    }
    return Hardware.from_values(design.values(), design.origin.model_copy(update=record))
