"""What a step needs, whatever the hardware: memory on the fullest GPU, and useful FLOPs."""

from typing import Any, NamedTuple

import numpy as np

from diffperf.arrays import xp
from diffperf.models import state
from diffperf.models.layers import Block
from diffperf.models.parts import FP32_BYTES, Linear, Pointwise, Routed, Sequences
from diffperf.models.rank import Rank, by_code
from diffperf.models.step import RECOMPUTE, Step

_OPTIMIZER_BYTES = 12
"""Adam's fp32 master weight and two moments."""
_PREFETCHED_LAYERS = 2
"""Layers whose sharded weights or gradients are whole at one time."""
_RESERVED_BYTES = 3.0 * 2**30
"""An estimate for the CUDA context, NCCL's buffers and the libraries' workspaces."""
_FRAGMENTATION = 0.2
"""What PyTorch's allocator held unused in Nanotron's runs, as a share of the activations."""
_LIVE_STATES = 3
"""A token's hidden states in inference: the residual, a block's input and its output."""


class Memory(NamedTuple):
    """Bytes on one GPU."""

    weights: Any
    kv_cache: Any
    activations: Any
    gradients: Any
    optimizer: Any


def fullest(stages: Memory) -> Memory:
    most = xp.argmax(sum(stages))
    return Memory(*(xp.take(x, most) for x in stages))


def reserve(step: Step, memory: Memory) -> Any:
    """The bytes that a trainer needs beyond its tensors."""
    return (step.phase == "train") * (_RESERVED_BYTES + _FRAGMENTATION * memory.activations)


def state_bytes(step: Step, rank: Rank, length: Any) -> Any:
    """[stage]: one sequence's cache."""
    each = (kind.parts(step.model.hidden, step.tp) for kind in step.model.kinds)
    held = [sum(part.state_bytes(rank, length) for part in parts) + 0 * length for parts in each]
    return step.stages().counts @ xp.stack(held)


def _kept(step: Step, kind: Block) -> tuple[Any, Any]:
    """A token's activations in a block: from its matmuls and attention, and from its other parts.

    The block's output is the next one's input, and is counted there.
    """
    parts = kind.parts(step.model.hidden, step.tp)
    parts = parts[:-1] if isinstance(parts[-1], Linear) else parts
    each = [(x, x.kept / step.tp if isinstance(x, Routed) else x.kept) for x in parts]
    cheap = sum(kept for part, kept in each if isinstance(part, Pointwise))
    return sum(kept for _, kept in each) - cheap, cheap


def without_cache(step: Step, rank: Rank, tokens: Any, sampled: Any) -> Memory:
    """[stage]: the weights in inference, and the activations of a pass over `tokens` tokens, of
    which `sampled` need logits."""
    model, stages = step.model, step.stages()
    embeddings, head = state.embeddings_and_head(step, stages.is_last)
    weights = stages.counts @ state.weights(step, rank).stored_bytes + embeddings * rank.wide_bytes
    weights += head * rank.stored_bytes(model.head_format, wide=True)
    widest = xp.max(xp.stack([sum(_kept(step, kind)) for kind in model.kinds]))
    live = tokens * (_LIVE_STATES * model.hidden + widest) * rank.wide_bytes
    live += sampled * model.vocabulary * (rank.wide_bytes + FP32_BYTES)
    zero = 0 * weights
    return Memory(weights, zero, zero + live, zero, zero)


def inference_memory(step: Step, rank: Rank) -> Memory:
    tokens = step.microbatch * (step.context if step.phase == "prefill" else 1)
    cache = step.batch * state_bytes(step, rank, step.context)
    return fullest(without_cache(step, rank, tokens, step.microbatch)._replace(kv_cache=cache))


def training_memory(step: Step, rank: Rank) -> Memory:
    """Earlier stages hold more microbatches, and the last holds the logits.

    Activations follow Korthikanti et al., arXiv 2205.05198, with fused attention and sequence
    parallelism.
    """
    model, stages, defaults = step.model, step.stages(), state.trainer_defaults(step)
    tokens, hidden_share = step.microbatch * step.context / step.cp, model.hidden / step.tp
    each = [_kept(step, kind) for kind in model.kinds]
    costly, cheap = (
        xp.stack([x + 0 * hidden_share for x in column]) for column in zip(*each, strict=True)
    )
    # [stage]: a token's activations. Each block also keeps its input, before and after the norm.
    whole = stages.counts @ (costly + cheap + 2 * hidden_share)
    layers = stages.counts.sum(1) * (len(model.layers) / model.counts.sum())
    kept = {
        "none": whole,
        "full": layers * hidden_share,
        "selective": stages.counts @ (costly * (1 - defaults.recomputed) + hidden_share),
    }
    stage = np.arange(len(layers))
    interleaved = step.pp + (step.pp - 1 - 2 * stage) / step.interleave
    warm_up = xp.where(step.interleave > 1, interleaved, step.pp - stage)
    in_flight = xp.minimum(warm_up, step.microbatches)
    activations = in_flight * by_code(step.recompute_code, [kept[name] for name in RECOMPUTE])
    # The layer that is being recomputed has all of its activations.
    activations += (step.recompute_code > 0) * whole / xp.maximum(layers, 1)
    logits = stages.is_last * step.head().outputs * defaults.logit_bytes

    block, sharding = state.weights(step, rank), state.sharding(step, rank)
    dense = stages.counts @ block.dense + sum(state.embeddings_and_head(step, stages.is_last))
    experts = stages.counts @ block.experts

    def held(level: str) -> Any:
        fetched = _PREFETCHED_LAYERS * (dense + experts) / xp.maximum(layers, 1)
        least = xp.minimum(sharding.owned(dense, experts, level) + fetched, dense + experts)
        return xp.where(sharding.each_microbatch, least, dense + experts)

    return fullest(
        Memory(
            weights=held("full") * rank.wide_bytes,
            kv_cache=0 * whole,
            activations=tokens * (activations * rank.wide_bytes + logits),
            gradients=held("gradients") * xp.maximum(defaults.gradient_bytes, rank.wide_bytes),
            optimizer=sharding.owned(dense, experts, "optimizer") * _OPTIMIZER_BYTES,
        )
    )


def sequence_flops(step: Step) -> Any:
    """The matmul FLOPs that one sequence needs in a step. Masked attention, padding and
    recomputation do not count."""
    model, context = step.model, step.context
    head = 2.0 * model.vocabulary * model.hidden

    def layers(q_len: Any, kv_len: Any) -> Any:
        return model.counts @ model.flops(Sequences(1, q_len, kv_len))

    if step.phase in ("decode", "serve"):
        return layers(1, context) + head
    prompt = layers(context, context)
    if step.phase == "prefill":
        return prompt + head
    return 3 * (prompt + context * head)  # The backward pass has twice the forward pass's FLOPs.
