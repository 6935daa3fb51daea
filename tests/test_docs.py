"""The manual: its examples print what it shows, its links work, and it names every export."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import diffperf as dp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


SLOW = {"design.md", "pages.md", "tutorial.md", "training.md", "calibrate", "optimize"}
NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
REPORTS = ROOT / "calibration" / "reports"


def examples(page):
    """Each block of Python, with the block of text right after it, if there is one."""
    pattern = r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def marked(name, *values):
    return pytest.param(*values, id=name, marks=[pytest.mark.slow] * (name in SLOW))


def assert_shown(excerpt, printed):
    """Each line of the excerpt was printed, with numbers within 3%, or 0.02 of small ones."""

    def parts(line):
        numbers = [float(x.replace(",", "")) for x in re.findall(NUMBER, line)]
        return re.sub(NUMBER, "#", line).split(), numbers

    lines = list(map(parts, printed.splitlines()))
    for line in excerpt.splitlines():
        words, numbers = parts(line)
        assert (words, pytest.approx(numbers, rel=0.03, abs=0.02)) in lines, (line, printed)


@pytest.mark.parametrize("page", [marked(page.name, page) for page in PAGES if examples(page)])
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block, shown in examples(page):
        exec(compile(block, str(page), "exec"), namespace)
        assert_shown(shown, capsys.readouterr().out)
    assert namespace["dp"] is dp


def transcripts():
    found = re.findall(r"^\$ diffperf (.*)\n((?:[^$`\n].*\n)+)", PAGES[0].read_text(), re.MULTILINE)
    return [marked(command.split()[0], command, shown) for command, shown in found]


@pytest.mark.parametrize(("command", "shown"), transcripts())
def test_the_readmes_commands_print_what_it_shows(command, shown, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    run = cli(*(ROOT / x if x.startswith("experiments/") else x for x in command.split()))
    assert run.status == 0, run.err
    assert_shown(shown, run.out)


def test_the_readmes_errors_are_those_of_validate_and_of_the_reports(cli):
    def row(report, start):
        return re.search(rf"^\| {start} .*", (REPORTS / report).read_text(), re.MULTILINE)[0]

    sources = [line for line in cli("validate").out.splitlines() if "%" in line]
    sources += [row("profiles.md", "h100"), row("serving.md", "h100, dense")]
    percentages = [re.findall(r"[\d.]+%", line) for line in sources]
    readme = PAGES[0].read_text()
    shown = re.findall(r"^\|.*\| ([\d.]+%) \| ([\d.]+%) \|$", readme, re.MULTILINE)
    assert shown == [(mean, roofline) for mean, *_, roofline in percentages]
    carried = re.search(r"[\d.]+%", row("transfer.md", r"h200 \| h100 \| gemm_bf16"))[0]
    assert f"bf16 GEMMs within {carried}" in readme


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_loads_and_is_typed_and_documented():
    stub = ast.parse((ROOT / "diffperf" / "__init__.pyi").read_text())
    typed = [node.names[0].asname for node in stub.body if isinstance(node, ast.ImportFrom)]
    assert sorted(typed) == dp.__all__
    for name in dp.__all__:
        assert getattr(dp, name).__doc__, name
        assert f"`{name}`" in (ROOT / "docs" / "api.md").read_text()


def test_public_modules_load_in_a_process_that_has_loaded_nothing_else():
    modules = [name for name in dp.__all__ if inspect.ismodule(getattr(dp, name))]
    assert "layers" in modules
    for name in modules:
        subprocess.run([sys.executable, "-c", f"from diffperf import {name}"], check=True)


def test_help_does_not_import_the_slow_libraries():
    program = "import sys, diffperf.cli.main; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert not {"jax", "numpy", "pyarrow", "matplotlib", "pint", "pydantic"} & set(
        loaded.stdout.split()
    )
