"""One case of `bench_release`, timed in a fresh process with whichever diffperf is on the path.

It prints each step's wall-clock and CPU seconds as JSON. It uses only released names.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import diffperf as dp

ROWS = 2**17
DESIGNS = 2**21
AXES = {
    "sm.count": (64, 256),
    "sm.tensor_rate": (2048, 8192),
    "l2.capacity": ("16 MiB", "128 MiB"),
    "dram.stacks": (2, 8),
    "link.count": (6, 36),
}
REPEATS = 9
WINDOWED = {
    "model_type": "mistral",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "sliding_window": 1024,
    "layer_types": ["sliding_attention", "full_attention"] * 16,
}
WORKLOADS: dict[str, Callable[[], Any]] = {
    "gemm": lambda: dp.Gemm(4096, 4096, 4096),
    "decode": lambda: dp.llm("llama-3-70b", "decode", batch=32, tp=8),
    "prefill": lambda: dp.llm("llama-3-8b", "prefill", pp=2),
    "windows": lambda: dp.llm(WINDOWED, "decode", batch=32, context=4096, tp=2),
    "experts": lambda: dp.llm("mixtral-8x7b", "decode", batch=32, tp=2, dp=4, ep=8),
    "train": lambda: dp.llm("llama-3-70b", "train", batch=1024, tp=8, pp=4, dp=16),
}


def seconds(function: Callable[..., Any], *arguments: Any) -> list[float]:
    wall, cpu = time.perf_counter(), time.process_time()
    jax.block_until_ready(function(*arguments))
    return [time.perf_counter() - wall, time.process_time() - cpu]


def best_seconds(function: Callable[..., Any], *arguments: Any) -> list[float]:
    return np.min([seconds(function, *arguments) for _ in range(1 + REPEATS)], axis=0).tolist()


def first_calls(hw: dp.Hardware, mode: str, names: list[str]) -> dict[str, list[float]]:
    """The first call for each workload, one after another."""
    transform = {"value": lambda f: f, "grad": jax.grad, "jit": lambda f: jax.jit(jax.grad(f))}
    found = {}
    for name in names:
        work = WORKLOADS[name]()
        function = transform[mode](lambda design, work=work: dp.simulate(design, work).time)
        found[f"{mode} {name}"] = seconds(function, hw)
        found[f"{mode} {name} again"] = best_seconds(function, hw)
    return found


def throughput(hw: dp.Hardware) -> dict[str, list[float]]:
    sizes = np.round(2 ** np.random.default_rng(0).uniform(4, 14, (3, ROWS)))
    gemms = jax.device_put(dp.Gemm(*sizes))
    jitted = jax.jit(lambda design, work: dp.simulate(design, work).time)
    both = jax.jit(jax.value_and_grad(lambda design, work: jitted(design, work).sum()))
    return {
        "rows jitted": best_seconds(jitted, hw, gemms),
        "rows eager": best_seconds(dp.simulate, hw, gemms),
        "rows gradient": best_seconds(both, hw, gemms),
    }


def sweep(hw: dp.Hardware) -> dict[str, list[float]]:
    """Until a sweep's first rows are done, and from then until its file is whole."""
    clocks = []

    def mark(*_: int) -> None:
        clocks.append(np.array([time.perf_counter(), time.process_time()]))

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"method": "sobol", "samples": DESIGNS, "progress": mark}
        mark()
        dp.sweep(hw, WORKLOADS["decode"](), AXES, Path(folder, "rows.parquet"), **options)
        mark()
    start, _, first_rows, *_, end = clocks
    return {"sweep start": (first_rows - start).tolist(), "sweep": (end - first_rows).tolist()}


if __name__ == "__main__":
    mode, *names = sys.argv[1:]
    hw = dp.load_hardware("h100")
    assert callable(dp.simulate)  # Names load on first use, which is not what is timed.
    whole = {"rows": throughput, "sweep": sweep}.get(mode)
    print(json.dumps(whole(hw) if whole else first_calls(hw, mode, names)))
