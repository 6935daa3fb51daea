"""Finding a sheet's columns by meaning, and reading their cells with errors that say where."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.errors import InputError
from diffperf.kernels.profile import SHARES, TOTALS
from diffperf.measurements.readers import vocabulary
from diffperf.measurements.readers.numbers import Numbers, decimal_mark
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.sheet import Sheet, matches
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.table import CHOICES
from diffperf.measurements.writer import as_text

FRACTIONAL = ("skew", "flops", "power_w", "sm_clock_mhz", "memory_mhz", *SHARES, *TOTALS)
FRACTIONAL += ("rate", "length_spread", "ttft_ms", "tpot_ms")
FRACTIONAL += ("instructions",)  # A profiler may have averaged its counters over several launches.
"""The columns of numbers that need not be whole."""
_COUNTS = {*vocabulary.COLUMNS, "seq_len"} - {*CHOICES, *vocabulary.FLAGS, *FRACTIONAL, "model"}
_NUMERIC = {*_COUNTS, *FRACTIONAL, "time", "flop_rate"}
_EMPTY = {"", "-", "n/a", "na", "nan", "null", "none", "<na>", "auto"}
_NONE_IS_A_CHOICE = ("sharding", "recompute")
_MOST_SPELLINGS = 1000
"""A column of choices with more distinct cells than this holds something else."""


class Cells:
    """A sheet, with what each of its headers means.

    In the methods, `index` is a column of the sheet, and `used` is a mask of the rows that need
    that column. Only in those rows is a bad cell an error.
    """

    def __init__(self, sheet: Sheet, options: Options):
        self.sheet, self.options = sheet, options
        self.meanings = [vocabulary.meaning(name) for name in sheet.names]
        self.used: set[int] = set()
        """The columns that have been read so far."""
        self._numbers = functools.cache(self._read_numbers)

    def candidates(self, name: str) -> list[int]:
        """The columns that have the best claim to a name."""
        ranks = {i: each.rank for i, each in enumerate(self.meanings) if each.name == name}
        return [index for index, rank in ranks.items() if rank == min(ranks.values())]

    def find(self, name: str, *, first: bool = False) -> int | None:
        """The column with the best claim to a name. A tie is an error unless `first` is set."""
        found = self.candidates(name)
        if len(found) > 1 and not first:
            one, other = (self.sheet.names[index][:40] for index in found[:2])
            raise InputError(f"columns {one!r} and {other!r} both give {name}; remove one")
        return found[0] if found else None

    def refuse(
        self, rows: np.ndarray, index: int | None, problem: str, *, quote: bool = False
    ) -> None:
        """Raise for the first row in a mask, if there is one. `quote` begins with its cell."""
        if not rows.any():
            return
        row = int(rows.argmax())
        if quote and index is not None:
            cell = as_text(self.sheet.columns[index].slice(row, 1))[0].as_py() or ""
            problem = f"{cell.strip()[:40]!r} {problem}"
        others = int(rows.sum()) - 1
        more = f" ({counted(others, 'more such row')})" if others else ""
        raise self.sheet.error(row, index, problem + more)

    def refuse_short(self, index: int, used: np.ndarray) -> None:
        """Raise for a line that ends before this column: any of its fields may be the lost one."""
        if self.sheet.widths is not None:
            problem = f"the line ends before this column; it needs {len(self.sheet.names)} fields"
            short = used & (self.sheet.widths <= index)
            if self.sheet.widths[short.argmax()] == 1:
                problem += ". If it is the title of another table, save each in its own file"
            self.refuse(short, index, problem)

    def text(self, index: int) -> pa.Array:
        """A column without the spaces around its cells, and null where it is empty."""
        cells = pc.utf8_trim_whitespace(as_text(self.sheet.columns[index])).combine_chunks()
        return pc.if_else(pc.equal(cells, ""), None, cells)

    def words(
        self,
        index: int,
        read: Callable[[str], object],
        used: np.ndarray,
        kind: pa.DataType | None = None,
    ) -> pa.Array:
        """`read` of each cell. One that it refuses is an error if `used`, and else null."""
        encoded = self.text(index).fill_null("").dictionary_encode()
        spellings, codes = encoded.dictionary, encoded.indices.to_numpy()
        needed = np.unique(codes[used])
        others = np.setdiff1d(np.arange(min(len(spellings), _MOST_SPELLINGS)), needed)
        none_is_a_value = kind == pa.bool_() or self.meanings[index].name in _NONE_IS_A_CHOICE
        empty = _EMPTY - {"none"} if none_is_a_value else _EMPTY
        values: list[object] = [None] * len(spellings)
        for code in (*needed, *others):
            word = spellings[code].as_py()
            try:
                values[code] = None if word.lower() in empty else read(word)
            except InputError as error:
                if code in needed:
                    self.refuse((codes == code) & used, index, str(error))
        return pa.array(values, kind or pa.string()).take(codes)

    def _read_numbers(self, index: int) -> Numbers:
        meaning = self.meanings[index]
        whole = meaning.name in _COUNTS and meaning.scale == 1
        return Numbers.read(self.sheet.columns[index], whole=whole)

    def numbers(
        self,
        index: int,
        used: np.ndarray,
        units: Mapping[str, float],
        scale: float | np.ndarray | None = None,
    ) -> np.ndarray:
        """A column's numbers times their units, NaN where it is empty.

        A cell without one of `units` is multiplied by `scale`, or by the header's unit.
        """
        column = self._numbers(index)
        numeric = (i for i, meaning in enumerate(self.meanings) if meaning.name in _NUMERIC)
        decimal = decimal_mark(
            column, map(self._numbers, numeric), self.sheet.separator, self.options.decimal
        )
        if decimal is None:
            problem = "may have a decimal mark or a thousands mark; pass --decimal . or --decimal ,"
            self.refuse(column.ambiguous[column.rows] & used, index, problem, quote=True)
        values = column.values(decimal)
        # A cell's unit has the code 0 if there is none, and the last code if it is unknown.
        unknown = len(units) + 1
        codes = pc.index_in(column.units, pa.array(["", *units], pa.string()))
        codes = codes.fill_null(unknown).to_numpy()[column.rows]
        values[codes == unknown] = np.nan
        unreadable = self.filled(index) & ~np.isfinite(values)
        self.refuse(unreadable & used, index, "is not a number", quote=True)
        factors = np.array([np.nan, *units.values(), np.nan])[codes]
        bare = self.meanings[index].scale if scale is None else scale
        with np.errstate(over="ignore"):
            return values * np.where(codes == 0, bare, factors)

    def worded(self, index: int) -> np.ndarray:
        """Which cells of a column of numbers hold a word instead, such as `OOM`."""
        rows = np.isnan(self._numbers(index).values(".")) & self.filled(index)
        rows[rows] = matches(as_text(self.sheet.columns[index].filter(rows)), r"^\s*-?[^\s\d.,+-]")
        return rows

    def filled(self, index: int) -> np.ndarray:
        """Which cells of a column of numbers hold anything."""
        column = self._numbers(index)
        return ~column.missing[column.rows]
