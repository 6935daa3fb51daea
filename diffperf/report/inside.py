"""Every run of every slot on a kernel's busiest SM, for traces and plots.

`sim/pipeline.py` steps a few iterations and extrapolates. This module steps them all, in plain
Python, and keeps each as an `Event`.

The times are those of the slots alone. The resources that slots share (issue slots, shared memory,
L2 and DRAM) and the power limit can make the kernel take longer. `Inside.caption` says by how much.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from diffperf.errors import InputError
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import Kernel, at_its_clock
from diffperf.sim import engine, pipeline
from diffperf.sim.pipeline import Counts, Topology
from diffperf.sim.result import Result
from diffperf.sim.slots import Timing, Wiring
from diffperf.sim.stages import run_stage
from diffperf.simulation import simulate

MOST_EVENTS = 50_000
_NEARLY_ALL = 0.95
"""Slots that take this share of a kernel's time are said to account for it."""
_SHARED = {"issue": "issue slots", "shared": "shared memory", "l2": "L2", "dram": "DRAM"}


class Event(NamedTuple):
    """One run of a slot, in cycles from the launch of the first block."""

    slot: Wiring
    wave: int
    member: int
    """Which of the blocks and warp groups that take turns."""
    step: int | None
    """The iteration, for a slot of the loop."""
    start: float
    released: float
    """When its engine is free again."""
    end: float
    """When its result can be used."""


@dataclasses.dataclass(frozen=True)
class Inside:
    """A kernel's main launch on its busiest SM."""

    title: str
    result: Result
    clock: float
    """The SMs' clock in Hz, without the power limit."""
    start: float
    """The cycles before the first block is launched."""
    events: list[Event]
    complete: bool
    """False if there were more than `MOST_EVENTS`, so that only the first are listed."""
    stepped: float
    """The cycles from the launch of the first block to the end of the last slot."""

    @property
    def caption(self) -> str:
        """How the slots' time compares with the kernel's."""
        share = (self.start + self.stepped) / (float(self.result.time) * self.clock)
        if share > 1 / _NEARLY_ALL:
            return (
                f"The slots are drawn as modelled. The kernel takes {1 / share:.0%} of their time."
            )
        if share > _NEARLY_ALL:
            return "The slots account for the kernel's time."
        used = {name: self.result.counters[f"{key}_utilisation"] for key, name in _SHARED.items()}
        busiest = max(used, key=lambda name: float(used[name]))
        return (
            f"The slots alone take {share:.0%} of the kernel's time. The rest is the power limit, "
            f"other launches and what slots share, such as {busiest} ({used[busiest]:.0%} in use)."
        )


def look_inside(hardware: Hardware, kernel: Kernel) -> Inside:
    """Simulate one kernel, and list what its busiest SM does."""
    if not isinstance(kernel, Kernel):
        raise InputError(f"only a kernel runs on an SM's engines, not a {type(kernel).__name__}")
    result = jax.device_get(simulate(hardware, kernel))
    if np.ndim(result.time):
        raise InputError(f"a trace shows one run, but this one has shape {result.time.shape}")
    launch, *numbers = run_stage(_lowered, (kernel, hardware))
    timings, counts, busiest, start, clock, stepped = jax.tree.map(float, numbers)
    events = _events(
        engine.topology_of(launch), timings, counts, busiest, float(launch.warp_groups)
    )
    listed = list(itertools.islice(events, MOST_EVENTS))
    title = f"{type(kernel).__name__} on {hardware.name}"
    return Inside(title, result, clock, start, listed, next(events, None) is None, stepped)


def _lowered(rows: tuple[Kernel, Hardware], _: tuple[()]) -> tuple[Any, ...]:
    hw = at_its_clock(*rows)
    launch = rows[0].run(hw, False).main
    lowered = engine.lower(hw, launch, False)
    timings, counts = lowered.schedule[:2]
    stepped = pipeline.run(lowered.topology, timings, counts)
    return (
        launch,
        timings,
        counts,
        lowered.busiest,
        lowered.setup + lowered.start,
        hw.sm.clock,
        stepped,
    )


def _whole(count: float) -> int:
    """The nearest whole number, and at least 1."""
    return max(math.floor(count + 0.5), 1)


def _events(
    topology: Topology, timings: dict[str, Timing], counts: Counts, blocks: float, groups: float
) -> Iterator[Event]:
    """The events of an SM that runs `blocks` blocks of `groups` warp groups, in order of issue.

    Counts that are averages are rounded.
    """
    clocks: dict[str, float] = defaultdict(float)  # When each engine is next free.
    ends: dict[tuple[int, str, int | None], float] = {}  # In this wave, by member, slot and step.
    # By member, from the wave before: when its loop ended, and when its block made room.
    drained: dict[int, float] = defaultdict(float)
    free: dict[int, float] = defaultdict(float)

    def serve(slot: Wiring, wave: int, step: int | None, gates: Sequence[float]) -> Iterator[Event]:
        """Run a slot once for each member, none before its time in `gates`."""
        hold, wait = timings[slot.name]
        needs = [(name, step) for name in slot.after]
        if step is not None:
            needs += [(name, step - 1) for name in slot.after_previous]
            needs += [(name, step - _whole(counts.stages)) for name in slot.refills]
        for member, gate in enumerate(gates):
            start = max(clocks[slot.engine], gate, *(ends.get((member, *x), 0) for x in needs))
            clocks[slot.engine] = start + hold
            ends[member, slot.name, step] = start + hold + wait
            yield Event(slot, wave, member, step, start, start + hold, start + hold + wait)

    def last_of(slots: Sequence[Wiring], step: int | None, floor: Sequence[float]) -> list[float]:
        """For each member, when the last of these slots ends, or its `floor` if that is later."""
        return [
            max([least, *(ends[member, slot.name, step] for slot in slots)])
            for member, least in enumerate(floor)
        ]

    left, waves, steps = _whole(blocks), _whole(counts.waves), _whole(counts.steps)
    for wave in range(waves):
        resident = math.ceil(left / (waves - wave))
        left -= resident
        members = range(_whole(resident * groups))
        ends.clear()
        room = [free[member] for member in members]
        for slot in topology.prologue:
            yield from serve(slot, wave, None, room)
        begun = last_of(topology.prologue, None, room)
        gates = {slot.name: begun for slot in topology.loop}
        for slot in (each for each in topology.loop if each.refills):
            gates[slot.name] = last_of(topology.prologue[:1], None, room)
            if counts.persistent:
                lead = float(pipeline.lead(slot, timings, counts))
                gates[slot.name] = [drained[member] - lead for member in members]
        for step, slot in itertools.product(range(steps), topology.loop):
            yield from serve(slot, wave, step, gates[slot.name])
        looped = last_of(topology.loop, steps - 1, begun)
        for slot in topology.epilogue:
            yield from serve(slot, wave, None, looped)
        blocking = [slot for slot in topology.epilogue if slot.engine != "store"]
        drained.update(enumerate(looped))
        free.update(enumerate(last_of(blocking, None, looped)))
