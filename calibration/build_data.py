"""Build the bundled tables from NVIDIA's measurements.

    python -m calibration.build_data [--wheel FILE]

It writes diffperf/measurements/data/GPU.parquet, and counts every row that it leaves out in
calibration/reports/data.md.
"""

import argparse
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from calibration.reporting import markdown, write_report
from calibration.wheel import REQUIREMENT, open_wheel, raw_rows
from diffperf.files import atomic_path
from diffperf.hardware.files import load_hardware
from diffperf.measurements import bundled
from diffperf.measurements.physics import least_time
from diffperf.measurements.readers.aiconfigurator import convert
from diffperf.measurements.table import Table

MAX_HEAD_DIM = 256
_KEPT_BITS = 12
"""The bits kept of a reading's mantissa. That moves it by 0.012% at most, and halves the files."""
_READINGS = ("time_us", "power_w")


class Source(NamedTuple):
    """One table in the wheel."""

    file: str
    dtypes: tuple[str, ...] = ()
    """The formats of the weights that are taken from it; all, if empty."""
    part: str = "default"
    """The part of the bundled rows that it goes to, as `bundled.load` names it."""


def _attention(stack: str, part: str = "default") -> list[Source]:
    return [
        Source(f"attention/{stack}/{phase}_attention", (), part)
        for phase in ("context", "generation")
    ]


# GPUs that borrow a fit get the basic tables. H100, H200 and B200 get the next two lists.
_BASIC = [Source("gemm/trtllm/1.3.0rc20/gemm", ("bf16",)), *_attention("vllm/0.24.0")]
_FITTED = [
    *_BASIC,
    Source("gemm/vllm/0.24.0/gemm", ("fp8", "fp4")),
    Source("quantize/vllm/0.24.0/scale_matrix"),
    Source("moe/trtllm/1.3.0rc20/moe", ("bf16", "fp8")),
    Source("comm/nccl/2.29.2/nccl"),
    Source("comm/vllm/0.24.0/custom_allreduce"),
    Source("mla_bmm/trtllm/1.3.0rc20/mla_bmm", ("bf16",), "off_grid"),
    Source("encoder_attention/vllm/0.24.0/encoder_attention", (), "off_grid"),
]
_LAYERS = [
    Source("gemm/sglang/0.5.14/gemm", ("fp8_block",), "layers"),
    Source("moe/trtllm/1.3.0rc20/moe", ("fp8_block", "mxfp4"), "layers"),
    Source("moe/vllm/0.24.0/moe", ("int4",), "layers"),  # TRT-LLM's table has none.
    Source("mla/trtllm/1.3.0rc20/context_mla", (), "layers"),
    Source("mla/trtllm/1.3.0rc20/generation_mla", (), "layers"),
    Source("linear_attention/vllm/0.24.0/gdn", (), "layers"),
]


def _deepep(version: str) -> list[Source]:
    files = (f"comm/sglang/{version}/wideep_deepep_{mode}" for mode in ("normal", "ll"))
    return [Source(file, (), "layers") for file in files]


SOURCES = {
    "a100": ("a100_sxm", [
        Source("gemm/trtllm/1.0.0/gemm", ("bf16",)),
        *_attention("vllm/0.14.0"),
        Source("moe/trtllm/1.0.0/moe", ("bf16",)),
        Source("comm/nccl/2.27.3/nccl"),
        Source("mla_bmm/trtllm/1.0.0/mla_bmm", ("bf16",), "off_grid"),
        Source("gemm/trtllm/1.0.0/gemm", ("int4",), "layers"),
    ]),
    # Only the older DeepEP tables go beyond one node, and H200's are copies of H100's.
    "h100": ("h100_sxm", [*_FITTED, *_LAYERS, *_deepep("0.5.12"), *_deepep("0.5.6.post2")]),
    "h200": ("h200_sxm", [*_FITTED, *_LAYERS, *_deepep("0.5.12")]),
    "b200": ("b200_sxm", [
        *_FITTED, *_attention("vllm/0.22.0", "power"), *_LAYERS, *_deepep("0.5.12"),
    ]),
    "gb200": ("gb200", _BASIC),
    "gb300": ("gb300", _BASIC),
    "l40s": ("l40s", _BASIC),
    "rtx-pro-6000": ("rtx_pro_6000_server", _BASIC),
}  # fmt: skip
"""Each GPU's folder in the wheel, and the tables that are taken from it."""


def read(wheel: zipfile.ZipFile, folder: str, file: str) -> Table:
    return convert(raw_rows(wheel, folder, file))


def _in_formats(arrow: pa.Table, source: Source) -> pa.Table:
    """The rows whose weights are stored in one of the source's `dtypes`.

    Narrower weights under fp8 inputs are left out: `calibration.mixed_formats` is their test.
    """
    if not source.dtypes:
        return arrow
    stored = arrow["dtype"]
    if "weights_dtype" in arrow.column_names:
        arrow = arrow.filter(pc.field("weights_dtype").is_null() | (pc.field("dtype") == "bf16"))
        stored = pc.coalesce(arrow["weights_dtype"], arrow["dtype"])
    return arrow.filter(pc.is_in(stored, pa.array(source.dtypes)))


def _medians(arrow: pa.Table) -> pa.Table:
    """One row for each distinct shape, in sorted order, with the median of its readings."""
    readings = [name for name in _READINGS if name in arrow.column_names]
    keys = [name for name in arrow.column_names if name not in readings]
    groups = arrow.group_by(keys, use_threads=False).aggregate(
        [(name, "list") for name in readings]
    )
    groups = groups.sort_by([(name, "ascending") for name in reversed(keys)])
    for name in readings:
        medians = [np.median(np.array(each, float)) for each in groups[f"{name}_list"].to_pylist()]
        mantissa, exponent = np.frexp(medians)
        rounded = np.ldexp(np.round(mantissa * 2 ** (_KEPT_BITS + 1)), exponent - _KEPT_BITS - 1)
        groups = groups.drop_columns(f"{name}_list").append_column(
            name, pa.array(rounded, pa.float32())
        )
    return groups


def build(wheel: zipfile.ZipFile, gpu: str) -> tuple[pa.Table, list[list[Any]], list[list[Any]]]:
    """One GPU's table, how many rows of each source each rule removed, and the reader's notes."""
    folder, sources = SOURCES[gpu]
    hardware = load_hardware(gpu, fitted=False)
    tables, counts, notes = [], [], []
    for source in sources:
        table = read(wheel, folder, source.file)
        notes += [[gpu, source.file, note] for note in table.notes if not source.dtypes]
        arrow = _in_formats(table.arrow.drop_columns(["gpu", "kernel_source"]), source)
        if "head_dim" in arrow.column_names:
            arrow = arrow.filter(pc.field("head_dim") <= MAX_HEAD_DIM)
        # The runs that read power repeat the kernel for up to a second. The others are bursts.
        arrow = arrow.select([name for name in arrow.column_names if name != "clock"])
        if source.part == "power":
            arrow = arrow.append_column("clock", pa.repeat("sustained", len(arrow)))
        elif "power_w" in arrow.column_names:
            arrow = arrow.drop_columns("power_w")
        possible = Table(arrow).time >= least_time(Table(arrow), hardware)
        kept = _medians(arrow.filter(possible))
        tables.append(kept.append_column("part", pa.repeat(source.part, len(kept))))
        counts.append(
            [
                gpu,
                source.file,
                source.part,
                len(arrow),
                (~possible).sum(),
                possible.sum() - len(kept),
                len(kept),
            ]
        )
    return pa.concat_tables(tables, promote_options="permissive"), counts, notes


def _write(arrow: pa.Table, path: Path) -> None:
    readings = [name for name in _READINGS if name in arrow.column_names]
    credit = f"Measured by NVIDIA; from {REQUIREMENT}, Apache-2.0. See NOTICE."
    with atomic_path(path) as scratch:
        pq.write_table(
            arrow.replace_schema_metadata({"format_version": "1", "source": credit}),
            scratch,
            compression="zstd",
            compression_level=19,
            use_dictionary=[name for name in arrow.column_names if name not in readings],
            use_byte_stream_split=readings,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", help=f"a copy of {REQUIREMENT}; by default it is downloaded")
    wheel = open_wheel(parser.parse_args().wheel)
    counts, notes = [], []
    for gpu in bundled.GPUS:
        arrow, rows, skipped = build(wheel, gpu)
        _write(arrow, bundled.DATA / f"{gpu}.parquet")
        counts += rows
        notes += skipped
    header = ["GPU", "Table", "Part", "Selected", "Faster than physics", "Repeats merged", "Kept"]
    write_report(
        "data",
        "Bundled rows",
        "calibration.build_data",
        f"Selected rows have the chosen precisions and a head_dim of at most {MAX_HEAD_DIM}. "
        "A row is faster than physics if it beats peak compute at the maximum clock, DRAM "
        "bandwidth on the bytes that do not fit in L2, or link bandwidth. Repeats of a shape "
        "become their median.",
        markdown(header, counts),
        "## Rows that the reader left out before that",
        markdown(["GPU", "Table", "Rows"], notes),
    )


if __name__ == "__main__":
    main()
