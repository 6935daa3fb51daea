"""The program that a trace gives: its FLOPs, its memory, and its time op by op."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np

from diffperf.errors import InputError
from diffperf.program import NESTED, Op, Program
from diffperf.sim.timeline import ProgramResult, Schedule


class OpTime(NamedTuple):
    """A row of `TracedProgram.breakdown`."""

    name: str
    calls: int
    time: float
    """Seconds in all of the calls."""
    share: float
    """That time as a share of the program's."""


class TracedProgram(Program):
    """The program that `trace` makes."""

    matmul_flops: float = eqx.field(static=True)
    """The FLOPs of products, convolutions and attention on one GPU, with no saving for masks."""
    memory_bytes: float = eqx.field(static=True)
    """The most memory in use at once, with `argument_bytes`."""
    argument_bytes: float = eqx.field(static=True)
    """The bytes of the weights, the inputs and any state that exists before the program runs."""
    uncosted: tuple[str, ...] = eqx.field(static=True)
    """What could not be costed in full, each with what was assumed instead and its share."""

    def __init__(
        self,
        ops: Sequence[Op],
        *,
        cuda_graph: bool,
        matmul_flops: float,
        memory_bytes: float,
        argument_bytes: float,
        uncosted: Sequence[str],
    ):
        super().__init__(ops, cuda_graph=cuda_graph)
        self.matmul_flops, self.uncosted = matmul_flops, tuple(uncosted)
        self.memory_bytes, self.argument_bytes = memory_bytes, argument_bytes

    def breakdown(self, result: ProgramResult) -> list[OpTime]:
        """The time of each op in `result = simulate(hardware, self)`, the longest first.

        Scans and repeated layers are opened up, and ops of the same name share a row.
        """
        if not isinstance(result, ProgramResult) or result.schedule.blocks != self.blocks:
            raise InputError("breakdown needs the result of dp.simulate(hardware, this program)")
        if np.ndim(result.time):
            raise InputError(f"a breakdown is of one run, but the result is {result.time.shape}")
        calls: dict[str, float] = defaultdict(float)
        times: dict[str, float] = defaultdict(float)
        kernels = list(_kernels(result.schedule, -1, 1.0, 1.0))
        # A first or last layer that lies outside the repeat joins the rows of the others.
        layers = {
            name: re.escape(name).replace(r"\*", r"\d+") for name, *_ in kernels if "*" in name
        }
        for own, count, time in kernels:
            name = next((each for each in layers if re.fullmatch(layers[each], own)), own)
            calls[name] += count
            times[name] += time
        total = float(result.time)
        rows = [OpTime(name, round(calls[name]), t, t / total) for name, t in times.items()]
        return sorted(rows, key=lambda row: -row.time)


def _kernels(
    schedule: Schedule, number: int, runs: float, scale: float
) -> Iterator[tuple[str, float, float]]:
    """The name, calls and seconds of each kernel in a block, whose `runs` runs together take
    `scale` times as long as one does alone."""
    block = schedule.blocks[number]
    times = np.asarray(schedule.end[number], float) - np.asarray(schedule.start[number], float)
    repeats = np.asarray(schedule.repeat[number], float)
    for name, (table, row), repeat, time in zip(
        block.names, block.sources, repeats.tolist(), times.tolist(), strict=True
    ):
        if table != NESTED:
            yield name, runs * repeat, scale * time
        elif alone := float(np.max(np.asarray(schedule.end[row]))):
            yield from _kernels(schedule, row, runs * repeat, scale * time / alone)
