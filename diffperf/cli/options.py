"""The arguments that the commands about whole models share."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from diffperf.errors import DiffperfWarning


def option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar)


def warn_of_unused(given: Mapping[str, Any], condition: str) -> None:
    """Name the flags that were `given`, though they have no effect under a condition."""
    if flags := [flag for flag, is_given in given.items() if is_given]:
        message = f"{', '.join(flags)}: no effect {condition}"
        warnings.warn(message, DiffperfWarning, stacklevel=1)


ModelArgument = Annotated[
    str,
    typer.Argument(
        help="A config.json, its folder, a hub name, or a built-in name such as llama-3-70b."
    ),
]
DtypeOption = Annotated[
    str | None, option("Precision of the matmuls.  [default: the checkpoint's, or bf16]")
]
WeightsOption = Annotated[str | None, option("A narrower format for the weights, such as int4.")]
KvOption = Annotated[
    str | None, option("Precision of the KV cache.  [default: the checkpoint's, or bf16]")
]
