"""The options and the summaries of the commands that read or write tables."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffperf.cli.common import note, print_table
from diffperf.errors import UnreadColumnWarning

if TYPE_CHECKING:
    from diffperf.measurements.table import Table

Reading = Mapping[str, Any]
"""Keyword arguments for `read_table`."""

_SHOWN_LABELS = 4


def _option(kind: Any, metavar: str, help_text: str) -> Any:
    return Annotated[kind | None, typer.Option(metavar=metavar, help=help_text)]


_OPTIONS = {
    "time_unit": _option(str, "s|ms|us|ns|TFLOPS", "The unit of a time column that states none."),
    "time_column": _option(str, "NAME", "The column that holds the time, where several could."),
    "decimal": _option(str, ".|,", "The decimal mark, where nothing says what 1,234 means."),
    "op": _option(str, "OP", "The op of rows that do not state one."),
    "dtype": _option(str, "DTYPE", "The precision of rows that do not state one."),
    "gpus": _option(int, "COUNT", "The GPUs in collectives that do not state a count."),
    "gpu": _option(str, "NAME", "Keep only this GPU's rows, or name the GPU if no row does."),
    "stack": _option(list[str], "NAME", "Keep only this software stack's rows. Repeatable."),
}
_FLAGS = {
    "skip_untimed": Annotated[
        bool, typer.Option("--skip-untimed", help="Leave out rows without a positive time.")
    ],
    "fastest": Annotated[
        bool, typer.Option("--fastest", help="Keep only the fastest row of each shape.")
    ],
}

PoolFlag = Annotated[
    bool, typer.Option("--pool", help="Treat rows from different GPUs or stacks as one source.")
]


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the readers' options. It gets them as one keyword argument, `reading`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        reading = {name: arguments.pop(name) for name in _OPTIONS | _FLAGS}
        command(**arguments, reading=reading)

    signature = inspect.signature(command)
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [each for name, each in signature.parameters.items() if name != "reading"] + [
        inspect.Parameter(
            name, keyword, default=False if name in _FLAGS else None, annotation=annotation
        )
        for name, annotation in (_OPTIONS | _FLAGS).items()
    ]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def open_tables(paths: Sequence[Path | str], reading: Reading, *, need_time: bool) -> "Table":
    """Read the files as one table, and print the readers' notes on stderr."""
    from diffperf.measurements.readers import read_table

    # The table's notes repeat this warning.
    with warnings.catch_warnings(action="ignore", category=UnreadColumnWarning):
        table = read_table(list(paths), need_time=need_time, **reading)
    for line in table.notes:
        note(f"note: {line}")
    return table


def describe(table: "Table") -> dict[str, Any]:
    """What a table holds, for `--json`."""
    return {
        "rows": len(table),
        "by_family": {name: len(rows) for name, rows in table.families().items()},
        "gpus": table.labels("gpu"),
        "stacks": table.labels("stack"),
    }


def print_families(table: "Table", title: str) -> None:
    """Print each family's row count, range of times and sources."""
    import numpy as np

    lines = []
    for name, rows in table.families().items():
        part = table.take(rows)
        times = np.percentile(part.time * 1e6, [0, 50, 100])
        sources = (", ".join(part.labels(column)[:_SHOWN_LABELS]) for column in ("gpu", "stack"))
        lines.append([name, f"{len(rows):,}", *(f"{time:,.1f}" for time in times), *sources])
    print_table(
        ["family", "rows", "least us", "median us", "most us", "gpu", "stack"], lines, title
    )
