"""The slots and traffic of a fused attention kernel whose tiles and splits are chosen."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from diffperf.hardware.model import Hardware
from diffperf.kernels import flash
from diffperf.kernels.base import (
    ACCUMULATOR_BYTES,
    Run,
)
from diffperf.kernels.elementwise import Stream, helpers
from diffperf.kernels.flash import Call, Split, Tiles
from diffperf.kernels.tiling import operand_latency
from diffperf.sim import engine, memory, relax, sm
from diffperf.sim.launch import Launch, Slot, Streaming, Traffic
from diffperf.sim.power import Activity
from diffperf.sim.relax import clip, larger, smaller

BACKWARD_MMAS = 2.5
"""The gradient pass has five matrix products to the forward pass's two."""
_SOFTMAX_FLOPS = 10
"""For each score, as the energy model counts them."""
_MASK_FLOPS = 16
"""To work out where a score lies, compare that with both ends of the mask, and select."""
_GROUP_THREADS = 128
_WORKING_REGISTERS, _ACCUMULATOR_REGISTERS = 32, 208
"""Of one thread: those that it needs anyway, and the most that hold accumulators."""
_COMBINED_ROWS = 16
"""The queries and heads that one block of the combining kernel merges."""


def run_call(
    hw: Hardware, p: Call, tiles: Tiles, split: Split, streams: list[Stream], smooth: bool
) -> Run:
    """The fused kernel of a call that is tiled and split, and the small kernels around it."""
    block = _block(hw, p, tiles, smooth)
    launch = _launch(hw, p, tiles, split, block)
    cost = engine.run(hw, launch, smooth)
    cost = cost._replace(activity=_activity(hw, p, tiles, cost.activity))
    mapping = engine.placement(hw, launch, smooth) | {
        "tile_q": block.rows,
        "tile_kv": block.keys,
        "stages": 2 * block.stages,  # Keys and values have a buffer each.
        "splits": split.splits,
    }
    cost = cost.then(helpers(hw, streams, smooth))
    return Run(cost, launch, launch.flops, mapping, hw.launch.replay)


class _Block(NamedTuple):
    """What a thread block holds. A tile that is too large for the SM is done in pieces."""

    rows: Array
    keys: Array
    row_pieces: Array
    key_pieces: Array
    groups: Array
    """The warp groups that take turns."""
    threads: Array
    registers: Array
    stages: Array
    shared_bytes: Array


def _block(hw: Hardware, p: Call, tiles: Tiles, smooth: bool) -> _Block:
    chip = hw.sm
    groups = larger(tiles.rows / flash.group_rows(hw), 1)
    accumulators = tiles.rows * (p.value_width + tiles.keys) * (1 - sm.has_tensor_memory(hw))
    threads = larger(_GROUP_THREADS * (groups + chip.tma), accumulators / _ACCUMULATOR_REGISTERS)
    registers = _WORKING_REGISTERS + accumulators / threads

    room = chip.shared_capacity - sm.RESERVED_SHARED
    queries = tiles.rows * p.width * jnp.where(p.casts, p.kv_size, p.number.bytes)
    need = larger(registers * sm.REGISTER_BYTES / chip.register_capacity, 1 / chip.max_threads)
    row_pieces = relax.pieces(larger(need * threads, 2 * queries / room), smooth)
    room -= queries / row_pieces
    stage = tiles.keys * (p.width + p.own_values * p.value_width) * p.kv_size
    key_pieces = relax.pieces(stage / room, smooth)
    stage /= key_pieces
    # Without a warp that only loads, a kernel keeps one stage and shares the SM with others.
    stages = relax.mix(chip.tma, clip(relax.floor(room / stage, smooth), 1, chip.max_stages), 1.0)
    return _Block(
        rows=tiles.rows / row_pieces,
        keys=tiles.keys / key_pieces,
        row_pieces=row_pieces,
        key_pieces=key_pieces,
        # Warp groups that share the loading meet at a barrier in every step, and cannot take turns.
        groups=relax.mix(chip.tma, groups, 1.0),
        threads=threads / row_pieces,
        registers=registers,
        stages=stages,
        shared_bytes=queries / row_pieces + stages * stage,
    )


def _step_bytes(p: Call, tiles: Tiles) -> Array:
    """The keys and values of one step."""
    token = p.work.head_dim + p.own_values * p.value_dim
    return smaller(tiles.keys, p.live_keys) * token * p.kv_size


def _traffic(hw: Hardware, p: Call, tiles: Tiles, block: _Block) -> tuple[Traffic, Array]:
    """The traffic, and the share of the data that does not fit in L2."""
    work, queries, cache, both_ways = p.work, p.query_bytes, p.cache_bytes, 1 + p.work.backward
    spills = memory.loop_misses(hw, (2 * queries + cache) * both_ways)
    miss = larger(spills, work.cold)
    loaded = larger(tiles.total * tiles.mean_steps * _step_bytes(p, tiles), cache)
    # The blocks that read one head's keys run apart, and L2 must keep what lies between them.
    again = (loaded * block.row_pieces - cache) * memory.miss_rate(
        hw, p.apart * memory.partitions(hw)
    )
    forward = Traffic(
        l2_read=loaded * block.row_pieces + queries,
        l2_written=queries,
        distinct=cache + queries,
        dram_read=queries * miss + cache * larger(miss, work.queued * p.decodes) + again,
        dram_written=queries * miss,
    )
    return Traffic(*(moved * both_ways for moved in forward)), spills


def _slowdown(hw: Hardware, p: Call) -> Array:
    """Of a whole step, in the kernels for an 8-bit cache that spill registers or are not tuned."""
    spilling = relax.mix(p.narrow * clip(p.width / 128 - 1, 0, 1), p.kernel.narrow_wide_cost, 1.0)
    return spilling * jnp.where(p.generic, hw.attention.odd_head_cost, 1)


def _softmax_flops(hw: Hardware, p: Call, block: _Block) -> Array:
    """The CUDA cores' work in one step."""
    narrow = jnp.where(p.narrow, p.kernel.narrow_score_cost, 1)
    return block.rows * block.keys * p.kernel.score_cost * narrow * _slowdown(hw, p)


def _loop(hw: Hardware, p: Call, tiles: Tiles, block: _Block, rate: Array) -> tuple[Slot, ...]:
    """One block of keys. The gradient pass has two products before its softmax, and three after."""
    kernel, backward, scores = p.kernel, p.work.backward, block.rows * block.keys
    # What an 8-bit cache costs is stated against the 16-bit rate, and `rate` may be higher.
    narrow = jnp.where(p.narrow, kernel.narrow_mma_cost, 1) * rate / p.number.rate
    efficiency = smaller(kernel.efficiency / (narrow * _slowdown(hw, p)), 1)
    operand = block.keys * p.mean_width * p.kv_size * larger(block.rows / flash.group_rows(hw), 1)
    loaded = _step_bytes(p, tiles) / (2 * block.key_pieces)

    def products(name: str, count: Array, **more: Any) -> Slot:
        flops = 2 * scores * p.mean_width * count
        return Slot(
            name, "tensor", flops, efficiency=efficiency, shared_bytes=operand * count, **more
        )

    barriers = p.decodes * (1 - hw.library.one_kernel) * hw.decode.step_floor
    fetch = operand_latency(hw, p.width * p.kv_size, hw.sm.async_mma)
    fetch += (1 - hw.sm.async_mma) * operand / (block.groups * hw.sm.shared_bandwidth)
    # Warps that load for themselves ask for the next keys only once the values have arrived.
    in_turn = (1 - hw.sm.tma) * (memory.latency(hw, p.decodes) + loaded / sm.port_rate(hw))
    softmax = _softmax_flops(hw, p, block) * relax.mix(backward, BACKWARD_MMAS, 1.0)
    return (
        Slot("load keys", "copy", loaded, refills="scores", delay=in_turn),
        Slot("load values", "copy", loaded, refills="output"),
        products(
            "scores",
            1 + backward,
            after="load keys",
            after_previous="output",
            delay=barriers + fetch,
        ),
        Slot("softmax", "vector", softmax, after="scores"),
        Slot("exponentials", "sfu", scores, after="softmax"),
        products("output", 1 + 2 * backward, after=("exponentials", "load values")),
    )


def _around_loop(
    hw: Hardware, p: Call, tiles: Tiles, split: Split, block: _Block
) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    """A tile's prologue and epilogue."""
    work, kernel, stack = p.work, p.kernel, hw.attention
    moved = p.query_bytes / tiles.total * (1 + work.backward) / block.row_pieces
    small = jnp.where(p.generic, hw.library.generic_tile / flash.KEY_TILE, 1)
    masked = p.decodes & (p.reach < work.kv_len)
    skipped = work.batch * (split.busiest - 1) / split.busiest**2
    finding = (
        small * (kernel.tile_cost + masked * hw.decode.mask_cost) + stack.search_cost * skipped
    )
    # The step on the diagonal is not pipelined, so nothing runs beside its exponentials.
    diagonal = work.causal * stack.diagonal_cost * block.key_pieces
    masking = diagonal * _softmax_flops(hw, p, block)
    masking += work.causal * ~p.decodes * block.rows * tiles.keys * _MASK_FLOPS
    exposed = diagonal * block.rows * block.keys / hw.sm.sfu_rate

    group = work.heads / work.kv_heads
    regular = flash.is_power_of_two(group) & (group <= 16)
    packing = jnp.where(regular, 1, stack.odd_group_cost)
    # The rate counts the queries and the outputs.
    efficiency = smaller(hw.prefill.store_rate / (2 * packing * hw.sm.shared_bandwidth), 1)
    per_width = small * kernel.width_cost * jnp.where(p.narrow, stack.narrow_tile_cost, 1)
    # Pieces are joined at the end, which takes what the first piece saved by starting early.
    step = 4 * tiles.rows * tiles.keys * p.mean_width * _slowdown(hw, p) / p.number.rate
    joining = 2 * step * (1 - 1 / (block.row_pieces * block.key_pieces)) / split.busiest
    prologue = (
        Slot("find tile", "issue", delay=finding),
        Slot("load queries", "copy", moved),
        Slot("mask", "vector", masking, after=("find tile", "load queries"), delay=exposed),
    )
    epilogue = (
        Slot(
            "rescale", "shared", moved, efficiency=efficiency, delay=per_width * p.width + joining
        ),
        Slot("store", "store", moved),
    )
    return prologue, epilogue


def _launch(hw: Hardware, p: Call, tiles: Tiles, split: Split, block: _Block) -> Launch:
    work, kernel, chip = p.work, p.kernel, hw.sm
    code = jnp.where(
        p.casts & sm.precision(hw, work.kv_dtype_code).present, work.kv_dtype_code, work.dtype_code
    )
    prologue, epilogue = _around_loop(hw, p, tiles, split, block)
    traffic, spills = _traffic(hw, p, tiles, block)
    setup = kernel.setup * relax.mix(work.kv_write, 1.0, hw.attention.plain_setup)
    scores = work.batch * work.heads * work.q_len * p.mean_keys
    return Launch(
        prologue=prologue,
        loop=_loop(hw, p, tiles, block, sm.precision(hw, code).rate),
        epilogue=epilogue,
        steps=split.steps * block.key_pieces,
        stages=block.stages,
        blocks=split.blocks * block.row_pieces,
        busiest=split.busiest * block.row_pieces,
        threads=block.threads,
        registers=block.registers,
        shared_bytes=block.shared_bytes,
        warp_groups=block.groups,
        traffic=traffic,
        setup=hw.launch.gap + setup + spills * kernel.spill_cost,
        streaming=Streaming.fitted(hw, hw.attention.dram_efficiency, kernel.interference),
        dtype_code=code,
        flops=4 * scores * p.mean_dim * relax.mix(work.backward, BACKWARD_MMAS, 1.0),
        tma=chip.tma,
        async_mma=chip.async_mma,
        persistent=chip.tma,
        most_resident=relax.mix(chip.tma, 1.0, chip.max_blocks),
    )


def _activity(hw: Hardware, p: Call, tiles: Tiles, counted: Activity) -> Activity:
    """Masked scores are computed like the others. Padded rows hold zeros, which cost little."""
    work, stack, plain = p.work, hw.attention, p.number.on_cuda_cores
    keys = tiles.mean_steps * smaller(tiles.keys, p.live_keys)
    flops = 4 * work.batch * work.heads * work.q_len * keys * p.mean_dim
    flops *= relax.mix(work.backward, BACKWARD_MMAS, 1.0)
    toggled = flops * jnp.where(p.casts, stack.narrow_energy, stack.energy)
    return counted._replace(
        tensor_flops=jnp.where(plain, 0, toggled * sm.flop_energy(hw, p.number)),
        vector_flops=toggled * (plain + _SOFTMAX_FLOPS / (4 * p.mean_dim)),
    )


def merging(hw: Hardware, p: Call, split: Split, block_rows: int = _COMBINED_ROWS) -> Stream:
    """The kernel that merges the splits' partial outputs."""
    work, stack, kernel, gap = p.work, hw.attention, p.kernel, hw.launch.gap
    rows, is_split = work.batch * work.q_len * work.heads, split.merges
    partials = is_split * split.splits * rows * p.value_dim * ACCUMULATOR_BYTES
    # Where the GPU decides the splits, the combining kernel visits every row even if none is.
    deciding = (work.batch <= hw.library.split_batch) * split.may_split
    serial = is_split * flash.split_interval(hw, p) * split.splits
    serial += deciding * work.batch * stack.sequence_cost
    return Stream(
        read=partials,
        written=partials,
        blocks=larger(rows / block_rows, 1),
        miss=0.0,
        block_cycles=deciding * smaller(rows, block_rows) * kernel.combine_cost,
        setup=is_split * kernel.split_cost + serial / hw.sm.clock - gap,
        times=larger(is_split, deciding),
    )
