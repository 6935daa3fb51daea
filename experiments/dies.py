"""One die against two and four.

    python -m experiments.dies

Each die is an H100, with its SMs, L2 and HBM. The package is compared with one H100, and with
the same resources on a single die that no reticle could print.
"""

from typing import Any

import numpy as np

import diffperf as dp
from calibration.reporting import markdown
from diffperf.design.coupling import consequences
from diffperf.hardware.area import MM2
from diffperf.report.figures import new_figure
from experiments.common import publish

COPIES = (1, 2, 4)
BANDWIDTHS = 10e12 * 2.0 ** np.arange(-4, 2.1, 0.5)
B200_LINK = int(np.argmin(abs(BANDWIDTHS - 10e12)))
PER_DIE = ("sm.count", "l2.capacity", "l2.bandwidth", "dram.stacks")
VARIANTS = ("split", "monolithic", "split, in 700 W")


def packages() -> dp.Hardware:
    """Designs along three axes: variant, copies of H100, and die-to-die bandwidth."""
    hw = dp.load_hardware("h100")
    copies = np.array(COPIES)[:, None]
    changes: dict[str, Any] = {path: hw.get(path) * copies for path in PER_DIE} | {
        "package.dies": np.stack([copies, 1 + 0 * copies, copies]),
        "power.tdp": hw.power.tdp * np.stack([copies, copies, 1 + 0 * copies]),
        "package.die_bandwidth": BANDWIDTHS,
    }
    return hw.replace(consequences(hw, changes))


def main() -> None:
    designs = packages()
    steps = {
        "prefill": dp.llm("llama-3-8b", "prefill", batch=4, context=4096),
        "decode": dp.llm("llama-3-8b", "decode", batch=64, context=4096),
    }
    figure, panels = new_figure(1, 2, sharey=True)
    speedups = {}
    for panel, (name, step) in zip(panels, steps.items(), strict=True):
        time = np.asarray(dp.simulate(designs, step).time)
        speedups[name] = time[0, 0, B200_LINK] / time
        for i, copies in list(enumerate(COPIES))[1:]:
            for curve, variant, style in zip(
                speedups[name], VARIANTS, ("-", ":", "--"), strict=True
            ):
                label = f"{copies} x H100, {variant}"
                panel.semilogx(BANDWIDTHS / 1e12, curve[i], f"C{i - 1}{style}", label=label)
        panel.set(title=f"Llama-3-8B {name}", xlabel="die-to-die bandwidth (TB/s)", ylim=0)
    panels[0].set_ylabel("speedup over one H100")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)

    silicon = dp.area(designs)
    rows = [
        [
            copies,
            variant,
            f"{silicon.per_die[v, i, B200_LINK] / MM2:.0f}",
            "yes" if silicon.fits_reticle[v, i, B200_LINK] else "no",
            *(f"{speedup[v, i, B200_LINK]:.2f}x" for speedup in speedups.values()),
        ]
        for i, copies in enumerate(COPIES)
        for v, variant in enumerate(VARIANTS[: 1 if copies == 1 else None])
    ]
    header = ["H100s", "Package", "mm² a die", "Fits the reticle", "Prefill", "Decode"]
    note = "Speedup of Llama-3-8B over one H100, with 10 TB/s between dies and 700 W for each H100."
    publish("dies", "One die against two and four", figure, note, markdown(header, rows))


if __name__ == "__main__":
    main()
