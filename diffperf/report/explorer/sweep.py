"""The page of a sweep."""

import numpy as np
import pyarrow as pa

from diffperf.design.metrics import format_metric
from diffperf.design.study import Study
from diffperf.design.summary import FITS, feasible_rows
from diffperf.design.sweep import Sweep
from diffperf.hardware.model import PARAMETERS
from diffperf.report.explorer.columns import Role
from diffperf.report.explorer.page import Designs, ExplorerPage
from diffperf.report.explorer.selection import MAIN, select
from diffperf.report.explorer.study import describe_study, study_commands


def sweep_page(sweep: Sweep, study: Study | None = None) -> ExplorerPage:
    page = ExplorerPage(study.name, study.description) if study else ExplorerPage(sweep.path.stem)
    table, fronts, feasible = select(sweep)
    facts = {"Designs": f"{sweep.rows:,}", "Fit reticle, edge and memory": f"{feasible:,}"}
    if feasible:
        fastest = table["time_s"].to_numpy()[feasible_rows(table)].min()
        facts["Fastest that fits"] = format_metric("time", float(fastest))
    page.facts(facts | {"Starting GPU": sweep.hardware.name})
    if not feasible:
        page.warning("No design fits the reticle, the dies' edge and memory.")
    if sizes := [axis for axis in sweep.axes if axis not in PARAMETERS]:
        page.text(f"To compare designs on the same work, filter on {', '.join(sizes)}.")
    if sweep.smooth:
        page.warning("These times are the smooth simulator's. Commands give the stepped one's.")

    roles = {name: _role(name, sweep) for name in table.column_names if name not in FITS}
    commands = study_commands(study, table, sweep.axes) if study else {}
    for name, values in (commands | {"why unfit": _reasons(table)}).items():
        table = table.append_column(name, pa.array(values, pa.string()))
        roles[name] = "command" if name in commands else "unfit"
    baseline = {name: float(sweep.hardware.get(name)) for name in roles if name in PARAMETERS}
    page.explore(
        Designs(
            table,
            roles,
            MAIN,
            sweep.hardware,
            sweep.rows,
            best="time_s",
            fronts=fronts,
            baseline=baseline,
        )
    )
    if study:
        describe_study(page, study)
    return page


def _role(name: str, sweep: Sweep) -> Role:
    if name in sweep.axes:
        return "axis"
    if name in PARAMETERS:
        return "follows"
    own: dict[str, Role] = {"row": "row", "bottleneck": "bottleneck"}
    return own.get(name, "metric")


def _reasons(table: pa.Table) -> list[str]:
    """Why each row is infeasible. A row that cannot run is also recorded as not fitting."""
    runs = np.isfinite(table["time_s"].to_numpy())
    failed = {text: ~table[name].to_numpy() for name, text in FITS.items()}
    failed[FITS["fits"]] &= runs
    failed["it cannot run the work"] = ~runs
    return [
        "; ".join(text for text, fails in zip(failed, row, strict=True) if fails)
        for row in np.transpose(list(failed.values())).tolist()
    ]
