"""The ops that the programs of inference and of training both have."""

from typing import Any

from diffperf.kernels.elementwise import Elementwise
from diffperf.models.parts import FP32_BYTES, Pointwise
from diffperf.models.rank import Rank, present
from diffperf.models.step import Step
from diffperf.program import FrameworkOp, Op
from diffperf.sim.collective import Collective

_SOFTMAX_FLOPS = 5


def norm(hidden: int) -> Pointwise:
    """Adding the residual and normalising, as one kernel."""
    return Pointwise("norm", 2 * hidden, 2 * hidden, keeps=hidden)


def softmax(rank: Rank, logits: Any) -> Elementwise:
    """A softmax over a number of `logits`, which writes fp32."""
    read = logits * rank.wide_bytes
    return Elementwise(read, FP32_BYTES * logits, flops=_SOFTMAX_FLOPS * logits).in_model()


def send(step: Step, rank: Rank, tokens: Any, stride: Any) -> Collective:
    """Passing activations to the next stage. Each tensor-parallel rank sends its share."""
    size = tokens * step.model.hidden * rank.wide_bytes / step.tp
    return Collective("send_recv", size, step.pp, stride=stride)


def repeated_blocks(step: Step, blocks: list[list[Op]], counts: Any) -> list[Op]:
    """An op for each kind of block, which runs `blocks[kind]` a number of times, `counts[kind]`."""
    named = zip(step.model.kinds, blocks, strict=True)
    return [Op(ops, name=kind.role, repeat=counts[i]) for i, (kind, ops) in enumerate(named)]


def slower_stage(step: Step, own: list[Op], fullest: list[Op]) -> list[Op]:
    """A pipeline moves at the pace of its slowest stage: this one, or the fullest of the others."""
    if not present(step.pp - 1):
        return own
    sync = step.phase == "train"
    away: dict[str, Any] = {"stream": "other stages", "repeat": step.pp > 1, "remote": True}
    return [
        FrameworkOp(own, name="this stage", sync=sync),
        FrameworkOp(fullest, name="fullest stage", sync=sync, **away),
    ]
