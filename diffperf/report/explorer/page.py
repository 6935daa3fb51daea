"""A report that opens with designs to explore. Plotly and the designs are packed into it."""

import base64
import dataclasses
import gzip
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import pyarrow as pa

from diffperf.commands import HARDWARE_FILE, catalogue_changes
from diffperf.hardware.files import hardware_document
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.report.causes import COLOURS, MEANINGS
from diffperf.report.explorer.columns import Role, describe, plain
from diffperf.report.html import Page

MOST_BYTES = 9_500_000
"""The size of the largest page. Rows are dropped until it fits."""

_FRAME_BYTES = 100_000
"""Room for the markup, the styles and the page's own script."""
_SCRIPTS = ("designs", "filters", "chart", "listing", "takeaway", "details", "main")
"""Files in `templates`, joined in this order into one script."""
_UNDERSHOOT = 0.97
"""Packed size is only roughly proportional to the rows, so each cut aims a little low."""


@dataclasses.dataclass(frozen=True)
class ExactFront:
    """The front of two metrics over all rows. The first `rows` of a `Designs.table` include it."""

    metrics: tuple[str, str]
    rows: int
    within: tuple[str, ...] = ()
    """Axes that may be filtered: the front is held for each combination of their values."""


@dataclasses.dataclass(frozen=True)
class Designs:
    """The rows of a page, and how to show them."""

    table: pa.Table
    """The rows that matter most come first, since the last are dropped if the page is full."""
    roles: Mapping[str, Role]
    """The columns to show, in order."""
    plotted: tuple[str, str]
    """The columns on the chart's x and y axes when the page opens."""
    hardware: Hardware
    """A row's parameters are changes to this GPU."""
    total: int
    """The number of rows in all. `table` may hold only some of them."""
    best: str
    """The metric whose best row is selected when the page opens."""
    noun: str = "design"
    fronts: Sequence[ExactFront] = ()
    baseline: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The starting GPU's value in any of the columns."""
    whole_commands: bool = False
    """Whether a row's commands already name their hardware."""


class ExplorerPage(Page):
    """Facts and warnings go above the designs, and sections below."""

    template = "explorer.html"

    def explore(self, designs: Designs) -> None:
        """Add the chart, the filters and the table of these designs."""
        library = _packed((resources.files("plotly") / "package_data/plotly.min.js").read_bytes())
        room = MOST_BYTES - _FRAME_BYTES - len(library)
        count = len(designs.table)
        while len(data := _packed(_document(designs, count))) > room and count > 1:
            count = max(int(_UNDERSHOOT * count * room / len(data)), 1)
        folder = resources.files("diffperf.report") / "templates"
        script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
        self._add(
            "explorer",
            library=library,
            data=data,
            script=script,
            held=count,
            has_fronts=any(front.rows <= count for front in designs.fronts),
            total=designs.total,
            noun=designs.noun,
        )


def _packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 4, mtime=0)).decode()


def _document(designs: Designs, count: int) -> bytes:
    """The first `count` rows and all else that the script reads, as JSON."""
    table = designs.table[:count]
    baseline = {name: plain(pa.chunked_array([[x]]))[0] for name, x in designs.baseline.items()}
    source, changes = catalogue_changes(designs.hardware) or (None, {})
    document: dict[str, Any] = {
        "columns": [
            describe(name, role, table[name])
            | {"values": plain(table[name]), "baseline": baseline.get(name)}
            for name, role in designs.roles.items()
        ],
        "count": count,
        "total": designs.total,
        "noun": designs.noun,
        "plotted": designs.plotted,
        "best": designs.best,
        "fronts": [vars(front) for front in designs.fronts if front.rows <= count],
        "causes": [[cause, colour, MEANINGS[cause]] for cause, colour in COLOURS.items()],
        "hardware": {
            "document": hardware_document(designs.hardware),
            "file": HARDWARE_FILE,
            "source": source,
            "settings": [[path, x, PARAMETERS[path].unit] for path, x in changes.items()],
        },
        "wholeCommands": designs.whole_commands,
    }
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
