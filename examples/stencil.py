"""A five-point stencil on a square fp32 grid: how many rows should a block load ahead?

Each block walks down a strip of the grid. It loads a band of rows into a ring of buffers in shared
memory, computes that band from there, and stores it.
"""

import numpy as np
from jax.typing import ArrayLike

import diffperf as dp

WIDTH, BAND, STRIP = 256, 8, 8192
"""The columns of a block, the rows of one step, and the rows of one block."""
BYTES = 4


def stencil(size: int = 16384, stages: ArrayLike = 2) -> dp.TileKernel:
    points, with_halo = BAND * WIDTH, (BAND + 2) * (WIDTH + 2)
    return dp.TileKernel(
        loop=[
            dp.Slot("load", "copy", with_halo * BYTES, refills="update"),
            # One multiplication and four multiply-adds, each an instruction that counts two FLOPs.
            dp.Slot("update", "vector", 10 * points, after="load", shared_bytes=5 * BYTES * points),
            dp.Slot("store", "store", points * BYTES, after="update"),
        ],
        steps=STRIP / BAND,
        blocks=size**2 / (WIDTH * STRIP),
        stages=stages,
        threads=WIDTH,
        shared_bytes=stages * with_halo * BYTES,
        footprint=size**2 * BYTES,
        # A halo was read one step ago, so L2 has had to keep only a few rows of each strip.
        reuse_distance=size**2 / STRIP * BAND * BYTES,
    )


if __name__ == "__main__":
    h100, stages = dp.load_hardware("h100"), np.array([1, 2, 4, 8])
    result = dp.simulate(h100, stencil(stages=stages))
    for row in zip(
        stages, result.time * 1e6, result.bottleneck, result.occupancy_limit, strict=True
    ):
        print("{} stages: {:.0f} us, mostly {}; occupancy limited by {}".format(*row))
