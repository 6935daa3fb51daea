"""A simulated timeline in the Chrome trace format, which Perfetto and chrome://tracing open."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from diffperf.errors import InputError
from diffperf.files import PathLike, write_text
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import Kernel
from diffperf.program import NESTED
from diffperf.report.inside import Inside, look_inside
from diffperf.sim.timeline import ProgramResult, Schedule

FORMAT_VERSION = 1
MAX_EVENTS = 50_000
"""Beyond this, only the first few repeats of each op are drawn in full."""

_NANOSECONDS = 1e9

Slice = tuple[str, str, int, int]
"""A track, a name, and a start and an end in nanoseconds."""


class _Lane(NamedTuple):
    """One row of the trace. A stream has as many as its slices need in order to nest."""

    number: int
    open_ends: list[int]
    """The ends of the slices that have begun and not ended, the innermost last."""

    def takes(self, start: int, end: int) -> bool:
        """Close the slices that have ended by `start`, and say if a new one nests in the rest."""
        while self.open_ends and self.open_ends[-1] <= start:
            self.open_ends.pop()
        return not self.open_ends or end <= self.open_ends[-1]


def save_trace(
    result: ProgramResult | Kernel, path: PathLike, hardware: Hardware | None = None
) -> None:
    """Write a simulated program or model step as a Chrome trace, with a track for each stream.

    Given a kernel and `hardware` instead, it shows the engines of the busiest SM.
    """
    if hardware is None:
        document = chrome_trace(result)
    else:
        document = _engine_trace(look_inside(hardware, result))  # type: ignore[arg-type]
    write_text(path, json.dumps(document, separators=(",", ":")) + "\n")


def _engine_trace(inside: Inside) -> dict[str, Any]:
    """A track for each engine, below one for the whole kernel with what its time goes to."""

    def span(lane: int, name: str, start: float, end: float, /, **details: Any) -> dict[str, Any]:
        first, last = (round(x / inside.clock * _NANOSECONDS) for x in (start, end))
        times = _times(first, last)
        return {"ph": "X", "name": name, "pid": 1, "tid": lane, **times, "args": details}

    result, lanes = inside.result, {"kernel": 1}
    shares = {cause: round(float(x / result.cycles), 4) for cause, x in result.stalls.items() if x}
    events = [span(1, inside.title, 0, float(result.time) * inside.clock, **shares)]
    events[0]["args"]["note"] = inside.caption
    for slot, wave, member, step, start, released, end in inside.events:
        if released > start:
            lane = lanes.setdefault(slot.engine, len(lanes) + 1)
            place = {"wave": wave, "turn": member} | ({} if step is None else {"step": step})
            cycles = {"held_cycles": round(released - start), "delay_cycles": round(end - released)}
            times = (inside.start + start, inside.start + released)
            events.append(span(lane, slot.name, *times, **place, **cycles))
    part = "" if inside.complete else f", its first {len(inside.events):,} slots"
    names = [_metadata("thread_name", lane, name) for name, lane in lanes.items()]
    return _document([_metadata("process_name", 0, f"The busiest SM{part}"), *names, *events])


def _document(events: list[dict[str, Any]]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "displayTimeUnit": "ns", "traceEvents": events}


def chrome_trace(result: ProgramResult | Kernel) -> dict[str, Any]:
    """The trace as a JSON document."""
    if not isinstance(result, ProgramResult):
        raise InputError(
            "only a program or a model step has a timeline; wrap kernels in dp.Program, or see "
            "inside one with save_trace(kernel, path, hardware)"
        )
    if np.ndim(result.time):
        raise InputError(f"a trace shows one run, but this result has shape {result.time.shape}")
    if not np.isfinite(result.time):
        raise InputError("the simulated time is not finite, so there is no timeline to draw")
    schedule = jax.tree.map(lambda x: np.asarray(x, float).tolist(), result.schedule)
    outermost = len(schedule.blocks) - 1
    shown = MAX_EVENTS
    while shown > 1 and _count(schedule, shown) > MAX_EVENTS:
        shown //= 2

    events: list[dict[str, Any]] = [_metadata("process_name", 0, "GPU")]
    lanes: dict[str, list[_Lane]] = {}
    slices = _slices(schedule, outermost, 0.0, 1.0, math.inf, shown)
    # Of slices that start together, the longest goes first, since it holds the others.
    for stream, name, start, end in sorted(slices, key=lambda item: (item[2], -item[3])):
        own = lanes.setdefault(stream, [])
        lane = next((each for each in own if each.takes(start, end)), None)
        if lane is None:
            lane = _Lane(1 + sum(map(len, lanes.values())), [])
            own.append(lane)
            events.append(_metadata("thread_name", lane.number, stream))
        lane.open_ends.append(end)
        place = {"cat": stream, "pid": 1, "tid": lane.number}
        events.append({"ph": "X", "name": name, **place, **_times(start, end)})
    return _document(events)


def _metadata(kind: str, lane: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": lane, "args": {"name": name}}


def _times(start: int, end: int) -> dict[str, float]:
    """Nanoseconds as the format's start and duration, which are in microseconds."""
    return {"ts": start / 1e3, "dur": (end - start) / 1e3}


def _count(schedule: Schedule, shown: int) -> int:
    """The events in a trace that draws `shown` repeats of each nested block."""
    counts: list[int] = []
    for block, repeats in zip(schedule.blocks, schedule.repeat, strict=True):
        count = len(block.sources)
        for (table, row), remote, repeat in zip(block.sources, block.remote, repeats, strict=True):
            if table == NESTED and not remote:
                count += min(math.ceil(repeat), shown) * (1 + counts[row])
        counts.append(count)
    return counts[-1]


def _slices(
    schedule: Any, number: int, offset: float, scale: float, limit: float, shown: int
) -> Iterator[Slice]:
    """The slices of one run of block `number`, with `shown` repeats of each block nested in it.

    The run starts at `offset`, is `scale` times slower than it would be alone, and is cut off at
    `limit`. Times are in seconds, and the schedule holds lists of floats.
    """
    block = schedule.blocks[number]
    for index, (table, row) in enumerate(block.sources):
        name, stream = block.names[index], block.streams[index]
        repeat = schedule.repeat[number][index]
        start = offset + scale * schedule.start[number][index]
        end = offset + scale * schedule.end[number][index]
        if repeat == 0 or not start < min(end, limit):
            continue
        if block.remote[index]:
            stream = "bubble"
        if table != NESTED or block.remote[index]:
            yield _slice(stream, name, repeat, start, min(end, limit))
            continue
        each, alone = (end - start) / repeat, max(schedule.end[row])
        end = min(end, limit)
        for turn in range(min(math.ceil(repeat), shown)):
            begin = start + turn * each
            stop = min(begin + each, end)
            if begin < stop and alone > 0:
                yield _slice(stream, name, 1, begin, stop)
                yield from _slices(schedule, row, begin, each / alone, stop, shown)
        if start + shown * each < end and repeat > shown:
            yield _slice(stream, name, repeat - shown, start + shown * each, end)


def _slice(stream: str, name: str, repeat: float, start: float, end: float) -> Slice:
    label = name if repeat == 1 else f"{name} x{repeat:.4g}"
    return stream, label, round(start * _NANOSECONDS), round(end * _NANOSECONDS)
