"""The output of nccl-tests, the CUTLASS profiler and aiconfigurator's collectors."""

import csv
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import diffperf as dp

FILES = Path(__file__).with_name("files")
LOG = (FILES / "nccl.log").read_text()
UNNAMED = re.sub(r"# Collective test.*\n", "", LOG)
ROWS = [
    ("all_reduce", 1024, 4, 2, 25.0),
    ("all_reduce", 2**30, 4, 2, 20000.0),
    ("all_to_all", 2**20, 2, 2, 16.0),
]
INFO = "node1:101:133 [0] NCCL INFO Channel 00/0 : 1[1] -> 2[0] [send] via NET/IB/0\n"


def cells(table, *names):
    return [tuple(row[name] for name in names) for row in table.arrow.to_pylist()]


def collectives(table):
    return cells(table, "op", "bytes", "gpus", "gpus_per_node", "time_us")


def tagged(text):
    return "".join(f"[1,0]<stdout>:{line}" for line in text.splitlines(keepends=True))


@pytest.fixture
def read_log(tmp_path):
    def read(text, name="job.out", **options):
        (tmp_path / name).write_text(text)
        return dp.read_table(tmp_path / name, **options)

    return read


LOGS = {
    "plain": LOG,
    "no names": UNNAMED,
    "old columns": re.sub(r"\s+(root|-1|none|Group  0)(?= )", "", UNNAMED).replace(
        "#wrong", "error"
    ),
    "mpirun": tagged(LOG),
    "tags within rows": tagged(LOG)
    .replace("-1 ", "-1[1,0]<stdout>: ")
    .replace(" 0    2", " 0[1,0]<stdout>:    2"),
    "another rank within rows": tagged(LOG).replace(
        "-1 ", f"-1[1,1]<stdout>:{INFO}[1,0]<stdout>: "
    ),
    "errors within rows": tagged(LOG).replace("-1 ", "-1[1,2]<stderr>:7 warnings\n[1,0]<stdout>: "),
    "messages between rows": LOG.replace("\n", f"\n{INFO}"),
    "messages within rows": LOG.replace("-1 ", f"-1{INFO} "),
    "srun labels": re.sub(r"(?m)^", " 0: ", LOG),
    "timestamps": re.sub(r"(?m)^", "2026-01-02T03:04:05.678Z ", LOG),
    "a long preamble": INFO * 2000 + LOG,
    "cut after the time": LOG[: LOG.index("32.77")],
}


@pytest.mark.parametrize("name", LOGS)
def test_nccl_logs_give_the_out_of_place_times(read_log, name):
    table = read_log(LOGS[name])
    assert collectives(table) == ROWS
    assert table.labels("gpu") + table.labels("stack") == ["NVIDIA H100 80GB HBM3", "nccl 2.27.3"]
    assert "skipped 1 row with size 0" in table.notes[-1]


def test_a_time_that_is_cut_or_absent_is_not_read(read_log):
    cut = read_log(LOG[: LOG.index("16.00") + 1])
    assert collectives(cut) == ROWS[:2]
    assert "alltoall_perf run on line 23 stops short" in cut.notes[0]
    absent = read_log(LOG.replace("25.00    0.04    0.06       0", "N/A N/A N/A N/A"))
    assert collectives(absent) == ROWS[1:]
    with pytest.raises(dp.InputError, match=r"no row.*stops short"):
        read_log(LOG[:600])


def test_a_run_is_never_given_a_collective_by_guess(read_log):
    unchecked = UNNAMED.replace("32.77       0", "32.77     N/A")
    with pytest.raises(dp.InputError, match=r"all_gather and all_to_all.*--op"):
        read_log(unchecked)
    assert collectives(read_log(unchecked, op="all_to_all")) == ROWS
    assert collectives(read_log(unchecked, name="alltoall_2.txt")) == ROWS
    echoed = unchecked.replace("26.2\n", "26.2\n+ mpirun ./build/alltoall_perf -b 1M\n")
    assert collectives(read_log(echoed)) == ROWS
    broadcast = read_log(LOG.replace("alltoall", "broadcast"))
    assert collectives(broadcast) == ROWS[:2]
    assert any("broadcast, which is not modelled" in note for note in broadcast.notes)


def test_the_gpu_count_comes_from_the_ranks(read_log):
    without = re.sub(r"#  Rank.*\n", "", LOG)
    with pytest.raises(dp.InputError, match="--gpus"):
        read_log(without)
    assert cells(read_log(without, gpus=16), "gpus") == [(16,)] * 3
    split = LOG.replace("1 Group  0 Pid    102", "1 Group  1 Pid    102").replace(
        "3 Group  0", "3 Group  1"
    )
    assert cells(read_log(split), "gpus", "gpus_per_node")[0] == (2, 1)


@pytest.mark.parametrize(
    ("name", "count", "gpus", "per_node", "column"),
    [
        ("a100_8gpu_old_allreduce", 32, 8, 8, 4),
        ("h100_10node_80gpu", 50, 80, 8, 5),
        ("h100_1node_8gpu_v2.17.8", 50, 8, 8, 5),
        ("h100_2node_truncated_v2.17.6", 10, 2, 1, 5),
    ],
)
def test_real_nccl_logs(shared, read_log, name, count, gpus, per_node, column):
    text = (shared / "samples" / "nccl" / f"{name}.log").read_text()
    op, expected = "all_reduce", []
    for words in filter(None, map(str.split, text.splitlines())):
        if "starting:" in words:
            op = words[-1][:-5].replace("alltoall", "all_to_all").replace("sendrecv", "send_recv")
        elif words[0].isdigit() and words[0] != "0":
            expected.append((op, int(words[0]), gpus, per_node, float(words[column])))
    assert len(expected) == count
    assert collectives(read_log(text)) == expected
    assert collectives(read_log(re.sub(r"# Collective test.*\n", "", text))) == expected


def test_cutlass_kernels_that_ran():
    table = dp.read_table(FILES / "cutlass.gemm.csv")
    assert cells(table, "dtype", "m", "batch", "time_us") == [
        ("fp16", 512, 1, 20.0),
        ("fp16", 512, 1, 12.5),
        ("tf32", 64, 4, 10.0),
        ("fp32", 64, 4, 30.0),
        ("fp8", 64, 1, 5.0),
        ("fp64", 64, 1, 40.0),
    ]
    notes = " ".join(table.notes)
    assert all(words in notes for words in ("1 row with a failed run", "not modelled", "--fastest"))
    best = dp.read_table(FILES / "cutlass.gemm.csv", fastest=True)
    assert cells(best, "kernel")[:2] == [("made_up_fast",), ("made_up_tf32",)]


def test_real_cutlass_output(shared):
    path = shared / "samples" / "cutlass" / "profiler_v2.gemm.csv"
    ran = [row for row in csv.DictReader(path.open()) if row["Runtime"] != "0"]
    table = dp.read_table(path)
    assert len(table) == len(ran) == 1200
    # The profiler's own rate is an independent check on the unit of its time.
    seconds = [float(row["Flops"]) / float(row["GFLOPs"]) / 1e9 for row in ran]
    assert table.time == pytest.approx(seconds, rel=1e-4)
    assert len(dp.read_table(path, fastest=True)) == 10


def collected(op_name, **columns):
    source = {"framework": "VLLM", "version": "0.24.0", "device": "NVIDIA H200", "latency": 0.025}
    return source | {"op_name": op_name, "kernel_source": "default"} | columns


ATTENTION = {"batch_size": 2, "num_heads": 8, "head_dim": 64, "attn_dtype": "bfloat16"}
CACHED = ATTENTION | {"num_key_value_heads": 2, "kv_cache_dtype": "fp8", "window_size": 128}
CACHED_LATENT = {"batch_size": 2, "num_heads": 8, "mla_dtype": "bfloat16", "kv_cache_dtype": "fp8"}
DELTA = {"batch_size": 2, "seq_len": 64, "num_v_heads": 8, "num_k_heads": 2}
DELTA |= {"head_k_dim": 64, "head_v_dim": 128}
EXPERTS = {"num_tokens": 9, "hidden_size": 64, "inter_size": 32, "topk": 2, "num_experts": 8}
EXPERTS |= {"moe_tp_size": 1, "moe_ep_size": 4, "moe_dtype": "fp8"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            collected("gemm", gemm_dtype="nvfp4", m=1, n=2, k=3, power=400.0),
            {"dtype": "fp4", "quantize_input": True, "power_w": 400, "stack": "vllm 0.24.0"},
        ),
        (
            collected("generation_attention", **CACHED, isl=1, step=511),
            {"q_len": 1, "kv_len": 512, "kv_dtype": "fp8", "window": 128, "kv_write": True},
        ),
        (
            collected("context_attention", **CACHED, isl=16, step=0, version="0.19.0"),
            {"q_len": 16, "kv_len": 16, "kv_heads": 2, "causal": True, "kv_write": False},
        ),
        (collected("encoder_attention", **ATTENTION, isl=16), {"causal": False, "kv_heads": 8}),
        (
            collected("scale_matrix", m=4, k=10, quant_dtype="fp8"),
            {"bytes_read": 80, "bytes_written": 40, "rows": 4},
        ),
        (
            collected("mla_gen_post", bmm_dtype="bfloat16", num_tokens=7, num_heads=16),
            {"m": 7, "n": 128, "k": 512, "batch": 16},
        ),
        (
            collected("moe", **EXPERTS, distribution="power_law_1.2", kernel_source="x_nongated"),
            {"ep": 4, "skew": 1.2, "gated": False},
        ),
        (
            collected("gemm", gemm_dtype="int4_wo", m=1, n=2, k=3, kernel_source="trt_flow_/x"),
            {"dtype": "bf16", "weights_dtype": "int4", "quantize_input": False, "timer": "events"},
        ),
        (
            collected("gemm", gemm_dtype="w4a8_mxfp4_mxfp8", m=1, n=2, k=3),
            {"dtype": "fp8", "weights_dtype": "mxfp4", "quantize_input": True},
        ),
        (
            collected("mla_generation", **CACHED_LATENT, isl=1, step=511),
            {"op": "latent_attention", "q_len": 1, "kv_len": 512, "heads": 8, "kv_dtype": "fp8"},
        ),
        (
            collected("gdn", **DELTA, phase="generation", kernel_source="fused_delta_rule"),
            {"op": "scan", "q_len": 1, "heads": 8, "key_heads": 2, "value_dim": 128},
        ),
        (
            collected("alltoall", nccl_dtype="half", num_gpus=4, message_size=512),
            {"op": "all_to_all", "bytes": 1024, "backend": "nccl"},
        ),
        (
            collected("all_reduce", allreduce_dtype="bfloat16", num_gpus=8, message_size=64),
            {"bytes": 128, "gpus": 8, "backend": "custom"},
        ),
    ],
)
def test_aiconfigurator_tables(tmp_path, row, expected):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "perf.parquet")
    (tmp_path / "perf.txt").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    for name in ("perf.parquet", "perf.txt"):
        table = dp.read_table(tmp_path / name)
        (read,) = table.arrow.to_pylist()
        assert read.items() >= (expected | {"time_us": 25, "gpu": "NVIDIA H200"}).items()
        assert len(table.workloads()) == 1


def test_aiconfigurator_rows_that_are_not_modelled_are_counted():
    kinds = [("fp8", 1), ("w4afp8", 1), ("w4afp8", 2), ("bfloat16", 0)]
    table = dp.read_table([collected("gemm", gemm_dtype=kind, m=m, n=2, k=3) for kind, m in kinds])
    assert len(table) == 1
    assert table.notes == (
        "skipped 2 rows with gemm_dtype w4afp8, which is not modelled",
        "skipped 1 row with no positive m",
    )
    with pytest.raises(dp.InputError, match=r"'mamba2' tables.*does not model"):
        dp.read_table([collected("mamba2", seq_len=8)])


def test_a_row_of_deepep_gives_both_directions_in_microseconds():
    row = {"op_name": "normal", "kernel_source": "deepep", "node_num": 2, "hidden_size": 7168}
    row |= {"num_token": 4, "num_topk": 8, "num_experts": 256}
    for way, time in (("dispatch", 30), ("combine", 50)):
        row |= {f"{way}_sms": 16, f"{way}_transmit_us": time, f"{way}_notify_us": 2}
    read = dp.read_table([row]).arrow.to_pydict()
    assert (read["time_us"], read["dtype"]) == ([32, 52], ["fp8", "bf16"])
    assert (read["combine"], read["gpus"], read["sms"]) == ([False, True], [16, 16], [16, 16])


def test_a_home_made_table_may_borrow_aiconfigurator_names():
    row = {"op_name": "gemm", "kernel_source": "mine", "dtype": "bf16", "m": 1, "n": 2, "k": 3}
    assert dp.read_table([row | {"time_us": 4}]).time == pytest.approx([4e-6])
