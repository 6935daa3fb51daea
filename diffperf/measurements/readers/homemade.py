"""Tables that people make themselves. Every row is kept, in order, or the table is refused."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.errors import InputError
from diffperf.formats import TABLE
from diffperf.measurements.readers import times, unread, vocabulary
from diffperf.measurements.readers.cells import Cells
from diffperf.measurements.readers.draft import Draft
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.sheet import Sheet, matches, nulls
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.readers.work import check_workloads, read_work, rows_using
from diffperf.measurements.sources import DEVICE_NUMBER
from diffperf.measurements.table import LAYOUTS, OPS, Table
from diffperf.measurements.writer import as_text, unescape
from diffperf.models import runs


def convert(sheet: Sheet, options: Options) -> Table:
    """Give a sheet's columns their canonical names and values, and keep the others as they are."""
    if not len(sheet):
        raise InputError("it has a header but no rows")
    if "format_version" in sheet.names:
        sheet = _open_own_file(sheet)
    draft = Draft(unread.set_aside_foreign(sheet), options)
    ops = read_work(draft)
    work = Table(pa.table(draft.columns))
    _read_power(draft)
    times.read_latencies(draft, work.serves)
    check_workloads(draft, work, ops)
    time_columns = times.read_times(draft, work)
    _read_labels(draft, ops)
    _note_unknown_stacks(draft, ops)
    _note_unread(draft, ops)
    table = Table(draft.assemble(dropped=set(time_columns[1:])), tuple(draft.notes))
    return times.refuse_or_skip_untimed(draft, table)


def _open_own_file(sheet: Sheet) -> Sheet:
    """Undo the escaping of text in a table that diffperf wrote, and bring it up to date."""
    stated = as_text(sheet.columns[sheet.names.index("format_version")]).unique().to_pylist()
    if sheet.lines is not None:
        names = unescape(pa.array(sheet.names)).to_pylist()
        sheet = dataclasses.replace(sheet, names=names, columns=list(map(unescape, sheet.columns)))
    return TABLE.upgrade(sheet, min(map(TABLE.stated, stated)))


def _read_power(draft: Draft) -> None:
    """A reading that is a word such as `ERR!`, or is not positive, counts as none."""
    if (index := draft.cells.find("power_w")) is not None:
        power = draft.cells.numbers(index, ~draft.cells.worded(index), {"w": 1.0})
        draft.keep("power_w", index, pa.array(power, mask=~(power > 0)))


def _read_labels(draft: Draft, ops: np.ndarray) -> None:
    """Fill `group`, `gpu` and `stack`. A column that gives one under another name stays too."""
    cells, sheet = draft.cells, draft.sheet
    headers = [vocabulary.fold(name) for name in sheet.names]
    if "group" in headers:
        draft.keep("group", headers.index("group"), sheet.columns[headers.index("group")])
    for name, index in (("gpu", _gpu_column(cells)), ("stack", _stack_column(cells, ops))):
        if index is None:
            continue
        label = cells.text(index)
        cells.used.add(index)
        if headers[index] == name:
            draft.keep(name, index, label)
            continue
        if name == "stack" and (version := cells.find("version", first=True)) is not None:
            with_version = pc.binary_join_element_wise(label, cells.text(version), " ")
            label = pc.coalesce(with_version, label)
        draft.keep(name, None, label)


def _gpu_column(cells: Cells) -> int | None:
    """The column that names the GPU. One of device numbers counts only if there is no other."""

    def rank(index: int) -> tuple[bool, int]:
        only_numbers = bool(matches(cells.text(index), DEVICE_NUMBER).all())
        return only_numbers, cells.meanings[index].rank

    candidates = [index for index, meaning in enumerate(cells.meanings) if meaning.name == "gpu"]
    return min(candidates, key=rank, default=None)


def _stack_column(cells: Cells, ops: np.ndarray) -> int | None:
    """The column that names the software. `backend` does, in a table without collectives."""
    index = cells.find("stack", first=True)
    if index is None and not rows_using("backend", ops).any():
        return cells.find("backend", first=True)
    return index


def _note_unknown_stacks(draft: Draft, ops: np.ndarray) -> None:
    if "stack" in draft.columns:
        for op in runs.STACKS:
            labels = draft.columns["stack"].filter(ops == OPS.index(op)).to_pylist()
            draft.notes += runs.unknown_stacks(labels, op)


def _note_unread(draft: Draft, ops: np.ndarray) -> None:
    cells = draft.cells
    layouts = [LAYOUTS[OPS[code]] for code in np.unique(ops)]
    required = {name for layout in layouts for name in layout.required}
    optional = {name for layout in layouts for name in layout.optional}
    known = {"time_us", "power_w", "gpu", "stack", *required, *optional}
    headers = [name for index, name in enumerate(draft.sheet.names) if index not in cells.used]
    draft.notes += unread.notes(headers, known, defaulted=optional - set(draft.columns))
    for name in ("timer", "sm_clock_mhz", "memory_mhz"):
        if (index := cells.find(name)) is not None:
            ignored = ~rows_using(name, ops) & ~nulls(cells.text(index))
            if ignored.any():
                draft.notes.append(f"{name} is not read for {counted(ignored.sum(), 'collective')}")
