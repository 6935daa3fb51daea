"""Any CUDA kernel, known by the counters that a profiler took of it."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from diffperf.arrays import xp
from diffperf.dtypes import DTYPES
from diffperf.files import PathLike
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import CONDITIONS, Columns, Demand, Kernel, Run
from diffperf.sim import engine, memory, relax, sm
from diffperf.sim.launch import Atomics, Launch, Slot, Streaming, Traffic
from diffperf.sim.relax import clip, larger, smaller
from diffperf.workload import Names, require, size

SHARES = {"l1_hit_rate": 0, "l2_hit_rate": 0, "dram_read_share": 1, "sector_use": 1}
"""The counters that are shares, with their defaults."""
TOTALS = (
    *("warp_instructions", "fp16_flops", "fp32_flops", "fp64_flops", "tensor_flops", "int_ops"),
    *("sfu_ops", "l1_bytes", "l2_bytes", "shared_wavefronts", "atomics"),
)
_MOST_PER_INSTRUCTION = {
    "fp16_flops": 4,
    "fp32_flops": 4,
    "fp64_flops": 2,
    "int_ops": 2,
    "sfu_ops": 1,
}
_NOISE = 2
"""Counters come from separate runs of a kernel, so they may disagree by up to this factor."""
_USUAL_REGISTERS = 32
_USUAL_INSTRUCTIONS = 200
"""Of one warp."""
_WAVEFRONT_BYTES = 128
_WIDEST_LOAD = 16
"""Bytes of one thread's instruction."""
_MOST_REREADS = 50
"""Of one byte in L1 or L2, where a hit rate near 1 would imply more."""


class Profile(Kernel):
    """A kernel by its counters. `dp.read_table` takes them from Nsight Compute's CSV.

    `threads` and `shared_bytes` are a block's, `registers` a thread's, and the rest are totals of
    the launch. Only the first four are needed; each of the others sharpens the answer.

    Args:
        instructions: Executed by all threads.
        dram_bytes: Read and written. `dram_read_share` of them are reads.
        warp_instructions: By default, every thread of a warp runs every instruction.
        fp16_flops, fp32_flops, fp64_flops: On the CUDA cores. A multiply-add counts two.
        tensor_flops: They run at the fp16 rate.
        int_ops, sfu_ops: Threads' integer and special-function instructions.
        l2_bytes: Between the SMs and L2.
        l1_bytes: Through L1. If `l2_bytes` is not given, it is taken as the part that L1
            exchanges with L2, and the hits follow from `l1_hit_rate`.
        sector_use: The share of each loaded sector that threads use.
        shared_wavefronts: Accesses to shared memory, with their bank conflicts.
        atomics: Counted by the warp.

    The counters are taken to hold on whichever GPU is simulated. After `measured_on`, they are
    those of one GPU, and other caches change the traffic.
    """

    columns: ClassVar[Columns] = Columns(
        required=("blocks", "threads", "instructions", "dram_bytes"),
        optional={"registers": _USUAL_REGISTERS, "shared_bytes": 0}
        | dict.fromkeys(TOTALS, 0)
        | SHARES
        | CONDITIONS,
        group=("blocks", "threads", "instructions"),
        parameters=("warps",),
    )

    blocks: Array
    threads: Array
    instructions: Array
    dram_bytes: Array
    registers: Array
    shared_bytes: Array
    warp_instructions: Array
    fp16_flops: Array
    fp32_flops: Array
    fp64_flops: Array
    tensor_flops: Array
    int_ops: Array
    sfu_ops: Array
    l1_bytes: Array
    l1_hit_rate: Array
    l2_bytes: Array
    l2_hit_rate: Array
    dram_read_share: Array
    sector_use: Array
    shared_wavefronts: Array
    atomics: Array
    profiled_l1: Array
    profiled_l2: Array
    """The caches of the GPU that the counters are from, or 0 if that is not known."""
    scale: Array
    """The measured time over the model's, on that GPU."""

    def __init__(
        self,
        blocks: ArrayLike,
        threads: ArrayLike,
        instructions: ArrayLike,
        dram_bytes: ArrayLike,
        *,
        registers: ArrayLike = _USUAL_REGISTERS,
        shared_bytes: ArrayLike = 0,
        warp_instructions: ArrayLike = 0,
        fp16_flops: ArrayLike = 0,
        fp32_flops: ArrayLike = 0,
        fp64_flops: ArrayLike = 0,
        tensor_flops: ArrayLike = 0,
        int_ops: ArrayLike = 0,
        sfu_ops: ArrayLike = 0,
        l1_bytes: ArrayLike = 0,
        l1_hit_rate: ArrayLike = 0,
        l2_bytes: ArrayLike = 0,
        l2_hit_rate: ArrayLike = 0,
        dram_read_share: ArrayLike = 1,
        sector_use: ArrayLike = 1,
        shared_wavefronts: ArrayLike = 0,
        atomics: ArrayLike = 0,
        cache: Names = "warm",
        clock: Names = "burst",
        timer: Names = "graph",
        sm_clock_mhz: ArrayLike = 0,
        memory_mhz: ArrayLike = 0,
    ):
        given = locals()
        positive = ("blocks", "threads", "instructions", "registers", "sector_use")
        names = (*self.columns.required, "registers", "shared_bytes", *TOTALS, *SHARES)
        leaves = {name: size(name, given[name], zero=name not in positive) for name in names}
        unknown = size("a cache", 0, zero=True)
        leaves |= {"profiled_l1": unknown, "profiled_l2": unknown, "scale": unknown + 1}
        self._set_kernel(cache, clock, timer, sm_clock_mhz, memory_mhz, **leaves)
        self._check()

    def _check(self) -> None:
        for name in SHARES:
            require(getattr(self, name) <= 1, f"{name} is a share, so give 0.5 for 50%")
        require(self.blocks >= 1, "blocks must be at least 1")
        require(
            (self.threads >= 1) & (self.threads <= sm.MOST_THREADS),
            f"threads counts those of one block, which has 1 to {sm.MOST_THREADS}",
        )
        require(
            self.registers <= sm.MOST_REGISTERS,
            f"registers counts those of one thread, which has at most {sm.MOST_REGISTERS}",
        )
        require(
            self.instructions >= self.blocks,
            "instructions is less than one for each block; give the total of all threads",
        )
        counted = self.warp_instructions * sm.WARP * _NOISE
        require(
            (counted == 0) | (counted >= self.instructions),
            f"warp_instructions is far too few for instructions, as a warp has {sm.WARP} threads",
        )
        for name, most in _MOST_PER_INSTRUCTION.items():
            require(
                getattr(self, name) <= self.instructions * (most * _NOISE),
                f"{name} is more than instructions could do; count the instructions of all "
                "threads, and not of warps",
            )

    @property
    def flops(self) -> Array:
        return self.fp16_flops + self.fp32_flops + self.fp64_flops + self.tensor_flops

    def measured_on(
        self, hardware: Hardware | PathLike, time: ArrayLike | None = None
    ) -> "Profile":
        """This profile as one that was taken on `hardware`, ready for other GPUs.

        With its measured `time` in seconds, it takes just that time there, and other GPUs change
        it by the ratio that the model gives. Its locked clocks describe only that measurement.
        """
        from diffperf.simulation import simulate

        hardware, zero = load_hardware(hardware), 0 * self.scale
        caches = (
            zero + _l1(hardware, self, _resident(hardware, self, False)),
            zero + hardware.l2.capacity,
        )
        known = eqx.tree_at(lambda x: (x.profiled_l1, x.profiled_l2), self, caches)
        if time is not None:
            scale = known.scale * size("time", time) / simulate(hardware, known).time
            known = eqx.tree_at(lambda x: x.scale, known, scale)
        return known.unlocked()

    def demand(self) -> Demand:
        """Of whichever of its fp32, fp64 and tensor work would take an H100 longest."""
        flops, code, longest = self.fp32_flops, DTYPES.index("fp32"), self.fp32_flops
        # Each has the time of one of its FLOPs, over that of one in fp32.
        others = ("fp64", self.fp64_flops, 2), ("fp16", self.tensor_flops, 1 / 16)
        for dtype, other, cost in others:
            longer = other * cost > longest
            flops = xp.where(longer, other, flops)
            code = xp.where(longer, DTYPES.index(dtype), code)
            longest = xp.maximum(longest, other * cost)
        return Demand(flops, self.dram_bytes, code + 0 * self.scale)

    def run(self, hw: Hardware, smooth: bool) -> Run:
        moved = _bytes(hw, self, smooth)
        launch = _launch(hw, self, moved, smooth)
        cost = engine.run(hw, launch, smooth)
        arithmetic = cost.activity.vector_flops + self.int_ops
        cost = cost._replace(activity=cost.activity._replace(vector_flops=arithmetic))
        mapping = engine.placement(hw, launch, smooth)
        return Run(cost, launch, self.flops, mapping, 0.0, 1 - moved.l2 / moved.l1, self.scale)


class _Bytes(NamedTuple):
    """The bytes that pass each level."""

    l1: Array
    l2: Array
    dram: Array


def _block(work: Profile) -> dict[str, Any]:
    """What a block takes of an SM. A profiler's count of shared memory includes CUDA's own."""
    return {
        "threads": relax.round_up(work.threads, sm.WARP),
        "registers": work.registers,
        "shared_bytes": larger(work.shared_bytes - sm.RESERVED_SHARED, 0),
    }


def _resident(hw: Hardware, work: Profile, smooth: bool) -> Array:
    empty = Launch((), 1, work.blocks, traffic=None, setup=0, streaming=None, **_block(work))  # type: ignore[arg-type]
    return engine.placement(hw, empty, smooth)["occupancy"]


def _l1(hw: Hardware, work: Profile, resident: Array) -> Array:
    """The L1 that each resident block has."""
    return memory.l1_capacity(hw, resident * work.shared_bytes) / resident


def _resized(hw: Hardware, misses: Array, hits: Array, floor: Any, growth: Array) -> Array:
    """The misses of a cache that is `growth` times as large. Reuse distances are taken to spread
    evenly on a log scale, and `floor` of the misses are ones that no cache could save."""
    change = clip(jnp.log(growth) / hw.warps.reuse_spread, -1, 1)
    saved = hw.warps.reusable * larger(misses - floor, 0)
    return misses - change * jnp.where(change > 0, saved, hits)


def _bytes(hw: Hardware, work: Profile, smooth: bool) -> _Bytes:
    def before(misses: Array, hit_rate: Array) -> Array:
        return misses / larger(1 - hit_rate, 1 / _MOST_REREADS)

    dram, counted = work.dram_bytes, work.l2_bytes > 0
    l2 = jnp.where(work.l1_bytes > 0, work.l1_bytes, before(dram, work.l2_hit_rate))
    l2 = larger(jnp.where(counted, work.l2_bytes, l2), 1)
    # A hit rate near 1 would imply more loads than there are instructions for.
    most = work.instructions * sm.REGISTER_BYTES * hw.warps.load_share / work.sector_use
    l1 = smaller(before(l2, work.l1_hit_rate), most)
    l1 = larger(jnp.where(counted & (work.l1_bytes > 0), work.l1_bytes, l1), l2)

    known = work.profiled_l2 > 0
    own = _l1(hw, work, _resident(hw, work, smooth))
    beyond_l1 = _resized(hw, l2, l1 - l2, dram, own / jnp.where(known, work.profiled_l1, own))
    # A cache gains nothing from being larger than the data. A cold one has fetched all of that.
    data = larger(relax.mix(work.cold, dram, larger(dram, l2)), 1)
    was = jnp.where(known, work.profiled_l2, hw.l2.capacity)
    growth = smaller(hw.l2.capacity, data) / smaller(was, data)
    reads, writes = dram * work.dram_read_share, dram * (1 - work.dram_read_share)
    reads = _resized(hw, reads, larger(l2 - dram, 0), 0, growth)
    # What a kernel writes last is still in L2 when it ends.
    writes = larger(writes - larger(hw.l2.capacity - was, 0) * (1 - work.dram_read_share), 0)
    return _Bytes(l1, beyond_l1, reads + writes)


def _launch(hw: Hardware, work: Profile, moved: _Bytes, smooth: bool) -> Launch:
    """Each warp loads, waits, and works through what it loaded, round after round."""
    code, warps = hw.warps, relax.round_up(work.threads, sm.WARP) / sm.WARP
    lanes = work.threads / warps
    issued = jnp.where(
        work.warp_instructions > 0, work.warp_instructions, work.instructions / lanes
    )
    # A pipe is as busy with one thread of a warp as with all of them.
    padding = larger(issued * sm.WARP / work.instructions, 1)

    # A thread loads into all the registers that it can spare before it must wait.
    in_flight = (1 + larger(work.registers - code.working_registers, 0)) * sm.REGISTER_BYTES
    # Counters also see what no thread waits for: code, bulk copies, and the profiler's own traffic.
    used = moved.l1 * work.sector_use
    asked = smaller(work.instructions * _WIDEST_LOAD / used, 1)
    rounds = smaller(used / in_flight, work.instructions * code.load_share)
    rounds = rounds / (work.blocks * work.threads)
    steps = larger(rounds, 1)
    each, each_warp = 1 / (work.blocks * steps), 1 / (work.blocks * steps * warps)
    length = larger(issued / (work.blocks * warps), 1) / _USUAL_INSTRUCTIONS
    waiting = issued * code.instruction_latency * length**-code.unrolling

    single = (work.fp32_flops + work.fp16_flops / 2) * padding
    double, special = work.fp64_flops * padding, work.sfu_ops * padding
    others = larger(issued - ((single + double) / 2 + special) / sm.WARP - work.atomics, 0)
    on_chip = work.shared_wavefronts * _WAVEFRONT_BYTES + asked * moved.l1 / hw.sm.l1_ratio
    pipes = code.pipe_efficiency
    loop = (
        Slot(
            "load",
            "copy",
            asked * moved.l2 * each,
            after_previous="others",
            efficiency=code.port_efficiency * work.sector_use**code.scatter,
        ),
        Slot(
            "shared memory",
            "shared",
            after="load",
            shared_bytes=on_chip * each / code.shared_efficiency,
            delay=work.shared_wavefronts * code.barrier_wait * each,
        ),
        Slot("fp32", "vector", single * each, after="shared memory", efficiency=pipes),
        Slot("fp64", "fp64", double * each, after="fp32", efficiency=pipes),
        Slot("special", "sfu", special * each, after="fp64"),
        Slot("tensor", "tensor", work.tensor_flops * each, after="special"),
        Slot(
            "atomics",
            "atomic",
            work.atomics * each,
            after="tensor",
            delay=work.atomics * code.atomic_latency * each_warp,
        ),
        Slot(
            "others",
            "issue",
            others * each / code.issue_efficiency,
            after="atomics",
            delay=waiting * each_warp,
        ),
    )
    reads = work.dram_read_share
    traffic = Traffic(
        moved.l2 * reads,
        moved.l2 * (1 - reads),
        moved.dram * reads,
        moved.dram * reads,
        moved.dram * (1 - reads),
    )
    beyond = memory.latency(hw, smaller(moved.dram / moved.l2, 1))
    return Launch(
        loop=loop,
        steps=steps,
        blocks=work.blocks,
        **_block(work),
        warp_groups=warps,
        traffic=traffic,
        setup=hw.launch.gap + work.cold * code.cold_start / hw.sm.clock,
        streaming=Streaming.plain(hw)._replace(
            dram_queueing=code.queueing, l2_queueing=code.queueing
        ),
        latency=memory.through_l1(hw, 1 - moved.l2 / moved.l1, beyond) * smaller(rounds, 1),
        atomics=Atomics(work.atomics, 0),
        contention=code.contention ** (1 - code.lockstep / _resident(hw, work, smooth)),
        dtype_code=0 * steps + DTYPES.index("fp16"),
        flops=work.tensor_flops,
        tma=1,  # Its loads are among the instructions that were counted.
        async_mma=1,
    )
