"""Which layouts a model can take."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from diffperf.errors import InputError
from diffperf.models.layers import Experts, Model
from diffperf.models.step import EXTRA_STAGES, SHARDINGS
from diffperf.workload import traced

_MOST_CHOICES = 24
"""The valid values that an error lists."""


def divisors(number: int) -> list[int]:
    low = [i for i in range(1, math.isqrt(number) + 1) if number % i == 0]
    return sorted({*low, *(number // i for i in low)})


def tensor_choices(model: Model) -> list[int]:
    """The values of `tp` that divide every layer. Ranks may hold copies of the keys' heads."""
    counts = [each for kind in model.kinds for each in kind.divisible().values()]
    whole = math.gcd(*(count for count, copied in counts if not copied)) or model.hidden
    return [n for n in divisors(whole) if all(x % n == 0 or n % x == 0 for x, _ in counts)]


def expert_count(model: Model) -> int:
    """What `ep` must divide, or 0 for a dense model."""
    return math.gcd(*(kind.experts for kind in model.kinds if isinstance(kind, Experts)))


def expert_choices(model: Model, gpus: int) -> list[int]:
    """The values of `ep` that divide the experts among `gpus` GPUs of one stage."""
    return divisors(math.gcd(expert_count(model) or 1, gpus))


def most_chunks(model: Model, pp: int) -> int:
    """The largest `interleave`. The embeddings and the head may each take the place of a layer."""
    return max((len(model.layers) + 2) // pp, 1)


def _require(name: str, value: int, valid: Iterable[int], what: str) -> None:
    choices = list(valid)
    if value not in choices:
        nearest = sorted(sorted(choices, key=lambda x: abs(math.log(x / value)))[:_MOST_CHOICES])
        raise InputError(
            f"{name}={value} does not divide {what}; choose {name} from "
            f"{', '.join(map(str, nearest))}"
        )


def check_layout(model: Model, sizes: dict[str, Any], training: bool) -> None:
    """Raise if the `sizes` do not divide the model or each other. Traced sizes are not checked."""

    def each(check: Callable[..., None], *names: str) -> None:
        """Run a check on every distinct combination of some sizes."""
        columns = [sizes[name] for name in names]
        if not traced(columns):
            rows = np.stack(np.broadcast_arrays(*columns), axis=-1).reshape(-1, len(names))
            for row in np.unique(rows.astype(np.int64), axis=0).tolist():
                check(*row)

    def tensor(tp: int) -> None:
        counts = {x: None for kind in model.kinds for x in kind.divisible().items()}
        what = " and ".join(f"{count} {name}" for name, (count, _) in counts)
        _require("tp", tp, tensor_choices(model), f"the {what or 'hidden size'}")

    def pipeline(pp: int, interleave: int) -> None:
        if interleave > 1 and (pp == 1 or not training):
            raise InputError("interleave applies to training with pp above 1; leave it at 1")
        if pp > (layers := len(model.layers)) + EXTRA_STAGES * training:
            raise InputError(f"pp={pp} is more than the {layers} layers; use at most {layers}")
        if interleave > (most := most_chunks(model, pp)):
            raise InputError(
                f"interleave={interleave} leaves chunks of the {layers} layers empty on {pp} "
                f"stages; use at most {most}"
            )

    def experts(ep: int, tp: int, dp: int, cp: int) -> None:
        if not (count := expert_count(model)) and ep > 1:
            raise InputError(
                f"ep={ep} needs a mixture of experts, but the model is dense; use ep=1"
            )
        gpus, group = tp * dp * cp, "tp x dp x cp" if cp > 1 else "tp x dp"
        valid = expert_choices(model, gpus)
        _require("ep", ep, valid, f"both the {count} experts and {group} = {gpus} GPUs")

    def sequence(cp: int, context: int) -> None:
        if cp > 1 and not training:
            raise InputError("cp applies to training; leave it at 1")
        if context % cp:
            _require("cp", cp, divisors(context), f"the context of {context} tokens")

    def groups(sharding: int, shard_size: int, dp: int, cp: int) -> None:
        if sharding == SHARDINGS.index("hybrid") and shard_size < dp * cp:
            _require("shard_size", shard_size, divisors(dp * cp), f"the {dp * cp} replicas")

    def global_batch(batch: int, dp: int, microbatch: int, pp: int, interleave: int) -> None:
        if batch % dp:
            raise InputError(
                f"dp={dp} does not divide the global batch of {batch}; make batch a multiple of "
                f"{dp}, or choose dp from {', '.join(map(str, divisors(batch)[-_MOST_CHOICES:]))}"
            )
        replica_batch(batch // dp, microbatch)
        if interleave > 1 and (count := batch // dp // microbatch) % pp:
            raise InputError(
                f"an interleaved pipeline needs a multiple of pp={pp} microbatches, but has "
                f"{count}; make batch a multiple of {dp * microbatch * pp}"
            )

    def replica_batch(batch: int, microbatch: int) -> None:
        if batch % microbatch:
            _require("microbatch", microbatch, divisors(batch), f"a replica's {batch} sequences")

    each(tensor, "tp")
    each(pipeline, "pp", "interleave")
    each(experts, "ep", "tp", "dp", "cp")
    each(sequence, "cp", "context")
    if training:
        each(groups, "sharding", "shard_size", "dp", "cp")
        each(global_batch, "batch", "dp", "microbatch", "pp", "interleave")
    else:
        each(replica_batch, "batch", "microbatch")
