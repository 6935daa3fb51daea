"""The Amdahl model's conclusion, tested on a mix of AI kernels and ordinary CUDA kernels.

    python -m experiments.specialised_mix TABLE

Each design has H100's area, memory and power limit. Tensor cores take a share x of the SMs' area,
and the rest buys SMs. The scalable work is HeCBench's kernels, which use no tensor core. The other
work is a prefill layer of Llama-3-8B, which runs in bf16 on the tensor cores or in fp32 on the CUDA
cores, whichever is faster. S is the scalable work's share of the time with no tensor cores.
"""

import argparse
from pathlib import Path

import numpy as np

import diffperf as dp
from calibration.reporting import markdown
from diffperf.design.profiles import read_profile
from diffperf.report.figures import new_figure
from experiments.common import publish

RATES = np.concatenate([[1], np.geomspace(32, 2**17, 73)])
"""Tensor FLOP a cycle in each SM. The first stands for none."""
FRACTIONS = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 0.997, 0.999])
_SM_BLOCKS = ("control", "registers", "shared", "vector", "tensor")
_TOKENS = 4096


def designs(hw: dp.Hardware) -> dp.Hardware:
    """For each tensor rate, as many SMs as fit in the GPU's area, which is linear in them."""
    rate = {"sm.tensor_rate": RATES[:, None]}
    one, two = (dp.area(hw.replace(rate | {"sm.count": count})).total for count in (1, 2))
    return hw.replace(rate | {"sm.count": 1 + (dp.area(hw).total - one) / (two - one)})


def layer_time(chips: dp.Hardware, dtype: str) -> np.ndarray:
    n, k = np.array([6144, 4096, 28672, 4096]), np.array([4096, 4096, 4096, 14336])
    kernels = (
        dp.Gemm(_TOKENS, n, k, dtype),
        dp.Attention(1, _TOKENS, _TOKENS, 32, 128, dtype, kv_heads=8),
    )
    return np.sum([dp.simulate(chips, x.in_model()).time.sum(axis=1) for x in kernels], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the table that calibration.profiles takes")
    hw = dp.load_hardware("h100")
    chips = designs(hw)
    blocks = dp.area(chips).blocks
    general = sum((np.ravel(blocks[name]) for name in _SM_BLOCKS[:-1]), np.zeros(1))
    tensor = np.ravel(blocks["tensor"])
    shares = tensor / (general + tensor)
    ratio = float(RATES[-1] / tensor[-1] / (hw.sm.fp32_rate / general[-1]))

    kernels = read_profile(str(parser.parse_args().table), hw, {"gpu": "h100"})
    each = np.asarray(dp.simulate(chips, kernels).time)
    scalable = (each / each[0]).mean(axis=1)
    layer = np.minimum(layer_time(chips, "bf16"), layer_time(chips, "fp32"))
    times = FRACTIONS[:, None] * scalable + (1 - FRACTIONS[:, None]) * layer / layer[0]
    best, speedup = shares[times.argmin(axis=1)], 1 / times.min(axis=1)
    theory = np.asarray(dp.amdahl.optimal_allocation(FRACTIONS, ratio))
    promised = np.asarray(dp.amdahl.optimal_speedup(FRACTIONS, ratio))

    figure, (left, right) = new_figure(1, 2)
    left.plot(shares, scalable, label="HeCBench")
    left.plot(shares, 1 / (1 - shares), "k:", label="as the closed form assumes")
    left.plot(shares, layer / layer[0], label="prefill layer")
    left.plot(shares, 1 / (1 + (ratio - 1) * shares), "k--", label="as the closed form assumes")
    left.set(xlabel="tensor cores' share x", ylabel="time, over that at x = 0", yscale="log")
    right.plot(FRACTIONS, theory, "k", label=f"closed form, R = {ratio:.0f}")
    right.plot(FRACTIONS, best, "o-", label="simulator")
    right.set(xlabel="scalable fraction S", ylabel="best allocation x*")
    for panel in (left, right):
        panel.legend(frameon=False)

    own = dp.area(hw).blocks
    half = np.argmin(abs(shares - 0.5))
    publish(
        "specialised_mix",
        "Specialisation on a mix of AI kernels and HeCBench",
        figure,
        f"The scalable work is {each.shape[1]} kernels, profiled on H100 by "
        "github.com/scientific-computing-user/gpuFLOPBench, with equal weights. The area model "
        f"gives R = {ratio:.0f}, so the closed form's threshold is S = "
        f"{float(dp.amdahl.critical_fraction(ratio)):.3f}. H100's own x is "
        f"{float(own['tensor'] / sum(own[name] for name in _SM_BLOCKS)):.2f}.",
        f"At x = {shares[half]:.2f}, HeCBench takes {scalable[half]:.2f} times as long as at "
        f"x = 0, where the closed form assumes {1 / (1 - shares[half]):.2f}. The layer is "
        f"{layer[0] / layer[half]:.1f} times as fast, where it assumes "
        f"{1 + (ratio - 1) * shares[half]:.1f}.",
        markdown(
            ["S", "x*", "x*, simulated", "Speedup", "Speedup, simulated"],
            [
                [f"{x:.3f}" for x in row]
                for row in zip(FRACTIONS, theory, best, promised, speedup, strict=True)
            ],
        ),
    )


if __name__ == "__main__":
    main()
