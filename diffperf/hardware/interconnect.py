"""Links between GPUs, and the software that moves data over them."""

import equinox as eqx
from jax import Array

from diffperf.hardware.fields import feature, fitted, stated

_NCCL = "NCCL 2.28, src/graph/tuning.cc"


class Link(eqx.Module):
    """The scale-up fabric: NVLink and NVSwitch, or PCIe."""

    bandwidth: Array = stated("One GPU's bandwidth in each direction", "B/s", low=1e8)
    count: Array = stated("Links on one GPU", low=1, whole=True)
    domain: Array = stated("GPUs that reach each other over these links", low=1, whole=True)
    switch_reduction: Array = feature("The switch can reduce and multicast (NVLS)")
    latency: Array = fitted(
        "One hop: a store that a peer sees and acts on",
        "s",
        prior=0.6e-6,
        bounds=(0.2e-6, 5e-6),
        source=_NCCL,
        scope="silicon",
    )
    efficiency: Array = fitted(
        "Payload over the raw bandwidth",
        prior=0.82,
        bounds=(0.1, 1.0),
        spread=0.2,
        source="NCCL 2.28, src/graph/topo.h: 20.6 of 25 GB/s a link",
        scope="silicon",
    )
    switch_latency: Array = fitted(
        "Latency of a collective in the switch",
        "s",
        prior=25e-6,
        bounds=(5e-6, 100e-6),
        source=_NCCL,
    )
    switch_efficiency: Array = fitted(
        "Rate of reduction in the switch, over the links' payload rate",
        prior=0.85,
        bounds=(0.3, 1.0),
        spread=0.2,
        source=_NCCL,
        scope="silicon",
    )


class Nic(eqx.Module):
    """The scale-out network between domains."""

    bandwidth: Array = stated("One GPU's bandwidth in each direction", "B/s", low=1e7)
    latency: Array = fitted(
        "Flight from one GPU's NIC through the switches to another's",
        "s",
        prior=2.8e-6,
        bounds=(0.5e-6, 100e-6),
        source="estimate from a 19 us all-reduce on InfiniBand, NVIDIA/nccl-tests issue 150",
        scope="silicon",
    )
    efficiency: Array = fitted(
        "Payload over the line rate", prior=0.92, bounds=(0.01, 1.0), spread=0.3, scope="silicon"
    )


class CollectiveStack(eqx.Module):
    """The collective libraries: NCCL, and the custom all-reduce of serving stacks.

    LL, LL128 and Simple are NCCL's three protocols, from the lowest latency to the highest
    bandwidth. The links' payload rate is `link.bandwidth` times `link.efficiency`.
    """

    launch: Array = fitted(
        "Launch and set-up of an NCCL kernel",
        "s",
        prior=6.6e-6,
        bounds=(1e-6, 30e-6),
        source=_NCCL,
    )
    channel_rate: Array = fitted(
        "Link traffic that one SM drives", "B/cycle", prior=8.0, bounds=(2.0, 32.0), spread=0.3
    )
    fill: Array = fitted(
        "Latency added once a step fills a thread block, as a share", prior=0.2, bounds=(0.02, 1.0)
    )
    drain: Array = fitted(
        "Cost of a ring's last step, a local copy, in steps", prior=0.3, bounds=(0.02, 1.0)
    )
    gather_effort: Array = fitted(
        "What all-gather's copy of its own shard adds to fill and drain, as a share",
        prior=0.3,
        bounds=(0.01, 3.0),
        spread=1,
    )
    narrow_effort: Array = fitted(
        "What reducing 8-bit values adds to fill and drain, as a share",
        prior=0.3,
        bounds=(0.01, 3.0),
        spread=1,
    )
    ramp: Array = fitted(
        "Link time lost while a chunked pipeline fills", prior=0.3, bounds=(0.01, 2.0)
    )
    ll_efficiency: Array = fitted(
        "Rate of the LL protocol, over the links' payload rate",
        prior=0.3,
        bounds=(0.1, 0.5),
        source=f"{_NCCL}: the LL caps over the link rates",
    )
    ll128_setup: Array = fitted(
        "Set-up that LL128 adds", "s", prior=7.4e-6, bounds=(0.5e-6, 30e-6), source=_NCCL
    )
    ll128_efficiency: Array = fitted(
        "Rate of LL128, over the links' payload rate",
        prior=0.85,
        bounds=(0.3, 120 / 128),
        spread=0.2,
    )
    simple_setup: Array = fitted(
        "Set-up that Simple adds", "s", prior=1.8e-6, bounds=(0.5e-6, 30e-6), spread=1, source=_NCCL
    )
    simple_hop: Array = fitted(
        "A Simple hop with its fences, in link latencies",
        prior=5.7,
        bounds=(1.0, 15.0),
        source=_NCCL,
    )
    p2p_setup: Array = fitted(
        "Set-up that sends and receives add", "s", prior=2e-6, bounds=(0.1e-6, 20e-6)
    )
    p2p_fill: Array = fitted(
        "Time to pass one full slice to a peer", "s", prior=6e-6, bounds=(0.5e-6, 30e-6)
    )
    p2p_efficiency: Array = fitted(
        "Rate of sends and receives, over the links' payload rate",
        prior=0.9,
        bounds=(0.3, 1.0),
        spread=0.2,
    )
    p2p_copy: Array = fitted(
        "Rate at which their thread blocks copy, over the links' payload rate",
        prior=1.4,
        bounds=(0.5, 4.0),
    )
    peer_time: Array = fitted(
        "Signalling one more peer directly", "s", prior=0.1e-6, bounds=(0.01e-6, 1e-6), spread=1
    )
    custom_launch: Array = fitted(
        "Launch and barriers of a one-shot all-reduce in a CUDA graph",
        "s",
        prior=4e-6,
        bounds=(1e-6, 20e-6),
    )
    custom_barrier: Array = fitted(
        "What the second shot adds", "s", prior=4e-6, bounds=(0.5e-6, 20e-6)
    )
    custom_efficiency: Array = fitted(
        "Rate of the custom kernels' reads, over the links' payload rate",
        prior=0.75,
        bounds=(0.1, 1.0),
        spread=0.3,
    )
