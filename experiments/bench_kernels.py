"""diffperf beside GenZ, mlsysim and aiconfigurator: error and speed on the same GEMMs.

    python -m experiments.bench_kernels

Each peer is installed in an environment of its own under out/peers on first use.
"""

import functools
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import diffperf as dp
from calibration.reporting import markdown, percent
from diffperf.fit.metrics import held_out, metrics
from diffperf.fit.rows import pick
from diffperf.measurements import bundled
from experiments.common import publish
from experiments.peers import GENZ, run_peer

ROWS = 2000
BATCH = 2**17
REPEATS = 9

# Each peer defines seconds(m, n, k). The best of three passes over the rows is its speed.
PEERS = {
    "GenZ 0.0.16": (GENZ, """
from GenZ.LLM_inference.utils import get_inference_system
from GenZ.operators import GEMM
from GenZ.unit import Unit
system, unit = get_inference_system("H100_GPU"), Unit()
def seconds(m, n, k):
    operator = GEMM(dim=["gemm", 1, n, m, k, 0, 0, 3], density=(1, 1, 1))
    return operator.get_roofline(system=system, unit=unit)["Latency (msec)"] / 1e3
"""),
    "mlsysim 0.3.0": ("mlsysim==0.3.0", """
from mlsysim import Engine, Hardware, ureg
from mlsysim.models.types import Workload
def seconds(m, n, k):
    work = Workload(name="gemm", architecture="gemm", inference_flops=2 * m * n * k * ureg.flop,
                    model_size=2 * (m * k + n * k + m * n) * ureg.byte)
    return Engine.solve(work, Hardware.Cloud.H100).latency.m_as("s")
"""),
    "aiconfigurator 0.12.0 (looks these rows up)": ("aiconfigurator==0.12.0", """
from aiconfigurator_core.sdk.common import GEMMQuantMode
from aiconfigurator_core.sdk.operations import GEMM
from aiconfigurator_core.sdk.perf_database import get_database
database = get_database("h100_sxm", "trtllm", "1.3.0rc20")
def seconds(m, n, k):
    return float(GEMM("gemm", 1.0, n, k, GEMMQuantMode.bfloat16)._engine_query(database, x=m)) / 1e3
"""),
}  # fmt: skip
_TIMING = """
import time
passes = []
for _ in range(3):
    start = time.perf_counter()
    times = [seconds(*shape) for shape in inputs]
    passes.append(time.perf_counter() - start)
result = {"times": times, "rate": len(inputs) / min(passes)}
"""


def best_times(*calls: Callable[[], Any]) -> np.ndarray:
    """The least time of each call. They take turns, so that they meet the same machine."""
    best = np.full(len(calls), np.inf)
    for _ in range(REPEATS):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            jax.block_until_ready(call())
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def measure_diffperf(work: dp.Gemm) -> tuple[float, list[list[str]]]:
    """Its GEMMs per second, and lines about what its cost does and does not depend on."""
    h100, b200 = dp.load_hardware("h100"), dp.load_hardware("b200")
    traces: list[None] = []

    @jax.jit
    def forward(hardware: dp.Hardware, gemms: dp.Gemm) -> jax.Array:
        traces.append(None)
        return dp.simulate(hardware, gemms).time

    both = jax.jit(jax.value_and_grad(lambda hw, gemms: dp.simulate(hw, gemms).time.sum()))
    batch = jax.device_put(pick(work, np.arange(BATCH) % ROWS))
    tiny, huge = (jax.device_put(dp.Gemm(np.full(BATCH, size), size, size)) for size in (16, 2**20))
    start = time.perf_counter()
    forward(h100, batch).block_until_ready()
    compiling = time.perf_counter() - start
    plain, whole, gradient, small, large, _, helping = best_times(
        lambda: forward(h100, batch),
        lambda: dp.simulate(h100, batch),
        lambda: both(h100, batch),
        lambda: forward(h100, tiny),
        lambda: forward(h100, huge),
        lambda: forward(b200.replace({"sm.count": 200}), batch),
        lambda: (
            subprocess.run(
                [sys.executable, "-m", "diffperf", "--help"], check=True, capture_output=True
            ).returncode
        ),
    )
    return BATCH / plain, [
        [
            "Value and gradient in every hardware leaf, over the forward cost",
            f"{gradient / plain:.2f}",
        ],
        ["The whole result (stalls, energy, mapping), over time alone", f"{whole / plain:.2f}"],
        ["Sizes of 2^20, over sizes of 16", f"{large / small:.2f}"],
        ["Compilations, over three sets of sizes and two GPUs", str(len(traces))],
        ["First call, with compilation", f"{compiling:.1f} s"],
        ["`diffperf --help`", f"{helping:.2f} s"],
    ]


def stage_shares(work: dp.Gemm) -> list[list[str]]:
    """Each stage's share of the time of a whole result. `jax.jit` drops what is not returned, so
    a stage costs the time that returning its output adds."""
    stages = {
        "Cache misses, and ranking the library's 19 tilings": lambda r: r.mapping["tile_n"],
        "Stepping the chosen tiling, the cast before it, and the power limit": lambda r: r.time,
        "Stalls, from the critical path": lambda r: (r.time, r.stalls),
        "Energy and the other counters": lambda r: r,
    }
    h100, batch = dp.load_hardware("h100"), jax.device_put(pick(work, np.arange(BATCH) % ROWS))
    runs = [jax.jit(lambda *given, f=f: f(dp.simulate(*given))) for f in stages.values()]
    times = best_times(*(functools.partial(run, h100, batch) for run in runs))
    shares = np.diff(times, prepend=0) / times[-1]
    return [[name, f"{share:.0%}"] for name, share in zip(stages, shares, strict=True)]


def roofline(shapes: np.ndarray) -> dict[str, Any]:
    """The longer of a GEMM's FLOPs and its bytes at the datasheet's rates, in NumPy."""
    h100 = dp.load_hardware("h100")
    peak, bandwidth = float(h100.peak("bf16")), float(h100.dram.bandwidth)
    m, n, k = np.ascontiguousarray(shapes[np.arange(BATCH) % ROWS].T, np.float32)

    def times() -> np.ndarray:
        return np.maximum(m * n * k * (2 / peak), (m * k + n * k + m * n) * (2 / bandwidth))

    return {"times": times()[:ROWS], "rate": BATCH / best_times(times)[0]}


def main() -> None:
    table = bundled.load("h100")
    table = table.take(table.families()["gemm_bf16"])
    rows = np.random.default_rng(0).choice(np.flatnonzero(held_out(table)), ROWS, replace=False)
    table = table.take(rows)
    ((_, work),) = table.workloads()
    assert isinstance(work, dp.Gemm)
    shapes = np.stack([work.m, work.n, work.k], axis=1).astype(int)

    rate, costs = measure_diffperf(work)
    runs: dict[str, Any] = {"diffperf": {"times": dp.predict(table).time, "rate": rate}}
    runs["A roofline in NumPy"] = roofline(shapes)
    runs |= {name: run_peer(needs, code + _TIMING, shapes) for name, (needs, code) in PEERS.items()}

    figure, lines = Figure(figsize=(7, 4), layout="constrained"), []
    axes = figure.subplots()
    for name, run in runs.items():
        figures = metrics(np.array(run["times"]), table.time)
        lines.append(
            [
                name,
                percent(figures.mape),
                f"{figures.pearson_r:.4f}",
                f"{run['rate']:,.0f}",
                f"{rate / run['rate']:,.{0 if rate >= run['rate'] else 4}f}",
            ]
        )
        axes.scatter(run["rate"], 100 * figures.mape, label=name)
    axes.set(xscale="log", xlabel="GEMMs per second", ylabel="Mean error (%)")
    axes.legend()
    publish(
        "bench_kernels",
        "Kernel speed and error beside other models",
        figure,
        f"{ROWS:,} held-out H100 bf16 GEMMs, on two CPU cores. diffperf and the roofline run "
        f"them repeated to a batch of {BATCH:,}, diffperf under `jax.jit`; the peers are called "
        "row by row. Speeds vary between runs, so compare only within one.",
        markdown(
            ["Model", "Mean error", "r", "GEMMs per second", "diffperf's speed over it"], lines
        ),
        markdown(["diffperf's cost", "Measured"], costs),
        markdown(["Stage", "Share of a whole result's time"], stage_shares(work)),
    )


if __name__ == "__main__":
    main()
