"""A PyTorch profiler trace as a program, to be run on any hardware."""

import collections
import dataclasses
import functools
from typing import Any

from diffperf.dtypes import canonical_dtype
from diffperf.files import PathLike
from diffperf.kernels.base import Kernel
from diffperf.measurements.readers import kineto
from diffperf.measurements.readers.kineto import Activity
from diffperf.measurements.readers.source import open_source
from diffperf.measurements.table import LAYOUTS
from diffperf.program import Op, Pause, Program
from diffperf.sim.collective import COLLECTIVES, Collective
from diffperf.workload import Workload

_SECONDS_PER_US = 1e-6


@dataclasses.dataclass(frozen=True)
class Replay:
    """One GPU's work in a trace. `simulate(hardware, replay.program)` runs it."""

    program: Program
    """The kernels back to back, as under a CUDA graph. One that is not understood is a pause
    of its measured length."""
    activities: list[Activity]
    """What was measured for each of the program's ops."""
    gpu: str
    """The GPU on which it was recorded."""
    notes: tuple[str, ...]

    @property
    def understood(self) -> float:
        """The share of the measured GPU time that is simulated."""
        known = sum(activity.duration for activity in self.activities if activity.row)
        return known / sum(activity.duration for activity in self.activities)

    @property
    def span(self) -> float:
        """Measured seconds from the start of the first kernel to the end of the last."""
        end = max(activity.end for activity in self.activities)
        return (end - self.activities[0].start) * _SECONDS_PER_US

    @property
    def busy(self) -> float:
        """Measured seconds in which some kernel ran. The rest of `span` waited for the host."""
        total, reached = 0.0, self.activities[0].start
        for activity in self.activities:
            end = activity.start + activity.duration
            total += max(end - max(activity.start, reached), 0)
            reached = max(reached, end)
        return total * _SECONDS_PER_US


def _workload(items: tuple[tuple[str, Any], ...], dtype: str | None) -> Workload:
    row = dict(items)
    op = row.pop("op")
    if op in COLLECTIVES:
        return Collective(op, **{name: value for name, value in row.items() if value is not None})
    if dtype and "dtype" in row:
        row["dtype"] = dtype
    kernel = LAYOUTS[op].build(row)
    assert isinstance(kernel, Kernel)
    return kernel.in_model()


def _waits(activities: list[Activity]) -> list[tuple[int, ...]]:
    """For each activity, those on other streams that it may have been waiting for.

    A trace does not record dependencies. An activity is taken to wait for the last one on
    another stream that ended while its own stream stood idle.
    """
    streams: dict[str, list[int]] = collections.defaultdict(list)
    waits = []
    for index, activity in enumerate(activities):
        own = streams[activity.stream]
        idle_from = activities[own[-1]].end if own else -float("inf")
        after = []
        for others in streams.values():
            # One stream runs one kernel at a time, so only its latest can still be running.
            ended = [other for other in others[-2:] if activities[other].end <= activity.start]
            if others is not own and ended and activities[ended[-1]].end >= idle_from:
                after.append(ended[-1])
        waits.append(tuple(after))
        own.append(index)
    return waits


def replay(path: PathLike, *, dtype: str | None = None) -> Replay:
    """Read a PyTorch profiler trace, recorded with shapes, as a program.

    `dtype` runs every matmul and attention in another precision. If the trace holds several
    GPUs, the busiest is replayed.
    """
    dtype = dtype and canonical_dtype(dtype)
    with open_source(path) as stream:
        trace, notes = kineto.read_trace(stream)
    load: dict[str, float] = collections.defaultdict(float)
    for activity in trace.activities:
        load[activity.device] += activity.duration
    device = max(load, key=load.__getitem__)
    if len(load) > 1:
        notes += (f"the trace holds {len(load)} GPUs; replaying device {device}, the busiest",)
    activities = [activity for activity in trace.activities if activity.device == device]

    of_row = functools.cache(functools.partial(_workload, dtype=dtype))

    def work(activity: Activity) -> Workload:
        if activity.row:
            return of_row(tuple(activity.row.items()))
        return Pause(activity.duration * _SECONDS_PER_US)

    ops = [
        Op(work(each), name=each.name, stream=f"stream {each.stream}", after=after)
        for each, after in zip(activities, _waits(activities), strict=True)
    ]
    return Replay(Program(ops), activities, trace.gpus.get(device, "an unnamed GPU"), notes)
