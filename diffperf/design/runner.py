"""Simulating the chunks of a sweep: on all devices, or in NumPy if the sweep is small."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from diffperf.design.coupling import consequences
from diffperf.design.fixed import FixedMix, fixed_mix
from diffperf.design.mix import Mix
from diffperf.design.sampling import Columns, Plan, combinations
from diffperf.hardware.area import MM2, area
from diffperf.hardware.cost import cost
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.sim.interpreting import mostly_interpreted
from diffperf.sim.result import CAUSES
from diffperf.sim.vectorising import mapped

FIGURES = (
    "time_s",
    "energy_j",
    "power_w",
    "area_mm2",
    "die_area_mm2",
    "fits_reticle",
    "memory_bytes",
    "fits",
    "bottleneck",
    "shoreline_fraction",
    "fits_shoreline",
    "cost_usd",
)
_CHECKED_ROWS = 10**5
_FEW_ROWS = 2**16
"""NumPy finishes a sweep of this many rows in about the time that XLA takes to compile it."""
_FEW_SERVING_ROWS = 2**10
"""The same limit for a sweep with a server, each of whose rows steps through many requests."""


class _Row(NamedTuple):
    """What all rows of a sweep have in common. It is hashable, so equal sweeps share their code."""

    mix: FixedMix
    names: tuple[str, ...]
    serves: bool
    scale_power: bool
    smooth: bool

    def figures(
        self, base: Hardware, changes: dict[str, Array], varied: list[Array]
    ) -> dict[str, Array]:
        """The columns of one design, given its parameters and the leaves that vary in its mix."""
        values = consequences(base, changes, scale_power=self.scale_power)
        design = base.replace(values)
        outcome, weights = self.mix.run(values, varied, self.smooth)
        silicon, dollars, memory = area(design), cost(design).total, outcome.memory_bytes.max()
        figures = {path: value for path, value in values.items() if path not in changes} | {
            "time_s": outcome.time @ weights,
            "energy_j": outcome.energy @ weights,
            "power_w": outcome.power.max(),
            "area_mm2": silicon.total / MM2,
            "die_area_mm2": silicon.per_die / MM2,
            "fits_reticle": silicon.fits_reticle,
            "memory_bytes": memory,
            "fits": (memory <= design.dram.capacity) & jnp.isfinite(outcome.time).all(),
            "bottleneck": jnp.argmax(weights @ outcome.stalls),
            "shoreline_fraction": silicon.shoreline,
            "fits_shoreline": silicon.fits_shoreline,
            "cost_usd": dollars,
        }
        if len(self.names) > 1:
            figures |= {f"time_s.{x}": t for x, t in zip(self.names, outcome.time, strict=True)}
        if self.serves:
            gpu_time = outcome.gpu_time @ weights
            figures |= {"ttft_s": outcome.ttft.max(), "gpu_time_s": gpu_time}
            figures["usd_per_token_per_second"] = gpu_time * dollars
        return figures


class Runner:
    """Turns chunks of rows into tables."""

    def __init__(self, base: Hardware, workload: Any, chunk: int, scale_power: bool, smooth: bool):
        self._base, self._workload, self._chunk = base, workload, chunk
        mesh = Mesh(np.array(jax.devices()), ("rows",))
        self._split = NamedSharding(mesh, PartitionSpec("rows"))
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._options = scale_power, smooth
        self._varying: dict[Any, tuple[bool, ...]] = {}

    def check(self, plan: Plan) -> Mix:
        """Build many rows' workloads, so that a bad one is refused before anything is written."""
        axes = {name: axis for name, axis in plan.axes.items() if name not in PARAMETERS}
        count = combinations(axes) if plan.method == "grid" else plan.rows
        rows = dataclasses.replace(plan, axes=axes, rows=min(count, _CHECKED_ROWS))
        mix = self._mix(next(rows.chunks(0, rows.rows)) if axes else {})
        # An axis may give the rows a precision that the starting GPU lacks.
        added = {x: 1.0 for x in plan.axes if x.startswith("sm.") and x.endswith("_ratio")}
        mix.require(self._base.replace(added))
        return mix

    def tables(self, plan: Plan, first: int) -> Iterator[pa.Table]:
        """The plan's rows from `first` on, one chunk at a time."""
        compiled = functools.partial(_compiled, gathered=self._whole)
        base = jax.tree.map(lambda leaf: self._place(leaf, self._whole), self._base)
        row, running = None, None
        # Each chunk is started before the one before it is fetched, so devices never wait.
        for columns in plan.chunks(first, self._chunk):
            padded = _padded(columns, self._chunk)
            changes = {
                path: self._place(values.astype(float), self._split)
                for path, values in padded.items()
                if path in PARAMETERS
            }
            if row is None or len(changes) < len(columns):
                row, varied = self._row(padded)
            few = _FEW_SERVING_ROWS if row.serves else _FEW_ROWS
            simulate = _in_numpy if plan.rows <= few and jax.device_count() == 1 else compiled
            started = first, columns, simulate(row, self._chunk, base, changes, varied)
            first += self._chunk
            if running:
                yield _table(*running)
            running = started
        if running:
            yield _table(*running)

    def _row(self, columns: Columns) -> tuple[_Row, list[Array]]:
        """What a chunk's rows share, and the leaves of its mix that vary, on the devices."""
        leaves, tree = jax.tree.flatten(mix := self._mix(columns))
        if tree not in self._varying:
            longer = jax.tree.leaves(self._mix(_padded(columns, self._chunk + 1)))
            pairs = zip(leaves, longer, strict=True)
            self._varying[tree] = tuple(np.shape(a) != np.shape(b) for a, b in pairs)
        varying = self._varying[tree]
        placed = [self._place(leaf, self._split) for leaf in itertools.compress(leaves, varying)]
        fixed = fixed_mix(self._base, mix, varying)
        return _Row(fixed, mix.names, mix.serves, *self._options), placed

    def _mix(self, columns: Columns) -> Mix:
        work = self._workload
        if callable(work):
            work = work(**{name: x for name, x in columns.items() if name not in PARAMETERS})
        return Mix.of(work).anchored(self._base)

    @staticmethod
    def _place(leaf: Any, sharding: NamedSharding) -> Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _padded(columns: Columns, size: int) -> Columns:
    return {name: np.pad(x, (0, size - len(x)), "edge") for name, x in columns.items()}


@functools.partial(jax.jit, static_argnames=("row", "count", "gathered"))
def _compiled(
    row: _Row, count: int, base: Hardware, changes: Any, varied: Any, gathered: NamedSharding
) -> dict[str, Array]:
    figures = mapped(functools.partial(row.figures, base), count, changes, varied)
    return jax.lax.with_sharding_constraint(figures, gathered)


def _in_numpy(row: _Row, count: int, base: Hardware, changes: Any, varied: Any) -> dict[str, Any]:
    # The interpreter takes rows along a last axis, of length 1 for what all rows share.
    shared = jax.tree.map(lambda x: np.asarray(x)[..., None], base)
    own = jax.tree.map(lambda x: np.moveaxis(np.asarray(x), 0, -1), (changes, varied))
    arrays, tree = jax.tree.flatten((shared, *own))
    shapes = tuple(jax.ShapeDtypeStruct(x.shape[:-1], x.dtype) for x in arrays)
    run, columns = _interpreter(row, tree, shapes)
    return columns.unflatten([np.broadcast_to(x, count) for x in run(arrays)])


@functools.lru_cache(32)
def _interpreter(row: _Row, tree: Any, shapes: tuple[Any, ...]) -> tuple[Any, Any]:
    """The row's figures as a NumPy function of its arguments' leaves, and their structure."""
    jaxpr, figures = jax.make_jaxpr(row.figures, return_shape=True)(*tree.unflatten(shapes))
    return mostly_interpreted(jaxpr), jax.tree.structure(figures)


def _table(first: int, columns: Columns, figures: dict[str, Array]) -> pa.Table:
    count = len(next(iter(columns.values())))
    fetched = {name: np.asarray(x)[:count] for name, x in figures.items()}
    derived = {name: x for name, x in fetched.items() if name in PARAMETERS}
    results = {name: fetched[name] for name in FIGURES} | fetched
    results["bottleneck"] = pa.array(CAUSES).take(
        pa.array(fetched["bottleneck"], mask=~np.isfinite(fetched["time_s"]))
    )
    return pa.table({"row": np.arange(first, first + count)} | columns | derived | results)
