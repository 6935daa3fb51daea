"""Home-made tables: every ordinary way of saving one reads the same, and faults say where."""

import csv
import gzip
import os
import threading

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import diffperf as dp
from diffperf.measurements import bundled
from diffperf.measurements.demand import demand
from diffperf.measurements.physics import check_physics, least_time
from diffperf.measurements.sources import check_one_source

HEADER = "op,dtype,m,n,k,time_us\n"
CLEAN = HEADER + "gemm,bf16,4096,16000,128,412.25\ngemm,fp16,16,4096,8192,1520.5\n"
ROWS = [
    {"op": "gemm", "dtype": "bf16", "m": 4096, "n": 16000, "k": 128, "time_us": 412.25},
    {"op": "gemm", "dtype": "fp16", "m": 16, "n": 4096, "k": 8192, "time_us": 1520.5},
]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.dat"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return dp.read_table(path, **options)

    return read


def with_times(name, first, second):
    return CLEAN.replace("time_us", name).replace("412.25", first).replace("1520.5", second)


VARIANTS = {
    "clean": CLEAN,
    "upper case": CLEAN.upper(),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("16000", "16.000").replace("1520", "1.520"),
    "thousands spaces": SEMICOLONS.replace("16000", "16\u00a0000").replace("1520", "1\u202f520"),
    "three decimals": SEMICOLONS.replace(",25", ",250"),
    "commas both ways": SEMICOLONS.replace("4096", "4,096").replace("16000", "16,000"),
    "thousands commas": CLEAN.replace("4096", '"4,096"').replace("16000", '"16,000"'),
    "sizes as floats": CLEAN.replace("4096", "4096.0").replace("16000", "1.6e4"),
    "sizes with three decimals": CLEAN.replace(",16,", ",16.000,").replace("128", "128.000"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": with_times("Time (us)", "412.25", "1520.5").replace(",", "   "),
    "markdown": "| op | dtype | m | n | k | time_us |\n|--|:-:|---|---|---|--:|\n"
    + "".join(f"| {line.replace(',', ' | ')} |\n" for line in CLEAN.split()[1:]),
    "spaces after commas": CLEAN.replace(",", ", "),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "Windows-1252": with_times("Time (\u00b5s)", "412.25", "1520.5").encode("cp1252"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": 'Timings by m, n, k and dtype\n"unclosed\n\n,,,\n' + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "commented header": "# " + CLEAN,
    "blank rows": CLEAN.replace("\ngemm", "\n\n,,,,,\n  \ngemm") + "\n\n",
    "comments": CLEAN + "# rerun, then compare\n#gemm,bf16,1,1,1,1\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("\ngemm,fp16", f"\n{HEADER}gemm,fp16"),
    "totals": CLEAN + "Total,,4112,20096,8320,1932.75\n",
    "units row": with_times("time\n,,-,-,-,[ms]", "0.41225", "1.5205"),
    "spellings": CLEAN.replace("bf16", "torch.bfloat16")
    .replace("fp16", "Half")
    .replace("gemm", "MatMul")
    .replace("op,dtype", "Operation,Data Type"),
    "latency_ms": with_times("latency_ms", "0.41225", "1.5205"),
    "camel case": with_times("durationNs", "412250", "1520500"),
    "seconds": with_times("Elapsed [s]", "4.1225e-4", "0.0015205"),
    "units in cells": with_times("time", "412.25 \u03bcs", "1.5205ms"),
    "vague headers": CLEAN.replace("op,dtype", "Kernel,Type"),
    "UTF-32": CLEAN.encode("utf-32"),
    "no op": CLEAN.replace("op,", "").replace("gemm,", ""),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_variants_read_the_same(read, name):
    assert read(VARIANTS[name], need_time=True).arrow.to_pylist() == ROWS


FAULTS = {
    "": ["is empty"],
    HEADER: ["no rows"],
    "just some words\n": ["no header row"],
    CLEAN.replace("fp16", "fp166"): ["line 3", "'dtype'", "nearest is 'fp16'"],
    CLEAN.replace("gemm,fp16", "gem,fp16"): ["line 3", "'op'", "nearest is 'gemm'"],
    "A title\n\n" + CLEAN.replace("8192", "abc"): ["line 5", "'k'", "'abc' is not a number"],
    CLEAN.replace("8192", ""): ["line 3", "'k'", "need a value"],
    CLEAN.replace("8192", "0"): ["line 3", "'k'", "not positive"],
    CLEAN.replace("8192", "8.192"): ["line 3", "'k'", "not a whole number"],
    CLEAN.replace("8192", "1e30"): ["line 3", "'k'", "too large"],
    CLEAN.replace("8192", "8k"): ["line 3", "'k'", "not a number"],
    CLEAN.replace("8192", "8,192"): ["line 3", "7 fields", "quotes"],
    CLEAN.replace("8192,", "")[:-3]: ["line 3", "'time_us'", "ends before"],
    CLEAN.replace("1520.5", "-3"): ["line 3", "'time_us'", "not positive"],
    CLEAN.replace("1520.5", "inf"): ["line 3", "'time_us'", "not a number"],
    CLEAN.replace("1520.5", "NaN"): ["line 3", "'time_us'", "--skip-untimed"],
    CLEAN.replace("412.25", '"412.25'): ["line 2", "quote is never closed"],
    CLEAN.replace("time_us", "latency"): ["'latency'", "--time-unit"],
    CLEAN.replace("time_us", "score"): ["no measured time", "--time-column"],
    CLEAN.replace("dtype", "dtyp"): ["'dtype'", "nearest is 'dtyp'", "--dtype"],
    CLEAN.replace(",n,", ",M,"): ["'m' and 'M' both give m"],
    "m\tn\tk\tdtype\ttime_us\n1\t2\t3\tbf16\t412,250\n": ["line 2", "--decimal"],
    "m;n;k;dtype;time_us\n1;2;3;bf16;1.520\n1;2;3;bf16;850\n": ["line 2", "--decimal"],
    "m,n,k,dtype,time_us,time_ms\n1,2,3,bf16,5,7\n": ["line 2", "disagrees", "--time-column"],
    'm,n,k,dtype,time_us,note\n1,2,3,bf16,5,"a\nb"\n1,2,x,bf16,5,c\n': ["line 4", "'k'"],
    "batch,q_len,kv_len,heads,kv_heads,head_dim,dtype\n1,1,9,8,16,64,bf16\n": ["exceeds heads"],
    "batch,seq_len,heads,head_dim,dtype,causal\n1,9,8,64,bf16,maybe\n": ["line 2", "'causal'"],
    "bytes_read,bytes_written,time_us\n0,0,5\n": ["line 2", "both 0"],
    "bytes,gpus,time_us\n1024,8,5\n": ["'op'", "--op"],
    "m,n,k,dtype,time_us,format_version\n1,2,3,bf16,5,2\n": ["format_version", "upgrade"],
    "PK\x03\x04...": ["save the sheet as CSV"],
    "PAR1 and no more": ["Parquet", "damaged"],
}


@pytest.mark.parametrize("content", FAULTS, ids=range(len(FAULTS)))
def test_faults_are_refused_with_their_place_and_remedy(read, content):
    with pytest.raises(dp.InputError) as refusal:
        read(content, need_time=True)
    message = str(refusal.value)
    assert all(word in message for word in ["table.dat", *FAULTS[content]]), message
    assert "\n" not in message


def test_options_supply_what_the_file_lacks(read):
    table = read(
        "size (MiB);took\n32;1,250\n", op="allreduce", gpus=8, time_column="Took", time_unit="ms"
    )
    assert table.arrow.to_pylist() == [
        {"op": "all_reduce", "bytes": 2**25, "time_us": 1250.0, "gpus": 8}
    ]
    ambiguous = "m\tn\tk\ttime_us\n1\t2\t3\t1,250\n"
    assert read(ambiguous, dtype="half", decimal=",").time == pytest.approx([1.25e-6])
    assert read(ambiguous, dtype="half", decimal=".").time == pytest.approx([1250e-6])
    assert read(CLEAN, time_unit="s", dtype="fp8").arrow.to_pylist() == ROWS


def test_the_best_time_column_is_read_and_named(read):
    start = "m,n,k,dtype,{}\n1,2,3,bf16,{}\n".format
    table = read(start("min_ms,mean_ms,median_ms,std_ms,time", "1,3,2,0.1,12:30"))
    assert (table.time[0], "'median_ms'" in table.notes[0]) == (pytest.approx(2e-3), True)
    assert read(start("tflops,time_us,time_ms", "9,1234,1.23")).time == pytest.approx([1234e-6])
    assert read(start("latency,unit", "7,ms")).time == pytest.approx([7e-3])


def test_rows_without_times_stay_unless_asked(read):
    content = CLEAN.replace("412.25", "n/a")
    assert np.isnan(read(content).time).tolist() == [True, False]
    skipped = read(content + "gemm,bf16,1,1,1,-1\n", need_time=True, skip_untimed=True)
    assert skipped.arrow.to_pylist() == ROWS[1:]
    assert "skipped 2 rows" in skipped.notes[0]


def test_a_rate_stands_for_the_time(read):
    gemm = read("M,N,K,dtype,TFLOP/s\n1000,2000,5000,bf16,400\n")
    assert gemm.time == pytest.approx([2 * 1000 * 2000 * 5000 / 400e12])
    attention = "batch,seqlen,nheads,headdim,causal,dtype,tflops\n2,1024,8,64,{},fp16,100\n"
    full = 4 * 2 * 8 * 1024**2 * 64 / 100e12
    assert read(attention.format("no")).time == pytest.approx([full])
    assert read(attention.format("yes")).time == pytest.approx([full / 2])


def test_extra_columns_and_the_order_of_rows_survive(read):
    table = read(
        "id,op,dtype,m,n,k,backend,bytes,note,note\n"
        '007,gemm,bf16,9,2,3,cublas,1.5,"a, b",x\n'
        "#2,gemm,bf16,1,2,3,cublas,N/A,,y\n"
        "007,gemm,bf16,9,2,3,cublas,7,sum,z\n"
    ).arrow.to_pydict()
    assert list(table)[:10] == "id op dtype m n k backend bytes note note_2".split()  # noqa: SIM905
    assert table["id"] == ["007", "#2", "007"]
    assert table["m"] == [9, 1, 9]
    assert table["bytes"] == ["1.5", "N/A", "7"]
    assert table["note"] == ["a, b", "", "sum"]


def test_a_misspelt_optional_column_is_pointed_out(read):
    table = read("batch,q_len,kv_len,heads,kv_head,head_dim,dtype\n1,1,9,8,2,64,bf16\n")
    assert "did you mean 'kv_heads'" in table.notes[0]


def test_mixed_ops_become_their_workloads(read):
    table = read(
        "op,dtype,m,n,k,bytes,gpus,batch,q_len,kv_len,heads,head_dim,window\n"
        "All-Reduce,double,,,,1 GiB,8,,,,,,\n"
        "attention,fp8,0,0,0,,,2,1,512,8,64,-1\n"
        "gemm,bf16,4,5,6,,,,,,,,\n"
    )
    (_, gemm), (_, attention), (rows, collective) = table.workloads()
    assert (gemm.flops, attention.window, attention.kv_heads) == (240, 0, 8)
    assert (rows, collective.bytes, attention.kv_dtype) == (0, 2**30, "fp8")


def test_tables_in_memory_and_in_parquet(tmp_path):
    arrow = pa.Table.from_pylist(ROWS)
    pq.write_table(arrow, tmp_path / "named.csv")
    columns = {"op": "gemm", "dtype": np.array(["bfloat16", "half"]), "m": jnp.array([4096.0, 16])}
    columns |= {"n": [16000, "4,096"], "k": (128, 8192), "time_ms": np.float32([0.41225, 1.5205])}
    for source in (arrow, ROWS, columns, tmp_path / "named.csv", dp.read_table(ROWS)):
        assert dp.read_table(source).arrow.to_pylist() == ROWS
    with pytest.raises(dp.InputError, match="row 2, column 'm'"):
        dp.read_table(columns | {"m": [1, -1]})
    with pytest.raises(dp.InputError, match="differ in length"):
        dp.read_table(columns | {"m": [1]})


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=(CLEAN,), daemon=True).start()
    assert dp.read_table(pipe).arrow.to_pylist() == ROWS


def test_several_tables_join_whatever_their_extra_columns_hold():
    kernels = [row | {"backend": "cublas", "run": "a", "bytes": "many"} for row in ROWS]
    network = [{"op": "all_gather", "bytes": 64, "gpus": 2, "backend": "nccl", "run": 3}]
    table = dp.read_table([kernels, network])
    assert list(table.families()) == ["gemm_fp16", "gemm_bf16", "collective"]
    assert table.arrow["run"].to_pylist() == ["a", "a", "3"]


def test_gpus_and_stacks_are_never_pooled_silently():
    gemm = ROWS[0]
    two_gpus = [gemm | {"Device": "NVIDIA H100"}, ROWS[1] | {"Device": "NVIDIA A100"}]
    with pytest.raises(dp.InputError, match=r"2 GPUs.*--gpu"):
        check_one_source(dp.read_table(two_gpus))
    chosen = dp.read_table(two_gpus, gpu="a100")
    check_one_source(chosen)
    assert chosen.arrow["m"].to_pylist() == [16]
    with pytest.raises(dp.InputError, match="unknown gpu 'b200'"):
        dp.read_table(two_gpus, gpu="b200")
    with pytest.warns(dp.DiffperfWarning, match="1 of the rows name no gpu"):
        check_one_source(dp.read_table([two_gpus[0], gemm]))

    versions = [gemm | {"framework": "vllm", "version": name} for name in ("0.19", "0.24")]
    with pytest.raises(dp.InputError, match=r"gemm_bf16 rows.*'vllm 0.19'.*--stack"):
        check_one_source(dp.read_table(versions))
    assert len(dp.read_table(versions, stack="0.24")) == 1
    reduce = {"op": "all_reduce", "bytes": 64, "gpus": 2}
    apart = [gemm | {"stack": "a"}, ROWS[1] | {"stack": "b"}, reduce | {"stack": "c"}]
    check_one_source(dp.read_table([*apart, reduce | {"stack": "d", "backend": "custom"}]))


def test_fastest_keeps_one_row_of_each_shape_in_order():
    rows = [ROWS[1], ROWS[0] | {"time_us": 900.0}, ROWS[0], ROWS[1] | {"time_us": 2000.0}]
    assert dp.read_table(rows, fastest=True).arrow.to_pylist() == ROWS[::-1]


@pytest.mark.parametrize(
    ("q_len", "kv_len", "window"), [(300, 300, 0), (200, 500, 0), (400, 400, 128), (1, 900, 256)]
)
def test_attention_flops_match_a_count_of_the_mask(q_len, kv_len, window):
    back = np.arange(kv_len - q_len, kv_len)[:, None] - np.arange(kv_len)
    scores = ((back >= 0) & (back < (window or kv_len))).sum()
    row = {"batch": 2, "q_len": q_len, "kv_len": kv_len, "heads": 3, "head_dim": 8}
    flops = demand(dp.read_table(row | {"window": window}, dtype="bf16")).flops[0]
    assert 0.99 <= flops / (4 * 2 * 3 * 8 * scores) <= 1


@pytest.mark.parametrize(
    ("dtype", "tflops", "too_fast"), [("fp64", 60, 0), ("fp4", 13_000, 0), ("fp64", 600, 1)]
)
def test_import_allows_what_any_gpu_can_do(cli, tmp_path, dtype, tflops, too_fast):
    row = f"8192,8192,8192,{dtype},{2 * 8192**3 / tflops / 1e6:.1f}"
    (table := tmp_path / "rows.csv").write_text(f"m,n,k,dtype,time_us\n{row}\n")
    assert cli("import", table, "--json").json["too_fast"] == too_fast


def test_a_wrong_unit_is_reported(h100):
    def square(times):
        return dp.read_table({"m": 8192, "n": 8192, "k": 8192, "dtype": "bf16", "time_us": times})

    # 132 SMs at 1.98 GHz, each doing 4,096 FLOP a cycle.
    assert least_time(square([1]), h100) == pytest.approx(2 * 8192**3 / 1070.5e12, rel=1e-3)
    with pytest.raises(dp.InputError, match=r"faster than physics.*unit mistake"):
        check_physics(square([1.5, 1.6]), h100)
    with pytest.warns(dp.DiffperfWarning, match="1 of 3 rows.*row 2"):
        assert check_physics(square([1500, 1.5, 1600]), h100).tolist() == [False, True, False]
    with pytest.warns(dp.DiffperfWarning, match="times slower"):
        check_physics(square([1.5e6]), h100)
    with pytest.warns(dp.DiffperfWarning, match="measured on A100-SXM4"):
        check_physics(dp.read_table(square([4000]), gpu="A100-SXM4"), h100)


def test_real_measurements_are_within_the_bounds(h100):
    table = bundled.load("h100")
    assert (table.time > least_time(table, h100)).all()


def test_import_writes_a_table_or_touches_nothing(cli, tmp_path):
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text(with_times("time", "0.41225", "1.5205"))
    out.write_text("before")
    assert cli("import", source, "--out", out).refused("--time-unit")
    assert cli("import", tmp_path / "absent", "--out", out).refused("absent", "No such file")
    assert cli("import", tmp_path, "--out", out).refused("directory")
    assert cli("import", source, "--out", tmp_path / "x.xlsx").refused(".csv")
    assert out.read_text() == "before"

    assert "unit mistake" in cli("import", source, "--time-unit", "us").err
    run = cli("import", source, "--time-unit", "ms", "--out", out, "--json")
    assert (run.json["by_family"], run.err) == ({"gemm_fp16": 1, "gemm_bf16": 1}, "")
    assert [row["time_us"] for row in csv.DictReader(out.open())] == ["412.25", "1520.5"]
