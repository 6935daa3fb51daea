"""Score the shipped fits on GEMMs whose tilings are stated, and ask what stepping the slots adds.

    python -m calibration.stated_tilings --tilings TABLE

It writes calibration/reports/stated_tilings.md.
"""

import argparse
import functools
from collections.abc import Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np

from calibration import sources
from calibration.reporting import markdown, percent, write_report
from diffperf.fit.calibrate import calibrate
from diffperf.fit.metrics import held_out, metrics
from diffperf.fit.validate import score
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import Hardware
from diffperf.kernels.gemm import TILE_COLUMNS, Gemm
from diffperf.measurements.table import Table
from diffperf.sim import pipeline
from diffperf.sim.relax import larger
from diffperf.sim.slots import Timing
from diffperf.simulation import evaluate, simulate

_MAPPING = [*TILE_COLUMNS, "stages", "warps"]
_LADDER = [
    ("TMA and wgmma, no pipeline", {"tile": (128, 128, 64), "stages": 1, "warps": 4}, 488.5),
    ("Specialised warps, multicast", {"tile": (128, 256, 64), "stages": 3, "warps": 12}, 799.1),
]
"""Steps 2 and 7 of github.com/pranjalssh/fast.cu (commit a1bb7b2), with their TFLOP/s at 8192^3."""


def largest_total(
    topology: pipeline.Topology, timings: Mapping[str, Timing], counts: pipeline.Counts, *_: Any
) -> Any:
    """In place of `pipeline.run`: the time if every engine could work without waiting."""
    totals: dict[str, Any] = {}
    phases = (topology.prologue, 1), (topology.loop, counts.steps), (topology.epilogue, 1)
    for phase, runs in phases:
        for slot in phase:
            totals[slot.engine] = totals.get(slot.engine, 0) + runs * timings[slot.name].hold
    return functools.reduce(larger, totals.values()) * counts.train * counts.waves


def _times(hardware: Hardware, table: Table) -> np.ndarray:
    """The rows' simulated times. It traces afresh, so that a patched `pipeline.run` is used."""
    ((_, work),) = table.workloads()
    return np.asarray(jax.jit(lambda hw: evaluate(work, hw, False).time)(hardware))


def _loss_of_pick(table: Table, predicted: np.ndarray) -> float:
    """How much slower than each shape's fastest tiling is the one that is predicted fastest."""
    shapes = np.stack([table.numbers(name) for name in ("m", "n", "k", "layout")], axis=1)
    labels, losses = np.unique(shapes, axis=0, return_inverse=True)[1].ravel(), []
    for label in np.unique(labels):
        time, guess = table.time[labels == label], predicted[labels == label]
        losses.append(time[guess == guess.min()].mean() / time.min() - 1)
    return float(np.mean(losses))


def _lines(gpu: str, table: Table) -> list[list[object]]:
    hardware, mask = load_hardware(gpu), held_out(table)
    training, test = table.take(~mask), table.take(mask)
    predictions = {
        "The engine": _times(hardware, test),
        "The tiling ignored": _times(hardware, Table(test.arrow.drop_columns(_MAPPING))),
        "A fitted roofline": score(hardware, test, training).roofline_time,
    }
    jax.clear_caches()
    with mock.patch.object(pipeline, "run", largest_total):
        predictions["The largest total"] = _times(hardware, test)
        refitted = calibrate(training, hardware, holdout=0).hardware
        predictions["The largest total, refitted"] = _times(refitted, test)
    jax.clear_caches()
    return [
        [
            gpu,
            name,
            len(test),
            percent(metrics(predicted, test.time).mape),
            percent(_loss_of_pick(test, predicted)),
        ]
        for name, predicted in predictions.items()
    ]


def _ladder() -> str:
    lines = []
    for name, mapping, measured in _LADDER:
        result = simulate(load_hardware("h100"), Gemm(8192, 8192, 8192, **mapping))  # type: ignore[arg-type]
        predicted = float(result.flops / result.time) / 1e12
        stated = ", ".join(f"{key}={value}" for key, value in mapping.items())
        lines.append([name, f"`{stated}`", f"{measured:.0f}", f"{predicted:.0f}"])
    return markdown(["Kernel", "Stated", "Measured TFLOP/s", "Predicted"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sources.add_tilings(parser)
    path = parser.parse_args().tilings
    ladder = _ladder()
    lines = [x for gpu in sources.TILED_GPUS for x in _lines(gpu, sources.tilings(path, gpu))]
    write_report(
        "stated_tilings",
        "GEMMs with stated tilings",
        "calibration.stated_tilings",
        "## Triton's template",
        "fp16 GEMMs at about 30 tilings each, from github.com/AlnisM/autoheuristic-datasets. "
        "Rows that share n and k are held out together. The last column is how much slower than a "
        "shape's fastest tiling is the one that is predicted to be fastest; ties share the pick. "
        '"The largest total" replaces the stepping of slots by the total of the busiest engine.',
        markdown(["GPU", "Model", "Held-out rows", "Mean error", "Loss of the pick"], lines),
        "## Handwritten H100 kernels",
        "bf16 at 8192^3, measured by github.com/pranjalssh/fast.cu. No fit has seen them.",
        ladder,
    )


if __name__ == "__main__":
    main()
