"""Collectives over links within a domain and NICs between domains.

The ranks are placed, every route is costed, and the fastest that the operation, the hardware and
the library allow is taken. Ranks are symmetric, so their number costs the simulation nothing.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.hardware.model import Hardware
from diffperf.sim import relax
from diffperf.sim.collective import ALGORITHMS, PROTOCOLS, Collective
from diffperf.sim.dispatch import broadcasting, evaluate
from diffperf.sim.power import board_energy
from diffperf.sim.result import Result, stall_cycles
from diffperf.sim.routes import BLOCK_BYTES, ROUTES, Group, Route, is_op, routes

_ALGORITHM = np.array([ALGORITHMS.index(algorithm) for algorithm, _ in ROUTES], dtype=float)
_PROTOCOL = np.array([PROTOCOLS.index(protocol) for _, protocol in ROUTES], dtype=float)
_IS_CUSTOM = np.array([algorithm.endswith("_shot") for algorithm, _ in ROUTES])
_IS_LL = np.array([protocol == "ll" for _, protocol in ROUTES])
_IS_CHUNKED = ~_IS_CUSTOM & ~_IS_LL

_SHARPNESS = 32
"""In smooth mode routes blend in a p-norm: 2% below the best at a tie."""
_FADE = 4.0
"""In smooth mode a route that is outgrown by 1% counts as 4% slower."""
_NEVER = -1e6
"""The score of a route that is not allowed."""
_INSTANT = 1e-12
"""Keeps quotients and their gradients finite in a group of one."""
_NUDGE = 1e-6
"""At exactly one rank a domain, lets the gradient see that a larger domain would help."""


def _excess(x: Array, smooth: bool) -> Array:
    """`max(x, 0)`. Smooth mode rounds the corner off between 0 and 1, and keeps both ends."""
    inside = jnp.clip(x, 0, 1)
    return jnp.where(x >= 1, x, inside**2 * (2 - inside)) if smooth else jnp.where(x > 0, x, 0)


def place(gpus: Array, per_node: Array, stride: Array, hw: Hardware, smooth: bool) -> Group:
    """Deal a group's ranks to link domains."""
    stated = (per_node > 0) & (per_node <= hw.link.domain)
    room = jnp.where(stated, per_node, hw.link.domain / stride)
    # The usual trend of a step would put part of a group that just fits into a second domain.
    trend = 1 + _excess(gpus / (1 + _excess(room - 1 + _NUDGE, smooth)) - 1, smooth)
    whole = relax.ceil(gpus / jnp.maximum(relax.floor(room), 1))
    domains = trend if smooth else relax.with_trend(whole, trend)
    return Group(
        ranks=gpus,
        domains=domains,
        local=gpus / domains,
        crosses=relax.ramp(domains - 1),
        link_rate=hw.link.bandwidth * hw.link.efficiency,
        nic_rate=hw.nic.bandwidth * hw.nic.efficiency,
    )


def _choose(work: Collective, route: Route, time: Array, smooth: bool) -> tuple[Array, Array]:
    """Each route's score, and its weight in the result. A code of 0 forces nothing."""
    algorithm, protocol = work.algorithm_code, work.protocol_code
    allowed = (
        route.allowed
        & ((algorithm == 0) | (algorithm == _ALGORITHM))
        & ((protocol == 0) | ((protocol == _PROTOCOL) & ~_IS_CUSTOM))
    )
    outgrown = jnp.where(protocol == 0, route.outgrown, -1)
    if not smooth:
        score = jnp.where(allowed & (outgrown <= 0), -time, _NEVER)
        return score, jax.nn.one_hot(jnp.argmax(score), len(ROUTES))
    penalty = _FADE * jax.nn.softplus(_SHARPNESS * outgrown) / _SHARPNESS
    score = jnp.where(allowed, -_SHARPNESS * (jnp.log(time) + penalty), _NEVER)
    return score, jnp.exp(jax.nn.log_softmax(score) * (1 + 1 / _SHARPNESS) + penalty)


@evaluate.register(Collective)
@broadcasting
def collective(work: Collective, hw: Hardware, smooth: bool) -> Result:
    stack = hw.collective
    group = place(work.gpus, work.gpus_per_node, work.stride, hw, smooth)
    route = routes(work, hw, group)
    slower = relax.soft_max if smooth else jnp.maximum

    # Each buffer is read once and written once; what is in transit stays in L2.
    shard = jnp.where(is_op(work, "all_gather", "reduce_scatter"), 1 / group.ranks, 1)
    streamed = work.bytes * (1 + shard)
    launch = jnp.where(_IS_CUSTOM, stack.custom_launch, stack.launch)
    wire = slower(slower(route.link_time, route.nic_time), streamed / hw.dram.bandwidth)
    # LL forwards word by word, so its hops overlap the transfer. The other pipelines forward
    # chunks that grow with the message, so their fill goes as the root of the transfer.
    ratio = wire / (route.latency + _INSTANT) + _INSTANT
    latency = route.latency * jnp.where(
        _IS_LL, 1 / (jnp.hypot(1, ratio) + ratio), 1 + _IS_CHUNKED * stack.ramp * jnp.sqrt(ratio)
    )
    copying = route.copied / hw.dram.bandwidth

    score, weight = _choose(work, route, launch + latency + wire + copying, smooth)
    is_group, best = group.ranks > 1, jnp.argmax(score)
    launch, latency, wire, copying, sent, dram_bytes = (
        is_group * jnp.sum(weight * x)
        for x in (launch, latency, wire, copying, route.sent, streamed + route.copied)
    )
    impossible = is_group & (score.max() == _NEVER)
    time = launch + latency + wire + copying + jnp.where(impossible, jnp.inf, 0)

    # As many thread blocks as the path's rate needs, if the message can fill them.
    needed = sent / (wire + _INSTANT) / (stack.channel_rate * hw.sm.clock)
    channels = is_group * jnp.clip(jnp.minimum(needed, sent / BLOCK_BYTES), 1, hw.sm.count)
    memory_energy = (hw.power.dram_energy + hw.power.l2_energy) * dram_bytes
    return Result(
        time=time,
        energy=board_energy(hw, time, sent) + memory_energy,
        cycles=time * hw.sm.clock,
        stalls=stall_cycles(hw.sm.clock, launch=launch, latency=latency, link=wire, dram=copying),
        flops=jnp.zeros_like(time),
        dram_bytes=dram_bytes,
        sm_share=channels / hw.sm.count,
        mapping={
            "algorithm": jnp.asarray(_ALGORITHM)[best],
            "protocol": jnp.asarray(_PROTOCOL)[best],
            "domains": group.domains,
            "channels": channels,
            "sent_bytes": sent,
        },
    )
