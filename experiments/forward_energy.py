"""Energy and time of whole forward passes on an H100, with nothing fitted to them.

    python -m experiments.forward_energy MEASURED.csv

MEASURED.csv is the H100 table of whole models in yifueve/energaizer-ispass26-artifact (commit
cd60749), with the columns workload, energy, time and avg_freq. It states no units; joules and
milliseconds give a plausible power. Its runs are of the bare models of the transformers library,
apparently in eager mode, so each is written out here as that library's unfused kernels. The
same program with fused attention shows what the assumption is worth.
"""

import argparse
import csv
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import diffperf as dp
from calibration.reporting import markdown, percent
from diffperf.fit.metrics import metrics
from diffperf.report.figures import new_figure
from experiments.common import publish


class Model(NamedTuple):
    """A model's sizes, and the bytes that its unfused kernels read and write for each element."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    intermediate: int
    up_matrices: int
    causal: bool
    score_traffic: int
    """Scaling, masking and softmax: 4 for each bf16 pass, and 20 for a softmax in fp32 with
    its two casts."""
    activation_traffic: int
    """GELU or ReLU: 4. GPT-2's tanh formula: 36. SiLU and the gate: 10."""
    hidden_traffic: int
    """Two norms (4 each, or 36 for an RMSNorm written out in fp32), two residuals (6 each),
    copies that reorder the heads (4 each), and rotary embeddings (22)."""
    launches: int
    """Kernels of a layer other than matmuls."""


MODELS = {
    "bertmodel": Model(24, 1024, 16, 16, 4096, 1, False, 12, 4, 36, 12),
    "gpt2model": Model(12, 768, 12, 12, 3072, 1, True, 16, 36, 36, 20),
    "optmodel": Model(24, 2048, 32, 32, 8192, 1, True, 24, 4, 40, 14),
    "qwen2model": Model(28, 1536, 12, 2, 8960, 2, True, 28, 10, 122, 38),
}


def forward(model: Model, batch: Any, length: Any, fused: Any) -> dp.Program:
    tokens, head_dim = batch * length, model.hidden / model.heads
    heads = batch * model.heads

    def linear(inputs: Any, outputs: Any, repeat: Any = 1) -> dp.Op:
        return dp.Op(dp.Gemm(tokens, outputs, inputs).in_model(), repeat=repeat)

    def passes(elements: Any, traffic: Any, kernels: Any) -> dp.Op:
        each = elements * traffic / (2 * kernels)
        return dp.Op(dp.Elementwise(each, each).in_model(), repeat=kernels)

    score_kernels, activation_kernels = model.score_traffic / 4, model.activation_traffic / 4
    attention = [
        dp.Op(dp.Gemm(length, length, head_dim, batch=heads).in_model()),
        passes(heads * length**2, model.score_traffic, score_kernels),
        dp.Op(dp.Gemm(length, head_dim, length, batch=heads).in_model()),
    ]
    flash = dp.Attention(
        batch, length, length, model.heads, head_dim, kv_heads=model.kv_heads, causal=model.causal
    )
    layer = [
        linear(model.hidden, model.hidden, repeat=2),
        linear(model.hidden, model.kv_heads * head_dim, repeat=2),
        dp.Op(attention, repeat=1 - fused),
        dp.Op(flash.in_model(), repeat=fused),
        linear(model.hidden, model.intermediate, repeat=model.up_matrices),
        passes(tokens * model.intermediate, model.activation_traffic, activation_kernels),
        linear(model.intermediate, model.hidden),
        passes(
            tokens * model.hidden,
            model.hidden_traffic,
            model.launches - score_kernels - activation_kernels,
        ),
    ]
    return dp.Program([dp.Op(layer, repeat=model.layers)], cuda_graph=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path)
    with parser.parse_args().measured.open(newline="", encoding="utf-8-sig") as stream:
        runs = list(csv.DictReader(stream))
    names = np.array([run["workload"].partition("_")[0] for run in runs])
    shapes = np.array([re.findall(r"_b(\d+)_s(\d+)_", run["workload"])[0] for run in runs], float)
    models = Model(*np.array([MODELS[name] for name in names], float).T)
    energy = np.array([float(run["energy"]) for run in runs])
    time = np.array([float(run["time"]) for run in runs]) * 1e-3
    clock = np.mean([float(run["avg_freq"]) for run in runs]) * 1e6
    hw = dp.load_hardware("h100").replace({"sm.clock": clock})

    @jax.jit
    def simulate(fused: float) -> Any:
        def one(model: Model, shape: Any) -> Any:
            batch, length = shape
            result = dp.simulate(hw, forward(model, batch, length, fused))
            return result.energy, result.time

        return jax.vmap(one)(models, shapes)

    eager, fused = jax.device_get((simulate(0.0), simulate(1.0)))

    def row(label: str, predicted: Any, rows: np.ndarray) -> list[object]:
        joules, seconds = predicted
        pairs = (joules, energy), (seconds, time), (joules / seconds, energy / time)
        errors = [percent(metrics(ours[rows], theirs[rows]).mape) for ours, theirs in pairs]
        return [label, rows.sum(), *errors]

    every, long = time > 0, time > 20e-3
    rows = [
        row("All, unfused attention", eager, every),
        row("Runs over 20 ms", eager, long),
        row("Shorter runs, where the host matters", eager, ~long),
        *(row(name.removesuffix("model"), eager, names == name) for name in MODELS),
        row("All, fused attention", fused, every),
        row(
            "Baseline: the TDP for the simulated time",
            (eager[1] * float(hw.power.tdp), eager[1]),
            every,
        ),
    ]
    figure, panels = new_figure(1, 2)
    for panel, ours, theirs, unit in zip(
        panels, eager, (energy, time), ("energy (J)", "time (s)"), strict=True
    ):
        for name in MODELS:
            panel.loglog(theirs[names == name], ours[names == name], ".", label=name[:-5])
        panel.plot(*[[theirs.min(), theirs.max()]] * 2, color="grey", linewidth=0.8)
        panel.set(xlabel=f"measured {unit}", ylabel=f"simulated {unit}")
    panels[0].legend()
    publish(
        "forward_energy",
        "Energy of whole forward passes",
        figure,
        "Mean errors on EnergAIzer's H100 measurements, whose table is the command's argument. "
        "Nothing is fitted to them and no run is dropped.",
        markdown(("Runs", "Count", "Energy", "Time", "Power"), rows),
    )


if __name__ == "__main__":
    main()
