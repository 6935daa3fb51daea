"""Reading a parameter's new value as people write it, and catching the usual mistakes."""

import functools
import math
import warnings
from typing import Any

import jax
import numpy as np

from diffperf.errors import DiffperfWarning, InputError
from diffperf.hardware.fields import Parameter
from diffperf.units import format_quantity, has_unit, parse_quantity

_LARGEST = 1e20
"""No parameter may exceed this, in SI units."""
_ROUNDING = 1e-6
"""The relative slack on a limit, so that a value which was rounded to float32 still meets it."""
_FAR, _VERY_FAR = 10, 1000
"""Factors beyond a parameter's range at which a bare number probably lacks its unit."""
_BEYOND_FIT = 1e9
"""The factor by which a user may set a fitted parameter outside its calibration bounds."""
_CLEARLY_SECONDS = 0.1
"""A bare time below this is taken as seconds: nobody who meant ms, us or ns would write it."""
_SMALLEST_MEMORY = 2**14
"""Bytes. It stands in for the lower limit of a capacity that may be zero."""
_DIVISORS = ("efficiency", "rate", "splits", "bytes", "copy")
"""The simulator divides by parameters whose names end in one of these, so they cannot be zero."""
_MOST_PER_CYCLE = 1e11
"""A bare per-cycle rate above this was probably meant per second."""


def is_change(value: object) -> bool:
    """Whether a value is text that begins with a sign, as `"+12"` and `"-30%"` do."""
    return isinstance(value, str) and value.lstrip().startswith(("+", "-", "\N{MINUS SIGN}"))


def apply_change(text: str, current: Any, unit: str, what: str) -> Any:
    """`current` after a change such as `"+12"`, `"-1 TB/s"` or `"+30%"`."""
    if current is None:
        raise InputError(f"{what} has no value for {text!r:.40} to change; drop the sign")
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    text = text[0] + text[1:].lstrip()
    if text.endswith("%"):
        return current * (1 + parse_quantity(text[:-1], "", what) / 100)
    return current + parse_quantity(text, unit, what)


def resolve(path: str, spec: Parameter, value: Any, current: Any, *, saved: bool = False) -> Any:
    """A parameter's new value in SI units, checked unless it is traced.

    A bare number far outside the parameter's range is refused. In a file that diffperf `saved`,
    where every number is bare, it gives a warning instead. Arrays are taken to be in SI units.
    """
    if spec.retired and not saved and not _is_traced(value):
        warnings.warn(
            f"{path} no longer has an effect; {spec.retired}", DiffperfWarning, stacklevel=3
        )
    if isinstance(value, list | tuple) and any(isinstance(item, str) for item in value):
        value = _floats(path, [resolve(path, spec, item, current) for item in value])
    elif is_change(value):
        text, value = value, apply_change(value, current, spec.unit, path)
        if not has_unit(text):
            _check_bare_change(path, spec, text, current)
    elif isinstance(value, str) and value.rstrip().endswith("%"):
        raise InputError(f"{path}: write a relative change with its sign, such as +30%")
    elif not hasattr(value, "shape") and not _is_traced(value):
        bare = not has_unit(value)
        if not isinstance(value, list | tuple | range):
            value = parse_quantity(value, spec.unit, path)
        if bare and (doubt := _missing_unit_message(path, spec, _floats(path, value), current)):
            if not saved:
                raise InputError(doubt)
            warnings.warn(doubt, DiffperfWarning, stacklevel=2)
    return (
        value if _is_traced(value) else _require_in_range(path, spec, _floats(path, value), saved)
    )


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _floats(path: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{path} takes an array of numbers, not {value!r:.60}") from None


def _limits(spec: Parameter, saved: bool = False) -> tuple[float, float]:
    if not spec.fitted:
        return spec.low, min(spec.high, _LARGEST)
    # A what-if may take a fitted value beyond the range that calibration keeps it in, but not
    # so far that times overflow. Earlier releases saved any value.
    return (0.0, _LARGEST) if saved else (spec.low / _BEYOND_FIT, spec.high * _BEYOND_FIT)


def _is_valid(spec: Parameter, numbers: Any, saved: bool = False) -> Any:
    low, high = _limits(spec, saved)
    within = (numbers >= low * (1 - _ROUNDING)) & (numbers <= high * (1 + _ROUNDING))
    return within | (spec.fitted & (numbers == 0))


def _require_in_range(path: str, spec: Parameter, numbers: np.ndarray, saved: bool) -> np.ndarray:
    valid = _is_valid(spec, numbers, saved)
    if not valid.all():
        bad = float(numbers[~valid][0])
        low, high = _limits(spec, saved or bad < 0)
        show = functools.partial(format_quantity, unit=spec.unit)
        limit = f"at most {show(high)}" if bad > high else f"at least {show(low)}"
        hint = f"; a bare number is read as {spec.unit}" if spec.unit and bad > 0 else ""
        raise InputError(f"{path} must be {limit}, but got {show(bad)}{hint}")
    if spec.low > 0 and path.endswith(_DIVISORS) and not numbers.all():
        raise InputError(f"{path} must be above 0, or the work would never end")
    return numbers


def _plausible(spec: Parameter) -> tuple[float, float]:
    """The least and the greatest positive number that is taken at its word without a unit."""
    if spec.unit in ("B", "B/s", "Hz"):
        return (spec.low or _SMALLEST_MEMORY) / _FAR, math.inf
    if spec.unit == "s":
        return 0.0, min(_VERY_FAR * spec.high, max(_FAR * spec.high, _CLEARLY_SECONDS))
    if spec.unit.startswith("J/"):
        return 0.0, _VERY_FAR * spec.high
    if spec.unit.endswith("/cycle"):
        return 0.0, _MOST_PER_CYCLE
    if spec.unit == "cycle":  # A smaller number was probably meant as seconds.
        return 1 / _VERY_FAR**2, math.inf
    is_share = not spec.unit and not spec.whole and spec.high <= 2
    return 0.0, (_FAR * spec.high if is_share else math.inf)


def _missing_unit_message(
    path: str, spec: Parameter, numbers: np.ndarray, current: Any
) -> str | None:
    """The message for the first bare number that probably lacks its unit, if there is one."""
    low, high = _plausible(spec)
    doubted = numbers[(numbers > 0) & np.isfinite(numbers) & ((numbers < low) | (numbers > high))]
    if not doubted.size:
        return None
    number = float(doubted[0])
    if not spec.unit:
        example = f"{min(number / 100, spec.high):g}"
        remedy = f"write a share as a fraction, as in {example}"
    elif spec.unit in ("B/cycle", "FLOP/cycle", "cycle"):
        example = f"{number:g} {spec.unit}"
        remedy = f"convert it with the clock, or confirm it as '{example}'"
    else:
        example = f"{number:g} {_likely_unit(spec, number, current)}"
        remedy = f"add the unit, as in '{example}'"
    if not _is_valid(spec, parse_quantity(example, spec.unit, path)):
        return None  # No unit would help, and the error that states the limit follows.
    read = f"a bare number is read as {spec.unit}, so " if spec.unit else ""
    return f"{path} = {number:g} is far outside its range; {read}{remedy}"


def _likely_unit(spec: Parameter, number: float, current: Any) -> str:
    """Of the units that make a number valid, the one that brings it nearest the present value."""
    present = 0.0 if current is None or _is_traced(current) else float(np.max(current))
    usual = present or spec.prior or (spec.low or _SMALLEST_MEMORY) * _FAR**2
    factor = usual / min(max(number, 1 / _LARGEST), _LARGEST)
    prefixes = ("Ki", "Mi", "Gi", "Ti") if spec.unit == "B" else "pnumkMGT"
    scales = {
        each + spec.unit: parse_quantity(f"1 {each}{spec.unit}", spec.unit, "") for each in prefixes
    }
    allowed = [unit for unit, scale in scales.items() if _is_valid(spec, number * scale)]
    return min(allowed or scales, key=lambda unit: abs(math.log(scales[unit] / factor)))


def _check_bare_change(path: str, spec: Parameter, text: str, current: Any) -> None:
    """Refuse `+500` for a latency or a bandwidth, which would add seconds or bytes a second."""
    amount = abs(apply_change(text, 0.0, spec.unit, path))
    low, high = _plausible(spec)
    if not (amount > high or 0 < amount < low):
        return
    units = [f" {_likely_unit(spec, amount * _FAR, current)}"] if spec.unit else []
    examples = [
        repr(example)
        for example in (text.strip() + unit for unit in (*units, "%"))
        if _is_traced(current)
        or np.all(_is_valid(spec, apply_change(example, current, spec.unit, path)))
    ]
    remedy = f"add its unit, as in {' or '.join(examples)}" if examples else "make it smaller"
    raise InputError(f"{path}: the change {text.strip()} is far outside its range; {remedy}")
