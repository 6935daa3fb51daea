"""Cells as a file holds them, before anything is made of their meaning."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.errors import InputError
from diffperf.measurements.readers import limits


@dataclasses.dataclass(frozen=True)
class Sheet:
    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray | None = None
    """The line of the file on which each row starts, if it came from text."""
    widths: np.ndarray | None = None
    """How many fields each of those lines has."""
    separator: str = ""
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def place(self, row: int) -> str:
        """Where a row is, in the words of an error."""
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def error(self, row: int, column: int | None, problem: object) -> InputError:
        """An error that says where it is."""
        where = "" if column is None else f", column {self.names[column][:40]!r}"
        return InputError(f"{self.place(row)}{where}: {problem}")

    def filter(self, keep: np.ndarray, note: str = "") -> "Sheet":
        if keep.all():
            return self
        return dataclasses.replace(
            self,
            columns=[column.filter(keep) for column in self.columns],
            lines=None if self.lines is None else self.lines[keep],
            widths=None if self.widths is None else self.widths[keep],
            notes=(*self.notes, note) if note else self.notes,
        )

    def with_constants(self, **constants: str) -> "Sheet":
        """With more columns, each of one value, under those names that the sheet lacks."""
        added = {name: value for name, value in constants.items() if name not in self.names}
        columns = [pa.chunked_array([pa.repeat(value, len(self))]) for value in added.values()]
        return dataclasses.replace(
            self,
            names=[*added, *self.names],
            columns=[*columns, *self.columns],
            widths=None if self.widths is None else self.widths + len(added),
        )

    def to_arrow(self) -> pa.Table:
        return pa.table(self.columns, names=unique_names(self.names))

    @staticmethod
    def of(source: Any) -> "Sheet":
        """From an Arrow table, a DataFrame, a mapping of columns or a list of row mappings."""
        if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
            source = columns_of(source)
        if hasattr(source, "items"):
            arrow = _from_columns(list(source.items()))
        elif hasattr(source, "__arrow_c_stream__"):
            arrow = pa.table(source)
        else:
            kind = type(source).__name__
            raise InputError(f"a table is a path, a DataFrame or a dict of columns, not a {kind}")
        limits.check_shape(arrow.num_rows, arrow.num_columns)
        return Sheet(arrow.column_names, [_plain(column) for column in arrow.columns])


def matches(cells: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Which cells hold a regular expression. RE2 runs it, in time linear in the cell."""
    found = pc.match_substring_regex(cells, pattern).fill_null(False)
    return found.to_numpy(zero_copy_only=False)


def nulls(cells: pa.Array) -> np.ndarray:
    """Which cells are null."""
    return cells.is_null().to_numpy(zero_copy_only=False)


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A column for every key that any of the rows has, with None where a row lacks it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def unique_names(names: list[str]) -> list[str]:
    """The names, with a number after each one that repeats an earlier one."""
    unique: dict[str, None] = {}
    for name in names:
        candidate, count = name, 1
        while candidate in unique:
            count += 1
            candidate = f"{name}_{count}"
        unique[candidate] = None
    return list(unique)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type):
        column = column.cast(pa.string())
    return column


def _from_columns(items: list[tuple[Any, Any]]) -> pa.Table:
    def is_column(values: Any) -> bool:
        kinds = list | tuple | range | pa.Array | pa.ChunkedArray
        return isinstance(values, kinds) or getattr(values, "ndim", 0) > 0

    lengths = {str(name): len(values) for name, values in items if is_column(values)}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"the columns differ in length: {listed}")
    length = max(lengths.values(), default=1)
    arrays = []
    for _, given in items:
        values = given if is_column(given) else [np.asarray(given).tolist()] * length
        if hasattr(values, "__array_namespace__"):
            values = np.asarray(values)
        try:
            arrays.append(pa.array(values, from_pandas=True))
        except (pa.ArrowException, TypeError, OverflowError):  # Mixed types.
            arrays.append(pa.array([None if cell is None else str(cell) for cell in values]))
    return pa.table(arrays, names=[str(name) for name, _ in items])
