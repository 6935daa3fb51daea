"""What the fits of whole runs share: solving for a framework's values, and shipping them."""

import json
from collections.abc import Container, Mapping, Sequence

import numpy as np

from calibration.reporting import percent
from diffperf.documents import read_document
from diffperf.files import write_text
from diffperf.fit import domain
from diffperf.fit.loop import Problem
from diffperf.fit.metrics import metrics
from diffperf.fit.rows import FITTED
from diffperf.fit.targets import Target, moving
from diffperf.hardware.files import FITS, load_hardware
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.hardware.origin import FamilyFit
from diffperf.measurements.table import Table
from diffperf.units import format_quantity

_SHIPPED = FITS / "runtime.json"


def solve(targets: Sequence[Target], steps: int, held: Container[str] = ()) -> np.ndarray:
    """The `runtime` values that these runs move, from their priors. The rest are NaN, as are those
    that are `held` at their priors."""
    free = tuple(x for x in moving(targets) if x.startswith("runtime.") and x not in held)
    return Problem(targets, load_hardware("h100", fitted=False), free).solve(steps, 0)


def named(values: np.ndarray) -> dict[str, float]:
    """The values that `solve` found, by path."""
    return {path: float(x) for path, x in zip(FITTED, values, strict=True) if np.isfinite(x)}


def value_rows(values: Mapping[str, float]) -> list[list[str]]:
    """A report's rows of each parameter, its value and its prior."""
    return [
        [
            f"`{path}`",
            *(
                format_quantity(x, PARAMETERS[path].unit)
                for x in (value, PARAMETERS[path].prior or 0)
            ),
        ]
        for path, value in values.items()
    ]


def errors(predicted: np.ndarray, measured: np.ndarray) -> list[str]:
    """The mean and the median error, as percentages."""
    score = metrics(predicted, measured)
    return [percent(score.mape), percent(score.median_ape)]


def record(hardware: Hardware, family: str, rows: Table, residuals: np.ndarray) -> FamilyFit:
    """The record of a fit to one GPU's `rows`.

    Its interval holds 90% of `residuals`, which are log(predicted / measured).
    """
    low, high = np.quantile(-residuals, [0.05, 0.95], method="weibull").round(3)
    return FamilyFit(
        gpu=hardware.name,
        stack=", ".join(rows.labels("stack")),
        data_sha256=rows.digest(),
        seed=0,
        interval=(min(low, 0), max(high, 0)),
        ranges=domain.ranges(rows),
        datasheet=domain.datasheet(hardware, family),
    )


def ship(values: Mapping[str, float], families: Mapping[str, Sequence[FamilyFit]]) -> None:
    """Put values and records in the fit that all GPUs share, beside those of the other recipe."""
    document = read_document(_SHIPPED)
    runtime = {path.removeprefix("runtime."): float(f"{x:.4g}") for path, x in values.items()}
    document["runtime"] = dict(sorted((document["runtime"] | runtime).items()))
    for family, fits in families.items():
        document["families"][family] = [fit.model_dump(exclude_none=True) for fit in fits]
    write_text(_SHIPPED, json.dumps(document, indent=1) + "\n")
