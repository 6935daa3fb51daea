"""One step of a model on a cluster: what is run, and how it is divided."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from diffperf.arrays import xp
from diffperf.dtypes import BYTES, DTYPES
from diffperf.models.layers import Model
from diffperf.models.parts import Linear
from diffperf.models.rank import Rank, element_bytes
from diffperf.sim.framework import SERVERS, TRAINERS
from diffperf.workload import Workload, broadcast_shape, dtypes_in, names, size, traced

PHASES = ("prefill", "decode", "train", "serve")
SHARDINGS = ("none", "optimizer", "gradients", "full", "hybrid")
"""The first four are ZeRO stages 0 to 3. The last is full sharding within groups of replicas."""
RECOMPUTE = ("none", "full", "selective")

EXTRA_STAGES = 4
"""A trainer may give the embeddings, the last norm, the head and the loss a stage each."""

_VOCABULARY_MULTIPLE = 64
"""Frameworks pad each rank's share of the vocabulary to this."""


class Traffic(NamedTuple):
    """A server's load and settings, as `serve` describes them. 0 is "none", or "the default"."""

    concurrency: Any
    rate: Any = 0
    requests: Any = 0
    length_spread: Any = 0
    prefix_tokens: Any = 0
    token_budget: Any = 0
    max_running: Any = 0
    draft_tokens: Any = 0
    acceptance: Any = 0
    prefill_replicas: Any = 0
    prefill_tp: Any = 1
    ttft_limit: Any = 0
    tpot_limit: Any = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """Listed requests: their inputs, outputs, cached tokens and times of arrival, if any."""

    columns: tuple[Any, ...]
    place: Callable[[int], str]
    """Where the request of some index stands in its file."""


def ep_within_replica(ep: Any, tp: Any) -> Any:
    """The part of `ep` that the `tp` ranks of one replica provide."""
    return xp.gcd(*(xp.round(x).astype(int) for x in (ep, tp))).astype(float)


class Step(Workload):
    """What `llm` and `serve` return. Every size is a leaf, and all leaves have one shape."""

    models: tuple[Model, ...] = eqx.field(static=True)
    """There is one, unless the steps are rows of a table. `model_code` then picks each row's."""
    phase: str = eqx.field(static=True)
    cuda_graph: bool = eqx.field(static=True)
    overlap: bool = eqx.field(static=True)
    model_code: Array
    batch: Array
    context: Array
    output_tokens: Array
    microbatch: Array
    tp: Array
    pp: Array
    dp: Array
    cp: Array
    ep: Array
    interleave: Array
    shard_size: Array
    skew: Array
    recompute_code: Array
    dtype_code: Array
    weights_dtype_code: Array
    kv_dtype_code: Array
    sharding_code: Array
    stack_code: Array
    backend_code: Array
    traffic: Traffic
    trace: Trace | None = eqx.field(static=True)
    disaggregated: bool = eqx.field(static=True)
    strict: bool = eqx.field(static=True)
    """Whether a request that can never fit is an error. Otherwise it runs alone."""

    def __init__(self, **fields: Any):
        fields = {"trace": None, "disaggregated": False, "strict": False} | fields
        for field in dataclasses.fields(self):
            if field.metadata.get("static"):
                setattr(self, field.name, fields.pop(field.name))
        traffic = {
            name: size(name, x, zero=True) for name, x in fields.pop("traffic")._asdict().items()
        }
        shape = broadcast_shape(fields | traffic)
        for name, leaf in fields.items():
            setattr(self, name, xp.broadcast_to(leaf, shape))
        self.traffic = Traffic(*(xp.broadcast_to(leaf, shape) for leaf in traffic.values()))

    def replace(self, **changes: Any) -> "Step":
        """The same step with other fields, which are not checked."""
        return Step(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
            | changes
        )

    def alone(self) -> "Step":
        """One row of a table, without the other rows' models."""
        return self.replace(models=(self.model,), model_code=0 * self.model_code)

    @property
    def model(self) -> Model:
        return self.models[0 if len(self.models) == 1 else int(self.model_code)]

    @property
    def stack(self) -> Any:
        """The server or the trainer; None in prefill and decode."""
        choices = {"serve": SERVERS, "train": TRAINERS}.get(self.phase)
        return choices and names(self.stack_code, choices)

    @property
    def gpus(self) -> Array:
        pool = self.traffic.prefill_replicas * self.traffic.prefill_tp
        return self.tp * self.pp * self.dp * self.cp + pool

    @property
    def microbatches(self) -> Array:
        """How many each replica runs in one step. Only training's `batch` spans the replicas."""
        if self.phase == "train":
            return self.batch / (self.dp * self.microbatch)
        return self.batch / self.microbatch

    @property
    def parameters(self) -> Any:
        """The number of parameters in the whole model."""
        count, shape = self.model.parameters, np.shape(self.batch)
        return np.full(shape, float(count)) if shape else count

    def precision(self, column: str) -> Any:
        """The name of the precision in `column`: `dtype`, `weights_dtype` or `kv_dtype`."""
        return names(self.column(column), DTYPES)

    def precisions(self) -> set[str]:
        return dtypes_in(self.dtype_code)

    def rows(self) -> Iterator["Step"]:
        """Each of its steps, in row-major order."""
        leaves, tree = jax.tree.flatten(self)
        table = np.stack([np.ravel(x) for x in leaves], axis=1)
        return (jax.tree.unflatten(tree, map(np.asarray, row)) for row in table)

    def rank(self) -> Rank:
        """Experts are spread over the tensor-parallel ranks first, and then over the replicas."""
        within = ep_within_replica(self.ep, self.tp)
        width, kv_bytes = element_bytes(self.dtype_code), element_bytes(self.kv_dtype_code)
        wide_code = xp.where(width < 2, DTYPES.index("bf16"), self.dtype_code)
        wide_bytes, training = xp.maximum(width, 2), self.phase == "train"
        return Rank(
            training=training,
            decoding=self.phase in ("decode", "serve"),
            tp=self.tp,
            ep=self.ep,
            expert_tp=self.tp / within,
            expert_replicas=self.ep / within,
            skew=self.skew,
            dtype_code=self.dtype_code,
            weights_code=self.weights_dtype_code,
            matmul_bytes=width,
            wide_code=wide_code,
            wide_bytes=wide_bytes,
            kv_code=xp.where((kv_bytes == wide_bytes) | training, wide_code, self.kv_dtype_code),
            kv_bytes=kv_bytes,
        )

    @property
    def peak_code(self) -> Any:
        """The precision whose peak MFU is a share of: the narrowest that it multiplies in."""
        stored = [
            x.dtype for kind in self.model.kinds for _, x in kind.formats if x.dtype != "bf16"
        ]
        narrowest = min(stored, key=BYTES.__getitem__, default=None)
        return self.dtype_code if narrowest is None else 0 * self.tp + DTYPES.index(narrowest)

    def head(self) -> Linear:
        """A rank's part of the output head."""
        model = self.model
        padded = _VOCABULARY_MULTIPLE * xp.ceil(model.vocabulary / self.tp / _VOCABULARY_MULTIPLE)
        head = Linear("output head", model.hidden, padded, wide=True)
        head.format = model.head_format
        return head

    def stages(self) -> "Stages":
        """Where the layers do not divide evenly, the stages that have the head and the
        embeddings are the first to take one fewer."""
        model, pp = self.model, self.pp
        layers = len(model.layers)
        most_stages = layers + EXTRA_STAGES if traced(pp) else int(pp)
        boundary = np.arange(most_stages + 1.0)
        fewest, extra = layers // pp, layers % pp
        first_is_short = pp - extra > 1
        starts = boundary * fewest + xp.clip(boundary - first_is_short, 0, extra)
        before = xp.take(model.before, xp.minimum(starts, layers).astype(int), 0)
        counts, stage = before[1:] - before[:-1], boundary[:-1]
        is_last = stage == pp - 1
        is_fullest = stage == xp.argmax(counts @ model.usual_flops * ~is_last)
        return Stages(counts, is_last, is_last @ counts, is_fullest @ counts)


class Stages(NamedTuple):
    """The blocks of each kind on the stages of a pipeline."""

    counts: Any
    """[stage, kind]. Where `pp` is traced, the stages beyond it are empty."""
    is_last: Any
    """[stage]"""
    last: Any
    """[kind]: the counts on the last stage."""
    fullest: Any
    """[kind]: the counts on whichever other stage has the most work."""
