"""The Triton GEMM measurements. They may not be passed on, so recipes are given their path."""

import argparse
from pathlib import Path

from diffperf.measurements.readers import read_table
from diffperf.measurements.table import Table

TILED_GPUS = ("h100", "a100")


def add_tilings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tilings",
        type=Path,
        required=True,
        metavar="TABLE",
        help="Triton GEMMs with stated tilings: the mm data of "
        "github.com/AlnisM/autoheuristic-datasets (commit 3ed2bc4), as a diffperf table",
    )


def tilings(path: Path, gpu: str) -> Table:
    return read_table(path, gpu=gpu, need_time=True)
