"""Reading a list of requests."""

import os
from typing import Any

import numpy as np

from diffperf.errors import InputError
from diffperf.measurements.readers import delimited, vocabulary
from diffperf.measurements.readers.cells import Cells
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.sheet import Sheet
from diffperf.measurements.readers.source import open_source, read_text
from diffperf.models.layers import LARGEST
from diffperf.models.step import Trace

_ARRIVALS = ("arrival", "arrivaltime", "arrivedat", "timestamp", "time", "starttime")


def read_trace(source: Any, closed: bool) -> Trace:
    """The requests of a CSV file or of a mapping of columns, in the order in which they arrive."""
    if not isinstance(source, str | os.PathLike):
        return _from_sheet(Sheet.of(source), closed, "")
    with open_source(source) as stream:
        return _from_sheet(delimited.read_sheet(read_text(stream)), closed, f" of {source}")


def _from_sheet(sheet: Sheet, closed: bool, origin: str) -> Trace:
    if not len(sheet):
        raise InputError("it lists no requests")
    cells, every = Cells(sheet, Options()), np.ones(len(sheet), bool)

    def tokens(name: str, least: int) -> np.ndarray:
        """A column of counts. If they may be 0, it may be absent or have empty cells."""
        if (index := cells.find(name)) is None:
            if least:
                raise InputError(f"it has no column {name}; it has {', '.join(sheet.names):.200}")
            return np.zeros(len(sheet))
        values = cells.numbers(index, every, {})
        values = values if least else np.nan_to_num(values)
        wrong = ~((values >= least) & (values <= LARGEST) & (values % 1 == 0))
        cells.refuse(wrong, index, f"is not a whole number from {least} to {LARGEST:,}", quote=True)
        return values

    inputs, outputs, cached = (
        tokens("input_tokens", 1),
        tokens("output_tokens", 1),
        tokens("prefix_tokens", 0),
    )
    cells.refuse(cached > inputs, cells.find("prefix_tokens"), "exceeds input_tokens", quote=True)
    arrivals = None if closed else _arrivals(cells)
    order = np.arange(len(sheet)) if arrivals is None else np.argsort(arrivals, kind="stable")
    # The last token of a prompt is always computed, as it gives the first output.
    columns = inputs, outputs, np.minimum(cached, inputs - 1), arrivals
    ordered = tuple(x if x is None else x[order] for x in columns)
    return Trace(ordered, lambda index: sheet.place(int(order[index])) + origin)


def _arrivals(cells: Cells) -> np.ndarray:
    """Seconds from the first. A header without a unit is taken only if its cells have one."""
    seconds = {unit: scale / 1e6 for unit, scale in vocabulary.MICROSECONDS.items()}
    for index, header in enumerate(cells.sheet.names):
        *stem, last = vocabulary.words(header) or [""]
        if "".join(stem if last in seconds else [*stem, last]) in _ARRIVALS:
            every = np.ones(len(cells.sheet), bool)
            times = cells.numbers(index, every, seconds, seconds.get(last, np.nan))
            cells.refuse(
                np.isnan(times),
                index,
                "is no time with a unit; name the column arrival_s",
                quote=True,
            )
            return times - times.min()
    raise InputError("it has no column arrival_s; add it, or give a concurrency for a closed loop")
