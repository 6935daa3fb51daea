import itertools
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.stats import qmc

import diffperf as dp
from diffperf.design.sampling import Plan
from diffperf.design.study import load_study
from experiments import killed_sweeps
from tests.browser import columns_of

STUDY = """
[workload]
op = "elementwise"
bytes_written = "1 MiB"
[sweep]
method = "sobol"
samples = 1000
chunk = 64
[sweep.axes]
sm.count = [32, 200]
dram.stacks = [2, 8]
bytes_read = { low = "1 kB", high = "1 GB", scale = "log" }
cache = ["warm", "cold"]
"""
KILLED = """
import os, signal, sys
from diffperf.design import store, study
store._PART_ROWS, store._PART_SECONDS = 128, 1e9
def progress(done, total):
    if done > 400:
        os.kill(os.getpid(), signal.SIGKILL)
study.load_study(sys.argv[1]).sweep(sys.argv[2], progress=progress)
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "study.toml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="module")
def whole(study):
    return load_study(study).sweep(study.with_suffix(".parquet")).read()


def interrupt(study, out, after=300):
    def progress(done, total):
        if done > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_study(study).sweep(out, progress=progress)


def test_rows_are_what_simulate_gives(whole, h100):
    rows = {name: whole[name].to_numpy() for name in whole.column_names}
    assert rows["row"].tolist() == list(range(1000))
    assert rows["dram.bandwidth"] == pytest.approx(670e9 * rows["dram.stacks"])
    designs = h100.replace({p: rows[p] for p in ("sm.count", "dram.stacks", "dram.bandwidth")})
    result = dp.simulate(designs, dp.Elementwise(rows["bytes_read"], 2**20, cache=rows["cache"]))
    np.testing.assert_allclose(rows["time_s"], result.time, rtol=1e-5)
    np.testing.assert_allclose(rows["energy_j"], result.energy, rtol=1e-5)
    np.testing.assert_allclose(rows["area_mm2"], dp.area(designs).total * 1e6, rtol=1e-5)
    designs = designs.replace({"dram.capacity": rows["dram.capacity"]})
    np.testing.assert_allclose(rows["cost_usd"], dp.cost(designs).total, rtol=1e-5)
    np.testing.assert_allclose(rows["shoreline_fraction"], dp.area(designs).shoreline, rtol=1e-5)
    assert rows["fits_shoreline"].tolist() == (rows["shoreline_fraction"] <= 1).tolist()
    assert rows["bottleneck"].tolist() == result.bottleneck.tolist()


def assert_nearly_equal(rows, expected):
    assert rows.schema == expected.schema
    for name in expected.column_names:  # NumPy and XLA may round the last bits otherwise.
        if expected[name].type == "float":
            np.testing.assert_allclose(rows[name], expected[name], rtol=1e-5)
        else:
            assert rows[name].equals(expected[name])


def test_a_compiled_sweep_gives_the_rows_of_a_small_one(study, whole, tmp_path, monkeypatch):
    monkeypatch.setattr("diffperf.design.runner._FEW_ROWS", 0)
    monkeypatch.delattr("diffperf.design.runner._interpreter")
    assert_nearly_equal(load_study(study).sweep(tmp_path / "rows.parquet").read(), whole)


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_same_rows(cli, study, whole, tmp_path):
    out = tmp_path / "rows.parquet"
    killed = subprocess.run([sys.executable, "-c", KILLED, study, out], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    assert cli("sweep", study, "--out", out, "--json").json["resumed"] == 384
    assert pq.read_table(out).equals(whole)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.parquet"]
    assert cli("sweep", study, "--out", out, "--json").json["resumed"] == 1000


@pytest.mark.slow
def test_two_processes_resume_to_the_same_rows(study, whole, tmp_path):
    out = tmp_path / "rows.parquet"
    interrupt(study, out)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "diffperf", "sweep", study, "--out", out, "--json"]
    command += ["--cpu-devices", "2", "--coordinator", address, "--processes", "2"]
    processes = [
        subprocess.Popen([*command, "--process-id", str(i)], stdout=subprocess.PIPE) for i in (0, 1)
    ]
    try:
        answers = [json.loads(process.communicate(timeout=600)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [(answer["devices"], answer["resumed"]) for answer in answers] == [(4, 320)] * 2
    assert_nearly_equal(pq.read_table(out), whole)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[32, 200]", "[32, 201]", "axes"),
        ('"1 MiB"', '"2 MiB"', "workload"),
        ("samples = 1000", "samples = 1000\nseed = 1", "sampling"),
        ("[workload]", 'hardware = "h200"\n[workload]', "hardware"),
    ],
)
def test_a_changed_study_is_refused(cli, study, tmp_path, old, new, cause):
    out, changed = tmp_path / "rows.parquet", tmp_path / "changed.toml"
    changed.write_text(STUDY.replace(old, new))
    interrupt(study, out)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.parts/*")}
    assert cli("sweep", changed, "--out", out).refused("study changed", cause, "--restart")
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.parts/*")} != {}
    assert cli("sweep", changed, "--out", out, "--restart", "--json").json["resumed"] == 0
    assert cli("sweep", study, "--out", out).refused("study changed")


@pytest.mark.parametrize("finished", [False, True])
def test_a_sweep_of_an_earlier_release_is_carried_to_its_end(tmp_path, finished):
    release, out = Path(__file__).parent / "release", tmp_path / "rows.parquet"
    earlier, study = pq.read_table(release / "sweep.parquet"), load_study(release / "study.toml")
    (parts := tmp_path / "rows.parquet.parts").mkdir()
    pq.write_table(*((earlier, out) if finished else (earlier[:4], parts / "0000000000.parquet")))
    with pytest.raises(dp.InputError, match=r"study changed.*axes"):
        study.sweep(out, axes={"sm.count": [1, 2]})
    with pytest.warns(dp.DiffperfWarning, match="another release"):
        rows = study.sweep(out).read()
    assert rows.equals(study.sweep(tmp_path / "fresh.parquet").read())
    assert not finished or pq.read_table(tmp_path / "rows.earlier.parquet").equals(earlier)


def test_another_file_is_not_overwritten(cli, study, tmp_path):
    (tmp_path / "mine.parquet").write_text("precious")
    assert cli("sweep", study, "--out", tmp_path / "mine.parquet").refused("not the output")
    assert (tmp_path / "mine.parquet").read_text() == "precious"


def test_summary_and_report(cli, study, whole, tmp_path):
    out, report = study.with_suffix(".parquet"), tmp_path / "sweep.html"
    answer = cli("sweep", study, "--out", out, "--report", report, "--json").json
    fits = (whole["area_mm2"].to_numpy() <= 858) & (whole["shoreline_fraction"].to_numpy() <= 1)
    fitting = whole["time_s"].to_numpy()[fits]
    assert answer["feasible"] == len(fitting) < 1000
    assert answer["fastest"][0]["time_s"] == fitting.min()
    shown = columns_of(report)
    assert sorted(shown["row"]) == list(range(1000))
    assert shown["why unfit"].count("") == len(fitting)


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_flagged(h100, tmp_path):
    def step(batch):
        return dp.llm("llama-3-8b", "decode", batch=batch, context=4096)

    done = dp.sweep(h100, step, {"dram.stacks": [2, 5], "batch": [1, 64]}, tmp_path / "a.parquet")
    rows = done.read().to_pydict()
    assert rows["fits"] == [True, False, True, True]
    assert rows["time_s"][2] < rows["time_s"][0] < rows["time_s"][1]


def columns(plan, first, size):
    chunks = list(plan.chunks(first, size))
    return {name: np.concatenate([chunk[name] for chunk in chunks]).tolist() for name in plan.axes}


def test_a_grid_is_every_combination(h100):
    axes = {
        "sm.count": {"low": 64, "high": 128, "step": 32},
        "dram.bandwidth": ["2 TB/s", "+100%"],
        "m": {"low": 1, "high": 100, "points": 3, "scale": "log"},
    }
    rows = list(zip(*columns(Plan.of(axes, h100, "grid", None, 0), 0, 7).values(), strict=True))
    expected = list(itertools.product([64, 96, 128], [2e12, 6.7e12], [1, 10, 100]))
    np.testing.assert_allclose(rows, expected, rtol=1e-6)


@pytest.mark.parametrize("method", ["random", "sobol"])
def test_samples_do_not_depend_on_chunks(h100, method):
    plan = Plan.of({"sm.count": (1, 4), "x": (0.0, 1.0), "y": [1, 5, 7]}, h100, method, 512, 5)
    rows = columns(plan, 0, 512)
    assert columns(plan, 123, 50) == {name: values[123:] for name, values in rows.items()}
    assert (set(rows["sm.count"]), set(rows["y"])) == ({1, 2, 3, 4}, {1, 5, 7})
    assert (qmc.discrepancy(np.c_[rows["x"]]) < 1e-5) == (method == "sobol")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"axes": {"sm.cont": [1]}}, "nearest is 'sm.count'"),
        ({"axes": {"m": [1]}}, "pass a function"),
        ({"axes": {"sm.count": []}}, "list of numbers"),
        ({"axes": {"sm.count": {"low": 1, "high": 9}}}, "needs points or step"),
        ({"axes": {"dram.bandwidth": [3350]}}, "bare number"),
        ({"axes": {"sm.count": range(1, 10**5), "link.count": range(1, 10**5)}}, "number of rows"),
        ({"method": "sobol"}, "needs samples"),
        ({"samples": 10}, "every combination"),
        ({"workload": lambda m: dp.Gemm(m, 8, 8)}, "missing a required argument"),
        ({"workload": lambda m: dp.Gemm(m, 8, 8), "axes": {"m": [8, -1]}, "chunk": 1}, "positive"),
        ({"out": "rows.csv"}, ".parquet"),
    ],
)
def test_bad_arguments_write_nothing(h100, tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    usual = {"workload": dp.Gemm(8, 8, 8), "axes": {"sm.count": [1]}, "out": "rows.parquet"}
    with pytest.raises(dp.InputError, match=words):
        dp.sweep(h100, **usual | options)
    assert not list(tmp_path.iterdir())


def test_a_second_sweep_into_the_same_file_is_refused(cli, study, whole, tmp_path):
    out, others = tmp_path / "rows.parquet", []

    def progress(done, total):
        if done == 128:
            others.extend(cli("sweep", study, "--out", out, *flag) for flag in ([], ["--restart"]))

    assert load_study(study).sweep(out, progress=progress).read().equals(whole)
    assert [other.refused("another sweep is writing") for other in others] == [True, True]


def test_an_output_that_lacks_rows_is_made_whole(cli, study, whole, tmp_path):
    pq.write_table(whole.slice(0, 700), out := tmp_path / "rows.parquet")
    assert cli("sweep", study, "--out", out, "--json").json["resumed"] == 0
    assert pq.read_table(out).equals(whole)


def test_a_sweep_that_lost_a_part_reports_no_success(study, whole, tmp_path, monkeypatch):
    monkeypatch.setattr("diffperf.design.store._PART_ROWS", 128)
    out = tmp_path / "rows.parquet"

    def progress(done, total):
        if done == 640:
            sorted(tmp_path.glob("*.parts/*"))[2].unlink()

    with pytest.raises(dp.InputError, match=r"first 256 of 1,000 rows.*again"):
        load_study(study).sweep(out, progress=progress)
    assert not out.exists()
    assert load_study(study).sweep(out).read().equals(whole)


@pytest.mark.slow
def test_sweeps_at_once_that_are_killed_and_rerun_give_every_row_once(tmp_path):
    (tmp_path / "study.toml").write_text(killed_sweeps.STUDY)
    reference = load_study(tmp_path / "study.toml").sweep(tmp_path / "reference.parquet")
    expected = pq.read_table(reference.path)
    line = killed_sweeps.one_try(tmp_path / "study.toml", expected, writers=2, seed=0)
    assert pq.read_table(tmp_path / "0.parquet")["row"].to_pylist() == list(range(reference.rows))
    assert line[2] > 0, "no sweep was killed"


def test_an_axis_or_a_setting_may_add_a_precision(h100, cli, tmp_path):
    work, axes = dp.Gemm(4096, 4096, 4096, "fp4"), {"sm.fp4_ratio": [2, 4]}
    slow, fast = dp.sweep(h100, work, axes, tmp_path / "rows.parquet").read()["time_s"].to_pylist()
    run = cli("kernel", "gemm", "m=4096", "n=4096", "k=4096", "dtype=fp4", "--set=sm.fp4_ratio=4")
    assert (run.status, "no speedup" in run.err) == (0, True)
    assert fast < slow < np.inf
