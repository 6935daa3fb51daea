"""Compiled code is reused, and gives what one plain `jax.jit` of the simulator gives."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffperf as dp
from diffperf.models.config.source import BUILT_IN
from diffperf.sim.compiling import quick_jit
from diffperf.sim.rowwise import RowFunction
from diffperf.sim.stages import run_stage
from tests.random_kernels import random_work

COMPILED = "/jax/core/compile/backend_compile_duration"
LONG_TO_TRACE = ("attention", "moe", "latent_attention", "scan")
WINDOWS = {"sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"] * 16}


@contextlib.contextmanager
def compilations():
    """The names of the functions that are compiled, or read from the persistent cache."""
    names = []

    def listen(event, _, fun_name="", **__):
        if event == COMPILED:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def gradient(hw, work):
    return jax.grad(lambda design: dp.simulate(design, work).time)(hw)


def assert_same(found, expected, rtol=2e-4):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert isinstance(x, jax.Array) and (x.shape, x.dtype) == (y.shape, y.dtype), path
        np.testing.assert_allclose(x, y, rtol=rtol, atol=1e-9, err_msg=str(path))


def random_program(seed, count):
    random = np.random.default_rng(seed)

    def ops(count):
        return [
            dp.Op(
                dp.Elementwise(*2.0 ** random.uniform(14, 26, 2)),
                stream=random.choice(["a", "b", "c"]),
                after=[j for j in range(i) if random.uniform() < 0.2],
                repeat=random.choice([1, 2, 2.5]),
            )
            for i in range(count)
        ]

    nested = [dp.Op(ops(5), repeat=3), dp.Op(ops(4), stream="b"), dp.Op(ops(2), remote=True)]
    return dp.Program([*ops(count), *nested], cuda_graph=bool(seed % 2))


def test_other_sizes_shapes_and_hardware_compile_nothing(h100):
    others = [dp.load_hardware("b200"), h100.replace({"sm.count": [[100], [160]]})]
    with compilations() as first:
        dp.simulate(h100, dp.Gemm(1, 1, 1))
        jax.jit(lambda x: x + 1)(1.0)
    assert "jit(<lambda>)" in first  # The count does see a compilation.
    dp.simulate(h100, dp.Gemm(np.arange(1, 201), 64, 64))
    with compilations() as later:
        for hw in others:
            for m in (2**20, [1, 2, 3], np.arange(1, 41)):
                dp.simulate(hw, dp.Gemm(m, 777, 5, "fp8", cache="cold"))
        dp.simulate(h100, dp.Gemm(np.arange(1, 3001).reshape(3, -1), 512, 512))
    assert later == []


@pytest.mark.parametrize("kind", ["gemm", "elementwise", *map(slow, LONG_TO_TRACE)])
def test_a_built_in_kernel_and_its_gradient_run_in_numpy(h100, kind, monkeypatch):
    work = jax.tree.map(lambda leaf: leaf[2], random_work(kind, h100, 3))
    monkeypatch.setattr(RowFunction, "_one_by_one", lambda *_: pytest.fail("XLA ran it"))
    assert gradient(h100, work).dram.bandwidth <= 0 < dp.simulate(h100, work).time


def test_a_callers_jit_gets_only_the_code_of_its_workload(h100):
    def time(bandwidth, work):
        return dp.simulate(h100.replace({"dram.bandwidth": bandwidth}), work).time

    work = dp.Elementwise(2**26, 2**26)
    fixed = jax.jit(jax.value_and_grad(lambda bandwidth: time(bandwidth, work)))
    general = jax.jit(jax.value_and_grad(time))
    assert len(fixed.lower(2e12).as_text()) < 0.7 * len(general.lower(2e12, work).as_text())
    np.testing.assert_allclose(fixed(2e12), jax.value_and_grad(time)(2e12, work), rtol=1e-4)


def test_under_jit_a_fixed_program_that_cannot_run_takes_for_ever(h100):
    too_large = dp.TileKernel([dp.Slot("wait", "issue", delay=100)], 1, 1, shared_bytes=2**20)
    assert jax.jit(lambda: dp.simulate(h100, too_large).time)() == np.inf
    assert jax.eval_shape(lambda: dp.simulate(h100, dp.Program([too_large])).time).shape == ()


def test_a_simulation_runs_under_shard_map(h100):
    def time(bandwidth):
        work = dp.Collective("all_reduce", 2**24, gpus=8)
        return dp.simulate(h100.replace({"link.bandwidth": bandwidth}), work).time

    mesh, rows, rates = jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"), jnp.array([1e11, 4e11])
    sharded = jax.jit(jax.shard_map(time, mesh=mesh, in_specs=rows, out_specs=rows))
    np.testing.assert_allclose(sharded(rates), time(rates), rtol=1e-5)


def test_other_lists_of_ops_compile_nothing(h100):
    dp.simulate(h100, random_program(3, 2))
    with compilations() as later:
        for seed, count in enumerate((1, 7, 25)):
            dp.simulate(h100, random_program(seed, count))
    assert later == []


def test_other_models_phases_and_layouts_compile_nothing(h100):
    for phase in ("serve", "train"):
        dp.simulate(h100, dp.llm("mixtral-8x7b", phase, batch=2, tp=2, pp=2, dp=2, ep=4))
    with compilations() as later:
        for model in ("gpt2", "mixtral-8x7b", BUILT_IN["llama-3-8b"] | WINDOWS):
            for phase in ("prefill", "decode", "serve", "train"):
                for tp, pp, replicas in ((1, 1, 1), (2, 2, 4)):
                    ep = replicas if model == "mixtral-8x7b" else 1
                    layout = {"tp": tp, "pp": pp, "dp": replicas, "ep": ep}
                    step = dp.llm(model, phase, batch=8, context=512, **layout)
                    assert np.isfinite(np.asarray(dp.simulate(h100, step).time))
    assert later == []


def test_gradients_by_other_parameters_and_sizes_compile_no_model(h100):
    def time(bandwidth, size):
        hw = h100.replace({"dram.bandwidth": bandwidth})
        return dp.simulate(hw, dp.Elementwise(size, 2**26)).time

    gradient(h100, dp.Elementwise(1, 1))
    with compilations() as later:
        assert jax.grad(time, 0)(2e12, 2.0**26) < 0 < jax.grad(time, 1)(2e12, 2.0**26)
    assert "jit(one_kernel)" not in later


def test_the_gradient_of_another_program_compiles_nothing(h100):
    gradient(h100, random_program(0, 3))
    with compilations() as later:
        gradient(h100, random_program(1, 20))
    assert later == []


@pytest.mark.parametrize(("seed", "count"), [(1, 12), slow(0, 12), slow(2, 70)])
def test_a_padded_program_agrees_with_its_own_compilation(h100, seed, count):
    program = random_program(seed, count)
    assert_same(dp.simulate(h100, program), quick_jit(dp.simulate)(h100, program), rtol=1e-3)


@pytest.mark.slow
def test_a_training_step_agrees_with_its_own_compilation(h100):
    step = dp.llm("llama-3-70b", "train", batch=1024, tp=8, pp=4, dp=16)
    found, expected = dp.simulate(h100, step), quick_jit(dp.simulate)(h100, step)
    for name in ("time", "energy", "compute", "bubble", "flops", "memory", "fits", "mfu"):
        assert_same(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("work", [dp.Gemm(300, 4096, 4096), random_program(2, 6)])
@pytest.mark.slow
def test_a_gradient_agrees_with_its_own_compilation(h100, work):
    def elasticities(slopes):
        scale = dp.simulate(h100, work).time
        return np.array(jax.tree.leaves(slopes)) * np.array(jax.tree.leaves(h100)) / float(scale)

    found, expected = gradient(h100, work), quick_jit(gradient)(h100, work)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found))
    assert np.abs(elasticities(expected)).max() > 0.1
    np.testing.assert_allclose(elasticities(found), elasticities(expected), atol=1e-4)


def test_few_rows_many_rows_and_vmap_agree(h100):
    sizes = np.geomspace(2**10, 2**30, 1500, dtype=np.float32)
    many = dp.simulate(h100, dp.Elementwise(sizes, sizes))
    few = dp.simulate(h100, dp.Elementwise(sizes[::50], sizes[::50]))
    assert_same(few, jax.tree.map(lambda x: x[::50], many))
    assert_same(jax.vmap(lambda x: dp.simulate(h100, dp.Elementwise(x, x)))(sizes), many)
    assert dp.simulate(h100, dp.Elementwise(sizes[:0], 1)).time.shape == (0,)


def toy(rows, whole):
    """A function of two scalars, a vector and an integer."""
    (x, y), (weights, index) = rows, whole
    return {"smooth": jnp.sin(x * weights).sum() * y**2, "picked": weights[index] * x, "on": x > y}


def staged_loss(x, y, weights):
    out = run_stage(toy, (x, y), (weights, np.int32(1)))
    return jnp.sum(out["smooth"] + out["picked"] * out["on"])


def plain_loss(x, y, weights):
    out = jax.vmap(lambda x: toy((x, y), (weights, 1)))(x)
    return jnp.sum(out["smooth"] + out["picked"] * out["on"])


def backward_in_jit(loss):
    return lambda *at: jax.jit(jax.vjp(loss, *at)[1])(1.0)


def mapped_over_weights(loss):
    def run(x, y, weights):
        columns = weights[:, None] * jnp.linspace(1, 2, 900)
        return jax.vmap(jax.value_and_grad(loss, (1, 2)), (None, None, 1))(x, y, columns)

    return run


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        lambda loss: jax.value_and_grad(loss, (0, 1, 2)),
        lambda loss: jax.jacfwd(loss, (0, 1, 2)),
        lambda loss: jax.hessian(loss, (0, 1, 2)),
        lambda loss: jax.jacrev(jax.jacrev(loss, 2), 1),
        lambda loss: jax.jacrev(jax.jacfwd(loss, 1), 0),
        backward_in_jit,
        mapped_over_weights,
    ],
)
def test_a_stage_transforms_as_its_function_does(transform, x64):
    with jax.enable_x64(x64):
        at = jnp.array([0.3, 0.9, 1.4]), jnp.array(0.7), jnp.array([1.0, 2.0])
        found, expected = transform(staged_loss)(*at), transform(plain_loss)(*at)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, atol=1e-12 if x64 else 1e-4)


@pytest.mark.slow
def test_a_simulation_has_second_derivatives_in_x64():
    with jax.enable_x64(True):
        hw = dp.load_hardware("h100")
        program = dp.Program([dp.Op(dp.Elementwise(2**28, 2**28), repeat=3)])

        def time(scale):
            faster = hw.replace({"dram.bandwidth": hw.dram.bandwidth * scale})
            return dp.simulate(faster, program, smooth=True).time

        slope, step = jax.grad(time), 1e-4
        assert time(1.0).dtype == np.float64
        expected = (slope(1 + step) - slope(1 - step)) / (2 * step)
        assert jax.jacfwd(slope)(1.0) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.slow
def test_x64_mode_takes_hardware_and_work_that_were_made_outside_it(h100):
    program = random_program(0, 4)
    narrow = float(gradient(h100, program).dram.bandwidth)
    with jax.enable_x64(True):
        assert dp.simulate(h100, program).time.dtype == np.float64
        assert gradient(h100, program).dram.bandwidth == pytest.approx(narrow, rel=1e-3, abs=0)


def test_a_simulation_runs_with_jit_disabled(h100):
    expected = dp.simulate(h100, dp.Elementwise(2**20, 2**20))
    with jax.disable_jit():
        assert_same(dp.simulate(h100, dp.Elementwise(2**20, 2**20)), expected)


def test_an_operation_that_one_kernel_cannot_hold_still_compiles():
    numbers = np.array([3.0, 1.0, 2.0], np.float32)
    assert run_stage(lambda _, x: jnp.sort(x), (), numbers).tolist() == [1, 2, 3]


def test_a_stage_may_ignore_its_arguments():
    assert run_stage(lambda x, _: jnp.ones(()), np.arange(2.0)).tolist() == [1, 1]
    # NumPy has no rule for a cosine, so XLA compiles this one.
    assert run_stage(lambda x, _: jnp.cos(jnp.zeros(())), np.arange(2.0)).tolist() == [1, 1]
    assert jax.grad(lambda x: run_stage(lambda x, _: jnp.floor(x), x))(1.5) == 0
