"""The chip: SMs, caches, memory, package and power."""

import equinox as eqx
from jax import Array

from diffperf.hardware.fields import feature, fitted, measured, stated

_LUO = "Luo et al., arXiv 2402.13499 and 2501.12084"
_BABEL = "github.com/giordano/gpu-power-frequency-benchmarks, on A100"


class SM(eqx.Module):
    """The streaming multiprocessors. Rates are for one SM."""

    count: Array = stated("Enabled SMs", low=1, whole=True)
    clock: Array = stated("Maximum clock", "Hz", low=1e7)
    rated_fraction: Array = stated(
        "Clock at which the tensor peak is rated, over the maximum", low=0.1, high=1.01
    )
    tensor_rate: Array = stated("Dense fp16 tensor rate", "FLOP/cycle", low=1)
    bf16_ratio: Array = stated("bf16 tensor rate over fp16; 0 if absent", low=0)
    tf32_ratio: Array = stated("tf32 tensor rate over fp16; 0 if absent", low=0)
    fp8_ratio: Array = stated("fp8 tensor rate over fp16; 0 if absent", low=0)
    fp4_ratio: Array = stated("fp4 tensor rate over fp16; 0 if absent", low=0)
    int8_ratio: Array = stated("int8 tensor rate over fp16; 0 if absent", low=0)
    fp64_ratio: Array = stated("fp64 tensor rate over fp16; 0 if absent", low=0)
    fp32_rate: Array = stated("fp32 rate of the CUDA cores", "FLOP/cycle", low=1)
    fp64_rate: Array = stated("fp64 rate of the CUDA cores", "FLOP/cycle", low=0.1)
    sfu_rate: Array = stated("Special-function results, such as exp", "FLOP/cycle", low=0.1)
    schedulers: Array = stated("Warp instructions issued each cycle", low=1, whole=True)
    register_capacity: Array = stated("Register file", "B", low=2**15)
    shared_capacity: Array = stated("Shared memory that blocks can use", "B", low=2**14)
    shared_bandwidth: Array = stated("Shared memory bandwidth", "B/cycle", low=1)
    shared_latency: Array = stated("Shared memory latency", "cycle", low=1)
    l1_reserve: Array = stated("L1 that blocks cannot use as shared memory", "B", low=0)
    l1_ratio: Array = stated("Bandwidth of L1 hits over that of shared memory", low=0.01, high=1)
    tensor_memory: Array = stated("Tensor memory for accumulators; 0 if absent", "B", low=0)
    max_threads: Array = stated("Resident threads", low=256, whole=True)
    max_blocks: Array = stated("Resident thread blocks", low=1, whole=True)
    max_stages: Array = stated("Deepest asynchronous copy pipeline", low=2, high=16, whole=True)
    async_copy: Array = feature("Copies to shared memory bypass registers (cp.async)")
    tma: Array = feature("A copy engine and specialised warps issue the loads (TMA)")
    async_mma: Array = feature("MMA runs beside other instructions (wgmma, tcgen05)")
    paired_mma: Array = feature("Two SMs share one MMA's operands (2-CTA)")
    cluster_size: Array = stated("Largest multicast cluster; 1 if absent", low=1, whole=True)
    port_rate: Array = measured(
        "Bytes that one SM can pull from L2",
        "B/cycle",
        64,
        (24, 128),
        "estimate of a crossbar port's width",
    )
    miss_rate: Array = measured(
        "Bytes that one SM can pull from DRAM; its outstanding misses are limited",
        "B/cycle",
        55,
        (8, 128),
        "github.com/shh8228/cuda-green-context-bandwidth-bench, on B200",
    )
    block_interval: Array = measured(
        "Least time between block launches on one SM", "cycle", 60, (20, 600), "estimate"
    )
    block_latency: Array = measured(
        "From the end of one block to the first load of the next", "cycle", 390, (1, 2000)
    )
    tma_latency: Array = fitted(
        "Latency that the copy engine adds to a load",
        "cycle",
        prior=170,
        bounds=(100, 300),
        spread=0.1,
        source=_LUO,
        pinned=True,
        scope="silicon",
    )


class L2(eqx.Module):
    """The last-level cache."""

    capacity: Array = stated("Capacity, over all partitions and dies", "B", low=2**16)
    bandwidth: Array = stated("Nominal bandwidth to all SMs", "B/cycle", low=32)
    partitions: Array = stated("Partitions that are kept coherent", low=1, whole=True)
    latency: Array = stated("Latency of a hit in the near partition", "cycle", low=1)
    far_latency: Array = stated("Latency added by a hit in another partition", "cycle", low=0)
    efficiency: Array = measured(
        "Achieved over nominal bandwidth", "", 1.0, (0.5, 2.0), "`l2.bandwidth`, taken as it is"
    )
    queueing: Array = measured("Slowdown when it is as busy as the SMs", "", 0.18, (0.002, 1.0))
    write_cost: Array = measured(
        "L2 time of a written byte over a read one; partitions must agree on it",
        "",
        1.7,
        (1.0, 6.0),
    )
    atomic_cost: Array = measured(
        "Bytes read in the time of one warp's atomic", "B", 64, (8, 2048), "estimate"
    )
    atomic_interval: Array = measured(
        "Least time between two atomics on one address", "cycle", 2, (0.5, 50), "estimate"
    )
    remote_copies: Array = measured(
        "Share of the data from another partition that the reader's keeps a copy of",
        "",
        0.45,
        (0.002, 1.0),
    )
    duplication: Array = measured(
        "Further share of widely read data that each other partition keeps", "", 0.06, (0.002, 1.0)
    )
    hit_limit: Array = measured(
        "Share of a cache that a working set can fill without a miss", "", 0.76, (0.1, 1.0)
    )
    miss_limit: Array = measured(
        "Working set, over the cache's size, from which a sweep always misses", "", 1.25, (1.0, 4.0)
    )
    retention: Array = measured(
        "Odds of a hit halfway between `hit_limit` and `miss_limit`", "", 2.4, (0.1, 10.0)
    )


class Dram(eqx.Module):
    """HBM or GDDR."""

    capacity: Array = stated("Capacity, as nvidia-smi gives it", "B", low=2**24)
    bandwidth: Array = stated("Pin bandwidth", "B/s", low=1e9)
    clock: Array = stated(
        "Clock at which it has that bandwidth, as nvidia-smi gives it", "Hz", low=1e7
    )
    stacks: Array = stated("HBM stacks, or 64-bit GDDR channels", low=1, whole=True)
    latency: Array = measured(
        "Latency that a miss adds to an L2 hit", "s", 166e-9, (110e-9, 260e-9)
    )
    efficiency: Array = measured(
        "Share of the pin bandwidth that a stream reaches", "", 0.96, (0.2, 1.0)
    )
    queueing: Array = measured("Slowdown when it is as busy as the SMs", "", 0.3, (0.002, 1.0))
    page_walk: Array = fitted(
        "Delay before the first misses of a library's kernel stream at full rate",
        "s",
        prior=0.5e-6,
        bounds=(0.02e-6, 4e-6),
        spread=0.8,
    )


class Package(eqx.Module):
    """The dies and their process."""

    dies: Array = stated("Compute dies", low=1, whole=True)
    die_bandwidth: Array = stated("Die-to-die bandwidth, both ways together", "B/s", low=1e9)
    die_latency: Array = stated("Latency added by crossing to another die", "cycle", low=0)
    node: Array = stated("Process node, by its nominal name", "m", low=5e-10, high=1e-7)
    enabled_fraction: Array = stated("Share of the dies' SMs that is enabled", low=0.1, high=1)


class Power(eqx.Module):
    """The power limit and the energy of each kind of work at the reference clock."""

    tdp: Array = stated("Board power limit", "W", low=5)
    reference_clock: Array = stated(
        "Clock at which idle power and the energies hold", "Hz", low=1e7
    )
    idle: Array = stated("Board power with a context open and no work", "W", low=0)
    tensor_energy: Array = stated(
        "Energy of fp16 tensor work on random data", "J/FLOP", low=1e-16, high=1e-9
    )
    vector_energy: Array = stated(
        "Energy of fp32 work on CUDA cores", "J/FLOP", low=1e-16, high=1e-9
    )
    l2_energy: Array = stated("Energy of a byte from L2 to an SM", "J/B", low=1e-15, high=1e-8)
    dram_energy: Array = stated("Energy of a byte from DRAM to L2", "J/B", low=1e-15, high=1e-8)
    link_energy: Array = stated("Energy of a byte sent to another GPU", "J/B", low=1e-15, high=1e-8)
    sm_energy: Array = fitted(
        "Energy of keeping one SM busy, beyond its arithmetic",
        "J/cycle",
        prior=0.3e-9,
        bounds=(0.03e-9, 1.5e-9),
        scope="silicon",
    )
    core_scale: Array = fitted(
        "Measured over stated energy of arithmetic",
        prior=1.0,
        bounds=(0.6, 1.6),
        spread=0.05,
        scope="silicon",
    )
    memory_scale: Array = measured(
        "Measured over stated energy of L2 and DRAM traffic",
        "",
        1.0,
        (0.4, 1.6),
        "the stated energies, taken as they are",
    )
    voltage_exponent: Array = measured(
        "Above the floor, the energy of on-chip work goes as the clock to this power",
        "",
        1.4,
        (0.3, 4.0),
        "estimate; experiments/power_limits.py compares it with measurements",
    )
    voltage_floor: Array = measured(
        "Share of the reference clock below which the voltage falls no further",
        "",
        0.56,
        (0.01, 1.0),
        "estimate; experiments/power_limits.py compares it with measurements",
    )
    idle_share: Array = measured(
        "Share of the idle power that follows the clock and the voltage",
        "",
        0.4,
        (0.002, 1.0),
        _BABEL,
    )
    dram_share: Array = measured(
        "Share of a DRAM byte's energy that is spent at the chip's voltage",
        "",
        0.6,
        (0.002, 1.0),
        _BABEL,
    )
    burst_headroom: Array = fitted(
        "Power that a short burst may draw beyond the limit, as a share of it",
        prior=0.25,
        bounds=(0.02, 0.6),
        spread=0.2,
        scope="silicon",
    )
    burst_time: Array = fitted(
        "Kernel duration at which half of `burst_headroom` is left",
        "s",
        prior=8e-3,
        bounds=(0.2e-3, 100e-3),
        spread=1.0,
        scope="silicon",
    )
