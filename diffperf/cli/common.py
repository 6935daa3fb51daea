"""Options and output that the commands share."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffperf.errors import InputError

if TYPE_CHECKING:
    from diffperf.hardware.model import Hardware

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""Control characters other than tab and newline, and the marks that reverse text's direction."""
_PIPE_WIDTH = 200
"""The columns that a table may take when stdout is not a terminal."""

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
HardwareOption = Annotated[
    str,
    typer.Option("--hardware", metavar="NAME|FILE", help="A catalogue name or a hardware file."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="PARAMETER=VALUE",
        help="Change a parameter: dram.bandwidth=4.8TB/s, or with a sign, sm.count=+12 or "
        "dram.bandwidth=+30%. Repeatable.",
    ),
]


def apply_settings(hardware: "Hardware", settings: Sequence[str] | None) -> "Hardware":
    """Apply the `--set` flags, in order."""
    for setting in settings or ():
        path, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes PARAMETER=VALUE, as in sm.count=160, not {setting!r}")
        hardware = hardware.replace({path.strip().lower(): value})
    return hardware


def note_fit(hardware: "Hardware") -> None:
    """Say so if a GPU's answers rest on another GPU's measurements, or on none."""
    status = hardware.origin.status()
    if status != "fitted":
        borrowed = status.replace("borrows from", "borrows its fit from", 1)
        basis = "is not fitted" if status == "not fitted" else borrowed
        note(
            f"note: {hardware.name} {basis}, so its times are less certain; "
            "`diffperf calibrate` fits it to your measurements"
        )


def open_hardware(source: str, settings: Sequence[str] | None) -> "Hardware":
    """The hardware that `--hardware` and `--set` describe, ready to simulate on.

    It also turns on the compilation cache, and says if the GPU has no fit of its own.
    """
    from diffperf.cli.cache import use_compilation_cache
    from diffperf.hardware.files import load_hardware

    use_compilation_cache()
    hardware = apply_settings(load_hardware(source), settings)
    note_fit(hardware)
    return hardware


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(document: Any) -> None:
    """Print strict JSON: arrays become lists, and numbers that are not finite become null."""
    typer.echo(json.dumps(_plain(document), indent=2, allow_nan=False, default=str))


def printable(text: str) -> str:
    """Text with its control characters escaped, so that they cannot command a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    """Print a line of the answer on stdout."""
    typer.echo(printable(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print rows as text. Nothing in them is read as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=any(header))
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)


def note(message: str) -> None:
    """Tell the user something on stderr, where it cannot spoil `--json`."""
    typer.echo(printable(message), err=True)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback `(done, total)` that draws a bar on stderr."""
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task(description, total=None)

    def update(done: int, total: int) -> None:
        bar.start()  # Not sooner, so that an error in the input is all that stderr holds.
        bar.update(task, completed=done, total=total)

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def require_finite(times: Any, hardware: "Hardware") -> None:
    """Refuse to print times that are infinite or not numbers."""
    import numpy as np

    if not np.isfinite(times).all():
        raise InputError(
            f"{hardware.name} cannot finish this work; check for a parameter that is zero or "
            "extreme, or a forced algorithm or tile that this GPU cannot run"
        )
