"""Published training runs, as tables of `train` rows. Models that are not built in get a config."""

import csv
import json
import tempfile
from pathlib import Path
from typing import Any

import diffperf as dp
from diffperf.models.config import load_model

Run = dict[str, str]
Row = dict[str, Any]

_CONFIGS = tempfile.TemporaryDirectory()
_MPT_VOCABULARY = 50_368
_MEGATRON_VOCABULARY, _MEGATRON_CONTEXT = 131_072, 4096
_NEMO_MODELS = {
    "gpt3-5b": ("gpt2", 24, 4096, 32, 32, 16384, 51200),
    "gpt3-20b": ("gpt2", 44, 6144, 48, 48, 24576, 51200),
    "llama-2-13b": ("llama", 40, 5120, 40, 40, 13824, 32000),
    "llama-2-70b": ("llama", 80, 8192, 64, 8, 28672, 32000),
}
"""The arguments of `_config` for the models of NeMo's tables that are not built in."""
_SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
_TITAN_CHUNKS, _LLAMA_PAPER_CHUNKS = 2, 8
TITAN_GPU = "h100-96gb-500w"
"""The variant of H100 that torchtitan's runs used, which is not in the catalogue."""


def hardware(gpu: str) -> dp.Hardware:
    if gpu != TITAN_GPU:
        return dp.load_hardware(gpu)
    changes = {"dram.capacity": "95 GiB", "dram.bandwidth": "2.4 TB/s", "power.tdp": "500 W"}
    return dp.load_hardware("h100").replace(changes)


def _read(path: Path) -> list[Run]:
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def _config(family: str, *sizes: Any, **rest: Any) -> str:
    """Write a config.json with `sizes` in the order of `_SIZE_KEYS`, and return its path."""
    config = {"model_type": family, **dict(zip(_SIZE_KEYS, map(int, sizes), strict=True))}
    path = Path(_CONFIGS.name, "-".join(map(str, config.values())) + ".json")
    path.write_text(json.dumps(config | {"max_position_embeddings": None} | rest))
    return str(path)


def _gpt(run: Run, vocabulary: int) -> str:
    hidden, heads = int(run["hidden"]), run["heads"]
    return _config("gpt2", run["layers"], hidden, heads, heads, 4 * hidden, vocabulary)


def _row(run: Run, model: str, stack: str, group: str, **columns: Any) -> Row:
    copied = {name: run[name] for name in ("tp", "pp", "dp", "cp", "microbatch") if run.get(name)}
    labels = {"op": "train", "gpu": run.get("gpu", "h100"), "stack": stack, "group": group}
    return labels | {"model": model} | {name: int(x) for name, x in copied.items()} | columns


def _group(model: str) -> str:
    """Llamas of one size are held out together, whatever their version."""
    return f"llama-{model.rpartition('-')[2]}" if model.startswith("llama") else model


def bridge(path: Path) -> list[Row]:
    """Megatron-Bridge's runs, whose file is already a diffperf table."""
    return [run | {"group": _group(run["model"])} for run in _read(path)]


def mpt(path: Path) -> list[Row]:
    """LLM Foundry's runs of the MPT models."""
    rows = []
    for run in _read(path):
        batch, context = int(run["global_batch"]), int(run["seq"])
        sizes: Row = {"batch": batch, "context": context, "dp": int(run["gpus"])}
        sizes |= {"time_s": batch * context / float(run["tokens_per_s"])}
        choices = {name: run[name] for name in ("sharding", "recompute")}
        model = _gpt(run, _MPT_VOCABULARY)
        rows.append(_row(run, model, "foundry", run["model"], **sizes, **choices))
    return rows


def _megatron_flops(layers: int, hidden: int, context: int, weights: float) -> float:
    """The FLOPs of a token as Megatron-LM counts them (arXiv 2104.04473), masked scores too."""
    return 6 * weights + 12 * layers * hidden * context


def megatron(path: Path) -> list[Row]:
    """Megatron-LM's runs. They state no microbatch, interleaving or sharding, so take defaults."""
    rows = []
    for run in _read(path):
        hidden, layers, batch = (int(run[name]) for name in ("hidden", "layers", "batch"))
        weights = hidden * (12 * layers * hidden + _MEGATRON_VOCABULARY)
        flops = _megatron_flops(layers, hidden, _MEGATRON_CONTEXT, weights) * _MEGATRON_CONTEXT
        time = batch * flops / (float(run["tflops_per_gpu"]) * 1e12 * int(run["gpus"]))
        sizes = {"batch": batch, "context": _MEGATRON_CONTEXT, "time_s": time}
        rows.append(_row(run, _gpt(run, _MEGATRON_VOCABULARY), "megatron", "gpt", **sizes))
    return rows


def other(path: Path) -> list[Row]:
    """The runs of NeMo, torchtitan and the Llama 3 paper.

    A microbatch that is not stated is 1. Interleaving that is not stated is one layer in each chunk
    in the Llama 3 paper, which says so, and two chunks a stage in torchtitan, its default.
    """
    rows = []
    for run in _read(path):
        name = run["model"]
        gpus, context, batch = (int(run[key]) for key in ("gpus", "seq", "global_batch"))
        model = _config(*_NEMO_MODELS[name]) if name in _NEMO_MODELS else name
        titan, read = run["source"] == "torchtitan", load_model(model)
        if run["tokens_per_s_gpu"]:
            rate = float(run["tokens_per_s_gpu"])
        else:
            weights = read.parameters - read.vocabulary * read.hidden
            flops = _megatron_flops(len(read.layers), read.hidden, context // 2, weights)
            rate = float(run["tflops_per_gpu"]) * 1e12 / flops
        columns = {
            "batch": batch,
            "context": context,
            "dp": gpus // (int(run["tp"]) * int(run["pp"]) * int(run["cp"])),
            "interleave": int(run["vp"] or (_TITAN_CHUNKS if titan else _LLAMA_PAPER_CHUNKS)),
            "sharding": "full" if run["fsdp"] == "1" else "optimizer",
            "recompute": run["recompute"],
            "dtype": run["dtype"],
            "time_s": batch * context / (rate * gpus),
            "source": run["source"],
        }
        rows.append(
            _row(run, model, "torchtitan" if titan else "megatron", _group(name), **columns)
        )
    return rows


def nanotron(path: Path) -> list[Row]:
    """The Ultra-Scale Playbook's runs. One that ran out of memory has `fits` false and no time.

    Runs with pipelines from before that project fixed them are left out.
    """
    rows = []
    for run in _read(path):
        if run["pp"] != "1" and run["after_pp_fix"] != "True":
            continue
        keys = ("layers", "hidden", "heads", "kv_heads", "intermediate", "vocab")
        model = _config("llama", *map(run.get, keys), tie_word_embeddings=run["tied"])
        batch, context, fits = int(run["global_batch"]), int(run["seq"]), run["status"] == "success"
        rate = float(run["tokens_per_s_gpu"]) * int(run["gpus"]) if fits else None
        columns: Row = {"batch": batch, "context": context}
        columns |= {"time_s": rate and batch * context / rate}
        columns |= {"sharding": run["zero"], "fits": fits, "gpus_used": int(run["gpus"])}
        rows.append(_row(run, model, "nanotron", run["job"], **columns))
    return rows
