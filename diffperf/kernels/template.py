"""Triton's matmul template, in which every warp both loads and multiplies."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from diffperf.hardware.model import Hardware
from diffperf.kernels import tiling
from diffperf.kernels.tiling import Body, Grid, Product
from diffperf.sim import relax, sm
from diffperf.sim.relax import larger, smaller

if TYPE_CHECKING:
    from diffperf.kernels.gemm import Gemm

_WARP_GROUP = 4
"""Warps that issue one asynchronous MMA together, one for each of an SM's tensor cores."""
_LINE_BYTES = 128
_SYNC_SHARE = 0.63
"""Of the tensor rate that mma.sync reaches where it is not native (Luo et al., 2501.12084)."""
_ADDRESS_BYTES = 8
_FRAGMENT_BYTES = 64
"""Of each row's k in registers: one MMA's operands, and the next one's."""
_WORKING_REGISTERS = 24
_USUAL_STAGES = 4


def runs(work: "Gemm") -> Array:
    """Whether a GEMM has no warp that only loads: it states a power of two warps, or one stage."""
    warps = jnp.round(work.warps).astype(jnp.int32)
    return ((warps > 0) & (warps & (warps - 1) == 0)) | (work.stages == 1)


def _requests(work: "Gemm", p: Product, grid: Grid, threads: Array) -> tuple[Array, Array]:
    """The bytes that a template loads in a step, and the cache lines that those touch."""
    # Every thread loads a whole vector, so a small tile is loaded more than once.
    fewest_rows = threads * sm.VECTOR_BYTES / grid.step_bytes
    loaded = lines = jnp.zeros(())
    for rows, along_k in zip((grid.tile_m, grid.tile_n), work.along_k, strict=True):
        operand = larger(rows, fewest_rows) * grid.step_bytes
        loaded += operand
        lines += operand / smaller(jnp.where(along_k, grid.step_bytes, rows * p.size), _LINE_BYTES)
    return loaded, lines


def _registers(
    hw: Hardware, grid: Grid, threads: Array, loaded: Array, fragment_rows: Array
) -> Array:
    """Of one thread, besides accumulators: addresses, and operands as far as there is room."""
    addresses = loaded * (_ADDRESS_BYTES / sm.VECTOR_BYTES)
    operands = fragment_rows * smaller(grid.step_bytes, _FRAGMENT_BYTES)
    room = sm.MOST_REGISTERS - tiling.accumulator_registers(hw, grid, threads) - _WORKING_REGISTERS
    wanted = (addresses + operands) / (threads * sm.REGISTER_BYTES)
    return _WORKING_REGISTERS + larger(smaller(wanted, room), 0)


def body(work: "Gemm", hw: Hardware, p: Product, grid: Grid, library: Body) -> Body:
    """The kernel of one tiling: a block for each tile, and copies that the warps issue."""
    chip, costs, tile = hw.sm, hw.template, grid.tile_m * grid.tile_n
    warps = library.threads / sm.WARP
    async_mma = chip.async_mma * ((grid.tile_m >= tiling.MMA_ROWS) & (warps >= _WARP_GROUP))
    stages = jnp.where(p.stages > 0, p.stages, smaller(library.stages, _USUAL_STAGES))
    # The stage that is being multiplied is refilled only after a barrier, one step later.
    in_flight = larger(stages - 1, 1)

    # Synchronous warps each load their own part of both operands into registers.
    apart = 2 * jnp.sqrt(tile * warps)
    # Triton 3.0 divides only the rows among warp groups, so spare groups repeat the others' work.
    repeats = larger(async_mma * warps / _WARP_GROUP * tiling.MMA_ROWS / grid.tile_m, 1)
    together = repeats * (grid.tile_m + tile / tiling.MMA_ROWS)
    fragments = (1 - async_mma) * apart * grid.step_bytes / (sm.WARP * sm.VECTOR_BYTES)
    # A block with fewer warps than the SM has tensor cores leaves the rest to other blocks.
    product = 2 * tile * grid.step_bytes / p.size / sm.precision(hw, p.dtype_code).rate
    loaded, lines = _requests(work, p, grid, library.threads)
    # With one stage, loads pass through registers, unless the kernel is one for wgmma and TMA.
    by_registers = (stages == 1) * (1 - async_mma)
    return Body(
        threads=library.threads,
        stages=relax.mix(async_mma, stages, in_flight),
        in_flight=in_flight,
        tma=0.0,
        async_mma=async_mma,
        paired=0.0,
        multicast=1.0,
        most_resident=chip.max_blocks,
        efficiency=library.efficiency
        * relax.mix(chip.async_mma - async_mma, _SYNC_SHARE, 1 / repeats),
        operand_rows=relax.mix(async_mma, together, apart),
        step_instructions=warps * costs.warp_instructions + fragments,
        load_delay=costs.load_delay,
        fills=0.0,
        step_delay=product * larger(_WARP_GROUP / warps - 1, 0),
        step_floor=tiling.operand_latency(hw, grid.step_bytes, async_mma),
        load_traffic=lines * _LINE_BYTES + 2 * loaded * by_registers,  # L1 takes a cycle a line.
        registers=_registers(hw, grid, library.threads, loaded, (1 - async_mma) * apart),
        request_waste=loaded / ((grid.tile_m + grid.tile_n) * grid.step_bytes),
        raster=larger(work.raster, 1),
        drift=costs.drift,
        setup=library.setup,
        # The warps issue a whole ring of loads before they multiply, even past the end of k.
        tile_cost=costs.ring_exposed
        * stages
        * loaded
        / sm.port_rate(hw)
        * smaller(grid.steps - 1, 1),
        exposed_rate=costs.store_rate,
        store_rate=costs.store_rate,
    )
