"""The programs of prefill and decode, on the last pipeline stage."""

from typing import Any

from diffperf.arrays import xp
from diffperf.models.layers import Block
from diffperf.models.parts import Batch, Routed, Sequences
from diffperf.models.rank import Rank, present
from diffperf.models.shared_ops import norm, repeated_blocks, send, slower_stage, softmax
from diffperf.models.step import Step
from diffperf.program import Op, Program, serial
from diffperf.sim.collective import Collective


def inference_program(step: Step, rank: Rank) -> Program:
    """Microbatches follow each other through the stages. In decode each comes round again as
    soon as it has left the last stage, so `pp` of them keep every stage busy."""
    model, stages, decoding = step.model, step.stages(), step.phase == "decode"
    batch = Batch.of(Sequences(step.microbatch, 1 if decoding else step.context, step.context))
    blocks = [block_ops(step, rank, kind, batch) for kind in model.kinds]
    sending = send(step, rank, batch.tokens, step.tp * rank.expert_replicas)

    def through(counts: Any, sends: Any = 1) -> list[Op]:
        """One microbatch through `counts` blocks of each kind, and on to the next stage."""
        ops = repeated_blocks(step, blocks, counts)
        if present(step.pp - 1):
            ops.append(Op(sending, name="send", stream="pipeline", repeat=sends))
        return serial(ops)

    own = serial([*through(stages.last), *end_ops(step, rank, batch, step.microbatch)])
    earlier = through(model.counts - stages.last, step.pp - 1)
    steady = slower_stage(step, own, through(stages.fullest))
    # The share of the earlier stages' time for which this one waits.
    count = step.microbatches
    waits = xp.maximum(step.pp - count, 0) / xp.maximum(step.pp - 1, 1) if decoding else 1
    ops = [
        Op(earlier, name="earlier stages", repeat=waits * (step.pp > 1), remote=True),
        Op(own, name="forward"),
        Op(steady, name="forward", repeat=count - 1),
    ]
    return Program(ops, cuda_graph=step.cuda_graph)


def block_ops(step: Step, rank: Rank, kind: Block, batch: Batch) -> list[Op]:
    """One block's forward pass, whose ranks each hold every token."""
    hidden = step.model.hidden
    ops = norm(hidden).forward(rank, batch)
    for part in kind.parts(hidden, step.tp, rank.decoding):
        if isinstance(part, Routed) and (exchanges := part.exchanges(rank, batch)):
            dispatch, combine = exchanges
            ops += [dispatch, *part.forward(rank, batch), combine]
        else:
            ops += part.forward(rank, batch)
    if present(step.tp - 1):
        size = batch.tokens * hidden * rank.wide_bytes
        work = Collective("all_reduce", size, step.tp, backend=step.backend_code)
        ops.append(Op(work, name="all-reduce", stream="tensor"))
    return serial(ops)


def end_ops(step: Step, rank: Rank, batch: Batch, sampled: Any) -> list[Op]:
    """The ops outside the layers: the embeddings, the last norm, and the head and the sampling of
    `sampled` tokens. Looking up the embeddings moves about as much as a norm does."""
    (normalise,), head = norm(step.model.hidden).forward(rank, batch), step.head()
    ops = [Op(normalise.work, name="embedding"), normalise, *head.forward(rank, Batch((), sampled))]
    if present(step.tp - 1):
        logits = sampled * head.outputs * step.tp * rank.wide_bytes
        ops.append(Op(Collective("all_gather", logits, step.tp), name="logits", stream="tensor"))
    return [*ops, Op(softmax(rank, sampled * step.model.vocabulary), name="sample")]
