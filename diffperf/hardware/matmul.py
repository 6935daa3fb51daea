"""The fitted costs of GEMM libraries, and of the mixture-of-experts kernels built on them."""

import equinox as eqx
from jax import Array

from diffperf.hardware.fields import cycles, fitted, seconds, share
from diffperf.hardware.software import dram_efficiency, output_footprint, tensor_efficiency


class GemmStack(eqx.Module):
    """A GEMM library. There is one for 16 bits and wider, one for narrower, one for experts."""

    setup: Array = seconds("Kernel set-up: descriptors, barriers and the first addresses", 0.4e-6)
    efficiency: Array = tensor_efficiency(0.92)
    dram_efficiency: Array = dram_efficiency()
    step_floor: Array = cycles("Least time of a main-loop step: barriers and dependent MMAs", 150)
    interference: Array = share("Slowdown when DRAM traffic takes as long as the loop", 0.2)
    tile_cost: Array = cycles("Fixed time between tiles: scheduling and draining the MMAs", 800)
    exposed_rate: Array = fitted(
        "Output for each cycle of epilogue that the next tile cannot hide",
        "B/cycle",
        prior=128,
        bounds=(4, 2048),
        spread=1.0,
        source="outputs pass through shared memory, which takes 128 B/cycle",
        pinned=True,
    )
    store_rate: Array = fitted(
        "Output that one SM's last epilogue writes",
        "B/cycle",
        prior=48,
        bounds=(4, 512),
        spread=0.8,
    )
    coarseness: Array = share("How far tiles stay from the size that divides m evenly", 0.3)
    short_cost: Array = share("Slowdown of a loop whose only step k leaves empty", 0.15)


class Tiles(eqx.Module):
    """What the main loops of all GEMM libraries have in common."""

    shared_cost: Array = fitted(
        "Shared-memory traffic over the least that the tile needs",
        prior=1.2,
        bounds=(1.0, 3.0),
        spread=0.2,
    )
    operand_interference: Array = share("Slowdown when operand reads take as long as MMAs", 0.1)
    l2_interference: Array = share("Slowdown when L2 traffic takes as long as the loop", 0.1)
    write_stall: Array = share("Share of the output's DRAM time for which the loop waits", 0.1)
    empty_load: Array = fitted(
        "Time to fill the part of a stage that lies outside the matrix, over that of loading it",
        prior=1.0,
        bounds=(0.02, 4.0),
    )
    drift: Array = fitted(
        "How far apart blocks that share a panel run, over the gap between starts",
        prior=0.3,
        bounds=(0.002, 1.0),
        source="the nearest to `template.drift` that H100's GEMM times allow",
        pinned=True,
    )
    merged: Array = share("Share of repeated loads that merge with another SM's before L2", 0.15)
    multicast_load: Array = fitted(
        "Time that a stage takes to reach an SM when part of it is multicast, over that without",
        prior=0.8,
        bounds=(0.4, 1.0),
        spread=0.2,
    )
    ragged_cost: Array = share("Slowdown of a loop whose last token tile is empty", 0.1)


class Dense(eqx.Module):
    """What only dense GEMMs have: split-K, fallbacks, a cast input, and their benchmark."""

    split_cost: Array = seconds("Fixed cost of reducing split-K partial sums", 2.5e-6)
    split_overlap: Array = share("Share of that cost which hides behind DRAM traffic", 0.3)
    split_interval: Array = cycles("Time that each further split adds to the reduction", 20)
    split_steps: Array = fitted("Fewest steps that a split is given", prior=4, bounds=(1, 32))
    split_fill: Array = fitted(
        "Blocks for each SM that splitting aims at", prior=1.4, bounds=(0.3, 4.0), spread=0.3
    )
    skinny_cost: Array = cycles("Added time of a step for up to 8 tokens, on wide weights", 20)

    max_splits: Array = fitted("Most splits of k", prior=32, bounds=(4, 256))
    fp32_efficiency: Array = fitted(
        "Share of the CUDA cores' rate that an fp32 GEMM reaches",
        prior=0.85,
        bounds=(0.2, 1.0),
        spread=0.2,
    )
    unaligned_cost: Array = fitted(
        "Main-loop slowdown when rows are aligned to 2 bytes, not 16", prior=4.5, bounds=(1.0, 16.0)
    )
    cast_cost: Array = fitted(
        "Time of scaling and casting the input, over a plain copy", prior=2.0, bounds=(0.5, 8.0)
    )
    cast_row_cost: Array = cycles("SM time to find the scale of one input row", 1000)
    pair_cost: Array = fitted(
        "Slowdown of a quantised layer whose last pair of token tiles is empty",
        prior=0.2,
        bounds=(0.005, 2.0),
        spread=1.0,
    )
    replay: Array = seconds(
        "Replaying and timing a graph of GEMMs, which share the cost", 2e-6, scope="harness"
    )
    weight_copies: Array = fitted(
        "Most weight buffers that a benchmark rotates through",
        prior=5,
        bounds=(1, 12),
        spread=0.4,
        source="aiconfigurator's GEMM collectors",
        scope="harness",
    )
    weight_footprint: Array = fitted(
        "L2 that those buffers take, over their size",
        prior=1.2,
        bounds=(1.0, 4.0),
        spread=0.3,
        scope="harness",
    )
    output_footprint: Array = output_footprint()


class Template(eqx.Module):
    """GEMMs with a stated tiling whose warps all load and multiply, as Triton compiles them."""

    warp_instructions: Array = fitted(
        "Instructions of each warp in a step, for addresses, masks and barriers",
        prior=50,
        bounds=(2, 400),
        spread=0.8,
    )
    drift: Array = fitted(
        "As `tiles.drift`, for blocks that start whenever an SM has room",
        prior=0.5,
        bounds=(0.02, 1.0),
        source="DRAM counters of github.com/HamzaElshafie/h100_gemm",
        pinned=True,
    )
    load_delay: Array = cycles("Time that committing and awaiting a stage's copies adds", 200)
    ring_exposed: Array = fitted(
        "Share of the time to issue a tile's first ring of loads that nothing overlaps",
        prior=0.85,
        bounds=(0.02, 1.5),
        spread=1.0,
    )
    store_rate: Array = fitted(
        "Output that one SM's epilogues write", "B/cycle", prior=30, bounds=(4, 128), spread=0.8
    )


class Routing(eqx.Module):
    """The kernels around a mixture of experts' two grouped GEMMs, and the experts' load."""

    setup: Array = seconds("Top-k, sorting and index kernels for one token", 15e-6, high=100e-6)
    token_cost: Array = cycles("SM time to route one token to one expert", 100)
    cast_setup: Array = seconds("Added kernels that scale and cast 8-bit inputs", 2e-6)
    pick_cost: Array = seconds("Time that each of a token's experts adds to the top-k", 0.3e-6)
    permute_cost: Array = fitted(
        "Time of gathering and activating rows, over a plain copy", prior=1.0, bounds=(0.2, 6.0)
    )
    combine_cost: Array = fitted(
        "Time of the weighted sum of outputs, over a plain copy", prior=1.3, bounds=(0.3, 6.0)
    )
    imbalance: Array = fitted(
        "Busiest rank's excess load, over that of normal order statistics",
        prior=1.0,
        bounds=(0.3, 3.0),
        spread=0.3,
    )
    tail: Array = fitted(
        "Weight of the loads' skewness in the busiest rank's excess load",
        prior=1 / 6,
        bounds=(0.005, 1.0),
        spread=0.7,
        source="the Cornish-Fisher expansion",
    )
    padding: Array = fitted(
        "Rows that uneven loads add to each expert's tiles", prior=60, bounds=(2, 400), spread=0.8
    )
    sparsity: Array = fitted(
        "Expected rows from which an expert is sure to be used", prior=1.0, bounds=(0.2, 3.0)
    )
