"""Reading a list of requests."""

import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from diffperf.errors import InputError, UnreadColumnWarning
from diffperf.measurements.readers import delimited, vocabulary
from diffperf.measurements.readers.cells import Cells
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.sheet import Sheet
from diffperf.measurements.readers.source import open_source, read_text
from diffperf.models.layers import LARGEST
from diffperf.models.step import Trace

_ARRIVALS = ("arrival", "arrivaltime", "arrivedat", "timestamp", "time", "starttime")
_SECONDS = {unit: scale / 1e6 for unit, scale in vocabulary.MICROSECONDS.items()}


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
    _warn_of_unread(cells, closed)
    order = np.arange(len(sheet)) if arrivals is None else np.argsort(arrivals, kind="stable")
    # The last token of a prompt is always computed, as it gives the first output.
    columns = inputs, outputs, np.minimum(cached, inputs - 1), arrivals
    ordered = tuple(x if x is None else x[order] for x in columns)
    return Trace(ordered, lambda index: sheet.place(int(order[index])) + origin)


def _arrival_columns(sheet: Sheet) -> Iterator[tuple[int, float]]:
    """Each column of arrival times, with the seconds in its header's unit; NaN if it has none."""
    for index, header in enumerate(sheet.names):
        *stem, last = vocabulary.words(header) or [""]
        if "".join(stem if last in _SECONDS else [*stem, last]) in _ARRIVALS:
            yield index, _SECONDS.get(last, np.nan)


def _arrivals(cells: Cells) -> np.ndarray:
    """Seconds from the first. A header without a unit is taken only if its cells have one."""
    for index, unit in _arrival_columns(cells.sheet):
        times = cells.numbers(index, np.ones(len(cells.sheet), bool), _SECONDS, unit)
        problem = "is no time with a unit; name the column arrival_s"
        cells.refuse(np.isnan(times), index, problem, quote=True)
        return times - times.min()
    raise InputError("it has no column arrival_s; add it, or give a concurrency for a closed loop")


def _warn_of_unread(cells: Cells, closed: bool) -> None:
    """Name the columns that were not read, but that would probably change the answer."""
    arrivals, lacks_cache = dict(_arrival_columns(cells.sheet)), cells.find("prefix_tokens") is None
    for index, header in enumerate(cells.sheet.names):
        if closed and index in arrivals:
            advice = ", as the clients of a closed loop do not send by a clock"
        elif lacks_cache and re.search("cach|prefix", header, re.IGNORECASE):
            advice = "; did you mean 'cached_tokens'?"
        else:
            continue
        message = f"column {header[:40]!r} is not read{advice}"
        warnings.warn(message, UnreadColumnWarning, stacklevel=2)
