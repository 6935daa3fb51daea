"""Readers for the files that people already have. The content chooses one, not the name."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from diffperf.errors import InputError
from diffperf.measurements import sources
from diffperf.measurements.readers import (
    aiconfigurator,
    cutlass,
    delimited,
    homemade,
    kineto,
    nccl,
    nsight,
    nsight_pages,
    nvbench,
    parquet,
    serving,
)
from diffperf.measurements.readers.combine import combine
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.sheet import Sheet
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.readers.source import open_source, peek, read_text
from diffperf.measurements.table import Table

_HEAD_BYTES = 2**16
_JSON = re.compile(rb'\s*(?:\{\s*(?:["}]|$)|\[\s*(?:[\[\]{]|$))')
_ENCODING_BYTES = b"\0\xef\xbb\xbf\xfe\xff"
"""What the Unicode encodings add to ASCII text: zeros and byte order marks."""
_REFUSED_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"SQLite format": "an SQLite database; export the table as CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip",
    b"NVR\0": "an Nsight Compute report; export it with `ncu --import FILE --csv --page raw`",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}


def read_table(
    source: Any,
    *,
    time_unit: str | None = None,
    time_column: str | None = None,
    decimal: str | None = None,
    op: str | None = None,
    dtype: str | None = None,
    gpus: int | None = None,
    gpu: str | None = None,
    stack: str | Sequence[str] | None = None,
    need_time: bool = False,
    skip_untimed: bool = False,
    fastest: bool = False,
) -> Table:
    """Read measurements, or shapes to predict.

    Args:
        source: a path to a CSV or Parquet table, nccl-tests output, a PyTorch profiler trace,
            Nsight Compute's CSV, a report of the CUTLASS profiler or NVBench, or the results of
            vLLM's or SGLang's serving benchmark, gzipped or not;
            a `Table`, DataFrame or Arrow table; a mapping of columns or a list of row mappings;
            or a list of any of those.
        time_unit: `s`, `ms`, `us` or `ns` for a time column that states no unit, or `TFLOPS` or
            `GFLOPS` if it holds a rate.
        time_column: which column holds the time, where several could.
        decimal: `.` or `,`, for a file in which nothing says what `1,234` means.
        op: the op of rows that do not state one.
        dtype: the precision of rows that do not state one.
        gpus: the number of GPUs in collectives that do not state one.
        gpu: keep only this GPU's rows. Part of its name is enough. If no row names a GPU,
            they all take this name.
        stack: the same for software stacks; it may be a list.
        need_time: refuse rows that have no measured time.
        skip_untimed: leave out rows whose time is empty, not positive, or a word such as `OOM`.
        fastest: of rows that describe the same work, keep only the fastest.

    Returns:
        The rows in order, with their extra columns. `notes` counts whatever was left out, and
        names the columns that were not read.

    Raises:
        InputError: with the line, the column and the remedy.
    """
    options = Options(
        time_unit, time_column, decimal, op, dtype, gpus, need_time, skip_untimed, fastest
    )
    several = isinstance(source, list | tuple) and source and not isinstance(source[0], dict)
    tables = [_read(each, options) for each in (source if several else [source])]
    table = sources.select(combine(tables), gpu=gpu, stack=stack)
    table = _without_lone_collectives(table) if need_time else table
    table = sources.fastest(table) if fastest else table
    return Table(table.arrow, tuple(dict.fromkeys(table.notes)))


def _without_lone_collectives(table: Table) -> Table:
    """A collective on one GPU sends nothing, so its time says nothing about the network."""
    lone = np.zeros(len(table), bool)
    for rows, columns in table.columns():
        lone[rows] = columns.get("gpus", 0) == 1
    if not lone.any():
        return table
    if lone.all():
        raise InputError("every row is a collective on one GPU, which sends nothing; use more GPUs")
    note = f"skipped {counted(lone.sum(), 'row')} with a collective on only one GPU"
    return Table(table.take(~lone).arrow, (*table.notes, note))


def _read(source: Any, options: Options) -> Table:
    if isinstance(source, Table):
        if not (options.need_time or options.skip_untimed) or not np.isnan(source.time).any():
            return source
        return homemade.convert(
            dataclasses.replace(Sheet.of(source.arrow), notes=source.notes), options
        )
    if not isinstance(source, str | os.PathLike):
        return _from_sheet(Sheet.of(source), options)
    with open_source(source) as stream:
        path = Path(source)
        table = _from_file(stream, path.name, dataclasses.replace(options, folder=path.parent))
    return Table(table.arrow, tuple(f"{source}: {note}" for note in table.notes))


def _from_file(stream: IO[bytes], name: str, options: Options) -> Table:
    head = peek(stream, _HEAD_BYTES)
    if head.startswith(b"PAR1"):
        return _from_sheet(parquet.read_sheet(stream), options)
    for magic, description in _REFUSED_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"it is {description}")
    if _JSON.match(plain := head.translate(None, _ENCODING_BYTES)):
        if serving.recognises(plain, stream):
            return serving.convert(stream, options)
        return kineto.convert(stream)
    text = read_text(stream)
    if not text or text.isspace():
        raise InputError("it is empty")
    if pages := nsight_pages.in_text(text):
        return nsight.convert(pages, options)
    if nccl.recognises(text):
        return nccl.convert(text, name, options)
    if (report := nvbench.convert_markdown(text, options)) is not None:
        return report
    try:
        return _from_sheet(delimited.read_sheet(text), options)
    except InputError:
        nsight.refuse_other_output(text)
        raise


def _from_sheet(sheet: Sheet, options: Options) -> Table:
    if nsight_pages.is_header(sheet.names):
        return nsight.convert([nsight_pages.in_sheet(sheet)], options)
    if aiconfigurator.recognises(sheet.names):
        return aiconfigurator.convert(sheet.to_arrow())
    if cutlass.recognises(sheet.names):
        return cutlass.convert(sheet, options)
    if nvbench.recognises(sheet.names):
        return nvbench.convert(sheet, options)
    return homemade.convert(sheet, options)
