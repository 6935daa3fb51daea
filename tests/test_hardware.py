import jax
import numpy as np
import pytest

import diffperf as dp
from diffperf.hardware.files import CATALOGUE
from diffperf.hardware.model import PARAMETERS
from diffperf.units import parse_quantity

NEW_GPU = """
base = "b200"
name = "b300"

[peak]
fp16 = "2250 TFLOP/s"
fp4 = "14 PFLOPS"

[dram]
capacity = "288 GiB"
bandwidth = "8 TB/s"

[nic]
bandwidth = "800 Gb/s"
"""


@pytest.mark.parametrize(
    ("gpu", "dtype", "tflops"),
    [
        ("v100", "fp16", 125),
        ("A100", "tf32", 156),
        ("h100", "bf16", 989),
        ("h100", "fp32", 67),
        ("H100-PCIe", "fp8", 1513),
        ("h200", "int8", 1979),
        ("b200", "fp4", 9000),
        ("gb200", "fp16", 2500),
        ("l40s", "fp8", 733),
    ],
)
def test_peaks_are_the_datasheets(gpu, dtype, tflops):
    assert dp.load_hardware(gpu).peak(dtype) == pytest.approx(tflops * 1e12, rel=1e-6)


@pytest.mark.parametrize("dtype", ["int4", "mxfp4"])
def test_a_format_for_weights_only_is_refused_as_a_precision(h100, dtype):
    with pytest.raises(dp.InputError, match=f"h100 has no {dtype}; the nearest .* is fp8"):
        h100.require(dtype)


def test_a_peak_follows_its_three_factors(h100):
    for path in ("sm.count", "sm.clock", "sm.tensor_rate"):
        assert h100.replace({path: "+10%"}).peak() / h100.peak() == pytest.approx(1.1)


@pytest.mark.parametrize("gpu", CATALOGUE)
def test_every_entry_is_one_tree_of_floats_with_sources(gpu, h100):
    hw = dp.load_hardware(gpu)
    assert jax.tree.structure(hw) == jax.tree.structure(h100)
    assert all(isinstance(x, jax.Array) and x.dtype == np.float32 for x in jax.tree.leaves(hw))
    assert hw.origin.sources
    assert (hw.origin.status() == "fitted") == (gpu in ("a100", "h100", "h200", "b200"))
    for path, value in hw.values().items():
        assert PARAMETERS[path].low * 0.999 <= value <= PARAMETERS[path].high * 1.001, path


@pytest.mark.parametrize("gpu", ["a100", "h100", "h200", "b200"])
def test_calibration_moves_at_most_200_scalars(gpu):
    assert 50 < len(dp.load_hardware(gpu).origin.fit.parameters) <= 200


def test_a_transformation_never_returns_another_gpus_record(h100):
    same = jax.jit(lambda hw: hw)
    assert [same(hw).name for hw in (h100, dp.load_hardware("b200"))] == ["custom", "custom"]
    assert h100.replace({"sm.count": 100}).origin == h100.origin


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_new_gpu_needs_only_its_datasheet(tmp_path, encoding):
    path = tmp_path / "new.toml"
    path.write_text(NEW_GPU, encoding=encoding, newline="\r\n")
    hw, base = dp.load_hardware(path), dp.load_hardware("b200")
    assert hw.peak("fp4") == pytest.approx(14e15)
    assert (hw.dram.capacity, hw.dram.bandwidth, hw.nic.bandwidth) == pytest.approx(
        (288 * 2**30, 8e12, 1e11)
    )
    assert hw.gemm.efficiency == base.gemm.efficiency
    assert hw.origin.status() == "borrows from b200"


def test_a_peak_beyond_the_inherited_tensor_core_scales_it(tmp_path):
    (tmp_path / "next.toml").write_text('base = "h100"\npeak.bf16 = "3 PFLOP/s"')
    hw = dp.load_hardware(tmp_path / "next.toml")
    assert (hw.peak("bf16"), hw.peak("fp8")) == pytest.approx((3e15, 6e15), rel=1e-3)
    assert hw.sm.rated_fraction < 1


def test_a_lower_peak_slows_a_gemm_or_draws_a_warning(tmp_path, h100):
    path, work = tmp_path / "half.toml", dp.Gemm(8192, 8192, 8192)
    path.write_text('base = "h100"\npeak.fp16 = "495 TFLOP/s"\n')
    assert dp.simulate(dp.load_hardware(path), work).time > work.demand().flops / 540e12
    path.write_text(path.read_text() + "sm.tensor_rate = 4096")
    with pytest.warns(dp.DiffperfWarning, match="46% of what sm.tensor_rate gives"):
        dp.load_hardware(path)


@pytest.mark.parametrize("suffix", [".json", ".toml"])
def test_saving_and_loading_changes_nothing(tmp_path, h100, suffix):
    changed = h100.replace({"dram.bandwidth": "4.8 TB/s", "gemm.efficiency": 0.7123})
    dp.save_hardware(changed, tmp_path / f"gpu{suffix}")
    loaded = dp.load_hardware(tmp_path / f"gpu{suffix}")
    assert np.array_equal(jax.tree.leaves(loaded), jax.tree.leaves(changed))
    assert loaded.origin == changed.origin


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('base = "h10"', ["unknown GPU", "'h100'"]),
        ('base = "h100"\ndram.bandwith = "4 TB/s"', ["dram.bandwidth"]),
        ('base = "h100"\ndram.bandwidth = "4 TB"', ["dram.bandwidth", "B/s"]),
        ('base = "h100"\ndram.bandwidth = 3350', ["bare number", "B/s"]),
        ('base = "h100"\nsm.count = -3', ["sm.count", "at least 1"]),
        ('base = "h100"\npeak.fp16 = 989', ["TFLOP/s"]),
        ('base = "gpu.toml"', ["circular"]),
        ("sm.count = 100", ["base"]),
        ("format_version = 99", ["upgrade"]),
        ("[sm", ["not valid TOML"]),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(cli, tmp_path, text, words):
    (tmp_path / "gpu.toml").write_text(text)
    assert cli("hardware", tmp_path / "gpu.toml").refused(*words)


def test_bytes_bits_and_binary_prefixes_differ():
    assert [parse_quantity(f"8 {unit}", "B", "x") for unit in ("GB", "GiB", "Gb")] == [
        8e9,
        2**33,
        1e9,
    ]


def test_the_command_lists_and_shows(cli):
    listed = cli("hardware", "--json").json["hardware"]
    assert [entry["name"] for entry in listed] == list(CATALOGUE)
    shown = cli("hardware", "gb200", "--set", "dram.bandwidth=+30%", "--json").json
    assert shown["parameters"]["dram.bandwidth"]["value"] == pytest.approx(1.3 * 8e12)
    assert (shown["status"], shown["fit"]["gemm_bf16"]["stack"]) == (
        "borrows from b200",
        "trtllm 1.3.0rc20",
    )
    assert "gemm.efficiency" in cli("hardware", "h100", "--all").out
    assert cli("hardware", "h100", "--set", "sm.cont=3").refused("'sm.count'")
    assert cli("hardware", "h100", "--set", "sm.count").refused("PARAMETER=VALUE")
