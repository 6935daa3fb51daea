"""The table format: one row a kernel or collective, with its measured time."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.dtypes import COMPUTED, DTYPES
from diffperf.errors import InputError, unknown
from diffperf.kernels.attention import Attention
from diffperf.kernels.base import CACHES, CLOCKS, TIMERS, Columns, Kernel
from diffperf.kernels.families import KERNELS
from diffperf.kernels.gemm import OPERAND_LAYOUTS, Gemm
from diffperf.kernels.moe import Moe
from diffperf.kernels.scan import RULES
from diffperf.models import runs
from diffperf.models.step import RECOMPUTE, SHARDINGS, Step
from diffperf.shown import Shown
from diffperf.sim.collective import BACKENDS, COLLECTIVES, Collective
from diffperf.sim.experts import MODES, Dispatch
from diffperf.workload import Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout(Columns):
    """The columns of one kind of row, and the workload that they describe."""

    workload: type[Workload]

    def build(self, columns: Mapping[str, Any]) -> Workload:
        if issubclass(self.workload, Kernel):
            return self.workload.from_columns(columns)
        return self.workload(**columns)


_COLLECTIVE = Layout(
    required=("op", "bytes", "gpus"),
    optional={"gpus_per_node": 0, "backend": "nccl", "dtype": "bf16"},
    group=("bytes",),
    parameters=("collective", "link", "nic"),
    workload=Collective,
)
_DISPATCH = Layout(
    required=("tokens", "hidden", "experts", "top_k", "gpus"),
    optional={"dtype": "bf16", "mode": "throughput", "combine": False}
    | {"gpus_per_node": 0, "sms": 20},
    group=("hidden", "experts", "top_k", "gpus"),
    parameters=("dispatch",),
    workload=Dispatch,
)
_TRAIN = Layout(
    required=("model", "batch", "context"),
    optional=dict.fromkeys(("tp", "pp", "dp", "cp", "ep", "microbatch", "interleave"), 1)
    | {"sharding": "optimizer", "shard_size": 8, "recompute": "none", "dtype": "bf16"},
    group=("model", "tp", "pp", "cp", "ep"),
    parameters=("runtime", "nic"),
    workload=Step,
)
_SERVE = Layout(
    required=("model", "input_tokens", "output_tokens"),
    optional=dict.fromkeys(("concurrency", "rate", "requests", "length_spread"), 0)
    | dict.fromkeys(("prefix_tokens", "draft_tokens", "token_budget", "max_running"), 0)
    | dict.fromkeys(("tp", "pp", "dp", "ep"), 1)
    | dict.fromkeys(("dtype", "weights_dtype", "kv_dtype"), runs.UNSTATED),
    group=("model", "tp", "input_tokens", "output_tokens"),
    parameters=("runtime",),
    workload=Step,
)
LAYOUTS = {
    **{op: Layout(**vars(kind.columns), workload=kind) for op, kind in KERNELS.items()},
    "dispatch": _DISPATCH,
    "train": _TRAIN,
    "serve": _SERVE,
    **dict.fromkeys(COLLECTIVES, _COLLECTIVE),
}
OPS = tuple(LAYOUTS)

CHOICES = {
    "op": OPS,
    "dtype": DTYPES,
    "kv_dtype": DTYPES,
    "weights_dtype": DTYPES,
    "rule": RULES,
    "mode": MODES,
    "cache": CACHES,
    "clock": CLOCKS,
    "timer": TIMERS,
    "layout": OPERAND_LAYOUTS,
    "backend": BACKENDS,
    "sharding": SHARDINGS,
    "recompute": RECOMPUTE,
}
"""Columns of names, and the names that each may hold."""

FAMILIES = (
    *(f"gemm_{dtype}" for dtype in COMPUTED),
    "gemm_weight_only",
    "attention_prefill",
    "attention_decode",
    "elementwise",
    "moe",
    "collective",
    "kernel",
    "latent_attention",
    "scan",
    "moe_fp8_block",
    "moe_weight_only",
    "dispatch",
    "train",
    "train_experts",
    "serve",
    "serve_experts",
)
"""The kinds of row that are fitted and scored apart. The first follow the order of `DTYPES`."""
NETWORK_FAMILIES = ("collective", "dispatch")
RUN_FAMILIES = ("train", "train_experts", "serve", "serve_experts")
_FAMILY_OF: dict[type, str] = {kind: op for op, kind in KERNELS.items()} | {
    Collective: "collective",
    Dispatch: "dispatch",
}
_HASH_BITS = 48
"""Few enough for a float to hold a hash exactly."""


def _run_op(layout: Layout) -> str:
    """The op of a layout whose workload is a `Step`."""
    return "train" if layout is _TRAIN else "serve"


def _hash_fractions(texts: Iterable[str]) -> np.ndarray:
    """A number in [0, 1) for each text, the same in every process."""
    digests = (hashlib.sha256(text.encode()).digest()[: _HASH_BITS // 8] for text in texts)
    return np.array([int.from_bytes(digest) / 2**_HASH_BITS for digest in digests])


@dataclasses.dataclass(frozen=True, eq=False)
class Table(Shown):
    """Rows in the canonical form that `read_table` gives.

    `arrow` has the columns of `LAYOUTS` under their own names and spellings, null where a row
    does not use one or takes its default. `time_us`, `power_w`, `gpu`, `stack` and `group` are
    read where present, and any other column is carried along.
    """

    arrow: pa.Table
    notes: tuple[str, ...] = ()
    """What the reader wants the user to know, such as how many rows it skipped."""

    def __len__(self) -> int:
        return self.arrow.num_rows

    @staticmethod
    def concat(tables: Sequence["Table"]) -> "Table":
        arrow = pa.concat_tables([table.arrow for table in tables], promote_options="permissive")
        return Table(arrow, tuple(note for table in tables for note in table.notes))

    @staticmethod
    def of(work: Workload) -> "Table":
        """A row for each kernel or collective in a workload. It is the inverse of `workloads`."""
        kinds = [item for item in LAYOUTS.items() if isinstance(work, item[1].workload)]
        if not kinds or isinstance(work, Step):
            raise InputError(f"a table has no row for a {type(work).__name__}; use dp.simulate")
        op, layout = kinds[0]
        columns = {}
        for name in (*layout.required, *layout.optional):
            values = np.ravel(work.column(name))
            choices = COLLECTIVES if name == "op" else CHOICES.get(name)
            columns[name] = np.array(choices)[values.astype(int)] if choices else values
        return Table(pa.table({"op": [op] * len(values)} | columns))

    def take(self, rows: np.ndarray) -> "Table":
        """The rows picked by indices or by a mask."""
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Table(self.arrow.take(indices), self.notes)

    def numbers(self, name: str) -> np.ndarray:
        """A column as floats, NaN where empty. Names become their index in `CHOICES`."""
        if name not in self.arrow.column_names:
            return np.full(len(self), np.nan)
        column = self.arrow[name]
        if name == "model":  # A number that stands for the same name in every table.
            index = pc.index_in(column.cast(pa.string()), pa.array(self.labels(name), pa.string()))
            return np.array([*self._models, np.nan])[index.fill_null(-1).to_numpy()]
        if name in CHOICES:
            text = column.cast(pa.string())
            column = pc.index_in(text, pa.array(CHOICES[name]))
            if column.null_count > text.null_count:
                strange = text.filter(pc.is_null(column)).drop_null()[0].as_py()
                raise unknown(name, strange, CHOICES[name])
        return column.cast(pa.float64(), safe=False).to_numpy()

    def labels(self, name: str) -> list[str]:
        """The distinct values of a text column such as `gpu` or `stack`."""
        if name not in self.arrow.column_names:
            return []
        return sorted(self.arrow[name].cast(pa.string()).drop_null().unique().to_pylist())

    @functools.cached_property
    def _models(self) -> dict[float, str]:
        """The models' names, by the hashes that stand for them in `numbers`."""
        names = self.labels("model")
        return dict(zip(_hash_fractions(names) * 2**_HASH_BITS, names, strict=True))

    @functools.cached_property
    def time(self) -> np.ndarray:
        """Measured seconds, NaN where there is none. A server's is its time per output token."""
        time = self.numbers("time_us") * 1e-6
        if "tpot_ms" not in self.arrow.column_names or not self.serves.any():
            return time
        return np.where(self.serves, self.numbers("tpot_ms") * 1e-3, time)

    @functools.cached_property
    def serves(self) -> np.ndarray:
        """Which rows are runs of a server."""
        return self.numbers("op") == OPS.index("serve")

    @functools.cached_property
    def family(self) -> np.ndarray:
        """Each row's place in `FAMILIES`."""
        family = np.zeros(len(self), dtype=int)
        for layout, rows, columns in self._parts:
            kind = layout.workload
            if kind is Step:
                has_experts = runs.have_experts(self._models[code] for code in columns["model"])
                family[rows] = FAMILIES.index(_run_op(layout)) + has_experts
                continue
            if kind is Gemm:
                family[rows] = columns["dtype"]
            elif kind is Attention:
                # A one-token prompt is a prefill: it has no history to attend to.
                decode = (columns["q_len"] == 1) & (columns["kv_len"] > 1)
                family[rows] = FAMILIES.index("attention_prefill") + decode
            else:
                family[rows] = FAMILIES.index(_FAMILY_OF[kind])
            if kind is Moe:
                scaled = columns["dtype"] == DTYPES.index("fp8_block")
                family[rows[scaled]] = FAMILIES.index("moe_fp8_block")
            if "weights_dtype" in columns:
                widened = columns["weights_dtype"] != columns["dtype"]
                family[rows[widened]] = FAMILIES.index(f"{_FAMILY_OF[kind]}_weight_only")
        return family

    def families(self) -> dict[str, np.ndarray]:
        """The row indices of each family that is present."""
        return {FAMILIES[i]: np.flatnonzero(self.family == i) for i in np.unique(self.family)}

    def group_hash(self, seed: int = 0) -> np.ndarray:
        """A stable number in [0, 1) for each row's hold-out group, the same on every GPU.

        Rows that share a `group` are one group. Any other row's group follows from its sizes.
        """
        hashes = np.zeros(len(self))
        for layout, rows, columns in self._parts:
            keys = np.stack([columns[name] for name in layout.group], axis=1)
            distinct, inverse = np.unique(keys, axis=0, return_inverse=True)
            texts = (f"{seed}:{':'.join(f'{x:.0f}' for x in key)}" for key in distinct)
            hashes[rows] = _hash_fractions(texts)[inverse.ravel()]
        if labels := self.labels("group"):
            by_label = _hash_fractions(f"{seed}:{label}" for label in labels)
            index = pc.index_in(self.arrow["group"].cast(pa.string()), pa.array(labels))
            hashes[index.is_valid().to_numpy()] = by_label[index.drop_null().to_numpy()]
        return hashes

    def workloads(self) -> list[tuple[np.ndarray, Workload]]:
        """For each kind of workload present, its row indices and one array-valued workload."""

        def build(layout: Layout, columns: dict[str, np.ndarray]) -> Workload:
            if layout.workload is Step:
                names = [self._models[code] for code in columns["model"]]
                return runs.steps(_run_op(layout), names, columns)
            return layout.build(columns)

        return [(rows, build(layout, columns)) for layout, rows, columns in self._parts]

    def columns(self) -> list[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Like `workloads`, but as columns of numbers with their defaults filled in."""
        return [(rows, columns) for _, rows, columns in self._parts]

    def digest(self) -> str:
        """A SHA-256 of the shapes and times, whatever file format they came in."""
        digest = hashlib.sha256(np.float32(self.time).tobytes())
        for _, rows, columns in self._parts:
            for values in (rows, *columns.values()):
                digest.update(values.astype("<f8").tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def _parts(self) -> list[tuple[Layout, np.ndarray, dict[str, np.ndarray]]]:
        """For each layout present, its row indices and its columns with defaults filled in."""
        op = self.numbers("op")
        if np.isnan(op).any():
            raise InputError(f"row {np.isnan(op).argmax() + 1} has no op; use {', '.join(OPS)}")
        # The collectives come last in `OPS` and share one layout.
        kinds = np.minimum(op, OPS.index(COLLECTIVES[0])).astype(int)
        parts = []
        for kind in np.unique(kinds):
            layout, rows = LAYOUTS[OPS[kind]], np.flatnonzero(kinds == kind)
            columns = {}
            for name in layout.required:
                columns[name] = self.numbers(name)[rows]
                if (empty := np.isnan(columns[name])).any():
                    row = rows[empty.argmax()]
                    raise InputError(f"row {row + 1} ({OPS[int(op[row])]}) has no {name}")
            for name, default in layout.optional.items():
                if default in columns:
                    default = columns[default]
                elif isinstance(default, str):
                    default = CHOICES[name].index(default)
                given = self.numbers(name)[rows]
                columns[name] = np.where(np.isnan(given), default, given)
            if "model" in columns:
                named = "stack" in self.arrow.column_names
                stacks = self.arrow["stack"].take(rows).to_pylist() if named else [""] * len(rows)
                columns["stack"] = runs.stack_codes(stacks, OPS[kind])
            if "op" in columns:  # A collective's code is its index in `COLLECTIVES`.
                columns["op"] = columns["op"] - kind
            parts.append((layout, rows, columns))
        return parts
