"""The command that starts a planned server, or simulates a planned training step."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from diffperf.commands import workload_command
from diffperf.models.config.source import BUILT_IN
from diffperf.plans.front import Layout
from diffperf.plans.training import CHOICES

_FLAGS = {
    "vllm": ("vllm serve", "--tensor-parallel-size", "--pipeline-parallel-size", "--max-num-seqs"),
    "sglang": (
        "python -m sglang.launch_server --model-path",
        "--tp-size",
        "--pp-size",
        "--max-running-requests",
    ),
    "trtllm": ("trtllm-serve", "--tp_size", "--pp_size", "--max_batch_size"),
}
"""Each stack's program, and its flags for `tp`, `pp` and the largest batch."""
_DATA_PARALLEL = {"vllm": "--data-parallel-size {}", "sglang": "--dp-size {} --enable-dp-attention"}
_EXPERT_PARALLEL = {
    "vllm": "--enable-expert-parallel",
    "sglang": "--ep-size {}",
    "trtllm": "--ep_size {}",
}
_NARROW_CACHE = {"vllm": "--kv-cache-dtype fp8", "sglang": "--kv-cache-dtype fp8_e4m3"}
_ASSUMED = {
    "draft_tokens": "speculative decoding that drafts {} tokens",
    "prefix_tokens": "prefix caching",
    "token_budget": "at most {} tokens in a step",
    "max_running": "at most {} running requests",
}


def _server(name: str, layout: Layout, tp: int, pp: int, dp: int, ep: int, batch: int) -> str:
    """One server, whose `dp` ranks share the experts."""
    stack = layout["stack"]
    program, tensor, pipeline, running = _FLAGS[stack]
    # vLLM counts data-parallel ranks beside the tensor-parallel ones, and the others within them.
    words = [program, shlex.quote(name), f"{tensor} {tp if stack == 'vllm' else tp * dp}"]
    if pp > 1:
        words.append(f"{pipeline} {pp}")
    if dp > 1 and stack in _DATA_PARALLEL:
        words.append(_DATA_PARALLEL[stack].format(dp))
    if ep > 1:
        words.append(_EXPERT_PARALLEL[stack].format(ep))
    words.append(f"{running} {batch * (dp if stack == 'sglang' else 1)}")
    if layout["kv_dtype"] == "fp8" and stack in _NARROW_CACHE:
        words.append(_NARROW_CACHE[stack])
    return " ".join(words)


def model_name(model: Any) -> str:
    """The model's name or path, or a placeholder for a config's contents or a composed model."""
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "MODEL"


def training_command(
    model: Any, layout: Layout, options: Mapping[str, Any], hardware_flags: Sequence[str]
) -> str:
    """The `diffperf llm` command that shows a layout's step in detail."""
    chosen = {name: layout[name] for name in (*CHOICES, "stack")}
    arguments = {"model": model_name(model), "phase": "train", **options, **chosen}
    return f"{workload_command('llm', arguments)} {shlex.join(hardware_flags)}"


def launch_command(model: Any, layout: Layout, **given: Any) -> str:
    """The shell commands that start a deployment that was planned with the `given` options of
    `serve`. Comments say what a flag cannot."""
    name, weights_dtype = model_name(model), given.get("weights_dtype")
    tp, pp, dp, ep = (layout[key] for key in ("tp", "pp", "dp", "ep"))
    together = ep // math.gcd(ep, tp)  # The replicas that share experts, and so are one server.
    batch, lines = -(-layout["concurrency"] // dp), []
    if layout["dtype"] != "checkpoint" or name in BUILT_IN:
        precision = f" in {layout['dtype']}" * (layout["dtype"] != "checkpoint")
        precision += f" with {weights_dtype} weights" * bool(weights_dtype)
        lines.append(f"# In place of {name!r}, name the model's checkpoint{precision}.")
    if layout["stack"] == "trtllm" and (together > 1 or layout["kv_dtype"] == "fp8"):
        settings = ["enable_attention_dp: true"] * (together > 1)
        settings += ["kv_cache_config: {dtype: fp8}"] * (layout["kv_dtype"] == "fp8")
        lines.append(f"# In the file for --extra_llm_api_options: {'; '.join(settings)}")
    assumed = [text.format(given[key]) for key, text in _ASSUMED.items() if given.get(key)]
    if assumed := assumed + ["no CUDA graphs"] * (not given.get("cuda_graph", True)):
        lines.append(f"# Set up what the plan assumes: {'; '.join(assumed)}.")
    if layout["disaggregated"]:
        prefill_tp = layout["prefill_tp"]
        lines.append(
            f"# Prefill: {layout['prefill_replicas']} of these, with the stack's KV transfer."
        )
        lines.append(_server(name, layout, prefill_tp, 1, 1, math.gcd(ep, prefill_tp), batch))
    if (copies := dp // together) > 1 or layout["disaggregated"]:
        job = "Decode" if layout["disaggregated"] else "Run"
        lines.append(f"# {job}: {copies} of these, behind one router.")
    return "\n".join([*lines, _server(name, layout, tp, pp, together, ep, batch)])
