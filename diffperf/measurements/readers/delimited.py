"""Splitting text into cells: finding the header and the separator, and skipping decoration."""

import array
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from diffperf.errors import InputError
from diffperf.measurements.readers import limits, vocabulary
from diffperf.measurements.readers.sheet import Sheet, matches
from diffperf.measurements.readers.skipped import counted

_SEPARATORS = (",", ";", "\t", "|", " ")
_LINES_ABOVE_HEADER = 200
_SURE_NAMES = 3
"""A line with this many known column names, followed by numbers, is the header."""
_BATCH_CELLS = 2**18
_GAP = re.compile(r"(?<=\S)\s++(?![(\[])")
_RULE = re.compile(r"[\s\x1a]*+|\s*+[-=:+|]{2}[-=:+|\s]*+|\s*+```\w*+\s*+")
"""A cell with nothing in it, part of a ruled line, or a code fence."""
_TOTAL = re.compile(r"(grand )?(totals?|sum|average|mean):?")
_COMMENT = re.compile(r"#(?!(?:[A-Z/0]++[!?]|N/A|#++)$)")
"""A cell that begins with #, unless it is a spreadsheet's error."""


def _split(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":  # Aligned columns; a unit in brackets stays with its name.
        lines = (_GAP.sub("\t", line.strip().removeprefix("# ")) + "\n" for line in lines)
        separator = "\t"
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(_split([line], separator), [])]
    except csv.Error:
        return []


def _known_names(cells: list[str]) -> int:
    """How many distinct columns that we know a line would name, if it were the header."""
    names = {vocabulary.meaning(cell).name for cell in cells[: limits.MAX_COLUMNS]}
    return len(names - {""}) + ("kernel_source" in cells)


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The index of the header's line, and the separator."""
    best, index, separator = 0, -1, ""
    for number, line in enumerate(lines):
        if best >= _SURE_NAMES:
            numbers = sum(cell[:1].isdigit() for cell in _cells(line, separator))
            if numbers >= 2:
                break
        for candidate in _SEPARATORS:
            if candidate == " " and re.search(r"[,;\t|]", line):
                continue
            cells = _cells(line, candidate)
            known = _known_names(cells)
            if known < 2 and (candidate == " " or len(cells) < 2):
                continue
            # A title in prose may name columns too, so a real separator wins a tie.
            wins_tie = known == best and separator == " " and candidate != " "
            # A comment that lists the columns gives way to the header below it.
            below_comment = index >= 0 and lines[index].startswith("#") and line[0] != "#"
            if known > best or wins_tie or (below_comment and known >= _SURE_NAMES):
                best, index, separator = known, number, candidate
    if index < 0:
        raise InputError(
            "found no header row with columns such as op, dtype, m, n, k and time_us; give a "
            "table, nccl-tests output, a PyTorch profiler trace, Nsight Compute's CSV or CUTLASS "
            "profiler output"
        )
    return index, separator


def _rows(lines: Iterable[str], separator: str, line: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, after the number of the line on which it starts."""
    first, past_the_end = line, False

    def with_blank_line() -> Iterator[str]:
        nonlocal past_the_end
        yield from lines
        past_the_end = True
        yield "\n"

    reader = _split(with_blank_line(), separator)
    try:
        for row in reader:
            # The added line makes an empty row, unless an open quote swallows it.
            if row and past_the_end:
                raise InputError(f"line {line}: a quote is never closed")
            yield line, row
            line = first + reader.line_num
    except csv.Error:
        raise InputError(
            f"line {line} starts a cell that is too long; look for a quote that is never closed"
        ) from None


def _read_rows(lines: Iterable[str], separator: str, names: list[str], first_line: int) -> Sheet:
    width, first_is_known = len(names), bool(vocabulary.meaning(names[0]).name)
    starts, widths, comments = array.array("q"), array.array("q"), 0
    batches, cells = [], list[str | None]()
    for line, row in _rows(lines, separator, first_line):
        # The first test lets nearly every row through, at a fraction of the cost of the others.
        if len(row) != width or not row[0][:1].isalnum() or row[0] == names[0]:
            filled = [index for index, cell in enumerate(row) if not _RULE.fullmatch(cell)]
            # Files joined end to end repeat their header.
            if not filled or [cell.strip() for cell in row] == names:
                continue
            # Under a column of labels, a full row may begin with # too.
            if _COMMENT.match(row[0]) and (first_is_known or len(filled) == 1 or len(row) != width):
                comments += 1
                continue
            if filled[-1] >= width:
                raise InputError(
                    f"line {line} has {len(row)} fields, but the header has {width}; put quotes "
                    f"around any cell that holds a {separator!r}"
                )
        cells += row if len(row) == width else [*row, *[None] * width][:width]
        starts.append(line)
        widths.append(len(row))
        if len(cells) > _BATCH_CELLS:  # Arrow holds them in far less memory.
            batches.append(pa.array(cells, pa.string()))
            cells.clear()
    batches.append(pa.array(cells, pa.string()))
    columns = [pa.chunked_array([each[i::width] for each in batches]) for i in range(width)]
    notes = (f"skipped {counted(comments, 'line')} beginning with #",) if comments else ()
    return Sheet(names, columns, np.array(starts), np.array(widths), separator, notes)


def _row(sheet: Sheet, row: int) -> list[str]:
    return [(column[row].as_py() or "").strip() for column in sheet.columns]


def _merge_units_row(sheet: Sheet) -> Sheet:
    """Move a row of units from below the header into it."""
    units = [cell.strip("()[]- ") for cell in _row(sheet, 0)]
    names = list(sheet.names)
    for index, unit in enumerate(units):
        name, with_unit = vocabulary.meaning(names[index]).name, f"{names[index]} ({unit})"
        if name and re.search(r"\d", unit):  # It is a row of data.
            return sheet
        # A size in elements, or a time in cycles, must not pass for bytes or seconds.
        unit_matters = name in ("time", *vocabulary.BYTE_COLUMNS) or (not name and _is_unit(unit))
        if unit and (unit_matters or vocabulary.meaning(with_unit).name):
            names[index] = with_unit
    if any(units) and not any(map(_is_unit, units)):
        return sheet
    return dataclasses.replace(sheet, names=names).filter(np.arange(len(sheet)) > 0)


def _is_unit(cell: str) -> bool:
    is_rate = vocabulary.meaning(cell).name == "flop_rate" or re.fullmatch(r"\w+/s", cell)
    return bool(is_rate) or vocabulary.fold(cell) in vocabulary.UNITS


def _drop_totals(sheet: Sheet) -> Sheet:
    cells = _row(sheet, len(sheet) - 1)
    # Under a column of labels, `sum` or `mean` may be the name of a kernel.
    is_label = not vocabulary.meaning(sheet.names[0]).name and (
        all(cells) or not vocabulary.fold(cells[0]).startswith(("total", "grand"))
    )
    if is_label or not _TOTAL.fullmatch(vocabulary.fold(cells[0])):
        return sheet
    note = f"skipped the row of totals on {sheet.place(len(sheet) - 1)}"
    return sheet.filter(np.arange(len(sheet)) < len(sheet) - 1, note)


def _drop_unnamed(sheet: Sheet) -> Sheet:
    """Drop the empty columns that a separator at either end of each line makes."""
    kept = [
        index
        for index, name in enumerate(sheet.names)
        if name or matches(sheet.columns[index], r"\S").any()
    ]
    assert sheet.widths is not None
    return dataclasses.replace(
        sheet,
        names=[sheet.names[index] or f"column_{index + 1}" for index in kept],
        columns=[sheet.columns[index] for index in kept],
        widths=np.searchsorted(kept, sheet.widths),
    )


def _indexed_names(header: str, row: str) -> list[str] | None:
    """The names in a table that pandas printed, as Triton's benchmarks do. Each of its rows
    begins with an index that has no name above it."""
    index = re.match(r"\d+(?= )", row)
    if not index or header[: index.end() + 1].strip():
        return None
    for names in (_cells(header, " "), re.split(r"\s{2,}", header.strip())):
        if len(names) == len(row.split()) - 1:
            return ["index", *names]
    return None


def read_sheet(text: bytes, lines_before: int = 0) -> Sheet:
    """The cells of a table in UTF-8 with Unix line ends, which may be part of a longer file."""
    lines = io.TextIOWrapper(io.BytesIO(text), encoding="utf-8", newline="\n")
    head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    index, separator = _find_header(head)
    names = _cells(head[index], separator)
    if separator == " ":
        names = _indexed_names(head[index], "".join(head[index + 1 : index + 2])) or names
    limits.check_shape(text.count(b"\n") - index - 1, len(names))
    rows = itertools.chain(head[index + 1 :], lines)
    sheet = _drop_unnamed(_read_rows(rows, separator, names, lines_before + index + 2))
    for step in (_merge_units_row, _drop_totals):
        sheet = step(sheet) if len(sheet) else sheet
    return sheet
