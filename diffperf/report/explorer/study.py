"""What a study file adds to a page: its description, and a command for each workload."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from diffperf.commands import workload_command
from diffperf.design.specs import canonical_key, read_argument
from diffperf.design.study import Study, argument_set_by
from diffperf.files import beside
from diffperf.hardware.model import PARAMETERS
from diffperf.measurements.table import OPS
from diffperf.report.html import Page

_PATHS = ("model", "requests")
"""Arguments that may name a file, relative to the study."""


def describe_study(page: Page, study: Study) -> None:
    page.section("The study")
    page.text(f"From {study.path.name}, starting from {study.hardware.name}.")
    rows = [
        [name, f"{study.weights[name]:g}", ", ".join(f"{key} = {x}" for key, x in table.items())]
        for name, table in study.workloads.items()
    ]
    weight = "relative share of the time" if study.normalize else "runs"
    page.table(["workload", weight, "arguments"], rows)


def study_commands(study: Study, rows: pa.Table, axes: Sequence[str]) -> dict[str, list[str]]:
    """A column for each workload: the command that simulates it in each row, less hardware flags.

    Workloads that no command line can state are left out.
    """
    sizes = [axis for axis in axes if axis not in PARAMETERS]
    tables = study.workloads.items()
    if not all(any(argument_set_by(axis, *item) for item in tables) for axis in sizes):
        return {}
    columns = {}
    for name, table in tables:
        op = canonical_key(table.get("op", "kernel" if "profile" in table else "llm"))
        if (arguments := _arguments(study, op, table)) is None:
            continue
        # Longer names come later and so win, as `decode.batch` does over `batch` in `Study.mix`.
        own = {key: x for x in sorted(sizes, key=len) if (key := argument_set_by(x, name, table))}
        keys = zip(*(rows[axis].to_pylist() for axis in own.values()), strict=True)
        command = functools.cache(functools.partial(_command, op, arguments, tuple(own)))
        columns[f"Simulate {name}"] = list(map(command, keys if own else [()] * len(rows)))
    return columns


def _command(
    op: str, arguments: Mapping[str, Any], names: Sequence[str], values: Sequence[Any]
) -> str:
    return workload_command(op, {**arguments, **dict(zip(names, values, strict=True))})


def _arguments(study: Study, op: str, table: Mapping[str, Any]) -> dict[str, Any] | None:
    """A workload's arguments, or None if a command line cannot state them.

    That is so for a profile, a kernel of slots, a list of sizes and an inline model config.
    """
    listed = any(isinstance(x, list | dict) and key != "tile" for key, x in table.items())
    if listed or op == "kernel" or op not in (*OPS, "llm"):
        return None
    return {
        key: beside(study.path.parent, value)
        if key in _PATHS and isinstance(value, str)
        else read_argument(key, value)
        for key, value in table.items()
        if key != "op"
    }
