"""How FlashAttention and its kin tile a call, split its keys, and deal its tiles to the SMs.

The tile sizes are those of FlashAttention's tile_size.h, and the rules those of heuristics.h.
"""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from diffperf.hardware.attention import AttentionKernel
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import WIDE_BYTES
from diffperf.sim import relax, sm
from diffperf.sim.relax import clip, larger, smaller

if TYPE_CHECKING:
    from diffperf.kernels.attention import Attention

KEY_TILE = 128
DECODE_QUERIES = 8
"""Up to this many queries a sequence go to the decode kernel."""
_HEAD_GRANULE = 32
_NARROW_WINDOW_KEY_TILE = 160

# FlashAttention-3 splits prefill only if one sequence leaves SMs idle and has enough key blocks.
_SPLIT_BELOW_FILL = 0.8
_SPLIT_ABOVE_STEPS = 4
_USUAL_RATE = 4096
"""The FLOP per cycle that the rules for splitting assume of an SM."""
_MERGE_RATE = 40
"""The partial outputs that they assume to be merged in a cycle. It is an eighth of what L2 allows,
since a kernel that waits for memory gains less from a split than its steps suggest."""
_LEAST_STEP = 600
"""The cycles of a step besides its products: about one load's latency."""
_LEAST_STEPS = 16
"""Of one split, among those that only a larger GPU than the library knows has room for."""
LONG_STEPS = 64
"""Beside a tile of this many steps, the fixed cost of merging splits is small."""


class Call(NamedTuple):
    """An attention call with what follows from its sizes and types."""

    work: "Attention"
    kernel: AttentionKernel
    number: sm.Precision
    decodes: Array
    narrow: Array
    """Whether the cache has 8 bits or fewer."""
    casts: Array
    """Whether the queries are cast down, so that the products run in the cache's precision."""
    generic: Array
    """Whether no tuned kernel exists: an 8-bit cache, and head_dim no power of two."""
    regroups: Array
    """1 for FlashAttention-2, which packs a KV head's queries only by copying them. It has no
    kernel for an 8-bit cache; FlashInfer's, which packs them itself, then stands in."""
    packed: Array
    """The heads that share a tile."""
    width: Array
    """head_dim, padded."""
    kv_size: Array
    """The bytes of one element of the cache."""
    reach: Array
    """The most keys that a query attends to."""
    mean_keys: Array
    live_keys: Array
    """The keys of a sequence that any query attends to."""
    query_bytes: Array
    """The mean of the queries' bytes and the outputs'."""
    cache_bytes: Array
    """Of the keys and values that any query attends to."""
    apart: Array
    """The bytes of those that lie between two blocks' reads of the same keys."""
    value_dim: Array
    own_values: Any = 1
    """0 where the values are a part of the keys."""

    @property
    def value_width(self) -> Array:
        return relax.round_up(self.value_dim, _HEAD_GRANULE)

    @property
    def mean_width(self) -> Array:
        """Of the two products, padded."""
        return (self.width + self.value_width) / 2

    @property
    def mean_dim(self) -> Array:
        return (self.work.head_dim + self.value_dim) / 2


class Tiles(NamedTuple):
    """A call's query tiles. Each goes through its keys in steps."""

    rows: Array
    keys: Array
    """Of one step."""
    total: Array
    """The number of tiles."""
    mean_steps: Array
    most_steps: Array


class Split(NamedTuple):
    """The blocks of a call, and the share of them that the busiest SM gets."""

    splits: Array
    merges: Array
    """Whether partial outputs are merged."""
    may_split: Array
    """Whether the kernel is built to split, so that a combining kernel follows it."""
    blocks: Array
    busiest: Array
    steps: Array
    """The mean of the busiest SM's blocks."""


def call(hw: Hardware, work: "Attention") -> Call:
    number, kv_size = sm.precision(hw, work.dtype_code), sm.element_bytes(work.kv_dtype_code)
    decodes, narrow = work.q_len <= DECODE_QUERIES, kv_size < WIDE_BYTES
    width = relax.round_up(work.head_dim, _HEAD_GRANULE)
    reach = jnp.where(work.window > 0, smaller(work.window, work.kv_len), work.kv_len)
    queries = smaller(work.q_len, work.kv_len)
    # Under a causal mask the earliest queries fall short of the full reach, by a triangle.
    short = clip(reach - (work.kv_len - queries) - 1, 0, queries)
    io_size = larger(number.bytes, WIDE_BYTES)
    # Kernels with synchronous MMAs widen the cache in registers instead.
    can_cast = hw.sm.fp8_ratio * hw.sm.async_mma > 0
    generic, regroups = narrow & ~is_power_of_two(width), hw.library.regroups * ~narrow
    # FlashAttention-2 makes no such copy under a sliding window.
    packs = jnp.where(
        decodes,
        1 - regroups * (work.window > 0),
        larger(hw.library.packs_heads, larger(hw.library.regroups - regroups, generic * 1.0)),
    )
    live_keys = smaller(reach + work.q_len - 1, work.kv_len)
    head_bytes = live_keys * 2 * work.head_dim * kv_size
    return Call(
        work=work,
        kernel=relax.select(decodes, _decode_costs(hw), hw.prefill),
        number=number,
        decodes=decodes,
        narrow=narrow,
        casts=narrow & (kv_size < number.bytes) & can_cast & ~number.on_cuda_cores,
        generic=generic,
        regroups=regroups,
        packed=relax.mix(packs, work.heads / work.kv_heads, 1.0),
        width=width,
        kv_size=kv_size,
        reach=reach,
        mean_keys=reach - work.causal * short * (short + 1) / (2 * queries),
        live_keys=live_keys,
        query_bytes=work.batch * work.q_len * work.heads * work.head_dim * io_size,
        cache_bytes=work.batch * work.kv_heads * head_bytes,
        apart=hw.attention.drift * head_bytes,
        value_dim=work.head_dim,
    )


def _decode_costs(hw: Hardware) -> AttentionKernel:
    """Where decode runs the prefill kernel, the two have one main loop and one scheduler."""
    shared = {
        name: relax.mix(hw.library.one_kernel, getattr(hw.prefill, name), getattr(hw.decode, name))
        for name in ("efficiency", "score_cost", "tail")
    }
    return dataclasses.replace(hw.decode, **shared)


def is_power_of_two(x: Array) -> Array:
    return relax.alignment(x) >= x - 0.01


def group_rows(hw: Hardware) -> Array:
    """The query rows of one warp group: wgmma takes 64 at a time, and tcgen05 128."""
    return 64 * (1 + sm.has_tensor_memory(hw))


def tile_shape(hw: Hardware, p: Call, smooth: bool) -> tuple[Array, Array]:
    """The query rows and the keys of one step."""
    library, windowed, rows = hw.library, p.reach < p.work.kv_len, p.work.q_len * p.packed
    one_kernel = library.one_kernel > 0.5
    own_decode = p.decodes & ~one_kernel
    least = jnp.where(own_decode & (p.regroups < 0.5), 16.0, group_rows(hw))
    largest = jnp.where(p.width <= 96, library.small_head_tile, library.query_tile)
    largest *= jnp.where(p.width > 128, 1 - 0.5 * sm.has_tensor_memory(hw), 1)
    largest = jnp.where(p.generic, library.generic_tile, largest)
    # A prefill kernel has one small tile, for few rows of narrow heads, and otherwise its full one.
    full = ~own_decode & ((rows > least) | (p.width > 128) | (windowed & one_kernel))
    tile_rows = jnp.where(full, largest, smaller(least * relax.ceil(rows / least, smooth), largest))

    # Wider heads leave room for fewer keys: 96 at head_dim 192, and 80 at 256.
    keys = jnp.where(p.width <= 128, KEY_TILE, larger(144 - p.width / 4, 16))
    paged = jnp.where(p.width <= 64, 2.0, jnp.where(p.width <= 128, 1.0, 0.5)) * KEY_TILE
    keys = jnp.where(p.regroups > 0.5, paged, keys)
    tuned = p.narrow & (p.width == 128)
    keys = jnp.where(tuned & (rows > 64) & ~p.decodes & ~windowed, library.narrow_key_tile, keys)
    keys = jnp.where(tuned & windowed & one_kernel, _NARROW_WINDOW_KEY_TILE, keys)
    return tile_rows, jnp.where(p.generic, smaller(2 * library.generic_tile, keys), keys)


def tiles(hw: Hardware, p: Call, shape: tuple[Any, Any], smooth: bool) -> Tiles:
    work, packed = p.work, p.packed
    rows = work.q_len * packed
    tile_rows, tile_keys = shape

    per_head = relax.ceil(rows / tile_rows, smooth)
    span = work.q_len / per_head
    most = relax.ceil(smaller(p.reach + span - 1, work.kv_len) / tile_keys, smooth)
    # A tile runs to its last query's keys, and its ends fall inside key blocks.
    slid = clip((work.kv_len - p.reach) / work.q_len, 0, 1)
    keys = p.mean_keys + 0.5 * (span - 1) * (work.causal + slid)
    in_step = smaller(relax.alignment(tile_rows / packed), relax.alignment(tile_keys))
    ragged = 0.5 * (1 - in_step / tile_keys) * (1 + slid)
    differ = smaller(per_head - 1, 1) * larger(work.causal, p.reach < work.kv_len) * ~p.decodes
    # FlashAttention-3 starts a tile's key blocks where its window starts, so all tiles are alike.
    differ *= 1 - slid * hw.library.one_kernel
    mean = relax.mix(differ, larger(keys / tile_keys + ragged, 1), most)
    count = work.batch * work.heads / packed * per_head
    return Tiles(tile_rows, tile_keys, count, mean, larger(most, mean))


def split_interval(hw: Hardware, p: Call) -> Array:
    """The cycles that each split adds to merging them, where one block merges them in turn."""
    return p.decodes * (1 - hw.library.one_kernel) * hw.decode.split_interval


def split(hw: Hardware, p: Call, tiled: Tiles, smooth: bool) -> Split:
    """Split each tile's keys among blocks, as far as that fills the SMs and pays for merging."""
    work, library, count = p.work, hw.library, hw.sm.count
    # Merging splits has a fixed cost. Whether a short call pays it is settled as on the GPU that
    # the library was tuned for, so that more SMs do not make the call slower.
    tuned = library.tuned_sms / tiled.total
    leaves_idle = relax.ramp(5 * (_SPLIT_BELOW_FILL * tuned * work.batch - 0.9))
    long_enough = relax.ramp(tiled.most_steps - _SPLIT_ABOVE_STEPS)
    may_split = jnp.where(
        p.decodes,
        jnp.where(
            p.packed > 1, 1, larger(library.splits_single_head, library.regroups - p.regroups)
        ),
        library.splits_prefill * leaves_idle * long_enough,
    )
    # The splits of a sliding window are planned for one more block, which it may reach into.
    planned = tiled.most_steps + (p.decodes & (p.reach < work.kv_len))

    def to_fill(sms: Array) -> Array:
        each = clip(relax.floor(library.split_fill * sms, smooth), 1, hw.attention.max_splits)
        chosen = jnp.where(work.split_kv > 0, work.split_kv, relax.mix(may_split, each, 1.0))
        return smaller(chosen, planned)

    splits = to_fill(count / tiled.total)
    merges = smaller(jnp.where(tiled.most_steps >= LONG_STEPS, splits, to_fill(tuned)) - 1, 1)
    # Past this many splits, merging one more takes longer than it saves.
    outputs = work.batch * work.q_len * work.heads * work.head_dim
    merge = outputs / _MERGE_RATE + split_interval(hw, p)
    step = 4 * tiled.rows * tiled.keys * p.width / _USUAL_RATE + _LEAST_STEP
    useful = smaller(
        jnp.sqrt(tiled.most_steps * step / merge), larger(to_fill(tuned), planned / _LEAST_STEPS)
    )
    # Nor is it worth starting a wave that stays partly empty. Without TMA, blocks share an SM.
    per_wave = count / tiled.total * relax.mix(hw.sm.tma, 1.0, library.split_fill)
    useful = smaller(useful, larger(relax.floor(useful / per_wave, smooth), 1) * per_wave)
    splits = jnp.where(work.split_kv > 0, splits, smaller(splits, larger(useful, 1)))
    splits = jnp.where(merges > 0, smaller(splits, tiled.most_steps), 1)

    load = tiled.total * splits / count
    busiest = relax.mix(p.kernel.tail, relax.ceil(load, smooth), larger(load, 1))
    # The last sequence's longest tile may start late, unless that sequence alone fills waves.
    late = 1 / (1 + hw.attention.longest_first * load / (work.batch * work.kv_heads))
    # Longer tiles go first, so the part of a wave that is left over is made of the shortest.
    leftover = busiest - larger(load, 1)
    steps = busiest * tiled.mean_steps + (late - leftover) * (tiled.most_steps - tiled.mean_steps)
    steps = larger(larger(steps, tiled.most_steps) / (splits * busiest), 1)
    return Split(splits, merges, may_split, tiled.total * splits, busiest, steps)
