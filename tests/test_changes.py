"""Values of parameters and sizes: signs, missing units, colliding keys and limits."""

import re
from pathlib import Path

import numpy as np
import pytest

import diffperf as dp
from diffperf.design.metrics import parse_limit
from diffperf.design.sampling import Plan
from diffperf.documents import read_document
from diffperf.hardware.model import PARAMETERS

FAULTS = Path(__file__).parent / "files" / "faults"


def load(tmp_path, text, name="gpu.toml"):
    (tmp_path / name).write_text(text)
    return dp.load_hardware(tmp_path / name)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("sm.count=+10", 142),
        ("sm.count= - 12", 120),
        ("dram.bandwidth=+1TB/s", 4.35e12),
        ("power.tdp=-100 W", 600),
        ("sm.count=10", 10),
    ],
)
def test_a_signed_value_is_a_change(cli, setting, value):
    shown = cli("hardware", "h100", "--set", setting, "--json").json["parameters"]
    assert shown[setting.partition("=")[0]]["value"] == pytest.approx(value)


def test_a_signed_value_is_a_change_in_files_bounds_and_axes(tmp_path, h100):
    assert dp.load_hardware(FAULTS / "plus.toml").sm.count == 144
    assert load(tmp_path, 'base = "h100"\nsm.count = +12 # more').sm.count == 144
    more = load(tmp_path, 'base = "h100"\npeak.fp8 = "+21 TFLOP/s"\npeak.fp32 = "+100%"')
    assert (more.peak("fp8"), more.peak("fp32")) == pytest.approx((2e15, 134e12))
    assert h100.replace({"sm.count": ["+1", "2"]}).sm.count.tolist() == [133, 2]
    space = dp.Space(h100, {"sm.count": ("-32", "+8")})
    assert (space.low, space.high) == (100, 140)
    plan = Plan.of({"sm.count": ["-2", 64, "+2"]}, h100, "grid", None, 0)
    assert plan.axes["sm.count"].values.tolist() == [130, 64, 134]


def test_a_plus_sign_in_text_is_left_alone(tmp_path):
    text = 'a = "x = +1" # +2\nb = \'\'\'\n+3\'\'\'\nc = """ " +4"""\nd = [+5, 1e+3]'
    (tmp_path / "signs.toml").write_text(text)
    expected = {"a": "x = +1", "b": "+3", "c": ' " +4', "d": ["+5", 1000]}
    assert read_document(tmp_path / "signs.toml") == expected


@pytest.mark.parametrize(
    ("path", "bare", "meant"),
    [
        ("dram.latency", "500", 500e-9),
        ("dram.latency", 500, 500e-9),
        ("nic.latency", "5", 5e-6),
        ("dram.bandwidth", "3350", 3.35e12),
        ("dram.bandwidth", "+100", 3.45e12),
        ("sm.clock", "1755", 1.755e9),
        ("sm.tensor_memory", "256", 2**18),
    ],
)
def test_a_bare_number_far_out_of_range_is_refused_with_a_unit_that_works(h100, path, bare, meant):
    with pytest.raises(dp.InputError, match="unit") as refusal:
        h100.replace({path: bare})
    advised = re.search(r"as in '(.*?)'", str(refusal.value))[1]
    assert h100.replace({path: advised}).get(path) == pytest.approx(meant)


def test_no_time_takes_a_bare_number_of_milliseconds_or_less(h100):
    for path in (path for path, spec in PARAMETERS.items() if spec.unit == "s"):
        with pytest.raises(dp.InputError, match="unit"):
            h100.replace({path: "50"})


def test_a_bare_number_is_refused_in_files_and_axes(cli, h100):
    assert cli("hardware", FAULTS / "lat_bare.toml").refused("dram.latency", "'500 ns'")
    assert cli("hardware", "h100", "--set", "l2.bandwidth=5.5e12").refused("B/cycle")
    assert cli("hardware", "h100", "--set", "package.enabled_fraction=90").refused("0.9")
    with pytest.raises(dp.InputError, match="400 ns"):
        Plan.of({"dram.latency": [400, 500]}, h100, "grid", None, 0)


def test_a_value_with_its_unit_may_be_far_out_of_range_and_be_saved(tmp_path, h100):
    dp.save_hardware(h100.replace({"dram.latency": "2 s"}), tmp_path / "slow.json")
    with pytest.warns(dp.DiffperfWarning, match="far outside"):
        assert dp.load_hardware(tmp_path / "slow.json").dram.latency == 2


def test_tables_that_differ_only_in_case_are_both_read():
    gpu = dp.load_hardware(FAULTS / "dupcase.toml")
    assert (gpu.dram.bandwidth, gpu.dram.capacity) == pytest.approx((4.8e12, 141e9))


@pytest.mark.parametrize(
    "text",
    [
        'base = "h100"\nsm.count = 1\nSM.count = 2',
        'base = "h100"\n"sm.count" = 1\nsm.Count = 2',
        'base = "h100"\nBASE = "a100"',
        'base = "h100"\npeak.fp16 = "900 TFLOP/s"\npeak.half = "800 TFLOP/s"',
        'base = "h100"\npeak.fp8 = "2 PFLOP/s"\nsm.fp8_ratio = 4',
        '{"base": "h100", "sm": {"count": 1}, "sm": {"clock": 2e9}}',
    ],
)
def test_keys_that_collide_are_refused(tmp_path, text):
    with pytest.raises(dp.InputError, match="keep one"):
        load(tmp_path, text)


def test_a_size_given_twice_is_refused(cli):
    assert cli("kernel", "gemm", "m=8", "n=8", "k=8", "M=16").refused("twice")


@pytest.mark.parametrize(
    "build",
    [
        lambda: dp.Gemm(1e9, 1e9, 1e9),
        lambda: dp.Gemm([8, 1e10], 1e10, 1e10),
        lambda: dp.Attention(1e6, 1e9, 1e9, 32, 128),
        lambda: dp.Moe(1e9, 1e9, 1e9, 8, 2),
        lambda: dp.Collective("all_reduce", 1e18, 8),
    ],
)
def test_sizes_past_the_limit_are_refused(build):
    with pytest.raises(dp.InputError, match=r"limit of 2\^"):
        build()


def test_the_largest_gemms_stay_below_the_peak(h100):
    m, n, k = 2.0 ** np.array([[20, 20, 20], [24, 24, 24], [50, 11, 11], [0, 22, 50]]).T
    rate = 2 * m * n * k / np.asarray(dp.simulate(h100, dp.Gemm(m, n, k)).time)
    assert np.all((rate > 0) & (rate <= h100.peak() / h100.sm.rated_fraction))


@pytest.mark.parametrize(("limit", "watts"), [("+50", 550), ("-0.1 kW", 400), ("50", 50)])
def test_a_signed_limit_is_a_change_from_the_baseline(limit, watts):
    assert parse_limit("power", limit, baseline=500) == pytest.approx(watts)


def test_a_limit_that_cannot_be_meant_is_refused_or_doubted():
    with pytest.raises(dp.InputError, match="must stay positive"):
        parse_limit("power", "-600 W", baseline=500)
    with pytest.warns(dp.DiffperfWarning, match="read as 500 s, against a baseline of 80 us"):
        parse_limit("time", 500, baseline=80e-6)
