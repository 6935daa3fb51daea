"""What a fit has seen, and how far a prediction strays from it."""

import functools
import itertools
from typing import Any

import numpy as np

from diffperf.documents import read_document
from diffperf.dtypes import BYTES
from diffperf.hardware.files import FITS
from diffperf.hardware.model import Hardware
from diffperf.hardware.origin import FamilyFit
from diffperf.kernels.tile import TileKernel
from diffperf.measurements.table import NETWORK_FAMILIES, RUN_FAMILIES, Table
from diffperf.models.layout import expert_count
from diffperf.models.step import Step
from diffperf.workload import Workload

_KERNEL_DATASHEET = (
    "sm.count sm.clock sm.tensor_rate sm.shared_capacity sm.tensor_memory sm.tma sm.async_mma "
    "sm.async_copy l2.capacity l2.bandwidth dram.bandwidth package.dies power.tdp"
)
_NETWORK_DATASHEET = "link.bandwidth link.domain link.switch_reduction nic.bandwidth"
_KIND_OF_COLUMN = {
    "dtype": "dtype",
    "kv_dtype": "dtype",
    "weights_dtype": "dtype",
    "cache": "conditions",
    "stack": "conditions",
    "clock": "conditions",
    "timer": "conditions",
    "sm_clock_mhz": "conditions",
    "memory_mhz": "conditions",
}
"""What a prediction is said to lie outside of, by column. For any other it is `shape`."""
_RELATIVES = {
    "gemm_fp4": "gemm_fp8",
    "gemm_int8": "gemm_fp8",
    "gemm_fp16": "gemm_bf16",
    "gemm_tf32": "gemm_bf16",
}
"""The family whose fit stands in for one that has none."""
_FARTHEST = 1.0
_SAME_HARDWARE = 0.01
"""Datasheets within this `distance` describe the same GPU."""
_VECTOR_BYTES = 16
"""A GEMM is unaligned if the rows of its matrices are not multiples of this."""

REPEATABILITY = 0.02
"""An estimate of the 90% half-width between two timings of one kernel on one GPU."""

# No measurements stand behind these three: they say that the rows were not seen.
_STRAY_ERROR = 0.2
"""The 90% half-width, in log time, added for an unseen shape, dtype or condition."""
_UNALIGNED_ERROR = 0.7
"""The half-width added for a GEMM whose alignment the fit has not seen."""
_UNFITTED_ERROR = 0.5
"""The half-width for a family that no fit covers."""
_NOT_CALIBRATED = (-_UNFITTED_ERROR, _UNFITTED_ERROR, "not calibrated")


def datasheet(hardware: Hardware, family: str) -> dict[str, float]:
    """The stated parameters that bear on a family."""
    paths = _NETWORK_DATASHEET if family in NETWORK_FAMILIES else _KERNEL_DATASHEET
    return {path: float(hardware.get(path)) for path in paths.split()}


def _gaps(a: dict[str, float], b: dict[str, float]) -> np.ndarray:
    """The absolute log ratio of each parameter that both datasheets have, up to `_FARTHEST`."""
    pairs = np.array([(a[path], b[path]) for path in a.keys() & b.keys()] or [(1, 1)]) + 1e-9
    return np.minimum(np.abs(np.log(pairs[:, 0] / pairs[:, 1])), _FARTHEST)


def distance(a: dict[str, float], b: dict[str, float]) -> float:
    """The largest log ratio between two datasheets, up to 1. A new feature counts as 1."""
    return float(_gaps(a, b).max())


def features(table: Table) -> dict[str, np.ndarray]:
    """The columns of one family's rows, and whether a GEMM's rows are unaligned."""
    ((_, columns),) = table.columns()
    if "skew" in columns:  # Random loads lie between balanced and skewed ones.
        return columns | {"skew": np.maximum(columns["skew"], 0)}
    if "k" not in columns:
        return {name: values for name, values in columns.items() if name != "model"}
    size = np.array(list(BYTES.values()))[columns["dtype"].astype(int)]
    rows_bytes = (columns["k"] * size, columns["n"] * np.maximum(size, 2))
    return columns | {"unaligned": np.any(np.array(rows_bytes) % _VECTOR_BYTES, axis=0) * 1.0}


def ranges(table: Table) -> dict[str, tuple[float, float]]:
    """The least and the greatest value of each of the `features` of one family's rows."""
    return {name: (float(x.min()), float(x.max())) for name, x in features(table).items()}


@functools.cache
def _transfer() -> dict[str, Any]:
    return read_document(FITS / "transfer.json")


def transfer_error(family: str, how_far: float, of: str = "time") -> float:
    """The 90% half-width that moving to other hardware adds to a log `time` or log `ratio`.

    It comes from predicting each bundled GPU without its rows (calibration/transfer.py).
    """
    if family == "kernel":
        return how_far * _profiles()["transfer"]
    slopes = _transfer()[of]
    if family in RUN_FAMILIES:  # Most of a run is matmuls.
        family = "gemm_bf16"
    return how_far * slopes.get(family, max(slopes.values()))


def ratio_error(first: Hardware, second: Hardware, family: str) -> float:
    """The 90% half-width of the log ratio of a library kernel's times on two GPUs."""
    how_far = distance(datasheet(first, family), datasheet(second, family))
    return transfer_error(family, how_far, "ratio")


@functools.cache
def _profiles() -> dict[str, Any]:
    return read_document(FITS / "profiles.json")


@functools.cache
def _shipped() -> dict[str, Any]:
    """The families whose values all GPUs share, with a record for each GPU that was fitted."""
    return {"kernel": _profiles()["fits"], **read_document(FITS / "runtime.json")["families"]}


def carry_error(shift: np.ndarray) -> np.ndarray:
    """The 90% half-width of the log ratio of a profiled kernel's times on two GPUs.

    `shift` is how far the kernel's balance of resources differs between them. The error comes
    from kernels that were profiled on several GPUs (calibration/profiles.py).
    """
    return np.hypot(REPEATABILITY, _profiles()["carry"] * np.sqrt(shift))


def _nearest(hardware: Hardware, family: str) -> FamilyFit | None:
    """The hardware's fit of a family, or the most similar GPU's shipped one, or a relative's."""
    fits = hardware.origin.fit.families if hardware.origin.fit else {}
    if family not in fits and (listed := _shipped().get(family)):
        own = datasheet(hardware, family)
        shipped = map(FamilyFit.model_validate, listed)
        return min(shipped, key=lambda fit: _gaps(fit.datasheet, own).sum())
    return fits.get(family) or fits.get(_RELATIVES.get(family, ""))


def _joined_names(masks: dict[str, np.ndarray]) -> np.ndarray:
    """For each row, the names of the masks that hold it, as in `shape, dtype`."""
    # Every combination is spelt out once, since a table may have millions of rows.
    combinations = itertools.product((False, True), repeat=len(masks))
    texts = [", ".join(itertools.compress(masks, flags)) for flags in combinations]
    codes = np.ravel_multi_index(tuple(masks.values()), (2,) * len(masks))
    return np.array(texts, dtype=object)[codes]


def trust(hardware: Hardware, table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's 90% interval of log(measured / predicted), and what puts it outside the fit."""
    low, high = np.zeros((2, len(table)))
    outside = np.empty(len(table), dtype=object)
    for family, rows in table.families().items():
        if (fit := _nearest(hardware, family)) is None:
            low[rows], high[rows], outside[rows] = _NOT_CALIBRATED
            continue
        how_far = distance(fit.datasheet, datasheet(hardware, family))
        strays = {kind: np.zeros(len(rows), bool) for kind in ("shape", "dtype", "conditions")}
        added = np.zeros(len(rows))
        for name, values in features(table.take(rows)).items():
            least, most = fit.ranges.get(name, (-np.inf, np.inf))
            beyond = (values < least) | (values > most)
            strays[_KIND_OF_COLUMN.get(name, "shape")] |= beyond
            error = _UNALIGNED_ERROR if name == "unaligned" else _STRAY_ERROR
            added = np.maximum(added, beyond * error)
        strays["hardware"] = np.full(len(rows), how_far > _SAME_HARDWARE)
        added = np.hypot(added, transfer_error(family, how_far))
        low[rows], high[rows] = -np.hypot(fit.interval[0], added), np.hypot(fit.interval[1], added)
        outside[rows] = _joined_names(strays)
    return low, high, outside


def trust_in(hardware: Hardware, work: Workload) -> tuple[float, float, str]:
    """`trust`, for one kernel or collective. No fit has seen a user's own kernel."""
    if isinstance(work, TileKernel):
        return _NOT_CALIBRATED
    low, high, outside = trust(hardware, Table.of(work))
    return low[0], high[0], outside[0]


def trust_in_step(hardware: Hardware, step: Step) -> tuple[float, float, str]:
    """`trust`, for one step of a model. Prefill and decode take the errors of whole servers."""
    family = "train" if step.phase == "train" else "serve"
    if expert_count(step.model) > 0:
        family += "_experts"
    if (fit := _nearest(hardware, family)) is None:
        return _NOT_CALIBRATED
    how_far = distance(fit.datasheet, datasheet(hardware, family))
    low, high = np.hypot(fit.interval, transfer_error(family, how_far))
    return -low, high, "hardware" if how_far > _SAME_HARDWARE else ""
