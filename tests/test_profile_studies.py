"""A profiled kernel in `explain`, `sweep`, `optimize` and `kernel`."""

import jax
import numpy as np
import pytest

import diffperf as dp
from diffperf.design.mix import Mix
from diffperf.design.study import load_study

COUNTERS = {"blocks": 4096, "threads": 256, "instructions": 2e8, "dram_bytes": 2e8, "l2_bytes": 8e8}
WORDS = ["kernel", *(f"{name}={value}" for name, value in COUNTERS.items())]
TABLE = """gpu,group,name,op,blocks,threads,instructions,dram_bytes,l2_bytes,sm_clock_mhz,time_us
h100,solver,stencil(float*),kernel,4096,256,2e8,2e8,8e8,,300
h100,solver,reduce(float*),kernel,512,128,1e7,4e7,4e7,,50
h100,other,scan(int*),kernel,512,128,1e7,4e7,4e7,1000,70
a100,solver,stencil(float*),kernel,4096,256,2e8,2e8,8e8,,500
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "app.csv").write_text(TABLE)

    def write(workload, rest=""):
        (tmp_path / "study.toml").write_text(f"[[workload]]\n{workload}\n{rest}")
        return tmp_path / "study.toml"

    return write


def counters(extra=""):
    return "\n".join(['op = "kernel"', *WORDS[1:], extra])


def seconds(path, gpu=None):
    loaded = load_study(path)
    return np.asarray(dp.simulate(gpu or loaded.hardware, loaded.mix().workloads[0]).time)


@pytest.mark.parametrize(
    ("selection", "gpu", "expected"),
    [
        ('group = "solver"', "h100", [300, 50]),
        ('kernel = ["Reduce", "stencil"]', "h100", [300, 50]),
        ('measured_on = "a100"', "a100", 500),
    ],
)
def test_rows_take_their_measured_times_on_their_gpu(study, selection, gpu, expected):
    found = seconds(study(f'profile = "app.csv"\n{selection}'), dp.load_hardware(gpu))
    assert found * 1e6 == pytest.approx(expected, rel=1e-4)


def test_a_locked_clock_describes_only_the_measurement(study, h100):
    path = study('profile = "app.csv"\nkernel = "scan"')
    at_that_clock = h100.replace({"sm.clock": "1000 MHz"})
    assert seconds(path, at_that_clock) == pytest.approx(70e-6, rel=1e-3)
    assert seconds(path) < 69e-6


def test_a_row_without_a_time_takes_the_simulated_one(study, h100):
    path = study('profile = "app.csv"\ngroup = "solver"')
    path.with_name("app.csv").write_text(TABLE.replace(",300", ","))
    bare = float(dp.simulate(h100, dp.Profile(**COUNTERS)).time)
    assert seconds(path) == pytest.approx([bare, 50e-6], rel=1e-4)


def test_changes_to_the_gpu_come_after_the_measurement(study):
    assert seconds(study(counters('time = "300 us"'))) == pytest.approx(300e-6, rel=1e-4)
    assert seconds(study(counters("time_us = 300"), '[set]\ndram.bandwidth = "-75%"')) > 400e-6


@pytest.mark.slow
def test_an_axis_changes_the_kernel_and_not_its_measurement(study, tmp_path):
    path = study(counters("time_us = 300"), "[sweep.axes]\ninstructions = [2e8, 2e10]")
    first, second = load_study(path).sweep(tmp_path / "rows.parquet").read()["time_s"].to_pylist()
    assert first == pytest.approx(300e-6, rel=1e-4)
    assert second > 2 * first


@pytest.mark.slow
def test_a_bare_profile_is_anchored_to_the_starting_hardware(h100, tmp_path):
    bare, sizes = dp.Profile(**COUNTERS), np.array([4, 50]) * 2.0**20
    rows = dp.sweep(h100, bare, {"l2.capacity": sizes}, tmp_path / "rows.parquet").read()
    expected = dp.simulate(h100.replace({"l2.capacity": sizes}), bare.measured_on(h100)).time
    np.testing.assert_allclose(rows["time_s"], expected, rtol=1e-5)
    assert expected[0] > 1.03 * expected[1]

    assert dp.sensitivities(h100, bare).steps["l2.capacity"].time < 0
    bounds, effort = {"l2.capacity": ("1 MiB", "200 MiB")}, {"steps": 0, "rounds": 20}
    best = dp.optimize(h100, bare, bounds, objective="area", limits={"time": "+1%"}, **effort)
    assert 25 * 2**20 < best.values["l2.capacity"] <= 50 * 2**20


def test_a_profile_that_knows_its_gpu_keeps_it(h100):
    known = dp.Profile(**COUNTERS).measured_on(dp.load_hardware("a10"))
    time = dp.sensitivities(h100, jax.device_get(known)).totals["time"]
    assert time == pytest.approx(float(dp.simulate(h100, known).time), rel=1e-4)


@pytest.mark.slow
def test_the_commands_take_counters_or_a_file(cli, study):
    table = study("").with_name("app.csv")
    for source in ([*WORDS, "time=300us"], ["kernel", f"profile={table}", "kernel=stencil"]):
        assert cli("kernel", *source, "--json").json["time_s"] == pytest.approx(300e-6, rel=1e-4)
        assert cli("explain", *source, "--set", "l2.capacity=4MiB", "--json").json["time_s"] > 31e-5
    assert cli("kernel", "kernel", f"profile={table}").refused("more than one", "kernel=NAME")


def test_rows_of_another_gpu_draw_a_warning(study):
    with pytest.warns(dp.DiffperfWarning, match="rows of a100.*measured_on"):
        load_study(study('profile = "app.csv"\ngpu = "a100"')).mix()


@pytest.mark.parametrize(
    ("workload", "axis", "cause"),
    [
        ('profile = "none.csv"', "", "none.csv"),
        ("profile = 3", "", "profile"),
        ('profile = "app.csv"\ngroup = "solvr"', "", "nearest is 'solver'"),
        ('profile = "app.csv"\nblocks = 3', "", "argument of kernel 'blocks'"),
        ('profile = "app.csv"\nmeasured_on = "b200"', "", "rows of a100, h100"),
        ('profile = "app.csv"\nmeasured_on = "h10"', "", "unknown GPU"),
        ('profile = "app.csv"', 'group = ["solver", "other"]', "group cannot be an axis"),
        (counters("time = 300"), "", "needs its unit"),
        (counters("time_us = -3"), "", "positive"),
        ('op = "kernel"\nblocks = 3', "", "kernel needs threads"),
    ],
)
def test_mistakes_are_named(cli, study, tmp_path, workload, axis, cause):
    path = study(workload, f"[sweep.axes]\nsm.count = [64]\n{axis}")
    assert cli("sweep", path, "--out", tmp_path / "rows.parquet").refused(cause)


def test_a_profile_in_a_program_is_anchored_too(h100):
    mix = Mix.of(dp.Program([dp.Op(dp.Profile(**COUNTERS))])).anchored(h100)
    assert mix.run(h100.replace({"l2.capacity": 2**22})).time > 1.03 * mix.run(h100).time


def test_the_commands_agree_on_a_profile(cli):
    smaller = "--set", "l2.capacity=2MiB", "--json"
    gain = cli("kernel", *WORDS, *smaller).json["speedup"]["ratio"]
    assert gain < 0.95
    compared = cli("compare", "h100", "h100", *WORDS, *smaller).json["simulated"]
    assert compared["speedup"] == pytest.approx(gain, rel=1e-3)
    timed = cli("kernel", *WORDS, "time=300us", "--json").json
    assert 290e-6 < timed["low_s"] < timed["high_s"] < 310e-6
