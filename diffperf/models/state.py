"""The weights that a rank holds, and how a trainer keeps and divides their state."""

from typing import Any, NamedTuple

import numpy as np

from diffperf.arrays import xp
from diffperf.models.parts import Routed
from diffperf.models.rank import Rank, by_code
from diffperf.models.step import SHARDINGS, Step
from diffperf.sim.framework import TRAINERS


class TrainerDefaults(NamedTuple):
    """What a trainer does by default, from its source."""

    gradient_bytes: Any
    """The bytes that it stores for each parameter's gradient."""
    reduced_bytes: Any
    """The bytes of one gradient on the network."""
    logit_bytes: Any
    """The bytes that the loss holds at once for each logit."""
    accumulates: Any
    """Whether adding a microbatch's gradients to the total takes a pass of its own."""
    recomputed: Any
    """The share of the matmuls that selective recomputation runs again."""


_DEFAULTS = {
    # NVIDIA's recipes reduce gradients in bf16.
    "megatron": TrainerDefaults(4, 2, 6, accumulates=0, recomputed=0),
    "foundry": TrainerDefaults(2, 2, 6, accumulates=1, recomputed=0),
    # It recomputes every second matmul, which is about a third of a Llama's.
    "torchtitan": TrainerDefaults(2, 4, 6, accumulates=0, recomputed=1 / 3),
    # It keeps both a bf16 and an fp32 gradient.
    "nanotron": TrainerDefaults(6, 4, 14, accumulates=1, recomputed=0),
}


def trainer_defaults(step: Step) -> TrainerDefaults:
    columns = zip(*(_DEFAULTS[name] for name in TRAINERS), strict=True)
    return TrainerDefaults(*(by_code(step.stack_code, column) for column in columns))


class Weights(NamedTuple):
    """[kind]: the weights that one rank holds of one block."""

    dense: Any
    """Parameters that every replica has."""
    experts: Any
    """Parameters of the routed experts."""
    stored_bytes: Any
    """The bytes of both, as a server holds them."""


def weights(step: Step, rank: Rank) -> Weights:
    hidden, rows = step.model.hidden, []
    for kind in step.model.kinds:
        dense: Any = kind.other_parameters(hidden)
        experts, stored = 0 * step.tp, dense * rank.wide_bytes
        for part in kind.parts(hidden, step.tp):
            routed = isinstance(part, Routed)
            own = part.weights / (rank.ep * rank.expert_tp) if routed else part.weights
            dense, experts = dense + own * (not routed), experts + own * routed
            if part.has_weights:
                stored += own * rank.stored_bytes(part.format, part.wide)
        rows.append((dense + 0 * step.tp, experts, stored))
    return Weights(*(xp.stack(column) for column in zip(*rows, strict=True)))


def embeddings_and_head(step: Step, is_last: Any) -> tuple[Any, Any]:
    """[stage]: a rank's parameters in the embeddings, and in the output head."""
    model, is_first = step.model, np.arange(len(is_last)) == 0
    table = model.vocabulary * model.hidden / step.tp
    # A tied head needs a copy of its own if it is on another stage.
    head = table * xp.where(step.pp > 1, 1, 1 - model.tied) * is_last
    return (table + model.positions * model.hidden) * is_first, head


class Sharding(NamedTuple):
    """How replicas divide a model's state."""

    level: Any
    """The ZeRO stage."""
    replicas: tuple[Any, Any]
    """How many ranks have the same dense weights, and how many the same experts."""
    shards: tuple[Any, Any]
    """How many of each divide the state among themselves."""
    each_microbatch: Any
    """Whether weights and gradients move for every microbatch. In a pipeline they move once a
    step, and stay whole in between."""

    def owned(self, dense: Any, experts: Any, level: str) -> Any:
        """For how many parameters a rank holds the state that sharding `level` first divides."""
        divided = dense / self.shards[0] + experts / self.shards[1]
        return xp.where(self.level >= SHARDINGS.index(level), divided, dense + experts)


def sharding(step: Step, rank: Rank) -> Sharding:
    level = xp.minimum(step.sharding_code, SHARDINGS.index("full"))
    hybrid, group = step.sharding_code == SHARDINGS.index("hybrid"), step.dp * step.cp
    within = xp.where(hybrid, xp.minimum(step.shard_size, group), group)
    return Sharding(
        level,
        (group, group / rank.expert_replicas),
        (within, xp.maximum(within / rank.expert_replicas, 1)),
        (level >= SHARDINGS.index("gradients")) & (step.pp == 1),
    )
