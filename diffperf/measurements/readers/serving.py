"""The results of vLLM's and SGLang's serving benchmarks. Each run becomes a `serve` row."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from diffperf.dtypes import BYTES, WEIGHTS_ONLY, canonical_dtype
from diffperf.errors import InputError
from diffperf.measurements.readers import checkpoints, homemade, vocabulary
from diffperf.measurements.readers.events import has_member, read_records
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.sheet import Sheet
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.table import Table
from diffperf.models.config import load_model
from diffperf.models.layers import Model

_RATE_KEY = "request_rate"
"""The key by which a result is recognised. Both tools write it before any long list."""
_LENGTHS = ("input_lens", "output_lens")
_WIDEST_SPREAD = 0.99
_STATED = {
    *("model", "tp", "pp", "dp", "ep", "dtype", "weights_dtype", "kv_dtype", "length_spread"),
    *("prefix_tokens", "draft_tokens", "token_budget", "max_running", "gpu", "gpus", "stack"),
    *("power_w", "version"),
}
"""The columns that `--metadata` may give."""
_OWN_KEYS = re.compile(
    r"date|backend|endpoint_type|label|tag|(model|tokenizer)_id|num_prompts|best_of|burstiness|"
    r"use_beam_search|duration|completed|failed|(max_)?concurrency|rtfx|accept_length|server_info|"
    r"dataset_name|quantization|enable_expert_parallel|random_range_ratio|.*_(ms|throughput)|"
    r"(request|total|spec_decode|max_output|max_concurrent)_.*|(random|sharegpt)_(in|out)put_len|"
    r"(in|out)put_lens"
)
"""The keys that the tools write themselves. Any other comes from `--metadata`."""
_SERVER_ARGUMENTS = {"tp_size": "tp", "pp_size": "pp", "dp_size": "dp", "ep_size": "ep"}
_SERVER_ARGUMENTS |= {"dtype": "dtype", "kv_cache_dtype": "kv_dtype", "version": "version"}
_NOT_SIMULATED: tuple[str, ...]
_NOT_SIMULATED = ("disable_cuda_graph", "disable_overlap_schedule", "enable_mixed_chunk")
_NOT_SIMULATED += ("enable_two_batch_overlap", "enable_lora", "cpu_offload_gb", "torchao_config")
_BACKENDS = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm", "tensorrt": "trtllm"}
_SEEN = {
    "median_ttft_ms": "seen_median_ttft_ms",
    "p99_ttft_ms": "seen_p99_ttft_ms",
    "median_tpot_ms": "seen_median_tpot_ms",
    "p99_tpot_ms": "seen_p99_tpot_ms",
    "output_throughput": "seen_tokens_per_s",
}

Record = Mapping[str, Any]


def recognises(head: bytes, stream: IO[bytes]) -> bool:
    return _RATE_KEY.encode() in head and has_member(stream, _RATE_KEY)


def _number(record: Record, key: str, default: float | None = None) -> float:
    """A value as a number from 0 up. It may be text, as all of `--metadata` is."""
    if (value := record.get(key)) is None:
        if default is None:
            raise InputError(f"it has no {key}, which vLLM's and SGLang's benchmarks both write")
        return default
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (0 <= number < 2**53 or (number == math.inf and key == _RATE_KEY)):
        raise InputError(f"{key} must be a number from 0 up, but is {value!r:.40}")
    return number


def _server(record: Record) -> Record:
    return info if isinstance(info := record.get("server_info"), dict) else {}


def _why_skipped(record: Record) -> str | None:
    server = _server(record)
    if not _number(record, "completed"):
        return "in which every request failed"
    if not _number(record, "total_output_tokens", 0):
        return "without output tokens"
    if _number(record, "total_input_vision_tokens", 0):
        return "with images"
    if record.get(_RATE_KEY) == "trace" or record.get("ramp_up_strategy"):
        return "whose arrivals follow a trace or a ramp"
    if "decode" in server or server.get("disaggregation_mode") in ("prefill", "decode"):
        return "with separate pools for prefill and decode"
    return None


class _Run:
    """One result, and the row that it makes."""

    def __init__(self, record: Record, options: Options, load: Callable[[str], Model]):
        self.record, self.options, self.load = record, options, load
        self.server = _server(record)
        self.of_sglang = "sharegpt_output_len" in record or "server_info" in record
        self.notes: list[str] = []
        self.row: dict[str, Any] = {"op": "serve"}
        self._metadata()
        self._server_arguments()
        self._stack()
        self._precision(self._model())
        self._layout()
        self._requests()
        self._arrivals()
        self._spread()
        self.row |= {seen: record[key] for key, seen in _SEEN.items() if key in record}

    def _assume(self, what: str, key: str) -> None:
        remedy = "" if self.of_sglang else f", or benchmark with --metadata {key}=..."
        self.notes.append(f"assumed {what}; if not, set {key} in the imported table{remedy}")

    def _metadata(self) -> None:
        unread = []
        for key, value in self.record.items():
            if _OWN_KEYS.fullmatch(key) or value is None:
                continue
            if (name := vocabulary.meaning(key).name) not in _STATED:
                unread.append(repr(key[:40]))
            elif self.row.setdefault(name, str(value)) != str(value):
                raise InputError(f"two keys give {name}, and {key[:40]!r} disagrees; remove one")
        if unread:
            self.notes.append(f"keys not read: {', '.join(unread[:20])}")

    def _server_arguments(self) -> None:
        server = self.server
        given = {name: server[key] for key, name in _SERVER_ARGUMENTS.items() if server.get(key)}
        tp, dp = (_number(server, key, 1) or 1 for key in ("tp_size", "dp_size"))
        attention_replicas = dp if server.get("enable_dp_attention") else 1
        if attention_replicas > 1:  # Then tp_size counts the GPUs of all replicas.
            given["tp"] = tp / dp
            if _number(server, "ep_size", 1) == 1:
                self.notes.append(
                    "the server divides each expert by width among replicas with data-parallel "
                    "attention; that is read as expert parallelism over the same GPUs"
                )
                given["ep"] = tp
        if server.get("chunked_prefill_size") in (None, -1):
            given["token_budget"] = server.get("max_prefill_tokens")
        else:  # The server has already divided it among the replicas.
            given["token_budget"] = server["chunked_prefill_size"]
        if running := _number(server, "max_running_requests", 0):
            given["max_running"] = max(running // attention_replicas, 1)
        if server.get("speculative_algorithm"):  # Its count includes the token last accepted.
            given["draft_tokens"] = max(_number(server, "speculative_num_draft_tokens", 2) - 1, 1)
        elif drafts := _number(self.record, "spec_decode_num_drafts", 0):
            given["draft_tokens"] = round(_number(self.record, "spec_decode_draft_tokens") / drafts)
        self.row = given | self.row
        if self.row.get("draft_tokens") not in (None, "0"):
            self.notes.append("drafted tokens are accepted at the default rate, not the measured")
        if flags := [flag for flag in _NOT_SIMULATED if server.get(flag)]:
            self.notes.append(f"the server ran with {', '.join(flags)}, which a row cannot state")

    def _stack(self) -> None:
        backend = str(self.record.get("backend") or self.record.get("endpoint_type"))
        named = "sglang" if "tp_size" in self.server else _BACKENDS.get(backend.partition("-")[0])
        if not (stack := self.row.get("stack") or named):
            stack = "sglang" if self.of_sglang else "vllm"
            self._assume(f"that the server was {stack}", "stack")
        self.row["stack"] = f"{stack} {self.row.pop('version', '')}".strip()

    def _model(self) -> str | None:
        """Set the model, and return the precision that its name states."""
        name = self.row.get("model") or self.server.get("model_path") or self.record.get("model_id")
        if not name or not isinstance(name, str):
            raise InputError(
                'it names no model, as older releases of SGLang do not; add "model" and "tp" to '
                "each result"
            )
        found = checkpoints.identify(name, self.options.folder)
        try:
            self.load(found.model)
        except InputError as error:
            raise InputError(
                f'cannot load the model {name[:200]!r} ({error}). To name another, add "model" to '
                "the result, as --metadata model=... does"
            ) from None
        if found.stands_in:
            self.notes.append(f"read {name[:200]} as the built-in {found.model}")
        self.row |= {"model": found.model, "seen_checkpoint": name}
        return found.format

    def _precision(self, named: str | None) -> None:
        """Set the row's precisions. `named` is the one that the checkpoint's name states.

        To a server, `dtype` is that of the activations, whatever the weights are stored in.
        """
        row = self.row
        quantised = any(kind.formats for kind in self.load(row["model"]).kinds)
        spelling = row.pop("dtype", "auto")
        stated = None if spelling == "auto" else canonical_dtype(spelling)
        method = str(self.record.get("quantization") or self.server.get("quantization") or "none")
        narrow = stated if stated and BYTES[stated] < 2 else named
        if not (narrow or quantised or method.lower() in ("none", "unquant")):
            narrow = checkpoints.number_format(method)
            if not narrow and not self.options.dtype:
                raise InputError(
                    f"the quantization {method[:40]!r} names no known precision; pass --dtype"
                )
            stated = None
        if quantised and narrow in ("fp8", "mxfp4"):
            narrow = None  # The checkpoint says how its scales are laid out.
        if narrow:
            row.setdefault("weights_dtype" if narrow in WEIGHTS_ONLY else "dtype", narrow)
        elif stated and not quantised:
            row["dtype"] = stated
        elif not (self.server or self.options.dtype or "weights_dtype" in row):
            self._assume("the checkpoint's own precision", "dtype")
        if "kv_dtype" not in row:
            self._assume("the model's own precision for the cache", "kv_dtype")

    def _layout(self) -> None:
        row = self.row
        if "tp" not in row and "gpus" in row:
            row["tp"] = _number(row, "gpus") / max(_number(row, "dp", 1) * _number(row, "pp", 1), 1)
            self._assume("that the GPUs were tensor-parallel", "tp")
        elif "tp" not in row:
            row["tp"] = 1
            self._assume("tp=1", "tp")
        if vocabulary.flag(str(self.record.get("enable_expert_parallel", False))):
            row.setdefault("ep", _number(row, "tp") * _number(row, "dp", 1))

    def _requests(self) -> None:
        """The totals and the latencies are those of the requests that completed."""
        record, done = self.record, _number(self.record, "completed")
        sent = max(_number(record, "num_prompts", 0), len(self._listed("output_lens")))
        if failed := max(_number(record, "failed", 0), sent - done):
            self.notes.append(
                f"{failed:.0f} of {done + failed:.0f} requests failed in a run; its row describes "
                "the others, which met a lighter load than it states"
            )
            self.row["seen_failed"] = int(failed)
        self.row["requests"] = done
        for side in ("input", "output"):
            self.row[f"{side}_tokens"] = round(_number(record, f"total_{side}_tokens") / done)
        for name in vocabulary.LATENCIES:
            self.row[name] = _number(record, f"mean_{name}", 0) or None
        if not self.row["tpot_ms"]:
            self.notes.append("a run has no mean_tpot_ms, so its row has no measured time")
        if "prefix" in str(record.get("dataset_name")) and "prefix_tokens" not in self.row:
            self._assume("that no shared prefix was cached", "prefix_tokens")

    def _arrivals(self) -> None:
        row, rate = self.row, _number(self.record, _RATE_KEY)
        limit = _number(self.record, "max_concurrency", 0)
        if not rate:
            raise InputError("request_rate is 0; it must be positive, or inf")
        closed = rate == math.inf
        if limit and not closed:
            # Little's law gives the requests that this rate would keep in flight.
            latency = (row["ttft_ms"] or 0) + (row["tpot_ms"] or 0) * (row["output_tokens"] - 1)
            closed = rate * latency / 1e3 >= limit
            reading = "a closed loop, as it fills" if closed else "arrivals, as it stays below"
            self.notes.append(f"a rate with a max_concurrency is read as {reading} that limit")
        if closed:
            row["concurrency"] = min(limit or math.inf, row["requests"])
            return
        row["rate"] = rate
        if str(burstiness := self.record.get("burstiness", 1)) not in ("1", "1.0"):
            self.notes.append(f"arrivals with burstiness {burstiness!s:.20} are read as Poisson")

    def _listed(self, key: str) -> np.ndarray:
        values = self.record.get(key) or []
        if not isinstance(values, list):
            raise InputError(f"{key} must be a list of lengths")
        return np.array([_number({key: value}, key) for value in values])

    def _spread(self) -> None:
        if "length_spread" in self.row:
            return
        prompts, answers = map(self._listed, _LENGTHS)
        dataset = str(self.record.get("dataset_name", "random"))
        if len(prompts) == len(answers) and (done := answers * prompts > 0).any():
            # A uniform distribution reaches sqrt(3) deviations from its mean.
            each = [math.sqrt(3) * x[done].std() / x[done].mean() for x in (prompts, answers)]
            spread = float(np.mean(each))
            if max(each) > 1.1 or abs(each[0] - each[1]) > 0.2:
                self.notes.append("the lengths do not share one uniform spread, but are read so")
        elif dataset.startswith("random") and "random_range_ratio" in self.record:
            spread = self._spread_of_ratio(_number(self.record, "random_range_ratio"))
        else:
            self._assume("that all requests have the mean lengths", "length_spread")
            return
        self.row["length_spread"] = min(round(spread, 3), _WIDEST_SPREAD)

    def _spread_of_ratio(self, ratio: float) -> float:
        """The `length_spread` that a `random_range_ratio` means.

        SGLang draws lengths from `ratio` to 1 times the stated one, and vLLM from 1 - `ratio` to
        1 + `ratio` times it. Older releases of vLLM did as SGLang does. They are told apart by a
        mean length that lies nearer to SGLang's mean than to the stated length.
        """
        if ratio > 1:
            raise InputError(f"random_range_ratio must be at most 1, but is {ratio:g}")
        from_below = self.of_sglang or ratio == 1
        if not from_below and (length := _number(self.record, "random_input_len", 0)):
            from_below = self.row["input_tokens"] < length * (3 + ratio) / 4
        elif not from_below and ratio:
            self._assume(f"lengths within {ratio:.0%} of their means", "length_spread")
        return (1 - ratio) / (1 + ratio) if from_below else ratio


def convert(stream: IO[bytes], options: Options) -> Table:
    load = functools.cache(load_model)
    runs, lines, skipped = [], [], collections.Counter[str]()
    for line, record in read_records(stream, _LENGTHS):
        try:
            if reason := _why_skipped(record):
                skipped[reason] += 1
                continue
            runs.append(_Run(record, options, load))
        except InputError as error:
            raise InputError(f"the result on line {line}: {error}") from None
        lines.append(line)
    left_out = [f"skipped {counted(count, 'run')} {reason}" for reason, count in skipped.items()]
    if not runs:
        raise InputError(f"no run can be read: {'; '.join(left_out)}")
    notes = dict.fromkeys([*left_out, *(note for run in runs for note in run.notes)])
    sheet = Sheet.of([run.row for run in runs])
    sheet = dataclasses.replace(sheet, lines=np.array(lines), notes=tuple(notes))
    return homemade.convert(sheet, dataclasses.replace(options, decimal="."))
