"""PyTorch profiler traces: each GPU kernel joined to the operator that launched it."""

import bisect
import collections
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from diffperf.errors import InputError
from diffperf.measurements.readers import operators
from diffperf.measurements.readers.events import BROKEN, read_events
from diffperf.measurements.readers.operators import UNREADABLE, Call, Row
from diffperf.measurements.readers.sheet import columns_of
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.table import Table

_OPERATORS = ("cpu_op", "operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_COPIES = ("gpu_memcpy", "gpu_memset", "memcpy", "memset")
_COMMUNICATES = re.compile(r"all_?reduce|all_?gather|reduce_?scatter|cross_device", re.IGNORECASE)
_LATEST_US = 1e17
_DEEPEST_CALL = 64
"""How many enclosing operators are searched for the one that explains a kernel."""
_HOW_TO_RECORD = (
    "record it with torch.profiler.profile(activities=[ProfilerActivity.CPU, "
    "ProfilerActivity.CUDA], record_shapes=True)"
)


@dataclasses.dataclass(slots=True, eq=False)
class _Operator:
    call: Call
    start: float
    end: float
    collective: dict[str, Any] | None
    parent: "_Operator | None" = None

    def lineage(self, depth: int = _DEEPEST_CALL) -> Iterator["_Operator"]:
        """This operator, then those that enclose it."""
        yield self
        if self.parent and depth > 1:
            yield from self.parent.lineage(depth - 1)


@dataclasses.dataclass(slots=True, eq=False)
class _Kernel:
    name: str
    start: float
    duration: float
    device: str
    stream: str
    correlation: Any
    """The id that it shares with the call that launched it."""
    external: Any
    """The id that it shares with its operator."""
    arguments: dict[str, Any] | None
    """Kept only for collectives and copies, which describe themselves."""
    is_copy: bool


@dataclasses.dataclass(slots=True)
class Activity:
    """The GPU work of one operator call. Times are in microseconds."""

    name: str
    kernel: str
    """The name of its longest kernel."""
    row: Row | None
    """What it computes, in a table's columns; None if that is not understood."""
    start: float
    end: float
    duration: float
    """The sum over its kernels."""
    device: str
    stream: str

    @property
    def is_measurement(self) -> bool:
        """Whether its shape is known exactly and fits a table."""
        row = self.row
        return bool(row and row["op"] != "elementwise" and "backward" not in row and self.duration)


@dataclasses.dataclass(frozen=True)
class Trace:
    activities: list[Activity]
    """In the order in which they started."""
    gpus: dict[str, str]
    """The name of each device."""
    stack: str


def _text(value: object) -> str:
    """Text without the lone surrogates that JSON allows and nothing can print."""
    return str(value).encode(errors="replace").decode()


class _Events:
    """The events that matter, gathered in one pass."""

    def __init__(self) -> None:
        self.threads: dict[Any, list[_Operator]] = collections.defaultdict(list)
        self.by_external: dict[Any, _Operator] = {}
        self.launches: dict[Any, tuple[Any, float]] = {}
        self.graph_launches: set[Any] = set()
        self.kernels: list[_Kernel] = []
        self.count = self.malformed = 0
        self._shared: dict[str, Any] = {}

    def _share(self, value: Any) -> Any:
        """One copy of each distinct value: a long trace repeats a few of them."""
        return self._shared.setdefault(repr(value), value)

    def add(self, event: Any) -> None:
        self.malformed += event is BROKEN
        if not isinstance(event, dict) or event.get("ph") != "X":
            return
        self.count += 1
        category = str(event.get("cat")).lower()
        if category == "kernel" or category in (*_OPERATORS, *_LAUNCHES, *_COPIES):
            try:
                self._add(category, event, event.get("args") or {})
            except UNREADABLE:
                self.malformed += 1

    def _add(self, category: str, event: dict[str, Any], arguments: dict[str, Any]) -> None:
        name, start, duration = _text(event["name"]), float(event["ts"]), float(event["dur"])
        if not (abs(start) < _LATEST_US and 0 <= duration < _LATEST_US):
            raise ValueError("not a time")
        thread = (event.get("pid"), event.get("tid"))
        correlation = arguments.get("correlation")
        external = arguments.get("External id", arguments.get("external id"))
        hash((thread, correlation, external))  # They become keys, so a list must raise here.
        described = arguments if "Collective name" in arguments else None
        if category in _OPERATORS:
            shapes = arguments.get("Input Dims", arguments.get("Input dims"))
            call = Call(name, shapes, arguments.get("Input type"), arguments.get("Concrete Inputs"))
            operator = _Operator(self._share(call), start, start + duration, described)
            self.threads[thread].append(operator)
            self.by_external[external] = operator
        elif category in _LAUNCHES and "GraphLaunch" in name:
            self.graph_launches.add(correlation)
        elif category in _LAUNCHES:
            self.launches[correlation] = (thread, start)
        else:
            is_copy = category in _COPIES
            device = self._share(str(arguments.get("device", thread[0])))
            stream = self._share(str(arguments.get("stream", thread[1])))
            name, kept = self._share(name), arguments if is_copy else described
            self.kernels.append(
                _Kernel(name, start, duration, device, stream, correlation, external, kept, is_copy)
            )

    def nest(self) -> None:
        """Sort each thread's operators, and give each the one that encloses it."""
        for calls in self.threads.values():
            calls.sort(key=lambda operator: (operator.start, -operator.end))
            open_calls: list[_Operator] = []
            for operator in calls:
                while open_calls and open_calls[-1].end <= operator.start:
                    open_calls.pop()
                operator.parent = open_calls[-1] if open_calls else None
                open_calls.append(operator)

    def launcher(self, kernel: _Kernel) -> _Operator | None:
        """The innermost operator that was running when a kernel was launched."""
        if kernel.correlation in self.graph_launches:
            return None
        if kernel.correlation is not None and kernel.correlation in self.launches:
            thread, when = self.launches[kernel.correlation]
            calls = self.threads.get(thread, [])
            if before := bisect.bisect_right(calls, when, key=lambda operator: operator.start):
                running = (each for each in calls[before - 1].lineage() if when <= each.end)
                return next(running, None)
        # Some releases repeat the correlation here, so the times above come first.
        return self.by_external.get(kernel.external) if kernel.external else None


def _owner(launcher: _Operator) -> _Operator:
    """The operator that explains a kernel: a fused attention owns everything inside it."""
    fused = [each for each in launcher.lineage() if each.call.name in operators.FUSED_ATTENTIONS]
    return fused[-1] if fused else launcher


def _describe(owner: _Operator | None, kernels: list[_Kernel], rank: Any) -> Row | None:
    """The row for the kernels of one operator call, or None if they are not understood."""
    first, names = kernels[0], " ".join(kernel.name for kernel in kernels)
    if first.is_copy:
        size = (first.arguments or {})["bytes"]
        if "memset" in first.name.lower():
            return operators.moved(0, size)
        return operators.moved(size, size) if "DtoD" in first.name else None
    if first.arguments:
        return operators.collective(first.arguments, rank)
    if owner is None:
        return None
    if first.name.startswith(("nccl", "rccl")):
        described = (each.collective for each in owner.lineage() if each.collective)
        return operators.collective(next(described, {}), rank)
    if owner.call.name in operators.MATMULS:
        return operators.matmul(owner.call, names)
    if owner.call.name in operators.ATTENTIONS:
        return operators.attention(owner.call)
    if all(_is_streaming(kernel.name) for kernel in kernels):
        return operators.streaming(owner.call, names)
    return None


@functools.lru_cache(maxsize=4096)
def _is_streaming(name: str) -> bool:
    return bool(operators.STREAMING_KERNEL.search(name) and not _COMMUNICATES.search(name))


def _activities(events: _Events, rank: Any) -> list[Activity]:
    """Group the kernels by operator call and device. Copies and collectives stand alone."""
    events.nest()
    groups: dict[Any, list[_Kernel]] = collections.defaultdict(list)
    for kernel in sorted(events.kernels, key=lambda kernel: kernel.start):
        launcher = events.launcher(kernel)
        owner = launcher and _owner(launcher)
        alone = owner is None or kernel.is_copy or kernel.arguments
        groups[owner, kernel if alone else kernel.device].append(kernel)
    return [_activity(owner, kernels, rank) for (owner, _), kernels in groups.items()]


def _activity(owner: _Operator | None, kernels: list[_Kernel], rank: Any) -> Activity:
    try:
        row = _describe(owner, kernels, rank)
    except UNREADABLE:
        row = None
    first, longest = kernels[0], max(kernels, key=lambda kernel: kernel.duration).name
    name = owner.call.name if owner and not first.is_copy else longest
    end = max(kernel.start + kernel.duration for kernel in kernels)
    duration = sum(kernel.duration for kernel in kernels)
    return Activity(name, longest, row, first.start, end, duration, first.device, first.stream)


def _why_nothing(events: _Events) -> str:
    if not events.count:
        return (
            "it is JSON, but not a PyTorch profiler trace or a serving benchmark's result; save a "
            "table as CSV or Parquet"
        )
    if not events.kernels:
        return f"the trace has no GPU kernels; {_HOW_TO_RECORD}"
    total = sum(kernel.duration for kernel in events.kernels)
    graphed = sum(k.duration for k in events.kernels if k.correlation in events.graph_launches)
    cause = "the trace has no shapes for any matmul, attention or collective"
    if graphed > total / 2:
        cause += f": {graphed / total:.0%} of its GPU time ran in graphs, which hide the operators"
    return f"{cause}; {_HOW_TO_RECORD}, with CUDA graphs off"


def _gpu_names(metadata: dict[str, Any]) -> dict[str, str]:
    devices = metadata.get("deviceProperties")
    return {
        str(device.get("id", index)): _text(device["name"][:200])
        for index, device in enumerate(devices if isinstance(devices, list) else ())
        if isinstance(device, dict) and isinstance(device.get("name"), str)
    }


def read_trace(stream: IO[bytes]) -> tuple[Trace, tuple[str, ...]]:
    """A trace's GPU work, and notes for the user."""
    events, metadata = _Events(), dict[str, Any]()
    for event in read_events(stream, metadata):
        events.add(event)
    cluster = metadata.get("distributedInfo")
    activities = _activities(events, cluster.get("rank") if isinstance(cluster, dict) else None)
    if not any(activity.is_measurement for activity in activities):
        raise InputError(_why_nothing(events))
    cuda = metadata.get("cuda_runtime_version")
    stack = f"pytorch cuda {cuda // 1000}.{cuda % 1000 // 10}" if type(cuda) is int else "pytorch"
    notes = (f"skipped {counted(events.malformed, 'malformed event')}",) if events.malformed else ()
    return Trace(activities, _gpu_names(metadata), stack), notes


def largest_unknown(activities: list[Activity], count: int = 3) -> list[tuple[str, float]]:
    """The names that hold the most microseconds of what was not understood."""
    durations: dict[str, float] = collections.defaultdict(float)
    for activity in activities:
        if activity.row is None:
            durations[activity.name[:60]] += activity.duration
    return sorted(durations.items(), key=lambda item: -item[1])[:count]


def convert(stream: IO[bytes]) -> Table:
    """One row for each matmul, forward attention and collective."""
    trace, notes = read_trace(stream)
    measured = [activity for activity in trace.activities if activity.is_measurement]
    rows = [activity.row or {} for activity in measured]
    columns = columns_of(rows) | {
        # Inside a model, a kernel finds none of its weights in L2.
        "cache": [None if "gpus" in row else "cold" for row in rows],
        "timer": [None if "gpus" in row else "kernel" for row in rows],
        "time_us": [round(activity.duration, 6) for activity in measured],
        "gpu": [trace.gpus.get(activity.device) for activity in measured],
        "stack": [trace.stack] * len(rows),
        "operator": [activity.name for activity in measured],
        "kernel": [activity.kernel for activity in measured],
    }
    total = sum(activity.duration for activity in trace.activities)
    understood = sum(activity.duration for activity in trace.activities if activity.row)
    share = (
        f"the rows hold {sum(activity.duration for activity in measured) / total:.1%} of the "
        f"trace's GPU time; with elementwise and backward kernels, which only `diffperf replay` "
        f"uses, {understood / total:.1%} is understood"
    )
    if unknown := largest_unknown(trace.activities):
        share += f". The rest is mostly {', '.join(name for name, _ in unknown)}"
    if "stride" in columns:
        notes += ("some groups skip ranks (column stride); if they cross nodes, add gpus_per_node",)
    return Table(pa.table(columns), (*notes, share))
