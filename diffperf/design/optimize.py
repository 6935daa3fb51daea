"""The best buildable design within limits, and Pareto fronts."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from diffperf.checks import whole_number
from diffperf.design import cautions
from diffperf.design.checks import one_design
from diffperf.design.mappings import Mappings
from diffperf.design.metrics import (
    REPLACEABLE,
    SERVING,
    UNITS,
    canonical_metric,
    format_metric,
    parse_limit,
)
from diffperf.design.mix import Mix, MixLike
from diffperf.design.problem import Metric, Problem
from diffperf.design.search import Optimum, Search, Settings, trace_front
from diffperf.errors import DiffperfWarning, InputError, unknown
from diffperf.files import PathLike
from diffperf.hardware.area import RETICLE
from diffperf.hardware.model import PARAMETERS, Hardware

_STANDING_LIMITS = {"die_area": RETICLE, "shoreline": 1.0, "memory": 1.0, "block": 1.0}
_NEEDS = dict.fromkeys(SERVING, "a server") | {"block": "a free mapping"}
_MOST_POINTS = 1000


def optimize(
    hardware: Hardware | PathLike,
    workload: MixLike | Callable[..., MixLike] | None,
    parameters: Mapping[str, Any],
    *,
    objective: str | Metric = "time",
    limits: Mapping[str, float | str | None] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    pareto: str | None = None,
    points: int | Sequence[float | str] = 6,
    normalize: bool = False,
    scale_power: bool = True,
    restarts: int = 16,
    steps: int = 60,
    rounds: int = 200,
    smooth: bool = True,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Optimum:
    """Minimise an objective over chosen parameters of a GPU.

    Adam descends the relaxed problem from several starts; the ends are rounded to designs that
    can be built and improved in the stepped simulator. Raises `InputError`, naming the limit,
    if no design meets them all. Warns of a parameter that costs nothing, ends at a bound, or ends
    far from those of the validated GPUs; the result's `warnings` has the same messages.

        optimize("h100", [(prefill, 1), (decode, 200)], {"sm.count": (64, 192),
                 "dram.stacks": (2, 8)}, limits={"area": "814 mm2", "power": "700 W"})

    Args:
        workload: A workload, or a list or mapping of workloads or `(workload, runs)` pairs.
            None if the objective is a function. To free its mapping too, a function that builds
            it from those of `parameters` that are not the hardware's.
        parameters: `(low, high)` or `(low, high, step)` for each free parameter. A mapping's step
            is 1 unless given, or it lists its choices, as in `{"values": [64, 128, 256]}`.
        objective: `"time"`, `"energy"`, `"energy_delay"`, any other metric, or a JAX function
            from a `Hardware` to a scalar.
        limits: The most allowed of any metric, such as `area`, `power`, `cost` or `time`: a
            quantity, or a change from the starting hardware's such as `"+0%"`. Dies must fit the
            reticle, interfaces the dies' edge, and models in memory, unless `die_area`,
            `shoreline` or `memory` is None. If `shoreline` is not given and cannot be met, it is
            lifted with a warning. A power limit also becomes the design's TDP, unless that is free.
        metrics: More JAX functions of a `Hardware`, by name, to minimise or limit.
        pareto: A metric to trade against the objective. `points` is how many limits on it to
            try, or the limits themselves.
        normalize: Read weights as shares of the starting hardware's time, not numbers of runs.
        scale_power: Have idle power follow the area.
        restarts, steps, rounds: Starts, Adam steps from each, and rounds of stepped trials.
        smooth: Descend the smooth simulator, or else the stepped one along its trend.
        progress: Called with the searches done and the number planned.
    """
    base = one_design(hardware)
    custom = {canonical_metric(name): _function(name, f) for name, f in (metrics or {}).items()}
    if taken := custom.keys() & (UNITS.keys() - REPLACEABLE):
        raise InputError(f"{min(taken)} is a built-in metric; give yours another name")
    if callable(objective):
        custom["objective"], objective = _function("objective", objective), "objective"
    work, bounds = _work(base, workload, parameters, normalize)
    problem = Problem(base, work, bounds, custom, bool(scale_power))
    settings = Settings(
        whole_number("restarts", restarts, 1, 4096),
        whole_number("steps", steps, 0, 10**5),
        whole_number("rounds", rounds, 0, 10**5),
        bool(smooth),
        whole_number("seed", seed, 0, 2**31 - 1),
    )

    target = _metric(problem, objective)
    traded = None if pareto is None else _metric(problem, pareto)
    if traded == target:
        raise InputError(f"pareto must name a metric other than the objective, {target}")
    given = {_metric(problem, name): limit for name, limit in (limits or {}).items()}
    chosen = list(points) if isinstance(points, list | tuple | np.ndarray) else None
    count = whole_number("points", points if chosen is None else len(chosen), 2, _MOST_POINTS)
    listed = [(traded, point) for point in chosen] if chosen and traded else []
    judged_by = {target, traded or target}
    for name, limit in [*given.items(), *listed]:
        # This also refuses a bad limit before anything is compiled.
        if parse_limit(name, limit) != np.inf:
            judged_by.add(name)
    early = cautions.unrestrained(problem, judged_by)
    _warn(early)

    search = Search(problem, settings, progress, 1 if traded is None else count + bool(listed))
    if isinstance(work, Mix) and work.serves:  # An overloaded server has no slope to follow.
        work.require_room(base, search.baseline["time"])
    built_in = {*problem.metric_names} - custom.keys()
    standing = {name: x for name, x in _STANDING_LIMITS.items() if name in built_in}
    ceilings = standing | {name: search.limit(name, limit) for name, limit in given.items()}
    best = search.solve(target, ceilings)
    if search.broken(best) and "shoreline" in standing and "shoreline" not in given:
        # The edge is only an estimate, so it fails no study that did not ask for it.
        best = search.solve(target, ceilings | {"shoreline": np.inf})
        if best.metrics["shoreline"] > 1 and not search.broken(best):
            taken_edge = format_metric("shoreline", best.metrics["shoreline"])
            early.append(
                "no design within the other limits has room for its memory and links, and this "
                f"one takes {taken_edge}; allow fewer dram.stacks or link.count"
            )
            _warn(early[-1:])
    if failed := search.broken(best):
        raise search.diagnose(best, failed)
    if traded is not None:
        wanted = [search.limit(name, limit) for name, limit in listed]
        best = trace_front(search, best, traded, wanted or count)

    def with_doubts(design: Optimum) -> Optimum:
        bounded = cautions.at_bounds(problem, design.values)
        far = cautions.far_from_validated(design.values | design.derived)
        return dataclasses.replace(design, warnings=(*early, *bounded, *far))

    best = with_doubts(best)
    _warn(best.warnings[len(early) :])
    return dataclasses.replace(best, calls=search.calls, front=tuple(map(with_doubts, best.front)))


def _work(
    base: Hardware, workload: Any, parameters: Any, normalize: bool
) -> tuple[Mix | Mappings | None, Mapping[str, Any]]:
    """What runs on each design, and the bounds of the hardware's parameters."""
    if not isinstance(parameters, Mapping):
        raise InputError('give the parameters with their bounds, as in {"sm.count": (64, 192)}')
    if workload is None:
        return None, parameters
    if callable(workload):
        own = {name: x for name, x in parameters.items() if name not in PARAMETERS}
        try:
            inspect.signature(workload).bind(**own)
        except TypeError as error:
            raise InputError(
                f"each of the parameters is the hardware's or the workload function's: {error}"
            ) from None
        if own:
            rest = {path: x for path, x in parameters.items() if path not in own}
            return Mappings(base, workload, own, normalize), rest
        workload = workload()
    mix = Mix.of(workload).anchored(base)
    mix.require(base)
    return mix.normalized(base) if normalize else mix, parameters


def _metric(problem: Problem, given: Any) -> str:
    name = canonical_metric(given)
    if name in UNITS and name not in problem.metric_names:
        raise InputError(f"{name} needs {_NEEDS.get(name, 'a workload')}, but none was given")
    if name not in problem.metric_names:
        raise unknown("metric", given, problem.metric_names)
    return name


def _function(name: str, given: Any) -> Metric:
    """A metric as a new function, so that jit traces again whatever the given one closes over."""
    if not callable(given):
        raise InputError(f"the metric {name} must be a function of a Hardware, not {given!r:.40}")
    return lambda design: given(design)


def _warn(messages: Sequence[str]) -> None:
    for message in messages:
        warnings.warn(message, DiffperfWarning, stacklevel=3)
