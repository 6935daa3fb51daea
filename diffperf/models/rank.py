"""One rank's place in a layout, and the precisions that it computes in."""

from typing import Any, NamedTuple

import numpy as np

from diffperf.arrays import xp
from diffperf.dtypes import BYTES, DTYPES, STORED_BYTES
from diffperf.workload import traced


class Format(NamedTuple):
    """The precision that a matrix is multiplied in, and the one that it is stored in."""

    dtype: str
    weights: str


def present(amount: Any) -> bool:
    """Whether `amount` may be above 0, as any traced value may. It decides if an op is built."""
    return traced(amount) or bool(np.any(np.asarray(amount) > 0))


def by_code(code: Any, values: Any) -> Any:
    """`values[code]`, where `code` is a float and may be traced."""
    return xp.take(xp.asarray(list(values)), xp.asarray(code).astype(int), 0)


def element_bytes(code: Any) -> Any:
    return by_code(code, BYTES.values())


class Rank(NamedTuple):
    """What parts need to know of a step. Every size is a scalar.

    "Wide" is the precision of activations, as opposed to a narrow one such as fp8. Each `_code` is
    an index into `DTYPES`, and each `_bytes` the size of one element.
    """

    training: bool
    decoding: bool
    tp: Any
    ep: Any
    expert_tp: Any
    """The ranks that divide one expert's width."""
    expert_replicas: Any
    """The groups of `tp` ranks that share one set of experts."""
    skew: Any
    dtype_code: Any
    weights_code: Any
    matmul_bytes: Any
    wide_code: Any
    """The step's `dtype`, or bf16 if that is narrow."""
    wide_bytes: Any
    kv_code: Any
    kv_bytes: Any

    def codes(self, stored: Format | None, wide: bool = False) -> tuple[Any, Any]:
        """The precisions of a matrix's product and of its weights.

        A checkpoint's `stored` format decides. Without one, a `wide` matrix is never narrowed.
        """
        if stored is not None:
            dtype = self.wide_code if stored.dtype == "bf16" else DTYPES.index(stored.dtype)
            return np.float32(0) + dtype, np.float32(DTYPES.index(stored.weights))
        return (self.wide_code,) * 2 if wide else (self.dtype_code, self.weights_code)

    def stored_bytes(self, stored: Format | None, wide: bool = False) -> Any:
        """The bytes of one weight, with its share of the scales."""
        return by_code(self.codes(stored, wide)[1], STORED_BYTES.values())
