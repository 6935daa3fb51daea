"""The slots of a tiled matrix product, and the choice of its fastest tiling."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.hardware.matmul import GemmStack
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import ACCUMULATOR_BYTES, WIDE_BYTES
from diffperf.kernels.tiled_traffic import traffic
from diffperf.kernels.tiling import (
    PAIRED_LOADS,
    TILINGS,
    Body,
    Grid,
    Product,
    Tiling,
    accumulator_registers,
    library_body,
    library_grid,
    stage_bytes,
)
from diffperf.sim import engine, relax, sm
from diffperf.sim.launch import Launch, Slot, Streaming
from diffperf.sim.relax import larger, smaller
from diffperf.sim.slots import is_one, is_zero

_UNFIT = 1e6
"""How many times slower a tiling that does not fit is ranked."""
_HIDDEN_DRAIN, _HIDDEN_CONVERSION = 0.5, 0.8
"""Estimates of how much of an epilogue runs beside the next tile, where tensor memory holds a
second accumulator."""


def launch_of(
    hw: Hardware, stack: GemmStack, p: Product, grid: Grid, body: Body, smooth: bool
) -> Launch:
    """A ring of stages feeds the MMAs, and an epilogue writes the tile out."""
    chip, tmem = hw.sm, sm.has_tensor_memory(hw)
    tile, per_block = grid.tile_m * grid.tile_n, 1 / grid.blocks
    loaded = p.input_bytes * grid.tiles_n + p.weight_bytes * grid.tiles_m
    loaded *= relax.mix(body.paired, PAIRED_LOADS, 1.0) * per_block / grid.steps
    loaded += (
        hw.tiles.empty_load * larger(stage_bytes(p, grid, body.paired) - loaded, 0) * body.fills
    )
    loaded += body.edge_bytes
    written = p.batch * p.m * p.n * larger(p.size, WIDE_BYTES) * grid.splits * per_block
    on_cuda_cores = sm.precision(hw, p.dtype_code).on_cuda_cores
    efficiency = jnp.where(on_cuda_cores, hw.dense.fp32_efficiency, body.efficiency)
    reduction = smaller(grid.splits - 1, 1) * (
        hw.dense.split_cost * chip.clock + hw.dense.split_interval * grid.splits
    )
    load = Slot(
        "load",
        "copy",
        loaded * relax.mix(smaller(body.multicast - 1, 1), hw.tiles.multicast_load, 1.0),
        refills="multiply",
        shared_bytes=body.load_traffic,
        delay=body.load_delay,
    )
    unpacked = grid.tile_n * grid.step_bytes * (p.widens / (p.size * sm.WARP))
    multiply = Slot(
        "multiply",
        "tensor",
        tile * (2 * grid.step_bytes / p.size),
        after="load",
        after_previous="multiply",
        efficiency=efficiency / p.slowdown,
        shared_bytes=body.operand_rows * grid.step_bytes,
        instructions=body.step_instructions + unpacked * hw.quantised.widen_cost,
        delay=body.step_delay,
        min_cycles=body.step_floor * p.slowdown,
    )
    drain = Slot("drain", "issue", delay=body.tile_cost * (1 - _HIDDEN_DRAIN * tmem))
    convert = Slot(
        "convert",
        "shared",
        written * (1 - _HIDDEN_CONVERSION * tmem),
        after="drain",
        efficiency=smaller(body.exposed_rate / chip.shared_bandwidth, 1),
    )
    store = Slot(
        "store",
        "store",
        written,
        after="drain",
        efficiency=smaller(body.store_rate / sm.port_rate(hw), 1),
        delay=reduction,
    )
    accumulators = tile * ACCUMULATOR_BYTES
    if is_zero(body.tuned_sms):
        waves = relax.ceil(grid.blocks / (grid.pieces * chip.count), smooth)
    else:
        sms = jnp.where(body.tuned_sms > 0, body.tuned_sms, chip.count)
        waves = relax.ceil(grid.blocks / (grid.pieces * sms), smooth)
        waves = jnp.where(body.tuned_sms > 0, larger(waves * sms / chip.count, 1), waves)
    launch = Launch(
        loop=(load, multiply),
        epilogue=(drain, convert, store),
        steps=grid.steps,
        stages=body.in_flight,
        blocks=grid.blocks,
        busiest=waves * grid.pieces,
        threads=body.threads,
        registers=body.registers + accumulator_registers(hw, grid, body.threads),
        shared_bytes=body.stages * stage_bytes(p, grid, body.paired),
        tensor_memory=accumulators * tmem,
        traffic=None,  # type: ignore[arg-type]
        setup=hw.launch.gap + body.setup,
        streaming=Streaming.fitted(hw, stack.dram_efficiency, stack.interference),
        dtype_code=p.dtype_code,
        flops=2 * p.batch * p.m * p.n * p.k,
        tma=body.tma,
        async_mma=body.async_mma,
        persistent=body.tma,
        most_resident=body.most_resident,
    )
    at_once = chip.count * (1 if is_one(body.most_resident) else sm.resident(hw, launch, smooth))
    return dataclasses.replace(launch, traffic=traffic(hw, p, grid, body, at_once))


def run(
    hw: Hardware, stack: GemmStack, p: Product, grid: Grid, body: Body, smooth: bool
) -> tuple[engine.Cost, Launch, dict[str, Array]]:
    """The cost of one tiling, its launch, and its mapping."""
    launch = launch_of(hw, stack, p, grid, body, smooth)
    return (
        engine.run(hw, launch, smooth),
        launch,
        engine.placement(hw, launch, smooth)
        | {
            "tile_m": grid.tile_m,
            "tile_n": grid.tile_n,
            "tile_k": grid.step_bytes / p.size,
            "stages": jnp.where(p.stages > 0, p.stages, body.stages),
            "warps": body.threads / sm.WARP,
            "splits": grid.splits,
            "cluster": smaller(body.multicast, grid.tiles_m * grid.tiles_n),
        },
    )


def choose(
    hw: Hardware, stack: GemmStack, p: Product, call: Callable[[Tiling], Any], smooth: bool
) -> Any:
    """`call` the library's fastest tiling. One that does not fit is never the fastest."""
    # A stepped choice has no derivative, so autodiff need not trace the ranking.
    gpu, stack, p = (hw, stack, p) if smooth else jax.lax.stop_gradient((hw, stack, p))

    def rank(tiling: Tiling) -> Array:
        grid = library_grid(gpu, stack, p, tiling, smooth)
        launch = launch_of(gpu, stack, p, grid, library_body(gpu, stack, p, grid, smooth), smooth)
        is_power_of_two = (tiling.tokens % 3 != 0) & (tiling.tokens % 5 != 0)
        built = tiling.tokens * tiling.weights <= gpu.library.largest_tile
        built &= is_power_of_two | (gpu.library.odd_tiles > 0.5)
        penalty = jnp.where(sm.fits(gpu, launch), jnp.where(built, 1, _UNFIT), _UNFIT**2)
        return engine.rough_cycles(gpu, launch, p.sustained, smooth) * penalty

    return relax.choose(Tiling(*np.array(TILINGS, p.m.dtype).T), rank, call, smooth)
