"""Hardware and workloads as the words of a `diffperf` command."""

import shlex
from collections.abc import Mapping
from typing import Any

import jax

from diffperf.hardware.files import CATALOGUE, load_hardware, shortest_float
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.models.step import RECOMPUTE
from diffperf.models.transformer import canonical

HARDWARE_FILE = "design.json"
"""The file name that a command gives for a GPU which `--set` flags cannot describe."""

_MOST_SETTINGS = 24
"""A GPU that differs from its catalogue entry in more parameters than this needs a file."""
_SWITCHES = ("overlap", "cuda_graph")
_RECOMPUTE_FLAGS = {"none": [], "selective": ["--selective"], "full": ["--recompute"]}


def catalogue_changes(hardware: Hardware) -> tuple[str, dict[str, float]] | None:
    """The catalogue entry that a GPU was made from and the values that differ, if those are few."""
    name = hardware.name.removesuffix("-optimized")
    if name not in CATALOGUE:
        return None
    own, listed = jax.device_get((hardware.values(), load_hardware(name).values()))
    changes = {path: shortest_float(value) for path, value in own.items() if value != listed[path]}
    return (name, changes) if len(changes) <= _MOST_SETTINGS else None


def hardware_flags(hardware: Hardware) -> list[str]:
    """`--hardware` and `--set` for a GPU, or else `--hardware HARDWARE_FILE`."""
    name, changes = catalogue_changes(hardware) or (HARDWARE_FILE, {})
    flags = ["--hardware", name]
    for path, value in changes.items():
        flags += ["--set", f"{path}={_word(value)}{PARAMETERS[path].unit}"]
    return flags


def workload_command(op: str, arguments: Mapping[str, Any]) -> str:
    """The command that simulates a workload, from the arguments of its builder."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if op not in ("llm", "serve"):
        sizes = (f"{name}={_word(value)}" for name, value in given.items())
        return shlex.join(["diffperf", "kernel", op, *sizes])
    words = ["diffperf", op, given.pop("model")]
    for name, value in given.items():
        flag = name.replace("_", "-")
        if name == "recompute":
            level = canonical(value) if isinstance(value, str) else RECOMPUTE[int(value)]
            words += _RECOMPUTE_FLAGS[level]
        elif name in _SWITCHES:
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", _word(value)]
    return shlex.join(words)


def _word(value: Any) -> str:
    if isinstance(value, list | tuple):  # The sides of a tile.
        return "x".join(map(_word, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
