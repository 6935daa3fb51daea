"""What all kernels share: the conditions of a run, and the way from cycles to a `Result`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from diffperf.arrays import xp
from diffperf.dtypes import BYTES, DTYPES, STORED_BYTES
from diffperf.hardware.model import Hardware
from diffperf.sim import power, sm
from diffperf.sim.dispatch import broadcasting, evaluate
from diffperf.sim.engine import Cost
from diffperf.sim.launch import Launch
from diffperf.sim.relax import larger, smaller
from diffperf.sim.result import Result
from diffperf.workload import Names, Workload, code, dtypes_in, flag, names, require, size

CACHES = ("warm", "cold")
CLOCKS = ("burst", "sustained")
TIMERS = ("graph", "kernel", "events")
CONDITIONS = {"cache": "warm", "clock": "burst", "timer": "graph", "sm_clock_mhz": 0}
CONDITIONS |= {"memory_mhz": 0}
"""The table columns that every kernel has, with their defaults."""

WIDE_BYTES = 2
"""Activations and outputs are at least 16 bits wide."""
ACCUMULATOR_BYTES = 4

_MHZ = 1e6
_LOWEST_MHZ, _HIGHEST_MHZ = 50, 50_000
_CLOCKED_LATENCY = 0.5
"""An estimate of the share of DRAM's latency that is in the memory's cycles, not in seconds."""


@dataclasses.dataclass(frozen=True)
class Columns:
    """How a table states one kind of work. The columns are the arguments of its workload."""

    required: tuple[str, ...]
    optional: Mapping[str, Any]
    """Defaults. A string that names another column takes that column's value."""
    group: tuple[str, ...]
    """Rows that agree on these are held out together."""
    parameters: tuple[str, ...]
    """The groups of hardware parameters that belong to this kind of work alone."""


class Demand(NamedTuple):
    """The least that a kernel asks of any GPU."""

    flops: Any
    memory_bytes: Any
    """Each input and output, counted once."""
    dtype_code: Any
    fewest_bytes: Any = None
    """What it moves with the most convenient data, where that is less than `memory_bytes`."""
    quoted_flops: Any = None
    """As benchmarks count them to quote a rate, where that is less than `flops`."""


class Run(NamedTuple):
    """A kernel's launches on the engine, before the power limit and the timer."""

    cost: Cost
    """Of all its launches together."""
    main: Launch
    """The launch that does the main work."""
    flops: Array
    mapping: dict[str, Array]
    replay: Any
    """Its share of the seconds that replaying and timing a CUDA graph takes."""
    l1_hit_rate: Any = 0
    scale: Any = 1
    """The measured time over the model's, on the GPU where the kernel was measured."""


class Kernel(Workload):
    """One GPU kernel and the conditions that it runs under.

    `cache="warm"` is a benchmark loop, which finds in L2 whatever fits there; `"cold"` starts
    with nothing in it. `clock="burst"` is a run of a few repeats, too short for the power
    limit to act in full; `"sustained"` is the steady state. `sm_clock_mhz` and `memory_mhz`
    lock the two clocks. `timer` is how it is timed: replays of a CUDA `"graph"`, a profiler's
    duration of the `"kernel"` alone, or CUDA `"events"` around one launch.
    """

    columns: ClassVar[Columns]

    cold: Array
    sustained: Array
    timer_code: Array
    sm_clock_mhz: Array
    memory_mhz: Array
    queued: Array
    """1 inside a model: it follows another kernel on a busy stream, and is not timed alone."""

    def run(self, hw: Hardware, smooth: bool) -> Run:
        """Lay this kernel out as slots and run them. Every leaf is a scalar here."""
        raise NotImplementedError

    def demand(self) -> Demand:
        """Counted from the sizes alone. NumPy leaves give NumPy arrays."""
        raise NotImplementedError

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> Self:
        return cls(**columns)

    def in_model(self) -> Self:
        """This kernel as a model runs it: cold weights and KV cache, a sustained clock, and
        none of a benchmark's launch and timing overhead."""
        yes = self.queued * 0 + 1
        return eqx.tree_at(lambda kernel: (kernel.sustained, kernel.queued), self, (yes, yes))

    def unlocked(self) -> Self:
        """This kernel with neither clock locked."""
        free = self.queued * 0
        return eqx.tree_at(lambda x: (x.sm_clock_mhz, x.memory_mhz), self, (free, free))

    def _set_kernel(
        self,
        cache: Names,
        clock: Names,
        timer: Names,
        sm_clock_mhz: ArrayLike,
        memory_mhz: ArrayLike,
        **leaves: Any,
    ) -> None:
        self._set(
            cold=code("cache", cache, CACHES),
            sustained=code("clock", clock, CLOCKS),
            timer_code=code("timer", timer, TIMERS),
            sm_clock_mhz=_megahertz("sm_clock_mhz", sm_clock_mhz),
            memory_mhz=_megahertz("memory_mhz", memory_mhz),
            queued=flag("queued", False),
            **leaves,
        )


def _megahertz(name: str, value: ArrayLike) -> Any:
    mhz = size(name, value, zero=True)
    require(
        (mhz == 0) | ((mhz >= _LOWEST_MHZ) & (mhz <= _HIGHEST_MHZ)),
        f"{name} is in MHz, as in 1410, or 0 for a clock that is not locked",
    )
    return mhz


class TypedKernel(Kernel):
    """A kernel whose matrix products have a precision."""

    dtype_code: Array

    @property
    def dtype(self) -> Any:
        return names(self.dtype_code, DTYPES)

    def precisions(self) -> set[str]:
        return dtypes_in(self.dtype_code)


def bytes_of(dtype_code: Any) -> Any:
    """The bytes of one element, for an array of precisions."""
    return xp.take(np.array(list(BYTES.values()), dtype_code.dtype), dtype_code.astype(int))


def weight_bytes(weights_code: Any, dtype_code: Any) -> Any:
    """The bytes of one weight: with its scales, unless it is in the product's own precision."""
    stored = np.array(list(STORED_BYTES.values()), weights_code.dtype)
    with_scales = xp.take(stored, weights_code.astype(int))
    return xp.where(weights_code == dtype_code, bytes_of(dtype_code), with_scales)


def widens(hw: Hardware, weights_code: Any, dtype_code: Any) -> Any:
    """Whether the warps must unpack the weights to the product's precision.

    Tensor cores that have fp4 multiply MXFP4 weights by fp8 inputs as they are (PTX's `mxf8f6f4`).
    """
    mixed = (weights_code == DTYPES.index("mxfp4")) & (dtype_code == DTYPES.index("fp8"))
    narrower = weight_bytes(weights_code, dtype_code) < bytes_of(dtype_code)
    return narrower & ~(mixed & (hw.sm.fp4_ratio > 0))


def at_its_clock(work: Kernel, hw: Hardware) -> Hardware:
    """The GPU at the kernel's locked clocks, if it has any."""
    return at_clocks(hw, work.sm_clock_mhz, work.memory_mhz)


def at_clocks(hw: Hardware, sm_clock_mhz: Any, memory_mhz: Any) -> Hardware:
    """The GPU with its core and memory clocks locked. A clock of 0 stays the GPU's own."""
    clock = jnp.where(sm_clock_mhz > 0, sm_clock_mhz * _MHZ, hw.sm.clock)
    memory = jnp.where(memory_mhz > 0, memory_mhz * _MHZ / hw.dram.clock, 1)
    latency = hw.dram.latency * (1 + _CLOCKED_LATENCY * (1 / memory - 1))
    return eqx.tree_at(
        lambda each: (each.sm.clock, each.dram.bandwidth, each.dram.latency),
        hw,
        (clock, hw.dram.bandwidth * memory, latency),
    )


def _timer_seconds(work: Kernel, hw: Hardware, run: Run) -> Array:
    """What the timer adds to a kernel's time in a busy stream."""
    graph, kernel = (work.timer_code == TIMERS.index(name) for name in ("graph", "kernel"))
    alone = jnp.where(kernel, hw.timer.kernel, hw.timer.events) - hw.launch.gap
    return (1 - work.queued) * jnp.where(graph, run.replay, alone)


@evaluate.register(Kernel)
@broadcasting
def _result(work: Kernel, top: Hardware, smooth: bool) -> Result:
    hw = at_its_clock(work, top)
    run = work.run(hw, smooth)
    cost, clock = run.cost, hw.sm.clock
    timer = _timer_seconds(work, hw, run) * clock
    pace = cost.pace._replace(fixed=cost.pace.fixed + timer)
    slowdown, cycles, energy = power.throttle(hw, cost.activity, pace, work.sustained)
    time = cycles / clock * run.scale
    # A kernel that is slower than the model does no more work; it only idles for longer. One that
    # is faster draws the model's power, which is what the limit allows.
    idling = power.idle_power(hw) * cycles / clock * larger(run.scale - 1, 0)
    energy = energy * smaller(run.scale, 1) + idling
    possible = sm.precision(hw, run.main.dtype_code).present & sm.fits(hw, run.main)
    stalls = cost.stalls | {
        "launch": cost.stalls["launch"] + timer,
        "power": jnp.where(slowdown > 1, larger(cycles - pace.cycles(), 0), 0),
    }
    return Result(
        time=jnp.where(possible, time, jnp.inf),
        energy=jnp.where(possible, energy, jnp.inf),
        cycles=jnp.where(possible, time * top.sm.clock, jnp.inf),
        stalls={cause: x * (run.scale * top.sm.clock / clock) for cause, x in stalls.items()},
        flops=run.flops,
        dram_bytes=cost.activity.dram_bytes,
        sm_share=smaller(run.main.blocks / hw.sm.count, 1),
        mapping=run.mapping | {"clock": clock / slowdown},
        counters=_counters(hw, run, cycles * run.scale, slowdown, smooth),
    )


def _counters(
    hw: Hardware, run: Run, cycles: Array, slowdown: Array, smooth: bool
) -> dict[str, Array]:
    cost, main = run.cost, run.main
    return {
        "dram_bytes": cost.activity.dram_bytes,
        "l2_bytes": cost.activity.l2_bytes,
        "l1_hit_rate": run.l1_hit_rate + 0 * cycles,
        "l2_hit_rate": 1 - smaller(cost.dram_read / larger(cost.l2_read, 1), 1),
        "occupancy": smaller(run.mapping["occupancy"] * main.threads / hw.sm.max_threads, 1),
        "blocks_per_sm": sm.resident(hw, main, smooth),
        **{f"blocks_by_{name}": x + 0 * cycles for name, x in sm.room(hw, main).items()},
        **{f"{name}_utilisation": busy * slowdown / cycles for name, busy in cost.busy.items()},
        "dram_utilisation": cost.busy["dram"] / cycles,
    }
