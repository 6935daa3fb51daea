"""Attention with two warp groups that alternate, as in FlashAttention-3: what does overlap buy?

Only the order of the slots and their waits differ between the two kernels. The sizes are those of
the paper's ablation (Shah et al., arXiv 2407.08608, table 2), which measures 661 TFLOP/s when a
warp group's softmax overlaps its own matrix products, and 582 when it does not.
"""

from typing import Any

import diffperf as dp

TILE, HEAD_DIM, BYTES = 128, 128, 2
SOFTMAX_INSTRUCTIONS = 5
"""For each score: the maximum, scaling, the sum, the cast, and rescaling an output."""
FLOPS = 4.0 * 4 * 16 * 8448**2 * HEAD_DIM
"""Of the products alone, as the paper counts them."""
WGMMA_EFFICIENCY = 0.95
"""Of a loop of nothing but wgmma (Luo et al., arXiv 2501.12084)."""
WGMMA_LATENCY = 64
"""An estimate of the cycles in which a product's last results drain: the length of one wgmma."""


def attention(
    batch: int = 4, length: int = 8448, heads: int = 16, overlap: bool = True
) -> dp.TileKernel:
    scores, tile_bytes = TILE * TILE, TILE * HEAD_DIM * BYTES

    def product(name: str, **waits: Any) -> dp.Slot:
        # Each of the two warp groups reads the whole of the keys, or of the values.
        costs: dict[str, Any] = {"efficiency": WGMMA_EFFICIENCY, "shared_bytes": 2 * tile_bytes}
        costs["delay"] = WGMMA_LATENCY
        return dp.Slot(name, "tensor", 2 * scores * HEAD_DIM, **costs, **waits)

    loads = [
        dp.Slot("load keys", "copy", tile_bytes, refills="scores"),
        dp.Slot("load values", "copy", tile_bytes, refills="output"),
    ]
    softmax = [
        dp.Slot("softmax", "vector", 2 * SOFTMAX_INSTRUCTIONS * scores, after="scores"),
        dp.Slot("exponentials", "sfu", scores, after="softmax"),
    ]
    if overlap:  # The output of the step before runs beside this step's softmax.
        first = product("scores", after="load keys", after_previous="exponentials")
        loop = [*loads, first, product("output", after="load values"), *softmax]
    else:
        first = product("scores", after="load keys", after_previous="output")
        loop = [*loads, first, *softmax, product("output", after=("exponentials", "load values"))]

    head_bytes = length * HEAD_DIM * BYTES
    return dp.TileKernel(
        prologue=[dp.Slot("load queries", "copy", tile_bytes)],
        loop=loop,
        epilogue=[
            dp.Slot("normalise", "shared", tile_bytes),
            dp.Slot("store", "store", tile_bytes, after="normalise"),
        ],
        steps=length / TILE,
        blocks=batch * heads * length / TILE,
        warp_groups=2,
        stages=2,
        threads=384,
        registers=168,
        shared_bytes=5 * tile_bytes,
        footprint=3 * batch * heads * head_bytes,
        reuse_distance=4 * head_bytes,  # The SMs work on two heads at a time.
        multicast=2,
        tma=True,
        persistent=True,
        sm_clock_mhz=1830,  # As in the paper.
    )


if __name__ == "__main__":
    h100 = dp.load_hardware("h100")
    for overlap in (True, False):
        result = dp.simulate(h100, attention(overlap=overlap))
        tflops, busy = FLOPS / result.time / 1e12, result.counters
        print(
            f"{overlap=}: {tflops:.0f} TFLOP/s, tensor cores {busy['tensor_utilisation']:.0%} busy"
        )
