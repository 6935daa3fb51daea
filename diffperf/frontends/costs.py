"""The kernels that operations become, by rules that are the same in every framework.

Equal kernels are one object, which a program stores and simulates once.
"""

import functools
import math
from typing import NamedTuple

from diffperf.frontends.graph import Buffer, Streamed, Value
from diffperf.kernels.attention import Attention
from diffperf.kernels.elementwise import Elementwise
from diffperf.kernels.gemm import Gemm

# Instructions for each element, roughly. They matter only in kernels with much arithmetic.
MOVE, ARITHMETIC, TRANSCENDENTAL, ITERATIVE = 0, 1, 8, 100

NOT_MODELLED = "not modelled, so charged one pass over its inputs and outputs"

_LONGEST_ROW = 2**16
"""Elements that one thread block can hold while it reduces them and uses the result."""


class Product(NamedTuple):
    """The sizes of a `Gemm`."""

    m: float
    n: float
    k: float
    batch: float = 1

    @property
    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k * self.batch


class AttentionShape(NamedTuple):
    """The arguments of an `Attention`. A causal mask starts at the first query and first key."""

    batch: float
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: float
    dtype: str
    causal: bool = False
    window: int = 0

    def matmul_flops(self, backward: bool) -> float:
        """The FLOPs of the two products with no mask, or of their four gradients."""
        scores = self.batch * self.heads * self.q_len * self.kv_len
        return (8.0 if backward else 4.0) * scores * self.head_dim


def implicit_gemm(image: float, positions: float, channels: int, k: float, groups: int) -> Product:
    """A convolution as a product of its output's `positions` and `channels`, over `k` taps.

    `image` is the number of elements in its input.
    """
    m, n = positions, channels / groups
    # Overlapping windows are read from memory once. Moving rows into columns keeps the FLOPs,
    # the tiles and the output, and shrinks the left operand back towards the image.
    overlap = m * k * groups / max(image, 1)
    fold = max(int(min(overlap, math.sqrt(m / n))), 1) if n > 1 else 1
    return Product(m / fold, n * fold, k, groups)


@functools.lru_cache(maxsize=4096)
def product(shape: Product, dtype: str, convolution: bool = False) -> Gemm | Streamed:
    depthwise = convolution and shape.batch > 1 and min(shape.m, shape.n) == 1
    if depthwise or shape.m == shape.n == 1:  # Nothing is reused, so tensor cores cannot help.
        return Streamed(shape.flops, joins_readers=False)
    m, n, k, batch = (max(size, 1) for size in shape)
    return Gemm(m, n, k, dtype, batch=batch).in_model()


@functools.lru_cache(maxsize=4096)
def attention(shape: AttentionShape, backward: bool) -> Attention:
    # `Attention` aligns its mask with the last key instead, so drop the keys that no query sees.
    keys = min(shape.kv_len, shape.q_len) if shape.causal else shape.kv_len
    return Attention(
        shape.batch,
        shape.q_len,
        keys,
        shape.heads,
        shape.head_dim,
        shape.dtype,
        kv_heads=shape.kv_heads,
        causal=shape.causal and keys == shape.q_len,
        window=shape.window,
        backward=backward,
    ).in_model()


@functools.lru_cache(maxsize=4096)
def elementwise(read: float, written: float, flops: float) -> Elementwise:
    return Elementwise(read, max(written, 1), flops=flops).in_model()


def reduction(flops: float, row: int) -> Streamed:
    """Work that needs all `row` elements of a row before it has a result."""
    return Streamed(flops, joins_readers=row <= _LONGEST_ROW)


def gathered(table: Value, output: Buffer) -> Value:
    """The part of a table that a gather reads."""
    return table._replace(bytes=min(table.bytes, output.bytes), view=id(output))
