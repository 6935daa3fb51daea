import itertools

import jax
import numpy as np
import pytest

import diffperf as dp
from diffperf.report.analytic import plot_roofline

GEMMS = dp.Gemm(np.array([1, 64, 8192]), 8192, 8192, "fp16")


def test_a_gemm_by_hand(h100):
    roof = dp.roofline(h100, GEMMS)
    one_row = 2 * (8192**2 + 2 * 8192) / 3350e9
    np.testing.assert_allclose(roof.time[::2], [one_row, 2 * 8192**3 / 989e12], rtol=1e-5)
    np.testing.assert_allclose(roof.ridge, 989e12 / 3350e9, rtol=1e-5)
    np.testing.assert_allclose(roof.attainable, roof.flops / roof.time, rtol=1e-5)
    assert list(roof.bound) == ["memory", "memory", "compute"]
    assert (roof.time < dp.simulate(h100, GEMMS).time).all()


@pytest.mark.parametrize(("gpu", "on_tensor_cores"), [("h100", True), ("l40s", False)])
def test_fp64_is_tensor_work_only_where_tensor_cores_have_it(gpu, on_tensor_cores):
    roof = dp.roofline(dp.load_hardware(gpu), dp.Gemm(np.array([1, 64, 8192]), 64, 64, "fp64"))
    np.testing.assert_array_equal(roof.tensor_flops, np.asarray(roof.flops) * on_tensor_cores)
    np.testing.assert_array_equal(roof.tensor_time, np.asarray(roof.compute_time) * on_tensor_cores)


def test_attention_counts_the_scores_under_its_mask(h100):
    cases = list(itertools.product([1, 5, 12], [12, 30], [0, 1, 4, 20], [0, 1]))
    queries, keys, window, causal = np.array(cases).T
    work = dp.Attention(1, queries, keys, 1, 1, window=window, causal=causal)
    for (q, k, w, masked), flops in zip(cases, dp.roofline(h100, work).flops.tolist(), strict=True):
        seen = [min(i + 1 if masked else k, w or k) for i in range(k - q, k)]
        assert flops == 4 * sum(seen)


def test_a_program_sums_what_this_gpu_runs(h100):
    gemm, cast = dp.Gemm(64, 64, 64, "fp8"), dp.Elementwise(1000, 500, flops=250)
    layer = [dp.Op(gemm, repeat=2), cast, dp.Collective("all_gather", 800, 8)]
    roof = dp.roofline(h100, dp.Program([dp.Op(layer, repeat=3), dp.Op(layer, remote=True), cast]))
    assert roof.flops == 6 * 2 * 64**3 + 4 * 250
    assert roof.memory_bytes == 6 * 4 * 64**2 + 4 * 1500
    assert float(roof.compute_time) == pytest.approx(12 * 64**3 / 1979e12 + 1000 / 67e12, 1e-5)
    assert float(roof.link_time) == pytest.approx(3 * 700 / 450e9)


def test_a_decode_step_reads_the_weights_once(h100):
    roof = dp.roofline(h100, dp.llm("llama-3-8b", "decode", batch=np.array([1, 2]), context=16))
    weights = 2 * (8.03e9 - 128256 * 4096)  # The embedding table is only indexed.
    np.testing.assert_allclose(roof.memory_bytes, weights, rtol=0.01)
    np.testing.assert_allclose(roof.flops, [weights, 2 * weights], rtol=0.01)


@pytest.mark.slow
def test_training_takes_three_passes_and_serving_more_than_decode(h100):
    def flops(phase, batch):
        return float(dp.roofline(h100, dp.llm("llama-3-8b", phase, batch=batch, context=256)).flops)

    weights = 8.03e9 - 128256 * 4096
    assert flops("train", 1) == pytest.approx(6 * weights * 256, rel=0.02)
    assert 1.5 < flops("serve", 64) / (2 * weights * 64) < 2  # As many prompt as output tokens.


def test_gradients_go_to_the_roof_that_binds(h100):
    slopes = jax.jit(jax.jacrev(lambda hw: dp.roofline(hw, GEMMS).time))(h100)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
    assert list(slopes.dram.bandwidth < 0) == [True, True, False]
    assert list(slopes.sm.count < 0) == [False, False, True]


def test_a_missing_precision_is_refused():
    with pytest.raises(dp.InputError, match="v100 has no bf16"):
        dp.roofline(dp.load_hardware("v100"), dp.Gemm(8, 8, 8))


def test_the_plot_puts_simulated_points_under_each_roof():
    lines = plot_roofline(GEMMS, "v100", "b200").axes[0].lines
    assert [line.get_ydata().max() for line in lines[::2]] == [125, 2250]
    for roof, points in zip(lines[::2], lines[1::2], strict=True):
        assert (points.get_ydata() < np.interp(points.get_xdata(), *roof.get_data())).all()
    with pytest.raises(dp.InputError, match="no FLOPs"):
        plot_roofline(dp.Collective("all_reduce", 8, 8))
