from pathlib import Path

import jax
import numpy as np
import pytest

import diffperf as dp
from calibration import serving_runs
from diffperf.design.mix import Mix
from diffperf.fit.metrics import HELD_OUT

FAULTS = Path(__file__).parent / "files" / "faults"
CHAT = {"input_tokens": 1000, "output_tokens": 200, "length_spread": 0.2}


@pytest.fixture(scope="module")
def served(h100):
    def run(model="llama-3.1-8b", hw=h100, **options):
        return jax.device_get(dp.simulate(hw, dp.serve(model, **CHAT | options)))

    return run


@pytest.fixture(scope="module")
def closed_loop():
    def run(model, gpu="h100", **options):
        step = dp.llm(model, "serve", **options)
        return jax.device_get(dp.simulate(dp.load_hardware(gpu), step))

    return run


def test_one_client_sees_a_prefill_and_then_decode_steps(h100, served):
    result = served(concurrency=1)
    steps = dp.llm("llama-3.1-8b", "prefill", context=1000), dp.llm("llama-3.1-8b", context=1100)
    prefill, decode = (dp.simulate(h100, step).time for step in steps)
    assert 0.9 * prefill < result.ttft < prefill + 0.05
    assert 0.85 * decode < result.tpot < decode + 2e-3
    assert result.tokens_per_second == pytest.approx(200 / (result.ttft + 199 * result.tpot), 0.01)
    assert 150 < result.power < h100.power.tdp


def test_more_clients_trade_latency_for_throughput(served):
    result = served(concurrency=np.array([1, 8, 64, 256]))
    for figure in (result.tpot, result.ttft, result.tokens_per_second, result.running):
        assert (np.diff(figure) > 0).all()
    assert (result.ttft_p50 <= result.ttft_p99).all()


def test_replicas_share_the_traffic(served):
    one, four = served(concurrency=16), served(concurrency=64, dp=4)
    assert (four.tpot, four.running) == (one.tpot, one.running)
    assert four.tokens_per_second == pytest.approx(4 * one.tokens_per_second)


def test_each_feature_improves_what_it_is_for(served):
    base = served(concurrency=32)
    assert served(concurrency=32, prefix_tokens=900).ttft < 0.8 * base.ttft
    assert served(concurrency=32, draft_tokens=3, acceptance=0.8).tpot < 0.75 * base.tpot
    assert served(concurrency=32, draft_tokens=3, acceptance=0).tpot > base.tpot
    assert served(concurrency=32, prefill_replicas=1).tpot < 0.85 * base.tpot
    assert served(concurrency=32, max_running=8).running <= 8


def test_a_separate_pool_waits_for_the_cache_to_cross(h100, served):
    slow = h100.replace({"link.bandwidth": 1e9})
    quick, late = (served(hw=hw, concurrency=1, prefill_replicas=1).ttft for hw in (h100, slow))
    assert late - quick == pytest.approx(1000 * 2**17 / 1e9 / float(h100.link.efficiency), rel=0.1)


@pytest.mark.slow
def test_data_parallel_attention_has_room_for_more_latent_caches(served):
    def room(**layout):
        options = {"hw": dp.load_hardware("h200"), "input_tokens": 30_000, "concurrency": 128}
        result = served("deepseek-v3", **options, requests=128, ep=8, **layout)
        return result.sequences * layout.get("dp", 1)

    assert room(dp=8) > 4 * room(tp=8)


def test_goodput_counts_the_requests_within_both_limits(served):
    free = served(rate=15)
    half = served(rate=15, tpot=float(free.tpot_p50), ttft="60 s")
    assert free.goodput == free.tokens_per_second
    assert half.goodput == pytest.approx(free.goodput / 2, rel=0.05)


def test_long_prompts_cannot_beat_the_peak(closed_loop):
    assert closed_loop("qwen3-32b", tp=2, batch=3, context=8000, output_tokens=16).mfu < 0.7


@pytest.mark.parametrize(
    ("batch", "measured", "within"), [(64, 0.309, 0.3), (32, 0.237, 0.3), (16, 0.094, 0.35)]
)
def test_a_token_budget_bounds_a_step(closed_loop, batch, measured, within):
    sizes = {"batch": batch, "context": 9000, "output_tokens": 30}
    result = closed_loop(FAULTS / "dense_8b.json", "h200", **sizes)
    assert result.time == pytest.approx(measured, rel=within)


def test_without_graphs_the_host_sets_the_pace(closed_loop):
    sizes = {"context": 128, "output_tokens": 128}
    runs = (closed_loop(FAULTS / "dense_7b.json", "a100", **sizes, cuda_graph=x) for x in (1, 0))
    np.testing.assert_allclose([x.time for x in runs], [13e-3, 22.5e-3], rtol=0.2)


def test_pipeline_stages_overlap(closed_loop):
    sizes = {"batch": 48, "context": 4096, "output_tokens": 64}
    one, four = (closed_loop("llama-3.1-8b", **sizes, pp=pp).tokens_per_second for pp in (1, 4))
    assert 2.5 < four / one <= 4


def test_requests_without_room_wait(closed_loop, cli):
    many, more = (closed_loop("llama-3-8b", batch=x).sequences for x in (256, 1024))
    assert many == pytest.approx(more, rel=0.02)
    run = cli(
        "llm", FAULTS / "dense_72b.json", "--phase=serve", "--tp=2", "--batch=8", "--context=7936"
    )
    assert "the others wait" in run.err


@pytest.mark.parametrize(
    ("load", "names"), [({"concurrency": 32}, ["tpot"]), ({"rate": 12}, ["tpot", "ttft"])]
)
@pytest.mark.slow
def test_gradients_match_finite_differences(h100, load, names):
    """The time to first token jumps as requests regroup. Its own finite differences vary by 10%
    with their step, and in a closed loop by more, so it is left out there."""
    step, paths = dp.serve("llama-3.1-8b", **CHAT, **load), ("dram.bandwidth", "sm.count")

    def figures(scales):
        design = h100.replace({x: h100.get(x) * scales[i] for i, x in enumerate(paths)})
        result = dp.simulate(design, step, smooth=True)
        return jax.numpy.stack([getattr(result, name) for name in names])

    nudges = 0.08 * np.eye(2)
    real = np.transpose([(figures(1 + x) - figures(1 - x)) / 0.16 for x in nudges])
    for name, slopes, expected in zip(names, jax.jacrev(figures)(np.ones(2)), real, strict=True):
        np.testing.assert_allclose(slopes, expected, rtol={"tpot": 0.1, "ttft": 0.2}[name])


def test_the_command_has_the_fixed_keys_and_plots(cli, served, tmp_path):
    sizes = [
        "llama-3.1-8b",
        "--input-tokens",
        "1000",
        "--output-tokens",
        "200",
        "--length-spread",
        "0.2",
    ]
    report = cli("serve", *sizes, "--rate", 10, "--plot", tmp_path / "a.png", "--json").json
    assert report["tpot_s"] == pytest.approx(served(rate=10).tpot)
    assert report["low_tpot_s"] < report["tpot_s"] < report["tpot_p99_s"]
    assert report["ttft_s"] < report["ttft_p99_s"]
    assert (report["gpus"], round(report["tokens_per_second"], -2)) == (1, 2000)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    past = cli("serve", *sizes, "--rate", 500, "--json")
    assert (past.json["overloaded"], past.json["ttft_s"], past.json["tpot_s"]) == (True, None, None)
    assert "overload" in past.err


def test_listed_requests_are_served_in_the_order_of_their_arrival(h100, cli, tmp_path):
    path, rows = tmp_path / "requests.csv", ["900,300,40", "0,2000,10", "20,100,50"]
    path.write_text("\n".join(["arrival_ms,input_tokens,output_tokens", *rows]))
    columns = {"arrival_s": [0, 0.02, 0.9], "input_tokens": [2000, 100, 300]}
    step = dp.serve("llama-3.1-8b", requests=columns | {"output_tokens": [10, 50, 40]})
    report = cli("serve", "llama-3.1-8b", "--requests", path, "--json").json
    assert report["ttft_s"] == pytest.approx(dp.simulate(h100, step).ttft)

    path.write_text(path.read_text().replace("300", "900000"))
    assert cli("serve", "llama-3.1-8b", "--requests", path).refused("line 2", "can never fit")


def test_every_listed_request_counts_on_several_replicas(h100):
    columns = {"input_tokens": [100, 8000] * 20, "output_tokens": [10, 200] * 20}
    requests = columns | {"arrival_s": 2.0 * np.arange(40)}  # So far apart that none meets another.
    servers = (dp.serve("llama-3.1-8b", requests=requests, dp=x) for x in (1, 2, 64))
    one, two, many = (jax.device_get(dp.simulate(h100, x)) for x in servers)
    assert one.tokens_per_second == pytest.approx(4200 / 80, rel=0.02)
    for name in ("tokens_per_second", "tpot", "ttft"):
        assert getattr(two, name) == pytest.approx(getattr(one, name), rel=0.02)
    assert many.tokens_per_second == pytest.approx(one.tokens_per_second, rel=0.01)
    assert many.power < two.power < one.power
    assert many.bottleneck == one.bottleneck == "dram"  # Idle time is no stall.
    assert sum(many.stalls.values()) == pytest.approx(many.cycles, rel=0.01)


def test_a_replica_keeps_to_its_limits_and_its_requests(served):
    assert served(concurrency=8, max_running=1, pp=4).running <= 1
    alone, spare = (served(concurrency=x, dp=x, requests=1) for x in (1, 8))
    assert spare.tokens_per_second == pytest.approx(alone.tokens_per_second)


def test_a_pipeline_queues_requests_that_fit_only_one_at_a_time(served):
    options = {"pp": 3, "input_tokens": 120_000, "length_spread": 0}
    one, two = (served("llama-3.1-70b", concurrency=x, **options) for x in (1, 2))
    assert two.ttft > 1.5 * one.ttft


def test_a_shared_prefix_is_stored_once(served):
    result = served(concurrency=128, input_tokens=8000, prefix_tokens=7500, length_spread=0)
    assert result.fits
    token_bytes = 32 * 2 * 8 * 128 * 2  # Layers, keys and values, heads, their width, bf16.
    assert result.memory["kv_cache"] == pytest.approx((128 * 700 + 7500) * token_bytes, rel=0.01)


def test_a_row_that_cannot_fit_is_named(h100):
    rows = [{"op": "serve", "model": "llama-3.1-70b", "rate": 0.1, "tp": x, **CHAT} for x in (4, 1)]
    with pytest.warns(dp.DiffperfWarning, match="row 2: the run does not fit"):
        dp.predict(rows, h100)


def test_a_list_that_arrives_too_fast_is_overload(cli, served, tmp_path):
    path, most = tmp_path / "requests.csv", served(rate=500).most_rate
    for rate in (0.7 * most, 500):
        rows = (f"{i / rate},1000,200" for i in range(1500))
        path.write_text("\n".join(["arrival_s,input_tokens,output_tokens", *rows]))
        run = cli("serve", "llama-3.1-8b", "--requests", path, "--json")
        assert run.json["overloaded"] == ("overload" in run.err) == (rate > most)
    assert run.json["most_rate"] == pytest.approx(most, rel=0.25)


def test_a_study_does_not_take_overload_for_a_latency(h100):
    server = dp.serve("llama-3.1-8b", **CHAT, rate=500)
    assert Mix.of(server).run(h100).time == np.inf
    with pytest.raises(dp.InputError, match=r"overload.*lower the rate"):
        Mix.of(server).normalized(h100)


def test_what_would_be_ignored_is_named(cli, tmp_path):
    path = tmp_path / "requests.csv"
    path.write_text("arrival_ms,input_tokens,output_tokens,cache_tokens\n0,900,10,800\n")
    listed = "serve", "llama-3.1-8b", "--requests", path
    err = cli(*listed, "--concurrency", 1, "--acceptance", 0.5).err
    assert all(x in err for x in ("'arrival_ms'", "mean 'cached_tokens'", "--acceptance"))
    assert cli(*listed, "--prefix-tokens", 800).refused("cached_tokens")
    assert "--recompute: no effect" in cli("llm", "llama-3.1-8b", "--recompute").err


def test_a_measured_run_is_carried_with_its_first_token(h100):
    row = {"op": "serve", "model": "llama-3.1-8b", "concurrency": 8, "tpot_ms": 10, **CHAT}
    rows = [row | {"ttft_ms": x} for x in (60, 900)]
    same = dp.predict(rows, h100, measured_on=h100)
    assert same.ttft == pytest.approx([0.06, 0.9])
    busy_clients = same.tokens_per_second * (same.ttft + 199 * same.time) / 200  # Little's law.
    assert np.all((busy_clients > 7.5) & (busy_clients <= 8))  # Some idle as the run ends.
    faster = dp.predict(rows, h100.replace({"dram.bandwidth": 6e12}), measured_on=h100)
    assert np.all(faster.tokens_per_second > 1.1 * same.tokens_per_second)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("llama-3-8b", ["concurrency", "rate"]),
        ("llama-3-8b --rate 1 --concurrency 1", ["either"]),
        ("llama-3-8b --rate -1", ["rate must be positive"]),
        ("llama-3-8b --rate 1 --length-spread 20", ["length_spread", "share"]),
        ("llama-3-8b --rate 1 --prefix-tokens 100", ["prefix_tokens"]),
        ("llama-3-8b --rate 1 --stack ollama", ["ollama", "vllm"]),
        ("llama-3-70b --rate 1", ["can never fit", "raise tp"]),
        ("llama-3-70b --rate 1 --tp 4 --prefill-replicas 1 --prefill-tp 1", ["raise prefill_tp"]),
    ],
)
def test_the_command_refuses_bad_input(cli, arguments, words):
    sizes = "--input-tokens", 100, "--output-tokens", 10
    assert cli("serve", *arguments.split(), *sizes).refused(*words)


@pytest.mark.filterwarnings("ignore::diffperf.DiffperfWarning")
def test_held_out_dense_runs_are_as_accurate_as_documented(h100):
    table = serving_runs.tables(built_in=True)["h100"]
    dense = table.take(table.families()["serve"])
    unseen = dense.take(dense.group_hash() < HELD_OUT)
    unseen = unseen.take(serving_runs.possible(unseen, h100))
    assert dp.validate(unseen, h100).overall.mape == pytest.approx(0.108, abs=0.005)


@pytest.mark.slow
def test_runs_calibrate_their_stack_and_predict_its_figures(h100, cli, tmp_path):
    """The rows are simulated, with a stack that is known to be slower."""
    rows = [
        {"op": "serve", "model": "llama-3.1-8b", "stack": "sglang", "concurrency": x, **CHAT}
        for x in (1, 2, 4, 8, 16, 32, 48, 64)
    ]
    slower = h100.replace({"runtime.sglang_step": 4e-3})
    dp.write_table(dp.read_table(rows), tmp_path / "runs.csv")
    real = dp.predict(dp.read_table(rows), slower).time
    table = dp.read_table([row | {"tpot_ms": x * 1e3} for row, x in zip(rows, real, strict=True)])
    fit = dp.calibrate(table, h100, holdout=0, steps=60)
    assert dp.validate(table, fit.hardware).overall.mape < 0.04
    assert all("sglang" in path for path in fit.parameters)

    cli("predict", tmp_path / "runs.csv", "--out", tmp_path / "out.csv")
    header = (tmp_path / "out.csv").read_text().splitlines()[0]
    added = "predicted_ttft_ms predicted_tpot_ms low_tpot_ms high_tpot_ms predicted_tokens_per_s"
    assert all(name in header for name in (*added.split(), "predicted_power_w"))
