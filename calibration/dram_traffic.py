"""Score the DRAM bytes of GEMMs with stated tilings against a profiler's count.

    python -m calibration.dram_traffic FILE

It writes calibration/reports/dram_traffic.md.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import diffperf as dp
from calibration.reporting import markdown, percent, write_report

_SIZE = 8192
_TILINGS = {
    "sgemm_tiled_shared": ("fp32", (32, 32, 32)),
    "sgemm_1D_registertiling": ("fp32", (64, 64, 8)),
    "sgemm_2D_registertiling": ("fp32", (128, 128, 8)),
    "sgemm_vectorised": ("fp32", (128, 128, 8)),
    "sgemm_warptiling": ("fp32", (128, 128, 16)),
    "gemm_bf16_wgmma_tma_shapes": ("bf16", (128, 128, 64)),
    "gemm_bf16_pc_pipeline": ("bf16", (128, 128, 64)),
    "M4::matmulKernel4": ("bf16", (128, 128, 64)),
}
"""Each kernel's precision and tile, by its name in the profile."""
_RINGS = ("gemm_bf16_pc_pipeline", "M4::matmulKernel4")
"""Kernels whose last template argument is their number of stages. The others have one stage."""
_DRIFTS = np.linspace(0.1, 0.9, 17)
"""The values of `template.drift` that are tried."""


def _gemm(row: dict[str, str]) -> dp.Gemm:
    name, _, arguments = row["kernel"].rstrip(">").partition("<")
    dtype, tile = _TILINGS[name]
    return dp.Gemm(
        _SIZE,
        _SIZE,
        _SIZE,
        dtype,
        tile=tile,
        stages=int(arguments.split(",")[-1]) if name in _RINGS else 1,
        warps=int(row["launch__block_size"]) // 32,
        cache="cold",
    )


def _dram_bytes(hardware: dp.Hardware, gemms: list[dp.Gemm]) -> np.ndarray:
    return np.array([dp.simulate(hardware, gemm).counters["dram_bytes"] for gemm in gemms])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        type=Path,
        help="the Nsight Compute reports of github.com/HamzaElshafie/h100_gemm (commit 3788686), "
        "as a CSV with a row a kernel and a column a metric, in base units",
    )
    rows = list(csv.DictReader(parser.parse_args().file.read_text().splitlines()))
    gemms, h100 = [_gemm(row) for row in rows], dp.load_hardware("h100")
    measured = np.array(
        [float(row["dram__bytes_read.sum"]) + float(row["dram__bytes_write.sum"]) for row in rows]
    )
    predicted = _dram_bytes(h100, gemms)
    swept = np.array([_dram_bytes(h100.replace({"template.drift": x}), gemms) for x in _DRIFTS])
    errors = np.abs(swept / measured - 1)
    # Each kernel's bytes at the drift that suits the other kernels best.
    left_out = [
        swept[np.median(np.delete(errors, i, axis=1), axis=1).argmin(), i] for i in range(len(rows))
    ]
    models = {
        "The catalogue's H100": predicted,
        "`template.drift` fitted to the other kernels": np.array(left_out),
        "Each matrix moves once": np.array([float(gemm.demand().memory_bytes) for gemm in gemms]),
    }
    write_report(
        "dram_traffic",
        "DRAM traffic of handwritten GEMMs",
        "calibration.dram_traffic FILE",
        f"{len(rows)} kernels of {_SIZE}^3 on H100, from github.com/HamzaElshafie/h100_gemm. "
        "The catalogue's `template.drift` was chosen on these rows, so the second line is the "
        "held-out figure.",
        markdown(
            ["Model", "Median error"],
            [[name, percent(np.median(np.abs(x / measured - 1)))] for name, x in models.items()],
        ),
        markdown(
            ["Kernel", "Measured GB", "Predicted"],
            [
                [row["report"], f"{real / 1e9:.1f}", f"{guess / 1e9:.1f}"]
                for row, real, guess in zip(rows, measured, predicted, strict=True)
            ],
        ),
    )


if __name__ == "__main__":
    main()
