"""Bundle NVIDIA's serving runs as `serve` rows: `python -m calibration.build_serving [WHEEL]`.

It takes the runs on H100, H200 and B200 in which one pool does both prefill and decode.
"""

import csv
import io
import math
import re
import sys
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from calibration.wheel import REQUIREMENT, open_wheel
from diffperf.files import atomic_path
from diffperf.measurements.bundled import DATA

SERVING = DATA / "serving.parquet"

_SOURCE = "aiconfigurator_core/systems/silicon_sample.csv"
_GPUS = {"h100_sxm": "h100", "h200_sxm": "h200", "b200_sxm": "b200"}
_MODELS = {
    r"Llama-3\.1-8B": "llama-3.1-8b",
    r"Llama-3\.1-70B": "llama-3.1-70b",
    "Qwen3-32B": "qwen3-32b",
    "Qwen3-235B": "qwen3-235b-a22b",
    "gpt-oss-120b": "gpt-oss-120b",
    "DeepSeek": "deepseek-v3",
    r"Kimi-K2\.5": "kimi-k2",
    "GLM-5": "zai-org/GLM-5",
    "MiniMax": "MiniMaxAI/MiniMax-M2.5",
    r"Qwen3\.5": "Qwen/Qwen3.5-397B-A17B",
}
"""A pattern of the run's model path, and the built-in model or hub name that it stands for."""
_BLOCK_FP8 = ("qwen3-235b-a22b", "zai-org/GLM-5", "Qwen/Qwen3.5-397B-A17B")
"""The models whose fp8 checkpoints have block scales."""
_SHORTEST = 0.8
"""The nightly benchmarks draw each length between this share of the stated one and all of it."""

_WAVES = 10
"""The requests that each client of a nightly benchmark sends."""

_SPARE_TOKENS = 1500
"""The token budget of a run that is not nightly is taken to be the batch, plus one prompt,
plus this many, as in aiconfigurator's rules for benchmarks of vLLM and TensorRT-LLM
(generator/rule_plugin/benchmark)."""

Run = dict[str, str]


def _layout(run: Run, nightly: bool) -> dict[str, int]:
    """A run's `tp`, `dp` and `ep`.

    In nightly rows with expert parallelism, the stated sizes multiply to the square of the GPUs.
    """
    tp, dp, moe_tp, ep = (
        max(int(run[name] or 1), 1)
        for name in ("tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size")
    )
    if nightly and ep > 1 and (moe_tp == ep or tp == dp):
        ep = math.isqrt(tp * dp)
        return {"tp": 1, "dp": ep, "ep": ep} if dp > 1 else {"tp": ep, "dp": 1, "ep": ep}
    dp = max(dp, moe_tp * ep // tp)
    return {"tp": tp, "dp": dp, "ep": tp * dp if dp > 1 else ep}


def _precisions(run: Run, model: str, nightly: bool) -> dict[str, str | None]:
    """A run's precisions, with a guess at its KV cache's, which no run states.

    The nightly recipes use an fp8 cache for quantised models. In other runs only TensorRT-LLM
    does, as it takes that setting from NVIDIA's checkpoints.
    """
    stated = run["precision"] or "bf16"
    if model == "gpt-oss-120b":  # It has one checkpoint, whatever the row calls it.
        return {"kv_dtype": "bf16"}
    if stated == "int4":
        return {"weights_dtype": "int4", "kv_dtype": "bf16"}
    narrow = stated != "bf16" and (nightly or run["backend"] == "trtllm")
    dtype = "fp8_block" if stated == "fp8" and model in _BLOCK_FP8 else stated
    return {"dtype": dtype, "kv_dtype": "fp8" if narrow else "bf16"}


def _row(run: Run) -> dict[str, Any]:
    model = next(name for pattern, name in _MODELS.items() if re.search(pattern, run["model_path"]))
    nightly = "measured=" in run["silicon_data_source"]
    layout = _layout(run, nightly)
    mean_share = (1 + _SHORTEST) / 2 if nightly else 1  # Of the stated lengths.
    stated = re.search(r"silicon_concurrency=(\d+)", run["silicon_data_source"])
    clients = int(stated[1]) if nightly and stated else int(run["batch_size"]) * layout["dp"]
    budget = int(run["batch_size"]) + int(run["isl"]) + _SPARE_TOKENS
    return {
        "op": "serve",
        "gpu": _GPUS[run["system"]],
        "stack": run["backend"],
        "model": model,
        **dict.fromkeys(("dtype", "weights_dtype")) | _precisions(run, model, nightly),
        **layout,
        "input_tokens": round(int(run["isl"]) * mean_share),
        "output_tokens": round(int(run["osl"]) * mean_share),
        "length_spread": round(1 / mean_share - 1, 3),
        "concurrency": clients,
        "requests": _WAVES * clients if nightly else None,
        "token_budget": None if nightly or run["backend"] == "sglang" else budget,
        "ttft_ms": round(float(run["silicon_ttft_ms"]), 2),
        "tpot_ms": round(float(run["silicon_tpot_ms"]), 3),
        "seen_version": run["backend_version"],
    }


def main(wheel: str | None = None) -> None:
    with open_wheel(wheel) as archive:
        runs = list(csv.DictReader(io.StringIO(archive.read(_SOURCE).decode())))
    wanted = [run for run in runs if run["mode"] == "agg" and run["system"] in _GPUS]
    # The file merges several databases, and some results came in through more than one.
    distinct = {(run["silicon_ttft_ms"], run["silicon_tpot_ms"]): run for run in wanted}
    rows = [_row(run) for run in distinct.values()]
    metadata = {"format_version": "1", "source": f"{REQUIREMENT}, {_SOURCE}, Apache-2.0"}
    with atomic_path(SERVING) as scratch:
        pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), scratch, compression="zstd")
    print(f"{len(rows)} runs written, {len(wanted) - len(rows)} repeats dropped")


if __name__ == "__main__":
    main(*sys.argv[1:2])
