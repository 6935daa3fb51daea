"""Which GPU and which software stack measured each row, and keeping them apart."""

import dataclasses
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.checks import checked
from diffperf.errors import DiffperfWarning, InputError, unknown
from diffperf.measurements.table import CHOICES, RUN_FAMILIES, Table
from diffperf.measurements.writer import as_text

_MOST_LISTED = 6
_SOFTWARE = "backend|library|lib|framework|impl|implementation|provider|engine|compiler"
_SOFTWARE_HEADER = re.compile(
    rf"(?:{_SOFTWARE}|stack|software|version)(?:s|name|type|used|id)?(?:notread|\d+)?$"
)
"""The end of a header that names software, once all but its letters and digits are removed."""
_MENTIONS_SOFTWARE = re.compile(rf"(?<![a-z])(?:{_SOFTWARE})(?![a-z])")
_LIBRARIES = (
    r"^\s*(?:cublas(?:lt)?|cutlass|cudnn|triton|(?:py)?torch|jax|xla|vllm|sglang|trt-?llm|xformers"
    r"|tensorrt|onnxruntime|deep_?gemm|marlin|machete|flashinfer|flash[ _-]?att(?:n|ention)"
    r"|fa|sdpa)"
)
_LIBRARY = rf"{_LIBRARIES}[ _v\d.-]*$"
_LIBRARY_CALL = rf"{_LIBRARIES}[ _v\d.-]*(?:[ _.-][a-z]+){{0,2}}$"
"""Such as `triton_matmul`, but not the name of a kernel, which spells out its tile."""
DEVICE_NUMBER = r"(?i)^(?:cuda|gpu)?:? ?\d{0,2}$"
"""A cell such as `cuda:0`, which does not say what kind of GPU it is."""
_OWN_LABELS = ("op", "gpu", "group")
_KERNEL_HEADERS = ("kernel_source", "benchmark")
"""aiconfigurator's and NVBench's names for what ran, which may also just vary with the shape."""


def names_backend(header: str) -> bool:
    """Whether a header, such as `attention_backend`, says that its column names software."""
    letters = re.sub(r"[\W_]", "", header.lower())
    return letters != "formatversion" and bool(_SOFTWARE_HEADER.search(letters))


def _compares_implementations(table: Table, column: str) -> bool:
    """Whether some shape was timed under two values of a column."""
    source = _codes(as_text(table.arrow[column]))
    return _fastest_rows(table, [source]).sum() > _fastest_rows(table, []).sum()


def _codes(labels: pa.ChunkedArray) -> np.ndarray:
    """An integer for each row, the same where the labels are the same."""
    return labels.fill_null("").combine_chunks().dictionary_encode().indices.to_numpy()


def _backend_columns(table: Table) -> Iterator[str]:
    """The columns that name software, by their header or because their cells are libraries."""
    for field in table.arrow.schema:
        if field.name == "backend" and set(table.labels("backend")) <= set(CHOICES["backend"]):
            continue  # NCCL and the custom all-reduce each have parameters of their own.
        is_text = pa.types.is_string(field.type) and field.name not in _OWN_LABELS
        if names_backend(field.name) or (is_text and _holds_software(table, field.name)):
            yield field.name


def _holds_software(table: Table, column: str) -> bool:
    cells, header = table.arrow[column].unique(), column.lower()
    if _MENTIONS_SOFTWARE.search(header):  # As `backend (decode)` does, but so does `engine_ms`.
        return bool(pc.all(pc.match_substring_regex(cells, r"^\s*(?:\pL|$)")).as_py())
    if pc.all(pc.match_substring_regex(cells, _LIBRARY, ignore_case=True)).as_py():
        return True
    calls = pc.match_substring_regex(cells, _LIBRARY_CALL, ignore_case=True)
    names_kernels = header in _KERNEL_HEADERS or pc.any(calls).as_py()
    return bool(names_kernels and _compares_implementations(table, column))


def _sources(table: Table, kind: str) -> pa.ChunkedArray:
    """Each row's `gpu` or `stack`, or null. A stack includes whatever names a backend."""
    names = [kind] if kind in table.arrow.column_names else []
    if kind == "stack":
        names += [name for name in _backend_columns(table) if name != kind]
    labels = pa.chunked_array([pa.nulls(len(table), pa.string())])
    for name in names:
        labels = _extended(labels, as_text(table.arrow[name]))
    return labels


def _extended(labels: pa.ChunkedArray, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each label followed by its cell, unless it has those words already, as a version's may."""
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    # Python sees only the distinct pairs, which are few.
    pairs = pc.binary_join_element_wise(labels, cells, "\0").combine_chunks().dictionary_encode()
    texts = (pair.partition("\0") for pair in pairs.dictionary.to_pylist())
    joined = [old if f" {new} " in f" {old} " else f"{old} {new}" for old, _, new in texts]
    return pc.coalesce(pa.array(joined, pa.string()).take(pairs.indices), labels, cells)


def _choose(table: Table, column: str, wanted: Sequence[str]) -> Table:
    """`select`, for one of the columns `gpu` and `stack`."""
    cells = _sources(table, column)
    labels = sorted(cells.drop_null().unique().to_pylist())
    stated = table.labels(column)
    only_numbers = column == "gpu" and all(re.match(DEVICE_NUMBER, each) for each in stated)
    is_found = any(name.lower() in label.lower() for name in wanted for label in labels)
    if (not stated or only_numbers) and not is_found:
        if len(wanted) > 1:
            return table
        arrow = table.arrow.drop_columns([column] if column in table.arrow.column_names else [])
        return Table(arrow.append_column(column, pa.repeat(wanted[0], len(table))), table.notes)
    chosen = []
    for name in wanted:
        exact = [label for label in labels if label.lower() == name.lower()]
        if not exact and name in stated:  # A stack, with each of its backends.
            exact = [label for label in labels if label.startswith(f"{name} ")]
        if not (matches := exact or [label for label in labels if name.lower() in label.lower()]):
            raise unknown(column, name, labels)
        chosen += matches
    keep = pc.or_(pc.is_in(cells, pa.array(chosen)), pc.is_null(cells)).to_numpy()
    if keep.all():
        return table
    note = f"left out {(~keep).sum():,} rows of another {column} than {', '.join(chosen)}"
    return dataclasses.replace(table.take(keep), notes=(*table.notes, note))


def select(table: Table, *, gpu: str | None, stack: str | Sequence[str] | None) -> Table:
    """The rows of one GPU and of some stacks, each named in full or in part.

    Rows that name none are kept. In a table that names none at all, they take the name.
    """
    for column, wanted in (("gpu", gpu), ("stack", stack)):
        if wanted:
            names = [wanted] if isinstance(wanted, str) else wanted
            table = _choose(table, column, checked(list[str], names, column, "a name"))
    return table


def _fastest_rows(table: Table, labels: list[np.ndarray]) -> np.ndarray:
    """A mask of the fastest row among those with the same work and the same labels."""
    keep = np.zeros(len(table), bool)
    for rows, columns in table.columns():
        keys = np.stack([*columns.values(), *(label[rows] for label in labels)])
        order = np.lexsort((table.time[rows], *keys))
        starts_group = np.append(True, np.diff(keys[:, order]).any(axis=0))
        keep[rows[order[starts_group]]] = True
    return keep


def fastest(table: Table) -> Table:
    """Of the rows that describe the same work on the same GPU and stack, the fastest."""
    keep = _fastest_rows(table, [_codes(_sources(table, kind)) for kind in ("gpu", "stack")])
    note = f"kept the fastest of each shape: {keep.sum():,} of {len(table):,} rows"
    return dataclasses.replace(table.take(keep), notes=(*table.notes, note))


def _check_one(cells: pa.ChunkedArray, column: str, what: str, can_pool: bool = True) -> None:
    found = cells.drop_null().unique().to_pylist()
    labels = sorted({label.lower(): label[:120] for label in found}.values())
    if len(labels) > 1:
        kind = "GPUs" if column == "gpu" else "software stacks"
        listed = ", ".join(map(repr, labels[:_MOST_LISTED]))
        or_pool = ", or pass --pool to treat them as one" if can_pool else ""
        raise InputError(
            f"{what} come from {len(labels)} {kind} ({listed}); pick one with --{column} NAME"
            f"{or_pool}"
        )
    if labels and cells.null_count:
        warnings.warn(
            f"{cells.null_count:,} of {what} name no {column}, and are pooled with those of "
            f"{labels[0]}",
            DiffperfWarning,
            stacklevel=3,
        )


def check_one_gpu(table: Table) -> None:
    """Refuse rows from several GPUs, where pooling them would mean nothing."""
    _check_one(_sources(table, "gpu"), "gpu", "the rows", can_pool=False)


def check_one_source(table: Table) -> None:
    """Refuse rows from several GPUs, or from several stacks within one family.

    Families may differ in their stack, and so may whole runs, or NCCL and the custom
    all-reduce, because each has parameters of its own.
    Rows that name no source, beside rows that do, give a warning.
    """
    _check_one(_sources(table, "gpu"), "gpu", "the rows")
    stacks = _sources(table, "stack")
    for family, rows in table.families().items():
        if family in RUN_FAMILIES:
            continue
        parts = [rows]
        if family == "collective":
            custom = table.numbers("backend")[rows] > 0
            parts = [rows[custom], rows[~custom]]
        for part in parts:
            _check_one(stacks.take(part), "stack", f"the {family} rows")
