"""Reading and checking the columns of a home-made table that say what work each row is.

Here `ops` is each row's index in `OPS`, and `used` is a mask of the rows whose op uses a column.
"""

import bisect
import difflib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.errors import InputError
from diffperf.kernels.moe import RANDOM
from diffperf.measurements.readers import checkpoints, vocabulary
from diffperf.measurements.readers.cells import FRACTIONAL, Cells
from diffperf.measurements.readers.draft import Draft
from diffperf.measurements.readers.sheet import matches, nulls
from diffperf.measurements.table import CHOICES, LAYOUTS, OPS, Table
from diffperf.workload import LARGEST_SIZE

_MAY_BE_ZERO = {"bytes_read", "bytes_written", "dram_bytes", "dram_read_share"} | {
    name for name, default in vocabulary.DEFAULTS.items() if default == 0
}
_SIZES = {name for layout in LAYOUTS.values() for name in layout.required}
_SIZES -= {"op", "dtype", "model", "context"}
_ELEMENT_TYPES = r"(?i)^(?:\w+\.)?(?:double|f(?:p|loat)?64|u?int\d*|long|char|byte|bool)$"
_VAGUE_HEADERS = ("type", "kind", "kernel", "format", "t", "inputtype", "elementtype")
_NEVER_INFERRED = ("latent_attention", "dispatch", "train")
"""Ops that must be named, as a table of attention or of experts may have all their sizes too."""
_AT_MOST = (("kv_heads", "heads"), ("top_k", "experts"), ("ep", "experts"))
"""In each pair of columns, the first cannot exceed the second."""


def read_work(draft: Draft) -> np.ndarray:
    """Add the columns that describe the work to the draft, and return `ops`."""
    ops = _read_ops(draft)
    for name in vocabulary.COLUMNS:
        if name != "op":
            _read_column(draft, name, ops)
    _check_relations(draft, ops)
    return ops


def rows_using(name: str, ops: np.ndarray) -> np.ndarray:
    """A mask of the rows whose op has this column, whether required or optional."""
    has_it = [name in layout.required or name in layout.optional for layout in LAYOUTS.values()]
    return np.array(has_it)[ops]


def _rows_requiring(name: str, ops: np.ndarray) -> np.ndarray:
    return np.array([name in layout.required for layout in LAYOUTS.values()])[ops]


def _read_ops(draft: Draft) -> np.ndarray:
    cells, default = draft.cells, draft.options.op
    if _SIZES.isdisjoint(meaning.name for meaning in cells.meanings):
        raise InputError(
            "it has no shapes, as a profiler's summary of kernels has none; give a table with "
            "columns such as m, n and k, or a PyTorch trace recorded with record_shapes=True"
        )
    index = _find(cells, "op")
    if index is not None and _holds_labels(cells, index) and (default or _inferred_op(cells)):
        index = None
    if index is None:
        if not (op := default or _inferred_op(cells)):
            raise _missing(draft, "op", "it has no column 'op'")
        words = pa.repeat(op, len(draft.sheet))
    else:
        words = _words(cells, "op", index, draft.every_row())
        words = words.fill_null(default) if default else words
        cells.refuse(nulls(words), index, f"it is empty; use {', '.join(OPS)}")
    draft.keep("op", index, words)
    return pc.index_in(words, pa.array(OPS)).to_numpy()


def _holds_labels(cells: Cells, index: int) -> bool:
    """Whether a column such as `operation` holds only labels, like `qkv_proj`, and no ops."""
    is_alias = cells.meanings[index].rank > 0
    return is_alias and not _recognised(cells, "op", index).any()


def _inferred_op(cells: Cells) -> str | None:
    """The op that has a column for each of its sizes, if there is just one such op."""
    fitting = [
        op
        for op, layout in LAYOUTS.items()
        if op not in _NEVER_INFERRED
        and all(_find(cells, name) is not None for name in {*layout.required} - {"op", "dtype"})
    ]
    return fitting[0] if len(fitting) == 1 else None


def _find(cells: Cells, name: str) -> int | None:
    """The sheet's column of that name, or else one that can stand in for it."""
    index = cells.find(name)
    if index is None and name in ("q_len", "kv_len", "context"):
        index = cells.find("seq_len")
    if index is None and name == "context":  # As in `context_length`.
        return cells.find("kv_len")
    if index is None and name in ("op", "dtype"):
        return _find_by_content(cells, name)
    return index


def _find_by_content(cells: Cells, name: str) -> int | None:
    """A column such as `type` may hold ops, precisions or neither; its cells say which."""
    for index, header in enumerate(cells.sheet.names):
        if vocabulary.squeeze(header) in _VAGUE_HEADERS and _recognised(cells, name, index).all():
            return index
    return None


def _recognised(cells: Cells, name: str, index: int) -> np.ndarray:
    """Which cells of the sheet's column `index` are among the choices for `name`."""
    no_rows = np.zeros(len(cells.sheet), bool)
    return ~nulls(_words(cells, name, index, used=no_rows))


def _missing(draft: Draft, name: str, problem: str) -> InputError:
    """The error for an absent column, with the unknown header that is most like its name."""
    headers = zip(draft.sheet.names, draft.cells.meanings, strict=True)
    unknown = {vocabulary.fold(each): each[:40] for each, meaning in headers if not meaning.name}
    if nearest := difflib.get_close_matches(name, unknown, n=1):
        problem += f" (the nearest is {unknown[nearest[0]]!r})"
    remedy = f"add it, or pass --{name}" if name in ("op", "dtype", "gpus") else "add it"
    return draft.missing_column(f"{problem}; {remedy}")


def _read_column(draft: Draft, name: str, ops: np.ndarray) -> None:
    cells, used, required = draft.cells, rows_using(name, ops), _rows_requiring(name, ops)
    if not used.any():
        _respell_unused(draft, name)
        return
    index = _find(cells, name)
    default = getattr(draft.options, name) if name in ("dtype", "gpus") else None
    if index is None:
        if default is not None:
            draft.keep(name, None, pa.repeat(default, len(ops)))
        elif required.any():
            op = OPS[ops[required.argmax()]]
            raise _missing(draft, name, f"{op} rows need a column {name!r}")
        return
    cells.refuse_short(index, used)
    # Only collectives use `backend`. In a kernel's row it names a library, which is kept apart.
    if name == "backend" and cells.text(index).filter(~used).drop_null():
        draft.keep("kernel_backend", None, pc.if_else(used, None, cells.text(index)))
    if name == "dtype":  # A collective also moves types that no kernel computes in.
        used &= required | ~matches(cells.text(index), _ELEMENT_TYPES)
    values = _parse(draft, name, index, used)
    values = values if default is None else values.fill_null(default)
    if (empty := nulls(values) & required).any():
        cells.refuse(empty, index, f"{OPS[ops[empty.argmax()]]} rows need a value here")
    draft.keep(name, index, values)


def _respell_unused(draft: Draft, name: str) -> None:
    """Give our spelling to a column that no row needs, if that loses nothing."""
    if name not in draft.sheet.names or name == "model":
        return
    index = draft.sheet.names.index(name)
    try:
        values = _parse(draft, name, index, draft.every_row())
    except InputError:
        return
    if _holds_words(name) or values.cast(pa.string()).equals(draft.cells.text(index)):
        draft.keep(name, index, values)
        if values.null_count < len(values):  # Its values have no effect, which a note must say.
            draft.cells.used.discard(index)


def _holds_words(name: str) -> bool:
    return name in CHOICES or name in vocabulary.FLAGS


def _parse(draft: Draft, name: str, index: int, used: np.ndarray) -> pa.Array:
    """The sheet's column `index` as values of `name`. A bad cell in a `used` row is an error."""
    if _holds_words(name):
        return _words(draft.cells, name, index, used)
    if name == "model":
        return _models(draft, index, used)
    return _numbers(draft.cells, name, index, used)


def _words(cells: Cells, name: str, index: int, used: np.ndarray) -> pa.Array:
    if name in vocabulary.FLAGS:
        return cells.words(index, vocabulary.flag, used, pa.bool_())
    return cells.words(index, lambda word: vocabulary.choice(name, word), used)


def _models(draft: Draft, index: int, used: np.ndarray) -> pa.Array:
    """The names that `load_model` takes. In a kernel's row the model is a label, and stays."""
    text = draft.cells.text(index)
    of_runs = text.filter(used)

    def identify(name: str) -> str:
        found = checkpoints.identify(name, draft.options.folder)
        if found.format:  # A quantised checkpoint is loaded from its own config.
            return name
        if found.stands_in and "/" in name and pc.any(pc.equal(of_runs, name)).as_py():
            draft.notes.append(f"read {name[:200]} as the built-in {found.model}")
        return found.model

    return pc.if_else(used, draft.cells.words(index, identify, used), text)


def _numbers(cells: Cells, name: str, index: int, used: np.ndarray) -> pa.Array:
    if name == "rate":  # Benchmarks write `inf` for a closed loop.
        used = used & ~matches(cells.text(index), r"(?i)^inf(?:inity)?$")
    if name in vocabulary.BYTE_COLUMNS:
        values = np.round(cells.numbers(index, used, vocabulary.CELL_BYTE_UNITS))
    else:
        values = cells.numbers(index, used, {"mhz": 1.0} if name.endswith("_mhz") else {})
    if name == "window":  # FlashAttention's spelling of "no limit".
        values = np.where(values == -1, 0, values)
    may_be_zero = name in _MAY_BE_ZERO
    too_low = values < 0 if may_be_zero else values <= 0
    if name == "skew":
        too_low &= values != RANDOM
    problems = {
        "is negative" if may_be_zero else "is not positive": too_low,
        "is too large": values > LARGEST_SIZE,
        "is not a whole number": (values > np.floor(values)) & (name not in FRACTIONAL),
    }
    absent = np.isnan(values)
    for problem, rows in problems.items():
        cells.refuse(rows & used, index, problem, quote=True)
        absent |= rows
    array = pa.array(values, mask=absent)
    return array if name in FRACTIONAL else array.cast(pa.int64())


def _check_relations(draft: Draft, ops: np.ndarray) -> None:
    """Refuse rows whose sizes are each valid, but contradict one another."""

    def numbers(name: str) -> np.ndarray:
        if name not in draft.columns:
            return np.full(len(ops), np.nan)
        values = draft.columns[name].to_numpy(zero_copy_only=False)
        return np.where(rows_using(name, ops), values, np.nan)

    for small, large in _AT_MOST:
        rows = numbers(small) > numbers(large)
        draft.cells.refuse(rows, draft.origin.get(small), f"exceeds {large}", quote=True)
    idle = numbers("bytes_read") + numbers("bytes_written") == 0
    draft.cells.refuse(idle, None, "bytes_read and bytes_written are both 0")


def check_workloads(draft: Draft, work: Table, ops: np.ndarray) -> None:
    """Refuse a row that makes no workload, or a run whose `gpus` disagrees with its layout."""
    if refused := first_refused(work):
        row, problem = refused
        raise draft.sheet.error(row, draft.origin.get(problem.partition(" ")[0]), problem)
    is_run = rows_using("model", ops)
    if not is_run.any() or (index := draft.cells.find("gpus")) is None:
        return
    degrees = [np.nan_to_num(work.numbers(name), nan=1) for name in ("tp", "pp", "dp", "cp")]
    stated = draft.cells.numbers(index, is_run, {})
    differs = is_run & (np.abs(stated - np.prod(degrees, axis=0)) > 0)
    problem = "is not tp x pp x dp x cp, each of which is 1 unless given; state the layout"
    draft.cells.refuse(differs, index, problem, quote=True)
    draft.cells.used.add(index)


def first_refused(table: Table) -> tuple[int, str] | None:
    """The first row from which no workload can be built, and the reason.

    A reason that concerns one column begins with that column's name.
    """

    def fails_up_to(row: int) -> bool:
        return _problem(Table(table.arrow[: row + 1])) is not None

    if _problem(table) is None:
        return None
    # A workload checks all its rows at once, so bisection finds the one to blame.
    row = bisect.bisect(range(len(table)), False, key=fails_up_to)
    return row, str(_problem(Table(table.arrow[row : row + 1])))


def _problem(table: Table) -> InputError | None:
    try:
        table.workloads()
    except InputError as error:
        return error
    return None
