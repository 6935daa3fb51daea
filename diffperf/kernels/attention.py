"""Fused attention, built as FlashAttention is: a block keeps a query tile and streams the keys."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from diffperf.arrays import xp
from diffperf.dtypes import DTYPES
from diffperf.hardware.model import Hardware
from diffperf.kernels import flash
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
from diffperf.kernels.flash import Call
from diffperf.kernels.flash_launch import BACKWARD_MMAS, merging, run_call
from diffperf.sim import memory
from diffperf.sim.relax import larger, smaller
from diffperf.workload import Names, dtype_code, flag, names, require, size

_WRITE_THREADS = 512


class Attention(TypedKernel):
    """Fused attention: `batch` sequences, each of `q_len` queries against `kv_len` keys.

    Decode is `q_len=1`. With `causal`, the queries are the last `q_len` positions. `window`
    limits how far back each query looks (0: no limit). `kv_heads` defaults to `heads` and
    `kv_dtype` to `dtype`. `kv_write` adds the kernel that appends the new keys and values to
    a paged cache. `backward` is the gradient pass instead of the forward one. `split_kv`
    forces that many splits of the keys; 0 lets the mapper choose.
    """

    columns: ClassVar[Columns] = Columns(
        required=("batch", "q_len", "kv_len", "heads", "head_dim", "dtype"),
        optional={"kv_heads": "heads", "causal": True, "window": 0, "kv_dtype": "dtype"}
        | {"kv_write": False, "backward": False, **CONDITIONS},
        group=("heads", "kv_heads", "head_dim"),
        parameters=("attention", "prefill", "decode", "cache_write"),
    )

    batch: Array
    q_len: Array
    kv_len: Array
    heads: Array
    head_dim: Array
    kv_heads: Array
    causal: Array
    window: Array
    kv_dtype_code: Array
    kv_write: Array
    backward: Array
    split_kv: Array

    def __init__(
        self,
        batch: ArrayLike,
        q_len: ArrayLike,
        kv_len: ArrayLike,
        heads: ArrayLike,
        head_dim: ArrayLike,
        dtype: Names = "bf16",
        *,
        kv_heads: ArrayLike | None = None,
        causal: ArrayLike = True,
        window: ArrayLike | None = 0,
        kv_dtype: Names | None = None,
        kv_write: ArrayLike = False,
        backward: ArrayLike = False,
        split_kv: ArrayLike = 0,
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
            head_dim=size("head_dim", head_dim),
            kv_heads=size("kv_heads", heads if kv_heads is None else kv_heads),
            causal=flag("causal", causal),
            window=size("window", 0 if window is None else window, zero=True),
            dtype_code=dtype_code(dtype),
            kv_dtype_code=dtype_code(dtype if kv_dtype is None else kv_dtype),
            kv_write=flag("kv_write", kv_write),
            backward=flag("backward", backward),
            split_kv=size("split_kv", split_kv, zero=True),
        )
        require(self.kv_heads <= self.heads, "kv_heads must not exceed heads")

    @property
    def kv_dtype(self) -> Any:
        return names(self.kv_dtype_code, DTYPES)

    def demand(self) -> Demand:
        queries, keys = self.q_len, self.kv_len
        reach = xp.where(self.window > 0, xp.minimum(self.window, keys), keys)
        # Under a causal mask, queries that are not yet `reach` from the start miss a triangle.
        early = xp.maximum(reach - xp.maximum(keys - queries, 0) - 1, 0)
        seeing = xp.where(self.causal > 0, xp.minimum(queries, keys), queries)
        scores = seeing * reach - self.causal * early * (early + 1) / 2
        # Benchmarks count a causal mask as exactly half, which takes half of its diagonal.
        diagonal = self.causal * (queries > 1) * xp.maximum(reach - keys + seeing, 0)
        each = 4 * self.heads * xp.where(self.backward > 0, BACKWARD_MMAS, 1)

        touched = xp.minimum(reach + queries - 1, keys)
        cache = 2 * self.kv_heads * touched * bytes_of(self.kv_dtype_code)
        activations = 2 * self.heads * queries * bytes_of(self.dtype_code)
        rows = self.batch * self.head_dim
        moved = rows * (cache + activations) * (1 + self.backward)
        quoted = rows * each * (scores - diagonal / 2)
        return Demand(rows * each * scores, moved, self.dtype_code, quoted_flops=quoted)

    def run(self, hw: Hardware, smooth: bool) -> Run:
        p = flash.call(hw, self)
        tiles = flash.tiles(hw, p, flash.tile_shape(hw, p, smooth), smooth)
        split = flash.split(hw, p, tiles, smooth)
        return run_call(hw, p, tiles, split, [*_helpers(hw, p), merging(hw, p, split)], smooth)


def _helpers(hw: Hardware, p: Call) -> list[Stream]:
    """The kernels before attention: the cache write, and casting or packing the queries."""
    work, write, stack = p.work, hw.cache_write, hw.attention
    queries, gap = p.query_bytes, hw.launch.gap
    tokens, io_size = work.batch * work.q_len, larger(p.number.bytes, WIDE_BYTES)
    fresh = 2 * tokens * work.kv_heads * work.head_dim
    miss = larger(memory.loop_misses(hw, 2 * queries + fresh * (io_size + p.kv_size)), work.cold)
    threads = smaller(work.kv_heads * work.head_dim / _WRITE_THREADS, 1)
    held = write.token_cost * threads**write.growth
    append = Stream(
        read=fresh * io_size,
        written=fresh * p.kv_size,
        blocks=tokens,
        miss=miss,
        effort=jnp.where(p.narrow, write.narrow_byte_cost, write.byte_cost),
        block_cycles=held * jnp.where(p.narrow, write.narrow_token_cost, 1),
        times=work.kv_write,
    )
    chunks = larger(queries / hw.elementwise.block_bytes, 1)
    cast = Stream(
        queries, queries * p.kv_size / io_size, chunks, miss, stack.cast_cost, times=p.casts
    )
    # With one sequence or one KV head, a view packs the queries and nothing is copied.
    copies = p.decodes & (p.packed > 1) & (work.kv_heads > 1) & (work.batch > 1)
    regroup = Stream(
        read=queries,
        written=queries,
        blocks=chunks,
        miss=1.0,
        effort=stack.regroup_cost,
        setup=stack.regroup_setup - gap,
        times=copies * p.regroups,
    )
    return [append, cast, regroup]
