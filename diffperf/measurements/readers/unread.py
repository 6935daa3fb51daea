"""Naming the columns of a table that were not read, so that none is ignored in silence."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from diffperf.errors import UnreadColumnWarning
from diffperf.measurements.readers import vocabulary
from diffperf.measurements.readers.sheet import Sheet
from diffperf.measurements.sources import names_backend
from diffperf.measurements.table import CHOICES
from diffperf.measurements.writer import as_text

_CARRIED = re.compile(
    r"index|group|kernel|timer|sm_clock_mhz|memory_mhz|format_version|seen_.*|.*_not_read"
)
"""Headers that are carried along without a note."""
_CONDITIONS = ("cache", "clock", "timer", "layout")
"""Optional columns whose names people also use for other things, as `clock` for a frequency."""
_TIMING = re.compile(r"time(?!r)|latency|^batch_gpu")
"""A header such as `batch_time` holds a result, and is no misspelt `batch`."""
_RELATED = {"mask": "causal", "gqa": "kv_heads", "groups": "kv_heads", "nodes": "gpus_per_node"}
"""Words in headers that say what one of our columns says, but in other terms."""
_RUN_COLUMNS = ("rate", "model", "context", "requests")
"""Columns of whole runs. In a table of kernels they are no misspelling of `raster` or `mode`."""
_NEAR_MISS = 0.8
"""How like an optional column's name a header must be to be taken for a mistake."""


def notes(headers: Iterable[str], known: Collection[str], defaulted: Collection[str]) -> list[str]:
    """Notes that give each unread header with the nearest `known` name.

    A header that resembles one of the columns that took their default (`defaulted`) probably
    changes the answer, so it gives a warning as well.
    """
    lines, others = [], []
    for header in dict.fromkeys(headers):
        name = "_".join(vocabulary.words(header)).removeprefix("num_")
        if _CARRIED.fullmatch(name) or names_backend(header):
            continue
        if intended := _likely_intended(name, defaulted):
            lines.append(_doubt(f"column {header[:40]!r} is not read; did you mean {intended!r}?"))
        else:
            meant = vocabulary.meaning(header).name or name
            nearest = get_close_matches(meant, set(known) - {name}, n=1, cutoff=0.0)
            others.append(f"{header[:40]!r} ({nearest[0]})")
    if others:
        lines.append(f"columns not read, each with the nearest known name: {', '.join(others)}")
    return lines


def _likely_intended(name: str, defaulted: Collection[str]) -> str | None:
    """The longest of the `defaulted` columns that a header contains, or one that it misspells."""
    if _TIMING.search(name):
        return None
    in_our_words = "_".join(_RELATED.get(word, word) for word in name.split("_"))
    if contained := [each for each in defaulted if f"_{each}_" in f"_{in_our_words}_"]:
        return max(sorted(contained), key=len)
    if name in _RUN_COLUMNS:
        return None
    return next(iter(get_close_matches(name, defaulted, n=1, cutoff=_NEAR_MISS)), None)


def set_aside_foreign(sheet: Sheet) -> Sheet:
    """Rename a column such as `clock` in which no cell is, or resembles, one of our choices."""
    names, lines = list(sheet.names), []
    for index, header in enumerate(names):
        if (name := vocabulary.meaning(header).name) not in _CONDITIONS:
            continue
        cells = as_text(sheet.columns[index]).drop_null().unique()[:100].to_pylist()
        spellings = set(map(vocabulary.squeeze, cells)) - {"", "na", "nan", "none", "null"}
        if spellings and not any(get_close_matches(word, CHOICES[name]) for word in spellings):
            names[index] = f"{header} (not read)"
            choices = " or ".join(CHOICES[name])
            lines.append(_doubt(f"column {header[:40]!r} is not read, as no cell says {choices}"))
    return dataclasses.replace(sheet, names=names, notes=(*sheet.notes, *lines))


def _doubt(note: str) -> str:
    """Raise a note as a warning too, since a caller of `predict` may never look at the notes."""
    warnings.warn(note, UnreadColumnWarning, stacklevel=3)
    return note
