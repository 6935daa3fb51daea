"""The page of an optimum and its front."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from diffperf.design.metrics import COLUMNS, format_metric
from diffperf.design.mix import Mix, MixLike
from diffperf.design.search import Optimum
from diffperf.design.study import Study
from diffperf.hardware.area import MM2, area
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.report.design import metric_table
from diffperf.report.explorer.columns import Role
from diffperf.report.explorer.page import Designs, ExplorerPage
from diffperf.report.explorer.study import describe_study, study_commands
from diffperf.report.html import Page
from diffperf.sim.result import CAUSES
from diffperf.simulation import unchecked


def optimum_page(
    best: Optimum,
    workload: MixLike | Callable[..., MixLike] | None = None,
    study: Study | None = None,
) -> ExplorerPage:
    """With a `workload`, the page shows each design's bottleneck.

    If that is a function, it is called with the chosen values that are not hardware parameters.
    """
    title = study.name if study else f"The least {best.objective}"
    page = ExplorerPage(title, study.description if study else "")
    value, before = best.metrics[best.objective], best.baseline[best.objective]
    facts = {f"Least {best.objective}": format_metric(best.objective, value)}
    if value > 0 and before > 0:
        facts["Gain over the starting GPU"] = f"{before / value:.2f}x"
    for name in ("area", "power", "cost"):
        if name in best.metrics and name != best.objective:
            facts[name.capitalize()] = format_metric(name, best.metrics[name])
    page.facts(facts | {"Simulator calls": f"{best.calls:,}"})
    for message in best.warnings:
        page.warning(message)
    page.explore(_designs(best, workload, study))
    page.section("The best design")
    page.table(*metric_table(best), "Figures from the stepped simulator, after rounding")
    _area_table(page, ({"baseline": study.hardware} if study else {}) | {"design": best.hardware})
    if study:
        describe_study(page, study)
    return page


def study_optimum_page(best: Optimum, study: Study) -> ExplorerPage:
    runs = study.weighted_mix().weights

    def mix(**choices: Any) -> Mix:
        chosen = study.mix(**choices)
        return Mix(chosen.workloads, runs, chosen.names)

    return optimum_page(best, mix, study)


def _designs(best: Optimum, workload: Any, study: Study | None) -> Designs:
    points = [
        best,
        *(x for x in best.front if (x.values, x.derived) != (best.values, best.derived)),
    ]
    followers = dict.fromkeys(path for point in points for path in point.derived)
    metrics = [_in_columns(point.metrics) for point in points]
    parts: dict[Role, dict[str, list[Any]]] = {
        "axis": {name: [point.values[name] for point in points] for name in best.values},
        "follows": {
            path: [np.asarray(point.hardware.get(path))[()] for point in points]
            for path in followers
        },
        "metric": {name: [each[name] for each in metrics] for name in metrics[0]},
        "unfit": {"why unfit": [_over_limit(point, best) for point in points]},
        "caution": {"cautions": ["\n".join(point.warnings) for point in points]},
    }
    if workload is not None:
        found = [_bottlenecks(point, workload) for point in points]
        parts["bottleneck"] = {name: [each[name] for each in found] for name in found[0]}
    baseline = _in_columns(best.baseline)
    if study:
        parts["command"] = study_commands(study, pa.table(parts["axis"]), list(best.values))
        paths = [path for path in (*best.values, *followers) if path in PARAMETERS]
        baseline |= {path: float(study.hardware.get(path)) for path in paths}
    across = best.pareto or ("cost" if best.objective == "area" else "area")
    x, y = (COLUMNS.get(name, (name,))[0] for name in (across, best.objective))
    return Designs(
        pa.table({name: values for part in parts.values() for name, values in part.items()}),
        {name: role for role, part in parts.items() for name in part},
        (x, y),
        study.hardware if study else best.hardware,
        len(points),
        best=y,
        baseline=baseline,
    )


def _in_columns(metrics: dict[str, float]) -> dict[str, float]:
    """Metrics under the names, and in the units, of a sweep's columns."""
    units = (COLUMNS.get(name, (name, 1.0)) for name in metrics)
    return {column: x / unit for (column, unit), x in zip(units, metrics.values(), strict=True)}


def _over_limit(point: Optimum, best: Optimum) -> str:
    """A listed point of the front may lie beyond the study's own limit on the traded metric."""
    name = str(best.pareto)
    limit = best.limits.get(name, np.inf)
    if point.limits.get(name, np.inf) <= limit or point.metrics[name] <= limit:
        return ""
    return f"its {name} is over the limit of {format_metric(name, limit)}"


def _bottlenecks(point: Optimum, workload: Any) -> dict[str, str]:
    """The bottleneck of the whole mix, and of each workload if there are several."""
    if callable(workload):
        workload = workload(**{k: x for k, x in point.values.items() if k not in PARAMETERS})
    mix = Mix.of(workload).anchored(point.hardware)
    results = (unchecked(work, point.hardware, False) for work in mix.workloads)
    stalls = np.array([[np.asarray(x.stalls[cause]).sum() for cause in CAUSES] for x in results])
    each = zip(mix.names, stalls, strict=True) if len(mix.names) > 1 else ()
    whole = {"bottleneck": np.asarray(mix.weights) @ stalls}
    named = whole | {f"bottleneck of {name}": cycles for name, cycles in each}
    return {name: CAUSES[int(np.argmax(cycles))] for name, cycles in named.items()}


def _area_table(page: Page, designs: dict[str, Hardware]) -> None:
    blocks = [area(design).blocks for design in designs.values()]
    rows = [
        [name.replace("_", " "), *(f"{float(each[name]) / MM2:.1f} mm2" for each in blocks)]
        for name in blocks[0]
        if any(each[name] for each in blocks)
    ]
    caption = "Where the silicon goes. The split between blocks is an estimate."
    page.table(["block", *designs], rows, caption)
