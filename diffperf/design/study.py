"""Study files: hardware, a mix of workloads, and what to optimise or sweep."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from diffperf import formats
from diffperf.checks import checked, yes_or_no
from diffperf.design import specs
from diffperf.design.mix import Mix
from diffperf.design.optimize import optimize
from diffperf.design.sampling import AXIS_KEYS
from diffperf.design.search import Optimum
from diffperf.design.sweep import Sweep, sweep
from diffperf.documents import read_document
from diffperf.errors import InputError, unknown
from diffperf.files import PathLike
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.units import parse_quantity

_KEYS = (
    *("format_version", "name", "description", "hardware", "set"),
    *("workload", "normalize", "optimize", "sweep"),
)
_OPTIONS = {
    "optimize": (
        *("parameters", "objective", "limits", "pareto", "points"),
        *("restarts", "steps", "rounds", "seed", "smooth", "scale_power"),
    ),
    "sweep": ("axes", "method", "samples", "seed", "chunk", "smooth", "scale_power"),
}
_SPELLINGS = {
    "workloads": "workload",
    "optimise": "optimize",
    "normalise": "normalize",
    "constraints": "limits",
    "bounds": "parameters",
    "kind": "op",
}
_DEEPEST = 3


@dataclasses.dataclass(frozen=True)
class Study:
    """A study file, as read."""

    path: Path
    name: str
    description: str
    hardware: Hardware
    unchanged: Hardware
    """The GPU before any changes, on which profiles were taken unless they name another."""
    workloads: dict[str, dict[str, Any]]
    """Each workload's table, by name."""
    weights: dict[str, float]
    normalize: bool
    sections: dict[str, dict[str, Any]]

    def mix(self, **axes: Any) -> Mix:
        """The workloads. An axis `batch` sets that argument of each that takes it, and
        `decode.batch` that of the workload named decode."""
        pairs = {}
        for name, table in self.workloads.items():
            with _within(f"{self.path}: workload {name}"):
                table = specs.with_measurement(table, self.path.parent, self.unchanged)
                for axis in sorted(axes, key=len):
                    if key := argument_set_by(axis, name, table):
                        table = table | {key: axes[axis]}
                pairs[name] = specs.build_workload(table, self.path.parent), self.weights[name]
        return Mix.of(pairs)

    def weighted_mix(self) -> Mix:
        """The workloads, with weights that are numbers of runs."""
        mix = self.mix()
        mix.require(self.hardware)
        return mix.normalized(self.hardware) if self.normalize else mix

    def bounds(self) -> dict[str, Any]:
        """The free parameters of the `[optimize]` section."""
        given = self._section("optimize", "parameters")["parameters"]
        with _within(self.path):
            by_path = _by_path(given, "optimize.parameters", AXIS_KEYS)
            return {
                name: _bounds(name, self._axis(name, x, "parameter")) for name, x in by_path.items()
            }

    def optimize(self, **overrides: Any) -> Optimum:
        """Run the `[optimize]` section. `overrides` are arguments of `optimize`."""
        options = self._section("optimize", "parameters")
        options["parameters"] = self.bounds()
        with _within(self.path):
            options["limits"] = _table(options.get("limits", {}), "optimize.limits")
        options["normalize"] = self.normalize
        return optimize(self.hardware, self._ready().mix, **options | overrides)

    def sweep(self, out: PathLike, **overrides: Any) -> Sweep:
        """Run the `[sweep]` section. `overrides` are arguments of `sweep`."""
        options = self._section("sweep", "axes")
        with _within(self.path):
            axes = _by_path(options["axes"], "sweep.axes", AXIS_KEYS)
            options["axes"] = {name: self._axis(name, spec) for name, spec in axes.items()}
        ready = self._ready()
        if self.normalize:
            runs = dict(zip(self.weights, ready.weighted_mix().weights.tolist(), strict=True))
            ready = dataclasses.replace(ready, weights=runs)
        return sweep(self.hardware, ready.mix, out=out, **options | overrides)

    def _ready(self) -> "Study":
        """With its models and profiles read, since its mix is built many times."""
        folder, tables = self.path.parent, {}
        for name, table in self.workloads.items():
            with _within(f"{self.path}: workload {name}"):
                read = specs.with_config(table, folder)
                tables[name] = specs.with_measurement(read, folder, self.unchanged)
        return dataclasses.replace(self, workloads=tables)

    def _section(self, name: str, required: str) -> dict[str, Any]:
        if required not in self.sections.get(name, {}):
            raise InputError(f"{self.path} has no [{name}.{required}] table; add one")
        return dict(self.sections[name])

    def _axis(self, axis: str, spec: Any, what: str = "axis") -> Any:
        if axis in PARAMETERS:
            return spec
        if not any(argument_set_by(axis, name, table) for name, table in self.workloads.items()):
            arguments = {key for x in self.workloads.values() for key in specs.arguments_of(x)}
            raise unknown(what, axis, [*PARAMETERS, *sorted(arguments)])
        key = axis.rpartition(".")[2]
        if isinstance(spec, dict):
            return {part: specs.read_argument(key, value) for part, value in spec.items()}
        return specs.read_argument(key, spec)


def load_study(path: PathLike, hardware: Hardware | None = None) -> Study:
    """Read a study from TOML or JSON. Paths in it are relative to its folder.

    `hardware` takes the place of the study's GPU, before its `[set]` table is applied.
    """
    document, source = read_document(path), Path(path).expanduser()
    with _within(source):
        document = _table(document, "the study")
        document = formats.STUDY.upgrade(document, document.get("format_version"))
        document = _table(document, "the study", _KEYS)
        wanted = "a catalogue name or a file (changes go in [set])"
        gpu = checked(str, document.get("hardware", "h100"), "hardware", wanted)
        changes = _by_path(document.get("set", {}), "set", ())
        for name, value in changes.items():
            if isinstance(value, list):
                raise InputError(f"{name} in [set] takes one value; lists go in [sweep.axes]")
        workloads = _workloads(document.get("workload"))
        unchanged = load_hardware(hardware or specs.beside(source.parent, gpu))
        return Study(
            path=source,
            name=str(document.get("name", source.stem)),
            description=str(document.get("description", "")),
            hardware=unchanged.replace(changes),
            unchanged=unchanged,
            weights={
                name: parse_quantity(table.pop("weight", 1), "", f"the weight of {name}")
                for name, table in workloads.items()
            },
            workloads=workloads,
            normalize=yes_or_no("normalize", document.get("normalize", False)),
            sections={name: _options(name, document[name]) for name in _OPTIONS.keys() & document},
        )


@contextlib.contextmanager
def _within(place: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _table(given: Any, what: str, keys: Sequence[str] = ()) -> dict[str, Any]:
    """A table with its keys in their usual spelling, checked against `keys` if there are any."""
    table = {}
    for written, value in checked(dict, given, what, "a table").items():
        key = specs.canonical_key(written)
        key = _SPELLINGS.get(key, key)
        if keys and key not in keys:
            raise unknown(f"key of {what}", written, keys)
        if key in table:
            raise InputError(f"{what} gives {key} twice; keep one")
        table[key] = value
    return table


def _options(section: str, given: Any) -> dict[str, Any]:
    options = _table(given, f"[{section}]", _OPTIONS[section])
    flags = options.keys() & {"smooth", "scale_power"}
    return options | {name: yes_or_no(name, options[name]) for name in flags}


def _by_path(given: Any, what: str, leaf_keys: Sequence[str], depth: int = 0) -> dict[str, Any]:
    """TOML reads `sm.count = 1` as a table within a table; this joins the names again."""
    flat: dict[str, Any] = {}
    for key, value in _table(given, f"[{what}]").items():
        entries = {key: value}
        if isinstance(value, dict):
            entries = {key: _table(value, key)}
            if entries[key].keys().isdisjoint(leaf_keys) and value and depth < _DEEPEST:
                inner = _by_path(value, what, leaf_keys, depth + 1)
                entries = {f"{key}.{name}": item for name, item in inner.items()}
        if twice := flat.keys() & entries.keys():
            raise InputError(f"[{what}] gives {min(twice)} twice; keep one")
        flat |= entries
    return flat


def _bounds(path: str, given: Any) -> Any:
    if not isinstance(given, dict) or (path not in PARAMETERS and given.keys() == {"values"}):
        return given
    if not {"low", "high"} <= given.keys() <= {"low", "high", "step"}:
        raise InputError(f"the bounds of {path} take low, high and, if you wish, step")
    return [given[key] for key in ("low", "high", "step") if key in given]


def _workloads(given: Any) -> dict[str, dict[str, Any]]:
    """`[[workload]]` tables, one `[workload]`, or `[workload.NAME]` tables."""
    if isinstance(given, dict):
        named = all(isinstance(table, dict) for table in given.values())
        given = [table | {"name": name} for name, table in given.items()] if named else [given]
    if not given or not isinstance(given, list):
        raise InputError(
            'there is no workload; add a [[workload]] table, with op = "gemm" or "llm"'
        )
    workloads = {}
    for number, entry in enumerate(given, 1):
        table = _table(entry, f"workload {number}")
        name = str(table.pop("name", "")).strip()
        if name in workloads:
            raise InputError(f"two workloads are named {name}; rename one")
        op = table.get("op", "kernel" if "profile" in table else "llm")
        name = name or specs.canonical_key(table.get("phase", op))
        while name in workloads:
            name = f"{name}_{number}"
        workloads[name] = table
    return workloads


def argument_set_by(axis: str, name: str, table: Mapping[str, Any]) -> str | None:
    """The argument of a workload that an axis sets, if it sets one."""
    owner, _, key = axis.rpartition(".")
    applies = owner in ("", "workload", specs.canonical_key(name))
    return key if applies and key in specs.arguments_of(table) else None
