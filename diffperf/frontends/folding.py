"""Rolls the layers that a Python loop unrolled back into one body with a repeat count."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from diffperf.program import Op

_SHORT = 64
"""A list of up to this many ops fits the schedule that all programs share, and stays as it is."""
_LONGEST_BODY = 4096
"""The most ops in a layer that is looked for."""
_NUMBER = re.compile(r"(\d+)")


def fold(ops: list[Op]) -> list[Op]:
    """Ops that take the same time, with each run of equal layers as one repeated op.

    Ops on several streams are left alone, since a nested list hides what overlaps with what.
    """
    if len(ops) <= _SHORT or any(op.stream != "compute" for op in ops):
        return ops
    # One stream runs in order, so its dependencies say nothing more.
    ops = [dataclasses.replace(op, after=()) for op in ops]
    kinds: dict[object, int] = {}
    keys = [(id(op.work), op.repeat, _NUMBER.sub("", op.name)) for op in ops]
    return _fold(ops, np.array([kinds.setdefault(key, len(kinds)) for key in keys]))


def _fold(ops: list[Op], kinds: np.ndarray) -> list[Op]:
    start, length, count = _best_run(kinds)
    if count < 2:
        return ops
    end = start + length * count
    body = [
        dataclasses.replace(ops[i], name=_common_name([op.name for op in ops[i:end:length]]))
        for i in range(start, start + length)
    ]
    if length == 1:
        layers = dataclasses.replace(body[0], repeat=body[0].repeat * count)  # type: ignore[operator]
    else:
        name = _label([op.name for op in body])
        if length > _SHORT:
            body = _fold(body, kinds[start : start + length])
        layers = Op(body, name=name, repeat=count)
    return [*_fold(ops[:start], kinds[:start]), layers, *_fold(ops[end:], kinds[end:])]


def _best_run(kinds: np.ndarray) -> tuple[int, int, int]:
    """The start, the body's length and the count of the repetition that saves the most ops."""
    best, saved = (0, 0, 0), 0
    for length in range(1, min(len(kinds) // 2, _LONGEST_BODY) + 1):
        if len(kinds) - length <= saved:
            break
        # The longest stretch of ops that each equal the one `length` places on.
        differs = np.flatnonzero(np.r_[True, kinds[length:] != kinds[:-length], True])
        stretches = np.diff(differs) - 1
        more = int(stretches.max()) // length
        if more * length > saved:
            best, saved = (int(differs[stretches.argmax()]), length, more + 1), more * length
    return best


def _common_name(names: Sequence[str]) -> str:
    """One name for ops whose names differ only in their numbers, which become `*`."""
    columns = zip(*(_NUMBER.split(name) for name in names), strict=False)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _label(names: Sequence[str]) -> str:
    """What a body's ops are called up to their layer's number, such as `model.layers.*`."""
    return next((name[: name.index("*") + 1] for name in names if "*" in name), "repeated")
