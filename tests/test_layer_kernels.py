"""Latent attention, scans, quantised weights, routing and dispatch, against what is known."""

import jax
import numpy as np
import pytest

import diffperf as dp
from diffperf.dtypes import STORED_BYTES, canonical_dtype
from diffperf.kernels.moe import RANDOM

DEEPSEEK = {"hidden": 7168, "experts": 256, "top_k": 8}


def time(hw, work):
    return np.asarray(dp.simulate(hw, work).time)


def test_stored_bytes_are_the_formats_published_bits():
    bits = {name: 8 * STORED_BYTES[canonical_dtype(name)] for name in ("mxfp4", "nvfp4", "AWQ")}
    assert bits == {"mxfp4": 4.25, "nvfp4": 4.5, "AWQ": 4.15625}


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: dp.Gemm(8, 8, 8, "int4"), "weights_dtype"),
        (lambda: dp.Moe(8, 8, 8, 4, 2, ["bf16", "int4"]), "int4 is only a format for weights"),
        (lambda: dp.Gemm(8, 8, 8, "fp8", weights_dtype="bf16"), "wider"),
        (lambda: dp.Moe(8, 8, 8, 4, 2, skew=-2), "skew"),
        (lambda: dp.Moe(8, 8, 8, 4, 2, skew="steep"), "skew"),
        (lambda: dp.Scan(1, 1, 4, 64, 64, key_heads=8), "key_heads"),
        (lambda: dp.Scan(1, 1, 4, 64, 64, rule="rwkv"), "mamba2"),
        (lambda: dp.LatentAttention(1, 1, 8, 0), "heads"),
        (lambda: dp.Dispatch(1, 8, 4, 5, 2), "top_k"),
        (lambda: dp.simulate(dp.load_hardware("a100"), dp.Gemm(8, 8, 8, "fp8_block")), "has no"),
    ],
)
def test_bad_input_is_named(build, words):
    with pytest.raises(dp.InputError, match=words):
        build()


def test_narrow_weights_help_decode_and_not_prefill_on_a_gpu_without_their_precision():
    work = dp.Gemm([[1], [8192]], 16384, 16384, weights_dtype=["bf16", "fp8", "mxfp4"])
    decode, prefill = time(dp.load_hardware("a100"), work)
    assert 1.6 < decode[0] / decode[1] < 2.1 and 2.5 < decode[0] / decode[2] < 3.9
    assert np.all(prefill[1:] > 0.95 * prefill[0])


def test_only_tensor_cores_with_fp4_take_mxfp4_weights_without_unpacking():
    b200, work = dp.load_hardware("b200"), dp.Gemm(8192, 8192, 8192, "fp8", weights_dtype="mxfp4")

    def issuing(hw, work):
        return dp.simulate(hw, work).counters["issue_utilisation"]

    assert issuing(b200, work) < 0.01
    assert issuing(b200.replace({"sm.fp4_ratio": 0}), work) > 0.1
    assert issuing(b200, dp.Gemm(8192, 8192, 8192, "fp8", weights_dtype="int4")) > 0.1


def test_experts_in_mxfp4_run_at_about_the_rate_of_fp8_on_b200():
    work = dp.Moe(8192, 4096, 4096, 32, 4, "fp8", weights_dtype=["fp8", "mxfp4"])
    fp8, mxfp4 = time(dp.load_hardware("b200"), work)
    assert 0.8 * fp8 < mxfp4 < 1.02 * fp8


def test_block_scales_reach_about_deepgemms_published_rate(h100):
    """Its README has up to 1,550 TFLOP/s on H800."""
    work = dp.Gemm(4096, 7168, 16384, "fp8_block")
    assert 1200e12 < work.flops / time(h100, work) < 1600e12


def test_latent_decode_reaches_flashmlas_published_rates(h100):
    """Its README has up to 3,000 GB/s and 660 TFLOP/s on H800."""
    work = dp.LatentAttention(128, [1, 2], 8192, [16, 128])
    streaming, multiplying = time(h100, work)
    assert 128 * 8192 * 576 * 2 / streaming == pytest.approx(3000e9, rel=0.1)
    assert 2 * 128 * 2 * 128 * 8192 * (576 + 512) / multiplying == pytest.approx(660e12, rel=0.2)


def test_sparse_decode_does_not_grow_with_the_context(h100):
    times = time(h100, dp.LatentAttention(64, 1, [4096, 131072], 128, top_k=[[2048], [0]]))
    assert times[0, 1] < 1.1 * times[0, 0] and times[1, 1] > 20 * times[1, 0]


@pytest.mark.parametrize("rule", ["delta", "mamba2"])
def test_a_scan_is_linear_in_its_length_and_decode_streams_its_state(h100, rule):
    short, long = time(h100, dp.Scan(8, [8192, 32768], 32, 128, 128, rule=rule))
    assert long / short == pytest.approx(4, rel=0.1)
    decode = time(h100, dp.Scan(512, 1, 32, 128, 128, rule=rule))
    assert 0.8 < 2 * 512 * 32 * 128 * 128 * 4 / decode / h100.dram.bandwidth < 1


@pytest.mark.parametrize(("tokens", "ep"), [(16, 1), (16, 8), (512, 8), (512, 32)])
def test_random_routing_matches_drawn_routings(h100, tokens, ep):
    picks = np.random.default_rng(0).random((200, tokens, 128)).argsort(-1)[..., :8]
    loads = np.array([np.bincount(x.ravel(), minlength=128) for x in picks]).reshape(200, ep, -1)
    busiest = loads[np.arange(200), loads.sum(-1).argmax(-1)]
    result = dp.simulate(h100, dp.Moe(tokens, 1024, 1024, 128, 8, ep=ep))
    assert result.mapping["active_experts"] == pytest.approx((busiest > 0).sum(-1).mean(), rel=0.05)
    assert result.flops / (6 * 1024**2) == pytest.approx(busiest.sum(-1).mean(), rel=0.06)


def test_balanced_routing_touches_every_expert_that_it_can(h100):
    result = dp.simulate(h100, dp.Moe(16, 1024, 1024, 128, 8, skew=[0, RANDOM]))
    assert np.round(result.mapping["active_experts"]).tolist() == [128, 82]


def test_the_experts_gradients_take_about_twice_their_forward_pass(h100):
    result = dp.simulate(h100, dp.Moe(16384, 4096, 14336, 8, 2, skew=0, backward=[False, True]))
    assert result.flops[1] == 2 * result.flops[0]
    assert 1.7 < result.time[1] / result.time[0] < 2.5


def test_low_latency_dispatch_matches_deepeps_published_times(h100):
    """Its README's table for H800, 128 tokens and 32 to 256 GPUs. No fit saw it."""
    published = np.array([[155, 173, 192, 194], [273, 314, 369, 360]]) * 1e-6
    ways = {"dtype": [["fp8"], ["bf16"]], "combine": [[False], [True]]}
    work = dp.Dispatch(128, gpus=[32, 64, 128, 256], mode="latency", **DEEPSEEK, **ways)
    np.testing.assert_allclose(time(h100, work), published, rtol=0.2)


def test_dispatch_follows_the_network_and_never_beats_it(h100):
    random = np.random.default_rng(0)
    sizes = (np.round(2 ** random.uniform(0, bits, 100)) for bits in (16, 13, 8))
    tokens, hidden, gpus = sizes
    mode, combine = random.choice(["throughput", "latency"], 100), random.choice(2, 100)
    work = dp.Dispatch(tokens, hidden, 256, 8, gpus, mode=mode, combine=combine)
    base = time(h100, work)
    assert np.all((base == 0) == (gpus == 1))
    assert np.all(base >= work.link_bytes() / float(h100.link.bandwidth + h100.nic.bandwidth))
    for path in ("link.bandwidth", "nic.bandwidth"):
        faster = time(h100.replace({path: "+100%"}), work)
        assert np.all(faster <= base * (1 + 1e-6)) and np.any(faster < 0.8 * base), path
    rack = dp.Dispatch(4096, gpus=64, **DEEPSEEK)
    assert time(h100.replace({"link.domain": 72}), rack) < 0.6 * time(h100, rack)
    slopes = jax.grad(lambda hw: dp.simulate(hw, work).time.sum())(h100)
    assert np.isfinite(jax.tree.leaves(slopes)).all() and slopes.nic.bandwidth < 0


def test_a_program_counts_dispatch_as_communication(h100):
    result = dp.simulate(h100, dp.Program([dp.Dispatch(128, gpus=16, **DEEPSEEK)]))
    assert result.compute == 0 and result.exposed_communication > 0.9 * result.time


@pytest.mark.parametrize(
    "work",
    [
        dp.Moe(16, 64, 64, 8, 2, weights_dtype="mxfp4", backward=True),
        dp.LatentAttention(1, 1, 64, 16, kv_dtype="fp8", top_k=32),
        dp.Scan(1, 64, 8, 128, 64, rule="mamba2", key_heads=2),
        dp.Dispatch(128, gpus=16, mode="latency", combine=True, **DEEPSEEK),
    ],
    ids=lambda work: type(work).__name__,
)
def test_a_table_keeps_every_argument(work, tmp_path):
    dp.write_table(dp.Table.of(work), tmp_path / "rows.csv")
    ((_, read),) = dp.read_table(tmp_path / "rows.csv").workloads()
    assert np.ravel(jax.tree.leaves(read)).tolist() == np.ravel(jax.tree.leaves(work)).tolist()
