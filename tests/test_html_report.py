"""The HTML report: self-contained, true to its numbers, and safe with users' text."""

import base64
from html.parser import HTMLParser

import numpy as np
import pytest

import diffperf as dp
from diffperf.fit.calibrate import Calibration
from diffperf.fit.predict import Prediction
from diffperf.fit.validate import Validation
from diffperf.hardware.origin import Estimate
from diffperf.report.calibration import parameter_figure, write_report, write_validation_report
from diffperf.report.correlation import correlation_figure, plot_correlation
from diffperf.report.html import Page

SCRIPT = "<script>alert('$\\frac')</script>"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


@pytest.fixture(scope="module")
def validation():
    """Made-up rows whose errors are known: +50%, -10% and 0 for GEMMs, +20% for the collective."""
    gemm = {"op": "gemm", "dtype": "bf16", "n": 64, "k": 64, "stack": SCRIPT}
    table = dp.read_table(
        [
            gemm | {"name": "=1+1", "m": 1, "time_us": 5.0},
            gemm | {"name": SCRIPT, "m": 2, "time_us": 50.0},
            gemm | {"name": "exact", "m": 3, "time_us": 60.0},
            {"op": "all_reduce", "bytes": 64, "gpus": 2, "time_us": 20.0},
        ]
    )
    time = table.time * [0.9, 1.5, 1, 1.2]
    words = np.array(["dram"] * 4)
    return Validation(Prediction(table, time, time * 0.8, time * 1.2, words, words), 2 * table.time)


@pytest.fixture(scope="module")
def calibration(validation, h100):
    hardware = h100.replace({"dram.latency": "200 ns"})
    estimate = Estimate(prior=100e-9, low=150e-9, high=300e-9, identified=True, at_bound=True)
    estimates, confounded = {"dram.latency": estimate}, [("one", "other")]
    return Calibration(hardware, validation, validation.table, estimates, confounded, 0)


@pytest.fixture(scope="module")
def report(calibration, tmp_path_factory):
    write_report(calibration, path := tmp_path_factory.mktemp("report") / "fit.html")
    return Parsed(path.read_text("utf-8"))


def test_the_page_needs_nothing_else(report):
    images = [link for link in report.links if not link.startswith("#")]
    assert len(images) == 3
    for image in images:
        assert base64.b64decode(image.removeprefix("data:image/png;base64,"))[1:4] == b"PNG"
    assert not report.tags & {"script", "link", "iframe"}


def test_the_figures_in_it_are_those_of_the_rows(report):
    assert report.after("gemm_bf16", 4) == ["3", "20.0%", "100.0%", "10.0%"]
    assert report.after("over 10 ms", 3) == ["gemm_bf16", "10.0% (1)", "25.0% (2)"]
    worst = report.after("bottleneck", 6)
    assert (worst[0], worst[3:]) == (SCRIPT, ["50 us", "75 us", "+50%"])
    assert "=1+1" in report.texts
    assert report.after("dram.latency", 5) == ["100 ns", "200 ns", "150 ns", "300 ns", "at a bound"]
    assert "The rows cannot tell apart: one, other." in report.texts


def test_the_plots_draw_those_numbers(validation, calibration):
    points = correlation_figure(validation).axes[0].collections[1].get_offsets()
    expected = np.array([[5, 4.5], [50, 75], [60, 60]]) * 1e-6
    np.testing.assert_allclose(sorted(points.tolist()), expected)
    assert parameter_figure(calibration).axes[0].lines[0].get_xdata() == pytest.approx([2])


def test_a_validation_has_a_page_and_a_plot(validation, h100, tmp_path):
    write_validation_report(validation, h100, tmp_path / "v.html")
    assert "Validation of h100" in Parsed((tmp_path / "v.html").read_text("utf-8")).texts
    plot_correlation(validation, tmp_path / "v.svg")
    assert "<svg" in (tmp_path / "v.svg").read_text("utf-8")


def test_text_stays_text_in_every_part_of_a_page():
    page = Page(SCRIPT, SCRIPT)
    page.section(SCRIPT)
    page.text(SCRIPT)
    page.warning(SCRIPT)
    page.facts({SCRIPT: SCRIPT})
    page.table([SCRIPT], [[SCRIPT]], SCRIPT)
    page.table([SCRIPT], [], SCRIPT, folded=True)
    html = page.render()
    assert "<script" not in html
    assert Parsed(html).texts.count(SCRIPT) == 14
