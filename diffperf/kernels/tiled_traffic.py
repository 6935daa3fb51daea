"""The bytes that a tiled matrix product reads and writes in L2 and DRAM."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from diffperf.hardware.model import Hardware
from diffperf.kernels.base import ACCUMULATOR_BYTES, WIDE_BYTES
from diffperf.kernels.tiling import Body, Grid, Product
from diffperf.sim import memory, relax
from diffperf.sim.launch import Traffic
from diffperf.sim.relax import larger, smaller
from diffperf.sim.slots import is_one

_LEAST_APART = 4
"""Steps by which the loads of blocks that start together differ: about one ring of stages."""


def panel_miss(hw: Hardware, p: Product) -> Array:
    """The share of the smaller operand that L2 has lost when the next blocks want it."""
    return memory.miss_rate(hw, smaller(p.m, p.n) * p.k * p.size * memory.partitions(hw))


def _reread(hw: Hardware, p: Product, grid: Grid, body: Body, at_once: Any, again: Array) -> Array:
    """Of the bytes that blocks read `again` from L2, those that it has lost.

    The blocks that run at once cover a patch of tiles. Blocks start one after another, so those
    that share a panel read it some time apart, and L2 must keep what is read in between.
    """
    inputs, weights = p.input_bytes, p.weight_bytes
    patch_m = larger(body.raster, at_once / grid.tiles_n)
    patch_n = at_once / patch_m
    in_later_waves = inputs * larger(grid.tiles_n / patch_n - 1, 0)
    in_later_waves += weights * larger(grid.tiles_m / patch_m - 1, 0)
    in_later_waves *= larger(1 - at_once / grid.blocks, 0)

    rows = smaller(patch_m * grid.tile_m, p.m) + smaller(patch_n * grid.tile_n, p.n)
    step = rows * (grid.step_bytes * memory.partitions(hw))
    panels, ring = step * grid.steps, step * smaller(grid.steps, _LEAST_APART)
    close = memory.miss_rate(hw, ring + panels * (body.drift * body.raster / at_once))
    lost, at_a_time = in_later_waves * panel_miss(hw, p), larger(again - in_later_waves, 0) * close
    # The more blocks of a narrow product read one panel of weights, the sooner the next one does.
    of_weights = weights * (grid.tiles_m - 1)
    of_weights /= larger(of_weights + inputs * (grid.tiles_n - 1), 1)
    in_step = lost + at_a_time * (1 - of_weights * (1 - body.raster / patch_m))
    if is_one(body.most_resident):
        return in_step
    # Blocks that start whenever there is room make several passes over a narrow product's weights.
    passes = larger(grid.tiles_m / body.raster, 1) - larger(grid.tiles_m / patch_m, 1)
    apart = memory.miss_rate(hw, ring + panels * (body.drift * body.raster / patch_m))
    scattered = lost + at_a_time + weights * passes * larger(apart - close, 0)
    return jnp.where(body.most_resident > 1, scattered, in_step)


def traffic(hw: Hardware, p: Product, grid: Grid, body: Body, at_once: Any) -> Traffic:
    tiles_m, tiles_n = grid.tiles_m, grid.tiles_n
    inputs, weights = p.input_bytes, p.weight_bytes
    outputs = p.batch * p.m * p.n
    per_cluster = 1 / body.multicast
    from_l2 = smaller(
        inputs * larger(tiles_n * per_cluster, 1) + weights * tiles_m,
        inputs * tiles_n + weights * larger(tiles_m * per_cluster, 1),
    )
    again = _reread(hw, p, grid, body, at_once, from_l2 - inputs - weights)
    written = outputs * larger(p.size, WIDE_BYTES)
    partials = smaller(grid.splits - 1, 1) * grid.splits * (outputs * ACCUMULATOR_BYTES)
    return Traffic(
        l2_read=relax.mix(hw.tiles.merged, inputs + weights, from_l2 * body.request_waste)
        + partials,
        l2_written=written + partials,
        distinct=inputs + weights,
        dram_read=inputs * p.activation_miss + weights * p.weight_miss + again,
        dram_written=written * p.output_miss,
    )
