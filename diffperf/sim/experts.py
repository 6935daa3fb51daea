"""Carrying tokens to their experts' GPUs and back, as DeepEP does."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from diffperf.arrays import xp
from diffperf.dtypes import BYTES, DTYPES
from diffperf.hardware.model import Hardware
from diffperf.sim import relax
from diffperf.sim.dispatch import broadcasting, evaluate
from diffperf.sim.network import place
from diffperf.sim.power import board_energy
from diffperf.sim.relax import larger, smaller
from diffperf.sim.result import Result, stall_cycles
from diffperf.sim.routes import Group
from diffperf.workload import Names, Workload, code, dtype_code, flag, require, size

MODES = ("throughput", "latency")

_TOKEN_BYTES = [width + (width < 2) * 4 / 128 for width in BYTES.values()]
"""Of one element of a token. Narrow ones have an fp32 scale for every 128."""
_WARPS = 12
"""The warps on one SM. Each sums a token of its own."""
_CONTENTION = 4.0
"""The stages of a pipeline with short queues combine as the norm with this exponent."""


class Dispatch(Workload):
    """Sending one rank's `tokens` to the `top_k` experts that each has picked at random, among
    `experts` on `gpus` GPUs. With `combine`, their outputs come back instead, and are summed.

    `mode="throughput"` is for prefill and training. A token crosses the network once for each
    domain that wants it, and a link once for each GPU, on `sms` SMs. `mode="latency"` is for
    decode. Every SM sends, and each expert gets its own copy directly. `dtype` is the precision
    on the wire, and `stride` the distance between the group's ranks in the cluster.
    """

    tokens: Array
    hidden: Array
    experts: Array
    top_k: Array
    gpus: Array
    dtype_code: Array
    mode_code: Array
    combine: Array
    stride: Array
    gpus_per_node: Array
    sms: Array

    def __init__(
        self,
        tokens: ArrayLike,
        hidden: ArrayLike,
        experts: ArrayLike,
        top_k: ArrayLike,
        gpus: ArrayLike,
        dtype: Names = "bf16",
        *,
        mode: Names = "throughput",
        combine: ArrayLike = False,
        stride: ArrayLike = 1,
        gpus_per_node: ArrayLike = 0,
        sms: ArrayLike = 20,
    ):
        self._set(
            tokens=size("tokens", tokens),
            hidden=size("hidden", hidden),
            experts=size("experts", experts),
            top_k=size("top_k", top_k),
            gpus=size("gpus", gpus),
            dtype_code=dtype_code(dtype),
            mode_code=code("mode", mode, MODES),
            combine=flag("combine", combine),
            stride=size("stride", stride),
            gpus_per_node=size("gpus_per_node", gpus_per_node, zero=True),
            sms=size("sms", sms),
        )
        require(self.gpus >= 1, "gpus must be at least 1")
        require(self.stride >= 1, "stride must be at least 1")
        require(self.top_k <= self.experts, "top_k must not exceed experts")

    @property
    def token_bytes(self) -> Any:
        widths = (xp.where(self.dtype_code == i, _TOKEN_BYTES[i], 0) for i in range(len(DTYPES)))
        return self.hidden * sum(widths)

    def reached(self, places: Any) -> Any:
        """Of so many places with equal shares of the experts, those that one token goes to."""
        # A token's experts are distinct, so each pick is among fewer than the one before.
        missed = xp.maximum(1 - self.experts / places / (self.experts - (self.top_k - 1) / 2), 1e-9)
        return xp.minimum(places * (1 - missed**self.top_k), self.top_k)

    def link_bytes(self) -> Any:
        """What one GPU must send, if each other GPU gets a token once at most."""
        return self.tokens * self.token_bytes * self.reached(self.gpus) * (1 - 1 / self.gpus)


class _Parts(NamedTuple):
    """Seconds that follow one another, and what they use."""

    launch: Array
    latency: Array
    wire: Array
    copying: Array
    sent: Array
    dram_bytes: Array
    sms: Array


def _throughput(work: Dispatch, hw: Hardware, group: Group) -> _Parts:
    """A few SMs pass tokens through queues: to the same rank of each domain, and on from there."""
    stack, payload = hw.dispatch, work.tokens * work.token_bytes
    ranks, domains = work.reached(group.ranks), work.reached(group.domains)
    over_links = payload * ranks * (1 - 1 / group.local)
    over_nics = payload * domains * (1 - 1 / group.domains)
    sms = smaller(work.sms, hw.sm.count)
    cycles = sms * hw.sm.clock
    # A token that is forwarded passes one more queue. On its way back it is also summed there.
    queued = payload * (ranks + (1 + work.combine) * group.crosses * domains) / stack.copy_rate
    sending = (queued + (1 - work.combine) * work.tokens * stack.token_cost) / cycles
    summing = work.combine * payload * (1 + group.crosses * domains) / (stack.sum_rate * cycles)
    dram_bytes = payload * (1 + ranks)
    wire = larger(over_links / group.link_rate, over_nics / group.nic_rate)
    limits = [wire, sending, summing, dram_bytes / hw.dram.bandwidth]
    last_token = work.combine * _WARPS * work.token_bytes / (stack.sum_rate * hw.sm.clock)
    trips = stack.network_trips * jnp.log2(group.domains)
    latency = trips * hw.nic.latency + last_token
    copying = relax.norm(limits, _CONTENTION) - wire
    return _Parts(stack.setup, latency, wire, copying, over_links + over_nics, dram_bytes, sms)


def _latency(work: Dispatch, hw: Hardware, group: Group) -> _Parts:
    """A block for each expert posts tokens to their receivers, which then pack or sum them."""
    stack, copies = hw.dispatch, work.tokens * work.token_bytes * work.top_k
    over_links = copies * (group.local - 1) / group.ranks
    over_nics = copies * (1 - 1 / group.domains)
    link_rate = group.link_rate * relax.mix(work.combine, stack.return_efficiency, 1.0)
    wire = larger(over_links / link_rate, over_nics / group.nic_rate)
    sms = smaller(work.experts, hw.sm.count)
    posting = (1 - work.combine) * work.tokens / sms * stack.token_latency / hw.sm.clock
    dram_bytes = copies * (2 + 1 / work.top_k)
    # The tokens cross the network, and then a count for each of the receiver's experts does.
    flights = 2 * group.crosses * (1 + jnp.log2(group.domains))
    latency = flights * hw.nic.latency + work.experts / group.ranks * hw.collective.peer_time
    copying = posting + dram_bytes / hw.dram.bandwidth
    return _Parts(
        stack.direct_setup, latency, wire, copying, over_links + over_nics, dram_bytes, sms
    )


@evaluate.register(Dispatch)
@broadcasting
def _dispatch(work: Dispatch, hw: Hardware, smooth: bool) -> Result:
    group = place(work.gpus, work.gpus_per_node, work.stride, hw, smooth)
    direct = work.mode_code == MODES.index("latency")
    parts = relax.select(direct, _latency(work, hw, group), _throughput(work, hw, group))
    launch, latency, wire, copying, sent, dram_bytes, sms = ((work.gpus > 1) * x for x in parts)
    time = launch + latency + wire + copying
    memory_energy = (hw.power.dram_energy + hw.power.l2_energy) * dram_bytes
    return Result(
        time=time,
        energy=board_energy(hw, time, sent) + memory_energy,
        cycles=time * hw.sm.clock,
        stalls=stall_cycles(hw.sm.clock, launch=launch, latency=latency, link=wire, dram=copying),
        flops=jnp.zeros_like(time),
        dram_bytes=dram_bytes,
        # A low-latency kernel leaves its SMs while the tokens are on the wire.
        sm_share=sms / hw.sm.count * (1 - direct * wire / larger(time, 1e-12)),
        mapping={"domains": group.domains, "channels": sms, "sent_bytes": sent},
    )
