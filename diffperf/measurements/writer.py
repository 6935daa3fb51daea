"""Writing tables: atomically, with a version, and so that text stays text in a spreadsheet."""

import csv
import io
import re
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from diffperf.errors import InputError
from diffperf.files import PathLike, atomic_path, check_writable
from diffperf.formats import TABLE
from diffperf.measurements.table import Table

# A formula that already has apostrophes gets one more, so that removing one always restores it.
_FORMULA = r"'*(?:\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?[\d.,]+(?:[eE][+-]?\d+)?$"
_NEEDS_QUOTES = r'[",;\t\r\n]|^ '
"""A spreadsheet set to semicolons would split an unquoted cell at one."""
_PARQUET = (".parquet", ".pq")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".gz", ".zip", ".html")


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Any column as strings, including lists and bytes."""
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        cells = [None if cell is None else str(cell) for cell in column.to_pylist()]
        return pa.chunked_array([cells], pa.string())


def escape(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before each cell that a spreadsheet would run as a formula."""
    formulas = pc.match_substring_regex(cells, f"^{_FORMULA}")
    if not pc.any(formulas).as_py():
        return cells
    formulas = pc.and_not(formulas, pc.match_substring_regex(cells, _NUMBER))
    return pc.if_else(formulas, pc.binary_join_element_wise("'", cells, ""), cells)


def unescape(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """The inverse of `escape`."""
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    escaped = pc.match_substring_regex(cells, f"^'{_FORMULA}")
    return pc.if_else(escaped, pc.utf8_slice_codeunits(cells, 1), cells)


def _write_csv(arrow: pa.Table, stream: BinaryIO, separator: str) -> None:
    columns, quoted = [], False
    for column in arrow.columns:
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = escape(as_text(column))
            quoted |= bool(pc.any(pc.match_substring_regex(column, _NEEDS_QUOTES)).as_py())
        columns.append(column)
    names = [*escape(pa.array(arrow.column_names)).to_pylist(), "format_version"]
    header = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if re.search(_NEEDS_QUOTES, "_".join(names)) else csv.QUOTE_MINIMAL
    csv.writer(header, delimiter=separator, lineterminator="\n", quoting=quoting).writerow(names)
    stream.write(header.getvalue().encode())
    pyarrow.csv.write_csv(
        pa.table([*columns, pa.repeat(TABLE.version, arrow.num_rows)], names=names),
        stream,
        pyarrow.csv.WriteOptions(
            include_header=False, delimiter=separator, quoting_style="needed" if quoted else "none"
        ),
    )


def check_table_path(path: PathLike) -> None:
    """Refuse a path that `write_table` would refuse, before any long work is spent on it."""
    check_writable(path)
    if Path(path).suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"cannot write {path}: a table's name ends in .csv, .tsv or .parquet")


def write_table(table: Table | pa.Table, path: PathLike) -> None:
    """Write Parquet if `path` ends in `.parquet`, and else CSV (with tabs for `.tsv`)."""
    check_table_path(path)
    arrow = table.arrow if isinstance(table, Table) else table
    if not isinstance(arrow, pa.Table):
        raise InputError(f"cannot write a {type(table).__name__}; pass it through read_table first")
    if "format_version" in arrow.column_names:
        arrow = arrow.drop_columns("format_version")
    suffix = Path(path).suffix.lower()
    with atomic_path(path) as scratch, scratch.open("wb") as stream:
        if suffix in _PARQUET:
            versioned = arrow.replace_schema_metadata({"format_version": str(TABLE.version)})
            pyarrow.parquet.write_table(versioned, stream, compression="zstd")
        else:
            _write_csv(arrow, stream, "\t" if suffix == ".tsv" else ",")
