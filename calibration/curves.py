"""The microbenchmarks of github.com/RRZE-HPC/gpu-benches (commit 1038c5d), as `TileKernel`s.

Each function takes one GPU's rows of one table, and gives its curves. A measured latency or rate
becomes the time of the whole kernel.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import pyarrow.csv

import diffperf as dp

_CARDS: dict[str, tuple[str, dict[str, Any]]] = {
    "a100_80": ("a100", {}),
    "gh200": ("h100", {"dram.bandwidth": "4023 GB/s", "l2.capacity": "60 MiB"}),
    "l40": ("l40s", {"sm.clock": "2490 MHz"}),
    "v100": ("v100", {"sm.clock": "1380 MHz"}),
    "a40": ("a10", {"sm.count": 84, "sm.clock": "1740 MHz", "dram.bandwidth": "696 GB/s"}),
    "h100_pcie": ("h100-pcie", {}),
}
"""Each card's nearest catalogue entry, and what differs."""
_CONSTANT_DATA = {"power.tdp": "10 kW", "launch.replay": "20 ns"}
"""These kernels move constant data and never throttle, and a graph holds thousands of them."""

_KIB = 1024
_WORD, _LINE = 8, 64
"""The bytes of an array's element, and of one hop of the pointer chase."""
_LAPS = 200
"""Passes over a buffer: enough that the launch and the first, cold pass do not count."""
_STREAMED = 2**28
"""The elements that a streaming kernel goes through."""
_ARRAYS = {"read": (1, 0), "init": (0, 1), "write": (0, 1), "triad": (3, 1)}
"""How many arrays a streaming kernel reads and writes, where that is not one of each."""

Rows = dict[str, np.ndarray]
Described = tuple[dp.TileKernel, np.ndarray, np.ndarray]
"""The `kernel`, `seconds` and `naive` of a `Curve`."""


class Curve(NamedTuple):
    """One benchmark on one card. The kernel's sizes and the times have an entry for each point."""

    card: str
    table: str
    kernel: dp.TileKernel
    seconds: np.ndarray
    naive: np.ndarray
    """Seconds at the peak rate, or the plain latency, of the first level that holds the data."""


def hardware_of(card: str) -> dp.Hardware:
    name, changes = _CARDS[card]
    return dp.load_hardware(name).replace(changes | _CONSTANT_DATA)


def _kernel(loaded: Any, stored: Any, steps: Any, blocks: Any, **launch: Any) -> dp.TileKernel:
    """A kernel whose every step loads and stores these bytes, and computes nothing."""
    if not np.any(loaded):
        loop = [dp.Slot("store", "store", stored)]
    else:
        loop = [
            dp.Slot("load", "copy", loaded, refills="use"),
            dp.Slot("use", "issue", after="load"),
            dp.Slot("store", "store", stored, after="use"),
        ]
    return dp.TileKernel(loop, steps, blocks, **launch)


def _level(hw: dp.Hardware, size: Any, through_l1: bool, values: list[Any]) -> np.ndarray:
    """Of the `values` for L1, L2 and DRAM, that of the first level that holds `size` bytes."""
    fits = [through_l1 & (size <= hw.sm.shared_capacity + hw.sm.l1_reserve), size <= hw.l2.capacity]
    return np.select(np.broadcast_arrays(*fits), np.array(values[:2]), float(values[2]))


def _peak(hw: dp.Hardware, size: Any, through_l1: bool = False) -> np.ndarray:
    """The bytes a second of the first level that holds `size` bytes."""
    l1, l2 = hw.sm.shared_bandwidth * hw.sm.l1_ratio * hw.sm.count, hw.l2.bandwidth
    return _level(hw, size, through_l1, [l1 * hw.sm.clock, l2 * hw.sm.clock, hw.dram.bandwidth])


def _latency(hw: dp.Hardware, rows: Rows) -> Iterator[Described]:
    """One thread chases pointers through a buffer."""
    size = rows["footprint_kib"] * _KIB
    hops = _LAPS * np.maximum(size / _LINE, 1000)
    kernel = _kernel(_LINE, 0, hops, 1, threads=32, footprint=size, block_footprint=size)
    hit = hw.sm.shared_latency + hw.l2.latency
    plain = _level(hw, size, True, [hw.sm.shared_latency, hit, hit + hw.dram.latency * hw.sm.clock])
    yield kernel, hops * rows["cycles"] / float(hw.sm.clock), hops * plain / float(hw.sm.clock)


def _cache_bandwidth(hw: dp.Hardware, rows: Rows) -> Iterator[Described]:
    step = 32 * _KIB
    for test in np.unique(rows["test"]):
        size, rate = (rows[name][rows["test"] == test] for name in ("footprint_kib", "gb_s"))
        size, launch = size * _KIB, {"threads": 1024, "stages": 4}
        if test == "l1":  # Every SM goes through one buffer, in step with the others.
            steps, blocks = _LAPS * np.maximum(size / step, 100), float(hw.sm.count)
            launch |= {"block_footprint": size, "reuse_distance": np.minimum(size, 2**20)}
        else:  # Each block reads one piece of the buffer.
            steps, blocks = 512 * _KIB / step, 200_000
        moved = step * steps * blocks
        naive = moved / _peak(hw, np.minimum(size, 2**20) if test == "l1" else size, test == "l1")
        yield _kernel(step, 0, steps, blocks, footprint=size, **launch), moved / rate / 1e9, naive


def _stream(
    hw: dp.Hardware, name: str, rows: Rows, rate: np.ndarray, array: Any, elements: Any = _STREAMED
) -> Described:
    """Each thread takes one element of each array. Shared memory limits the resident blocks."""
    (read, written), threads = _ARRAYS.get(name, (1, 1)), rows["block_threads"]
    reserved = float(hw.sm.shared_capacity) / rows.get("blocks_per_sm", np.inf) - 2 * _KIB
    kernel = _kernel(
        read * _WORD * threads,
        written * _WORD * threads,
        1,
        elements / threads,
        threads=threads,
        shared_bytes=np.maximum(reserved, 0),
        footprint=read * array,
        written_footprint=written * array,
    )
    moved = (read + written) * _WORD * elements
    return kernel, moved / rate / 1e9, moved / _peak(hw, (read + written) * array + 0 * rate)


def _only(rows: Rows, name: str, value: str) -> Rows:
    return {key: column[rows[name] == value] for key, column in rows.items()}


def _stream_occupancy(hw: dp.Hardware, rows: Rows) -> Iterator[Described]:
    for name in np.unique(rows["kernel"]):
        own = _only(rows, "kernel", name)
        yield _stream(hw, name, own, own["gb_s"], _WORD * _STREAMED)


def _l2_stream_occupancy(hw: dp.Hardware, rows: Rows) -> Iterator[Described]:
    for name in ("read", "scale", "triad", "write"):
        yield _stream(hw, name, rows, rows[f"{name}_gb_s"], rows["two_arrays_kib"] * _KIB / 2)


def _small_kernels(hw: dp.Hardware, rows: Rows) -> Iterator[Described]:
    own = _only(rows, "launch", "graph")
    yield _stream(hw, "scale", own, own["gb_s"], _WORD * own["elements"], own["elements"])


TABLES: dict[str, Callable[[dp.Hardware, Rows], Iterator[Described]]] = {
    "latency": _latency,
    "cache_bandwidth": _cache_bandwidth,
    "stream_occupancy": _stream_occupancy,
    "l2_stream_occupancy": _l2_stream_occupancy,
    "small_kernels": _small_kernels,
}


def load(folder: Path) -> list[Curve]:
    """The curves of every card that the catalogue has a relative of."""
    curves = []
    for name, describe in TABLES.items():
        table = pyarrow.csv.read_csv(folder / f"{name}.csv")
        for card in _CARDS:
            if len(own := table.filter(pc.field("gpu") == card)):
                rows = {key: own[key].to_numpy() for key in own.column_names}
                curves += [Curve(card, name, *each) for each in describe(hardware_of(card), rows)]
    return curves
