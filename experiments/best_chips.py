"""The best chip in H100's area and power for prefill, for decode and for training.

    python -m experiments.best_chips

The free parameters and the limits are those of studies/serving.toml. Each design is saved
under out/, where `--hardware` can read it.
"""

import dataclasses
from typing import Any

import numpy as np

import diffperf as dp
from calibration.reporting import markdown
from diffperf.design.metrics import format_value
from diffperf.design.study import load_study
from diffperf.report.design import plot_areas
from diffperf.report.figures import new_figure
from experiments.common import STUDIES, out_path, publish

MODEL: dict[str, Any] = {"model": "llama-3-70b", "tp": 8}
WORKLOADS: dict[str, dict[str, Any]] = {
    "prefill": MODEL | {"phase": "prefill", "batch": 4, "context": 4096},
    "decode": MODEL | {"phase": "decode", "batch": 32, "context": 2048},
    "train": MODEL | {"phase": "train", "batch": 256, "context": 4096, "pp": 4, "dp": 8},
}


def main() -> None:
    study = load_study(STUDIES / "serving.toml")
    designs = {"h100": study.hardware}
    for name, table in WORKLOADS.items():
        one_phase = dataclasses.replace(study, workloads={name: table}, weights={name: 1})
        best = one_phase.optimize(rounds=40)
        designs[f"for {name}"] = best.hardware
        dp.save_hardware(best.hardware, out_path(f"best_for_{name}.toml"))

    speedups, cells = {}, {}
    for name, table in WORKLOADS.items():
        step = dp.llm(**table)
        results = [dp.simulate(design, step) for design in designs.values()]
        speedups[name] = [results[0].time / result.time for result in results]
        cells[name] = [
            f"{speedup:.2f}x" + ("" if result.fits else " (out of memory)")
            for speedup, result in zip(speedups[name], results, strict=True)
        ]

    figure, (top, bottom) = new_figure(2, 1, (8.5, 3))
    plot_areas(designs, top)
    for offset, (name, values) in zip((-0.27, 0, 0.27), speedups.items(), strict=True):
        bottom.bar(np.arange(len(designs)) + offset, values, 0.27, label=f"running {name}")
    bottom.set_xticks(range(len(designs)), list(designs))
    bottom.set_ylabel("speedup over H100")
    bottom.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)

    rows = [
        [path, *(format_value(path, float(design.get(path))) for design in designs.values())]
        for path in best.values
    ]
    rows += [[f"**Speedup of {name}**", *row] for name, row in cells.items()]
    title = "The best chip for Llama-3-70B in 814 mm² and 700 W"
    publish("best_chips", title, figure, markdown(["", *designs], rows))


if __name__ == "__main__":
    main()
