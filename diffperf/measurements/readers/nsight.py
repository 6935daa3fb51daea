"""Nsight Compute's CSV, as a `kernel` row for each launch."""

import collections
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from diffperf.errors import InputError
from diffperf.kernels.profile import SHARES, Profile
from diffperf.measurements.readers import nsight_metrics as names
from diffperf.measurements.readers.cells import FRACTIONAL
from diffperf.measurements.readers.nsight_metrics import COUNTERS, Metrics
from diffperf.measurements.readers.nsight_pages import Page, scale
from diffperf.measurements.readers.numbers import tidy
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.readers.work import first_refused
from diffperf.measurements.table import Table

_NEEDED = (*Profile.columns.required, "time_us")
_MOST_PER_SECOND = {"dram_bytes": 1e14, "l2_bytes": 1e15, "l1_bytes": 1e15, "instructions": 1e15}
"""Over ten times what any GPU does."""
_LONGEST_US = 1e11
_MOST_SHARED_BYTES = 2**20
_FEW_DIGITS = re.compile(r"0[.,]0\d")
_MESSAGE = re.compile(rb"^==(?:ERROR|WARNING)== (.{1,300})", re.MULTILINE)
_OTHER_PAGE = re.compile(rb'^ +Section: \w|^"Address","Source"|^==PROF== ', re.MULTILINE)


def refuse_other_output(text: bytes) -> None:
    """Say what is wrong with a text that `ncu` wrote, but in which no table was found."""
    if found := _MESSAGE.search(text):
        said = found[1].decode(errors="replace")
        raise InputError(f"Nsight Compute wrote no metrics as CSV, and said: {said}")
    if _OTHER_PAGE.search(text):
        raise InputError(
            "it is Nsight Compute's output, but not its details or raw page as CSV; run ncu with "
            "--csv --page raw, and without --export"
        )


def _to_collect(columns: Iterable[str], metrics: Metrics) -> str:
    """The argument of `ncu --metrics` that would fill these columns."""
    listed = ",".join(name for column in columns for name in COUNTERS[column].collect)
    if (metrics[names.CAPABILITY] >= 12).any():
        listed = listed.replace(names.DRAM_READ, names.NEWER_DRAM_READ)
    return shlex.quote(listed)


def _lacking(columns: Iterable[str]) -> str:
    return ", ".join(f"{COUNTERS[column].collect[0]} (for {column})" for column in columns)


class _Reader:
    def __init__(self, pages: Sequence[Page], options: Options):
        self.options = options
        self.launches = [launch for page in pages for launch in page.launches.values()]
        self.notes = [note for page in pages for note in page.notes()]
        if not self.launches:
            raise InputError("; ".join(["it has a header but no launches", *self.notes[:1]]))
        count, start = len(self.launches), 0
        values: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(count, np.nan))
        for page in pages:
            for index, name, value in page.values(options.decimal):
                values[name][start + index] = value
            start += len(page.launches)
        self.metrics = Metrics(values, count)
        self.columns = {column: self.metrics.counter(column) for column in COUNTERS}

    def table(self) -> Table:
        rows = self._complete()
        self._check_ranges(rows)
        self.notes += self._clip_shares(rows)
        self.notes += self._note_on_rounding(rows)
        self.notes += self._note_on_absent_counters(rows)
        constants = {"op": "kernel", "cache": "cold", "timer": "kernel"}
        counters = {name: x[rows] for name, x in self.columns.items()}
        counters = {
            name: tidy(x) if _is_fraction(name) else x.round() for name, x in counters.items()
        }
        arrow = pa.table(
            {name: pa.repeat(word, len(rows)) for name, word in constants.items()}
            | {name: pa.array(x, from_pandas=True) for name, x in counters.items()}
        )
        if refused := first_refused(Table(arrow)):
            row, problem = refused
            # The reason begins with a column's name, and may compare it with `instructions`.
            blamed = re.findall(r"^\w+|\binstructions", problem)
            raise self._blame(rows[row], problem, *blamed)
        columns = {"op": arrow["op"]} | self._labels(rows)
        for name in arrow.column_names[1:]:
            whole = name in COUNTERS and name != "time_us" and name not in FRACTIONAL
            columns[name] = arrow[name].cast(pa.int64()) if whole else arrow[name]
        columns |= self._observations(rows)
        filled = {name: x for name, x in columns.items() if x.null_count < len(rows)}
        return Table(pa.table(filled), tuple(self.notes))

    def _blame(self, launch: int, problem: str, *columns: str) -> InputError:
        """An error that quotes the launch's cells from which these columns were worked out."""
        counters = [column for column in columns if column in COUNTERS]
        behind = [name for column in counters for name in self.metrics.behind(column, launch)]
        cells = ", ".join(str(self.launches[launch].cells[name]) for name in dict.fromkeys(behind))
        return InputError(f"{self.launches[launch]} has {cells}: {problem}")

    def _complete(self) -> np.ndarray:
        """The launches that have every counter that a row needs."""
        timed = self.options.need_time or self.options.skip_untimed
        absent = {name: np.isnan(self.columns[name]) for name in _NEEDED}
        absent["time_us"] &= timed
        if self.options.skip_untimed:
            absent["time_us"] |= self.columns["time_us"] == 0
        lost = np.any([*absent.values()], axis=0)
        if lost.any():
            first = int(lost.argmax())
            lacks = _lacking(name for name, rows in absent.items() if rows[first])
            if lost.all():
                raise InputError(
                    f"this Nsight Compute profile lacks {lacks}. Profile again with `ncu --csv "
                    f"--print-units base --metrics {_to_collect(_NEEDED, self.metrics)} PROGRAM`, "
                    "or for a sharper answer with `ncu --csv --page raw --set full PROGRAM`"
                )
            self.notes.append(
                f"skipped {lost.sum():,} of {len(lost):,} launches that lack a needed metric: "
                f"{self.launches[first]} lacks {lacks}"
            )
        return np.flatnonzero(~lost)

    def _check_ranges(self, rows: np.ndarray) -> None:
        time = self.columns["time_us"][rows]
        shared = self.columns["shared_bytes"][rows]
        problems = [
            (time == 0, "it took no time; --print-units base prints every digit", "time_us"),
            (time > _LONGEST_US, "no kernel runs that long", "time_us"),
            (shared > _MOST_SHARED_BYTES, "no GPU has that much for a block", "shared_bytes"),
        ]
        for bad, problem, column in problems:
            if bad.any():
                raise self._blame(rows[bad.argmax()], problem, column)
        for column, most in _MOST_PER_SECOND.items():
            if (bad := self.columns[column][rows] > most * 1e-6 * time).any():
                problem = f"no GPU gets through {column} at that rate"
                raise self._blame(rows[bad.argmax()], problem, column, "time_us")

    def _clip_shares(self, rows: np.ndarray) -> Iterator[str]:
        """Limit the shares to 100%, with a note for each that exceeded it.

        Real profiles do exceed it, as the two parts of a ratio may come from separate runs.
        """
        for name in SHARES:
            if len(over := rows[self.columns[name][rows] > 1]):
                problem = f"{name} is over 100% in {counted(len(over), 'row')}, and taken as 100%"
                yield str(self._blame(over[0], problem, name))
            self.columns[name] = np.minimum(self.columns[name], 1)
        self.columns["sector_use"][self.columns["sector_use"] == 0] = 1  # It loaded nothing.

    def _note_on_rounding(self, rows: np.ndarray) -> Iterator[str]:
        """The raw page has one unit for all launches, which may round the small ones away."""
        for launch in (self.launches[row] for row in rows):
            for name, cell in launch.cells.items():
                if _FEW_DIGITS.fullmatch(cell.text) and scale(name, cell.unit) != scale(name, ""):
                    yield f"{launch} has only {cell}; --print-units base prints every digit"
                    return

    def _note_on_absent_counters(self, rows: np.ndarray) -> Iterator[str]:
        absent = {name: np.isnan(x[rows]) for name, x in self.columns.items()}
        if lacking := [name for name, where in absent.items() if where.any()]:
            some = "" if all(absent[name].all() for name in lacking) else " in some launches"
            yield (
                f"nothing gives {', '.join(lacking)}{some}; for a sharper answer, add "
                f"--metrics {_to_collect(lacking, self.metrics)} to the ncu command"
            )

    def _labels(self, rows: np.ndarray) -> dict[str, pa.Array]:
        """Each row's `kernel` and `gpu`.

        The details page names no GPU. If its launches ran on different ones, each is described by
        its compute capability and its SMs, which keeps them apart.
        """
        chip = (names.CAPABILITY, names.MINOR_CAPABILITY, names.SM_COUNT)
        chips = zip(*(np.nan_to_num(self.metrics[name][rows]) for name in chip), strict=True)
        kinds = [
            f"CC {major:g}.{minor:g}" + (f" with {sms:g} SMs" if sms else "")
            for major, minor, sms in chips
        ]
        kinds = kinds if len(set(kinds)) > 1 else [""] * len(rows)
        launches = [self.launches[row] for row in rows]
        return {
            "kernel": _text(launch.kernel for launch in launches),
            "gpu": _text(x.device_name or kind for x, kind in zip(launches, kinds, strict=True)),
        }

    def _observations(self, rows: np.ndarray) -> dict[str, pa.Array]:
        memory_mhz = np.round(self.metrics[names.MEMORY_CLOCK][rows] / 1e6)
        return {
            "seen_id": _text(self.launches[row].labels.get("ID") for row in rows),
            "seen_device": _text(self.launches[row].labels.get("Device") for row in rows),
            "seen_memory_mhz": pa.array(memory_mhz, from_pandas=True),
        }


def _is_fraction(column: str) -> bool:
    return column in (*SHARES, "time_us")


def _text(cells: Iterable[str | None]) -> pa.Array:
    return pa.array([cell or None for cell in cells], pa.string())


def convert(pages: Sequence[Page], options: Options) -> Table:
    """One row for each launch. By default `ncu` empties the caches before it, so they are cold."""
    return _Reader(pages, options).table()
