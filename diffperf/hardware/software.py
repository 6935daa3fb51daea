"""What every kernel library shares: launching, how the libraries are built, streaming kernels."""

import equinox as eqx
from jax import Array

from diffperf.hardware.fields import cycles, feature, fitted, measured, seconds, share, stated


def dram_efficiency() -> Array:
    return fitted(
        "Share of the pin bandwidth reached",
        prior=0.9,
        bounds=(0.2, 1.0),
        spread=0.06,
        source="H100's published streaming rate, 3.02 of 3.35 TB/s",
    )


def output_footprint() -> Array:
    return fitted(
        "L2 that outputs take, over their size; a benchmark's calls write to different buffers",
        prior=1.4,
        bounds=(1.0, 4.0),
        spread=0.3,
        scope="harness",
    )


def tensor_efficiency(prior: float) -> Array:
    return fitted(
        "Share of the tensor rate in the main loop",
        prior=prior,
        bounds=(0.2, 1.0),
        spread=0.12,
        source="estimate; a bare wgmma loop reaches over 95% (Luo et al., arXiv 2501.12084)",
    )


class Launch(eqx.Module):
    """Starting kernels, and the benchmark loop that times them."""

    gap: Array = measured(
        "From one kernel's end to the next one's start in a graph", "s", 0.65e-6, (0.3e-6, 4e-6)
    )
    first_wave: Array = measured(
        "Time that each doubling of the first wave's blocks adds to a launch",
        "cycle",
        34,
        (1.2, 720),
    )
    block_start: Array = cycles(
        "`first_wave` for a library's kernel, whose long code each SM must first fetch", 60
    )
    scatter: Array = share("Share of its data that repeated runs leave in every L2 partition", 0.25)
    dispatch: Array = measured(
        "Least time between block launches on the whole GPU", "cycle", 1.2, (0.01, 20)
    )
    replay: Array = seconds(
        "Replaying and timing a graph of any other kernels, which share the cost",
        2e-6,
        scope="harness",
    )


class Timer(eqx.Module):
    """What a timer adds to a kernel's own time. A graph's replay adds `launch.gap` instead."""

    events: Array = fitted(
        "What CUDA events around one launch add to the kernel's own time",
        "s",
        prior=4e-6,
        bounds=(0.3e-6, 50e-6),
        spread=1.0,
        scope="harness",
    )
    kernel: Array = fitted(
        "What a profiler counts before the first block starts and after the last one ends",
        "s",
        prior=1.3e-6,
        bounds=(0.02e-6, 10e-6),
        spread=1.0,
        scope="harness",
    )


class Library(eqx.Module):
    """How the kernel libraries of this generation are built."""

    token_granule: Array = stated(
        "GEMM tiles come in multiples of this many tokens",
        low=8,
        high=128,
        whole=True,
        choices=(8, 16, 32, 64, 128),
    )
    largest_tile: Array = stated(
        "Outputs of the largest GEMM tile", low=2048, whole=True, choices=(16384, 32768, 40960)
    )
    odd_tiles: Array = stated(
        "GEMM tiles may be 96, 160 or 192 tokens high", low=0, high=1, whole=True, choices=(0, 1)
    )
    query_tile: Array = stated("Query rows of one attention block", low=16, high=512, whole=True)
    small_head_tile: Array = stated(
        "Query rows of one attention block when head_dim is at most 96",
        low=16,
        high=512,
        whole=True,
    )
    generic_tile: Array = stated(
        "Query rows of one attention block with an 8-bit cache, when head_dim is no power of two",
        low=16,
        high=512,
        whole=True,
    )
    narrow_key_tile: Array = stated(
        "Keys of one prefill step with an 8-bit cache at head_dim 128", low=16, high=512, whole=True
    )
    launch_overlap: Array = stated(
        "Time by which the kernels of one call overlap, as with programmatic dependent launch",
        "s",
        low=0,
        high=100e-6,
    )
    one_kernel: Array = feature("Decode runs the prefill kernel, as in FlashAttention-3")
    packs_heads: Array = feature("Prefill packs the heads that share a KV head into one tile")
    regroups: Array = feature("Decode copies the queries to pack them")
    splits_prefill: Array = feature("Prefill can split the keys among blocks, as decode does")
    splits_single_head: Array = feature("Decode can split the keys when no heads share a KV head")
    split_fill: Array = stated(
        "Blocks for each SM that splitting the keys aims at", low=0.5, high=8
    )
    tuned_sms: Array = stated("SMs of the GPU that its rules for splitting were tuned on", low=1)
    split_batch: Array = stated(
        "Largest batch whose splits are decided on the GPU; 0 if none", low=0, whole=True
    )


class ElementwiseStack(eqx.Module):
    """Streaming kernels."""

    setup: Array = seconds("Kernel set-up", 0.1e-6)
    dram_efficiency: Array = dram_efficiency()
    block_bytes: Array = fitted(
        "Bytes that one block keeps in flight", "B", prior=8192, bounds=(1024, 65536)
    )
    interference: Array = share("Slowdown when two limits bind at once", 0.3)
    output_footprint: Array = output_footprint()


def _profiled(
    meaning: str, unit: str, prior: float, bounds: tuple[float, float], spread: float = 0.5
) -> Array:
    source = "profiles of HeCBench on four GPUs; see calibration/profiles.py"
    return fitted(meaning, unit, prior=prior, bounds=bounds, source=source, spread=spread)


class Warps(eqx.Module):
    """Ordinary CUDA kernels, known only by a profiler's counters. Their warps run independently."""

    cold_start: Array = _profiled(
        "Time to fetch the first instructions and constants from DRAM", "cycle", 1600, (40, 20000)
    )
    instruction_latency: Array = _profiled(
        "Time from one instruction of a warp to its next", "cycle", 10, (1, 100)
    )
    unrolling: Array = _profiled(
        "`instruction_latency` falls as a warp's instructions to this power", "", 0.08, (0.002, 0.4)
    )
    barrier_wait: Array = _profiled(
        "A warp's wait for each shared-memory wavefront of its block", "cycle", 0.2, (0.01, 6)
    )
    atomic_latency: Array = _profiled("A warp's wait for an atomic", "cycle", 130, (2, 1200))
    load_share: Array = _profiled(
        "Largest share of the instructions that load a word through L1", "", 0.1, (0.002, 1)
    )
    working_registers: Array = _profiled(
        "Registers that a thread needs for addresses and sums", "", 13, (2, 40), 0.3
    )
    port_efficiency: Array = _profiled(
        "Share of an SM's port to L2 that it reaches", "", 0.32, (0.02, 1)
    )
    scatter: Array = _profiled(
        "`port_efficiency` goes as the use of each sector to this power", "", 0.15, (0.002, 1)
    )
    shared_efficiency: Array = _profiled(
        "Share of the bandwidth of shared memory and L1 that it reaches", "", 0.48, (0.02, 1)
    )
    pipe_efficiency: Array = _profiled(
        "Share of the fp32 and fp64 rates reached; not all is multiply-add", "", 0.63, (0.02, 1)
    )
    issue_efficiency: Array = _profiled(
        "Share of the issue slots reached by other instructions", "", 0.77, (0.02, 1)
    )
    queueing: Array = _profiled(
        "Slowdown when L2 or DRAM is as busy as the SMs", "", 0.08, (0.002, 1)
    )
    contention: Array = _profiled(
        "An SM's limits combine as the norm with this exponent", "", 4.1, (1, 16)
    )
    lockstep: Array = _profiled(
        "How far `contention` falls toward 1 where an SM has one block", "", 0.66, (0.002, 1)
    )
    reusable: Array = share("Share of the misses that a large enough cache would save", 0.4)
    reuse_spread: Array = fitted(
        "Natural logarithm of the range that reuse distances cover", prior=6.0, bounds=(1.0, 30.0)
    )
