"""Finding the launches and their metrics in the CSV that Nsight Compute prints."""

import contextlib
import csv
import dataclasses
import functools
import io
import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from diffperf.errors import InputError
from diffperf.measurements.readers import nsight_metrics as names
from diffperf.measurements.readers.numbers import Numbers
from diffperf.measurements.readers.sheet import Sheet
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.writer import as_text

_MARKS = ("Metric Unit", "Kernel Name", names.GRID)
"""Every header holds one of these."""
_BEFORE_HEADER = re.compile(r'^[^"]+(?="(?:Process )?ID",")')
_ROW = re.compile(r'"\d*","')
_DEVICE_NAME = "device__attribute_display_name"
_LABELS = ("ID", "Process ID", "Kernel Name", "kernel", "Block Size", "Grid Size", "Device", "CC")
_ID = re.compile(r"\d+(?:\.0)?")
_INSTANCES = re.compile(r"^[^(]*;.*|\s*\(.*")
"""The values of a metric's instances, which follow its total or, in 2019, replace it."""
_LAKHS = re.compile(r"\d\d?(?:,\d\d)+,\d{3}(?:\.\d+)?")
"""A number whose digits are grouped as in India: 12,34,567."""
_SECONDS = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_TIME = re.compile(r"([mun]?)s(?:econd)?")
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_COUNT = re.compile(
    r"(?i)([kmgtp]?)(?:byte|hz|cycle|inst|sector|thread|warp|block|register|request|op|sm)s?"
)


class Cell(NamedTuple):
    printed: str
    """The metric's name or label in the file."""
    unit: str
    text: str

    def __str__(self) -> str:
        return f"{self.printed[:100]} = {self.text[:30]} {self.unit[:20]}".rstrip()


@dataclasses.dataclass
class Launch:
    place: str
    labels: dict[str, str]
    cells: dict[str, Cell] = dataclasses.field(default_factory=dict)
    """The metrics that we use, under our names for them."""

    @property
    def kernel(self) -> str:
        return self.labels.get("Kernel Name") or self.labels.get("kernel", "")

    @property
    def device_name(self) -> str:
        return self.labels.get(_DEVICE_NAME, "")

    def __str__(self) -> str:
        words = ("launch", self.labels.get("ID"), self.kernel and f"of {self.kernel[:60]!r}")
        return f"{' '.join(filter(None, words))} on {self.place}"

    def add(self, printed: str, unit: str, text: str) -> None:
        if printed == _DEVICE_NAME:
            self.labels[printed] = text
        elif name := names.metric_name(printed, unit):
            text = _INSTANCES.sub("", text)
            text = text.replace(",", "") if _LAKHS.fullmatch(text) else text
            if text.lower() not in ("", "n/a", "nan", "-nan"):
                self.cells.setdefault(name, Cell(printed, unit, text))

    def add_labels(self) -> None:
        """Take what the columns before the metrics say, where no metric says it."""
        for label in ("Grid Size", "Block Size"):
            if re.fullmatch(r"\((?:\s*\d{1,10},?){3}\)", sizes := self.labels.get(label, "")):
                self.add(label, "", str(math.prod(map(int, re.findall(r"\d+", sizes)))))
        if found := re.fullmatch(r"(\d+)(?:[.,](\d))?", self.labels.get("CC", "")):
            self.add(names.CAPABILITY, "", found[1])
            self.add(names.MINOR_CAPABILITY, "", found[2] or "0")


def is_header(header: Collection[str]) -> bool:
    if {"op", "m", "blocks"} & {*map(str.lower, header)}:  # A user's table may carry metrics too.
        return False
    raw = "Kernel Name" in header and any("__" in name for name in header)
    # An extract of the raw page; a row or an echoed command may hold that name as well.
    extract = names.GRID in header and not any(re.search(r"^\d|\s", name) for name in header)
    return raw or extract or {"Metric Name", "Metric Unit"} <= {*header}


class Page:
    """The rows under one header. The details page has a row for each metric of each launch, and
    the raw page has a row of units and then a row for each launch."""

    def __init__(self, header: list[str], separator: str = ","):
        self.header, self.separator = header, separator
        self.launches: dict[object, Launch] = {}
        self.broken: list[str] = []
        """The places of the rows that are cut short."""
        self._column = at = {name: index for index, name in enumerate(header)}
        self._labels = {name: at[name] for name in _LABELS if name in at}
        self._id = at.get("ID", at.get("Process ID"))
        self._value = next((name for name in ("Metric Value", "Average") if name in at), "")
        """The header of the details page's values."""
        self._is_raw = not (self._value and "Metric Unit" in at)
        self._width = len(header) if self._is_raw else at[self._value] + 1
        self._units: list[str] = []
        self._used = [
            index
            for index, name in enumerate(header)
            if name == _DEVICE_NAME or (name not in _LABELS and names.metric_name(name, ""))
        ]

    def add(self, row: list[str], place: str) -> bool:
        """Take a row, and say whether it is one of this page's."""
        if len(row) < self._width or (self._is_raw and any(row[self._width :])):
            return False
        if self._is_raw and not any(cell[:1].isdigit() for cell in row):
            if any(row) and not self.launches:
                self._units = row
            return True
        if self._id is not None and not _ID.fullmatch(row[self._id]):
            return False
        labels = {name: row[index] for name, index in self._labels.items()}
        key = place if self._is_raw else tuple(labels.values())
        launch = self.launches.setdefault(key, Launch(place, labels))
        if self._is_raw:
            for index in self._used:
                unit = self._units[index] if self._units else ""
                launch.add(self.header[index], unit, row[index])
        else:
            at = self._column
            launch.add(row[at["Metric Name"]], row[at["Metric Unit"]], row[at[self._value]])
        return True

    def add_line(self, line: str, place: str) -> None:
        """Take a line, if it holds a row. That may follow the program's output or a log's tag."""
        if self.add(cells := _split(line, self.separator), place):
            return
        start = _ROW.search(line)
        if start and self.add(_split(line[start.start() :], self.separator), place):
            return
        if self._is_raw:
            is_row = bool(start) or line.count(self.separator) > self._width // 2
        else:  # The details page also holds small tables, and rules whose text has several lines.
            is_row = bool(start) and not cells and '"","",""' not in line
        if is_row:
            self.broken.append(place)

    def notes(self) -> Iterator[str]:
        if self.broken:
            lines = counted(len(self.broken), "line")
            yield f"skipped {lines} cut short or damaged, first {self.broken[0]}"
        if self._is_raw and self.launches and not self._units:
            yield "it has no row of units, so the metrics are read as nanoseconds, bytes and hertz"
        if "Invocations" in self.header:
            yield "it is a summary, so each row is the average of a kernel's launches"

    def values(self, decimal: str | None) -> Iterator[tuple[int, str, float]]:
        """Each launch's place in this page, the name of a metric, and its value in SI units."""
        launches = list(self.launches.values())
        for launch in launches:
            launch.add_labels()
        cells = [(i, *item) for i, launch in enumerate(launches) for item in launch.cells.items()]
        texts = pa.chunked_array([[cell.text for *_, cell in cells]], pa.string())
        numbers = Numbers.read(texts, whole=False)
        # The numbers follow the locale. None has three decimals, so 1,024 alone is a thousand.
        values = numbers.values(decimal or ("," if numbers.required_marks() == {","} else "."))
        has_suffix = np.array(numbers.units.to_pylist(), object)[numbers.rows] != ""
        values[has_suffix] = np.nan
        for (index, name, cell), value in zip(cells, values.tolist(), strict=True):
            factor = scale(name, cell.unit)
            if factor is None or not 0 <= value < math.inf:
                problem = "is negative" if value < 0 else "is not a number"
                problem = "has a unit that does not fit it" if factor is None else problem
                raise InputError(f"{launches[index]}: {cell} {problem}; profile it again")
            yield index, name, value * factor


@functools.lru_cache(maxsize=2**10)
def scale(metric: str, unit: str) -> float | None:
    """The factor from a unit such as `cycle/usecond` to SI, if the unit suits the metric."""
    if metric == names.DURATION:
        time = _TIME.fullmatch(unit or "ns")
        return _SECONDS[time[1]] if time else None
    if ".pct" in metric:
        return 0.01 if unit in ("%", "") else None
    above, _, below = unit.partition("/")
    count, time = _COUNT.fullmatch(above or "op"), _TIME.fullmatch(below)
    if not count or (below and not time and not _COUNT.fullmatch(below)):
        return None
    return _PREFIXES[count[1].lower()] / (_SECONDS[time[1]] if time else 1)


def _split(line: str, separator: str) -> list[str]:
    """Lines are split one by one, so that a stray quote in the program's output ends with it."""
    with contextlib.suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, strict=True))]
    return []


def in_text(text: bytes) -> list[Page]:
    """The pages in a file, without the profiler's messages and the program's own output."""
    pages: list[Page] = []
    if not any(mark.encode() in text for mark in _MARKS):
        return pages
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="\n"), 1):
        if any(mark in line for mark in _MARKS):
            separator = max(",;\t", key=line.count)
            if is_header(header := _split(_BEFORE_HEADER.sub("", line), separator)):
                pages.append(Page(header, separator))
                continue
        if pages:
            pages[-1].add_line(line, f"line {number}")
    return pages


def in_sheet(sheet: Sheet) -> Page:
    page = Page(sheet.names, sheet.separator)
    columns = (as_text(column).fill_null("").to_pylist() for column in sheet.columns)
    for index, row in enumerate(zip(*columns, strict=True)):
        page.add([cell.strip() for cell in row], sheet.place(index))
    return page
