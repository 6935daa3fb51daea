"""Kernels known by their counters, and carrying a measured time to another GPU."""

import csv

import jax
import numpy as np
import pytest

import diffperf as dp

STREAM = {"blocks": 2**18, "threads": 256, "instructions": 1e9, "dram_bytes": 1.6e9}
DOUBLES = {"blocks": 2**14, "threads": 256, "instructions": 1.1e11, "dram_bytes": 1e6}
DOUBLES |= {"fp64_flops": 2e11}


@pytest.fixture(scope="module")
def a100():
    return dp.load_hardware("a100")


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "solver.csv"
    path.write_text(
        "op,blocks,threads,instructions,dram_bytes,fp64_flops,time_us,seen_ipc\n"
        "kernel,262144,256,1e9,1.6e9,,1000,0.4\n"
        "kernel,16384,256,1.1e11,1e6,2e11,25000,1.9\n"
    )
    return path


@pytest.mark.parametrize("gpu", ["v100", "a100", "h100", "rtx3080", "b200"])
def test_random_profiles_respect_the_datasheet(gpu):
    hw, random = dp.load_hardware(gpu), np.random.default_rng(0)
    blocks, threads, each, sizes = np.round(
        2 ** random.uniform(0, [[20], [10], [14], [34]], (4, 1000))
    )
    instructions = blocks * threads * each
    fp32, fp64 = instructions * random.random((2, 1000))
    work = dp.Profile(blocks, threads, instructions, sizes, fp32_flops=fp32, fp64_flops=fp64)
    result, cycles = jax.device_get(dp.simulate(hw, work)), float(hw.sm.count * hw.sm.clock)
    bounds = (
        sizes / hw.dram.bandwidth,
        fp32 / (cycles * hw.sm.fp32_rate),
        fp64 / (cycles * hw.sm.fp64_rate),
    )
    assert np.all(np.isfinite(result.time) & (result.time * 1.0001 >= np.max(bounds, axis=0)))
    np.testing.assert_allclose(sum(result.stalls.values()), result.cycles, rtol=1e-4)


def test_a_stream_nears_the_bandwidth_and_follows_it(h100):
    def time(hw):
        return dp.simulate(hw, dp.Profile(**STREAM)).time

    assert 0.65 < STREAM["dram_bytes"] / time(h100) / h100.dram.bandwidth < 0.97
    assert jax.grad(time)(h100).dram.bandwidth * h100.dram.bandwidth / time(h100) < -0.5


def test_few_warps_cannot_hide_the_latency(h100):
    many, few = dp.simulate(h100, dp.Profile(**STREAM, shared_bytes=np.array([0, 200e3]))).time
    assert few > 1.5 * many


def test_one_thread_does_not_wait_for_traffic_that_it_could_not_ask_for(h100):
    """A profiler counts megabytes of its own beside an empty kernel."""
    assert dp.simulate(h100, dp.Profile(1, 1, 20, 1e5, l1_bytes=2e6)).time < 20e-6


def test_a_measured_time_holds_on_its_own_gpu_and_a_cache_changes_the_traffic(a100):
    work = dp.Profile(**STREAM, l2_bytes=6e9).measured_on(a100, 1.5e-3)
    assert dp.simulate(a100, work).time == pytest.approx(1.5e-3, rel=1e-5)
    sizes = a100.replace({"l2.capacity": a100.l2.capacity * np.array([1 / 8, 1, 8])})
    small, same, large = dp.simulate(sizes, work).dram_bytes
    assert small > same == pytest.approx(STREAM["dram_bytes"]) and same > large


def test_a_carried_time_follows_the_resource_that_limits_it(table, a100):
    a10 = dp.load_hardware("a10")
    carried = dp.predict(table, a10, measured_on=a100)
    expected = [
        a100.dram.bandwidth / a10.dram.bandwidth,
        np.divide(*(hw.sm.count * hw.sm.clock * hw.sm.fp64_rate for hw in (a100, a10))),
    ]
    np.testing.assert_allclose(carried.time / [1e-3, 25e-3], expected, rtol=0.3)
    assert np.all((carried.low < carried.time) & (carried.time < carried.high))


def test_the_command_carries_times_and_keeps_observations(cli, table, tmp_path):
    out = tmp_path / "carried.csv"
    run = cli("predict", table, "--measured-on", "a100", "--hardware", "a100", "--out", out)
    assert run.status == 0, run.err
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [float(row["predicted_us"]) for row in rows] == pytest.approx([1000, 25000], rel=1e-4)
    assert [row["seen_ipc"] for row in rows] == ["0.4", "1.9"]


def test_a_block_that_the_other_gpu_has_no_room_for_is_refused_with_its_row():
    rows = [{"op": "kernel", **STREAM, "shared_bytes": x} for x in (0, 150_000)]
    with pytest.raises(
        dp.InputError, match=r"row 2: a profiled kernel does not fit.*shared memory"
    ):
        dp.predict(rows, "rtx4090")


def test_a_row_without_a_time_cannot_be_carried(cli, table):
    table.write_text(table.read_text().replace("25000", ""))
    assert cli("predict", table, "--measured-on", "a100").refused("line 3", "there is no time")


@pytest.mark.parametrize(
    "counter",
    [{"threads": 4096}, {"l2_hit_rate": 85}, {"fp32_flops": 1e12}, {"warp_instructions": 10}],
    ids=str,
)
def test_an_absurd_counter_is_named(counter):
    with pytest.raises(dp.InputError, match=next(iter(counter))):
        dp.Profile(**STREAM | counter)


def test_a_kernel_that_beats_the_model_stays_within_the_power_limit(h100, a100):
    work = dp.Profile(1024, 256, 3e9, 2e8, tensor_flops=1.37e11, clock="sustained")
    fast = work.measured_on("a100", dp.simulate(a100, work).time / 2)
    assert dp.simulate(h100.replace({"power.tdp": 300}), fast).power <= 300.1


def test_a_locked_clock_widens_a_carried_interval_and_keeps_the_power_limit(a100):
    row = {"op": "gemm", "m": 4096, "n": 4096, "k": 4096, "dtype": "bf16", "clock": "sustained"}
    rows = [row | {"time_us": 680, "power_w": 290, "sm_clock_mhz": x} for x in (None, 1095)]
    carried = dp.predict(rows, a100, measured_on=a100)
    free, locked = np.log(carried.high / carried.time)
    assert locked > 2 * free
    assert 290 < carried.power[1] <= 1.001 * a100.power.tdp
