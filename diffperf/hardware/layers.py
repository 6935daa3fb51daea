"""The fitted costs of latent attention, scans, quantised products and expert dispatch.

These kernels also use the parameters of attention, GEMMs or the links. Only their own are here.
"""

import equinox as eqx
from jax import Array

from diffperf.hardware.fields import cycles, fitted, seconds
from diffperf.hardware.software import tensor_efficiency


def _efficiency(kind: str, prior: float) -> Array:
    meaning = f"Share of the tensor rate in a grouped product {kind}"
    return fitted(meaning, prior=prior, bounds=(0.1, 1.0), spread=0.3)


class Latent(eqx.Module):
    """Latent attention: FlashMLA over the latent cache, and a fused kernel over expanded heads."""

    setup: Array = seconds("Scheduling and set-up of the kernel for expanded heads", 6e-6)
    efficiency: Array = tensor_efficiency(0.85)
    narrow_mma_cost: Array = fitted(
        "MMA time with an 8-bit cache, over 16-bit", prior=0.8, bounds=(0.3, 3.0), spread=0.3
    )
    tile_cost: Array = cycles("Fixed time of a tile of expanded heads", 3000)
    absorbed_tile_cost: Array = cycles("Fixed time of a tile over the latent cache", 5000)


class Quantised(eqx.Module):
    """GEMMs in quantised formats.

    The parameters up to `lone_tile_cost` describe fp8 with a scale for each block of 128, as in
    DeepGEMM. The rest describe weights that are widened to the inputs' precision, as in Marlin.
    """

    block_efficiency: Array = fitted(
        "Share of the tensor rate in a loop that rescales its sums after each block",
        prior=0.75,
        bounds=(0.2, 1.0),
        spread=0.2,
        source="DeepGEMM's README: up to 1,550 TFLOP/s on H800",
    )
    block_step_floor: Array = cycles("Least time of a main-loop step with block scales", 300)
    block_tile_cost: Array = cycles("Fixed time between tiles with block scales", 1200)
    cast_cost: Array = fitted(
        "Time of scaling and casting its input, over a plain copy", prior=1.0, bounds=(0.3, 8.0)
    )
    cast_block_cost: Array = cycles("SM time of one thread block that scales its input", 200)
    edge_cost: Array = fitted(
        "Time to fill a row of a stage that lies outside the matrix, over that of loading it",
        prior=2.0,
        bounds=(0.1, 12.0),
    )
    lone_tile_cost: Array = fitted(
        "Slowdown of its largest tiles where they run in one wave, without a cluster",
        prior=1.5,
        bounds=(0.5, 8.0),
    )
    widen_cost: Array = fitted(
        "A thread's instructions to unpack and scale one narrow weight",
        prior=2.0,
        bounds=(0.2, 20.0),
        source="estimate from Marlin's dequantisation (Frantar et al., arXiv 2408.11743)",
        pinned=True,
    )
    widened_efficiency: Array = tensor_efficiency(0.8)
    widened_splits: Array = fitted(
        "Most splits of k in a product that widens its weights", prior=7, bounds=(1, 64)
    )


class QuantisedExperts(eqx.Module):
    """Quantised formats in a mixture of experts, which has its own kernels for them."""

    block_efficiency: Array = _efficiency("with block scales", 0.6)
    block_cast_cost: Array = fitted(
        "Time of scaling and casting both products' inputs, over a plain copy",
        prior=1.5,
        bounds=(0.2, 16.0),
    )
    block_expert_cost: Array = fitted(
        "Time to lay out the scales of each of a rank's experts, used or not",
        "s",
        prior=1e-7,
        bounds=(1e-9, 2e-6),
        spread=1.0,
    )
    widened_efficiency: Array = _efficiency("that widens its weights, as Marlin's", 0.5)
    widened_setup: Array = seconds("Added kernels that align and sum its rows", 15e-6, 200e-6)
    mxfp4_efficiency: Array = _efficiency("with MXFP4 weights, as Triton's", 0.5)
    pick_cost: Array = fitted(
        "Time of clearing and activating a row for each pick of any rank, over a plain copy",
        prior=1.0,
        bounds=(0.1, 8.0),
    )
    mxfp4_setup: Array = seconds(
        "Added kernels that route tokens to the MXFP4 product", 30e-6, 200e-6
    )


class ScanStack(eqx.Module):
    """The kernels of the gated delta rule and Mamba-2."""

    efficiency: Array = fitted(
        "Share of the tensor rate in a chunk's small, dependent products",
        prior=0.5,
        bounds=(0.05, 1.0),
        spread=0.4,
    )
    solve_cost: Array = cycles("Time for each row of the delta rule's triangular solve", 40)
    state_cost: Array = cycles("Fixed time of a chunked block: descriptors and the state", 4000)


class DispatchStack(eqx.Module):
    """DeepEP's kernels, which carry tokens to their experts and back.

    The parameters up to `sum_rate` describe its throughput mode, and the rest its low-latency mode.
    """

    setup: Array = seconds("Exchanging counts before a throughput kernel", 20e-6, high=200e-6)
    network_trips: Array = fitted(
        "Network latencies that exchanging counts adds for each doubling of the domains",
        prior=6,
        bounds=(1, 60),
    )
    copy_rate: Array = fitted(
        "Tokens that one SM passes through its queues",
        "B/cycle",
        prior=10,
        bounds=(2, 64),
        source="estimate; DeepEP's README has 153 GB/s over H800's NVLink",
    )
    token_cost: Array = cycles("SM time to look up where one token goes", 600)
    sum_rate: Array = fitted(
        "Output of one SM that sums returning tokens", "B/cycle", prior=4, bounds=(0.5, 64)
    )
    direct_setup: Array = seconds("Launch and flags of a low-latency kernel", 8e-6)
    token_latency: Array = cycles("Time for one of its blocks to cast and post a token", 4000)
    return_efficiency: Array = fitted(
        "Rate at which it returns tokens, over the links' payload rate",
        prior=0.8,
        bounds=(0.1, 1.0),
        spread=0.3,
    )
