"""Telling which built-in model a checkpoint's name means, so that nothing is downloaded."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from diffperf.files import beside
from diffperf.models.config.source import BUILT_IN

_SAME_LAYERS = {
    "llama-3.3-70b": "llama-3.1-70b",
    "deepseek-r1": "deepseek-v3",
    "deepseek-v3.1": "deepseek-v3",
    "mistral-7b-v0.1": "mistral-7b",
    "mixtral-8x7b-v0.1": "mixtral-8x7b",
}
_TUNING = re.compile(r"-(?:instruct|chat|base|hf|\d{4})(?=-|$)")
"""Parts of a name that leave the layers as they are. Four digits are a release's date."""
_FORMATS = {
    "fp8": r"fp8(?:-dynamic|-kv)?|w8a8-fp8|modelopt-fp8",
    "fp8_block": r"fp8-block",
    "fp4": r"(?:nv|modelopt-|petit-nv)?fp4(?:-v\d)?",
    "int8": r"(?:quantized\.)?w8a8(?:-int8)?",
    "int4": r"awq(?:-int4|-marlin)?|gptq(?:-int4|-marlin)?|int4|(?:quantized\.)?w4a16",
    "mxfp4": r"mxfp4",
}
_IN_HUB_CACHE = re.compile(r"models--[^/]+?--([^/]+)/snapshots/")


class Checkpoint(NamedTuple):
    model: str
    """What `load_model` takes."""
    format: str | None = None
    """The precision that the name states, if a built-in model stands in for it."""
    stands_in: bool = False
    """Whether `model` is a built-in model with the checkpoint's layers, under another name."""


def number_format(method: str) -> str | None:
    """The precision of a server's method of quantisation, such as `awq_marlin`."""
    word = method.lower().replace("_", "-")
    return next((name for name, words in _FORMATS.items() if re.fullmatch(words, word)), None)


def identify(name: str, folder: Path) -> Checkpoint:
    """The model that a name means: a config on disk, a built-in model, or else the name itself.

    A config is looked for in `folder` first, and is given by its absolute path.
    """
    for place in (beside(folder, name), name):
        if os.path.isfile(place) or os.path.isfile(Path(place, "config.json")):  # noqa: PTH113
            return Checkpoint(str(Path(place).absolute()))
    if name in BUILT_IN:
        return Checkpoint(name)
    cached = _IN_HUB_CACHE.search(name[:1000])
    last = cached[1] if cached else name.rstrip("/").rpartition("/")[2][:200]
    word = _TUNING.sub("", last.lower().replace("_", "-").removeprefix("meta-"))
    for stem, model in (_SAME_LAYERS | {known: known for known in BUILT_IN}).items():
        if word == stem:
            return Checkpoint(model, None, True)
        if word.startswith(f"{stem}-") and (stated := number_format(word[len(stem) + 1 :])):
            # Qwen's own FP8 checkpoints are scaled in blocks, though their names do not say so.
            in_blocks = stated == "fp8" and name.startswith("Qwen/")
            return Checkpoint(model, "fp8_block" if in_blocks else stated, True)
    return Checkpoint(name)
