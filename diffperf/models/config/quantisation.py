"""Which matrices a checkpoint has quantised, and to what."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from diffperf.errors import InputError
from diffperf.models.config.values import Config
from diffperf.models.layers import Block, Model
from diffperf.models.rank import Format

_FP8, _BLOCK_FP8 = Format("fp8", "fp8"), Format("fp8_block", "fp8_block")
_MODELOPT = {
    "fp8": _FP8,
    "fp8_per_channel_per_token": _FP8,
    "fp8_pb_wo": _BLOCK_FP8,
    "nvfp4": Format("fp4", "fp4"),
    "nvfp4_awq": Format("fp4", "fp4"),
    "w4a16_nvfp4": Format("bf16", "fp4"),
    "w4a16_awq": Format("bf16", "int4"),
    "w8a16": Format("bf16", "int8"),
    "w8a8_sq_per_channel": Format("int8", "int8"),
}
"""The values of `quant_algo` in checkpoints from NVIDIA's Model Optimizer."""
_MIXER = "self_attn.{0} mixer.{0}"
_SHARED = "mlp.shared_experts.{0} mlp.shared_expert.{0} feed_forward.shared_expert.{0} "
_SHARED += "mixer.shared_experts.{0} mlp.{0}"
_MODULES = {
    "qkv": _MIXER.format("q_proj"),
    "attention out": _MIXER.format("o_proj"),
    "compress": "self_attn.kv_a_proj_with_mqa",
    "queries": "self_attn.q_b_proj",
    "expand": "self_attn.kv_b_proj",
    "index queries": "self_attn.indexer.wq_b",
    "scan in": "linear_attn.in_proj_qkv linear_attn.in_proj_qkvz mixer.in_proj",
    "scan out": "linear_attn.out_proj mixer.out_proj",
    "mlp up": "mlp.up_proj feed_forward.up_proj mixer.up_proj",
    "mlp down": "mlp.down_proj feed_forward.down_proj mixer.down_proj",
    "shared expert up": _SHARED.format("up_proj"),
    "shared expert down": _SHARED.format("down_proj"),
    "latent down": "mixer.fc1_latent_proj",
    "latent up": "mixer.fc2_latent_proj",
    "experts": "mlp.experts.0.up_proj block_sparse_moe.experts.0.w3 mixer.experts.0.up_proj "
    "feed_forward.experts.0.up_proj",
}
"""What the families call the module of each part, within a layer."""
_PREFIX = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
_EXCLUSIONS = "modules_to_not_convert ignored_layers ignore exclude_modules llm_int8_skip_modules"
"""The keys that list modules which are not quantised."""
_MXFP4_GROUP = 32
"""The weights that share a scale in MXFP4. In NVFP4 they are 16."""


def quantised(model: Model, stated: Any, family: str) -> Model:
    """The model with the formats that a `quantization_config` gives its matrices."""
    if not isinstance(stated, Mapping):
        raise InputError("the config's quantization_config must be a table of keys")
    config = Config(stated)
    rules = [(_matcher(targets), each) for targets, each in _rules(config)]
    excluded = _matcher([str(x) for key in _EXCLUSIONS.split() for x in config.items(key)])
    # Gemma's experts stand beside its MLP, and not within it.
    modules = _MODULES | ({"experts": "experts.0.up_proj"} if family == "gemma4" else {})
    experts_only = config.text("quant_method") == "mxfp4"

    def format_of(names: list[str]) -> Format | None:
        if any(map(excluded, names)):
            return None
        return next((each for matches, each in rules if any(map(matches, names))), None)

    @functools.cache
    def quantisable(block: Block) -> list[str]:
        every = [part.name for part in block.parts(model.hidden) if part.name in _MODULES]
        return [name for name in every if name == "experts" or not experts_only]

    def with_formats(block: Block, layer: int) -> Block:
        found = {
            name: format_of([f"layers.{layer}.{module}" for module in modules[name].split()])
            for name in quantisable(block)
        }
        formats = tuple((name, each) for name, each in found.items() if each)
        return dataclasses.replace(block, formats=formats)

    layers = [[with_formats(block, i) for block in layer] for i, layer in enumerate(model.layers)]
    head_may_be_quantised = config.get("quantized_layers") or config.flag("lm_head")
    fp8_cache = config.text("kv_cache_quant_algo") == "fp8" or config.get("kv_cache_scheme")
    return dataclasses.replace(
        model,
        layers=layers,  # type: ignore[arg-type]
        head_format=format_of(["lm_head"]) if head_may_be_quantised else None,
        kv_dtype="fp8" if fp8_cache else "bf16",
    )


def _unknown(what: str) -> InputError:
    return InputError(
        f"the checkpoint's quantisation ({what:.60}) is not modelled; state a dtype or a "
        "weights_dtype to simulate it in that precision"
    )


def _rules(config: Config) -> list[tuple[list[str], Format]]:
    """Patterns of modules, with the format of those that match."""
    method, algorithm = config.text("quant_method"), config.text("quant_algo")
    if isinstance(layers := config.get("quantized_layers"), Mapping) and layers:
        named: dict[Format, list[str]] = {}
        for module, each in layers.items():
            if not re.search(r"\.experts\.[1-9]", str(module)):  # Expert 0 stands for all.
                named.setdefault(_by_algorithm(_section(each).text("quant_algo")), []).append(
                    module
                )
        return [(modules, each) for each, modules in named.items()]
    if algorithm:
        return [(["*"], _by_algorithm(algorithm))]
    if isinstance(groups := config.get("config_groups"), Mapping):
        return [_by_group(_section(group)) for group in groups.values()]
    if method in ("fp8", "fbgemm_fp8"):
        return [(["*"], _BLOCK_FP8 if config.get("weight_block_size") else _FP8)]
    if method == "mxfp4":
        return [(["*"], Format("bf16", "mxfp4"))]
    if method in ("gptq", "awq", "gptq_marlin", "awq_marlin", "auto-round", "bitsandbytes"):
        bits = config.count("bits", 8 if config.flag("load_in_8bit") else 4)
        if bits in (4, 8):
            return [(["*"], Format("bf16", f"int{bits}"))]
        method += f", {bits} bits"
    raise _unknown(method or "no quant_method")


def _section(value: Any) -> Config:
    return Config(value if isinstance(value, Mapping) else {})


def _by_algorithm(name: str) -> Format:
    if name not in _MODELOPT:
        raise _unknown(name)
    return _MODELOPT[name]


def _by_group(group: Config) -> tuple[list[str], Format]:
    """One scheme of the compressed-tensors format."""
    weights = _section(group.get("weights"))
    name = f"{'int' if weights.text('type') == 'int' else 'fp'}{weights.optional('num_bits')}"
    if name not in ("int4", "int8", "fp4", "fp8"):
        raise _unknown(f"{name} weights")
    if name == "fp4" and weights.optional("group_size") == _MXFP4_GROUP:
        name = "mxfp4"
    elif name == "fp8" and weights.text("strategy") == "block":
        name = "fp8_block"
    narrow_inputs = group.get("input_activations") and name not in ("int4", "mxfp4")
    targets = ["*" if x == "Linear" else str(x) for x in group.items("targets")]
    return targets or ["*"], Format(name if narrow_inputs else "bf16", name)


def _matcher(patterns: list[str]) -> Callable[[str], bool]:
    """Whether a module, or one that holds it, is named by a name, a glob or a `re:` pattern."""
    names = {_PREFIX.sub("", x) for x in patterns if not x.startswith("re:")}
    globs = [fnmatch.translate(x) for x in names if "*" in x]
    try:
        given = [re.compile(x[3:]) for x in patterns if x.startswith("re:")]
    except re.error as error:
        raise InputError(f"the quantisation has a pattern that is not valid: {error}") from None
    glob = re.compile("|".join(globs) or "$^")

    def matches(module: str) -> bool:
        words = module.split(".")
        holders = [".".join(words[: i + 1]) for i in range(len(words))]
        if any(x in names for x in (*holders, *words)) or any(map(glob.match, holders)):
            return True
        return any(x.match(f"model.{module}") or x.match(module) for x in given)

    return matches
