"""The CSV and Markdown reports of NVBench, for a benchmark whose axes are a kernel's sizes."""

import dataclasses
import re
from collections.abc import Iterable

import pyarrow.compute as pc

from diffperf.measurements.readers import delimited, homemade, vocabulary
from diffperf.measurements.readers.combine import combine
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.sheet import Sheet, matches
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.table import Table

_SECTION = re.compile(
    rb"^(?:## (?P<benchmark>.{1,200})\n+)?"
    rb"### \[\d{1,4}\] (?P<gpu>.{1,200})\n+"
    rb"(?P<table>(?:\|.*\n?)+)",
    re.MULTILINE,
)
"""One GPU's results. The benchmark's heading stands only above its first GPU."""


def recognises(names: Iterable[str]) -> bool:
    return {"samples", "gputime"} <= {vocabulary.squeeze(x).removesuffix("sec") for x in names}


def convert(sheet: Sheet, options: Options) -> Table:
    """One row for each state that ran.

    `GPU Time` is of single launches between CUDA events, each with L2 cleared. `Batch GPU` is of
    launches back to back, which is what a table's defaults describe.
    """
    if "Skipped" in sheet.names:
        ran = ~matches(sheet.columns[sheet.names.index("Skipped")], "Yes")
        sheet = sheet.filter(
            ran, f"skipped {counted((~ran).sum(), 'row')} that NVBench did not run"
        )
    if "batch" not in vocabulary.fold(options.time_column or ""):
        sheet = sheet.with_constants(cache="cold", timer="events")
    return homemade.convert(sheet, options)


def convert_markdown(text: bytes, options: Options) -> Table | None:
    """The tables of a Markdown report one after another, or None if the text is not one."""
    tables, benchmark = [], b""
    lines_before = counted_to = 0
    for section in _SECTION.finditer(text):
        lines_before += text.count(b"\n", counted_to, section.start("table"))
        counted_to = section.start("table")
        benchmark = section["benchmark"] or benchmark
        sheet = delimited.read_sheet(section["table"], lines_before)
        if not recognises(sheet.names):
            return None
        # An axis of powers of two is printed as `2^11 = 2048`.
        plain = [pc.replace_substring_regex(cells, r"^2\^\d+ = ", "") for cells in sheet.columns]
        labels = {"Benchmark": benchmark.decode().strip(), "gpu": section["gpu"].decode().strip()}
        sheet = dataclasses.replace(sheet, columns=plain).with_constants(**labels)
        tables.append(convert(sheet, options))
    return combine(tables) if tables else None
