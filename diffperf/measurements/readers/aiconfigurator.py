"""The kernel tables that NVIDIA publishes with aiconfigurator (`*_perf.parquet`)."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diffperf.errors import InputError
from diffperf.measurements.readers.numbers import tidy
from diffperf.measurements.readers.sheet import matches
from diffperf.measurements.readers.skipped import Skipped
from diffperf.measurements.table import LAYOUTS, Table
from diffperf.sim.collective import COLLECTIVES

# `float16` is how the collectors labelled bf16 before they renamed it.
_DTYPES = {"bfloat16": "bf16", "float16": "bf16", "fp8": "fp8", "nvfp4": "fp4", "sq": "int8"}
_DTYPES |= {"fp8_block": "fp8_block"}
_NARROW_WEIGHTS = {"int4_wo": "int4", "int8_wo": "int8", "w4a16_mxfp4": "mxfp4"}
_NARROW_WEIGHTS |= {"w4a8_mxfp4_mxfp8": "mxfp4"}
_THEIR_INPUTS = dict.fromkeys(_NARROW_WEIGHTS, "bf16") | {"w4a8_mxfp4_mxfp8": "fp8"}
_ELEMENT_BYTES = {"half": 2, "bfloat16": 2, "float16": 2, "int8": 1}
_COLLECTIVES = {op: op for op in COLLECTIVES} | {"alltoall": "all_to_all"}
_MLA_HEAD, _MLA_LATENT = 128, 512
"""The widths between which the `mla_bmm` collectors project."""
_VLLM_WITHOUT_KV_WRITE = ((0, 15), (0, 24))
"""From and before these releases, the collector timed a call that did not write the cache."""
_NEMOTRON_EXPERTS = ((1856, 128, 6), (2688, 512, 22), (5120, 512, 22))
"""Width, experts and top-k of Nemotron 3. Its experts are not gated, but only TRT-LLM says so."""
_US_PER_MS = 1e3
_DEEPEP_NODE = 8
"""The GPUs of one node in DeepEP's benchmarks."""
_DEEPEP_RACK_NODE = 4
"""The same on GB200 and GB300."""


class _Rows:
    """The source table, and the rows of it that are still kept."""

    def __init__(self, arrow: pa.Table):
        self.arrow, self.skipped, self.keep = arrow, Skipped(), np.ones(len(arrow), bool)

    def skip(self, rows: np.ndarray, reason: str) -> None:
        self.skipped.drop(self.keep, rows, reason)

    def has(self, name: str) -> bool:
        return name in self.arrow.column_names

    def _column(self, name: str, kind: pa.DataType) -> pa.ChunkedArray:
        if not self.has(name):
            raise InputError(f"this aiconfigurator table lacks its {name!r} column")
        try:
            return self.arrow[name].cast(kind, safe=False)
        except pa.ArrowException:
            raise InputError(f"column {name!r} of this aiconfigurator table is damaged") from None

    def numbers(self, name: str) -> np.ndarray:
        return self._column(name, pa.float64()).to_numpy()

    def renamed(self, **names: str) -> dict[str, np.ndarray]:
        return {ours: self.numbers(theirs) for ours, theirs in names.items()}

    def text(self, name: str) -> pa.ChunkedArray:
        return self._column(name, pa.string()).fill_null("")

    def apply(self, name: str, function: Callable[[str], Any]) -> np.ndarray:
        """A function of a text column, called once for each distinct value."""
        encoded = self.text(name).combine_chunks().dictionary_encode()
        values = np.array([function(word) for word in encoded.dictionary.to_pylist()])
        return values[encoded.indices.to_numpy()]

    def translate(self, name: str, known: Mapping[str, Any]) -> np.ndarray:
        """A text column in our terms. Rows with any other value are skipped."""
        others = [word for word in self.text(name).unique().to_pylist() if word not in known]
        for word in others[:20]:
            rows = pc.equal(self.text(name), word).to_numpy()
            self.skip(rows, f"{name} {word[:40]}, which is not modelled")
        self.skip(~self.apply(name, known.__contains__), f"another {name} that is not modelled")
        return self.apply(name, lambda word: known.get(word, next(iter(known.values()))))


def _formats(rows: _Rows, name: str) -> dict[str, Any]:
    """The precision of a product, and that of its weights if any row's is another."""
    dtype = rows.translate(name, _DTYPES | _THEIR_INPUTS)
    weights = rows.apply(name, lambda word: _NARROW_WEIGHTS.get(word, ""))
    if not (narrower := weights != "").any():
        return {"dtype": dtype}
    return {"dtype": dtype, "weights_dtype": pa.array(weights, mask=~narrower)}


def _gemm(rows: _Rows) -> dict[str, Any]:
    columns = {"op": "gemm", **_formats(rows, "gemm_dtype"), **rows.renamed(m="m", n="n", k="k")}
    columns["quantize_input"] = columns["dtype"] != "bf16"
    # TensorRT's profiler times each layer of an engine between two events.
    if (profiled := matches(rows.text("kernel_source"), "^trt_flow")).any():
        columns["timer"] = pa.array(np.where(profiled, "events", "graph"))
    return columns


def _mla_bmm(rows: _Rows) -> dict[str, Any]:
    dtype = rows.translate("bmm_dtype", _DTYPES)
    scaled = matches(rows.text("kernel_source"), "block_scal|dequant")
    rows.skip(scaled, "block-scaled or dequantised weights, which are not modelled")
    widens = rows.translate("op_name", {"mla_gen_pre": True, "mla_gen_post": False})
    return {
        "op": "gemm",
        "dtype": dtype,
        "m": rows.numbers("num_tokens"),
        "n": np.where(widens, _MLA_LATENT, _MLA_HEAD),
        "k": np.where(widens, _MLA_HEAD, _MLA_LATENT),
        "batch": rows.numbers("num_heads"),
        "quantize_input": dtype != "bf16",
    }


def _includes_kv_write(rows: _Rows) -> np.ndarray:
    def omits_it(version: str) -> bool:
        release = tuple(int(part) for part in re.findall(r"\d{1,9}", version)[:2])
        return _VLLM_WITHOUT_KV_WRITE[0] <= release < _VLLM_WITHOUT_KV_WRITE[1]

    return ~(matches(rows.text("framework"), "(?i)^vllm$") & rows.apply("version", omits_it))


def _attention(rows: _Rows) -> dict[str, Any]:
    length, heads = rows.numbers("isl"), rows.numbers("num_heads")
    columns = {
        "op": "attention",
        "dtype": rows.translate("attn_dtype", _DTYPES),
        "batch": rows.numbers("batch_size"),
        "q_len": length,
        "kv_len": length,
        "heads": heads,
        "head_dim": rows.numbers("head_dim"),
    }
    if not rows.has("kv_cache_dtype"):  # An encoder: no cache and no mask.
        return columns | {"kv_heads": heads, "causal": False, "kv_write": False}
    kv_heads = rows.numbers("num_key_value_heads")
    return columns | {
        "kv_len": length + rows.numbers("step"),
        "kv_heads": np.where(kv_heads > 0, kv_heads, heads),
        "causal": True,
        "window": np.fmax(rows.numbers("window_size"), 0) if rows.has("window_size") else 0,
        "kv_dtype": rows.translate("kv_cache_dtype", _DTYPES),
        "kv_write": _includes_kv_write(rows),
    }


def _latent_attention(rows: _Rows) -> dict[str, Any]:
    length = rows.numbers("isl")
    return {
        "op": "latent_attention",
        "dtype": rows.translate("mla_dtype", _DTYPES),
        "batch": rows.numbers("batch_size"),
        "q_len": length,
        "kv_len": length + rows.numbers("step"),
        "heads": rows.numbers("num_heads"),
        "kv_dtype": rows.translate("kv_cache_dtype", _DTYPES),
        "kv_write": True,
    }


def _delta_rule(rows: _Rows) -> dict[str, Any]:
    rows.skip(~matches(rows.text("kernel_source"), "delta_rule"), "the convolution alone")
    prompt = rows.translate("phase", {"context": True, "generation": False})
    length = np.where(prompt, rows.numbers("seq_len"), 1)
    rows.skip(prompt & (length == 1), "one token in the chunked kernel, where q_len=1 is decode")
    sizes = rows.renamed(batch="batch_size", heads="num_v_heads", key_heads="num_k_heads")
    widths = rows.renamed(key_dim="head_k_dim", value_dim="head_v_dim")
    return {"op": "scan", "dtype": "bf16", "q_len": length, **sizes, **widths}


def _deepep(rows: _Rows) -> dict[str, Any]:
    """Tokens go out in fp8, and come back in bf16."""
    combine, low_latency = rows.numbers("combine") > 0, rows.has("dispatch_avg_t_us")

    def either(name: str) -> np.ndarray:
        return np.where(combine, rows.numbers(f"combine_{name}"), rows.numbers(f"dispatch_{name}"))

    in_rack = matches(rows.text("device"), r"GB\d00") if rows.has("device") else False
    columns = {
        "op": "dispatch",
        "dtype": np.where(combine, "bf16", "fp8"),
        **rows.renamed(tokens="num_token", hidden="hidden_size"),
        **rows.renamed(experts="num_experts", top_k="num_topk"),
        "gpus": rows.numbers("node_num") * np.where(in_rack, _DEEPEP_RACK_NODE, _DEEPEP_NODE),
        "mode": "latency" if low_latency else "throughput",
        "combine": combine,
    }
    if low_latency:
        return columns | {"time_us": either("avg_t_us")}
    return columns | {"sms": either("sms"), "time_us": either("transmit_us") + either("notify_us")}


def _each_way(arrow: pa.Table) -> pa.Table:
    """A row of DeepEP's holds two timings. Give each a row of its own."""
    ways = (arrow.append_column("combine", pa.repeat(way, len(arrow))) for way in (0, 1))
    return pa.concat_tables(ways)


def _scale_matrix(rows: _Rows) -> dict[str, Any]:
    # `compute_scale` rows are the difference of two timings, not the time of a kernel.
    rows.translate("op_name", {"scale_matrix": True})
    m, k = rows.numbers("m"), rows.numbers("k")
    moved = {"bytes_read": 2 * m * k, "bytes_written": m * k}
    return {"op": "elementwise", "dtype": "bf16", **moved, "rows": m}


def _skew(distribution: str) -> float:
    if match := re.fullmatch(r"power_law_(\d{1,3}(?:\.\d+)?)", distribution):
        return float(match[1])
    return 0.0 if distribution in ("balanced", "uniform") else np.nan


def _moe(rows: _Rows) -> dict[str, Any]:
    skew = rows.apply("distribution", _skew)
    rows.skip(np.isnan(skew), "an unknown routing distribution")
    sizes = np.stack([rows.numbers(name) for name in ("inter_size", "num_experts", "topk")], -1)
    is_nemotron = (sizes[:, None] == np.array(_NEMOTRON_EXPERTS)).all(-1).any(-1)
    return {
        "op": "moe",
        **_formats(rows, "moe_dtype"),
        **rows.renamed(tokens="num_tokens", hidden="hidden_size", intermediate="inter_size"),
        **rows.renamed(experts="num_experts", top_k="topk", tp="moe_tp_size", ep="moe_ep_size"),
        "skew": skew,
        "gated": ~(is_nemotron | matches(rows.text("kernel_source"), "nongated")),
    }


def _collective(rows: _Rows) -> dict[str, Any]:
    custom = rows.has("allreduce_dtype")
    dtype = "allreduce_dtype" if custom else "nccl_dtype"
    eager = matches(rows.text("kernel_source"), "_eager$")
    rows.skip(eager, "eager launches, which also time a copy")
    width = rows.translate(dtype, _ELEMENT_BYTES)
    return {
        "op": rows.translate("op_name", _COLLECTIVES),
        "dtype": np.where(width == 1, "int8", "bf16" if custom else "fp16"),
        "bytes": rows.numbers("message_size") * width,
        "gpus": rows.numbers("num_gpus"),
        "backend": "custom" if custom else "nccl",
    }


# Each kind of table has a column that no other has.
_KINDS = {
    "gemm_dtype": _gemm,
    "bmm_dtype": _mla_bmm,
    "attn_dtype": _attention,
    "mla_dtype": _latent_attention,
    "head_k_dim": _delta_rule,
    "dispatch_avg_t_us": _deepep,
    "dispatch_transmit_us": _deepep,
    "quant_dtype": _scale_matrix,
    "moe_tp_size": _moe,
    "nccl_dtype": _collective,
    "allreduce_dtype": _collective,
}
_MODELLED_OP_NAMES: dict[Any, tuple[str, ...]] = {
    _moe: ("moe",),
    _latent_attention: ("mla_context", "mla_generation"),
    _delta_rule: ("gdn",),
}
"""A table with such a kind's columns but another `op_name` times other work, or a whole module."""


def recognises(names: Iterable[str]) -> bool:
    """Whether these are the columns of an aiconfigurator table, of any kind."""
    columns = set(names)
    return {"op_name", "kernel_source"} <= columns and not columns & {"op", "dtype"}


def _stack(rows: _Rows) -> Any:
    # The collective tables name the framework that hosted them, but the library's version.
    library = "kernel_source" if rows.has("nccl_dtype") else "framework"
    name = pc.utf8_lower(rows.text(library))
    return pc.binary_join_element_wise(name, rows.text("version"), " ")


def convert(arrow: pa.Table) -> Table:
    """An aiconfigurator table in diffperf's format. Its notes count the rows left out."""
    rows = _Rows(arrow)
    if not arrow.num_rows:
        raise InputError("this aiconfigurator table has no rows")
    kind = next((kind for name, kind in _KINDS.items() if rows.has(name)), None)
    operation = rows.text("op_name")[0].as_py()[:60]
    if kind is None or operation not in _MODELLED_OP_NAMES.get(kind, (operation,)):
        raise InputError(
            f"aiconfigurator's {operation!r} tables time work that diffperf does not model; use "
            "its gemm, attention, mla, mla_bmm, gdn, scale_matrix, moe, deepep, nccl or "
            "custom_allreduce tables"
        )
    if kind is _deepep:
        rows = _Rows(arrow := _each_way(arrow))
    columns = kind(rows)
    time = columns["time_us"] if kind is _deepep else rows.numbers("latency") * _US_PER_MS
    columns["time_us"] = tidy(time)
    layout = LAYOUTS["all_reduce" if kind is _collective else columns["op"]]
    for name in (*layout.required, "time_us"):
        if name not in ("op", "dtype"):
            rows.skip(~((columns[name] > 0) & np.isfinite(columns[name])), f"no positive {name}")
    if rows.has("power"):
        power = rows.numbers("power")
        columns["power_w"] = pa.array(power, mask=~(power > 0))
        if kind is not _collective and (power > 0).any():  # Those runs last up to a second.
            columns["clock"] = np.where(power > 0, "sustained", "burst")
    if rows.has("device"):
        columns["gpu"] = rows.text("device")
    if rows.has("version"):
        columns["stack"] = _stack(rows)
    columns["kernel_source"] = rows.text("kernel_source")

    notes = rows.skipped.notes("aiconfigurator table", rows.keep.any())
    arrays = {name: _array(name, values, arrow.num_rows) for name, values in columns.items()}
    return Table(pa.table(arrays).filter(rows.keep), notes)


def _array(name: str, values: Any, length: int) -> Any:
    """A column in Arrow. A single value is repeated, and sizes become integers."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if not isinstance(values, np.ndarray):
        return pa.repeat(values, length)
    if values.dtype.kind == "f" and name not in ("time_us", "skew"):
        return pa.array(values, mask=~np.isfinite(values)).cast(pa.int64(), safe=False)
    return pa.array(values)
