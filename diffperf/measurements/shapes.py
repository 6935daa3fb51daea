"""Shapes to measure, spread so evenly that any first few of them cover every family."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from scipy.stats import qmc

from diffperf.dtypes import BYTES
from diffperf.measurements.demand import demand
from diffperf.measurements.table import Table

Shape = dict[str, Any]
"""A row of a table, without its time."""

MEASURED_OPS = ("gemm", "attention", "elementwise")
_TURNS = ("gemm", "prefill", "gemm", "decode", "gemm", "elementwise")
"""The order in which the families take turns. Half of all shapes are GEMMs."""
_BATCH = 64
_PATIENCE = 200
"""Batches drawn before a family is taken to have no more shapes within the budget."""


class Budget(NamedTuple):
    """The most that one kernel may ask of a device, and how many are timed by default."""

    flops: float
    bytes: float
    rows: int


ACCELERATOR = Budget(flops=1e13, bytes=2**30, rows=240)
CPU = Budget(flops=2e8, bytes=2**23, rows=36)


def _size(place: float, low: int, high: int, multiple: int = 1) -> int:
    """The size at a place in [0, 1) on a logarithmic scale."""
    return round(low * (high / low) ** place / multiple) * multiple


def _pick(place: float, choices: Sequence[int]) -> int:
    return choices[int(place * len(choices))]


def _shape(family: str, point: Sequence[float], dtype: str) -> Shape:
    """The shape at a point in the unit cube of five dimensions."""
    first, second, third, fourth, fifth = point
    if family == "gemm":
        m = _size(first, 1, 16384)
        n, k = (_size(place, 128, 32768, 64) for place in (second, third))
        return {"op": "gemm", "dtype": dtype, "m": m if m < 64 else m // 8 * 8, "n": n, "k": k}
    dtype = dtype if dtype == "fp16" else "bf16"
    if family == "elementwise":
        size = _size(first, 2**12, 2**28, 1024) * int(BYTES[dtype])
        inputs = _pick(second, (1, 2))
        return {"op": family, "dtype": dtype, "bytes_read": inputs * size, "bytes_written": size}
    heads = _pick(third, (8, 16, 32, 64))
    decode = family == "decode"
    length = _size(first, 128, 65536, 64) if decode else _size(first, 64, 16384, 64)
    return {
        "op": "attention",
        "dtype": dtype,
        "batch": _size(second, 1, 256 if decode else 16),
        "q_len": 1 if decode else length,
        "kv_len": length,
        "heads": heads,
        "head_dim": _pick(fifth, (64, 128, 128)),
        "kv_heads": heads // _pick(fourth, (1, 4, 8)),
        "causal": True,
    }


def _family(family: str, dtype: str, budget: Budget, seed: int) -> Iterator[Shape]:
    sequence = qmc.Sobol(5, seed=seed)
    seen = set()
    for _ in range(_PATIENCE):
        drawn = [_shape(family, point, dtype) for point in sequence.random(_BATCH)]
        flops, sizes, _ = demand(Table(pa.Table.from_pylist(drawn)))
        fits = (flops <= budget.flops) & (sizes <= budget.bytes)
        for shape in itertools.compress(drawn, fits):
            if (key := tuple(shape.values())) not in seen:
                seen.add(key)
                yield shape


def spread(ops: Sequence[str], dtype: str, budget: Budget, seed: int) -> Iterator[Shape]:
    """Distinct shapes from a Sobol sequence over log sizes, with the families taking turns.

    `dtype` is the GEMMs' precision. The others use fp16 if that is it, and else bf16.
    """
    turns = [name for name in _TURNS if (name if name in MEASURED_OPS else "attention") in ops]
    families = {name: _family(name, dtype, budget, seed) for name in turns}
    for shapes in itertools.zip_longest(*(families[name] for name in turns)):
        yield from filter(None, shapes)
