"""The ways people name columns, units and choices."""

import re
import unicodedata
from typing import NamedTuple, TypeVar

from diffperf.checks import yes_or_no
from diffperf.dtypes import canonical_dtype
from diffperf.errors import unknown
from diffperf.measurements.table import CHOICES, LAYOUTS
from diffperf.models.transformer import canonical

_T = TypeVar("_T")


def _by_spelling(spellings: dict[_T, str]) -> dict[str, _T]:
    """Turn `{meaning: "one spelling another"}` into a lookup from each spelling to its meaning."""
    return {word: name for name, words in spellings.items() for word in words.split()}


COLUMNS = tuple(
    dict.fromkeys(
        ["op", *(name for each in LAYOUTS.values() for name in (*each.required, *each.optional))]
    )
)
"""Every column that describes a row's work."""
LATENCIES = ("ttft_ms", "tpot_ms")
"""What is measured of a server."""
DEFAULTS = {name: value for each in LAYOUTS.values() for name, value in each.optional.items()}
FLAGS = tuple(name for name, value in DEFAULTS.items() if isinstance(value, bool))
BYTE_COLUMNS = tuple(name for name in COLUMNS if "bytes" in name.split("_"))

_EXACT = {
    name.replace("_", ""): name
    for name in (*COLUMNS, *LATENCIES, "power_w", "gpu", "stack", "format_version")
}
_ALIASES = _by_spelling(
    {
        "op": "operation operator optype opname collective",
        "dtype": "datatype precision",
        "batch": "batchsize batchcount bs bsz b globalbatch globalbatchsize gbs",
        "q_len": "qlength querylen querylength seqlenq qseqlen",
        "kv_len": "kvlength keylen seqlenk seqlenkv kvseqlen contextlen contextlength",
        "seq_len": "seqlen seqlength sequencelength nctx",
        "heads": "numheads nheads qheads numqheads numattentionheads",
        "kv_heads": "numkvheads nkvheads nheadsk numkeyvalueheads hkv kvh numquerygroups",
        "head_dim": "headsize dhead headdimension",
        "causal": "iscausal",
        "window": "windowsize slidingwindow slidingwindowsize",
        "kv_dtype": "kvcachedtype cachedtype",
        "weights_dtype": "weightdtype wdtype",
        "tokens": "numtokens",
        "hidden": "hiddensize",
        "intermediate": "intermediatesize intersize",
        "experts": "numexperts nroutedexperts",
        "top_k": "expertspertoken numexpertspertok",
        "tp": "tpsize tensorparallel tensorparallelsize",
        "pp": "ppsize pipelineparallel pipelineparallelsize",
        "dp": "dpsize dataparallel dataparallelsize",
        "cp": "cpsize contextparallel contextparallelsize",
        "input_tokens": "isl inputlen inputlength prompttokens promptlen contexttokens",
        "output_tokens": "osl outputlen outputlength generatedtokens completiontokens",
        "concurrency": "maxconcurrency clients users concurrentrequests concurrentusers",
        "prefix_tokens": "cachedtokens cached prefixlen randomprefixlen",
        "rate": "requestrate qps rps arrivalrate",
        "requests": "numprompts numrequests",
        "token_budget": "maxnumbatchedtokens maxnumtokens chunkedprefillsize",
        "max_running": "maxnumseqs maxrunningrequests",
        "draft_tokens": "numspeculativetokens",
        "model": "modelname modelid modelpath",
        "recompute": "recomputation activationcheckpointing gradientcheckpointing",
        "microbatch": "mbs microbatchsize",
        "interleave": "vp vpp virtualpipeline",
        "sharding": "zero zerostage shardingstrategy",
        "ep": "epsize expertparallel expertparallelsize",
        "bytes": "size nbytes numbytes sizebytes messagebytes",
        "bytes_read": "read readbytes",
        "bytes_written": "written writtenbytes writebytes",
        "gpus": "numgpus ngpus gpucount worldsize ranks nranks",
        "power_w": "powerwatts watts powerdraww",
        "gpu": "device gpuname gpumodel gputype devicename accelerator hardware card chip",
        "stack": "framework library software softwarestack",
        "time_unit": "unit units timeunit",
        "version": "version frameworkversion libraryversion",
    }
)
_SYNONYMS = _by_spelling(
    {
        "q": "qo query",
        "kv": "key value",
        "heads": "h nheads",
        "len": "length seqlen",
        "dim": "dimension",
        "dtype": "precision",
        "tile": "block",
        "": "num n number of is use size degree mask masked seq sequence attn attention moe",
    }
)
"""Single words in a header that mean the same. Those under the empty name are fillers."""
_AMBIGUOUS = {"op", "rows", "flops", "bytes", "cache", "clock", "backend", "layout", "timer"}
_AMBIGUOUS |= {"mode", "rule", "key_heads", "key_dim", "value_dim"}
_AMBIGUOUS |= {"model", "context", "rate", "requests"}
"""Names that mean something else with another word beside them, as in `cache_size`."""


def _gist(parts: list[str]) -> frozenset[str]:
    """What is left of a header's words once synonyms are merged and fillers dropped."""
    gist = {_SYNONYMS.get(part, part) for part in parts} - {""}
    # At the end, `n` is a GEMM's dimension and not short for "number".
    return frozenset(gist | ({"n"} if parts[-1:] == ["n"] else set()))


_BY_GIST = {_gist(name.split("_")): name for name in COLUMNS if name not in _AMBIGUOUS} | {
    _gist(phrase.split()): name
    for phrase, name in {"q heads": "heads", "k heads": "kv_heads", "k len": "kv_len"}.items()
}

MICROSECONDS = _by_spelling(
    {
        1e6: "s sec secs second seconds",
        1e3: "ms msec msecs millis millisec millisecond milliseconds",
        1.0: "us usec usecs micros microsec microsecond microseconds",
        1e-3: "ns nsec nsecs nanos nanosec nanosecond nanoseconds",
    }
)
BYTE_UNITS = {"b": 1.0, "byte": 1.0, "bytes": 1.0} | {
    f"{prefix}{binary}b": float(base**power)
    for power, prefix in enumerate("kmgt", 1)
    for binary, base in (("", 1000), ("i", 1024))
}
UNITS = {*MICROSECONDS, *BYTE_UNITS, "w"}
CELL_BYTE_UNITS = BYTE_UNITS | {prefix: BYTE_UNITS[f"{prefix}ib"] for prefix in "kmgt"}
"""In a cell, `128M` is a power of 1,024, as in the flags of nccl-tests."""
FLOP_RATES = {"g": 1e9, "t": 1e12, "p": 1e15}

_TIME_WORDS = {"time", "times", "latency", "lat", "duration", "dur", "runtime", "elapsed"}
_TIME_FILLERS = {"in", "measured", "kernel", "gpu", "cuda", "device", "exec", "execution", "run"}
_TIME_FILLERS |= {"step", "iter", "iteration"}
_STATISTICS = {"median": 1, "p50": 1, "mean": 2, "avg": 2, "average": 2, "min": 3, "wall": 4}
"""The rank of a time column with such a word: the median is read before the mean, and so on."""
_LATENCY_WORDS = _by_spelling(
    {"ttft_ms": "ttft timetofirsttoken", "tpot_ms": "tpot timeperoutputtoken"}
)
_FLOP_RATE = r"([gtp])(?:fl)?op(?:s|s? ?(?:per ?)?(?:s|sec|second))"
_RATE = re.compile(
    rf"(?:throughput|perf|performance|achieved|measured|rate|speed)*{_FLOP_RATE}(?:achieved|measured)?"
)
_COUNTED = r"(?:tok(?:en)?s?|it(?:er)?s|im(?:g|age)s?|samples|ops|[kmgt]i?b|bytes)[_ ]s(?:ec)?"
_PER_SECOND = re.compile(
    rf"(?:(?:/|(?<![a-z])per)[\W_]*(?:{'|'.join(MICROSECONDS)})|[kmgtp]flops?|(?<![a-z])(?:mfu|"
    rf"(?:alg|bus)?bw|bandwidth|speedup|[kmg]?hz|[kmgt]i?bp?s|[fqt]ps|{_COUNTED}))(?![a-z])|%"
)
"""Any sign of a rate or a ratio in a header, such as `/s`, `busbw`, `tokens_sec` or `%`."""
_VAGUE_RATE = {"throughput", "rate", "speed", "flops"}
"""Words for a rate that leave its unit open."""
_TIME_IN = re.compile(rf"({'|'.join(_TIME_WORDS)})\s*/")
"""The slash in `time / s`, which means "in" and not "per"."""
_OPS = _by_spelling(
    {
        "gemm": "matmul mm bmm addmm linear batchedgemm",
        "attention": "attn sdpa flashattention flashattn",
        "elementwise": "pointwise eltwise",
        "moe": "fusedmoe",
        "latent_attention": "mla",
        "send_recv": "p2p",
    }
)


def fold(text: str) -> str:
    """Text in one letter case and width, with `u` for micro."""
    return unicodedata.normalize("NFKC", text[:200]).lower().replace("\u03bc", "u").strip()


def words(header: str) -> list[str]:
    """The runs of letters and digits, in lower case."""
    return re.findall(r"[^\W_]+", fold(header))


def squeeze(text: str) -> str:
    """Only the letters and digits, so that `KV heads` and `kv_heads` are the same."""
    return "".join(words(text))


def microseconds(unit: str) -> float:
    """How many microseconds one `unit` is."""
    if fold(unit) not in MICROSECONDS:
        raise unknown("time unit", unit, ("s", "ms", "us", "ns"))
    return MICROSECONDS[fold(unit)]


def choice(column: str, spelling: str) -> str:
    """The name in `CHOICES[column]` that a spelling means."""
    if column.endswith("dtype"):
        return canonical_dtype(fold(spelling).rstrip("."))
    word = squeeze(spelling).removeprefix("cuda")
    if column in ("sharding", "recompute"):
        word = squeeze(re.sub(r"[.,]0$", "", fold(spelling))).replace("stage", "")
        word = canonical("true" if column == "recompute" and word in ("1", "yes") else word)
    known = {name.replace("_", ""): name for name in CHOICES[column]}
    if column == "op":
        known |= _OPS
        word = word.removeprefix("aten").removeprefix("torch").removesuffix("perf")
    if word not in known:
        raise unknown(column, spelling, CHOICES[column])
    return known[word]


def flag(spelling: str) -> bool:
    """A cell as true or false. `1.0` is true, and `none`, as in a mask of none, is false."""
    word = re.sub(r"[.,]0?$", "", fold(spelling))
    return word != "none" and yes_or_no("the cell", word)


class Meaning(NamedTuple):
    """What a column's header says that it holds."""

    name: str
    """One of `COLUMNS`, `time`, `flop_rate` or a label such as `gpu`; empty if it is unknown."""
    rank: int = 0
    """Where columns have the same name, the lowest rank is read."""
    scale: float | None = 1.0
    """The factor from the header's unit to microseconds (milliseconds for `LATENCIES`), FLOP/s or
    bytes. None for a time without a unit."""


def _time(parts: list[str]) -> Meaning | None:
    units = [word for word in parts if word in MICROSECONDS]
    rest = set(parts) - set(units)
    if len(set(units)) > 1 or not rest <= {*_TIME_WORDS, *_TIME_FILLERS, *_STATISTICS, "t"}:
        return None
    # A bare `s` is more often a sequence length.
    if not (rest & _TIME_WORDS or (units and parts != ["s"])):
        return None
    rank = max((_STATISTICS.get(word, 0) for word in rest), default=0)
    if not units:
        return Meaning("time", rank + len(_STATISTICS), None)
    return Meaning("time", rank, MICROSECONDS[units[0]])


def _latency(parts: list[str]) -> Meaning | None:
    """A server's mean latency, scaled to milliseconds. A median or a percentile is not one."""
    units = {MICROSECONDS[word] / 1e3 for word in parts if word in MICROSECONDS}
    rest = "".join(x for x in parts if x not in (*MICROSECONDS, "mean", "avg", "average", "in"))
    if rest not in _LATENCY_WORDS or len(units) > 1:
        return None
    return Meaning(_LATENCY_WORDS[rest], 1 if units else 2, units.pop() if units else None)


def time_scale(header: str) -> float | None:
    """Microseconds per unit for any header with one unit of time. A bare `s` must end it."""
    parts = words(header)
    candidates = [word for word in parts[:-1] if word != "s"] + parts[-1:]
    units = {MICROSECONDS[word] for word in candidates if word in MICROSECONDS}
    return units.pop() if len(units) == 1 else None


def flop_rate(header: str) -> float | None:
    """FLOP/s per unit for any header that holds such a unit, as `cuBLAS (TFLOPS)` does."""
    found = re.search(rf"(?:\b|(?=.flop)){_FLOP_RATE}\b", " ".join(words(header)))
    return FLOP_RATES[found[1]] if found else None


def is_rate(header: str, *, with_unit: bool = False) -> bool:
    """Whether a header holds a rate or a ratio, such as `GB/s`. `time / s` is a time."""
    stated = flop_rate(header) or _PER_SECOND.search(_TIME_IN.sub(r"\1 ", fold(header)))
    return bool(stated or (not with_unit and _VAGUE_RATE.intersection(words(header))))


def meaning(header: str) -> Meaning:
    """Read a header such as `M`, `num_heads_kv`, `Time (us)`, `size [MiB]` or `TFLOP/s`."""
    parts = words(header)
    joined = "".join(parts)
    if joined in _EXACT:
        return Meaning(_EXACT[joined])
    if joined in _ALIASES:
        return Meaning(_ALIASES[joined], 1)
    if rate := _RATE.fullmatch(joined):
        return Meaning("flop_rate", 0, FLOP_RATES[rate[1]])
    if len(parts) > 1 and parts[-1] in BYTE_UNITS:
        stem = "".join(parts[:-1])
        if (name := _EXACT.get(stem) or _ALIASES.get(stem)) in BYTE_COLUMNS:
            return Meaning(name, 1, BYTE_UNITS[parts[-1]])
    camel = words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header[:200]))
    if latency := _latency(parts) or _latency(camel):
        return latency
    if name := _BY_GIST.get(_gist(camel)):
        return Meaning(name, 2)
    if is_rate(header):
        return Meaning("")
    return _time(parts) or _time(camel) or Meaning("")
