"""Nsight Compute's metrics, and how the counters of a `kernel` row follow from them."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from diffperf.sim.sm import WARP

DURATION = "gpu__time_duration.sum"
GRID, BLOCK = "launch__grid_size", "launch__block_size"
SM_COUNT = "launch__sm_count"
CAPABILITY = "device__attribute_compute_capability_major"
MINOR_CAPABILITY = "device__attribute_compute_capability_minor"
MEMORY_CLOCK = "dram__cycles_elapsed.avg.per_second"
DRAM_READ, NEWER_DRAM_READ = "dram__bytes_read.sum", "dram__bytes_op_read.sum"
"""The second is the name from compute capability 12 on."""

_CLOCK = "gpc__cycles_elapsed.avg.per_second"
_CYCLES = "sm__cycles_elapsed.avg"
_DRAM, _DRAM_WRITE = "dram__bytes.sum", "dram__bytes_write.sum"
_DRAM_RATE = "dram__bytes.sum.per_second"
_WARPS, _THREADS = "smsp__inst_executed.sum", "smsp__thread_inst_executed.sum"
_LANES = "smsp__thread_inst_executed_per_inst_executed.ratio"
_IPC = "sm__inst_executed.avg.per_cycle_elapsed"
_REGISTERS, _SHARED = "launch__registers_per_thread", "launch__shared_mem_per_block"
_L1, _L2 = "l1tex__t_bytes.sum", "lts__t_sectors_srcunit_tex"
_L1_HITS, _L2_HITS = "l1tex__t_sector_hit_rate.pct", "lts__t_sector_hit_rate.pct"
_SECTOR_USE = "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld"
_OP = "smsp__sass_thread_inst_executed_op_{}_pred_on.sum"
_ATOMICS = "l1tex__t_requests_pipe_lsu_mem_global_op_{}.sum"
_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_{}.sum"
_BUSY = ".avg.pct_of_peak_sustained_elapsed"
_TENSOR = re.compile(
    r"sm__ops_path_tensor_(op_[a-z]+_)?src_(?P<precision>\w+?)"
    r"(_dst_[a-z\d]+)?(_sparsity_on|_sparsity_off)?\.sum"
)

_OTHER_NAMES = {
    DURATION: ("Duration", "gpu__time_duration"),
    GRID: ("Grid Size",),
    BLOCK: ("Block Size",),
    SM_COUNT: ("# SMs", "device__attribute_multiprocessor_count"),
    MEMORY_CLOCK: ("DRAM Frequency", "Memory Frequency", "dram__frequency"),
    DRAM_READ: (NEWER_DRAM_READ, "dram__read_bytes"),
    _DRAM_WRITE: ("dram__bytes_op_write.sum", "dram__write_bytes"),
    _DRAM_RATE: ("dram__bytes_per_sec",),
    _CLOCK: ("SM Frequency", "sm__cycles_elapsed.avg.per_second", "gpc__frequency"),
    _CYCLES: ("Elapsed Cycles", "gpc__cycles_elapsed.max", "gpc__elapsed_cycles_max"),
    _WARPS: ("Executed Instructions", "smsp__inst_executed_sum", "inst_executed"),
    _THREADS: ("smsp__sass_thread_inst_executed.sum", "thread_inst_executed"),
    _LANES: ("Avg. Active Threads Per Warp", "smsp__thread_inst_executed_per_inst_executed"),
    _IPC: ("Executed Ipc Elapsed",),
    _REGISTERS: ("Registers Per Thread",),
    _L1_HITS: ("L1/TEX Hit Rate", "L1 Hit Rate", "tex__hitrate_pct"),
    _L2_HITS: ("L2 Hit Rate", "lts__request_total_sectors_hitrate_pct"),
    **{
        f"{_SHARED}_{part}": (f"{part.title()} Shared Memory Per Block",)
        for part in ("static", "dynamic", "driver")
    },
    **{
        f"{_OP.format(op)}.per_cycle_elapsed": (
            f"Predicated-On {op.upper()} Thread Instructions Executed Per Cycle",
        )
        for op in map("".join, itertools.product("hfd", ("add", "mul", "fma"), ("", "2")))
    },
}
"""The labels on the details page, the names in other versions, and metrics of the same value."""
_NAMES = {other: name for name, others in _OTHER_NAMES.items() for other in others}

_SECTOR_BYTES = 32
_SFU_LANES = 16
"""The special-function results that one SM gives in a cycle."""
_TENSOR_RATES = {(7, 0): 1024, (8, 0): 2048, (9, 0): 4096, (10, 0): 8192}
"""Dense fp16 FLOP in a cycle of one SM, for each compute capability whose GPUs all agree."""
_TENSOR_COST = {"tf32": 2, "fp8": 0.5, "int8": 0.5, "fp4_fp6": 0.5, "fp4_fp6_fp8": 0.5}
_TENSOR_COST |= {"fp4": 0.25, "int4": 0.25, "int1": 1 / 16, "fp64": 16}
"""The fp16 operations that take a tensor core as long as one of another precision."""


class Metrics:
    """Each metric's value in each launch, in SI units, and NaN where it is absent."""

    def __init__(self, values: Mapping[str, np.ndarray], launches: int):
        self.values, self.launches = values, launches
        self.asked: list[str] = []
        """The metrics that have been looked up, from which an error finds the ones to name."""

    def __getitem__(self, name: str) -> np.ndarray:
        self.asked.append(name)
        return self.values[name] if name in self.values else np.full(self.launches, np.nan)

    def sum(self, *names: str, optional: tuple[str, ...] = ()) -> np.ndarray:
        terms = [self[name] for name in names] + [np.nan_to_num(self[name]) for name in optional]
        return np.sum(terms, axis=0)

    def counter(self, column: str) -> np.ndarray:
        """A column of the table, from the first of its formulas that each launch can supply."""
        with np.errstate(all="ignore"):
            return _first(*(formula(self) for formula in COUNTERS[column].formulas))

    def behind(self, column: str, launch: int) -> list[str]:
        """The metrics from which one launch has its value of a column."""
        for formula in COUNTERS[column].formulas:
            self.asked.clear()
            with np.errstate(all="ignore"):
                if not np.isnan(formula(self)[launch]):
                    break
        return [name for name in dict.fromkeys(self.asked) if not np.isnan(self[name][launch])]


class Counter(NamedTuple):
    collect: tuple[str, ...]
    """The metrics to ask `ncu` for."""
    formulas: tuple[Callable[[Metrics], np.ndarray], ...]
    """The ways to work it out, the most exact first."""


def _first(*choices: np.ndarray) -> np.ndarray:
    return functools.reduce(lambda best, other: np.where(np.isnan(best), other, best), choices)


def _metric(name: str, *fallbacks: Callable[[Metrics], np.ndarray], scale: float = 1) -> Counter:
    """A counter that is one metric times `scale`, or else the first fallback that has a value."""
    return Counter((name,), (lambda m: m[name] * scale, *fallbacks))


def _sm_cycles(m: Metrics) -> np.ndarray:
    return m[_CYCLES] * m[SM_COUNT]


def _lanes(m: Metrics) -> np.ndarray:
    """The threads that run an instruction of a warp: all that it has, unless they were counted."""
    return _first(m[_THREADS] / m[_WARPS], m[_LANES], m[BLOCK] / np.ceil(m[BLOCK] / WARP))


def _flops(precision: str, width: int) -> Counter:
    """The FLOP of the `h`, `f` or `d` instructions, each of which works on `width` values."""
    weights = {f"{precision}{op}": width * n for op, n in (("add", 1), ("mul", 1), ("fma", 2))}

    def total(m: Metrics, suffix: str = "") -> np.ndarray:
        terms = [m[_OP.format(op) + suffix] * weight for op, weight in weights.items()]
        for op, weight in weights.items():  # Blackwell also has fp32 instructions on pairs.
            terms.append(np.nan_to_num(m[_OP.format(f"{op}2") + suffix]) * 2 * weight)
        return np.sum(terms, axis=0)

    formulas = (total, lambda m: total(m, ".per_cycle_elapsed") * m[_CYCLES])
    return Counter(tuple(map(_OP.format, weights)), formulas)


def _tensor_operations(m: Metrics) -> np.ndarray:
    """The tensor cores' operations, as the fp16 operations that would take as long.

    A profile may hold a precision's total and several breakdowns of it: by instruction, by output
    type or by sparsity. Each breakdown is summed, and the largest sum is taken as the total.
    """
    sums: dict[str, dict[object, np.ndarray]] = collections.defaultdict(dict)
    counted = np.zeros(m.launches, bool)
    for found in filter(None, map(_TENSOR.fullmatch, m.values)):
        by_breakdown, breakdown = sums[found["precision"]], tuple(map(bool, found.groups()))
        by_breakdown[breakdown] = by_breakdown.get(breakdown, 0) + np.nan_to_num(m[found[0]])
        counted |= ~np.isnan(m[found[0]])
    total = sum(
        np.max(list(by_breakdown.values()), axis=0) * _TENSOR_COST.get(precision, 1)
        for precision, by_breakdown in sums.items()
    )
    return np.where(counted, total, np.nan)


def _tensor_activity(m: Metrics) -> np.ndarray:
    """The fp16 operations that the tensor cores could do in the cycles in which they were busy."""
    chips = [(m[CAPABILITY] == a) & (m[MINOR_CAPABILITY] == b) for a, b in _TENSOR_RATES]
    rate = np.select(chips, list(_TENSOR_RATES.values()), np.nan)
    busy = m[f"sm__pipe_tensor_cycles_active{_BUSY}"]
    return np.where(busy == 0, 0, busy * _sm_cycles(m) * rate)


def _read_share(m: Metrics) -> np.ndarray:
    total = m.counter("dram_bytes")
    return np.where(total == 0, 1, np.minimum(m[DRAM_READ] / total, 1))


COUNTERS = {
    "blocks": _metric(GRID),
    "threads": _metric(BLOCK),
    "instructions": _metric(_THREADS, lambda m: m.counter("warp_instructions") * _lanes(m)),
    "dram_bytes": _metric(
        _DRAM, lambda m: m.sum(DRAM_READ, _DRAM_WRITE), lambda m: m[_DRAM_RATE] * m[DURATION]
    ),
    "time_us": _metric(DURATION, lambda m: m[_CYCLES] / m[_CLOCK] * 1e6, scale=1e6),
    "sm_clock_mhz": _metric(_CLOCK, lambda m: m[_CYCLES] / m[DURATION] / 1e6, scale=1e-6),
    "registers": _metric(_REGISTERS),
    "shared_bytes": _metric(
        _SHARED,
        lambda m: m.sum(f"{_SHARED}_static", f"{_SHARED}_dynamic", optional=(f"{_SHARED}_driver",)),
    ),
    "warp_instructions": _metric(
        _WARPS,
        lambda m: m[_THREADS] / m[_LANES],
        lambda m: np.where(m[_IPC] > 0, m[_IPC], np.nan) * _sm_cycles(m),
    ),
    "fp16_flops": _flops("h", 2),
    "fp32_flops": _flops("f", 1),
    "fp64_flops": _flops("d", 1),
    "tensor_flops": Counter(
        ("regex:sm__ops_path_tensor_src_.*sum$",), (_tensor_operations, _tensor_activity)
    ),
    "int_ops": _metric(_OP.format("integer")),
    "sfu_ops": _metric(
        "smsp__thread_inst_executed_pipe_xu_pred_on.sum",
        lambda m: m["smsp__inst_executed_pipe_xu.sum"] * _lanes(m),
        lambda m: (
            m[f"sm__inst_executed_pipe_xu{_BUSY}"] * _sm_cycles(m) * _SFU_LANES * _lanes(m) / WARP
        ),
    ),
    "l1_bytes": _metric(
        _L1,
        lambda m: m["l1tex__t_sectors.sum"] * _SECTOR_BYTES,
        lambda m: (
            _SECTOR_BYTES
            * m.sum(
                *map(_SECTORS.format, ("global_op_ld", "global_op_st")),
                optional=tuple(map(_SECTORS.format, ("local_op_ld", "local_op_st"))),
            )
        ),
    ),
    "l1_hit_rate": _metric(_L1_HITS),
    "l2_bytes": _metric(
        f"{_L2}.sum",
        lambda m: m.sum(f"{_L2}_op_read.sum", f"{_L2}_op_write.sum") * _SECTOR_BYTES,
        lambda m: m.sum(
            "l1tex__m_xbar2l1tex_read_bytes.sum", "l1tex__m_l1tex2xbar_write_bytes.sum"
        ),
        lambda m: m["lts__t_bytes.sum"],
        lambda m: m["lts__t_sectors.sum"] * _SECTOR_BYTES,
        lambda m: m.counter("l1_bytes") * np.maximum(1 - m[_L1_HITS], 0),
        scale=_SECTOR_BYTES,
    ),
    "l2_hit_rate": _metric(_L2_HITS),
    "dram_read_share": Counter((DRAM_READ,), (_read_share,)),
    "sector_use": _metric(
        f"{_SECTOR_USE}.ratio", lambda m: m[f"{_SECTOR_USE}.pct"], scale=1 / _SECTOR_BYTES
    ),
    "shared_wavefronts": _metric("l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"),
    "atomics": Counter(
        tuple(map(_ATOMICS.format, ("atom", "red"))),
        (lambda m: m.sum(*map(_ATOMICS.format, ("atom", "red"))),),
    ),
}
"""The columns of a `kernel` row that a profile can fill."""


@functools.cache
def _used() -> frozenset[str]:
    """Every metric that we read, found by running all the formulas on an empty profile."""
    nothing = Metrics({}, 1)
    for column in COUNTERS:
        nothing.counter(column)
    return frozenset({*nothing.asked, MEMORY_CLOCK})


@functools.lru_cache(maxsize=2**14)
def metric_name(printed: str, unit: str) -> str | None:
    """Our name for a metric that is printed by its name, its label or both, if we use it."""
    both = re.search(r"\((\w+_[\w.]+)\)$", printed)
    name = both[1] if both else printed
    if name == "Memory Throughput":  # Two metrics have this label, and the other is a percentage.
        return _DRAM_RATE if "/" in unit else None
    # A total over the SMs is also the total over their quarters.
    name = re.sub(r"^sm__(?=\w*inst_executed\w*\.sum)", "smsp__", name)
    name = _NAMES.get(name, name)
    return name if name in _used() or _TENSOR.fullmatch(name) else None
