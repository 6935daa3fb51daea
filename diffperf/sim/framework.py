"""What a training framework adds to the ops of a model's step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from diffperf.hardware.model import Hardware

SERVERS = ("vllm", "trtllm", "sglang")
TRAINERS = ("megatron", "foundry", "torchtitan", "nanotron")


class Framework(NamedTuple):
    """An op that names a field as its `factor` has its repeats multiplied by that field."""

    launch: Any = 0.0
    """Host seconds for each op, beyond `runtime.kernel_launch`."""
    peer: Any = 0.0
    """Host seconds for each other rank of a collective."""
    sms: Any = 1.0
    """The SMs that its collectives hold, over `runtime.collective_sms`."""
    attention: Any = 1.0
    """The time of its attention kernels, over that of the library's."""
    traffic: Any = 1.0
    """Its passes over the activations, over those of fully fused kernels."""
    casts: Any = 1.0
    """Its passes over a tensor to narrow it for a matmul."""
    permutes: Any = 0.0
    """Its passes over the routed tokens, beyond those of fused kernels."""
    step: Any = 0.0
    """Host seconds between optimiser steps."""
    expert: Any = 0.0
    """Idle seconds for each local expert."""
    handoff: Any = 0.0
    """Host seconds to pass a microbatch between pipeline stages."""
    # For each kind of parallelism, the share of its traffic that overlaps compute, and the rest.
    hidden_tensor: Any = 1.0
    exposed_tensor: Any = 0.0
    hidden_data: Any = 1.0
    exposed_data: Any = 0.0
    hidden_expert: Any = 0.0
    exposed_expert: Any = 1.0


PLAIN = Framework()
"""A framework that adds nothing."""


def trainer(hw: Hardware, code: Array, pp: Array, gpus: Array, ep: Array) -> Framework:
    """The costs of the stack at that place in `TRAINERS`."""
    runtime, piped = hw.runtime, (pp > 1) & (gpus > hw.link.domain)

    def own(cost: str) -> Array:
        return jnp.stack([getattr(runtime, f"{x}_{cost}") for x in TRAINERS])[code.astype(int)]

    dispatch = jnp.where(ep > hw.link.domain, runtime.train_far_dispatch, runtime.train_dispatch)
    hidden = {"tensor": own("overlap"), "data": own("prefetch"), "expert": dispatch}
    return Framework(
        **{cost: own(cost) for cost in ("launch", "attention", "handoff")},
        **{f"hidden_{name}": share for name, share in hidden.items()},
        **{f"exposed_{name}": 1 - share for name, share in hidden.items()},
        peer=own("peer") + piped * own("piped_peer"),
        traffic=1 + (runtime.train_traffic - 1) * own("unfused"),
        casts=runtime.train_casts,
        permutes=runtime.train_permutes,
        step=runtime.train_step,
        expert=runtime.train_expert,
        sms=own("sms") / runtime.collective_sms,
    )
