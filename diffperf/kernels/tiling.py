"""A tiled matrix product: the tilings that a library chooses from, and the kernel of each.

In a library's kernels the weights lie along the MMA's rows, in multiples of 64, and the tokens
along its columns, in multiples of 8, as in cuBLAS. That is what makes skinny products cheap.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from diffperf.hardware.matmul import GemmStack
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import ACCUMULATOR_BYTES
from diffperf.sim import memory, relax, sm
from diffperf.sim.relax import clip, larger, smaller

STEP_BYTES = 128
"""One step covers this much of each row's k: the width of the shared-memory swizzle."""
WORKING_REGISTERS = 40
"""Of each thread, besides its accumulators."""

MMA_ROWS = 64
_MMA_COLUMNS = 8
_WIDEST_ASYNC_MMA = 256
_SLICE_BYTES = 32
"""Of k in one MMA instruction."""
_SYNC_MMA_LATENCY = 25
"""The cycles of one mma.sync (Luo et al., arXiv 2402.13499)."""
_MULTICAST = 2
"""Libraries multicast among two SMs, or two pairs of them; larger clusters strand SMs."""
PAIRED_LOADS = 0.75
"""Paired SMs each load half of one operand."""
_MERGE_SLACK = 1.5
"""A step takes longer than its floor, and the time is flat around the best number of splits."""
_TALLEST_RASTER = 16
"""Tiles. In a taller one, the blocks that share a panel of inputs would start too far apart."""


class Tiling(NamedTuple):
    """The largest tile that a kernel may use, and whether it splits k to fill the SMs."""

    tokens: Any
    weights: Any
    splits: Any


_UNSPLIT = [
    (32, 64), (64, 64), (96, 64), (128, 64),
    (96, 128), (128, 128), (160, 128), (192, 128), (256, 128),
    (96, 192), (160, 192), (192, 192), (96, 256), (128, 256), (160, 256),
]  # fmt: skip
_SPLIT = [(64, 64), (128, 64), (128, 128), (256, 128)]
TILINGS = [(*tile, 0) for tile in _UNSPLIT] + [(*tile, 1) for tile in _SPLIT]


class Product(NamedTuple):
    """`batch` products of `[m, k]` by `[k, n]`, and where their operands are."""

    m: Array
    n: Array
    k: Array
    batch: Array
    dtype_code: Array
    size: Array
    """The bytes of one input element."""
    activation_miss: Array
    weight_miss: Array
    output_miss: Array
    """For each of the three matrices, the share of it that is not in L2."""
    forced_splits: Any
    """0 lets the tiling decide."""
    sustained: Array
    slowdown: Any = 1
    """Of each step, whatever the tiling."""
    stages: Any = 0
    """0 takes as many as fit."""
    threads: Any = 0
    """0 takes as many as the tile needs."""
    step_bytes: Any = STEP_BYTES
    stored: Any = 1
    """The bytes of a weight, over those of an input element."""
    widens: Any = 0
    """Whether the warps unpack and scale each weight before they multiply it."""

    @property
    def input_bytes(self) -> Array:
        return self.batch * self.m * self.k * self.size

    @property
    def weight_bytes(self) -> Array:
        return self.batch * self.n * self.k * (self.size * self.stored)


class Grid(NamedTuple):
    """The tile, and how many of them cover the product."""

    tile_m: Array
    tile_n: Array
    step_bytes: Any
    """Of each row's k in one step."""
    tiles_m: Array
    tiles_n: Array
    splits: Array
    steps: Array
    """Of one block."""
    blocks: Array
    pieces: Any = 1
    """Into which each tile is cut, for one SM to do in turn, where it is too large for the SM."""


class Body(NamedTuple):
    """How the code of a kernel goes through its tile."""

    threads: Any
    stages: Any
    in_flight: Any
    """The stages that may be loading, or waiting to be read, at once."""
    tma: Any
    """Whether a warp of its own issues the loads, and keeps them going between tiles."""
    async_mma: Any
    paired: Any
    """Whether two SMs share each MMA."""
    multicast: Any
    """The SMs that share each load from L2."""
    most_resident: Any
    """The most blocks that one SM holds."""
    efficiency: Any
    """The share of the tensor cores' rate that its MMAs reach."""
    operand_rows: Any
    """The rows of `step_bytes` that one step's MMAs read from shared memory."""
    step_instructions: Any
    """Warp instructions in a step, besides its MMAs."""
    load_delay: Any
    """Cycles that a load takes beyond memory's latency."""
    fills: Any
    """Whether loads fill the empty part of an edge tile with zeros."""
    step_delay: Any
    """Cycles after a step's MMAs in which the tensor cores are free for other blocks."""
    step_floor: Any
    """The fewest cycles that a step takes."""
    load_traffic: Any
    """The bytes of shared memory's bandwidth that one step's loads take."""
    registers: Any
    """Of each thread, besides its accumulators."""
    request_waste: Any
    """The bytes that it loads, over those of its tile."""
    raster: Any
    """The tiles along m that blocks take in turn, before they move along n."""
    drift: Any
    """How far apart the blocks that share a panel run, over the gap between their starts."""
    setup: Any
    """Seconds before its first block, beyond the gap between any two kernels."""
    tile_cost: Any
    """Cycles between the last MMA of a tile and its epilogue."""
    exposed_rate: Any
    """Bytes a cycle at which the epilogue converts the outputs, while the next tile waits."""
    store_rate: Any
    """Bytes a cycle at which it stores them."""
    tuned_sms: Any = 0
    """The SMs that its tile was cut to fill, if not this GPU's. It is then as full on any GPU."""
    edge_bytes: Any = 0
    """What the busiest SM's partly empty tiles add to each of its loads, where `fills` is 0."""


def grid_of(
    hw: Hardware,
    p: Product,
    tile_m: Array,
    tile_n: Array,
    step_bytes: Any,
    tiles_m: Array,
    may_split: Any,
    smooth: bool,
) -> Grid:
    tiles_n = relax.ceil(p.n * (1 / tile_n), smooth)
    tiles = p.batch * tiles_m * tiles_n
    k_steps = relax.ceil(p.k * p.size / step_bytes, smooth)
    to_fill = smaller(hw.sm.count / tiles, k_steps * (1 / hw.dense.split_steps))
    # Past this many splits, merging one more takes longer than it saves.
    merge = hw.dense.split_interval + memory.round_trip(hw, p.batch * p.m * p.n * ACCUMULATOR_BYTES)
    to_fill = smaller(to_fill, jnp.sqrt(k_steps * hw.gemm.step_floor / merge) * _MERGE_SLACK)
    most = jnp.where(p.widens, hw.quantised.widened_splits, hw.dense.max_splits)
    splits = relax.mix(may_split, clip(relax.floor(to_fill, smooth), 1, most), 1.0)
    splits = smaller(jnp.where(p.forced_splits > 0, p.forced_splits, splits), k_steps)
    return Grid(
        tile_m, tile_n, step_bytes, tiles_m, tiles_n, splits, k_steps / splits, tiles * splits
    )


def library_grid(hw: Hardware, stack: GemmStack, p: Product, tiling: Tiling, smooth: bool) -> Grid:
    """A library has each tile in several heights, and takes one that divides m nearly evenly."""
    tiles_m = relax.ceil(p.m * (1 / tiling.tokens), smooth)
    # The kernels that widen weights are made for few tokens, and come in every height.
    granule = jnp.where(p.widens, _MMA_COLUMNS, hw.library.token_granule)
    even = granule * relax.ceil(p.m / (tiles_m * granule), smooth)
    tile_m = relax.mix(stack.coarseness, larger(tiling.tokens, even), even)
    return grid_of(hw, p, tile_m, tiling.weights, p.step_bytes, tiles_m, tiling.splits, smooth)


def _usual_threads(hw: Hardware, grid: Grid) -> Array:
    """Two warp groups for a large tile, if the SM has registers for them, and otherwise one."""
    two = (grid.tile_m * grid.tile_n > 128 * 128) & (hw.sm.register_capacity >= 2**16)
    return jnp.where(two, 256.0, 128.0)


def cut_to_fit(hw: Hardware, p: Product, grid: Grid, smooth: bool) -> Grid:
    """The same tiles, each cut along both sides into as few pieces as leave room for two stages."""
    chip, tmem = hw.sm, sm.has_tensor_memory(hw)
    accumulators = grid.tile_m * grid.tile_n * ACCUMULATOR_BYTES
    registers = (
        chip.register_capacity - _usual_threads(hw, grid) * WORKING_REGISTERS * sm.REGISTER_BYTES
    )
    held = accumulators * larger(
        (1 - tmem) / larger(registers, 4096), tmem / larger(chip.tensor_memory, 1)
    )
    room = chip.shared_capacity - sm.RESERVED_SHARED
    staged = 2 * stage_bytes(p, grid, chip.paired_mma) / room
    cuts = relax.pieces(larger(jnp.sqrt(held), staged), smooth)
    return grid._replace(
        tile_m=grid.tile_m / cuts,
        tile_n=grid.tile_n / cuts,
        tiles_m=grid.tiles_m * cuts,
        tiles_n=grid.tiles_n * cuts,
        blocks=grid.blocks * cuts**2,
        pieces=cuts**2,
    )


def operand_rows(hw: Hardware, rows: Array, columns: Array, async_mma: Any, paired: Any) -> Array:
    """Each MMA instruction reads both of its operands, so larger instructions read less."""
    height = MMA_ROWS * (1 + sm.has_tensor_memory(hw)) * (1 + paired)
    width = relax.mix(async_mma, _WIDEST_ASYNC_MMA, MMA_ROWS)
    return rows * larger(columns * (1 / width), 1) + columns * larger(rows * (1 / height), 1)


def operand_latency(hw: Hardware, step_bytes: Any, async_mma: Any) -> Array:
    """A synchronous MMA waits for its operands to reach the registers, slice by slice."""
    return (
        (1 - async_mma) * (step_bytes / _SLICE_BYTES) * (hw.sm.shared_latency + _SYNC_MMA_LATENCY)
    )


def accumulator_registers(hw: Hardware, grid: Grid, threads: Any) -> Array:
    return grid.tile_m * grid.tile_n * (1 - sm.has_tensor_memory(hw)) / threads


def stage_bytes(p: Product, grid: Grid, paired: Any) -> Array:
    rows = grid.tile_m + grid.tile_n * p.stored
    return rows * (grid.step_bytes * relax.mix(paired, PAIRED_LOADS, 1.0))


def library_body(hw: Hardware, stack: GemmStack, p: Product, grid: Grid, smooth: bool) -> Body:
    """A library's kernel uses every feature of the SM, and as many stages as fit."""
    chip = hw.sm
    room = (chip.shared_capacity - sm.RESERVED_SHARED) / stage_bytes(p, grid, chip.paired_mma)
    stages = jnp.where(p.stages > 0, p.stages, clip(relax.floor(room, smooth), 1, chip.max_stages))
    usual = _usual_threads(hw, grid)
    return Body(
        threads=jnp.where(p.threads > 0, p.threads, usual),
        stages=stages,
        in_flight=stages,
        tma=chip.tma,
        async_mma=chip.async_mma,
        paired=chip.paired_mma,
        multicast=smaller(chip.cluster_size, _MULTICAST * (1 + chip.paired_mma)),
        most_resident=1,
        efficiency=stack.efficiency,
        operand_rows=operand_rows(hw, grid.tile_n, grid.tile_m, chip.async_mma, chip.paired_mma),
        step_instructions=0,
        load_delay=0,
        fills=1,
        step_delay=0,
        step_floor=stack.step_floor * (grid.step_bytes / STEP_BYTES)
        # A kernel that widens its weights has loaded them into registers a step ahead.
        + (1 - p.widens) * operand_latency(hw, grid.step_bytes, chip.async_mma),
        load_traffic=0,
        registers=WORKING_REGISTERS,
        request_waste=1,
        raster=smaller(jnp.sqrt(chip.count), _TALLEST_RASTER),
        drift=hw.tiles.drift,
        setup=stack.setup,
        tile_cost=stack.tile_cost * (1 - 1 / relax.ceil(grid.blocks / chip.count, smooth)),
        exposed_rate=stack.exposed_rate,
        store_rate=stack.store_rate,
    )
