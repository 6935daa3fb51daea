"""Reading the measured times of a home-made table, whether given as times or as FLOP/s."""

import numpy as np
import pyarrow as pa

from diffperf.errors import InputError, unknown
from diffperf.measurements.demand import demand
from diffperf.measurements.readers import vocabulary
from diffperf.measurements.readers.cells import Cells
from diffperf.measurements.readers.draft import Draft
from diffperf.measurements.readers.numbers import tidy
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.table import Table

_AGREEMENT = 0.02
"""Two time columns within this of each other are one time, rounded in two units."""
_SHORTEST_US, _LONGEST_US = 1e-12, 1e15
_MILLISECONDS = {unit: scale / 1e3 for unit, scale in vocabulary.MICROSECONDS.items()}
_RATE_UNITS = {
    f"{prefix}{unit}": factor
    for prefix, factor in vocabulary.FLOP_RATES.items()
    for unit in ("flops", "flop/s")
}


def read_times(draft: Draft, work: Table) -> list[int]:
    """Add `time_us` to the draft, if the sheet has times. Return the columns that it replaces."""
    cells = draft.cells
    if draft.options.time_column:
        found = _named_columns(cells, draft.options.time_column)
    else:
        found = cells.candidates("time") or cells.candidates("flop_rate")[:1]
    if not found:
        return []
    cells.used.update(found)
    header = _header_with_unit(cells, found[0])
    if scale := _rate_scale(cells, found[0], header):
        times, replaced = _from_rate(cells, found[0], scale, work), []
        masked = "attention" in work.labels("op")
        counting = ", counting only the FLOP that a causal mask leaves" if masked else ""
        draft.notes.append(f"worked out the times from column {header[:40]!r}{counting}")
    else:
        times, replaced = _merged_times(cells, found, header), found
        draft.origin["time_us"] = found[0]
        _note_choice(draft, found, header)
    if not np.isnan(times[work.serves]).all():
        draft.notes.append("a serve row's measured times are ttft_ms and tpot_ms, and no other")
    draft.columns["time_us"] = pa.array(times, mask=np.isnan(times))
    return replaced


def _named_columns(cells: Cells, name: str) -> list[int]:
    """The columns of that name, which may leave out a unit in brackets."""
    headers = [vocabulary.fold(header) for header in cells.sheet.names]
    for spellings in (headers, [header.partition(" (")[0] for header in headers]):
        if vocabulary.fold(name) in spellings:
            return [i for i, each in enumerate(spellings) if each == vocabulary.fold(name)]
    raise unknown("time column", name, (header[:40] for header in cells.sheet.names))


def _header_with_unit(cells: Cells, index: int) -> str:
    """A column's header, with its unit if a column of units calls every row a rate."""
    header, column = cells.sheet.names[index], cells.find("time_unit", first=True)
    if column is not None and not vocabulary.time_scale(header):
        units = cells.text(column).drop_null().unique()
        if len(units) == 1 and vocabulary.is_rate(units[0].as_py()):
            cells.used.add(column)
            return f"{header} ({units[0].as_py()})"
    return header


def _rate_scale(cells: Cells, index: int, header: str) -> float | None:
    """FLOP/s per unit of a column, or None if it holds times. Any other rate is an error."""
    meaning = cells.meanings[index]
    states_unit = vocabulary.is_rate(header, with_unit=True) or vocabulary.time_scale(header)
    if not states_unit and meaning.name != "time":
        scale = vocabulary.flop_rate(cells.options.time_unit or "")
    else:
        scale = meaning.scale if meaning.name == "flop_rate" else vocabulary.flop_rate(header)
    if not scale and vocabulary.is_rate(header):
        remedy = "" if states_unit else ", or state this one's unit with --time-unit TFLOPS"
        raise InputError(
            f"column {header[:40]!r} is a rate, and only one in GFLOP/s or TFLOP/s gives a time; "
            f"add a column time_us{remedy}"
        )
    return scale


def _from_rate(cells: Cells, index: int, scale: float, work: Table) -> np.ndarray:
    rate = cells.numbers(index, ~_failed_runs(cells, index), _RATE_UNITS, scale)
    flops = demand(work).flops
    problem = "this row counts no FLOP, so a rate gives it no time; add a time_us column"
    cells.refuse(~np.isnan(rate) & (flops == 0), index, problem)
    with np.errstate(all="ignore"):
        return _checked(cells, index, np.where(rate <= 0, -1, flops / rate * 1e6))


def _merged_times(cells: Cells, indices: list[int], first_header: str) -> np.ndarray:
    """The first column's microseconds. The others must agree with it, and fill its gaps."""
    times = _microseconds(cells, indices[0])
    for index in indices[1:]:
        other = _microseconds(cells, index)
        problem = f"disagrees with column {first_header[:40]!r}; choose one with --time-column"
        cells.refuse(np.abs(other - times) > _AGREEMENT * times, index, problem, quote=True)
        times = np.where(np.isnan(times), other, times)
    return times


def _note_choice(draft: Draft, found: list[int], header: str) -> None:
    """Say so if another column of times was passed over, or if `--time-unit` was overruled."""
    options, column = draft.options, f"column {header[:40]!r}"
    has_others = sum(meaning.name == "time" for meaning in draft.cells.meanings) > len(found)
    stated = vocabulary.time_scale(header)
    if has_others and not options.time_column:
        draft.notes.append(f"read the times from {column}; --time-column picks another")
    elif options.time_unit and stated and stated != _option_scale(options):
        draft.notes.append(f"{column} states its own unit, so --time-unit is not used")


def _option_scale(options: Options) -> float:
    """Microseconds per `--time-unit`, or NaN if that names no unit of time."""
    return vocabulary.MICROSECONDS.get(vocabulary.fold(options.time_unit or ""), np.nan)


def _microseconds(cells: Cells, index: int) -> np.ndarray:
    """The unit is the cell's own, or else the header's, a column of units', or the option's."""
    ran, header = ~_failed_runs(cells, index), cells.sheet.names[index]
    meaning = cells.meanings[index]
    stated = meaning.scale if meaning.name == "time" else vocabulary.time_scale(header)
    scale: float | np.ndarray = stated or _option_scale(cells.options)
    if not stated and (units := cells.find("time_unit")) is not None:
        cells.used.add(units)
        by_row = cells.words(units, vocabulary.microseconds, ran, pa.float64())
        scale = by_row.fill_null(scale).to_numpy()
    times = cells.numbers(index, ran, vocabulary.MICROSECONDS, scale)
    if (np.isnan(times) & cells.filled(index) & ran).any():
        rate = "" if meaning.name == "time" else ", or if it is a rate, with --time-unit TFLOPS"
        raise InputError(
            f"column {header[:40]!r} has no unit; if it is a time, say so with --time-unit us "
            f"(or ms, s, ns){rate}"
        )
    return _checked(cells, index, times)


def _failed_runs(cells: Cells, index: int) -> np.ndarray:
    """The rows with a word such as `OOM` for a time. They are an error without `skip_untimed`."""
    failed = cells.worded(index)
    if not cells.options.skip_untimed:
        problem = "is not a number; correct it, or leave such rows out with --skip-untimed"
        cells.refuse(failed, index, problem, quote=True)
    return failed


def _checked(cells: Cells, index: int, times: np.ndarray) -> np.ndarray:
    if cells.options.skip_untimed:  # Benchmarks write 0 or -1 for a run that failed.
        times = np.where(times > 0, times, np.nan)
    elif cells.options.need_time:
        cells.refuse_short(index, np.ones(len(times), bool))
    problem = "is not positive; correct it, or leave such rows out with --skip-untimed"
    cells.refuse(times <= 0, index, problem, quote=True)
    out_of_range = (times < _SHORTEST_US) | (times > _LONGEST_US)
    cells.refuse(out_of_range, index, "is out of range", quote=True)
    return tidy(times)


def read_latencies(draft: Draft, serves: np.ndarray) -> None:
    """Add `ttft_ms` and `tpot_ms` to the draft, if any row is a server's and the sheet has them."""
    if not serves.any():
        return
    cells, skip_untimed = draft.cells, draft.options.skip_untimed
    for name in vocabulary.LATENCIES:
        if (index := cells.find(name)) is None:
            continue
        scale = cells.meanings[index].scale or _option_scale(draft.options) / 1e3
        ran = serves & ~cells.worded(index) if skip_untimed else serves
        times = cells.numbers(index, ran, _MILLISECONDS, scale)
        problem = "has no unit; put one in the header, or pass --time-unit ms"
        cells.refuse(np.isnan(times) & cells.filled(index) & ran, index, problem, quote=True)
        if skip_untimed:
            times = np.where(times > 0, times, np.nan)
        cells.refuse(times <= 0, index, "is not positive", quote=True)
        draft.keep(name, index, pa.array(times, mask=np.isnan(times)))


def refuse_or_skip_untimed(draft: Draft, table: Table) -> Table:
    """Apply the options `need_time` and `skip_untimed` to the draft's finished table."""
    need_time, skip = draft.options.need_time, draft.options.skip_untimed
    has_times = "time_us" in draft.columns or "tpot_ms" in draft.columns
    lacks_tpot = table.serves.any() and "tpot_ms" not in draft.columns
    if need_time and lacks_tpot and not (skip and has_times):
        raise draft.missing_column("it has no measured time per output token; add tpot_ms")
    if need_time and not has_times:
        raise draft.missing_column(
            "it has no measured time; add a column such as time_us, time_ms or tflops, or "
            "name one with --time-column and, if it states no unit, say whether it is a time "
            "or a rate with --time-unit ms or --time-unit TFLOPS"
        )
    untimed = np.isnan(table.time)
    if not (has_times and (need_time or skip) and untimed.any()):
        return table
    if not skip or untimed.all():
        remedy = "" if untimed.all() else ", or leave such rows out with --skip-untimed"
        column = draft.origin.get("tpot_ms" if table.serves[untimed.argmax()] else "time_us")
        draft.cells.refuse(untimed, column, f"there is no time; fill it in{remedy}")
    note = f"skipped {counted(untimed.sum(), 'row')} without a time"
    return Table(table.arrow.filter(~untimed), (*table.notes, note))
