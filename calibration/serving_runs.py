"""The measured serving runs of both sources, in groups that are held out together."""

import csv
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import diffperf as dp
from calibration.build_serving import SERVING
from calibration.wheel import open_wheel
from diffperf.measurements.table import Table
from diffperf.models.footprint import sequence_flops

GPUS = ("h100", "h200", "b200")
_CONFIGS = tempfile.TemporaryDirectory()


def _config(name: str) -> str:
    """A built-in model's name, or for a hub name the path of its config from the wheel."""
    if "/" not in name:
        return name
    path = Path(_CONFIGS.name, name.replace("/", "--") + "_config.json")
    if not path.exists():
        with open_wheel() as wheel:
            path.write_bytes(wheel.read(f"aiconfigurator_core/model_configs/{path.name}"))
    return str(path)


def _grouped(row: dict[str, Any]) -> dict[str, Any]:
    """A run with its hold-out group, which is the same for repeats in either source."""
    gpus = int(row["tp"]) * int(row.get("dp") or 1)
    keys = (row[name] for name in ("model", "gpu", "input_tokens", "output_tokens"))
    return row | {
        "group": ":".join(map(str, (*keys, gpus))),
        "name": row["model"],
        "model": _config(row["model"]),
    }


def possible(table: Table, hardware: dp.Hardware) -> np.ndarray:
    """Whether the tensor cores could compute a run's prompts in its time. If they could not, the
    server found them in its prefix cache."""
    ((_, steps),) = table.workloads()
    request_time = table.numbers("ttft_ms") * 1e-3 + table.time * table.numbers("output_tokens")
    rates = np.array(hardware.rates()) * float(hardware.sm.count * hardware.sm.clock)
    least = [
        x.traffic.concurrency
        * sequence_flops(x.replace(phase="prefill"))
        / (x.gpus * (rates[int(x.peak_code)] or rates.max()))
        for x in steps.rows()  # type: ignore[attr-defined]
    ]
    return np.array(least) <= request_time


def tables(inferencemax: Path | None = None, built_in: bool = False) -> dict[str, Table]:
    """Each GPU's runs: the bundled ones, and those of an InferenceMAX file if it is given.

    With `built_in`, bundled runs whose model is not built in are left out.
    """
    rows = [
        row for row in pq.read_table(SERVING).to_pylist() if not (built_in and "/" in row["model"])
    ]
    if inferencemax:
        rows += csv.DictReader(inferencemax.read_text().splitlines())
    text = [
        {name: None if x in (None, "") else str(x) for name, x in _grouped(row).items()}
        for row in rows
    ]
    return {
        gpu: dp.read_table([x for x in text if x["gpu"] == gpu], need_time=True) for gpu in GPUS
    }
