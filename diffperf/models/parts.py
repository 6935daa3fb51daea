"""The parts that layers are made of, with the sizes that one rank has of them.

A part gives its forward and backward ops, its weights, its FLOPs and what it keeps in memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from diffperf.arrays import xp
from diffperf.dtypes import DTYPES
from diffperf.kernels.attention import Attention
from diffperf.kernels.elementwise import Elementwise
from diffperf.kernels.gemm import Gemm
from diffperf.kernels.latent import LatentAttention
from diffperf.kernels.moe import Moe
from diffperf.kernels.scan import Scan
from diffperf.models.rank import Format, Rank, present
from diffperf.program import FrameworkOp, Op, Pause
from diffperf.sim.experts import Dispatch

FP32_BYTES = 4
_BACKWARD_PASSES = 2
"""A streaming kernel's gradient reads its input and a gradient, and reduces that of its weights."""
_FP8 = np.float32(DTYPES.index("fp8"))


class Sequences(NamedTuple):
    """`count` sequences in a pass, each with `q_len` new tokens and `kv_len` in all."""

    count: Any
    q_len: Any
    kv_len: Any


class Batch(NamedTuple):
    """What passes through a layer at once."""

    groups: Sequence[Sequences]
    tokens: Any

    @classmethod
    def of(cls, *groups: Sequences) -> "Batch":
        return cls(groups, sum(group.count * group.q_len for group in groups))


def streaming(rank: Rank, rows: Any, read: Any, written: Any, flops: float = 0) -> Elementwise:
    """A kernel that reads `read` activations in each of its `rows`, and writes `written`."""
    row_bytes = rows * rank.wide_bytes
    return Elementwise(
        read * row_bytes, written * row_bytes, flops=flops * rows * written, rows=rows
    ).in_model()


class Part:
    """One step of a layer."""

    name: str
    has_weights = False
    wide = False
    """Its weights stay in the activations' precision unless its checkpoint says otherwise."""
    format: Format | None = None
    """How a checkpoint stores its weights, where it has any."""

    @property
    def weights(self) -> Any:
        """The parameters in its matrices. A float, since a count may overflow int32 in JAX."""
        return 0

    @property
    def kept(self) -> Any:
        """The activations of one token that its backward pass needs."""
        return 0

    def forward(self, rank: Rank, batch: Batch) -> list[Op]:
        raise NotImplementedError

    def backward(self, rank: Rank, batch: Batch) -> list[Op]:
        raise NotImplementedError

    def flops(self, sequences: Sequences) -> Any:
        """The FLOPs of its matrix products in a forward pass, without what is masked."""
        return 2 * self.weights * sequences.count * sequences.q_len

    def state_bytes(self, rank: Rank, length: Any) -> Any:
        """The cache that a server keeps for one sequence of `length` tokens."""
        return 0


@dataclasses.dataclass
class Linear(Part):
    """A matrix that maps `inputs` features to `outputs`, or one for each of several `heads`."""

    has_weights = True

    name: str
    inputs: Any
    outputs: Any
    heads: Any = 1
    wide: bool = False

    @property
    def weights(self) -> Any:
        return 1.0 * self.inputs * self.outputs * self.heads

    @property
    def kept(self) -> Any:
        return self.outputs * self.heads

    def _gemm(self, rank: Rank, m: Any, n: Any, k: Any, layout: str = "rc") -> Gemm:
        dtype, weights = rank.codes(self.format, self.wide)
        casts = (dtype != rank.wide_code) & (not rank.training)
        options = {"batch": self.heads, "quantize_input": casts, "weights_dtype": weights}
        return Gemm(m, n, k, dtype, layout=layout, **options).in_model()

    def _cast(self, rank: Rank, tokens: Any, width: Any) -> list[Op]:
        """A trainer narrows each operand in two orientations, for the two products that read it."""
        narrow = rank.codes(self.format, self.wide)[0] != rank.wide_code
        if not (rank.training and present(narrow)):
            return []
        written = width * 2 * rank.matmul_bytes / rank.wide_bytes
        cast = streaming(rank, tokens, width, written, flops=2)
        return [FrameworkOp(cast, name="cast", repeat=narrow, factor="casts")]

    def forward(self, rank: Rank, batch: Batch) -> list[Op]:
        product = Op(self._gemm(rank, batch.tokens, self.outputs, self.inputs), name=self.name)
        return [*self._cast(rank, batch.tokens, self.inputs), product]

    def backward(self, rank: Rank, batch: Batch) -> list[Op]:
        """The last two ops compute the gradient of its input, and then that of its weights."""
        tokens, inputs, outputs = batch.tokens, self.inputs, self.outputs
        return [
            *self._cast(rank, tokens, outputs),
            Op(self._gemm(rank, tokens, inputs, outputs, "rr"), name=f"{self.name} dgrad"),
            Op(self._gemm(rank, outputs, inputs, tokens, "cr"), name=f"{self.name} wgrad"),
        ]


@dataclasses.dataclass
class Pointwise(Part):
    """A pass such as a norm. `read` and `written` count the activations of one token."""

    name: str
    read: Any
    written: Any
    cost: float = 5
    """FLOPs for each element that it writes."""
    passes: int = 1
    """How often it runs, which may be never."""
    keeps: Any = 0
    """The activations of one token that it keeps for the backward pass."""

    @property
    def kept(self) -> Any:
        return self.keeps

    def _op(self, rank: Rank, batch: Batch, passes: int) -> list[Op]:
        if not passes:
            return []
        work = streaming(rank, batch.tokens, self.read, self.written, self.cost)
        return [FrameworkOp(work, name=self.name, repeat=passes, factor="traffic")]

    def forward(self, rank: Rank, batch: Batch) -> list[Op]:
        return self._op(rank, batch, self.passes)

    def backward(self, rank: Rank, batch: Batch) -> list[Op]:
        return self._op(rank, batch, self.passes * (_BACKWARD_PASSES if present(self.keeps) else 1))


class Mixer(Part):
    """A kernel through which the tokens of a sequence see each other."""

    def kernel(self, sizes: Sequences, dtype: Any, kv_dtype: Any, **options: Any) -> Any:
        raise NotImplementedError

    def exchanged(self) -> Any:
        """The activations of one token that the other context-parallel ranks need."""
        return 0

    def _ops(self, rank: Rank, batch: Batch, backward: bool) -> list[Op]:
        options = {"backward": backward, "kv_write": not rank.training}
        return [
            FrameworkOp(
                self.kernel(group, rank.wide_code, rank.kv_code, **options).in_model(),
                name=self.name + " backward" * backward,
                factor="attention",
            )
            for group in batch.groups
        ]

    def forward(self, rank: Rank, batch: Batch) -> list[Op]:
        return self._ops(rank, batch, False)

    def backward(self, rank: Rank, batch: Batch) -> list[Op]:
        return self._ops(rank, batch, True)

    def flops(self, sequences: Sequences) -> Any:
        return self.kernel(sequences, "bf16", "bf16").demand().flops


@dataclasses.dataclass
class Softmax(Mixer):
    """Attention over keys and values. Where their widths differ, `head_dim` is the mean."""

    heads: Any
    kv_heads: Any
    head_dim: Any
    window: int = 0
    name: str = "attention"

    @property
    def kept(self) -> Any:
        return self.heads * self.head_dim

    def exchanged(self) -> Any:
        return 2 * self.kv_heads * self.head_dim

    def kernel(self, sizes: Sequences, dtype: Any, kv_dtype: Any, **options: Any) -> Attention:
        options |= {"kv_heads": self.kv_heads, "window": self.window, "kv_dtype": kv_dtype}
        return Attention(*sizes, self.heads, self.head_dim, dtype, **options)

    def state_bytes(self, rank: Rank, length: Any) -> Any:
        held = xp.minimum(length, self.window) if self.window else length
        return self.exchanged() * rank.kv_bytes * held


@dataclasses.dataclass
class Latent(Mixer):
    """Attention over a compressed cache, which every rank holds whole."""

    heads: Any
    latent_dim: int
    rope_dim: int
    head_dim: int
    value_dim: int
    top_k: int
    name: str = "latent attention"

    @property
    def kept(self) -> Any:
        return self.heads * self.value_dim

    def exchanged(self) -> Any:
        return self.heads * (self.head_dim + self.rope_dim + self.value_dim)

    def kernel(self, sizes: Sequences, dtype: Any, kv_dtype: Any, **options: Any) -> Any:
        widths = ("latent_dim", "rope_dim", "head_dim", "value_dim", "top_k")
        options |= {name: getattr(self, name) for name in widths}
        return LatentAttention(*sizes, self.heads, dtype, kv_dtype=kv_dtype, **options)

    def state_bytes(self, rank: Rank, length: Any) -> Any:
        return (self.latent_dim + self.rope_dim) * rank.kv_bytes * length


@dataclasses.dataclass
class Indexer(Mixer):
    """Scores every key for each query, from 8-bit keys of its own, and picks the best.

    It has attention's first product and not its second, so it runs as heads of half the width.
    """

    heads: int
    width: int
    name: str = "indexer"

    def kernel(self, sizes: Sequences, dtype: Any, kv_dtype: Any, **options: Any) -> Attention:
        options |= {"kv_heads": 1, "kv_dtype": _FP8}
        return Attention(*sizes, self.heads, self.width / 2, dtype, **options)

    def forward(self, rank: Rank, batch: Batch) -> list[Op]:
        if not batch.groups:
            return []
        scores = sum(x.count * x.q_len * (x.kv_len - x.q_len / 2) for x in batch.groups)
        pick = Elementwise(FP32_BYTES * scores, 0, flops=scores, rows=batch.tokens).in_model()
        return [*super().forward(rank, batch), Op(pick, name="top keys")]

    def state_bytes(self, rank: Rank, length: Any) -> Any:
        return (self.width + FP32_BYTES) * length  # Each 8-bit key has an fp32 scale.


@dataclasses.dataclass
class Recurrence(Mixer):
    """A state of fixed size for each head, in fp32."""

    name: str
    rule: str
    heads: Any
    key_heads: Any
    key_dim: int
    value_dim: int
    history: Any
    """The activations that the convolution before it remembers."""

    @property
    def kept(self) -> Any:
        return self.heads * self.value_dim

    def kernel(self, sizes: Sequences, dtype: Any, kv_dtype: Any, **options: Any) -> Scan:
        widths = self.heads, self.key_dim, self.value_dim
        named = {"key_heads": self.key_heads, "backward": options.get("backward", False)}
        return Scan(sizes.count, sizes.q_len, *widths, dtype, rule=self.rule, **named)

    def state_bytes(self, rank: Rank, length: Any) -> Any:
        state = self.heads * self.key_dim * self.value_dim * FP32_BYTES
        return state + self.history * rank.wide_bytes


@dataclasses.dataclass
class Routed(Part):
    """Experts, of which each token takes `top_k`. The sizes are those of the whole layer."""

    has_weights = True

    inputs: int
    width: int
    experts: int
    top_k: int
    gated: bool
    name: str = "experts"

    @property
    def weights(self) -> Any:
        return 1.0 * self.experts * (2 + self.gated) * self.inputs * self.width

    @property
    def kept(self) -> Any:
        return self.top_k * ((2 + self.gated) * self.width + 2 * self.inputs)

    def flops(self, sequences: Sequences) -> Any:
        return super().flops(sequences) * self.top_k / self.experts

    def _experts(self, rank: Rank, batch: Batch, backward: bool) -> Op:
        dtype, weights = rank.codes(self.format)
        sizes = self.inputs, self.width, self.experts, self.top_k
        work = Moe(
            batch.tokens * rank.expert_replicas,
            *sizes,
            dtype,
            tp=rank.expert_tp,
            ep=rank.ep,
            skew=rank.skew,
            gated=self.gated,
            weights_dtype=weights,
            backward=backward,
        )
        return Op(work.in_model(), name=self.name + " backward" * backward)

    def exchanges(self, rank: Rank, batch: Batch) -> list[Op]:
        """The two ops that send tokens to their experts and bring the results back, or none."""
        # In inference, every rank of one replica already holds every token.
        gpus = xp.where((rank.expert_replicas > 1) | rank.training, rank.ep, 1)
        if not present(gpus > 1):
            return []
        sizes = batch.tokens * rank.expert_tp / rank.tp, self.inputs, self.experts, self.top_k, gpus
        mode = "latency" if rank.decoding else "throughput"
        narrow = (rank.codes(self.format)[0] != rank.wide_code) & (not rank.training)
        options: dict[str, Any] = {"mode": mode, "stride": rank.expert_tp}
        out = Dispatch(*sizes, xp.where(narrow, _FP8, rank.wide_code), **options)
        back = Dispatch(*sizes, rank.wide_code, combine=True, **options)
        return [
            Op(out, name="dispatch", stream="expert"),
            Op(back, name="combine", stream="expert"),
        ]

    def _sorting(self, rank: Rank, batch: Batch) -> list[Op]:
        """A trainer sorts the routed tokens in passes of its own, and reads their counts."""
        if not rank.training:
            return []
        # The framework's `expert` factor turns the pause's count of experts into seconds.
        work = streaming(rank, batch.tokens * self.top_k / rank.tp, self.inputs, self.inputs)
        return [
            FrameworkOp(work, name="permute", factor="permutes"),
            FrameworkOp(Pause(self.experts / rank.ep), name="count tokens", factor="expert"),
        ]

    def forward(self, rank: Rank, batch: Batch) -> list[Op]:
        return [*self._sorting(rank, batch), self._experts(rank, batch, False)]

    def backward(self, rank: Rank, batch: Batch) -> list[Op]:
        return [*self._sorting(rank, batch), self._experts(rank, batch, True)]
