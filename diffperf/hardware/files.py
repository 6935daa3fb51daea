"""Hardware files, and the catalogue that is made of them.

A file states what differs from its `base`. Catalogue entries are such files. An entry with a fit
of its own has the fitted values in `fits/NAME.json`, and the rest borrow their base's.
"""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pydantic
from jax.typing import ArrayLike

from diffperf import formats
from diffperf.documents import read_document
from diffperf.errors import InputError, unknown
from diffperf.files import PathLike, expand, write_text
from diffperf.hardware.changes import resolve
from diffperf.hardware.model import PARAMETERS, Hardware, parameter
from diffperf.hardware.origin import Origin
from diffperf.hardware.peaks import Values, apply_peaks, read_peaks

CATALOGUE = (
    *("v100", "a100", "a100-40gb", "h100", "h100-pcie", "h200", "b200", "gb200", "b300", "gb300"),
    *("a10", "rtx3080", "l40s", "rtx4090", "rtx-pro-6000"),
)
FITS = Path(__file__).with_name("fits")

_ENTRIES = Path(__file__).with_name("catalogue")
_MAX_BASES = 16
"""A chain of `base` files that is longer than this is taken to be circular."""


def load_hardware(source: PathLike | Hardware = "h100", *, fitted: bool = True) -> Hardware:
    """A GPU from the catalogue (by name, in any case) or from a TOML or JSON file.

    With `fitted=False` the shipped fits are left out, and parameters that they would set
    keep their priors. A `Hardware` is returned as it is.
    """
    if isinstance(source, Hardware):
        return source
    values, origin = _load(str(source), Path(), fitted, 0)
    dtype = jax.dtypes.canonicalize_dtype(float)
    with jax.ensure_compile_time_eval():
        arrays = jax.device_put({path: np.asarray(x, dtype) for path, x in values.items()})
    return Hardware.from_values(arrays, origin)


def save_hardware(hardware: Hardware, path: PathLike) -> None:
    """Write every parameter and the fit record: as TOML if `path` ends in .toml, else JSON."""
    document = hardware_document(load_hardware(hardware))
    if expand(path).suffix.lower() == ".toml":
        import tomli_w

        write_text(path, tomli_w.dumps(document))
    else:
        write_text(path, json.dumps(document, indent=1) + "\n")


def hardware_document(hardware: Hardware) -> dict[str, Any]:
    """What a saved hardware file holds."""
    document: dict[str, Any] = {"format_version": formats.HARDWARE.version}
    origin = hardware.origin.model_dump(mode="json", exclude_none=True)
    fit = origin.pop("fit", None)
    document |= origin
    for name, value in hardware.values().items():
        if np.ndim(value):
            raise InputError(f"cannot save a batch of designs: {name} has shape {value.shape}")
        group, _, leaf = name.partition(".")
        document.setdefault(group, {})[leaf] = shortest_float(value)
    if fit:
        document["fit"] = fit
    return document


def shortest_float(value: ArrayLike) -> float:
    """A scalar with the fewest digits that its precision needs: float32's 0.1, not 0.100000001."""
    return float(str(np.asarray(value)))


def _load(source: str, folder: Path, fitted: bool, depth: int) -> tuple[Values, Origin]:
    """A catalogue entry, or a file relative to `folder`. `depth` counts the bases followed."""
    name = source.strip().lower().replace("_", "-")
    if name in CATALOGUE:
        return _entry(name, fitted)
    path = folder / expand(source)
    if not path.exists() and path.suffix.lower() not in (".toml", ".json") and "/" not in source:
        raise unknown("GPU", source, CATALOGUE)
    if depth > _MAX_BASES:
        raise InputError("the chain of `base` files is circular; end it at a catalogue name")
    return _read(path, fitted, depth)


@functools.cache
def _entry(name: str, fitted: bool) -> tuple[Values, Origin]:
    """A catalogue entry. If `fitted`, with its own fit and the runtime fit that all GPUs share."""
    values, origin = _read(_ENTRIES / f"{name}.toml", fitted, 0)
    if not fitted:
        return values, origin
    for path in (*FITS.glob(f"{name}.json"), FITS / "runtime.json"):
        document = _flatten(read_document(path))
        if "fit" in document:
            origin = Origin.model_validate(origin.model_dump() | {"fit": document.pop("fit")})
        values = values | {key: x for key, x in document.items() if key in PARAMETERS}
    return values, origin


def _read(path: Path, fitted: bool, depth: int) -> tuple[Values, Origin]:
    document = read_document(path)
    try:
        return _interpret(_flatten(document), path, fitted, depth)
    except InputError as error:
        if depth:
            raise
        raise InputError(f"{path}: {error}") from None


def _interpret(
    document: dict[str, Any], path: Path, fitted: bool, depth: int
) -> tuple[Values, Origin]:
    """The values of a flattened file: the priors, then its base's, then its own."""
    saved = "format_version" in document and "base" not in document
    document = formats.HARDWARE.upgrade(document, document.pop("format_version", None))
    values = {name: spec.prior for name, spec in PARAMETERS.items() if spec.prior is not None}
    record: dict[str, Any] = {"name": path.stem}
    if "base" in document:
        inherited, base = _load(str(document.pop("base")), path.parent, fitted, depth + 1)
        values |= inherited
        record["fit"] = base.fit
    record |= {key: document.pop(key) for key in Origin.model_fields if key in document}
    if isinstance(record.get("sources"), str):
        record["sources"] = [record["sources"]]

    peaks = {key: document.pop(key) for key in list(document) if key.startswith("peak.")}
    for key, value in document.items():
        if isinstance(value, list) and key in PARAMETERS:
            raise InputError(f"{key} must be one value, not a list")
        if key not in PARAMETERS and "." not in key:
            raise unknown("key", key, ["base", *Origin.model_fields, *PARAMETERS])
        values[key] = float(resolve(key, parameter(key), value, values.get(key), saved=saved))
    apply_peaks(values, read_peaks(peaks, values), stated=document.keys())
    if missing := [name for name in PARAMETERS if name not in values]:
        raise InputError(
            f'{missing[0]} is missing; add base = "h100", or the nearest relative among '
            f"{', '.join(CATALOGUE)}, to inherit what the file does not state"
        )
    try:
        return values, Origin.model_validate(record)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _flatten(document: dict[str, Any]) -> dict[str, Any]:
    """Each value under its path in lower case. The fit record stays whole."""
    flat: dict[str, Any] = {}
    for written, content in document.items():
        group = written.strip().lower()
        entries = [(group, content)]
        if isinstance(content, dict) and group not in Origin.model_fields:
            entries = [(f"{group}.{key.strip().lower()}", value) for key, value in content.items()]
        for key, value in entries:
            if key in flat:
                raise InputError(f"it gives {key} twice; keep one")
            flat[key] = value
    return flat
