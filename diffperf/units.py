"""Quantities with units, as they appear in files and flags. Inside, everything is SI."""

import functools
import math
import re
from typing import TYPE_CHECKING

from diffperf.errors import InputError

if TYPE_CHECKING:
    import pint

# Pint's full registry takes half a second to load and reads "Gb" as gilberts, so the few
# units that datasheets use are declared here.
_DEFINITIONS = """
pico- = 1e-12 = p-
nano- = 1e-9 = n-
micro- = 1e-6 = u- = \u00b5- = \u03bc-
milli- = 1e-3 = m-
kilo- = 1e3 = k- = K-
mega- = 1e6 = M-
giga- = 1e9 = G-
tera- = 1e12 = T-
peta- = 1e15 = P-
kibi- = 2**10 = Ki-
mebi- = 2**20 = Mi-
gibi- = 2**30 = Gi-
tebi- = 2**40 = Ti-
second = [time] = s = sec
hertz = 1 / second = Hz = hz
meter = [length] = m = metre
joule = [energy] = J
watt = joule / second = W = w
byte = [information] = B = Byte
bit = byte / 8 = b
bps = bit / second
Bps = byte / second
FLOP = [work] = flop = OP = FLOPs
FLOPS = FLOP / second = OPS = Flops = flops
cycle = [cycle] = clk
"""
_NUMBER = r"[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d[\d_]*|(?=\.\d))(?:\.\d*)?(?:[eE][+-]?\d+)?"
_UNIT = r"[^\W\d_]+(?:\^?[23])?"
"""Letters, perhaps squared or cubed, as in `mm2`."""
_QUANTITY = re.compile(rf"(?P<number>{_NUMBER})\s*(?P<unit>(?:{_UNIT}\s*/\s*)*{_UNIT})?")
_PREFIXES = {-4: "p", -3: "n", -2: "u", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}


@functools.cache
def _registry() -> "pint.UnitRegistry":
    import pint

    registry: pint.UnitRegistry = pint.UnitRegistry(None)
    registry.load_definitions(_DEFINITIONS.strip().splitlines())
    return registry


@functools.cache
def _factor(given: str, unit: str) -> float:
    given, unit = (re.sub(r"\^?([23])", r"**\1", text) for text in (given, unit))
    return float(_registry().Quantity(1.0, given).to(unit).magnitude)


def parse_quantity(value: object, unit: str, what: str) -> float:
    """Convert `"4.8 TB/s"` to a number in `unit`. A bare number is already in `unit`."""
    if isinstance(value, int | float):
        number = float(value) if abs(value) < 1e300 else math.inf
    elif isinstance(value, str) and (
        match := _QUANTITY.fullmatch(value.strip()[:200].replace("\u00b2", "2"))
    ):
        number = float(match["number"].replace(",", "").replace("_", ""))
        if match["unit"] and not unit:
            raise InputError(f"{what} is a plain number, but got {value!r}; drop the unit")
        if match["unit"]:
            try:
                number *= _factor(match["unit"], unit)
            except Exception:  # Pint raises several unrelated types for a bad unit.
                raise InputError(
                    f"{what} needs a unit that converts to {unit}, but got {value!r} "
                    "(units are case-sensitive: GB is bytes, Gb is bits)"
                ) from None
    else:
        wanted = f"a number with a unit that converts to {unit}" if unit else "a number"
        raise InputError(f"{what} must be {wanted}, with a decimal point, but got {value!r:.80}")
    if not math.isfinite(number):
        raise InputError(f"{what} must be finite, but got {value!r:.80}")
    return number


def has_unit(value: object) -> bool:
    """Whether a value is text with something after its number, as `"5 ns"` and `"+5%"` are."""
    return isinstance(value, str) and not re.fullmatch(rf"\W*{_NUMBER}\s*", value[:200])


def format_quantity(value: float, unit: str) -> str:
    """`3.35e12, "B/s"` as `3.35 TB/s`; capacities take binary prefixes."""
    if unit == "B" and value >= 1024:
        power = min(int(math.log2(value) // 10), 4)
        return f"{value / 1024**power:.4g} {'KMGT'[power - 1]}iB"
    if not unit or "cycle" in unit or "2" in unit or value == 0 or not math.isfinite(value):
        return f"{value:.4g} {unit}".rstrip()
    # The nudge gives a value that rounding left just under 1,000 the next prefix.
    power = int(math.log10(abs(value) * 1.00001) // 3)
    power = min(max(power, min(_PREFIXES)), 0 if unit == "s" else max(_PREFIXES))
    return f"{value / 1000.0**power:.4g} {_PREFIXES[power]}{unit}"
