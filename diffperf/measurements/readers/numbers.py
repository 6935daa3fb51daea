"""Numbers as people and spreadsheets write them: 4096.0, "4,096", 12,5, 1 234,5 and 3 ms."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.measurements.readers.sheet import matches
from diffperf.measurements.writer import as_text

_EXPONENT = r"(?:e[+-]?\d{1,3})?"
_PLAIN = rf"^-?\d+(?:\.\d+)?{_EXPONENT}$"
_CELL = rf"^\+?(?P<number>-?[\d.,]+{_EXPONENT})\s*(?P<unit>[a-z][a-z/]*)?$"
_MISSING = r"^(?:|-+|n/?a|nan|null|none|nil|#n/a|<na>|auto|\[[a-z/ ]+\])$"
_AMBIGUOUS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
"""1,234 and 1.234 are each a whole number in one convention and a fraction in the other."""
_OTHER = {".": ",", ",": "."}


def _convention(decimal: str) -> str:
    """A pattern for numbers with this decimal mark, and the other mark between thousands."""
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_OTHER[decimal]}]\d{{3}})+)"
    return rf"^-?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}$"


def _to_float(cells: pa.Array, valid: np.ndarray, decimal: str) -> np.ndarray:
    digits = pc.replace_substring(cells.filter(valid), _OTHER[decimal], "")
    values = np.full(len(cells), np.nan)
    values[valid] = pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy()
    return values


def tidy(values: np.ndarray) -> np.ndarray:
    """Round to 12 digits, so that 0.133414 ms is 133.414 us and not 133.41400000000002."""
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(11 - np.floor(np.log10(np.abs(values))), 0, 22)
        return np.round(values * scale) / scale


@dataclasses.dataclass(frozen=True)
class Numbers:
    """A column read in both conventions. Each array has one entry for each distinct cell."""

    readings: dict[str, np.ndarray]
    """By decimal mark; NaN where the cell is not a number in that convention."""
    missing: np.ndarray
    ambiguous: np.ndarray
    """Which cells, such as 1,234, are another number in each convention."""
    units: pa.Array
    """The text after each number, in lower case."""
    rows: np.ndarray
    """Each row's place among the distinct cells."""
    whole: bool
    """Whether the column should hold whole numbers, as sizes do."""

    @staticmethod
    def read(column: pa.ChunkedArray, *, whole: bool) -> "Numbers":
        if pa.types.is_integer(column.type) or pa.types.is_float64(column.type):
            values = column.cast(pa.float64(), safe=False).to_numpy()
            no = np.zeros(len(values), bool)
            units, rows = pa.repeat("", len(values)), np.arange(len(values))
            return Numbers({".": values, ",": values}, np.isnan(values), no, units, rows, whole)

        encoded = as_text(column).fill_null("").combine_chunks().dictionary_encode()
        cells, units = encoded.dictionary, pa.repeat("", len(encoded.dictionary))
        rows = encoded.indices.to_numpy()
        if matches(cells, _PLAIN).all():  # The usual case, which needs far less work.
            missing, ambiguous = np.zeros(len(cells), bool), matches(cells, _AMBIGUOUS)
            values = cells.cast(pa.float64()).to_numpy()
            has_no_point = pc.find_substring(cells, ".").to_numpy() < 0
            grouped = np.where(has_no_point, values, np.nan)
            grouped[ambiguous] = np.round(values[ambiguous] * 1000)
            return Numbers({".": values, ",": grouped}, missing, ambiguous, units, rows, whole)

        cells = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC")))
        cells = pc.replace_substring(pc.replace_substring(cells, "\u03bc", "u"), "\u2212", "-")
        missing = matches(cells, _MISSING)
        cells = pc.replace_substring_regex(cells, "[ _'\u2019](\\d{3})", r"\1")
        parts = pc.extract_regex(cells, _CELL)
        cells, units = (pc.struct_field(parts, name) for name in ("number", "unit"))
        readings = {
            decimal: _to_float(cells, matches(cells, _convention(decimal)), decimal)
            for decimal in _OTHER
        }
        ambiguous = matches(cells, _AMBIGUOUS)
        return Numbers(readings, missing, ambiguous, units.fill_null(""), rows, whole)

    def required_marks(self) -> set[str]:
        """The decimal marks that some cell of this column can only be read with."""
        marks = set()
        for decimal, other in _OTHER.items():
            fits, fits_other = ~np.isnan(self.readings[decimal]), ~np.isnan(self.readings[other])
            if (fits & ~fits_other).any():
                marks.add(decimal)
        return marks

    def has_bare_integers(self) -> bool:
        """Whether some cell has neither mark, and so reads the same in both conventions."""
        return bool((self.readings["."] == self.readings[","]).any())

    def implied_marks(self) -> set[str]:
        """The decimal marks implied by sizes: 4,096 cannot be 4.096, and beside 128, neither
        can 16,000 be 16 with three decimals."""
        unitless = pc.equal(self.units, "").to_numpy(zero_copy_only=False)
        sizes = self.ambiguous & unitless & self.whole
        bare, marks = self.has_bare_integers(), set()
        for decimal, other in _OTHER.items():
            whole, fraction = self.readings[decimal][sizes], self.readings[other][sizes]
            if ((whole > fraction) & (bare | (fraction % 1 != 0))).any():
                marks.add(decimal)
        return marks

    def values(self, decimal: str | None) -> np.ndarray:
        """Each row's number, reading cells such as 1,234 with this mark (NaN if None)."""
        values = np.where(np.isnan(self.readings["."]), self.readings[","], self.readings["."])
        undecided = self.readings[decimal] if decimal else np.nan
        return np.where(self.ambiguous, undecided, values)[self.rows]


def decimal_mark(
    column: Numbers, table: Iterable[Numbers], separator: str, stated: str | None
) -> str | None:
    """The mark with which to read cells such as 1,234, or None if nothing settles it.

    The evidence is a list of sets of marks, strongest first: from the column itself and the
    `stated` option, and then from the whole `table`. The first set that is not empty decides.
    """
    if not column.ambiguous.any():
        return "."
    columns = list(table)
    required = set().union(*(each.required_marks() for each in columns))
    implied = set().union(*(each.implied_marks() for each in columns))
    # Without a sign of decimal commas, a file with commas between its fields has none.
    if separator in (",", "") and "," not in {*required, stated}:
        implied -= {","}
    evidence = [
        column.implied_marks() & implied,
        {stated} if stated else set(),
        column.required_marks(),
    ]
    has_commas = (column.readings["."] > column.readings[","])[column.ambiguous].any()
    if column.whole:
        evidence += [implied, required]
        fallback = None if has_commas and separator != "," else "."
    elif separator == ";":  # Semicolons suggest decimal commas, and so points between thousands.
        evidence += [required, implied | {","} if has_commas else implied]
        fallback = None if column.has_bare_integers() else "."
    else:
        evidence += [required, implied]
        fallback = None if has_commas else "."
    found = next(filter(None, evidence), {fallback})
    return found.pop() if len(found) == 1 else None
