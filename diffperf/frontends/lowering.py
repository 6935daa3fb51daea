"""From a graph to the ops of a program, with its totals."""

import dataclasses
from collections import Counter, defaultdict

from diffperf.frontends import costs, fuser
from diffperf.frontends.folding import fold
from diffperf.frontends.graph import Buffer, Graph, Nested, OnePass, Streamed
from diffperf.program import Op
from diffperf.sim.collective import Collective
from diffperf.workload import Workload

_NAMED_IN_FUSION = 4
"""The most operations that the name of a fused kernel lists."""


@dataclasses.dataclass
class Lowered:
    """The ops of one graph, and what was learned on the way."""

    ops: list[Op] = dataclasses.field(default_factory=list)
    matmul_flops: float = 0.0
    moved_bytes: float = 0.0
    """What all kernels read and write."""
    peak_bytes: float = 0.0
    """The most memory in use at once, beside the graph's arguments."""
    gaps: Counter[str] = dataclasses.field(default_factory=Counter)
    """The number of places where each assumption was made."""
    gap_bytes: dict[str, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    """The part of `moved_bytes` that rests on each."""

    def include(self, inner: "Lowered", times: float) -> None:
        self.matmul_flops += times * inner.matmul_flops
        self.moved_bytes += times * inner.moved_bytes
        self.gaps += inner.gaps
        for gap, moved in inner.gap_bytes.items():
            self.gap_bytes[gap] += times * moved

    def uncosted(self) -> list[str]:
        """A line for each assumption, with its share of the program."""
        lines = []
        for gap, count in self.gaps.items():
            share = self.gap_bytes[gap] / max(self.moved_bytes, 1)
            percent = f"{share:.1%}" if share >= 0.001 else "under 0.1%"
            places = f"{count} places, " if count > 1 else ""
            lines.append(f"{gap} ({places}{percent} of all bytes moved)")
        return lines


def lower(graph: Graph, fuse: bool) -> Lowered:
    kernels = fuser.kernels(graph, fuse)
    whole, scratch = Lowered(), []
    waits_for: dict[Buffer, set[int]] = {}
    for kernel in kernels:
        reads = (read for node in kernel.nodes for read in node.reads)
        after = {index for read in reads for index in waits_for.get(read, ())}
        work, repeat, part = _work(kernel, fuse)
        for node in kernel.nodes:
            if node.gap:
                part.gaps[node.gap] += 1
                part.gap_bytes[node.gap] += part.moved_bytes
        whole.include(part, repeat)
        scratch.append(part.peak_bytes)
        if work:
            stream = "communication" if isinstance(work, Collective) else "compute"
            op = Op(work, name=_name(kernel), stream=stream, after=sorted(after), repeat=repeat)
            after = {len(whole.ops)}
            whole.ops.append(op)
        waits_for |= {buffer: after for node in kernel.nodes for buffer in node.outputs}
    whole.ops = fold(whole.ops)
    whole.peak_bytes = fuser.peak_memory(graph, kernels, scratch)
    return whole


def _work(kernel: fuser.Kernel, fuse: bool) -> tuple[Workload | list[Op] | None, int, Lowered]:
    """What a kernel runs, if anything, how often, and the totals of one run."""
    work = kernel.nodes[-1].work
    if isinstance(work, Nested):
        bodies = (lower(body, fuse) for body in work.bodies)
        body = max(bodies, key=lambda each: (each.matmul_flops, each.moved_bytes))
        return body.ops, work.repeat, body
    read, written = (0.0, 0.0) if work is None else fuser.traffic(kernel)
    matmul_flops = sum(node.matmul_flops for node in kernel.nodes)
    if isinstance(work, Streamed | OnePass):
        flops = sum(node.work.flops for node in kernel.nodes if isinstance(node.work, Streamed))
        work = costs.elementwise(read, written, flops)
    return work, 1, Lowered(matmul_flops=matmul_flops, moved_bytes=read + written)


def _name(kernel: fuser.Kernel) -> str:
    parts = list(dict.fromkeys(node.name for node in kernel.nodes))
    name = "+".join(parts[:_NAMED_IN_FUSION]) + ("+..." if parts[_NAMED_IN_FUSION:] else "")
    return "/".join(filter(None, [kernel.nodes[-1].scope, name]))
