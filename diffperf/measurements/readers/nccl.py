"""The output of nccl-tests, alone or inside the log of a job."""

import collections
import dataclasses
import re
from typing import Any, NamedTuple

import pyarrow as pa

from diffperf.dtypes import element_bytes, find_dtype
from diffperf.errors import InputError
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.skipped import Skipped
from diffperf.measurements.table import Table
from diffperf.sim.collective import COLLECTIVES

_TESTS = {op: op for op in COLLECTIVES} | {"alltoall": "all_to_all", "sendrecv": "send_recv"}
_TYPES = "u?int(?:8|32|64)|int|char|half|bfloat16|float|double|(?:f8|fp8_)e(?:4m3|5m2)"
_REDUCTIONS = ("sum", "prod", "max", "min", "avg", "mulsum")
_FAILED = "wrong results (it FAILED)"
_CAVEATS = {
    r"agg iters: (?![01]\b)": "grouped launches",
    r"validation: \d+ graph: [1-9]": "launches in a CUDA graph",
    r"unalign: [1-9]": "unaligned buffers",
    r"Blocking Enabled": "a wait after each launch",
    r"Out of bounds values.*FAILED": _FAILED,
}
_RACK_GPU = re.compile(r"GB[23]00")
"""GPUs whose NVLink domain is a rack, and not a host."""
_MOST_NOTES = 12
_LONGEST_LINE = 1000
"""Lines are cut here, far beyond any row, so that no pattern meets a long one."""

_SIGNATURE = re.compile(
    rb"# nThread \d+ nGpus|# Collective test starting|# nccl-tests version"
    rb"|#[ \t]{1,99}(?:size[ \t]{1,99}count|bytes[ \t]{1,99}N)[ \t]{1,99}type[ \t]"
)
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}m")
_TAG = re.compile(r"\[[\w.@-]{1,80},\d{1,7}\]<(std(?:out|err)|stddiag)>:")
_RANK_TAG = re.compile(r"\[(?:rank)?\d{1,7}\]:?(?= |$)|^\[(?:rank)?\d{1,7}\]:?")
_MESSAGE = re.compile(r":\d{1,10}:\d{1,10} \[\d{1,4}\] (?:\S{1,80} )?NCCL (?:INFO|WARN|TRACE)")
_HOST = re.compile(r"[A-Za-z][\w.-]*$")
_RANK = re.compile(
    r"Rank +(\d{1,7}) +(?:Group +(\d{1,7}) +)?(?:Pid +\d+ +)?on +(\S+) +device +\d+ +\[\S*\] *(.*)"
)
_ROW = re.compile(rf"(?<![\w.:-])(\d{{1,15}}) +(\d{{1,15}}) +({_TYPES})\b(.*)")
_TEST = re.compile(r"(?<!\w)(\w{1,40}?)_perf(?:_mpi)?\b")
_DECIMAL = re.compile(r"\d+\.\d+")
_NONZERO_COUNT = r"[1-9]\d*|[1-9][.\d]*e\+\d+"
_TIME = re.compile(r"\d{1,12}(?:\.\d*)?(?:e[+-]?\d{1,2})?")


class _Row(NamedTuple):
    size: int
    elements: int
    type: str
    reduces: bool
    root: int | None
    results: list[str]
    """Time, algorithm bandwidth, bus bandwidth and errors: out of place, then in place."""


class _Rank(NamedTuple):
    group: str
    host: str
    gpu: str


@dataclasses.dataclass
class _Run:
    line: int
    test: str = ""
    """The program's name, if it printed it."""
    hint: str = ""
    """A program named before the run, as when a script echoes its commands."""
    ranks: dict[int, _Rank] = dataclasses.field(default_factory=dict)
    rows: list[_Row] = dataclasses.field(default_factory=list)
    version: str = ""
    columns: tuple[str, ...] = ()
    caveat: str = ""
    """Why its times are not those of one correct collective, if they are not."""
    started: bool = False
    finished: bool = False

    def checks(self, row: _Row) -> list[str]:
        """The row's counts of wrong values: out of place, then in place."""
        # Each half of a row has four columns, and then its share of those that options add.
        optional = sum(name.startswith(("i_", "#bitdiff")) for name in self.columns)
        return row.results[3 :: 4 + optional // 2][:2]


def recognises(text: bytes) -> bool:
    return _SIGNATURE.search(text) is not None


def _clean(text: str) -> list[tuple[int, str]]:
    """The numbered lines without mpirun's tags and NCCL's messages.

    nccl-tests prints a row in three pieces, and either may land between them.
    """
    lines, hosts = [], set()
    for number, whole in enumerate(text.split("\n"), 1):
        line = _COLOUR.sub("", whole[:_LONGEST_LINE]).replace("\t", " ")
        errors = (tag.start() for tag in _TAG.finditer(line) if tag[1] != "stdout")
        line = _TAG.sub(" ", line[: next(errors, None)])
        if rank := _RANK.search(line):
            hosts.add(rank[3])
        if "NCCL" in line and (message := _MESSAGE.search(line)):
            before, _, word = line[: message.start()].rpartition(" ")
            # The host's name may touch the piece before it: `-1node7:12:12 [0] NCCL INFO`.
            tails = (word[start:] for start in range(min(len(word), 16)))
            host = next((tail for tail in tails if tail in hosts), None)
            line = f"{before} {word.removesuffix(host) if host else _HOST.sub('', word[:80])}"
        if (line := _RANK_TAG.sub(" ", line)).strip():
            lines.append((number, line))
    return lines


def _row(match: re.Match[str]) -> _Row:
    words = match[4].split()
    reduces = bool(words) and words[0] in _REDUCTIONS
    words = words[1:] if reduces or words[:1] == ["none"] else words
    # Only some layouts have a root, and a long time is a whole number too.
    has_root = words[:1] == ["-1"] or (
        len(words) > 3
        and re.fullmatch(r"\d{1,7}", words[0])
        and all(_DECIMAL.fullmatch(word) for word in words[2:4])
    )
    root = int(words.pop(0)) if has_root else None
    return _Row(int(match[1]), int(match[2]), match[3], reduces, root, words)


def _runs(text: str) -> list[_Run]:
    runs, hint = [_Run(1)], ""
    pending = ""  # The text of the last row, which the next line may continue.
    for number, line in _clean(text):
        run = runs[-1]
        words = line.partition("#")[2].split()
        rank, test = _RANK.search(line), _TEST.search(line)
        names_test = words[:3] == ["Collective", "test", "starting:"]
        is_version = words[:2] == ["nccl-tests", "version"]
        is_settings = words[:1] == ["nThread"]
        is_header = words[:3] in (["size", "count", "type"], ["bytes", "N", "type"])
        if match := _ROW.search(line):
            run.rows.append(_row(match))
            pending = line
            continue
        if pending and re.match(r" *(?:-?\d[\d.e+-]*|N/A)(?: |$)", line):
            pending = f"{pending} {line}"[:_LONGEST_LINE]
            if match := _ROW.search(pending):
                run.rows[-1] = _row(match)
            continue

        opens = names_test or is_version or is_settings
        if (opens and (run.started or run.rows)) or (run.rows and (rank or is_header)):
            run = _Run(number, ranks=dict(run.ranks) if is_header else {})
            runs.append(run)
            pending = ""
        if is_settings or is_header:
            run.hint, hint, run.started = run.hint or hint, "", True
        for pattern, caveat in _CAVEATS.items():
            run.caveat = caveat if re.search(pattern, line) else run.caveat
        if is_header:
            run.columns = tuple(words)
        elif rank:
            run.ranks[int(rank[1])] = _Rank(rank[2] or "0", rank[3], rank[4].strip())
        elif names_test and test:
            run.test = test[1]
        elif test and "concluded" not in line:
            hint = test[1]
        elif "Avg bus bandwidth" in line:
            run.finished, pending = True, ""
        elif library := re.search(r"nccl-library=(\d)(\d\d)(\d\d)", line):
            run.version = ".".join(str(int(part)) for part in library.groups())
        elif library := re.search(r"NCCL version (\d+\.\d+\.\d+)", line):
            run.version = library[1]
    return [run for run in runs if run.rows or run.started]


def _possible_ops(run: _Run) -> set[str]:
    """The collectives that print rows like these. Older versions do not name theirs."""
    row = max(run.rows, key=lambda row: (len(row.results) >= 3, row.size))
    if row.root is not None and row.root >= 0:
        return set()
    counts_per_rank = row.size > row.elements * element_bytes(row.type)
    # Neither all-to-all nor send-receive can work in place, so they check only the other half.
    checks = [word != "N/A" for word in run.checks(row)]
    in_place = checks[1] if len(checks) == 2 and checks[0] else None
    if counts_per_rank and row.reduces:
        return {"reduce_scatter"}
    if counts_per_rank:
        if_in_place, otherwise = "all_gather", "all_to_all"
    elif not row.reduces:
        return {"send_recv"}
    elif row.results[1:2] != row.results[2:3]:  # A send's bus and algorithm bandwidths are equal.
        return {"all_reduce"}
    else:
        if_in_place, otherwise = "all_reduce", "send_recv"
    if in_place is None:
        return {if_in_place, otherwise}
    return {if_in_place if in_place else otherwise}


def _op(run: _Run, file_name: str, options: Options) -> str | None:
    """The run's collective, or None if it is one that diffperf does not model."""
    if run.test:
        return _TESTS.get(run.test)
    possible = _possible_ops(run)
    if _TESTS.get(run.hint) in possible:
        return _TESTS[run.hint]
    if options.op in COLLECTIVES and len(possible) > 1:
        return options.op
    if len(possible) < 2:
        return next(iter(possible), None)
    letters = re.sub(r"[^a-z]", "", file_name.lower().replace("all2all", "alltoall"))
    named = [op for op in possible if op.replace("_", "") in letters]
    if len(named) != 1:
        raise InputError(
            f"the run on line {run.line} does not name its collective, and its rows fit "
            f"{' and '.join(sorted(possible))}; say which with --op"
        )
    return named[0]


def _placement(run: _Run, options: Options, spans_hosts: bool | None) -> tuple[Any, Any, Any]:
    """The number of GPUs, how many of them share a node, and their name.

    `spans_hosts` is whether NVLink joins the hosts, or None if the log does not say.
    """
    if not run.ranks and not options.gpus:
        raise InputError(
            f"the run on line {run.line} lacks its `# Rank` lines, which give the number of "
            "GPUs; keep them in the log, or pass --gpus"
        )
    if not run.ranks:
        return options.gpus, None, None
    first = run.ranks[min(run.ranks)]
    group = [rank for rank in run.ranks.values() if rank.group == first.group]
    gpu = " + ".join(sorted({rank.gpu for rank in group}))
    hosts = collections.Counter(rank.host for rank in group)
    spans_hosts = bool(_RACK_GPU.search(gpu)) if spans_hosts is None else spans_hosts
    # A log may have been shortened to its first and last ranks.
    gpus = max(run.ranks) + 1 if len(group) == len(run.ranks) else len(group)
    return gpus, None if spans_hosts and len(hosts) > 1 else max(hosts.values()), gpu or None


def convert(text: bytes, file_name: str, options: Options) -> Table:
    """One row for each size of each run, with its out-of-place time."""
    rows, skipped, notes = [], Skipped(), []
    # With NCCL_DEBUG=INFO, the log says whether NVLink joins the hosts.
    stated = re.findall(rb"localRank \d+ MNNVL ([01])", text)
    spans_hosts = b"1" in stated if stated else None
    for run in _runs(text.decode()):
        if not run.finished:
            name = f"{run.test}_perf run" if run.test else "run"
            notes.append(f"the {name} on line {run.line} stops short, after {len(run.rows)} rows")
        if not run.rows:
            continue
        if (op := _op(run, file_name, options)) is None:
            skipped[f"{run.test or 'a rooted collective'}, which is not modelled"] += len(run.rows)
            continue
        gpus, per_node, gpu = _placement(run, options, spans_hosts)
        if run.ranks and not per_node:
            notes.append("NVLink is taken to join the hosts; if it does not, fill in gpus_per_node")
        stack = f"nccl {run.version}" if run.version else None
        wrong = (count for row in run.rows for count in run.checks(row))
        if "#wrong" in run.columns and any(re.fullmatch(_NONZERO_COUNT, count) for count in wrong):
            run.caveat = _FAILED
        if run.caveat:  # Under a stack of their own, they are not pooled with ordinary runs.
            stack = f"{stack or 'nccl'} with {run.caveat}"
            notes.append(f"the run on line {run.line} has {run.caveat}, so its times may mislead")
        for row in run.rows:
            timed = len(row.results) > 1 and _TIME.fullmatch(row.results[0])
            if row.size == 0:
                skipped["size 0"] += 1
            elif gpus == 1:
                skipped["only one GPU"] += 1
            elif "cputime" in run.columns:
                skipped["the host's time (run without -C)"] += 1
            elif not (time := timed and float(row.results[0])):
                skipped["no out-of-place time"] += 1
            else:
                work = {"op": op, "dtype": find_dtype(row.type), "bytes": row.size, "gpus": gpus}
                source = {"gpu": gpu, "stack": stack, "element_type": row.type}
                rows.append(work | {"gpus_per_node": per_node, "time_us": time} | source)
    notes = list(dict.fromkeys(notes))[:_MOST_NOTES]
    return Table(pa.Table.from_pylist(rows), skipped.notes("nccl-tests output", rows, *notes))
