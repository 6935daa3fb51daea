"""The size of a sweep's page, and the time and memory that writing it takes.

    python -m experiments.bench_page

No design is simulated. The rows have the columns of studies/decode_sweep.toml, with random values
and figures from a roofline. Each page is written by a new process.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import diffperf as dp
from calibration.reporting import markdown
from diffperf.design.sweep import Sweep
from experiments.common import out_path

AXES: dict[str, Any] = {
    "sm.count": (64, 192),
    "sm.clock": (1.2e9, 2.4e9),
    "sm.tensor_rate": (2048.0, 8192.0),
    "sm.shared_capacity": (1.3e5, 4e5),
    "l2.capacity": (2e7, 1.3e8),
    "l2.bandwidth": (2048.0, 8192.0),
    "dram.stacks": (2, 8),
    "link.bandwidth": (2e11, 9e11),
}
_GROUP = 2**18


def synthetic_rows(first: int, count: int) -> pa.Table:
    """Rows in the form of a sweep's. They stand for no GPU."""
    random = np.random.default_rng(first)
    x = {
        name: (random.integers if isinstance(low, int) else random.uniform)(low, high + 1, count)
        for name, (low, high) in AXES.items()
    }
    stacks, cycles = x["dram.stacks"], x["sm.count"] * x["sm.clock"]
    stalls = {
        "tensor": 3e12 / (cycles * x["sm.tensor_rate"]),
        "dram": 2e10 / (stacks * 6.7e11),
        "l2": 3e10 / (x["l2.bandwidth"] * x["sm.clock"]),
        "link": 1.5e9 / x["link.bandwidth"],
    }
    seconds = sum(stalls.values())
    area = x["sm.count"] * (2.5 + x["sm.tensor_rate"] / 8e3) + x["l2.capacity"] / 5e5 + 16 * stacks
    watts, edge = 100 + 1.6e-9 * cycles + 25 * stacks, (14 * stacks + 20) / (3.4 * area**0.5)
    figures: dict[str, Any] = {
        "dram.bandwidth": stacks * 6.7e11,
        "dram.capacity": stacks * 2.0**34,
        "time_s": seconds,
        "energy_j": watts * seconds,
        "power_w": watts,
        "area_mm2": area,
        "die_area_mm2": area,
        "memory_bytes": np.full(count, 2e10),
        "shoreline_fraction": edge,
        "cost_usd": 0.6 * area + 320 * stacks + 600,
    }
    return pa.table(
        {"row": np.arange(first, first + count), **x}
        | {name: values.astype(np.float32) for name, values in figures.items()}
        | {"fits": np.ones(count, bool), "fits_reticle": area <= 858, "fits_shoreline": edge <= 1}
        | {"bottleneck": pa.array(stalls).take(np.argmax(list(stalls.values()), axis=0))}
    )


def write_rows(path: Path, count: int) -> None:
    with pq.ParquetWriter(path, synthetic_rows(0, 1).schema, use_dictionary=False) as writer:
        for first in range(0, count, _GROUP):
            writer.write_table(synthetic_rows(first, min(_GROUP, count - first)))


def write_page(rows: Path, count: int) -> list[str]:
    swept, save = Sweep(rows, count, 0, tuple(AXES), dp.load_hardware("h100")), dp.save_page
    start, before = time.perf_counter(), time.process_time()
    save(swept, page := out_path(f"bench_page_{count}.html"))
    seconds = time.perf_counter() - start, time.process_time() - before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    size = f"{page.stat().st_size / 1e6:.1f} MB"
    return [f"{count:,}", size, *(f"{x:.1f} s" for x in seconds), f"{peak:.0f} MiB"]


def main() -> None:
    lines, rows = [], out_path("bench_page.parquet")
    for count in (10**6, 10**7):
        write_rows(rows, count)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            lines.append(pool.submit(write_page, rows, count).result())
    rows.unlink()
    print(markdown(["Designs", "Page", "Time", "CPU time", "Peak memory"], lines))


if __name__ == "__main__":
    main()
