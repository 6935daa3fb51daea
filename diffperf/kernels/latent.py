"""Latent attention: attention with separate widths, whose keys and values may be one vector."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from diffperf.arrays import xp
from diffperf.dtypes import DTYPES
from diffperf.hardware.model import Hardware
from diffperf.kernels import flash
from diffperf.kernels.attention import Attention
from diffperf.kernels.base import (
    CONDITIONS,
    WIDE_BYTES,
    Columns,
    Demand,
    Run,
    TypedKernel,
    bytes_of,
)
from diffperf.kernels.elementwise import Stream
from diffperf.kernels.flash import Call, Split, Tiles
from diffperf.kernels.flash_launch import BACKWARD_MMAS, merging, run_call
from diffperf.sim import memory, relax, sm
from diffperf.sim.relax import clip, larger, smaller
from diffperf.workload import Names, dtype_code, flag, names, size

_TILE = 64
"""The rows and the keys of one of FlashMLA's steps."""
_LEAST_ROWS = 16


class _Form(NamedTuple):
    """The widths that a call computes with."""

    absorbed: Any
    key_dim: Any
    value_dim: Any
    keys: Any
    """That a query attends to, on average."""
    cached: Any
    """The elements of all keys and values that any query reads."""


class LatentAttention(TypedKernel):
    """DeepSeek's causal attention, without its projections.

    Up to 8 queries a sequence take the absorbed form: all heads attend to one cached vector of
    `latent_dim + rope_dim`, whose first `latent_dim` elements are also the values. More queries,
    and `backward`, take expanded heads, with keys of `head_dim + rope_dim` and values of
    `value_dim`. With `top_k`, each query attends in the absorbed form to that many keys, which
    an indexer has chosen for it. `kv_write` adds the kernel that rotates the new tokens and
    appends them to the cache.
    """

    columns: ClassVar[Columns] = Columns(
        required=("batch", "q_len", "kv_len", "heads", "dtype"),
        optional={"latent_dim": 512, "rope_dim": 64, "head_dim": 128, "value_dim": 128}
        | {"kv_dtype": "dtype", "top_k": 0, "kv_write": False, "backward": False, **CONDITIONS},
        group=("batch", "heads"),
        parameters=("latent",),
    )

    batch: Array
    q_len: Array
    kv_len: Array
    heads: Array
    latent_dim: Array
    rope_dim: Array
    head_dim: Array
    value_dim: Array
    kv_dtype_code: Array
    top_k: Array
    kv_write: Array
    backward: Array

    def __init__(
        self,
        batch: ArrayLike,
        q_len: ArrayLike,
        kv_len: ArrayLike,
        heads: ArrayLike,
        dtype: Names = "bf16",
        *,
        latent_dim: ArrayLike = 512,
        rope_dim: ArrayLike = 64,
        head_dim: ArrayLike = 128,
        value_dim: ArrayLike = 128,
        kv_dtype: Names | None = None,
        top_k: ArrayLike = 0,
        backward: ArrayLike = False,
        kv_write: ArrayLike = False,
        cache: Names = "warm",
        clock: Names = "burst",
        timer: Names = "graph",
        sm_clock_mhz: ArrayLike = 0,
        memory_mhz: ArrayLike = 0,
    ):
        self._set_kernel(
            cache,
            clock,
            timer,
            sm_clock_mhz,
            memory_mhz,
            batch=size("batch", batch),
            q_len=size("q_len", q_len),
            kv_len=size("kv_len", kv_len),
            heads=size("heads", heads),
            latent_dim=size("latent_dim", latent_dim),
            rope_dim=size("rope_dim", rope_dim, zero=True),
            head_dim=size("head_dim", head_dim),
            value_dim=size("value_dim", value_dim),
            dtype_code=dtype_code(dtype),
            kv_dtype_code=dtype_code(dtype if kv_dtype is None else kv_dtype),
            top_k=size("top_k", top_k, zero=True),
            kv_write=flag("kv_write", kv_write),
            backward=flag("backward", backward),
        )

    @property
    def kv_dtype(self) -> Any:
        return names(self.kv_dtype_code, DTYPES)

    def _form(self) -> _Form:
        sparse = self.top_k > 0
        absorbed = sparse | ((self.q_len <= flash.DECODE_QUERIES) & (self.backward == 0))
        # A prompt is expanded however short it is, since nothing of it is cached yet.
        absorbed &= sparse | (self.kv_len > self.q_len)
        reach = xp.where(sparse, xp.minimum(self.top_k, self.kv_len), self.kv_len)
        queries = xp.minimum(self.q_len, self.kv_len)
        short = xp.maximum(reach - (self.kv_len - queries) - 1, 0)
        key_dim = xp.where(absorbed, self.latent_dim, self.head_dim) + self.rope_dim
        value_dim = xp.where(absorbed, self.latent_dim, self.value_dim)
        token = xp.where(absorbed, key_dim, self.heads * (key_dim + value_dim))
        cached = self.batch * xp.minimum(reach * self.q_len, self.kv_len) * token
        keys = reach - short * (short + 1) / (2 * queries)
        return _Form(absorbed, key_dim, value_dim, keys, cached)

    def demand(self) -> Demand:
        form = self._form()
        rows = self.batch * self.q_len * self.heads * (form.key_dim + form.value_dim)
        flops = 2 * rows * form.keys * xp.where(self.backward > 0, BACKWARD_MMAS, 1)
        moved = form.cached * bytes_of(self.kv_dtype_code) + rows * bytes_of(self.dtype_code)
        return Demand(flops, moved * (1 + self.backward), self.dtype_code)

    def run(self, hw: Hardware, smooth: bool) -> Run:
        form = self._form()
        p = _call(self, form, hw)
        # wgmma takes 64 rows. Other MMAs can lay a few heads along their columns.
        least = relax.mix(hw.sm.async_mma * (1 - sm.has_tensor_memory(hw)), _TILE, _LEAST_ROWS)
        rows = smaller(least * relax.ceil(p.work.q_len * self.heads / least, smooth), _TILE)
        short = (self.q_len <= _TILE) & (self.kv_len <= _TILE)
        expanded = jnp.where(short, _TILE, flash.KEY_TILE)
        shape = relax.select(form.absorbed, (rows, _TILE), (expanded, expanded))
        tiles = flash.tiles(hw, p, shape, smooth)
        split = relax.select(
            form.absorbed, _shared_out(hw, tiles), flash.split(hw, p, tiles, smooth)
        )
        streams = [*_preparing(self, form, hw, p), merging(hw, p, split, block_rows=1)]
        return run_call(hw, p, tiles, split, streams, smooth)


def _call(work: LatentAttention, form: _Form, hw: Hardware) -> Call:
    """Under `top_k` no two queries share their keys, so each is a sequence of its own."""
    sparse, absorbed, stack = work.top_k > 0, form.absorbed, hw.latent
    plain = Attention(
        work.batch * jnp.where(sparse, work.q_len, 1),
        jnp.where(sparse, 1, work.q_len),
        jnp.where(sparse, form.keys, work.kv_len),
        work.heads,
        form.key_dim,
        work.dtype_code,
        kv_heads=jnp.where(absorbed, 1, work.heads),
        kv_dtype=work.kv_dtype_code,
        kv_write=True,
        backward=work.backward,
        split_kv=1,
        cache=work.cold,
    )
    object.__setattr__(plain, "queued", work.queued)
    p = flash.call(hw, plain)
    casts = p.casts & ~sparse  # FlashMLA's sparse kernels widen an 8-bit cache instead.
    neutral: dict[str, Any] = dict.fromkeys(("narrow_score_cost", "narrow_wide_cost"), 1.0)
    kernel = dataclasses.replace(
        hw.prefill,
        setup=jnp.where(absorbed, hw.gemm.setup, stack.setup),
        spill_cost=hw.decode.spill_cost,
        efficiency=stack.efficiency,
        tile_cost=jnp.where(absorbed, stack.absorbed_tile_cost, stack.tile_cost),
        split_cost=hw.decode.split_cost,
        narrow_mma_cost=jnp.where(casts, stack.narrow_mma_cost, 1),
        **neutral,
    )
    return p._replace(
        kernel=kernel,
        decodes=absorbed,
        casts=casts,
        generic=jnp.zeros((), bool),
        regroups=jnp.zeros(()),
        packed=jnp.where(absorbed, work.heads, 1),
        value_dim=form.value_dim,
        own_values=~absorbed,
        query_bytes=p.query_bytes * (1 + form.value_dim / form.key_dim) / 2,
        cache_bytes=form.cached * p.kv_size,
        # The tiles of one query run in step. Chosen keys may lie anywhere in their sequence.
        apart=jnp.where(absorbed, sparse * form.cached * p.kv_size / work.batch, p.apart),
    )


def _shared_out(hw: Hardware, tiles: Tiles) -> Split:
    """FlashMLA gives each SM an equal run of all the steps, and splits a tile where a run ends."""
    tuned, own = hw.library.tuned_sms / tiles.total, hw.sm.count / tiles.total
    # More SMs than the library knows are used only where merging costs little beside the steps.
    splits = clip(
        larger(tuned, smaller(own, tiles.most_steps / flash.LONG_STEPS)), 1, tiles.most_steps
    )
    busiest, merges = larger(splits / own, 1), smaller(splits - 1, 1)
    steps = larger(tiles.mean_steps / splits, 1)
    return Split(splits, merges, jnp.zeros(()), tiles.total * splits, busiest, steps)


def _preparing(work: LatentAttention, form: _Form, hw: Hardware, p: Call) -> list[Stream]:
    """The kernel that rotates the new tokens and caches them, and the cast to 8 bits."""
    tokens, wide = work.batch * work.q_len, larger(p.number.bytes, WIDE_BYTES)
    latent = tokens * (work.latent_dim + work.rope_dim)
    rotated = tokens * work.heads * work.rope_dim * wide * jnp.where(form.absorbed, 1, 2)
    inputs = tokens * work.heads * form.key_dim + ~form.absorbed * form.cached
    miss = larger(memory.loop_misses(hw, 2 * p.query_bytes + p.cache_bytes), work.cold)

    def stream(read: Array, written: Array, times: Array) -> Stream:
        blocks = larger((read + written) / hw.elementwise.block_bytes, 1)
        return Stream(read, written, blocks, miss, times=times)

    # In the absorbed form, the kernel that rotates the queries also casts them.
    fused = p.casts * form.absorbed * inputs
    read, written = rotated + (latent + fused) * wide, rotated + (latent + fused) * p.kv_size
    return [
        stream(read, written, work.kv_write),
        stream(inputs * wide, inputs * p.kv_size, p.casts & ~form.absorbed),
    ]
