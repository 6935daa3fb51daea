"""Profiled kernels in a study: picking them from a table, and tying them to their GPU."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pyarrow as pa

from diffperf.arrays import xp
from diffperf.errors import DiffperfWarning, InputError, unknown
from diffperf.hardware.files import CATALOGUE
from diffperf.hardware.model import Hardware
from diffperf.kernels.profile import Profile
from diffperf.measurements.readers import read_table
from diffperf.measurements.table import OPS, Table
from diffperf.program import Program
from diffperf.workload import Workload, traced

SELECTORS = {
    "gpu": ("gpu",),
    "group": ("group",),
    "kernel": ("name", "kernel", "kernel_name", "operator", "kernel_id"),
}
"""The keys that pick some of a table's rows, and the columns that each looks in."""


def anchored(work: Workload, hardware: Hardware) -> Workload:
    """A profile that does not know its GPU, as one taken on `hardware`, also within a program.

    With no measurement to describe, its locked clocks stay conditions of the run. Other work is
    unchanged.
    """
    if isinstance(work, Program):
        tables = tuple(anchored(table, hardware) for table in work.tables)
        return eqx.tree_at(lambda x: x.tables, work, tables)
    if not isinstance(work, Profile):
        return work
    known = work.profiled_l2 > 0
    if not traced(known) and np.all(known):
        return work

    def caches(profile: Profile) -> tuple[Any, Any]:
        return profile.profiled_l1, profile.profiled_l2

    pairs = zip(caches(work), caches(work.measured_on(hardware)), strict=True)
    return eqx.tree_at(caches, work, tuple(xp.where(known, own, new) for own, new in pairs))


def with_scale(work: Workload, scale: Any) -> Workload:
    """A profile whose time is `scale` times the model's."""
    return eqx.tree_at(lambda x: x.scale, work, scale + 0 * np.asarray(work.column("scale")))


def read_profile(path: str, hardware: Hardware, selection: Mapping[str, Any]) -> Workload:
    """A table's `kernel` rows as measured on `hardware`. One row gives a scalar workload."""
    table = read_table(path)
    for note in table.notes:
        if "columns not read" not in note:  # The reader warns of those that matter.
            warnings.warn(note, DiffperfWarning, stacklevel=2)
    profiled = table.numbers("op") == OPS.index("kernel")
    if not profiled.any():
        raise InputError(f"{path} has no row whose op is kernel; profile the kernels' counters")
    if others := int((~profiled).sum()):
        message = f"{path}: left out {others:,} of {len(table):,} rows, whose op is not kernel"
        warnings.warn(message, DiffperfWarning, stacklevel=2)
    table = table.take(profiled)
    if "gpu" in selection:
        table = _select(table, path, "gpu", selection["gpu"])
    table = _of_one_gpu(table, path, hardware.name)
    for key in ("group", "kernel"):
        table = _select(table, path, key, selection[key]) if key in selection else table

    ((_, work),) = table.workloads()
    assert isinstance(work, Profile)
    untimed = np.isnan(table.time)
    known = work.measured_on(hardware, None if untimed.all() else np.where(untimed, 1, table.time))
    scaled = jax.device_get(with_scale(known, np.where(untimed, 1, known.scale)))
    return jax.tree.map(np.squeeze, scaled)


def _select(table: Table, path: str, key: str, wanted: Any) -> Table:
    """The rows whose label is one of `wanted`. A name that no label equals may be part of one."""
    columns = [name for name in SELECTORS[key] if name in table.arrow.column_names]
    if not columns:
        raise InputError(f"{path} has no {SELECTORS[key][0]} column to select by; drop {key}")
    cells = [table.arrow[name].cast(pa.string()).fill_null("").to_pylist() for name in columns]
    labels = np.char.lower(np.array(cells, str))
    keep = np.zeros(len(table), bool)
    for name in wanted if isinstance(wanted, list) and wanted else [wanted]:
        text = str(name).strip().lower()
        rows = (labels == text).any(axis=0)
        if not rows.any() and text and not text.isdecimal():
            rows = (np.char.find(labels, text) >= 0).any(axis=0)
        if not rows.any():
            raise unknown(f"{key} in {path}", name, dict.fromkeys(cells[0]))
        keep |= rows
    return table.take(keep)


def _of_one_gpu(table: Table, path: str, gpu: str) -> Table:
    """The rows of `gpu`, where the table has those of several."""
    labels = table.labels("gpu")
    ours = [x for x in labels if x.lower() == gpu.lower()] or [x for x in labels if _names(x, gpu)]
    if len(labels) > 1:
        if len(ours) != 1:
            raise InputError(
                f"{path} has rows of {', '.join(labels[:8])}, and the profile is taken as measured "
                f"on {gpu}; give measured_on, or pick the rows with gpu"
            )
        return _select(table, path, "gpu", ours)
    if labels and not ours and any(_names(labels[0], name) for name in CATALOGUE):
        warnings.warn(
            f"{path} has rows of {labels[0]}, but they are taken as measured on {gpu}; "
            "if they were not, give measured_on",
            DiffperfWarning,
            stacklevel=3,
        )
    return table


def _names(label: str, gpu: str) -> bool:
    """Whether a label such as `NVIDIA A100-SXM4-40GB` has each part of a name like `a100-40gb`."""
    parts = (" ?".join(re.findall(r"[a-z]+|\d+", part)) for part in gpu.lower().split("-"))
    return all(re.search(rf"(?<![a-z\d]){part}(?![a-z\d])", label.lower()) for part in parts)
