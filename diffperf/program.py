"""Programs: kernels and collectives on streams, with dependencies."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from diffperf.errors import InputError, unknown
from diffperf.workload import Workload, size, traced

NESTED = -1
"""In place of a table's number, marks an op whose work is an earlier block."""


class Pause(Workload):
    """Seconds for which the GPU waits on the host."""

    seconds: Array

    def __init__(self, seconds: ArrayLike):
        self._set(seconds=size("seconds", seconds, zero=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One entry of a `Program`.

    `work` is one kernel or collective, a nested `Program`, or a list of ops, which is a nested
    program that is launched like the outer one. Ops on one `stream` run in order. `after` holds
    the indices or names of earlier ops that must also have ended; a repeated name means the
    latest op that has it. `repeat` runs the work back to back at no cost to the simulation, and
    may be traced, fractional or 0. `remote` work runs on another rank: this one waits as long
    as it takes, and counts the wait as a bubble.
    """

    work: "Workload | Sequence[Op]"
    _: dataclasses.KW_ONLY
    name: str = ""
    stream: str = "compute"
    after: int | str | Iterable[int | str] = ()
    repeat: ArrayLike = 1
    remote: bool = False


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FrameworkOp(Op):
    """An op of a model's step, whose cost depends on the framework that runs it."""

    factor: str = ""
    """The field of `sim.framework.Framework` that multiplies its `repeat`."""
    sync: bool = False
    """The host waits for the GPU before each run, and so has no head start."""


class Block(NamedTuple):
    """The structure of one level of a program. Each tuple has an entry for each op."""

    names: tuple[str, ...]
    streams: tuple[str, ...]
    after: tuple[tuple[int, ...], ...]
    remote: tuple[bool, ...]
    sources: tuple[tuple[int, int], ...]
    """Where the work is: a table and a row of it, or `NESTED` and a block."""
    cuda_graph: bool | None
    """None where the block is launched like the one that holds it."""
    factors: tuple[str, ...]
    sync: tuple[bool, ...]
    """This and `factors` are as in `FrameworkOp`."""


class Program(Workload):
    """What one GPU runs. Every rank that its collectives span is taken to run the same.

    With `cuda_graph` the host launches the program once. Without, it launches each kernel in
    the order of `ops`, and the GPU waits whenever it catches up with the host.

    The work of all ops is stored in one array-valued workload for each kind, so compile time
    does not grow with their number.
    """

    tables: tuple[Workload, ...]
    repeats: tuple[Array, ...]
    """The repeat counts of each block's ops."""
    blocks: tuple[Block, ...] = eqx.field(static=True)
    """Nested blocks come before those that hold them, so the last is the whole program."""

    def __init__(self, ops: Iterable[Op | Workload], *, cuda_graph: bool = True):
        gathered = _Gatherer()
        gathered.block(ops, bool(cuda_graph))
        self.tables = tuple(
            tree.unflatten([_stack(column) for column in zip(*rows, strict=True)])
            for tree, (_, rows) in gathered.kinds.items()
        )
        self.repeats = tuple(gathered.repeats)
        self.blocks = tuple(gathered.blocks)

    @property
    def cuda_graph(self) -> bool:
        return bool(self.blocks[-1].cuda_graph)

    @property
    def ops(self) -> tuple[Op, ...]:
        """The ops, rebuilt from the tables."""
        made: dict[tuple[int, int], Any] = {}
        for number, (block, repeats) in enumerate(zip(self.blocks, self.repeats, strict=True)):
            for table, row in set(block.sources) - made.keys():
                made[table, row] = jax.tree.map(lambda x, row=row: x[row], self.tables[table])
            columns = block.names, block.streams, block.after, block.remote, block.sources
            ops = tuple(
                Op(made[source], name=name, stream=stream, after=after, repeat=n, remote=remote)
                for name, stream, after, remote, source, n in zip(*columns, repeats, strict=True)
            )
            plain = block.cuda_graph is None or block is self.blocks[-1]
            made[NESTED, number] = ops if plain else Program(ops, cuda_graph=bool(block.cuda_graph))
        return ops

    def precisions(self) -> set[str]:
        return set().union(*(table.precisions() for table in self.tables))


def serial(ops: Iterable[Op]) -> list[Op]:
    """The same ops, each waiting for the one before it whatever their streams."""
    return [dataclasses.replace(op, after=[i - 1] if i else []) for i, op in enumerate(ops)]


def _stack(values: Sequence[Any]) -> Any:
    return jnp.stack(values) if traced(values) else np.asarray(values)


class _Gatherer:
    """Sorts nested ops into blocks and tables. Work that ops share is stored once."""

    def __init__(self) -> None:
        self.kinds: dict[Any, tuple[int, list[list[Any]]]] = {}
        """For each pytree structure, the number of its table and the leaves of each row."""
        self.blocks: list[Block] = []
        self.repeats: list[Array] = []
        # The work is kept beside its place, so that its id cannot be reused.
        self._seen: dict[int, tuple[Any, tuple[int, int]]] = {}

    def block(self, given: Any, cuda_graph: bool | None) -> tuple[int, int]:
        if not isinstance(given, Iterable):
            raise InputError(f"a Program takes a list of dp.Op, not one {type(given).__name__}")
        ops = [op if isinstance(op, Op) else Op(op) for op in given]
        if not ops:
            raise InputError("a program needs at least one op")
        latest: dict[str, int] = {}
        names, after = [], []
        for index, op in enumerate(ops):
            after.append(_dependencies(op, index, latest))
            names.append(str(op.name) or _kind(op.work))
            latest[names[-1]] = index
        repeats = [op.repeat for op in ops]
        if any(np.ndim(repeat) for repeat in repeats):
            raise InputError("repeat must be one number; use jax.vmap for a batch of programs")
        sources = tuple(self._source(op.work) for op in ops)
        streams = tuple(str(op.stream) for op in ops)
        remote = tuple(bool(op.remote) for op in ops)
        factors = tuple(getattr(op, "factor", "") for op in ops)
        sync = tuple(getattr(op, "sync", False) for op in ops)
        self.blocks.append(
            Block(tuple(names), streams, tuple(after), remote, sources, cuda_graph, factors, sync)
        )
        self.repeats.append(
            size("repeat", jnp.stack(repeats) if traced(repeats) else repeats, zero=True)
        )
        return NESTED, len(self.blocks) - 1

    def _source(self, work: Any) -> tuple[int, int]:
        if id(work) not in self._seen:
            if isinstance(work, Program):
                source = self.block(work.ops, work.cuda_graph)
            elif isinstance(work, list | tuple):
                source = self.block(work, None)
            else:
                source = self._row(work)
            self._seen[id(work)] = work, source
        return self._seen[id(work)][1]

    def _row(self, work: Any) -> tuple[int, int]:
        if not isinstance(work, Workload):
            raise InputError(
                f"an op's work must be a kernel, a collective or a program, not {work!r:.40}"
            )
        leaves, tree = jax.tree.flatten(work)
        if any(np.ndim(leaf) for leaf in leaves):
            raise InputError(
                f"an op runs one {_kind(work)}, but its sizes are arrays; give each its own op, "
                "or use jax.vmap for a batch of programs"
            )
        table, rows = self.kinds.setdefault(tree, (len(self.kinds), []))
        rows.append(leaves)
        return table, len(rows) - 1


def _kind(work: Any) -> str:
    return type(work).__name__.lower() if isinstance(work, Workload) else "program"


def _dependencies(op: Op, index: int, latest: dict[str, int]) -> tuple[int, ...]:
    given = [op.after] if isinstance(op.after, str) or not np.iterable(op.after) else op.after
    found = set()
    for item in given:  # type: ignore[union-attr]
        if isinstance(item, str):
            if item not in latest:
                raise unknown(f"earlier op (in `after` of op {index})", item, latest)
            found.add(latest[item])
        elif isinstance(item, numbers.Integral) and 0 <= int(item) < index:
            found.add(int(item))
        else:
            raise InputError(
                f"op {index} is after {item!r:.40}, which is not the index or name of an earlier op"
            )
    return tuple(sorted(found))
