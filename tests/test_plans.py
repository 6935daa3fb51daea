import itertools
import shlex

import numpy as np
import pytest

import diffperf as dp
from diffperf.models.config import load_model
from diffperf.plans.launch import launch_command
from diffperf.plans.serving import shapes_to_try, with_prefill_pools
from tests.browser import columns_of

TRAFFIC = {"input_tokens": 1000, "output_tokens": 200}
FLAGS = ["llama-3.1-8b", "--gpus", "2", "--input-tokens", "1000", "--output-tokens", "200"]


def test_a_deployment_meets_its_limits_and_beats_a_plain_search(h100, cli, tmp_path):
    limits, page = ["--ttft=300ms", "--tpot=12ms"], tmp_path / "plan.html"
    report = cli("plan", *FLAGS, *limits, "--price=2", "--report", page, "--json").json
    best, front = report["best"], report["front"]
    assert all(x["ttft_s"] <= 0.3 and x["tpot_s"] <= 0.012 for x in front)
    for key in ("tokens_per_second_per_gpu", "tpot_s"):
        assert (np.diff([x[key] for x in front]) < 0).all()
    tokens_an_hour = best["tokens_per_second_per_gpu"] * 3600
    assert best["dollars_per_million_tokens"] == pytest.approx(2e6 / tokens_an_hour)
    assert f"--tensor-parallel-size {best['tp']}" in best["command"]

    def served(**layout):
        return dp.simulate(h100, dp.serve("llama-3.1-8b", **TRAFFIC, length_spread=0.2, **layout))

    names = ["tp", "pp", "dp", "dtype", "kv_dtype", "concurrency", "prefill_replicas"]
    assert served(**{name: best[name] for name in names}).tpot == pytest.approx(
        best["tpot_s"], 1e-4
    )
    for layout in {x["bottleneck"]: x for x in front}.values():
        assert served(**{name: layout[name] for name in names}).bottleneck == layout["bottleneck"]
    shown = columns_of(page)
    over = (np.array(shown["ttft_s"]) > 0.3) | (np.array(shown["tpot_s"]) > 0.012)
    assert over.any()
    assert ["limit" in reason for reason in shown["why unfit"]] == over.tolist()
    assert shown["Launch it"][: len(front)] == [layout["command"] for layout in front]
    for tp, clients in itertools.product((1, 2), range(20, 260, 40)):
        other = served(tp=tp, dp=2 // tp, concurrency=clients, dtype="fp8", kv_dtype="fp8")
        if other.ttft <= 0.3 and other.tpot <= 0.012:
            assert other.tokens_per_second < 1.02 * best["tokens_per_second"]


def test_what_is_stated_is_held_fixed():
    found = dp.plan("llama-3.1-8b", gpus=2, **TRAFFIC, tp=1, dtype="bf16", disaggregated=True)
    assert {(x["tp"], x["dtype"], x["prefill_replicas"]) for x in found.front} == {(1, "bf16", 1)}


@pytest.mark.parametrize(
    ("fixed", "pools"),
    [
        ({}, [(1, 3), (2, 2), (3, 1)]),
        ({"dp": 2}, [(2, 2)]),
        ({"dp": 4}, []),
        ({"prefill_tp": 2}, [(1, 1), (2, 1)]),
    ],
)
def test_a_prefill_pool_takes_the_gpus_that_the_stated_options_leave(fixed, pools):
    found = with_prefill_pools(load_model("llama-3-8b"), 4, 8, {"tp": 1, "pp": 1, "ep": 1}, fixed)
    assert [(x["dp"], x["prefill_replicas"]) for x in found] == pools


def test_a_stated_prefill_pool_counts_against_the_gpus():
    shapes = shapes_to_try(load_model("llama-3-8b"), 4, 8, {"prefill_replicas": 2})
    assert [(x["tp"], x["pp"], x["dp"]) for x in shapes] == [(1, 1, 2), (1, 2, 1)]


def test_replicas_that_share_experts_stay_together_where_tp_does_not_divide_ep():
    layout = {"tp": 8, "pp": 1, "dp": 6, "ep": 12}
    found = with_prefill_pools(load_model({"model_type": "qwen2_moe"}), 48, 8, layout, {})
    assert [(x["dp"], x["prefill_tp"]) for x in found] == [(3, 8)]
    layout |= {"concurrency": 6, "disaggregated": False, "stack": "sglang"}
    command = launch_command("model", layout | {"dtype": "checkpoint", "kv_dtype": "bf16"})
    assert "Run: 2 of these" in command
    assert "--tp-size 24 --dp-size 3" in command
    narrow = launch_command(
        "model", layout | {"dtype": "bf16", "kv_dtype": "bf16"}, weights_dtype="int4"
    )
    assert "checkpoint in bf16 with int4 weights" in narrow
    drafting = launch_command(
        "model", layout | {"dtype": "bf16", "kv_dtype": "bf16"}, draft_tokens=3
    )
    assert "speculative decoding that drafts 3 tokens" in drafting


@pytest.mark.slow
def test_a_training_plan_beats_every_layout_of_a_plain_search(h100, cli):
    sizes = {"batch": 32, "context": 4096}
    report = cli(
        "plan", "llama-3-8b", "--phase=train", "--gpus=8", "--batch=32", "--context=4096", "--json"
    ).json
    times, memory = np.array([[x["time_s"], x["memory_bytes"]] for x in report["front"]]).T
    assert (np.diff(times) > 0).all()
    assert (np.diff(memory) < 0).all()
    for layout in {x["recompute"]: x for x in report["front"]}.values():
        again = cli(*shlex.split(layout["command"])[1:], "--json").json
        assert again["time_s"] == pytest.approx(layout["time_s"], rel=1e-6)
        assert again["bottleneck"] == layout["bottleneck"]
    for tp, pp, microbatch in itertools.product((1, 2, 4), (1, 2), (1, 2)):
        layout = {"tp": tp, "pp": pp, "dp": 8 // (tp * pp), "microbatch": microbatch}
        other = dp.simulate(h100, dp.llm("llama-3-8b", "train", **sizes, **layout))
        assert not other.fits or other.time >= times[0] * 0.999


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([*FLAGS, "--tpot=1ms"], ["the nearest (tp=2", "tpot limit of 1"]),
        ([*FLAGS, "--tpot=fast"], ["tpot"]),
        ([*FLAGS, "--batch=8"], ["--batch is for --phase train"]),
        (["llama-3.1-405b", *FLAGS[1:]], ["do not fit on 2"]),
        (
            ["llama-3-70b", "--phase", "train", "--gpus", "2", "--batch", "8", "--context", "2048"],
            ["no layout fits"],
        ),
        (["gpt2", "--phase", "train", "--gpus", "2", "--batch", "8"], ["needs context"]),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(cli, arguments, words):
    assert cli("plan", *arguments).refused(*words)


@pytest.mark.parametrize(
    ("stack", "flags"),
    [
        ("vllm", "--tensor-parallel-size 1 --data-parallel-size 8 --enable-expert-parallel"),
        ("sglang", "--tp-size 8 --dp-size 8 --enable-dp-attention --ep-size 8"),
        ("trtllm", "--tp_size 8 --ep_size 8"),
    ],
)
def test_each_stack_spells_data_parallel_attention_its_own_way(stack, flags):
    layout = {"tp": 1, "pp": 1, "dp": 8, "ep": 8, "concurrency": 64, "disaggregated": False}
    layout |= {"stack": stack, "dtype": "checkpoint", "kv_dtype": "bf16"}
    line = launch_command("my models/a;b", layout).splitlines()[-1]
    assert flags in line
    assert "my models/a;b" in shlex.split(line)
