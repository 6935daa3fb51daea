"""Where the time of a simulated step goes, op by op."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from diffperf.program import NESTED
from diffperf.sim.timeline import Schedule


class Tally(NamedTuple):
    name: str
    stream: str
    runs: float
    seconds: float
    """The time for which it runs, alone or beside other ops."""


def tally(schedule: Schedule) -> list[Tally]:
    """The ops that this GPU runs, summed by name, the longest first."""
    blocks = schedule.blocks
    visits = np.zeros(len(blocks))  # How often each block runs.
    visits[-1] = 1
    totals: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for number in reversed(range(len(blocks))):
        block = blocks[number]
        runs = visits[number] * np.asarray(schedule.repeat[number]) * ~np.array(block.remote)
        seconds = visits[number] * np.asarray(schedule.end[number] - schedule.start[number])
        for op, (table, row) in enumerate(block.sources):
            if table == NESTED:
                visits[row] += runs[op]
            elif runs[op] * seconds[op] > 0:
                totals[block.names[op], block.streams[op]] += runs[op], seconds[op]
    return sorted((Tally(*key, *x.tolist()) for key, x in totals.items()), key=lambda x: -x.seconds)
