"""Searching the layouts of a model on some GPUs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from diffperf.checks import whole_number
from diffperf.commands import hardware_flags
from diffperf.errors import InputError, unknown
from diffperf.files import PathLike
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import Hardware
from diffperf.models.config import load_model
from diffperf.models.layers import LARGEST
from diffperf.models.transformer import canonical
from diffperf.plans.front import Layout
from diffperf.plans.launch import launch_command, model_name, training_command
from diffperf.plans.serving import plan_serving
from diffperf.plans.training import plan_training
from diffperf.shown import Shown

_NEEDED = {"serve": ("input_tokens", "output_tokens"), "train": ("batch", "context")}


@dataclasses.dataclass(frozen=True)
class Plan(Shown):
    """Each layout is a dictionary of its choices and its figures."""

    best: Layout
    front: list[Layout]
    """The layouts that no other beats on both figures, the best first."""
    tried: list[Layout] = dataclasses.field(repr=False)
    """Every layout that was simulated. One that is over a latency limit says so in `breaks`."""
    hardware: Hardware = dataclasses.field(repr=False, compare=False)
    title: str
    conditions: str
    """The options that it was given, in words."""


def plan(
    model: Any,
    phase: str = "serve",
    *,
    gpus: int,
    hardware: Hardware | PathLike = "h100",
    **options: Any,
) -> Plan:
    """Search the layouts of a model on `gpus` GPUs.

    With `phase="train"` it needs `batch` and `context`, and gives the front of time against memory.
    With `phase="serve"` it needs `input_tokens` and `output_tokens`, takes the limits `ttft` and
    `tpot` on the mean latencies and a `price` in dollars a GPU-hour, and gives the front of
    throughput against time per token. Other options are those of `llm` or of `serve`. One that the
    search would choose, such as `tp`, is held fixed.
    """
    hw = load_hardware(hardware)
    flags = hardware_flags(hw) if isinstance(hardware, Hardware) else ["--hardware", str(hardware)]
    return search_layouts(model, phase, hw, flags, gpus=gpus, **options)


def search_layouts(
    model: Any, phase: str, hw: Hardware, flags: Sequence[str], *, gpus: int, **options: Any
) -> Plan:
    """`plan`, with the `flags` that name its hardware in a command."""
    if (phase := canonical(phase)) not in _NEEDED:
        raise unknown("phase to plan", phase, _NEEDED)
    given = {name: value for name, value in options.items() if value is not None}
    for name in _NEEDED[phase]:
        if name not in given:
            raise InputError(f"a plan to {phase} needs {name}")
        given[name] = whole_number(name, given[name], 1, LARGEST)
    gpus = whole_number("gpus", gpus, 1, LARGEST)
    if phase == "train":
        front, tried = plan_training(hw, load_model(model, checkpoint=False), gpus, **given)
    else:
        front, tried = plan_serving(hw, model, gpus, **given)
    for layout in tried:
        layout["command"] = (
            training_command(model, layout, given, flags)
            if phase == "train"
            else launch_command(model, layout, **given)
        )
    job = "Training" if phase == "train" else "Serving"
    title = f"{job} {model_name(model)} on {gpus:,} x {hw.name}"
    conditions = ", ".join(f"{name} = {value}" for name, value in given.items())
    return Plan(front[0], front, tried, hw, title, conditions)
