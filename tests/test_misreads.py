"""Files as people really have them give the right value, or say what was not read."""

import json
from pathlib import Path

import numpy as np
import pytest

import diffperf as dp
from diffperf.measurements.readers import unread
from diffperf.measurements.sources import check_one_source

FAULTS = Path(__file__).parent / "files" / "faults"
DECODE = {"batch": 4, "q_len": 1, "kv_len": 512, "heads": 32, "head_dim": 64, "dtype": "bf16"}
GEMM = {"m": 1000, "n": 2000, "k": 5000, "dtype": "bf16"}


def first(table):
    return table.arrow.to_pylist()[0]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "file").write_text(text)
        return dp.read_table(tmp_path / "file", **options)

    return read


@pytest.mark.filterwarnings("ignore:column 'clock'")
@pytest.mark.parametrize(
    ("name", "options", "count", "row"),
    [
        ("ignored_kv_heads.csv", {}, 1, {"kv_heads": 8}),
        ("ignored_causal.csv", {}, 1, {"causal": False}),
        ("kv_flashinfer.csv", {}, 1, {"q_len": 1, "heads": 32, "kv_heads": 8, "time_us": 720}),
        ("oom.csv", {"skip_untimed": True}, 1, {"time_us": 215}),
        ("power_na.csv", {}, 1, {"power_w": None, "time_us": 215}),
        ("size_M.csv", {}, 1, {"bytes": 128 * 2**20}),
        ("clock_mhz.csv", {}, 1, {"clock (not read)": "1980", "time_us": 215}),
        ("comment_cols.csv", {}, 1, {"m": 4096, "time_us": 215}),
        ("non_latin_cell.csv", {}, 1, {"gpu": "H100 \u00b5", "note": "\u65e5\u672c\u8a9e"}),
        ("one_gpu_collective.csv", {"need_time": True}, 2, {"gpus": 2}),
        ("rank_prefix.log", {}, 5, {"gpus": 16, "gpus_per_node": 8, "time_us": 1626.5}),
        ("nvl72.log", {}, 5, {"gpus": 72, "gpus_per_node": None}),
        ("trace_quote.json", {}, 1, {"m": 4096, "time_us": 190, "timer": "kernel"}),
        ("nvbench.csv", {"gpu": "H100"}, 3, {"gpu": "NVIDIA H100 80GB HBM3", "time_us": 31}),
        ("nvbench.csv", {"time_column": "Batch GPU (sec)"}, 3, {"dtype": "fp16", "time_us": 28}),
        ("nvbench.md", {}, 2, {"m": 2048, "time_us": 31, "cache": "cold", "timer": "events"}),
        (
            "cutlass_sparse.gemm.csv",
            {"fastest": True},
            1,
            {"m": 8192, "time_us": 1550, "cache": "cold", "layout": "rc"},
        ),
    ],
)
def test_a_file_gives_its_right_value(name, options, count, row):
    table = dp.read_table(FAULTS / name, **options)
    assert len(table) == count
    assert first(table).items() >= row.items()
    assert len(table.workloads()) == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cutlass_sparse.gemm.csv", ["1 row with a sparse", "1 row with a complex"]),
        ("nccl_agg.log", ["grouped launches"]),
        ("nccl_wrong.log", ["FAILED"]),
        ("nvl72.log", ["NVLink"]),
        ("trace_quote.json", ["skipped 1 malformed event"]),
        ("clock_mhz.csv", ["'clock' is not read", "burst or sustained"]),
    ],
)
def test_import_says_what_deserves_a_look(cli, name, words):
    run = cli("import", FAULTS / name)
    assert run.status == 0
    assert [run.err.count(word) for word in words] == [1] * len(words)


def test_a_kernel_summary_is_refused(cli):
    assert cli("import", FAULTS / "nsys.csv").refused("no shapes", "summary of kernels")


@pytest.mark.parametrize(
    ("header", "name"),
    [
        *(
            (each, "kv_heads")
            for each in ("heads_kv", "numKVHeads", "n_heads_k", "H_kv", "num_query_groups")
        ),
        *((each, "causal") for each in ("use_causal_mask", "Causal Attention", "isCausal")),
        ("attention_window_size", "window"),
    ],
)
def test_a_header_is_known_by_its_words_in_any_order(header, name):
    assert first(dp.read_table([DECODE | {header: 1}]))[name] == 1


def test_every_unread_column_is_named_with_the_nearest_known_one():
    carried = {"group": "a", "timer": "graph", "sm_clock_mhz": 1410, "seen_bytes": 1}
    row = DECODE | carried | {"n_head": 8, "top_k": 2, "time_us": 5, "min_ms": 1, "cache_size": 2}
    with pytest.warns(dp.DiffperfWarning, match="'cache_size' is not read"):
        notes = " ".join(dp.read_table([row]).notes)
    assert "'n_head' (heads)" in notes
    assert [name for name in row if f"'{name}' (" in notes] == ["n_head", "top_k", "min_ms"]
    assert not dp.read_table([DECODE | carried]).notes


@pytest.mark.parametrize(
    "header", ["kv_head", "num_kv_head", "kv_heads_per_gpu", "casual", "mask", "gqa_ratio"]
)
def test_a_likely_mistake_in_a_header_is_a_warning_too(header):
    with pytest.warns(dp.DiffperfWarning, match=f"{header}' is not read; did you mean"):
        dp.read_table([DECODE | {header: 1}])


@pytest.mark.parametrize("defaulted", [("tp", "pp"), ("pp", "tp")])
def test_the_column_that_is_suggested_does_not_depend_on_the_order_of_a_set(defaulted):
    with pytest.warns(dp.DiffperfWarning, match="did you mean 'pp'"):
        unread.notes(["tp_x_pp"], defaulted, defaulted)


@pytest.mark.parametrize(
    "header",
    [
        "attention_backend",
        "GEMM lib",
        "impl",
        "Provider",
        "cuda_version",
        "kernel_source",
        "backends",
        "backend (decode)",
        "compiler",
        "Benchmark",
    ],
)
@pytest.mark.parametrize("stack", [{}, {"stack": "vllm"}])
def test_a_column_that_names_a_backend_keeps_its_rows_apart(header, stack):
    rows = [GEMM | stack | {header: name, "time_us": 9} for name in ("first", "second")]
    with pytest.raises(dp.InputError, match="2 software stacks"):
        check_one_source(dp.read_table(rows))
    assert dp.read_table(rows, stack="second").arrow[header].to_pylist() == ["second"]
    assert len(dp.read_table(rows, fastest=True)) == 2


def test_stack_still_names_or_picks_rows_beside_a_backend_column():
    row = GEMM | {"driver_version": "580", "Group": "a"}
    assert (
        first(dp.read_table([row], stack="mine")).items() >= {"stack": "mine", "group": "a"}.items()
    )
    rows = [row | {"stack": name} for name in ("vllm 0.2", "vllm 0.24")]
    assert dp.read_table(rows, stack="vllm 0.2").labels("stack") == ["vllm 0.2"]


def test_libraries_are_kept_apart_under_any_header_and_beside_collectives():
    named = [GEMM | {"op": "gemm", "variant": name} for name in ("cuBLAS", "mine")]
    mixed = [GEMM | {"op": "gemm", "backend": name} for name in ("mine", "theirs")]
    mixed.append({"op": "all_reduce", "bytes": 64, "gpus": 2, "backend": "nccl"})
    calls = [GEMM | {"name": name} for name in ("cublas_gemm", "triton_matmul")]
    for rows in (named, mixed, calls):
        with pytest.raises(dp.InputError, match="2 software stacks"):
            check_one_source(dp.read_table(rows))
    by_shape = [GEMM | {"m": m, "kernel_source": f"tile_{m}"} for m in (8, 16)]
    check_one_source(dp.read_table(by_shape))
    check_one_source(dp.read_table([GEMM | {"engine_ms": ms} for ms in ("1.5", "1.6")]))


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("cuBLAS (TFLOPS)", 400),
        ("mine [GFLOP/s]", 4e5),
        ("triton_tflops_per_s", 400),
        ("cuBLASTflops", 400),
    ],
)
@pytest.mark.parametrize("unit", [None, "us"])
def test_a_rate_in_flops_gives_the_time(header, cell, unit):
    table = dp.read_table([GEMM | {header: cell}], time_column=header, time_unit=unit)
    assert table.time == pytest.approx([2e10 / 400e12])


@pytest.mark.parametrize(
    "header",
    [
        "GB/s",
        "Triton (GB/s)",
        "runs/s",
        "it per sec",
        "throughput",
        "busbw",
        "1/ms",
        "gb_s",
        "tokens_sec",
        "time (GB/s)",
        "MFU",
        "of peak (%)",
        "mflops",
    ],
)
def test_no_other_rate_is_read_as_a_time(header):
    assert np.isnan(dp.read_table([GEMM | {header: 5}]).time).all()
    with pytest.raises(dp.InputError, match="is a rate"):
        dp.read_table([GEMM | {header: 5}], time_column=header, time_unit="us")


@pytest.mark.parametrize("header", ["time / ms", "cuBLAS (ms)"])
def test_a_time_is_not_taken_for_a_rate(header):
    assert dp.read_table([GEMM | {header: 5}], time_column=header).time == pytest.approx([5e-3])


@pytest.mark.parametrize(
    ("lines", "seconds"),
    [
        (["cuBLAS", "TFLOPS", "400"], 5e-5),
        (["cuBLAS", "(ms)", "4"], 4e-3),
        (["cuBLAS,unit", None, "400,TFLOP/s"], 5e-5),
        (["cuBLAS (ms median)", None, "4"], 4e-3),
    ],
)
def test_a_unit_that_the_file_states_anywhere_comes_before_the_flag(read, lines, seconds):
    header, units, cells = lines
    units = f",,,,{units}\n" if units else ""
    text = f"m,n,k,dtype,{header}\n{units}1000,2000,5000,bf16,{cells}\n"
    table = read(text, time_column="cuBLAS", time_unit="us")
    assert table.time == pytest.approx([seconds])
    assert "cuBLAS" in table.notes[0]


@pytest.mark.parametrize(
    ("units", "problem"), [("(elements),,(us)", "need a column 'bytes'"), ("B,,GB/s", "is a rate")]
)
def test_a_row_of_units_can_say_that_a_column_is_something_else(read, units, problem):
    text = f"op,size,gpus,time\n,{units}\nall_reduce,1024,8,5\n"
    with pytest.raises(dp.InputError, match=problem):
        read(text, time_column="time", time_unit="us")


def test_a_causal_mask_of_none_is_no_mask(read):
    text = "batch,seq_len,heads,head_dim,dtype,causal\n1,64,8,64,bf16,none\n1,64,8,64,bf16,\n"
    assert read(text).arrow["causal"].to_pylist() == [False, None]


def test_gpu_names_rows_that_give_only_a_device_number():
    rows = [GEMM | {"device": f"cuda:{number}"} for number in (0, 1)]
    assert dp.read_table(rows, gpu="H100").arrow["gpu"].to_pylist() == ["H100", "H100"]
    assert len(dp.read_table(rows, gpu="cuda:1")) == 1


def test_tritons_reports(read):
    saved = dp.read_table(FAULTS / "triton_units.csv", dtype="fp16", time_column="cuBLAS (TFLOPS)")
    assert saved.time[-1] == pytest.approx(99.2e-6, rel=1e-3)
    printed = (FAULTS / "triton_print.txt").read_text()
    for text, name in (
        (printed, "cuBLAS"),
        (printed.replace("   cuBLAS", "my cuBLAS"), "my cuBLAS"),
    ):
        table = read(text, dtype="fp16", time_column=name, time_unit="TFLOPS")
        assert (table.numbers("m")[-1], *table.time) == pytest.approx((3072, *saved.time))
    with pytest.raises(dp.InputError, match="title of another table"):
        read(printed + printed, dtype="fp16", time_column="cuBLAS", time_unit="TFLOPS")


def test_nvbench_reports_with_several_devices_and_skipped_states(read):
    report = (FAULTS / "nvbench.md").read_text()
    second = report[report.index("###") :].replace("[0] NVIDIA H100", "[1] NVIDIA A100")
    log = "# Log\n\n" + "Run:  gemm [Device=0 T=F16 M=2^11]\n" * 300
    assert len(read(f"{log}{report}\n{second}", gpu="A100")) == 2
    with pytest.raises(dp.InputError, match="line 17, column 'M'"):
        read(f"{report}\n{second.replace('2^13 = 8192', 'x', 1)}")
    table = read((FAULTS / "nvbench.csv").read_text() + "gemm,0,NVIDIA,F16,1,1,1,Yes,,,,,,,\n")
    assert (len(table), "NVBench did not run" in table.notes[0]) == (3, True)


def test_nvbench_benchmarks_of_the_same_shapes_are_not_pooled(read):
    report = (FAULTS / "nvbench.md").read_text().replace("F16", "__nv_bfloat16")
    both = report + "\n" + report[report.index("## gemm") :].replace("gemm", "naive")
    with pytest.raises(dp.InputError, match="'gemm', 'naive'"):
        check_one_source(read(both))
    assert read(both, stack="naive").arrow["dtype"].to_pylist() == ["bf16", "bf16"]


def test_a_cache_whose_precision_is_auto_takes_the_default():
    ((_, work),) = dp.read_table([DECODE | {"kv_cache_dtype": "auto"}]).workloads()
    assert work.kv_dtype == "bf16"


def test_a_power_that_was_not_read_is_empty(read):
    assert first(read("m,n,k,dtype,power_w\n8,8,8,fp16,ERR!\n"))["power_w"] is None


def test_nccl_columns_that_options_add(read):
    def log(wrong):
        half = "time algbw busbw #wrong i_min i_max i_p99 i_cv% "
        row = "65536 16384 float sum -1 20.0 3.3 5.7 0 19 22 22 4 21.0 3.1 5.5 {} 19 22 22 4\n"
        return f"# size count type redop root {half * 2}\n{row.format(wrong)}"

    assert first(read(log(0), gpus=8)).items() >= {"time_us": 20, "stack": None}.items()
    assert "FAILED" in first(read(log("1e+06"), gpus=8))["stack"]


def test_nccl_runs_that_may_mislead_are_not_pooled_with_sound_ones(read):
    sound = (FAULTS / "nccl_agg.log").read_text().replace("agg iters: 100", "agg iters: 1")
    assert not read(sound).notes
    failed = (FAULTS / "nccl_wrong.log").read_text()
    grouped, graphed = (FAULTS / "nccl_agg.log").read_text(), sound.replace("graph: 0", "graph: 5")
    for other in (grouped, graphed, failed, failed[: failed.index("# Out")]):
        with pytest.raises(dp.InputError, match="2 software stacks"):
            check_one_source(read(sound + other))


def test_the_log_says_whether_nvlink_joins_the_hosts(read):
    info = (
        "n:1:2 [0] NCCL INFO comm 0x1 rank 0 nRanks 72 localRanks 4 localRank 0 MNNVL {}\n".format
    )
    rack = (FAULTS / "nvl72.log").read_text()
    assert first(read(info(0) + rack))["gpus_per_node"] == 4
    assert first(read(info(1) + rack.replace("GB200", "Device")))["gpus_per_node"] is None


def test_a_rack_is_validated_as_one_domain():
    assert dp.validate(FAULTS / "nvl72.log", "gb200").overall.mape < 0.35


@pytest.fixture
def trace():
    return json.loads((FAULTS / "trace_ops.json").read_text())


def arguments_of(trace, operator):
    return next(event for event in trace["traceEvents"] if event["name"] == operator)["args"]


def rows_by_operator(trace, folder):
    (folder / "trace.json").write_text(json.dumps(trace))
    return {each.name: each.row for each in dp.replay(folder / "trace.json").activities}


def test_a_trace_counts_what_each_operator_touches(trace, tmp_path):
    rows = rows_by_operator(trace, tmp_path)

    def moved(name):
        return rows[name]["bytes_read"] + rows[name]["bytes_written"]

    def attention(name):
        return [rows[name][size] for size in ("batch", "q_len", "kv_len", "heads")]

    assert moved("aten::index_copy_") == moved("aten::_index_put_impl_") == 128 * 2**10
    assert moved("aten::index_select") == 2 * 512 * 4096 * 2
    assert moved("aten::scatter_") == 2 * 4096 * 4
    assert moved("aten::cat") == 2 * 32 * 8 * 4097 * 128 * 2
    assert attention("aten::_efficient_attention_forward") == [32, 512, 512, 32]
    assert attention("aten::_scaled_dot_product_efficient_attention") == [1, 512, 512, 32]
    assert attention("flash_attn_3::_flash_attn_forward") == [4, 4096, 4096, 32]
    assert rows["record_param_comms"]["stride"] == 8
    # Neither records what it touches, so each keeps its measured time.
    assert rows["aten::index"] is rows["symm_mem::multimem_all_reduce_"] is None


def test_a_send_goes_as_far_as_its_peer_and_uneven_packing_is_not_guessed(tmp_path):
    text = (FAULTS / "trace_ops.json").read_text().replace('"512"', '"600"')
    rows = rows_by_operator(json.loads(text) | {"distributedInfo": {"rank": 24}}, tmp_path)
    assert rows["record_param_comms"]["stride"] == 16
    assert rows["aten::_efficient_attention_forward"] is None


def test_values_narrower_than_keys_keep_the_flop(trace, tmp_path):
    name = "flash_attn_3::_flash_attn_forward"
    shapes = arguments_of(trace, name)["Input Dims"]
    shapes[0][-1], shapes[1][-1], shapes[2][-1] = 192, 192, 128
    assert 4 * rows_by_operator(trace, tmp_path)[name]["head_dim"] == 2 * (192 + 128)


def test_the_window_of_the_efficient_kernel_is_read(trace, tmp_path):
    name = "aten::_efficient_attention_forward"
    arguments = arguments_of(trace, name)
    arguments["Concrete Inputs"] = [*(arguments["Concrete Inputs"] + [""] * 13)[:13], "128"]
    assert rows_by_operator(trace, tmp_path)[name]["window"] == 128


def test_a_broken_event_may_come_last(read):
    trace = json.loads((FAULTS / "trace_quote.json").read_text().replace('"a", "IMPL"', "QUOTES"))
    trace["traceEvents"].reverse()
    table = read(json.dumps(trace).replace("QUOTES", '"a", "IMPL"'))
    assert (len(table), "1 malformed event" in table.notes[0]) == (1, True)


def test_aiconfigurators_nemotron_experts_and_power_runs():
    row = {"op_name": "moe", "kernel_source": "fused", "moe_dtype": "fp8", "latency": 1}
    row |= {"num_tokens": 8, "hidden_size": 2688, "num_experts": 128, "topk": 6}
    row |= {"moe_tp_size": 1, "moe_ep_size": 1, "distribution": "balanced"}
    rows = [row | {"inter_size": 1856, "power": 700}, row | {"inter_size": 768, "power": 0}]
    read = dp.read_table(rows).arrow.to_pydict()
    assert (read["gated"], read["clock"]) == ([False, True], ["sustained", "burst"])


def test_a_header_stays_one_cell_in_a_spreadsheet(tmp_path):
    dp.write_table(dp.read_table(FAULTS / "header_semicolon.csv"), tmp_path / "out.csv")
    assert '"a;=2+2"' in (tmp_path / "out.csv").read_text()
    assert "a;=2+2" in dp.read_table(tmp_path / "out.csv").arrow.column_names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "note",
    ["a\u20ac", "encoding: latin-1 \u00b5", "\u00b1 caf\u00e9", "\u00b5s\u00d7gr\u00f6\u00dfe"],
)
def test_symbols_in_a_table_survive_each_encoding(tmp_path, encoding, note):
    (tmp_path / "t.csv").write_text(f"m,n,k,dtype,note\n64,64,62,bf16,{note}\n", encoding)
    assert first(dp.read_table(tmp_path / "t.csv"))["note"] == note


@pytest.mark.parametrize(
    "call",
    [
        lambda: dp.replay(None),
        lambda: dp.write_table(GEMM, "table.csv"),
        lambda: dp.save_hardware("h100", None),
        lambda: dp.read_table(GEMM, gpu=3),
        lambda: dp.read_table(GEMM, time_unit=3),
    ],
)
def test_an_argument_of_the_wrong_type_is_an_input_error(call):
    with pytest.raises(dp.InputError):
        call()
