"""One self-contained HTML page of headings, text, tables and figures.

Everything given is shown as text: nothing in a name or a cell is read as markup.
"""

import base64
import dataclasses
import io
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from diffperf import __version__
from diffperf.files import PathLike, write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1

_PIXELS_PER_INCH = 100
_SHARPNESS = 1.6
"""Figures carry this many pixels for each one that they take up, for dense screens."""
_NUMBER = re.compile(r"[-+\u2212<>~]?\s?[\d.][\d.,]*(?:e[-+]?\d+)?\s?[%\w/]{0,10}(?: \([\d,]+\))?")
"""A cell such as `-1.5e3`, `20 us` or `3.1% (1,200)`. Columns of these are aligned as numbers."""


def render(template: str, **values: Any) -> str:
    """One of this package's templates, with every value escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("diffperf.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values)


@dataclasses.dataclass
class _Section:
    title: str
    blocks: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class Page:
    """A report, built from top to bottom."""

    template = "page.html"

    def __init__(self, title: str, subtitle: str = ""):
        self.title, self.subtitle = title, subtitle
        self._sections = [_Section("")]

    def _add(self, kind: str, **content: Any) -> None:
        self._sections[-1].blocks.append({"kind": kind, **content})

    def section(self, title: str) -> None:
        """Start a section, which the table of contents lists."""
        self._sections.append(_Section(title))

    def text(self, paragraph: str) -> None:
        self._add("text", text=paragraph)

    def warning(self, paragraph: str) -> None:
        self._add("warning", text=paragraph)

    def facts(self, facts: Mapping[str, object]) -> None:
        """A row of headline figures, each under its label."""
        self._add("facts", facts={label: str(value) for label, value in facts.items()})

    def table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[object]],
        caption: str = "",
        *,
        folded: bool = False,
    ) -> None:
        """A table. A `folded` one opens when its caption is clicked."""
        cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
        numeric = [
            all(cell in ("", "-") or _NUMBER.fullmatch(cell) for cell in column)
            for column in zip(*cells, strict=True)
        ] or [False] * len(header)
        self._add(
            "table", header=header, rows=cells, numeric=numeric, caption=caption, folded=folded
        )

    def figure(self, figure: "Figure", caption: str) -> None:
        """A Matplotlib figure. The caption also describes it to screen readers."""
        image = io.BytesIO()
        with warnings.catch_warnings():  # A user's label may hold characters that the font lacks.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(image, format="png", dpi=_PIXELS_PER_INCH * _SHARPNESS)
        self._add(
            "figure",
            data=base64.b64encode(image.getvalue()).decode(),
            width=round(figure.get_figwidth() * _PIXELS_PER_INCH),
            caption=caption,
        )

    def render(self) -> str:
        return render(
            self.template,
            title=self.title,
            subtitle=self.subtitle,
            sections=self._sections,
            version=__version__,
            format_version=FORMAT_VERSION,
        )

    def write(self, path: PathLike) -> None:
        """Write the page atomically."""
        write_text(path, self.render())
