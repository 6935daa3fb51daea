"""Dense GEMM: where its operands are, whose kernel runs it, and the cast before it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from diffperf.arrays import xp
from diffperf.errors import InputError
from diffperf.hardware.matmul import GemmStack
from diffperf.hardware.model import Hardware
from diffperf.kernels import scaled, template, tiled_launch, tiling
from diffperf.kernels.base import (
    CONDITIONS,
    TIMERS,
    WIDE_BYTES,
    Columns,
    Demand,
    Run,
    TypedKernel,
    bytes_of,
    weight_bytes,
    widens,
)
from diffperf.kernels.elementwise import Stream, helpers
from diffperf.kernels.tiled_traffic import panel_miss
from diffperf.kernels.tiling import Grid, Product
from diffperf.sim import memory, relax, sm
from diffperf.sim.loop import MAX_STAGES
from diffperf.sim.relax import clip, larger, smaller
from diffperf.workload import Names, code, dtype_code, flag, require, size, weights_code

OPERAND_LAYOUTS = ("rc", "rr", "cr", "cc")
"""Whether `[m, k]` and `[k, n]` are each stored by rows or by columns."""

TILE_COLUMNS = ("tile_m", "tile_n", "tile_k")
_TYPICAL_TILE = 128


class Gemm(TypedKernel):
    """`y[m, n] = x[m, k] @ W[n, k].T`, `batch` times with different operands.

    `fp32` runs on the CUDA cores, as does `fp64` where no tensor core has it. Inputs narrower
    than 16 bits give a 16-bit output. `quantize_input` adds the kernel that casts a 16-bit
    `x` down to `dtype` first. `split_k` forces that many splits; 0 lets the mapper choose.
    `layout` says whether `[m, k]` and `[k, n]` are stored by rows or columns; the formula above
    is `"rc"`. `fp8_block` has a scale for each block of 128. With a narrower `weights_dtype`, `W`
    is stored in that format, and the kernel widens it to `dtype`.

    A library chooses the mapping, except for what you state of `tile=(m, n, k)`, `stages` and
    `warps`. With a power of two for `warps`, the kernel is like Triton's template, whose warps
    all load and multiply. Any other count, such as 12, includes warps that only load.
    The template's blocks go row by row, or take `raster` tiles along m before they move along n,
    as with Triton's GROUP_M.
    """

    columns: ClassVar[Columns] = Columns(
        required=("m", "n", "k", "dtype"),
        optional={"batch": 1, "quantize_input": False, "layout": "rc", "weights_dtype": "dtype"}
        | dict.fromkeys((*TILE_COLUMNS, "stages", "warps", "raster"), 0)
        | CONDITIONS,
        group=("n", "k", "batch"),
        parameters=("gemm", "narrow_gemm", "dense", "template", "quantised"),
    )

    m: Array
    n: Array
    k: Array
    batch: Array
    weights_dtype_code: Array
    quantize_input: Array
    split_k: Array
    layout_code: Array
    tile_m: Array
    tile_n: Array
    tile_k: Array
    stages: Array
    warps: Array
    raster: Array

    def __init__(
        self,
        m: ArrayLike,
        n: ArrayLike,
        k: ArrayLike,
        dtype: Names = "bf16",
        *,
        batch: ArrayLike = 1,
        weights_dtype: Names | None = None,
        quantize_input: ArrayLike = False,
        split_k: ArrayLike = 0,
        layout: Names = "rc",
        tile: Sequence[ArrayLike] | None = None,
        stages: ArrayLike | None = None,
        warps: ArrayLike | None = None,
        raster: ArrayLike | None = None,
        cache: Names = "warm",
        clock: Names = "burst",
        timer: Names = "graph",
        sm_clock_mhz: ArrayLike = 0,
        memory_mhz: ArrayLike = 0,
    ):
        tile = (0, 0, 0) if tile is None else tile
        if isinstance(tile, str) or not hasattr(tile, "__len__") or len(tile) != len(TILE_COLUMNS):
            raise InputError(f"tile takes three sizes, as in (128, 128, 64), not {tile!r:.40}")
        stated = dict(zip(TILE_COLUMNS, tile, strict=True)) | {"stages": stages, "warps": warps}
        stated["raster"], computed = raster, dtype_code(dtype)
        self._set_kernel(
            cache,
            clock,
            timer,
            sm_clock_mhz,
            memory_mhz,
            m=size("m", m),
            n=size("n", n),
            k=size("k", k),
            batch=size("batch", batch),
            dtype_code=computed,
            weights_dtype_code=weights_code(weights_dtype, computed),
            quantize_input=flag("quantize_input", quantize_input),
            split_k=size("split_k", split_k, zero=True),
            layout_code=code("layout", layout, OPERAND_LAYOUTS),
            **{name: size(name, 0 if x is None else x, zero=True) for name, x in stated.items()},
        )
        require((self.tile_m > 0) == (self.tile_n > 0), "state both tile_m and tile_n, or neither")
        for name in stated:
            given = getattr(self, name)
            require((given == 0) | (given >= 1), f"{name} must be at least 1")
        require(self.stages <= MAX_STAGES, f"stages must be at most {MAX_STAGES}")
        require(self.warps <= sm.MOST_THREADS / sm.WARP, "a block has at most 32 warps")

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> Self:
        others = {name: values for name, values in columns.items() if name not in TILE_COLUMNS}
        if len(others) == len(columns):
            return cls(**others)
        if "tile" in others:
            raise InputError("the tile is given twice; keep tile, or tile_m, tile_n and tile_k")
        return cls(**others, tile=[columns.get(name, 0) for name in TILE_COLUMNS])

    @property
    def flops(self) -> Array:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def is_stated(self) -> Array:
        """Whether any part of the mapping is stated."""
        return self.tile_m + self.tile_k + self.stages + self.warps > 0

    @property
    def along_k(self) -> tuple[Array, Array]:
        """For each input, whether neighbours in memory are neighbours along k."""
        rc, rr, _, cc = (self.layout_code == index for index in range(len(OPERAND_LAYOUTS)))
        return rc | rr, rc | cc

    def demand(self) -> Demand:
        width = bytes_of(self.dtype_code)
        output = self.m * self.n * xp.maximum(width, WIDE_BYTES)
        stored = weight_bytes(self.weights_dtype_code, self.dtype_code)
        operands = (self.m * width + self.n * stored) * self.k
        return Demand(self.flops, self.batch * (operands + output), self.dtype_code)

    def run(self, hw: Hardware, smooth: bool) -> Run:
        width = sm.element_bytes(self.dtype_code)
        narrow = width < WIDE_BYTES
        casts = narrow & (self.quantize_input > 0)
        in_blocks = scaled.is_scaled(self.dtype_code)
        p, copies = _product(self, hw, width, casts)
        # Serving stacks' quantised kernels take their tile by a rule, and not the fastest one.
        by_rule = (casts | in_blocks) & ~self.is_stated & ~p.widens
        stack = relax.select(
            in_blocks, scaled.stack(hw), relax.select(narrow, hw.narrow_gemm, hw.gemm)
        )
        efficiency = jnp.where(p.widens, hw.quantised.widened_efficiency, stack.efficiency)
        stack = dataclasses.replace(stack, efficiency=efficiency)
        unpaired = jnp.where(by_rule & ~in_blocks, _unpaired(hw, p, smooth), 1)
        p = p._replace(slowdown=_unaligned(self, hw, width) * unpaired)

        def run_tiling(chosen: tiling.Tiling) -> tuple[Any, ...]:
            grid = _grid(self, hw, stack, p, chosen, by_rule, smooth)
            body = tiling.library_body(hw, stack, p, grid, smooth)
            body = relax.select(template.runs(self), template.body(self, hw, p, grid, body), body)
            body = relax.select(by_rule & in_blocks, scaled.body(hw, p, grid, body, smooth), body)
            tiled = relax.select(by_rule & in_blocks, scaled.product(hw, p, grid, smooth), p)
            return tiled_launch.run(hw, stack, tiled, grid, body, smooth)

        cost, launch, mapping = tiled_launch.choose(hw, stack, p, run_tiling, smooth)
        rows = self.batch * self.m
        cast = Stream(
            read=rows * self.k * WIDE_BYTES,
            written=rows * self.k * width,
            blocks=rows,
            miss=p.activation_miss,
            effort=hw.dense.cast_cost,
            # Eight-bit inputs have a scale for each row. Four-bit ones have it for small blocks.
            block_cycles=jnp.where(width == 1, hw.dense.cast_row_cost, 0),
            times=casts,
        )
        cast = relax.select(in_blocks, scaled.cast(hw, cast), cast)
        cost = cost.then(helpers(hw, [cast], smooth))
        return Run(cost, launch, self.flops, mapping, hw.dense.replay / copies)


def _product(work: Gemm, hw: Hardware, width: Array, casts: Array) -> tuple[Product, Array]:
    """The product with what L2 holds of it, and the copies of the weights that are timed."""
    dense, rows = hw.dense, work.batch * work.m
    stored = weight_bytes(work.weights_dtype_code, work.dtype_code)
    inputs, weights = rows * work.k * width, work.batch * work.n * work.k * stored
    activations = (
        memory.footprint(hw, inputs, work.n / _TYPICAL_TILE)
        + casts * rows * work.k * WIDE_BYTES
        + rows * work.n * larger(width, WIDE_BYTES) * dense.output_footprint
    )
    held = memory.footprint(hw, weights, work.m / _TYPICAL_TILE)
    # A graph benchmark rotates through copies of the weights until they fill L2, one launch for
    # each. A batched product has no weights to rotate.
    rotates = (work.batch == 1) & (work.timer_code == TIMERS.index("graph"))
    copies = clip(hw.l2.capacity / weights + 0.5, 1, larger(dense.weight_copies, 1))
    rotated = held * jnp.where(rotates, copies, 1)
    spills = memory.loop_misses(hw, activations + held)
    product = Product(
        work.m,
        work.n,
        work.k,
        work.batch,
        work.dtype_code,
        width,
        # In a model, the kernel before has just written the input.
        activation_miss=larger(
            relax.mix(work.queued, 1 - memory.handed_over(hw, inputs), spills), work.cold
        ),
        output_miss=larger(spills, work.cold),
        weight_miss=larger(
            memory.loop_misses(hw, activations + rotated), larger(work.cold, work.queued)
        ),
        forced_splits=work.split_k,
        sustained=work.sustained,
        stages=work.stages,
        threads=work.warps * sm.WARP,
        step_bytes=jnp.where(work.tile_k > 0, work.tile_k * width, tiling.STEP_BYTES),
        stored=stored / width,
        widens=widens(hw, work.weights_dtype_code, work.dtype_code),
    )
    return product, jnp.where(rotates, copies, 1)


def _unaligned(work: Gemm, hw: Hardware, width: Array) -> Array:
    """Rows that 16-byte copies cannot read fall back to kernels with narrower loads."""
    first, second = work.along_k
    rows = [
        jnp.where(first, work.k, work.m) * width,
        jnp.where(second, work.k, work.n) * width,
        jnp.where(work.n > sm.VECTOR_BYTES, work.n * larger(width, WIDE_BYTES), 0),
    ]
    # Each halving of the widest access that divides every row adds a share of the full cost.
    severity = sum(
        share * ((rows[0] % access != 0) | (rows[1] % access != 0) | (rows[2] % access != 0))
        for access, share in ((16, 0.5), (8, 0.25), (4, 0.25))
    )
    on_cuda_cores = sm.precision(hw, work.dtype_code).on_cuda_cores
    return hw.dense.unaligned_cost ** jnp.where(on_cuda_cores, 0, severity)


def _unpaired(hw: Hardware, p: Product, smooth: bool) -> Array:
    """Serving stacks' quantised kernels run token tiles in pairs. A pair that is partly empty
    falls out of step with the others, which share its data."""
    pairs = relax.ceil(p.m / 256, smooth)
    empty = (p.m > 64) * relax.waste(p.m, jnp.where(p.m > 128, 256, 128), smooth) * pairs
    drift = 1 / jnp.sqrt(jnp.sqrt(2 * pairs)) + panel_miss(hw, p)
    return 1 + hw.dense.pair_cost * smaller(2 * empty, 1) * drift


def _ruled_grid(hw: Hardware, p: Product, smooth: bool) -> Grid:
    """The tile that vLLM's quantised kernels take by rule (scaled_mm_sm90_fp8_dispatch.cuh)."""
    tokens = jnp.where(p.m <= 128, 64.0, jnp.where((p.m >= 8192) & (p.k >= 6144), 256.0, 128.0))
    tokens = jnp.where((p.m <= 16) | ((p.m <= 64) & (p.n <= 1280)), 16.0, tokens)
    weights = jnp.where(p.m <= 64, 64.0, 128.0)
    step_bytes = jnp.where(p.m <= 64, 2.0, 1.0) * tiling.STEP_BYTES
    tiles_m = relax.ceil(p.m / tokens, smooth)
    in_pairs = smaller(2 * relax.ceil(tiles_m / 2, smooth), 2 * tiles_m - 1)
    in_blocks = scaled.is_scaled(p.dtype_code)
    own = jax.lax.cond(in_blocks, lambda: scaled.tile(hw, p, smooth), lambda: (tokens, weights))
    tokens, weights, tiles_m, step_bytes = relax.select(
        in_blocks,
        (*own, relax.ceil(p.m / own[0], smooth), jnp.asarray(tiling.STEP_BYTES, float)),
        (tokens, weights, in_pairs, step_bytes),
    )
    whole = tiling.grid_of(hw, p, tokens, weights, step_bytes, tiles_m, 0, smooth)
    return tiling.cut_to_fit(hw, p, whole, smooth)


def _grid(
    work: Gemm,
    hw: Hardware,
    stack: GemmStack,
    p: Product,
    chosen: tiling.Tiling,
    by_rule: Array,
    smooth: bool,
) -> Grid:
    """What is stated of the tile, and the library's choice for the rest."""
    library, stated = tiling.library_grid(hw, stack, p, chosen, smooth), work.tile_m > 0
    tile_m = jnp.where(stated, work.tile_m, library.tile_m)
    grid = tiling.grid_of(
        hw,
        p,
        tile_m,
        jnp.where(stated, work.tile_n, library.tile_n),
        p.step_bytes,
        jnp.where(stated, relax.ceil(p.m / tile_m, smooth), library.tiles_m),
        jnp.where(stated, 0, chosen.splits),
        smooth,
    )
    return relax.select(by_rule, _ruled_grid(hw, p, smooth), grid)
