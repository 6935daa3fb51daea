"""The resources of one SM: how many blocks it holds, and how long its engines take."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from diffperf.dtypes import BYTES, DTYPES
from diffperf.hardware.model import Hardware
from diffperf.sim import memory, relax
from diffperf.sim.launch import Launch, Slot
from diffperf.sim.relax import larger, smaller
from diffperf.sim.slots import is_one, is_zero, plus

WARP = 32
VECTOR_BYTES = 16
"""The widest access of one thread."""
REGISTER_BYTES = 4
MOST_REGISTERS = 255
"""Of one thread."""
MOST_THREADS = 1024
"""Of one block."""
USUAL_SCHEDULERS = 4
"""Warp schedulers in an SM of every measured GPU. They turn fitted cycles into instructions."""
RESERVED_SHARED = 1024
"""Bytes of shared memory that CUDA keeps for each block."""

_SYNC_MMA_BYTE_FLOPS = 8192
"""The FLOPs of one mma.sync times the bytes of an element: m16n8k16 at 16 bits."""
_FULL_TENSOR_MEMORY = 2**17
_ROUNDING = 1e-5


class Precision(NamedTuple):
    """A dtype on one GPU."""

    bytes: Array
    rate: Array
    """FLOP per cycle of one SM. The fp16 rate stands in if the GPU lacks the dtype."""
    present: Array
    """Whether the GPU has the dtype."""
    on_cuda_cores: Array


def element_bytes(code: Array) -> Array:
    return _pick(code, list(BYTES.values()))


def precision(hw: Hardware, code: Array) -> Precision:
    rate = _pick(code, hw.rates())
    present = rate > 0
    return Precision(
        element_bytes(code),
        jnp.where(present, rate, hw.sm.tensor_rate),
        present,
        (code == DTYPES.index("fp32")) | ((code == DTYPES.index("fp64")) & (hw.sm.fp64_ratio == 0)),
    )


def flop_energy(hw: Hardware, number: Precision) -> Array:
    """The energy of a tensor FLOP over that of one in fp16. It falls with the width of the
    operands, and more units of one precision make none of them cheaper."""
    return larger(hw.sm.tensor_rate / number.rate, number.bytes / 2)


def _pick(code: Array, options: list) -> Array:
    chosen = jnp.asarray(options[0], dtype=float)
    for index, option in enumerate(options[1:], 1):
        chosen = jnp.where(code == index, option, chosen)
    return chosen


def has_tensor_memory(hw: Hardware) -> Array:
    """1 if tensor memory can hold a full tile's accumulators, and 0 if there is none."""
    return smaller(hw.sm.tensor_memory / _FULL_TENSOR_MEMORY, 1)


def room(hw: Hardware, launch: Launch) -> dict[str, Array]:
    """For each resource of an SM, how many blocks it has room for, before rounding down."""
    sm = hw.sm
    accumulators = sm.max_threads  # Where none is used, there is room for any block.
    if not is_zero(launch.tensor_memory):
        used = launch.tensor_memory > 0
        accumulators = jnp.where(
            used, sm.tensor_memory / jnp.where(used, launch.tensor_memory, 1), accumulators
        )
    by_registers = sm.register_capacity / (launch.threads * launch.registers * REGISTER_BYTES)
    most = launch.most_resident
    return {
        "threads": sm.max_threads / launch.threads,
        "registers": jnp.where(launch.registers > MOST_REGISTERS, 0, by_registers),
        "shared_memory": sm.shared_capacity / (launch.shared_bytes + RESERVED_SHARED),
        "tensor_memory": accumulators,
        "blocks": sm.max_blocks if most is None else smaller(sm.max_blocks, most),
    }


def _least_room(hw: Hardware, launch: Launch) -> Array:
    """The blocks that fit, before rounding down. Below 1 the kernel cannot run."""
    return functools.reduce(smaller, room(hw, launch).values())


def fits(hw: Hardware, launch: Launch) -> Array:
    """Whether an SM has room for one block."""
    return _least_room(hw, launch) >= 1 - _ROUNDING


def resident(hw: Hardware, launch: Launch, smooth: bool) -> Array:
    """The blocks that one SM holds at once."""
    return larger(relax.floor(_least_room(hw, launch), smooth), 1)


class Use(NamedTuple):
    """The cycles that one run of a slot takes of each resource, for the whole block."""

    busy: Any
    """Of its own engine, at the full rate."""
    issue: Any
    shared: Any
    hold: Any
    """For which it holds its engine: at its efficiency, and as issue and operands allow."""


def use(hw: Hardware, launch: Launch, number: Precision | None, slot: Slot) -> Use:
    sm, engine, work = hw.sm, slot.wiring.engine, slot.work
    rate, each = _rates(hw, launch, number, engine)
    idle = is_zero(work)
    busy = 0 if idle else work * (1 / rate)
    instructions = plus(0 if idle else work * each, slot.instructions)
    issue = 0 if is_zero(instructions) else instructions * (1 / sm.schedulers)
    shared = 0 if is_zero(slot.shared_bytes) else slot.shared_bytes * (1 / sm.shared_bandwidth)

    own = busy if is_one(slot.efficiency) else busy * (1 / slot.efficiency)
    if engine == "copy":
        own = larger(own, miss_cycles(hw, launch, slot))
    side = issue if is_zero(shared) else larger(issue, shared)
    return Use(busy, issue, shared, own if is_zero(side) else larger(own, side))


def port_rate(hw: Hardware) -> Array:
    """The bytes that an SM can load in a cycle, or store. They pass through its L1."""
    return smaller(hw.sm.port_rate, hw.sm.shared_bandwidth)


def miss_cycles(hw: Hardware, launch: Launch, slot: Slot) -> Array:
    """The least cycles of a copy, given how few misses one SM can have outstanding."""
    return slot.work * (memory.load_misses(launch.traffic) * (1 / hw.sm.miss_rate))


def _rates(hw: Hardware, launch: Launch, number: Precision | None, engine: str) -> tuple[Any, Any]:
    """An engine's work in a cycle, and the warp instructions that a unit of that work takes."""
    sm, access = hw.sm, 1 / (WARP * VECTOR_BYTES)
    if engine in ("copy", "store"):
        # Without TMA the warps issue the copies, twice over if those pass through registers.
        passes = 2 - sm.async_copy if engine == "copy" else 1
        return port_rate(hw), (1 - launch.tma) * passes * access
    if engine == "tensor":
        assert number is not None
        synchronous = (1 - launch.async_mma) * number.bytes * (1 / _SYNC_MMA_BYTE_FLOPS)
        return number.rate, jnp.where(number.on_cuda_cores, 1 / (2 * WARP), synchronous)
    return {
        "vector": (sm.fp32_rate, 1 / (2 * WARP)),
        "fp64": (sm.fp64_rate, 1 / (2 * WARP)),
        "sfu": (sm.sfu_rate, 1 / WARP),
        "shared": (sm.shared_bandwidth, access),
        "issue": (sm.schedulers, 1),
        "atomic": (port_rate(hw) / (WARP * REGISTER_BYTES), 1),
    }[engine]
