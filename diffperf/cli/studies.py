"""What the commands that run study files share."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from diffperf.cli.common import apply_settings, note_fit
from diffperf.errors import InputError

if TYPE_CHECKING:
    from diffperf.design.study import Study

StudyArgument = Annotated[
    Path, typer.Argument(metavar="STUDY.toml", readable=False, help="A study file.")
]
StudyHardwareOption = Annotated[
    str | None,
    typer.Option(
        "--hardware",
        metavar="NAME|FILE",
        help="A catalogue name or a hardware file, in place of the study's (or h100).",
    ),
]
ReportOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE.html", help="Write a page to explore, which works offline."),
]


def names_study(words: Sequence[str]) -> bool:
    """Whether a command's words are a study file, and not a workload with its sizes."""
    from diffperf.design.specs import BUILDERS, canonical_key

    first = words[0]
    if canonical_key(first) in BUILDERS or not (Path(first).suffix or Path(first).exists()):
        return False
    if len(words) > 1:
        raise InputError(f"a study file takes no sizes; for a model, write llm model={first} ...")
    return True


def open_study(path: Path, hardware: str | None, settings: Sequence[str] | None) -> "Study":
    """A study, with `--hardware` in place of its GPU and `--set` after its own changes."""
    from diffperf.design.study import load_study
    from diffperf.hardware.files import load_hardware

    study = load_study(path, load_hardware(hardware) if hardware else None)
    note_fit(study.hardware)
    return dataclasses.replace(study, hardware=apply_settings(study.hardware, settings))
