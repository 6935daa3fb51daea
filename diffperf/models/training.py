"""The program of one optimiser step, on the last pipeline stage.

That stage waits while the first microbatch passes through the others, and again while the last one
returns. In between, the slowest stage sets the pace of a 1F1B schedule.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from diffperf.arrays import xp
from diffperf.kernels.elementwise import Elementwise
from diffperf.models import state
from diffperf.models.layers import Block, Experts
from diffperf.models.parts import Batch, Linear, Mixer, Part, Pointwise, Routed, Sequences
from diffperf.models.rank import Rank, present
from diffperf.models.shared_ops import norm, repeated_blocks, send, slower_stage, softmax
from diffperf.models.step import RECOMPUTE, SHARDINGS, Step
from diffperf.program import FrameworkOp, Op, Pause, Program, serial
from diffperf.sim.collective import COLLECTIVES, Collective

_ADAM_READ, _ADAM_WRITTEN, _ADAM_FLOPS = 20, 18, 15
"""Bytes and FLOPs a parameter. Read: the fp32 gradient twice (to clip it), the master weight and
two moments. Written: those three, the working weight, and the zeroed gradient."""
_LOSS_PASSES = 3
"""How often the loss and its gradient stream through the logits."""
_BUCKET = 1e6
"""The fewest parameters, for each replica, that Megatron-LM reduces in one collective."""


def _times(ops: Sequence[Op], factor: Any) -> list[Op]:
    """The ops, each run `factor` times as often. There are none if that is known to be 0."""
    if not present(factor):
        return []
    return [dataclasses.replace(op, repeat=op.repeat * factor) for op in ops]


def _as_one(ops: Sequence[Op], name: str) -> FrameworkOp:
    """One op, with no factor of its own, that runs all of these in turn."""
    first = ops[0]
    if len(ops) > 1 or getattr(first, "factor", None):
        return FrameworkOp(serial(ops), name=name, stream=first.stream)
    return FrameworkOp(first.work, name=first.name, stream=first.stream, repeat=first.repeat)


def _overlapped(step: Step, kernels: Sequence[Op], transfers: Sequence[Op], kind: str) -> list[Op]:
    """Kernels and transfers. The framework runs a share of the transfers beside the kernels, and
    the rest before them. That share depends on their `kind`: "tensor", "data" or "expert"."""
    if not (transfers and step.overlap):
        return [*transfers, *kernels]
    moved, work = _as_one(transfers, "transfers"), _as_one(kernels, "kernels")
    exposed = dataclasses.replace(moved, factor=f"exposed_{kind}")
    hidden = dataclasses.replace(moved, factor=f"hidden_{kind}")
    return [exposed, Op([work, hidden], name=work.name)]


def _host_pause(name: str, factor: str, stream: str = "compute") -> Op:
    """A wait for as many seconds as the framework's `factor`."""
    return FrameworkOp(Pause(1), name=name, stream=stream, factor=factor)


def training_program(step: Step, rank: Rank) -> Program:
    model, stages, layers = step.model, step.stages(), _Layers(step, rank)
    forward = [layers.forward(kind) for kind in model.kinds]
    backward = [layers.backward(i, kind, forward[i]) for i, kind in enumerate(model.kinds)]
    data, head = _DataParallel(step, rank, layers.weights), Op(layers.head(), name="head and loss")
    chunks, pipelined = step.interleave, step.pp > 1
    sending = send(step, rank, layers.batch.tokens, step.tp * step.cp * step.dp)
    sends = _times([Op(sending, name="send", stream="pipeline")], pipelined)
    handoffs = _times([_host_pause("handoff", "handoff")], pipelined)

    def through(blocks: Any, counts: Any, transfers: Any, runs: Any = 1) -> list[Op]:
        """`runs` microbatches through a stage, one way, with its data-parallel `transfers`.

        Only an interleaved stage has work to run beside its sends.
        """
        kernels = repeated_blocks(step, blocks, counts * runs)
        beside = _times(transfers, 1 - data.exposed) + _times(sends, runs * chunks * (chunks > 1))
        alone = _times(transfers, data.exposed) + _times(sends, runs * (chunks == 1))
        return serial(
            [*alone, *_times(handoffs, runs * chunks), *_overlapped(step, kernels, beside, "data")]
        )

    def one_each_way(counts: Any) -> list[Op]:
        """A stage's turn in the steady state: one backward pass, and one forward pass."""
        moves = data.sharding.each_microbatch
        return [
            Op(through(backward, counts, _times(data.in_backward, moves)), name="backward"),
            Op(through(forward, counts, _times(data.in_forward, moves)), name="forward"),
        ]

    def other_stages(blocks: Any, name: str) -> Op:
        """Waiting while one microbatch passes through one chunk of each other stage."""
        counts = (model.counts - stages.last) / chunks
        between = _times(sends + handoffs, step.pp - 1)
        ops = serial([*repeated_blocks(step, blocks, counts), *between])
        return FrameworkOp(ops, name=name, repeat=pipelined, remote=True, sync=True)

    # The microbatches at each end of the step, which the weights and gradients move beside. With
    # interleaving, one chunk's move while the other chunks run a round of microbatches.
    edge = xp.minimum(1 + (step.pp - 1) * (1 - 1 / chunks), step.microbatches)
    first = [*through(forward, stages.last, data.in_forward, edge), *_times([head], edge)]
    steady = [*one_each_way(stages.last), head]
    if present(pipelined):
        steady = slower_stage(step, steady, one_each_way(stages.fullest))
    last = through(backward, stages.last, data.in_backward + data.between_groups, edge)
    adam = Elementwise(
        _ADAM_READ * data.owned, _ADAM_WRITTEN * data.owned, flops=_ADAM_FLOPS * data.owned
    )
    ops = [
        other_stages(forward, "pipeline fill"),
        FrameworkOp(serial(first), name="forward", sync=True),
        FrameworkOp(steady, name="1F1B", repeat=step.microbatches - edge, sync=True),
        FrameworkOp(last, name="backward", sync=True),
        other_stages(backward, "pipeline drain"),
        Op(serial([*data.tied, Op(adam.in_model(), name="adam")]), name="optimiser"),
        _host_pause("data and logging", "step", stream="host"),
    ]
    return Program(serial(ops), cuda_graph=step.cuda_graph)


class _DataParallel:
    """The collectives that move the weights and gradients of the stage with the most parameters."""

    in_forward: list[Op]
    """Gathering the weights."""
    in_backward: list[Op]
    """Reducing the gradients, after gathering the weights again if they were not kept."""
    between_groups: list[Op]
    """With hybrid sharding, reducing the gradients across the groups of replicas."""
    tied: list[Op]
    """Summing the gradients of tied embeddings between the first stage and the last."""
    exposed: Any
    """The share of the gathers and reductions that cannot overlap with compute."""
    owned: Any
    """The number of parameters that this rank's optimiser updates."""

    def __init__(self, step: Step, rank: Rank, each: state.Weights):
        stages, self.sharding = step.stages(), state.sharding(step, rank)
        level, replicas, shards, each_microbatch = self.sharding
        embeddings, head = state.embeddings_and_head(step, stages.is_last)
        dense = stages.counts @ each.dense + embeddings + head
        experts = stages.counts @ each.experts
        most = xp.argmax(dense + experts)
        dense, experts, ends = (xp.take(x, most) for x in (dense, experts, embeddings + head))
        self.owned = self.sharding.owned(dense, experts, "optimizer")

        layers = xp.ceil(len(step.model.layers) / step.pp)
        buckets = xp.clip((dense + experts) / (_BUCKET * replicas[0]), 1, layers)
        pieces = xp.where(each_microbatch, layers, buckets)
        # Each layer runs beside the collectives of the next. Those of one layer, of the embeddings
        # and of the head have nothing to run beside.
        self.exposed = xp.minimum(1 / pieces + ends / (dense + experts), 1)
        reduction = xp.where(level > 0, *map(COLLECTIVES.index, ("reduce_scatter", "all_reduce")))
        gradient_bytes = state.trainer_defaults(step).reduced_bytes
        self.in_forward, self.between_groups, self.tied = [], [], []
        reduces: list[Op] = []

        def moved(name: str, op: Any, size: Any, gpus: Any, stride: Any) -> list[Op]:
            if not present(size * (gpus > 1)):
                return []
            work = Collective(op, xp.maximum(size, 1) / pieces, gpus, stride=stride)
            return [Op(work, name=name, stream="data", repeat=pieces * (size > 0))]

        groups = [("", dense, step.tp), ("expert ", experts, step.tp * rank.expert_replicas)]
        for (label, count, stride), copies, sharers in zip(groups, replicas, shards, strict=True):
            weights = count * xp.maximum(rank.matmul_bytes, 1) * (level > 0)
            gradients, name = count * gradient_bytes, f"reduce {label}gradients"
            self.in_forward += moved(
                f"gather {label}weights", "all_gather", weights, sharers, stride
            )
            reduces += moved(name, reduction, gradients, sharers, stride)
            self.between_groups += moved(
                name, "all_reduce", gradients / sharers, copies / sharers, stride * sharers
            )
        gathers_again = each_microbatch & (level == SHARDINGS.index("full"))
        self.in_backward = _times(self.in_forward, gathers_again) + reduces

        if step.model.tied and present(step.pp > 1):
            size, stride = head.sum() * gradient_bytes, step.gpus / step.pp * (step.pp - 1)
            work = Collective("all_reduce", xp.maximum(size, 1), 2, stride=xp.maximum(stride, 1))
            self.tied = [Op(work, name="tied gradients", stream="pipeline", repeat=step.pp > 1)]


class _Layers:
    """The forward and backward ops of each kind of block.

    Tensor parallelism is also sequence parallelism: norms see `1 / tp` of the tokens, which are
    gathered for a block's first matmul and scattered from its last. With context parallelism a
    rank has early and late tokens in equal parts, and the others' keys come round a ring.
    """

    def __init__(self, step: Step, rank: Rank):
        self.step, self.rank, self.defaults = step, rank, state.trainer_defaults(step)
        self.weights = state.weights(step, rank)
        self.length = step.context / step.cp
        # With this many keys, a rank has its even share of the sequence's causal attention.
        keys = (step.context + self.length) / 2
        self.batch = Batch.of(Sequences(step.microbatch, self.length, keys))
        divided, normalise = Batch((), self.batch.tokens / step.tp), norm(step.model.hidden)
        self.norm = normalise.forward(rank, divided)
        self.norm_backward = normalise.backward(rank, divided)
        # Tokens are narrowed for a matmul before they are gathered. Its partial sums stay wide.
        self.gather = self._tensor_collective("all_gather", xp.maximum(rank.matmul_bytes, 1))
        self.scatter = self._tensor_collective("reduce_scatter", rank.wide_bytes)

    def _tensor_collective(self, op: str, element_bytes: Any) -> list[Op]:
        if not present(self.step.tp - 1):
            return []
        size = self.batch.tokens * self.step.model.hidden * element_bytes
        return [Op(Collective(op, size, self.step.tp), name=op.replace("_", "-"), stream="tensor")]

    def _collectives(self, kind: Block) -> tuple[list[Op], list[Op]]:
        """A block's gather and scatter. Experts that `tp` does not divide need neither."""
        needed = self.rank.expert_tp > 1 if isinstance(kind, Experts) and not kind.shared else 1
        return _times(self.gather, needed), _times(self.scatter, needed)

    def _with_exchanges(self, part: Part, ops: list[Op], passes: int) -> list[Op]:
        """A part's ops, with the transfers that bring it tokens from other ranks.

        Keys go round the ring in `passes`: once forward, and backward their gradients too.
        """
        step, rank = self.step, self.rank
        if isinstance(part, Routed):
            return self._beside_last(ops, part.exchanges(rank, self.batch), "expert")
        if not (isinstance(part, Mixer) and present((step.cp - 1) * part.exchanged())):
            return ops
        hops = step.cp - 1
        if window := getattr(part, "window", 0):
            hops = xp.minimum(hops, window / self.length)
        size = self.batch.tokens * part.exchanged() * rank.wide_bytes
        ring = Collective("send_recv", size, step.cp, stride=step.tp)
        moves = [Op(ring, name="pass keys", stream="context", repeat=hops * passes)]
        return _overlapped(step, ops, moves, "data")

    def _beside_last(self, ops: list[Op], transfers: list[Op], kind: str = "tensor") -> list[Op]:
        """The ops, with transfers that overlap the last of them."""
        return ops[:-1] + _overlapped(self.step, ops[-1:], transfers, kind)

    def forward(self, kind: Block) -> list[Op]:
        parts = kind.parts(self.step.model.hidden, self.step.tp)
        each = [self._with_exchanges(x, x.forward(self.rank, self.batch), 1) for x in parts]
        gather, scatter = self._collectives(kind)
        each[0], each[-1] = self._beside_last(each[0], gather), self._beside_last(each[-1], scatter)
        return serial([*self.norm, *(op for ops in each for op in ops)])

    def backward(self, index: int, kind: Block, forward: list[Op]) -> list[Op]:
        step, parts = self.step, kind.parts(self.step.model.hidden, self.step.tp)
        each = [self._with_exchanges(x, x.backward(self.rank, self.batch), 2) for x in parts]
        gather, scatter = self._collectives(kind)
        # The block's input was kept divided, so it is gathered again for the weights' gradient.
        *to_dgrad, wgrad = each[0]
        each[0] = self._beside_last(to_dgrad, gather) + self._beside_last([wgrad], scatter)
        each[-1] = self._beside_last(each[-1], gather)
        full, selective = (step.recompute_code == RECOMPUTE.index(x) for x in ("full", "selective"))
        ops = _times([Op(forward, name="recompute")], full)
        if present(selective):
            shares = {Pointwise: 1, Linear: self.defaults.recomputed}
            again = (
                _times(x.forward(self.rank, self.batch), shares.get(type(x), 0)) for x in parts
            )
            cheap = [*self.norm, *(op for some in again for op in some)]
            ops.append(Op(cheap, name="recompute", repeat=selective))
        ops += [*(op for some in each[::-1] for op in some), *self.norm_backward]
        size = (self.weights.dense + self.weights.experts)[index] * self.defaults.gradient_bytes
        add = FrameworkOp(Elementwise(2 * size, size).in_model(), name="accumulate")
        return serial(ops + _times([add], self.defaults.accumulates))

    def head(self) -> list[Op]:
        """From the last layer to the loss and back. The embeddings cost about what a norm does."""
        head, rank, batch = self.step.head(), self.rank, self.batch
        loss = softmax(rank, batch.tokens * head.outputs)
        return serial(
            [
                *_times(self.norm, 2),
                *self.gather,
                *head.forward(rank, batch),
                FrameworkOp(loss, name="loss", repeat=_LOSS_PASSES, factor="traffic"),
                *head.backward(rank, batch),
                *self.scatter,
                *_times(self.norm_backward, 2),
            ]
        )
