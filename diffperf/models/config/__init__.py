"""Models from Hugging Face configs."""

import dataclasses
import functools
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from diffperf.errors import DiffperfWarning, InputError
from diffperf.models.config.families import FAMILIES, SAME_AS
from diffperf.models.config.quantisation import quantised
from diffperf.models.config.source import BUILT_IN, find_config
from diffperf.models.config.values import Config
from diffperf.models.layers import LARGEST, Model

_NOT_MODELLED = {
    "compressed attention with hyper-connections": r"^compress_ratios$|^hc_mult$",
    "block-sparse attention": r"^sparse_attention_config$",
    "Kimi's delta attention": r"^linear_attn_config$",
    "an encoder and a decoder": r"^is_encoder_decoder$|^add_cross_attention$",
}
"""Features that are refused, each with a pattern for the keys that reveal it."""
_TELLING_KEYS = {"d_model": "mpt", "n_embd": "gpt2", "num_local_experts": "mixtral"}
"""The family to guess from a key, in a config that names none."""


def load_model(source: Any, checkpoint: bool = True) -> Model:
    """The model that `source` names or describes. With `checkpoint`, it keeps its quantisation."""
    if isinstance(source, Model):
        return source
    document = find_config(source)
    if any(document is known for known in BUILT_IN.values()):
        return _built_in(json.dumps(document), checkpoint)
    return read_model(document, checkpoint)


@functools.cache
def _built_in(text: str, checkpoint: bool) -> Model:
    return read_model(json.loads(text), checkpoint)


def read_model(document: Mapping[Any, Any], checkpoint: bool = True) -> Model:
    """The model that a config.json describes, or an error that names what is not understood."""
    config = Config(document)
    if multimodal := isinstance(config.stated.get("text_config"), Mapping):
        inherited = ("model_type", "tie_word_embeddings", "quantization_config", "quantization")
        outer = {key: config.stated[key] for key in inherited if key in config.stated}
        inner = {key: x for key, x in config.stated["text_config"].items() if x is not None}
        config = Config(dict(config.stated["text_config"]) | outer | inner)
    name, guessed = _family_name(config)
    family = FAMILIES[name]
    config.defaults = {} if guessed else family.defaults
    model = family.read(config)
    config.require_all_understood(name)
    model = dataclasses.replace(model, max_context=_longest_context(config))
    if multimodal:
        _warn("only the language model of this multimodal config is simulated")
    if guessed:
        _warn(f'the config has no model_type; reading it as "{name}"')
    stated = config.stated.get("quantization_config") or config.stated.get("quantization")
    return quantised(model, stated, name) if checkpoint and stated else model


def _warn(message: str) -> None:
    warnings.warn(message, DiffperfWarning, stacklevel=5)


def _family_name(config: Config) -> tuple[str, bool]:
    """The config's family, and whether that is a guess.

    An unknown `model_type` is refused: a config can have every key of a Llama and not be one.
    """
    name = config.text("model_type").replace("-", "_")
    if not name and (classes := config.items("architectures")):
        name = re.sub(r"(for[a-z]+|lmheadmodel|model)$", "", str(classes[0]).lower())
        name = {known.replace("_", ""): known for known in FAMILIES}.get(name, name)
    for feature, pattern in _NOT_MODELLED.items():
        if any(value and re.search(pattern, key) for key, value in config.stated.items()):
            label = f"{name:.40}" or "this config"
            raise InputError(f"{label} has {feature}, which diffperf does not model")
    if not name:
        config.count("hidden_size")  # Refuses a document that is no model's config.
        guesses = (family for key, family in _TELLING_KEYS.items() if config.stated.get(key))
        return next(guesses, "llama"), True
    name = SAME_AS.get(name, name)
    name = name if name in FAMILIES else name.removesuffix("_text")
    if name not in FAMILIES:
        raise InputError(
            f"the architecture {name!r:.40} is not modelled; if its layers are those of a family "
            "such as llama, qwen3_moe or deepseek_v3, set model_type to that, or compose it from "
            "dp.layers"
        )
    return name, False


def _longest_context(config: Config) -> int:
    """YaRN extends the context without raising `max_position_embeddings`."""
    limit = config.count("max_position_embeddings", default=0, low=0)
    scaling = config.stated.get("rope_scaling") or config.stated.get("rope_parameters")
    rope = Config(scaling if isinstance(scaling, Mapping) else {})
    if "yarn" not in (rope.text("rope_type"), rope.text("type")) or not rope.get("factor"):
        return limit
    extended = rope.count("original_max_position_embeddings", default=limit) * rope.number("factor")
    return int(min(extended, LARGEST)) if extended > limit else limit
