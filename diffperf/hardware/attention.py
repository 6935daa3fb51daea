"""The fitted costs of attention libraries."""

import equinox as eqx
from jax import Array

from diffperf.hardware.fields import cycles, fitted, seconds, share
from diffperf.hardware.software import dram_efficiency, tensor_efficiency


def _ratio(meaning: str, prior: float = 1.0, high: float = 6.0, spread: float = 0.5) -> Array:
    return fitted(meaning, prior=prior, bounds=(0.1, high), spread=spread)


class AttentionKernel(eqx.Module):
    """The attention kernel of one phase. Prefill and decode each have their own.

    A tile is one block of queries. Its main loop takes a step for each block of keys. The `narrow_`
    parameters apply when the KV cache has 8 bits.
    """

    setup: Array = seconds("Scheduling kernel and set-up", 3e-6)
    spill_cost: Array = seconds("Ramp-up and write-back when the data does not fit in L2", 3e-6)
    efficiency: Array = tensor_efficiency(0.85)
    score_cost: Array = fitted("CUDA-core work on each score", "FLOP", prior=16, bounds=(2, 80))
    step_floor: Array = cycles("Fixed time of a main-loop step", 300)
    interference: Array = share("Slowdown when memory traffic takes as long as the loop", 0.1)
    tile_cost: Array = cycles("Fixed time of a tile: scheduling, filling and draining", 2500)
    width_cost: Array = cycles("Time that each element of head_dim adds to a tile", 6)
    store_rate: Array = fitted(
        "Queries and outputs that one SM moves outside the loop",
        "B/cycle",
        prior=48,
        bounds=(6, 256),
    )
    mask_cost: Array = cycles("Added time of a tile that a sliding window masks", 800)
    tail: Array = share("Share of the last wave's idle time that scheduling does not recover", 0.6)
    split_cost: Array = seconds("Fixed cost of combining split-KV partial outputs", 1.5e-6)
    split_interval: Array = cycles("Time that each further split adds to combining them", 200)
    combine_cost: Array = cycles("SM time of the combining kernel for each query and head", 30)
    narrow_mma_cost: Array = _ratio("MMA time with an 8-bit cache, over 16-bit", spread=0.4)
    narrow_score_cost: Array = _ratio("Softmax time with an 8-bit cache, over 16-bit")
    narrow_wide_cost: Array = _ratio(
        "Further slowdown with an 8-bit cache at head_dim 256, which spills", 1.2
    )


class AttentionStack(eqx.Module):
    """What prefill and decode have in common.

    To pack heads is to put the queries of all heads that share a KV head into one tile. To split
    the keys is to divide them among several blocks, whose partial outputs are then combined.
    """

    dram_efficiency: Array = dram_efficiency()
    load_rate: Array = fitted(
        "Keys and values that one block gathers from a paged cache",
        "B/cycle",
        prior=40,
        bounds=(6, 160),
    )
    mask_setup: Array = seconds("Added set-up of a decode kernel with a sliding window", 1e-6)
    plain_setup: Array = _ratio("Set-up without a paged cache to write to, over that with one", 0.6)
    softmax_exposed: Array = share("Share of the softmax that asynchronous MMAs cannot hide", 0.4)
    diagonal_cost: Array = _ratio("Added softmax time of the step that the causal mask cuts", 0.5)
    longest_first: Array = fitted(
        "How far running a sequence's longest tiles first evens out the end",
        prior=1.0,
        bounds=(0.01, 50.0),
        spread=1.5,
    )
    drift: Array = share("Share of a head's keys by which the blocks that read them run apart", 0.3)
    max_splits: Array = fitted(
        "Most splits of the keys", prior=32, bounds=(4, 160), source="FlashAttention's heuristics"
    )
    sequence_cost: Array = cycles("Serial time of deciding one sequence's splits", 20)
    search_cost: Array = cycles(
        "Time for a block to skip one sequence on the way to its next tile", 8
    )
    packed_cost: Array = _ratio("Time to move the queries of 2 to 16 packed heads, over unpacked")
    odd_group_cost: Array = _ratio(
        "Time to move the queries of an unusual number of packed heads, over unpacked", 1.5
    )
    odd_head_cost: Array = _ratio(
        "Slowdown of the generic kernel's loop", 1.5, high=40.0, spread=1.0
    )
    narrow_tile_cost: Array = _ratio("`width_cost` with an 8-bit cache, over 16-bit")
    cast_cost: Array = _ratio("Time of casting the queries to 8 bits, over a plain copy", 0.8)
    energy: Array = _ratio(
        "Energy of attention's arithmetic over that of a GEMM with as many FLOPs", spread=0.25
    )
    narrow_energy: Array = _ratio(
        "Energy of the arithmetic with an 8-bit cache, over a 16-bit GEMM's", 0.5, spread=0.3
    )
    traffic_energy: Array = _ratio("Energy of its L2 traffic over a GEMM's", spread=0.3)
    regroup_setup: Array = seconds("Fixed cost of the copies that pack the queries", 4e-6)
    regroup_cost: Array = _ratio(
        "Time of the copies that pack the queries, over a plain copy", 2.0, high=20.0
    )


class CacheWrite(eqx.Module):
    """The kernel that appends keys and values to a paged cache, one block for each token."""

    token_cost: Array = cycles("SM time of one token whose block has the most threads, 512", 1200)
    head_cost: Array = cycles("SM time of each KV head, which has a warp to itself", 15)
    growth: Array = fitted(
        "A token's SM time goes as its block's threads to this power",
        prior=1.3,
        bounds=(0.5, 2.5),
        spread=0.3,
    )
    narrow_token_cost: Array = _ratio("A token's SM time with an 8-bit cache, over 16-bit", 1.5)
    byte_cost: Array = _ratio("Time of the bytes, over a plain copy", 1.3)
    narrow_byte_cost: Array = _ratio(
        "Time of the bytes with an 8-bit cache, over a plain copy", 2.5, high=12.0
    )
