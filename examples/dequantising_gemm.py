"""A GEMM whose 4-bit weights are unpacked to fp16 in its loop: when does that beat fp16 weights?

It ends with a gradient, which says what a chip would need more of to run this kernel faster.
"""

import jax
import jax.numpy as jnp
from jax import Array

import diffperf as dp

TILE_N, TILE_K, STAGES = 128, 128, 4
UNPACK_INSTRUCTIONS = 1.5
"""For each weight: a mask, a subtraction and a scaling handle two at a time."""


def dequantising_gemm(m: Array | int, n: int = 16384, k: int = 8192) -> dp.TileKernel:
    tile_m = jnp.clip(8 * jnp.ceil(m / 8), 8, 128)
    weights, inputs = TILE_N * TILE_K, tile_m * TILE_K
    stage = weights / 2 + inputs * 2
    return dp.TileKernel(
        loop=[
            dp.Slot("load", "copy", stage, refills="multiply"),
            dp.Slot(
                "unpack",
                "vector",
                2 * UNPACK_INSTRUCTIONS * weights,
                after="load",
                shared_bytes=weights / 2,
            ),
            dp.Slot(
                "multiply",
                "tensor",
                2 * tile_m * weights,
                after="unpack",
                efficiency=0.95,
                shared_bytes=2 * inputs * 2,
            ),
        ],
        epilogue=[dp.Slot("store", "store", tile_m * TILE_N * 2)],
        steps=k / TILE_K,
        blocks=jnp.ceil(m / tile_m) * n / TILE_N,
        warp_groups=2,
        stages=STAGES,
        threads=384,
        registers=168,
        shared_bytes=STAGES * stage,
        footprint=n * k / 2 + m * k * 2,
        reuse_distance=2**23,
        tma=True,
        persistent=True,
        cache="cold",
    )


if __name__ == "__main__":
    h100, m = dp.load_hardware("h100"), jnp.array([1, 16, 128, 1024])
    packed = dp.simulate(h100, dequantising_gemm(m))
    plain = dp.simulate(h100, dp.Gemm(m, 16384, 8192, "fp16", cache="cold"))
    for row in zip(m, plain.time / packed.time, packed.bottleneck, strict=True):
        print("m={}: {:.2f} times as fast as fp16 weights, mostly {}".format(*row))

    slopes = jax.grad(lambda hw: jnp.log(dp.simulate(hw, dequantising_gemm(16)).time))(h100)
    for path in ("dram.bandwidth", "sm.fp32_rate", "sm.tensor_rate"):
        print(
            f"1% more {path} changes the time at m=16 by {slopes.get(path) * h100.get(path):+.2f}%"
        )
