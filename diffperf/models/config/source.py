"""Finding a model's config: built in, in a file or folder, or on the Hugging Face hub."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffperf.documents import read_document
from diffperf.errors import InputError, unknown

_SIDECAR = "hf_quant_config.json"
"""NVIDIA's checkpoints state their quantisation in this file, beside config.json."""
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _shape(family: str, *sizes: int, **rest: Any) -> dict[str, Any]:
    keys = (
        "num_hidden_layers hidden_size num_attention_heads num_key_value_heads "
        "intermediate_size vocab_size max_position_embeddings"
    )
    return {"model_type": family, **dict(zip(keys.split(), sizes, strict=True)), **rest}


def _qwen3_experts(width: int) -> dict[str, int]:
    return {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": width}


_MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
_MPT = {"attn_config": {"alibi": True}}
_BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_KIMI = {"n_routed_experts": 384, "first_k_dense_replace": 1}
_GPT_OSS = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}

BUILT_IN = {
    # family, layers, hidden, heads, KV heads, MLP width, vocabulary, longest context
    "llama-2-7b": _shape("llama", 32, 4096, 32, 32, 11008, 32000, 4096),
    "llama-3-8b": _shape("llama", 32, 4096, 32, 8, 14336, 128256, 8192),
    "llama-3-70b": _shape("llama", 80, 8192, 64, 8, 28672, 128256, 8192),
    "llama-3.1-8b": _shape("llama", 32, 4096, 32, 8, 14336, 128256, 131072),
    "llama-3.1-70b": _shape("llama", 80, 8192, 64, 8, 28672, 128256, 131072),
    "llama-3.1-405b": _shape("llama", 126, 16384, 128, 8, 53248, 128256, 131072),
    "mistral-7b": _shape("mistral", 32, 4096, 32, 8, 14336, 32000, 32768, sliding_window=4096),
    "mixtral-8x7b": _shape("mixtral", 32, 4096, 32, 8, 14336, 32000, 32768, **_MIXTRAL),
    "qwen3-8b": _shape("qwen3", 36, 4096, 32, 8, 12288, 151936, 40960),
    "qwen3-14b": _shape("qwen3", 40, 5120, 40, 8, 17408, 151936, 40960),
    "qwen3-32b": _shape("qwen3", 64, 5120, 64, 8, 25600, 151936, 40960),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe", 48, 2048, 32, 4, 6144, 151936, 40960, head_dim=128, **_qwen3_experts(768)
    ),
    "qwen3-235b-a22b": _shape(
        "qwen3_moe", 94, 4096, 64, 4, 12288, 151936, 40960, head_dim=128, **_qwen3_experts(1536)
    ),
    "deepseek-v3": _shape("deepseek_v3", 61, 7168, 128, 128, 18432, 129280, 163840, **_BLOCK_FP8),
    "kimi-k2": _shape("kimi_k2", 61, 7168, 64, 64, 18432, 163840, 131072, **_KIMI, **_BLOCK_FP8),
    "gpt-oss-120b": _GPT_OSS,
    "gpt-oss-20b": _GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt2": _shape("gpt2", 12, 768, 12, 12, 3072, 50257, 1024),
    "gpt3-175b": _shape("gpt2", 96, 12288, 96, 96, 49152, 50257, 2048),
    "mpt-7b": _shape("mpt", 32, 4096, 32, 32, 16384, 50432, 2048, **_MPT),
}


def find_config(source: Any) -> Mapping[str, Any]:
    """The contents of a config.json. A path that exists wins over a name."""
    if hasattr(source, "to_dict"):  # A config object of the transformers library.
        source = source.to_dict()
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"the model must be a name, a path or a config mapping, not a {type(source).__name__}"
        )
    text = os.fspath(source).strip()
    path = Path(os.path.expanduser(text))  # noqa: PTH111  Path's own raises for an unknown user.
    known = {_squeezed(name): config for name, config in BUILT_IN.items()}.get(_squeezed(text))
    # os.path answers False for a name that is too long or holds a NUL, where Path raises.
    if text and os.path.isdir(path):  # noqa: PTH112
        if known is None or (path / "config.json").exists():
            return _read(path / "config.json")
    elif text and os.path.exists(path):  # noqa: PTH110
        return _read(path)
    if known is not None:
        return known
    is_path = not isinstance(source, str) or text.lower().endswith(".json")
    if not is_path and _HUB_NAME.fullmatch(text):
        config = read_document(_download(text))
        return _with_sidecar(config, _download_sidecar(text, config))
    if is_path or "/" in text or "\\" in text:
        raise InputError(f"cannot read {text:.200}: there is no such file or folder")
    raise InputError(
        f"{unknown('model', text, BUILT_IN)}; or give a config.json, its folder, or a hub name "
        "such as Qwen/Qwen3-8B"
    )


def _read(path: Path) -> Mapping[str, Any]:
    """A config and its sidecar. That of `x.config.json` is `x.hf_quant_config.json`."""
    name = path.name.removesuffix("config.json") + _SIDECAR
    sidecar = path.with_name(name)
    return _with_sidecar(read_document(path), sidecar if sidecar.is_file() else None)


def _with_sidecar(config: Mapping[str, Any], sidecar: Path | str | None) -> Mapping[str, Any]:
    if sidecar is None:
        return config
    stated = read_document(sidecar)
    return {**config, "quantization_config": stated.get("quantization", stated)}


def _download_sidecar(name: str, config: Mapping[str, Any]) -> str | None:
    import huggingface_hub

    if "quantization_config" in config:
        return None
    try:
        return huggingface_hub.hf_hub_download(name, _SIDECAR)
    except huggingface_hub.errors.EntryNotFoundError:
        return None


def _squeezed(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _download(name: str) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return huggingface_hub.hf_hub_download(name, "config.json")
    except errors.GatedRepoError:
        cause = "it is gated: accept its licence on the hub and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such public model: check the name, or set HF_TOKEN"
    except errors.LocalEntryNotFoundError:
        cause = "the hub did not serve it and it is not cached: check the name and the connection"
    except errors.EntryNotFoundError:
        cause = "that repository has no config.json"
    except Exception as error:  # The HTTP client, and so its errors, differ between releases.
        cause = f"the download failed ({type(error).__name__})"
    raise InputError(
        f"{name} is not a file or folder here, and {cause}; or pass the path of a config.json"
    )
