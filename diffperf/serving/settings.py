"""A server's load and rules, as its scheduler takes them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from diffperf.arrays import xp
from diffperf.models import footprint
from diffperf.models.step import Step, Trace, ep_within_replica
from diffperf.serving.figures import Load
from diffperf.serving.scheduler import Requests, Rules
from diffperf.serving.stacks import preset

_CONTEXT_BYTES = 2.0**30
"""An estimate for the CUDA context, its graphs and NCCL's buffers."""
_LARGEST_SAMPLE = 256
"""The requests for whose logits a server keeps room."""
_LEAST_TOKEN_BYTES = 1e-3
"""Stands for 0 where the cache does not grow with its tokens, as a recurrent model's does not."""
_MOST_ACCEPTANCE = 1 - 1e-4
"""At 1, the formula for the tokens that a draft gains would be 0 / 0."""


class Setting(NamedTuple):
    """All that a server's run depends on besides its costs."""

    load: Load
    rules: Rules
    """Its `lanes` are the schedulers that have requests. A replica has one for each batch in its
    pipeline, and replicas that share experts share their schedulers."""
    memory: footprint.Memory
    """What the fullest GPU holds besides the cache."""
    pool_fits: Any
    """Whether a prefill replica has room for the longest prompt. It is true without a pool."""


def pool_step(step: Step) -> Step:
    """A replica of the prefill pool. Its experts are divided among its own GPUs."""
    tp = step.traffic.prefill_tp
    return step.replace(tp=tp, ep=ep_within_replica(step.ep, tp), pp=1 + 0 * tp, dp=1 + 0 * tp)


def _request_bytes(step: Step) -> tuple[Any, Any]:
    """A straight line through the size of a request's cache at its first and last output token:
    the bytes at no tokens, and those for each token."""
    start, end = (
        footprint.state_bytes(step, step.rank(), length).max()
        for length in (step.context, step.context + step.output_tokens)
    )
    slope = xp.maximum((end - start) / step.output_tokens, _LEAST_TOKEN_BYTES)
    return xp.maximum(start - slope * step.context, 0), slope


def longest_tokens(step: Step) -> tuple[Any, Any]:
    """The tokens of the longest prompt, and those of the longest request with its output."""
    if step.trace:
        inputs, outputs = step.trace.columns[:2]
        return inputs.max() + 0 * step.tp, (inputs + outputs).max() + 0 * step.tp
    most = 1 + step.traffic.length_spread
    return step.context * most, (step.context + step.output_tokens) * most


def _tokens_gained(draft_tokens: Any, acceptance: Any) -> Any:
    """The mean tokens that a request gets from one step: one, and the draft up to a rejection."""
    kept = xp.minimum(acceptance, _MOST_ACCEPTANCE)
    return xp.where(draft_tokens > 0, (1 - kept ** (1 + draft_tokens)) / (1 - kept), 1)


def setting(given: tuple[Step, Any]) -> Setting:
    """The setting of a step, given with the bytes of memory that each GPU has."""
    step, capacity = given
    traffic, usual = step.traffic, preset(step.stack_code, capacity)
    budget = xp.where(traffic.token_budget > 0, traffic.token_budget, usual.budget)
    most_running = xp.where(traffic.max_running > 0, traffic.max_running, usual.most_running)

    def room_on(replica: Step) -> tuple[footprint.Memory, Any]:
        """What a GPU holds besides the cache, and the bytes that this leaves for the cache."""
        memory = footprint.without_cache(replica, replica.rank(), budget, _LARGEST_SAMPLE)
        memory = footprint.fullest(memory)
        left = usual.memory_share * capacity - sum(memory) - _CONTEXT_BYTES
        return memory, usual.free_share * left

    memory, room = room_on(step)
    base, slope = _request_bytes(step)
    width = step.rank().expert_replicas
    prompt, longest = longest_tokens(step)
    # Each batch in a pipeline has its own part of the cache, which must hold any one request.
    batches = xp.clip(
        xp.floor(room / (base + slope * longest)), 1, xp.minimum(step.pp, most_running)
    )
    lanes = step.dp / width * batches
    for most in (traffic.concurrency, traffic.requests):
        lanes = xp.where(most > 0, xp.minimum(lanes, most), lanes)
    lanes_sharing_a_gpu = xp.ceil(lanes * width / step.dp)
    rules = Rules(
        clients=traffic.concurrency,
        budget=budget,
        most_running=xp.floor(most_running / lanes_sharing_a_gpu),
        mixes=usual.mixes,
        chunks=usual.chunks,
        reserves=usual.reserves,
        overlaps=usual.overlaps,
        room=room * width / lanes_sharing_a_gpu,
        base=base,
        slope=slope,
        width=width,
        queries=1 + traffic.draft_tokens,
        gain=_tokens_gained(traffic.draft_tokens, traffic.acceptance),
        pool=traffic.prefill_replicas,
        lanes=lanes,
    )
    load = Load(
        input_tokens=step.context,
        output_tokens=step.output_tokens,
        length_spread=traffic.length_spread,
        prefix_tokens=traffic.prefix_tokens,
        rate=traffic.rate,
        requests=traffic.requests,
        ttft_limit=traffic.ttft_limit,
        tpot_limit=traffic.tpot_limit,
    )
    pool_fits: Any = True
    if step.disaggregated:
        replica = pool_step(step)
        needed = footprint.state_bytes(replica, replica.rank(), prompt).max()
        pool_fits = (traffic.prefill_replicas == 0) | (needed <= room_on(replica)[1])
    # Every leaf becomes a float array of the step's shape.
    return jax.tree.map(lambda x: x + 0 * step.tp, Setting(load, rules, memory, pool_fits))


def on_host(load: Load, rules: Rules, trace: Trace | None) -> tuple[Load, Rules, Requests | None]:
    """The same with Python's numbers in place of arrays, each of the type that its field has."""
    kinds = Rules.__annotations__.values()
    plain = Rules(
        *(kind(np.round(x) if kind is int else x) for kind, x in zip(kinds, rules, strict=True))
    )
    return Load(*map(float, load)), plain, Requests(*trace.columns) if trace else None
