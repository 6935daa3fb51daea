"""Whole runs, as the rows of a table state them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from diffperf.dtypes import DTYPES
from diffperf.models.config import load_model
from diffperf.models.layout import expert_count
from diffperf.models.step import Step
from diffperf.models.transformer import canonical, llm, usual_trainer
from diffperf.serving.figures import WAVES
from diffperf.serving.traffic import serve
from diffperf.sim.framework import SERVERS, TRAINERS
from diffperf.workload import require

UNSTATED = -1
"""In a column of choices, leaves the choice to the model."""
STACKS = {"train": TRAINERS, "serve": SERVERS}

_OPTIONAL = ("rate", "requests", "token_budget", "max_running")
"""Columns in which 0 means that `serve` is not given the argument."""
_PRECISIONS = ("dtype", "weights_dtype", "kv_dtype")


def _stack_code(label: object, op: str) -> int:
    """The code of the stack that a label such as "vLLM 0.11" names, whatever its version."""
    name = canonical(re.split(r"[ =@]|[-_]?v?\d", str(label or "").strip())[0])
    return STACKS[op].index(name) if name in STACKS[op] else UNSTATED


def stack_codes(labels: Iterable[object], op: str) -> np.ndarray:
    return np.array([_stack_code(label, op) for label in labels], float)


def unknown_stacks(labels: Iterable[object], op: str) -> list[str]:
    """A note for each stack that has no parameters of its own."""
    return [
        f"the stack {label!s:.40} is none of {', '.join(STACKS[op])}, so the usual one is taken"
        for label in dict.fromkeys(labels)
        if label and _stack_code(label, op) == UNSTATED
    ]


def have_experts(names: Iterable[str]) -> np.ndarray:
    listed = list(names)
    answers = {name: expert_count(load_model(name, checkpoint=False)) > 0 for name in set(listed)}
    return np.array([answers[name] for name in listed])


def _training(name: str, stack: np.ndarray, **sizes: Any) -> Step:
    model = load_model(name, checkpoint=False)
    stack = np.where(stack == UNSTATED, usual_trainer(model, sizes["sharding"]), stack)
    return llm(model, "train", stack=stack, **sizes)


def _serving(name: str, stack: np.ndarray, **sizes: Any) -> Step:
    """The rows agree on their precisions, and on which of `_OPTIONAL` they state."""
    require(
        (sizes["concurrency"] > 0) != (sizes["rate"] > 0),
        "concurrency or rate is needed, and not both",
    )
    sizes["requests"] = np.where(sizes["requests"], sizes["requests"], WAVES * sizes["concurrency"])
    for column in _PRECISIONS:
        sizes[column] = None if sizes[column][0] == UNSTATED else DTYPES[int(sizes[column][0])]
    given = {column: x for column, x in sizes.items() if x is not None and np.any(x)}
    return serve(name, stack=np.maximum(stack, 0), **given).replace(strict=False)


def steps(op: str, names: Sequence[str], columns: Mapping[str, np.ndarray]) -> Step:
    """One array of steps for rows that may each have another model."""
    # Rows are built in groups that one call of `llm` or `serve` can take.
    keys = [columns["model"]]
    if op == "serve":
        keys += [*(columns[x] for x in _PRECISIONS), *(columns[x] > 0 for x in _OPTIONAL)]
    group_of = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
    build = _training if op == "train" else _serving
    groups = []
    for group in range(group_of.max() + 1):
        rows = np.flatnonzero(group_of == group)
        sizes = {name: x[rows] for name, x in columns.items() if name != "model"}
        groups.append(build(names[int(rows[0])], **sizes))
    models = tuple(each.model for each in groups)
    alike = (x.replace(models=models, model_code=x.model_code + i) for i, x in enumerate(groups))
    table_order = np.argsort(np.argsort(group_of, kind="stable"))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[table_order], *alike)
