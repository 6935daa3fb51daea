"""Score DeepSeek's whole attention blocks on H100, as the sum of the kernels that a model lists.

    python -m calibration.blocks

It writes calibration/reports/blocks.md.
"""

import itertools
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import diffperf as dp
from calibration.reporting import markdown, percent, write_report
from calibration.wheel import open_wheel, raw_rows
from diffperf.models.parts import Batch, Sequences

_HIDDEN, _HEADS, _QUERY_RANK = 7168, 128, 1536
_BLOCKS = {
    "mla": dp.layers.LatentAttention(_HEADS, _QUERY_RANK),
    "dsa": dp.layers.LatentAttention(_HEADS, _QUERY_RANK, top_k=2048, index_heads=64),
}
"""Those of DeepSeek-V3 and V3.2, by the prefix of aiconfigurator's tables."""
_TABLES = (
    ("mla", "trtllm/1.3.0rc20", "mla"),
    ("mla", "vllm/0.24.0", "mla"),
    ("sparse_attention", "sglang/0.5.14", "dsa"),
    ("sparse_attention", "trtllm/1.3.0rc20", "dsa"),
    ("sparse_attention", "vllm/0.24.0", "dsa"),
)
_PHASES = {"decode": "generation", "prefill": "context"}
_LONG = {"decode": 0.5e-3, "prefill": 5e-3}
"""A block that is predicted to take more seconds than this is long beside its fixed costs."""


def _read(wheel: zipfile.ZipFile, file: str) -> pa.Table:
    rows = raw_rows(wheel, "h100_sxm", f"{file}_module")
    return rows.filter(pc.starts_with(rows["model"].cast(pa.string()), "deepseek-ai/"))


def _times(rows: pa.Table, block: dp.layers.LatentAttention, phase: str) -> Iterator[np.ndarray]:
    """For each pair of precisions, [3, row]: the measured, simulated and roofline's seconds."""
    h100, model = dp.load_hardware("h100"), dp.layers.Model(_HIDDEN, 1, [[block]])
    for dtype, kv_dtype in itertools.product(("bfloat16", "fp8_block"), ("bfloat16", "fp8")):
        own = (pc.field("gemm_type") == dtype) & (pc.field("kv_cache_dtype") == kv_dtype)
        if not len(chosen := rows.filter(own)):
            continue
        names = ("batch_size", "isl", "step", "num_heads", "latency")
        count, new, cached, heads, ms = (np.array(chosen[x], np.float32) for x in names)
        rank = dp.llm(model, phase=phase, dtype=dtype, kv_dtype=kv_dtype).rank()
        batch = Batch.of(Sequences(count, new, new + cached))
        parts = block.parts(_HIDDEN, _HEADS / heads, rank.decoding)
        kernels: list[Any] = [op.work for part in parts for op in part.forward(rank, batch)]
        simulated = np.sum([dp.simulate(h100, x).time for x in kernels], axis=0)
        roofline = np.sum([dp.roofline(h100, x).time for x in kernels], axis=0)
        yield np.array([ms * 1e-3, simulated, roofline])


def main() -> None:
    wheel, lines = open_wheel(), []
    for (folder, stack, kind), phase in itertools.product(_TABLES, _PHASES):
        rows = _read(wheel, f"{folder}/{stack}/{kind}_{_PHASES[phase]}")
        measured, simulated, roofline = np.hstack(list(_times(rows, _BLOCKS[kind], phase)))
        ratios, long = simulated / measured, simulated > _LONG[phase]
        lines.append(
            [
                "sparse" if _BLOCKS[kind].top_k else "latent",
                stack.replace("/", " "),
                phase,
                len(ratios),
                *(percent(np.abs(x / measured - 1).mean()) for x in (simulated, roofline)),
                *(f"{np.median(ratios[x]):.2f}" for x in (~long, long)),
            ]
        )
    header = ["Attention", "Stack", "Phase", "Rows", "Mean error", "Datasheet roofline"]
    write_report(
        "blocks",
        "Whole attention blocks",
        "calibration.blocks",
        "NVIDIA's times of DeepSeek-V3's and V3.2's attention on H100, with the projections and "
        "the indexer. No value is fitted to these rows, nor to any row of sparse attention. The "
        "last two columns are the median of predicted over measured time. A block is long if it "
        "is predicted to take over 0.5 ms in decode, or 5 ms in prefill.",
        markdown([*header, "Short blocks", "Long blocks"], lines),
    )


if __name__ == "__main__":
    main()
