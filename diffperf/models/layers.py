"""Layers to compose a model from.

A `Model` is a list of layers, and a layer is a list of residual blocks, each with a norm before it.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from diffperf.arrays import xp
from diffperf.checks import whole_number
from diffperf.errors import InputError
from diffperf.models.parts import (
    Indexer,
    Latent,
    Linear,
    Part,
    Pointwise,
    Recurrence,
    Routed,
    Sequences,
    Softmax,
)
from diffperf.models.rank import Format

__all__ = ["Attention", "DeltaRule", "Experts", "LatentAttention", "Mamba2", "Mlp", "Model"]

LARGEST = 2**24
"""Sizes become float32, which holds whole numbers up to this."""
MOST_LAYERS = 4096

_USUAL_CONTEXT = 2048
"""The context at which the work of pipeline stages is compared."""
_ROTARY_FLOPS, _ACTIVATION_FLOPS, _SILU_FLOPS, _GATED_NORM_FLOPS = 3, 8, 4, 10
"""Rough counts for each element that is written."""


def _check_sizes(owner: Any) -> None:
    """Require a whole number in each `int` field. It may be 0 only if that is its default."""
    for field in dataclasses.fields(owner):
        if field.type is int and field.name != "vectors":
            name, low = f"{type(owner).__name__}'s {field.name}", int(field.default != 0)
            value = whole_number(name, getattr(owner, field.name), low, LARGEST)
            object.__setattr__(owner, field.name, value)


@dataclasses.dataclass(frozen=True)
class Block:
    """A norm, some parts, and adding their result to the residual stream."""

    role: ClassVar[str]
    """What it is called in a table of ops."""

    _: dataclasses.KW_ONLY
    vectors: int = 0
    """Its parameters in biases and further norms, which count but take no time."""
    formats: tuple[tuple[str, Format], ...] = ()
    """How a quantised checkpoint stores the matrices, by their parts' names."""

    def __post_init__(self) -> None:
        _check_sizes(self)

    def _parts(self, hidden: int, tp: Any, decoding: bool) -> list[Part]:
        raise NotImplementedError

    def _vectors(self) -> int:
        """The parameters outside its matrices that every block of its class has."""
        return 0

    def divisible(self) -> dict[str, tuple[int, bool]]:
        """By name, each count that `tp` must divide, and whether `tp` may be a multiple of it."""
        return {}

    def parts(self, hidden: int, tp: Any = 1, decoding: bool = False) -> list[Part]:
        """Its parts in order, with the sizes that each of `tp` ranks has."""
        parts, formats = self._parts(hidden, tp, decoding), dict(self.formats)
        for part in parts:
            part.format = formats.get(part.name)
        return parts

    def other_parameters(self, hidden: int) -> int:
        """The parameters outside its matrices, of which every rank has a copy."""
        return hidden + self._vectors() + self.vectors

    def parameters(self, hidden: int) -> int:
        matrices = sum(float(part.weights) for part in self.parts(hidden))
        return round(matrices) + self.other_parameters(hidden)


def _at_least_one(count: int, tp: Any) -> Any:
    return xp.maximum(count / tp, 1)


@dataclasses.dataclass(frozen=True)
class Attention(Block):
    """Grouped-query attention. `kv_heads` and `value_dim` default to `heads` and `head_dim`.

    `window` limits how far back a query looks. `gate` is the width of a gate on each head's output.
    With `shared_kv`, one matrix gives both keys and values.
    """

    role = "attention"

    heads: int
    kv_heads: int = 0
    head_dim: int = 128
    _: dataclasses.KW_ONLY
    value_dim: int = 0
    window: int = 0
    rotary: bool = True
    qk_norm: bool = False
    gate: int = 0
    shared_kv: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "value_dim", self.value_dim or self.head_dim)
        if self.heads % self.kv_heads:
            raise InputError(f"{self.kv_heads} KV heads do not divide {self.heads} heads")

    def divisible(self) -> dict[str, tuple[int, bool]]:
        return {"heads": (self.heads, False), "KV heads": (self.kv_heads, True)}

    def _vectors(self) -> int:
        return 2 * self.head_dim * self.qk_norm

    def _parts(self, hidden: int, tp: Any, decoding: bool) -> list[Part]:
        heads, kv_heads = self.heads / tp, _at_least_one(self.kv_heads, tp)
        rotated, values = (heads + kv_heads) * self.head_dim, heads * self.value_dim
        unrotated = kv_heads * self.value_dim * (not self.shared_kv) + heads * self.gate
        name = "sliding attention" if self.window else "attention"
        return [
            Linear("qkv", hidden, rotated + unrotated),
            Pointwise("rotary", rotated, rotated, _ROTARY_FLOPS, passes=self.rotary + self.qk_norm),
            Softmax(heads, kv_heads, (self.head_dim + self.value_dim) / 2, self.window, name),
            Pointwise("gate", values + heads * self.gate, values, passes=self.gate > 0),
            Linear("attention out", values, hidden),
        ]


@dataclasses.dataclass(frozen=True)
class LatentAttention(Block):
    """Attention whose cache is one compressed vector a token, with DeepSeek-V3's widths.

    Queries pass through `query_rank` features first, unless that is 0. With `top_k` it is sparse:
    `index_heads` pick that many keys for each query, or with none, an earlier layer's pick is used.
    """

    role = "latent attention"

    heads: int
    query_rank: int = 0
    _: dataclasses.KW_ONLY
    latent_dim: int = 512
    rope_dim: int = 64
    head_dim: int = 128
    value_dim: int = 128
    top_k: int = 0
    index_heads: int = 0
    index_dim: int = 128

    def divisible(self) -> dict[str, tuple[int, bool]]:
        return {"heads": (self.heads, False)}

    def _vectors(self) -> int:
        return self.query_rank + self.latent_dim + 2 * self.index_dim * (self.index_heads > 0)

    def _parts(self, hidden: int, tp: Any, decoding: bool) -> list[Part]:
        heads, compressed = self.heads / tp, self.query_rank + self.latent_dim + self.rope_dim
        source, rotated = self.query_rank or hidden, (heads + 1) * self.rope_dim
        before: list[Part] = [
            Linear("compress", hidden, compressed),
            Pointwise("latent norm", compressed, compressed, keeps=compressed),
            Linear("queries", source, heads * (self.head_dim + self.rope_dim)),
            Pointwise("rotary", rotated, rotated, _ROTARY_FLOPS),
        ]
        if self.index_heads:
            before += [
                Linear("index queries", source, self.index_heads * self.index_dim),
                Linear("index keys", hidden, self.index_dim + self.index_heads, wide=True),
                Indexer(self.index_heads, self.index_dim),
            ]
        widths = self.latent_dim, self.rope_dim, self.head_dim, self.value_dim
        core: list[Part] = [Latent(heads, *widths, self.top_k)]
        if decoding:  # The matrix that expands the cache is absorbed into queries and output.
            core.insert(0, Linear("absorb", self.head_dim, self.latent_dim, heads, wide=True))
            core.append(Linear("absorb", self.latent_dim, self.value_dim, heads, wide=True))
        else:
            expanded = heads * (self.head_dim + self.value_dim)
            core.insert(0, Linear("expand", self.latent_dim, expanded))
        return [*before, *core, Linear("attention out", heads * self.value_dim, hidden)]


def _recurrent(block: Any, rule: str, hidden: int, tp: Any, scalars: int) -> list[Part]:
    """Projections, a short convolution, a scan and a gated norm.

    `scalars` is how many numbers, such as a decay rate, are projected for each head.
    """
    heads, key_heads = block.heads / tp, _at_least_one(block.key_heads, tp)
    values = heads * block.value_dim
    convolved = values + 2 * key_heads * block.key_dim
    widths = block.key_dim, block.value_dim
    return [
        Linear("scan in", hidden, convolved + values + scalars * heads),
        Pointwise(
            "convolution",
            convolved,
            convolved,
            2 * block.convolution + _SILU_FLOPS,
            keeps=convolved,
        ),
        Recurrence(
            block.role, rule, heads, key_heads, *widths, (block.convolution - 1) * convolved
        ),
        Pointwise("gated norm", 2 * values, values, _GATED_NORM_FLOPS, keeps=values),
        Linear("scan out", values, hidden),
    ]


@dataclasses.dataclass(frozen=True)
class DeltaRule(Block):
    """The gated delta rule: linear attention, after a `convolution` over so many tokens."""

    role = "delta rule"

    heads: int
    key_heads: int = 16
    key_dim: int = 128
    value_dim: int = 128
    convolution: int = 4

    def divisible(self) -> dict[str, tuple[int, bool]]:
        return {"heads": (self.heads, False), "key heads": (self.key_heads, True)}

    def _vectors(self) -> int:
        convolved = self.heads * self.value_dim + 2 * self.key_heads * self.key_dim
        # The convolution's taps, a decay and a step bias for each head, and the gated norm.
        return self.convolution * convolved + 2 * self.heads + self.value_dim

    def _parts(self, hidden: int, tp: Any, decoding: bool) -> list[Part]:
        return _recurrent(self, "delta", hidden, tp, scalars=2)


@dataclasses.dataclass(frozen=True)
class Mamba2(Block):
    """Mamba-2. Its groups are `key_heads`, its state size `key_dim`, its head size `value_dim`."""

    role = "mamba"

    heads: int
    key_heads: int = 8
    key_dim: int = 128
    value_dim: int = 64
    convolution: int = 4

    def divisible(self) -> dict[str, tuple[int, bool]]:
        return {"heads": (self.heads, False), "groups": (self.key_heads, True)}

    def _vectors(self) -> int:
        values = self.heads * self.value_dim
        convolved = values + 2 * self.key_heads * self.key_dim
        # The convolution and its bias; each head's decay, step bias and skip; the gated norm.
        return (self.convolution + 1) * convolved + 3 * self.heads + values

    def _parts(self, hidden: int, tp: Any, decoding: bool) -> list[Part]:
        return _recurrent(self, "mamba2", hidden, tp, scalars=1)


def _mlp(name: str, hidden: int, width: Any, gated: bool) -> list[Part]:
    return [
        Linear(f"{name} up", hidden, (1 + gated) * width),
        Pointwise("activation", (1 + gated) * width, width, _ACTIVATION_FLOPS, keeps=width),
        Linear(f"{name} down", width, hidden),
    ]


@dataclasses.dataclass(frozen=True)
class Mlp(Block):
    """A feed-forward block of three matrices if it is `gated`, as in SwiGLU, and else two."""

    role = "mlp"

    width: int
    gated: bool = True

    def _parts(self, hidden: int, tp: Any, decoding: bool) -> list[Part]:
        return _mlp("mlp", hidden, self.width / tp, self.gated)


@dataclasses.dataclass(frozen=True)
class Experts(Block):
    """A mixture of `experts` MLPs of one `width`, of which each token takes `top_k`.

    `shared` is the width of one more MLP that every token takes. With `latent`, tokens are
    narrowed to that many features on their way to the experts.
    """

    role = "experts"

    experts: int
    top_k: int
    width: int
    _: dataclasses.KW_ONLY
    shared: int = 0
    gated: bool = True
    latent: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.experts:
            raise InputError(f"each token is routed to {self.top_k} of only {self.experts} experts")

    def _parts(self, hidden: int, tp: Any, decoding: bool) -> list[Part]:
        sizes = self.width, self.experts, self.top_k, self.gated
        routed: list[Part] = [Routed(self.latent or hidden, *sizes)]
        if self.latent:
            routed.insert(0, Linear("latent down", hidden, self.latent))
            routed.append(Linear("latent up", self.latent, hidden))
        shared = _mlp("shared expert", hidden, self.shared / tp, self.gated) if self.shared else []
        return [Linear("router", hidden, self.experts, wide=True), *routed, *shared]


@dataclasses.dataclass(frozen=True, init=False)
class Model:
    """A decoder-only model. Each of `layers` is a block or a list of them, and stays on one stage.

    Args:
        tied: The output head is the embedding matrix.
        positions: Learned position embeddings.
        max_context: A longer context draws a warning; 0 is no limit.
        vectors: Parameters outside the layers, the embeddings, the last norm and the head.
    """

    hidden: int
    vocabulary: int
    layers: tuple[tuple[Block, ...], ...] = dataclasses.field(repr=False)
    tied: bool = False
    positions: int = 0
    max_context: int = 0
    vectors: int = 0
    head_format: Format | None = None
    kv_dtype: str = "bf16"
    """The precision of the KV cache that the checkpoint asks for."""

    def __init__(
        self, hidden: int, vocabulary: int, layers: Iterable[Block | Sequence[Block]], **rest: Any
    ):
        if strange := rest.keys() - {field.name for field in dataclasses.fields(self)}:
            raise InputError(f"a Model has no {strange.pop()}")
        listed = tuple(tuple(x) if isinstance(x, list | tuple) else (x,) for x in layers)
        for block in (block for layer in listed for block in layer):
            if not isinstance(block, Block):
                raise InputError(
                    f"a layer is made of {', '.join(__all__[:-1])}, and not of {block!r:.40}"
                )
        if not any(listed) or len(listed) > MOST_LAYERS:
            raise InputError(f"a model has 1 to {MOST_LAYERS:,} layers that do some work")
        vars(self).update(rest, hidden=hidden, vocabulary=vocabulary, layers=listed)
        _check_sizes(self)

    def __hash__(self) -> int:
        return hash((self.hidden, self.vocabulary, len(self.layers)))

    @functools.cached_property
    def kinds(self) -> tuple[Block, ...]:
        """The distinct blocks."""
        return tuple(dict.fromkeys(block for layer in self.layers for block in layer))

    @functools.cached_property
    def before(self) -> np.ndarray:
        """[layer + 1, kind]: how many blocks of each kind come before each layer, or the end."""
        counts = [[layer.count(kind) for kind in self.kinds] for layer in ((), *self.layers)]
        return np.cumsum(counts, axis=0, dtype=float)

    @property
    def counts(self) -> np.ndarray:
        """[kind]: how many blocks of each kind the model has."""
        return self.before[-1]

    @property
    def is_quantised(self) -> bool:
        """Whether its checkpoint gives any of the layers' matrices a format."""
        return any(kind.formats for kind in self.kinds)

    @functools.cached_property
    def parameters(self) -> int:
        each = [kind.parameters(self.hidden) for kind in self.kinds]
        # Rows of `hidden` weights: the embeddings, the head, the positions and the last norm.
        rows = (2 - self.tied) * self.vocabulary + self.positions + 1
        return round(self.counts @ each) + rows * self.hidden + self.vectors

    @functools.cached_property
    def usual_flops(self) -> np.ndarray:
        """[kind]: the FLOPs of a token at a usual context, by which stages are compared."""
        return self.flops(Sequences(1, 1, _USUAL_CONTEXT))

    def flops(self, sequences: Sequences) -> Any:
        """[kind]: the useful FLOPs of one block's forward pass."""
        return xp.stack(
            [sum(part.flops(sequences) for part in kind.parts(self.hidden)) for kind in self.kinds]
        )
