"""Workloads written as text: a table of a study file, or the words of a command."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np

from diffperf.checks import checked, yes_or_no
from diffperf.design import profiles
from diffperf.errors import InputError, unknown
from diffperf.files import beside
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import CLOCKS
from diffperf.kernels.families import KERNELS
from diffperf.kernels.gemm import TILE_COLUMNS, Gemm
from diffperf.kernels.profile import Profile
from diffperf.kernels.tile import TileKernel
from diffperf.models.config.source import find_config
from diffperf.models.transformer import llm
from diffperf.serving.traffic import serve
from diffperf.sim.collective import COLLECTIVES, Collective
from diffperf.sim.experts import Dispatch
from diffperf.sim.launch import Slot
from diffperf.units import has_unit, parse_quantity
from diffperf.workload import Workload, code

BUILDERS: dict[str, Callable[..., Workload]] = {
    **KERNELS,
    "gemm": lambda **arguments: Gemm.from_columns(arguments),
    "tile_kernel": TileKernel,
    "llm": llm,
    "serve": serve,
    "dispatch": Dispatch,
    **{name: functools.partial(Collective, name) for name in COLLECTIVES},
}

_FLAG_WORDS = ("true", "yes", "on", "false", "no", "off")
_SINGLE = ("model", "phase", "overlap", "cuda_graph")
"""Arguments that decide a step's structure, and so cannot be arrays."""
_PHASES = ("prologue", "loop", "epilogue")
_SLOT_NAMES = ("name", "engine", "after", "after_previous", "refills")
_IN_BYTES = (
    *("tensor_memory", "footprint", "written_footprint", "reuse_distance", "block_footprint"),
    "produced",
)
_BYTE_ENGINES = ("copy", "store", "shared")
_TIMES = ("time", "time_us")
_MEASUREMENT = ("profile", "measured_on", *profiles.SELECTORS, *_TIMES)
"""The keys that say where a profiled kernel comes from."""
_LOCKS = ("sm_clock_mhz", "memory_mhz")
_SCALE = "measured over simulated"
"""Where a table keeps what its measured time comes to. No written key has a space."""


def canonical_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def parse_words(words: Sequence[str]) -> dict[str, Any]:
    """`["gemm", "m=4096", ...]` as the table that `build_workload` takes."""
    table: dict[str, Any] = {"op": words[0]}
    for word in words[1:]:
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"write each of the workload's sizes as NAME=VALUE, not {word!r}")
        if canonical_key(key) in table:
            raise InputError(f"{canonical_key(key)} is given twice; keep one")
        table[canonical_key(key)] = value
    return table


def arguments_of(table: Mapping[str, Any]) -> Mapping[str, inspect.Parameter]:
    """The arguments that a table's kind of workload takes."""

    def optional(*names: str) -> dict[str, inspect.Parameter]:
        return {x: inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY, default=0) for x in names}

    if (op := _op(table)) == "gemm":
        return {**inspect.signature(Gemm).parameters, **optional(*TILE_COLUMNS)}
    if op == "kernel" and "profile" in table:
        return optional("profile", "measured_on", *profiles.SELECTORS, "clock")
    own = inspect.signature(BUILDERS[op]).parameters
    return {**own, **optional("profile", "measured_on", *_TIMES)} if op == "kernel" else own


def _check_arguments(
    what: str, given: Mapping[str, Any], known: Mapping[str, inspect.Parameter]
) -> None:
    for key in given:
        if key not in known:
            raise unknown(f"argument of {what}", key, known)
    missing = [key for key, spec in known.items() if spec.default is spec.empty]
    if missing := [key for key in missing if key not in given]:
        raise InputError(f"{what} needs {', '.join(missing)}; add {missing[0]}=...")


def _slots(phase: str, tables: Any) -> list[Slot]:
    """The slots of a `tile_kernel`, each from a table of `Slot`'s arguments."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(
            f"{phase} takes a list of tables, one for each slot; write them in a study file, "
            f"as [[workload.{phase}]]"
        )
    slots = []
    for number, table in enumerate(tables, 1):
        given = {canonical_key(key): value for key, value in table.items()}
        what = f"slot {number} of the {phase}"
        if len(given) < len(table):
            raise InputError(f"{what} gives one argument twice; keep one")
        _check_arguments(what, given, inspect.signature(Slot).parameters)
        given["engine"] = canonical_key(given["engine"])
        for key in given.keys() - _SLOT_NAMES:
            in_bytes = key == "work" and given["engine"] in _BYTE_ENGINES
            given[key] = read_argument("bytes" if in_bytes else key, given[key])
        slots.append(Slot(**given))
    return slots


def build_workload(
    table: Mapping[str, Any], folder: Path = Path(), hardware: Hardware | None = None
) -> Workload:
    """A workload from its `op` and its builder's arguments. Paths are relative to `folder`.

    A profiled kernel was measured on `hardware`, unless the table says where.
    """
    table = with_measurement(table, folder, hardware)
    op, known = _op(table), arguments_of(table)
    given = {key: value for key, value in table.items() if key not in ("op", _SCALE)}
    _check_arguments(op, given, known)
    if op == "kernel":
        return _profile(table)
    for key in _SINGLE:
        if isinstance(given.get(key), list | np.ndarray):
            raise InputError(f"{key} takes one value; write a workload for each")
    arguments = {key: read_argument(key, x) for key, x in with_config(given, folder).items()}
    for key in {"overlap", "cuda_graph"} & arguments.keys():
        arguments[key] = yes_or_no(key, given[key])
    return BUILDERS[op](**arguments)


def with_measurement(
    table: Mapping[str, Any], folder: Path, hardware: Hardware | None
) -> dict[str, Any]:
    """A profiled kernel's table with its files read and its measured time turned into a scale,
    so that a sweep's axes change the kernel and not the measurement."""
    if _op(table) != "kernel" or isinstance(table.get("measured_on"), Hardware):
        return dict(table)
    if not (stated := table.keys() & _MEASUREMENT):
        return {**table, "measured_on": hardware} if hardware else dict(table)

    def path(key: str) -> str:
        return beside(folder, checked(str, table[key], key, "a name"))

    known = arguments_of(table)
    for key in table.keys() - {"op", *known}:
        raise unknown("argument of kernel", key, known)
    if "measured_on" in table:
        hardware = load_hardware(path("measured_on"))
    elif hardware is None:
        raise InputError("a profile or a measured time needs its GPU; add measured_on=...")
    ready = {key: x for key, x in table.items() if key not in (*_MEASUREMENT, *_LOCKS)}
    ready |= {"op": "kernel", "measured_on": hardware}
    if "profile" in table:
        ready["profile"] = profiles.read_profile(path("profile"), hardware, table)
    elif stated & {*_TIMES}:
        work = build_workload({key: x for key, x in table.items() if key not in _MEASUREMENT})
        assert isinstance(work, Profile)
        ready[_SCALE] = np.asarray(work.measured_on(hardware, _seconds(table)).scale)
    return ready


def _seconds(table: Mapping[str, Any]) -> float:
    if "time" not in table:
        return parse_quantity(table["time_us"], "", "time_us") * 1e-6
    if "time_us" in table:
        raise InputError("time and time_us are both given; keep one")
    if not has_unit(table["time"]):
        raise InputError("a measured time needs its unit, as in time='166 us'")
    return parse_quantity(table["time"], "s", "time")


def _profile(table: Mapping[str, Any]) -> Workload:
    """A profiled kernel from a table that `with_measurement` gave, with any axes set."""
    for key in table.keys() & _MEASUREMENT:
        if isinstance(table[key], np.ndarray):
            raise InputError(f"{key} cannot be an axis; write a workload for each")
    if "profile" in table:
        work = table["profile"]
        if "clock" not in table:
            return work
        if np.ndim(sustained := code("clock", table["clock"], CLOCKS)):
            raise InputError("the clock of a profile takes one value; write a workload for each")
        return eqx.tree_at(lambda x: x.sustained, work, sustained + 0 * work.sustained)
    counters = {key: x for key, x in table.items() if key not in ("op", "measured_on", _SCALE)}
    work = Profile(**{key: read_argument(key, x) for key, x in counters.items()})
    if "measured_on" in table:
        work = profiles.anchored(work, table["measured_on"])
    return profiles.with_scale(work, table[_SCALE]) if _SCALE in table else work


def with_config(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A table whose model, if it names one, is replaced by that model's config."""
    if isinstance(model := table.get("model"), str):
        return {**table, "model": find_config(beside(folder, model))}
    return dict(table)


def read_argument(key: str, value: Any) -> Any:
    """Numbers and flags that were written as text, such as "4,096" or "64 MiB"."""
    if key in _PHASES:
        return _slots(key, value)
    if key == "tile" and isinstance(value, str):
        sides = re.split(r"\s*[x,*\N{MULTIPLICATION SIGN}]\s*", value.lower().strip(" ()[]"))
        return [parse_quantity(side, "", key) for side in sides]
    if isinstance(value, list):
        if not value or any(isinstance(item, list | dict) for item in value):
            raise InputError(f"{key} must be a value or a plain list of them, not {value!r:.40}")
        return [read_argument(key, item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1].isdigit() or text[:1] in ("-", "+", "."):
        unit = "B" if "bytes" in key or key in _IN_BYTES else "s" * (key in ("ttft", "tpot"))
        number = parse_quantity(text, unit, key)
        return int(number) if number.is_integer() and abs(number) < 2**62 else number
    return yes_or_no(key, text) if text.lower() in _FLAG_WORDS else text


def _op(table: Mapping[str, Any]) -> str:
    if table.keys().isdisjoint(("op", "model", "profile")):
        raise InputError(f"a workload needs an op, one of {', '.join(BUILDERS)}")
    op = canonical_key(table.get("op", "kernel" if "profile" in table else "llm"))
    if op not in BUILDERS:
        raise unknown("op", table["op"], BUILDERS)
    return op
