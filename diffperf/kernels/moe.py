"""A mixture-of-experts layer: the busiest rank's load, two grouped GEMMs and their helpers."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from diffperf.arrays import xp
from diffperf.dtypes import DTYPES
from diffperf.hardware.model import Hardware
from diffperf.kernels import tiled_launch, tiling
from diffperf.kernels.base import (
    CONDITIONS,
    WIDE_BYTES,
    Columns,
    Demand,
    Run,
    TypedKernel,
    weight_bytes,
    widens,
)
from diffperf.kernels.elementwise import Stream, helpers
from diffperf.kernels.expert_load import busiest_rank
from diffperf.kernels.scaled import is_scaled
from diffperf.sim import memory, relax, sm
from diffperf.sim.engine import Cost
from diffperf.sim.relax import larger, smaller
from diffperf.workload import Names, dtype_code, flag, require, size, traced, weights_code

RANDOM = -1.0
"""The `skew` of tokens that each pick their experts uniformly at random."""

_INDEX_BYTES = 4
_ROUTED_TOKENS = 2
"""The tokens whose experts one block picks and sorts."""
_WIDENING_TILE = 64
"""The most rows of one of Marlin's tiles."""
_ROUTINGS_PER_GRAPH = 5.0
"""A benchmark of uneven loads draws this many routings, and of balanced loads one."""


class Moe(TypedKernel):
    """One rank's part of a mixture-of-experts layer, from routing to the weighted sum.

    Sizes are global. A rank holds `experts / ep` experts of width `intermediate / tp`, and
    the busiest rank is timed. Tokens pick their experts at random, unless `skew` gives the
    power-law exponent of the experts' load (0: exactly balanced). A `gated` expert has three
    matrices, and otherwise two. With a narrower `weights_dtype` they are stored in that format,
    and widened to `dtype`. `backward` is the gradient pass instead, for inputs and weights. The
    router's GEMM, shared experts and communication are not included.
    """

    columns: ClassVar[Columns] = Columns(
        required=("tokens", "hidden", "intermediate", "experts", "top_k", "dtype"),
        optional={"tp": 1, "ep": 1, "skew": 0, "gated": True, "weights_dtype": "dtype"}
        | {"backward": False, **CONDITIONS},
        group=("hidden", "intermediate", "experts", "top_k", "tp", "ep"),
        parameters=("grouped_gemm", "routing", "quantised_experts"),
    )

    tokens: Array
    hidden: Array
    intermediate: Array
    experts: Array
    top_k: Array
    tp: Array
    ep: Array
    skew: Array
    gated: Array
    weights_dtype_code: Array
    backward: Array

    def __init__(
        self,
        tokens: ArrayLike,
        hidden: ArrayLike,
        intermediate: ArrayLike,
        experts: ArrayLike,
        top_k: ArrayLike,
        dtype: Names = "bf16",
        *,
        tp: ArrayLike = 1,
        ep: ArrayLike = 1,
        skew: ArrayLike | None = None,
        gated: ArrayLike = True,
        weights_dtype: Names | None = None,
        backward: ArrayLike = False,
        cache: Names = "warm",
        clock: Names = "burst",
        timer: Names = "graph",
        sm_clock_mhz: ArrayLike = 0,
        memory_mhz: ArrayLike = 0,
    ):
        computed = dtype_code(dtype)
        self._set_kernel(
            cache,
            clock,
            timer,
            sm_clock_mhz,
            memory_mhz,
            tokens=size("tokens", tokens),
            hidden=size("hidden", hidden),
            intermediate=size("intermediate", intermediate),
            experts=size("experts", experts),
            top_k=size("top_k", top_k),
            tp=size("tp", tp),
            ep=size("ep", ep),
            skew=skew_leaf(skew),
            gated=flag("gated", gated),
            dtype_code=computed,
            weights_dtype_code=weights_code(weights_dtype, computed),
            backward=flag("backward", backward),
        )
        require(self.top_k <= self.experts, "top_k must not exceed experts")
        require(self.ep <= self.experts, "ep must not exceed experts")

    @property
    def is_mxfp4(self) -> Array:
        return self.weights_dtype_code == DTYPES.index("mxfp4")

    def demand(self) -> Demand:
        """Of an average rank, whose tokens pick at random or else reach the most experts."""
        expert = (2 + self.gated) * self.hidden * self.intermediate / self.tp
        routed = self.tokens * self.top_k / self.ep
        each = expert * weight_bytes(self.weights_dtype_code, self.dtype_code)
        activations = 2 * xp.minimum(routed, self.tokens) * self.hidden * WIDE_BYTES
        local, idle = self.experts / self.ep, xp.maximum(1 - self.top_k / self.experts, 1e-9)
        used = xp.where(self.skew < 0, local * (1 - idle**self.tokens), xp.minimum(routed, local))
        moved = used * each + activations
        # Every token may pick the same experts, and the busiest rank holds its share of them.
        fewest = xp.ceil(self.top_k / self.ep) * each
        passes = 1 + self.backward
        return Demand(2 * routed * expert * passes, moved * passes, self.dtype_code, fewest)

    def run(self, hw: Hardware, smooth: bool) -> Run:
        load = _load(self, hw, smooth)
        costs, launches, mappings = _products(self, hw, load, smooth)
        first, mapping = jax.tree.map(lambda both: both[0], (launches, mappings))
        return Run(
            _in_turn(costs).then(helpers(hw, _helpers(self, hw, load), smooth)),
            first,
            2 * load.rows * self.hidden * (load.up_width + load.width) * (1 + self.backward),
            mapping | {"active_experts": load.active},
            hw.launch.replay / relax.mix(load.uneven, _ROUTINGS_PER_GRAPH, 1.0),
        )


class _Load(NamedTuple):
    """What the busiest rank has to do, and where its data is."""

    rows: Array
    active: Array
    """The experts that get any of them."""
    uneven: Array
    """From 0 for equal loads to 1 for a power law."""
    each: Array
    """The rows of one active expert, with those that its tiles are padded by."""
    width: Array
    """Of an expert's hidden layer on this rank."""
    up_width: Array
    """Of its first product's output, with the gate."""
    element: Array
    """The bytes of one input element."""
    stored: Array
    """The bytes of one weight."""
    miss: Array
    """The share of the activations that is not in L2."""
    weight_miss: Array
    widens: Array
    """Whether the kernels unpack the weights before they multiply them."""


def _load(work: Moe, hw: Hardware, smooth: bool) -> _Load:
    routing, element = hw.routing, sm.element_bytes(work.dtype_code)
    stored = weight_bytes(work.weights_dtype_code, work.dtype_code)
    rows, active, uneven = busiest_rank(work, routing, smooth)
    width = work.intermediate / work.tp
    up_width = width * (1 + work.gated)
    weights = active * work.hidden * (up_width + width) * stored
    activations = (2 * (rows + work.tokens) * work.hidden + rows * (up_width + width)) * WIDE_BYTES
    weight_miss = larger(
        memory.miss_rate(hw, weights + activations), larger(work.cold, work.queued)
    )
    # Each product's weights pass through L2 between the writing of a row and its reading.
    miss = larger(memory.miss_rate(hw, activations + weights / 2), work.cold)

    each = rows / active
    padding = uneven * routing.padding * each / (each + routing.padding)
    # Random loads lie about one deviation apart, and all tiles are sized for the larger ones.
    padding += (work.skew < 0) * jnp.sqrt(larger(each - 1, 1e-6))
    each += padding * (1 - 1 / active)
    # The kernels that widen size their tiles as if every pick were of this rank's experts.
    supposed = smaller(work.tokens * work.top_k * work.ep / work.experts, _WIDENING_TILE)
    unpacks = widens(hw, work.weights_dtype_code, work.dtype_code)
    each = larger(each, unpacks * supposed)
    return _Load(
        rows, active, uneven, each, width, up_width, element, stored, miss, weight_miss, unpacks
    )


def _products(work: Moe, hw: Hardware, load: _Load, smooth: bool) -> tuple[Any, ...]:
    """The cost, launch and mapping of both grouped GEMMs."""
    own, each, width, up_width = hw.quantised_experts, load.each, load.width, load.up_width
    # The main loop is a dense GEMM's. Its set-up counts with that of the routing kernels.
    efficiency = jnp.where(is_scaled(work.dtype_code), own.block_efficiency, hw.gemm.efficiency)
    widened = jnp.where(work.is_mxfp4, own.mxfp4_efficiency, own.widened_efficiency)
    efficiency = jnp.where(load.widens, widened, efficiency)
    shared: dict[str, Any] = {"efficiency": efficiency, "setup": 0.0, "coarseness": 0.0}
    # The kernels that widen are not CUTLASS's grouped ones, and have a dense GEMM's other costs.
    stack = dataclasses.replace(relax.select(load.widens, hw.gemm, hw.grouped_gemm), **shared)

    def grouped(m: Array, n: Array, k: Array, reads_weights: Array) -> tuple[Any, ...]:
        p = tiling.Product(
            m,
            n,
            k,
            load.active,
            work.dtype_code,
            load.element,
            activation_miss=load.miss,
            weight_miss=jnp.where(reads_weights, load.weight_miss, load.miss),
            output_miss=jnp.where(reads_weights, load.miss, load.weight_miss),
            forced_splits=1,
            sustained=work.sustained,
            stored=jnp.where(reads_weights, load.stored / load.element, 1),
            widens=reads_weights & load.widens,
        )

        def run_tiling(chosen: tiling.Tiling) -> tuple[Any, ...]:
            grid = tiling.library_grid(hw, stack, p, chosen, smooth)
            body = tiling.library_body(hw, stack, p, grid, smooth)
            return tiled_launch.run(hw, stack, p, grid, body, smooth)

        return tiled_launch.choose(hw, stack, p, run_tiling, smooth)

    # Both input gradients count as one product, with all their outputs and their mean k.
    hidden, backward = work.hidden, work.backward > 0
    by_inputs = each, hidden + width, hidden * (up_width + width) / (hidden + width)
    first = relax.select(backward, by_inputs, (each, up_width, hidden))
    second = relax.select(backward, (up_width + width, hidden, each), (each, hidden, width))
    both = jax.tree.map(lambda *xs: jnp.stack(xs), (*first, True), (*second, ~backward))
    return jax.vmap(grouped)(*both)


def _helpers(work: Moe, hw: Hardware, load: _Load) -> list[Stream]:
    """Routing, gathering and activating the rows, and their weighted sum."""
    routing, own, rows, miss = hw.routing, hw.quantised_experts, load.rows, load.miss
    picks, row_bytes = work.tokens * work.top_k, work.hidden * WIDE_BYTES
    in_blocks = is_scaled(work.dtype_code)
    setup = routing.setup + routing.pick_cost * work.top_k - hw.launch.gap
    setup += jnp.where(
        in_blocks,
        own.block_expert_cost * work.experts / work.ep,
        routing.cast_setup * (load.element < WIDE_BYTES),
    )
    setup += load.widens * jnp.where(work.is_mxfp4, own.mxfp4_setup, own.widened_setup)
    route = Stream(
        read=picks * _INDEX_BYTES,
        written=picks * _INDEX_BYTES,
        blocks=larger(work.tokens / _ROUTED_TOKENS, 1),
        miss=0.0,
        block_cycles=smaller(work.tokens, _ROUTED_TOKENS) * work.top_k * routing.token_cost,
        setup=setup,
        times=1 - work.backward,
    )
    permute = Stream(
        read=rows * (row_bytes + load.up_width * WIDE_BYTES),
        written=rows * (work.hidden + load.width) * load.element,
        blocks=2 * rows,
        miss=miss,
        effort=routing.permute_cost,
        times=1 + work.backward,
    )
    combine = Stream(
        rows * row_bytes, work.tokens * row_bytes, work.tokens, miss, routing.combine_cost
    )
    # Block scales take a pass of their own over both products' inputs. The kernels that widen
    # keep a row for every pick, wherever its expert is.
    passed = jnp.where(in_blocks, rows, picks) * (work.hidden + load.width)
    further = Stream(
        read=passed * WIDE_BYTES,
        written=passed * load.element,
        blocks=larger(passed * WIDE_BYTES / hw.elementwise.block_bytes, 1),
        miss=larger(miss, memory.miss_rate(hw, passed * (WIDE_BYTES + load.element))),
        effort=jnp.where(in_blocks, own.block_cast_cost, own.pick_cost),
        times=in_blocks | load.widens,
    )
    return [route, permute, combine, further]


def skew_leaf(value: ArrayLike | None) -> Any:
    """A checked `skew` as a float array, in which None is `RANDOM`."""
    given = RANDOM if value is None else value
    if traced(given):
        return size("skew", given)
    random = np.asarray(given) == RANDOM
    if not np.any(random):
        return size("skew", given, zero=True)
    exponent = size("skew", np.where(random, 0, given), zero=True)
    return np.where(random, RANDOM, exponent).astype(exponent.dtype)


def _in_turn(costs: Cost) -> Cost:
    """Two products that are alike, as one. Their time stays the sum of their times."""
    total, pace = jax.tree.map(jnp.sum, costs), costs.pace
    pooled = total.pace._replace(
        l2_queueing=pace.l2_queueing[0], dram_queueing=pace.dram_queueing[0]
    )
    rest = jnp.sum(pace.cycles()) - pooled.cycles()
    return total._replace(pace=pooled._replace(serial=pooled.serial + rest))
