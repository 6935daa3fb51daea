"""The `[peak]` table of a hardware file: a datasheet's FLOP/s, turned into rates of one SM."""

import math
import warnings
from collections.abc import Container
from typing import Any

import numpy as np

from diffperf.dtypes import tensor_dtype
from diffperf.errors import DiffperfWarning, InputError
from diffperf.hardware.changes import apply_change, is_change, resolve
from diffperf.hardware.model import parameter
from diffperf.units import format_quantity, has_unit, parse_quantity

_SMALLEST_PEAK, _LARGEST_PEAK = 1e9, 1e19
"""FLOP/s. A peak outside this range has the wrong unit."""
_ALWAYS_PRESENT = ("fp16", "fp32", "fp64")
"""Any other precision may have a peak of 0, which says that the GPU lacks it."""
_AGREEMENT = 0.05
"""A peak and a rate that differ by less than this share are one figure, rounded in two ways."""
_LOWEST_RATING = 0.75
"""No datasheet in the catalogue quotes its peak at a smaller share of the maximum clock."""

Values = dict[str, float]


def _inherited_peak(values: Values, dtype: str) -> float | None:
    """The peak that the other values give, or None in a file that lacks some of them."""
    if dtype == "fp64":
        count, clock, rate, tensor_rate, ratio = (
            values.get(f"sm.{name}", 0)
            for name in ("count", "clock", "fp64_rate", "tensor_rate", "fp64_ratio")
        )
        return count * clock * (tensor_rate * ratio or rate) or None
    factors = ["sm.count", "sm.clock"]
    if dtype != "fp32":
        factors += ["sm.tensor_rate", "sm.rated_fraction"]
    if dtype != "fp16":
        factors.append(_rate_of(dtype))
    return math.prod(values[name] for name in factors) if values.keys() >= {*factors} else None


def _rate_of(dtype: str) -> str:
    """The parameter that a peak in this precision sets."""
    return "sm.fp32_rate" if dtype == "fp32" else f"sm.{dtype}_ratio"


def read_peaks(stated: dict[str, Any], values: Values) -> Values:
    """The FLOP/s of each precision in a file's `[peak]` table."""
    peaks = {}
    for key, value in stated.items():
        dtype = tensor_dtype(key.removeprefix("peak."))
        if dtype in peaks:
            raise InputError(f"it gives peak.{dtype} twice; keep one")
        if is_change(value) and not has_unit(value):
            raise InputError(f"{key} changes by {value:.40}; give its unit, as in '+100 TFLOP/s'")
        if is_change(value):
            peak = apply_change(value, _inherited_peak(values, dtype), "FLOP/s", key)
        else:
            peak = parse_quantity(value, "FLOP/s", key)
        if peak == 0 and dtype in _ALWAYS_PRESENT:
            raise InputError(f"{key} cannot be 0, as every GPU has {dtype}; give its rate")
        if peak < _SMALLEST_PEAK and peak != 0:
            raise InputError(
                f"{key} is {format_quantity(peak, 'FLOP/s')}; give its unit, as in '989 TFLOP/s'"
            )
        if peak > _LARGEST_PEAK:
            raise InputError(f"{key} is {peak:g} FLOP/s, which is beyond any GPU; check its unit")
        peaks[dtype] = peak
    return peaks


def apply_peaks(values: Values, peaks: Values, stated: Container[str]) -> None:
    """Set the rates in `values` so that the GPU has exactly these peaks.

    `stated` holds the parameters that the file gives itself, which a peak may not overrule.
    """
    if not peaks or not {"sm.count", "sm.clock", "sm.tensor_rate"} <= values.keys():
        return
    sm_cycles = values["sm.count"] * values["sm.clock"]  # In a second, over all SMs.
    if peak := peaks.pop("fp16", peaks.get("bf16")):
        _apply_fp16_peak(values, peak / (sm_cycles * values["sm.tensor_rate"]), stated)
    fp16_peak = sm_cycles * values["sm.tensor_rate"] * values.get("sm.rated_fraction", 1.0)
    if peak := peaks.pop("fp64", None):
        # A peak beyond what the CUDA cores reach must be the tensor cores'.
        if peak > sm_cycles * values.get("sm.fp64_rate", math.inf) * (1 + _AGREEMENT):
            values["sm.fp64_ratio"] = peak / (sm_cycles * values["sm.tensor_rate"])
        else:
            values["sm.fp64_ratio"], values["sm.fp64_rate"] = 0.0, peak / sm_cycles
    for dtype, peak in peaks.items():
        path, rate = _rate_of(dtype), peak / (sm_cycles if dtype == "fp32" else fp16_peak)
        if path in stated and not math.isclose(values[path], rate, rel_tol=_AGREEMENT):
            raise InputError(f"peak.{dtype} and {path} give different rates; keep one")
        values[path] = rate


def _apply_fp16_peak(values: Values, fraction: float, stated: Container[str]) -> None:
    """`fraction` is the peak over what `sm.tensor_rate` gives at the maximum clock.

    If the file states that rate, the peak only says at which clock it is quoted. Otherwise it
    scales the rate.
    """
    if "sm.tensor_rate" not in stated:
        values["sm.tensor_rate"] *= fraction / values.setdefault("sm.rated_fraction", 1.0)
        return
    path = "sm.rated_fraction"
    values[path] = float(resolve(path, parameter(path), np.asarray(fraction), None))
    if fraction < _LOWEST_RATING:
        warnings.warn(
            f"the stated peak is {fraction:.0%} of what sm.tensor_rate gives, and times "
            "follow sm.tensor_rate; remove that for the peak to take effect",
            DiffperfWarning,
            stacklevel=3,
        )
