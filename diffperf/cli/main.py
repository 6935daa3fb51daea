"""The entry point: it gathers the commands and turns bad input into exit status 2."""

import atexit
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from diffperf import __version__
from diffperf.cli.cache import repair_cache
from diffperf.cli.common import note
from diffperf.errors import InputError
from diffperf.files import protecting_inputs

_COMMANDS = (
    "calibrate validate predict import measure replay hardware kernel llm serve plan compare "
    "amdahl explain optimize sweep"
)

_OBJECTS_BETWEEN_COLLECTIONS = 200_000

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in _COMMANDS.split():
    _module = importlib.import_module(f"diffperf.cli.{'import_' if _name == 'import' else _name}")
    app.command(_name)(_module.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"diffperf {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A differentiable performance model of GPUs and GPU clusters."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if not repair_cache(str(message)):
        note(f"warning: {message}")


def _fail(message: str) -> NoReturn:
    note(f"error: {' '.join(message.split())}")
    sys.exit(2)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. Always ends by raising `SystemExit`.

    Without `arguments` it reads `sys.argv`, and takes the process to be its own to tune.
    """
    if arguments is None:
        # Importing JAX makes many objects that all live on. Searching them for garbage,
        # as they appear and again at exit, would take a fifth of a short command's time.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a cell's characters.
            sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), protecting_inputs():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="diffperf")
        except InputError as error:
            _fail(str(error))
        except MemoryError:
            _fail("the work does not fit in memory; split it")
        except OSError as error:
            if error.filename:
                _fail(f"cannot use {error.filename}: {error.strerror}")
            if arguments is None:  # Python would try again to print the rest as it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            _fail(f"cannot write the output: {error.strerror or error}")
