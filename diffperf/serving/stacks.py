"""The servers: how each schedules by default, and what it adds to a step."""

from typing import Any, NamedTuple

from diffperf.arrays import xp
from diffperf.hardware.runtime import Runtime
from diffperf.models.rank import by_code
from diffperf.sim.framework import SERVERS

_GIB = 2.0**30


class Preset(NamedTuple):
    """A stack's defaults. The first six are as in `scheduler.Rules`."""

    budget: Any
    most_running: Any
    mixes: Any
    chunks: Any
    reserves: Any
    overlaps: Any
    memory_share: Any
    """The share of the GPU's memory that weights, activations and cache may take."""
    free_share: Any
    """The share that the cache takes of what the others leave of that."""


def preset(stack_code: Any, capacity: Any) -> Preset:
    """The defaults of vLLM 0.11 (engine/arg_utils.py), TensorRT-LLM 1.1 (llmapi/llm_args.py) and
    SGLang 0.5 (srt/server_args.py). Two of them go by the size of the GPU's memory."""
    large = capacity >= 70 * _GIB
    each = {
        "vllm": Preset(
            budget=xp.where(large, 8192.0, 2048.0),
            most_running=xp.where(large, 1024.0, 256.0),
            mixes=1,
            chunks=1,
            reserves=0,
            overlaps=0,
            memory_share=0.9,
            free_share=1,
        ),
        "trtllm": Preset(
            budget=8192,
            most_running=2048,
            mixes=1,
            chunks=0,
            reserves=1,
            overlaps=1,
            memory_share=1,
            free_share=0.9,
        ),
        "sglang": Preset(
            budget=xp.where(
                capacity < 35 * _GIB, 2048.0, xp.where(capacity < 160 * _GIB, 8192.0, 16384.0)
            ),
            most_running=4096,
            mixes=0,
            chunks=1,
            reserves=0,
            overlaps=1,
            memory_share=0.88,
            free_share=1,
        ),
    }
    columns = zip(*(each[stack] for stack in SERVERS), strict=True)
    return Preset(*(by_code(stack_code, column) for column in columns))


def of_stack(runtime: Runtime, stack_code: Any, cost: str) -> Any:
    """The parameter `runtime.<stack>_<cost>`."""
    return by_code(stack_code, [getattr(runtime, f"{stack}_{cost}") for stack in SERVERS])
