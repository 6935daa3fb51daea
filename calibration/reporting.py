"""The Markdown reports that the recipes leave in calibration/reports."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from diffperf.files import write_text

REPORTS = Path(__file__).with_name("reports")


def percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def write_report(name: str, title: str, module: str, *blocks: str) -> None:
    """Write and print calibration/reports/NAME.md."""
    text = "\n\n".join([f"# {title}", f"Written by `python -m {module}`.", *blocks]) + "\n"
    REPORTS.mkdir(exist_ok=True)
    write_text(REPORTS / f"{name}.md", text)
    print(text)
