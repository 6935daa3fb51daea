"""`serve`: a checked `Step` from a model, a layout and its traffic."""

import os
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from diffperf.errors import InputError
from diffperf.models.layout import check_layout
from diffperf.models.step import Step, Traffic
from diffperf.models.transformer import count, llm
from diffperf.units import parse_quantity
from diffperf.workload import Names, require, size, traced

_MOST_REQUESTS = 2**21


def serve(
    model: Any,
    *,
    input_tokens: ArrayLike | None = None,
    output_tokens: ArrayLike | None = None,
    concurrency: ArrayLike | None = None,
    rate: ArrayLike | None = None,
    requests: Any = None,
    length_spread: ArrayLike = 0,
    prefix_tokens: ArrayLike = 0,
    tp: ArrayLike = 1,
    pp: ArrayLike = 1,
    dp: ArrayLike = 1,
    ep: ArrayLike = 1,
    dtype: Names | None = None,
    weights_dtype: Names | None = None,
    kv_dtype: Names | None = None,
    stack: Names = "vllm",
    token_budget: ArrayLike | None = None,
    max_running: ArrayLike | None = None,
    draft_tokens: ArrayLike = 0,
    acceptance: ArrayLike = 0.7,
    prefill_replicas: ArrayLike = 0,
    prefill_tp: ArrayLike | None = None,
    cuda_graph: bool = True,
    ttft: ArrayLike | str | None = None,
    tpot: ArrayLike | str | None = None,
) -> Step:
    """A server and its traffic, for `simulate`.

    Args:
        model, tp, pp, dp, ep, dtype, weights_dtype, kv_dtype: As for `llm`. Where `ep` spans
            replicas, they run in step, with data-parallel attention.
        input_tokens, output_tokens: The mean lengths. Each is uniform within `length_spread` of
            its mean, as a share.
        concurrency: Clients of a closed loop, over all replicas. All start at once.
        rate: Requests a second with Poisson arrivals, instead.
        requests: How many are sent. Or the requests themselves, as a CSV file or a mapping of
            columns: `input_tokens`, `output_tokens`, and optionally `arrival_s` and
            `cached_tokens`. Without times of arrival they need a `concurrency`.
        prefix_tokens: At the start of every prompt, those that the prefix cache has.
        stack: `"vllm"`, `"trtllm"` or `"sglang"`.
        token_budget, max_running: Limits on one step; the stack's own unless given.
        draft_tokens: Tokens that speculative decoding drafts, each kept
            with probability `acceptance`.
        prefill_replicas: A separate pool for prompts, with `prefill_tp` GPUs in each replica.
        cuda_graph: Without, the host launches every layer of every step.
        ttft, tpot: The limits within which a request counts towards the goodput, such as "500 ms".
    """
    trace = None
    if isinstance(requests, str | os.PathLike | dict) or hasattr(requests, "columns"):
        from diffperf.serving.traces import read_trace

        if input_tokens is not None or output_tokens is not None or rate is not None:
            raise InputError("listed requests have their own lengths and times; drop the others")
        if traced(length_spread, prefix_tokens) or np.any(length_spread) or np.any(prefix_tokens):
            raise InputError(
                "listed requests take no length_spread or prefix_tokens; for a prefix, give them a "
                "column cached_tokens"
            )
        trace, requests = read_trace(requests, closed=concurrency is not None), None
        input_tokens, output_tokens = (round(x.mean()) for x in trace.columns[:2])
    elif (concurrency is None) == (rate is None):
        raise InputError("give either a concurrency, for a closed loop, or a rate of arrivals")
    if input_tokens is None or output_tokens is None:
        raise InputError("give input_tokens and output_tokens, or a list of requests")

    def optional(name: str, value: Any) -> Any:
        return size(name, 0, zero=True) if value is None else count(name, value)

    def seconds(name: str, value: Any) -> Any:
        value = parse_quantity(value, "s", name) if isinstance(value, str) else value
        return size(name, 0 if value is None else value, zero=value is None)

    traffic = Traffic(
        concurrency=optional("concurrency", concurrency),
        rate=size("rate", 0 if rate is None else rate, zero=rate is None),
        requests=optional("requests", requests),
        length_spread=size("length_spread", length_spread, zero=True),
        prefix_tokens=size("prefix_tokens", prefix_tokens, zero=True),
        token_budget=optional("token_budget", token_budget),
        max_running=optional("max_running", max_running),
        draft_tokens=count("draft_tokens", draft_tokens, zero=True),
        acceptance=size("acceptance", acceptance, zero=True),
        prefill_replicas=count("prefill_replicas", prefill_replicas, zero=True),
        prefill_tp=count("prefill_tp", tp if prefill_tp is None else prefill_tp),
        ttft_limit=seconds("ttft", ttft),
        tpot_limit=seconds("tpot", tpot),
    )
    lengths = {"context": count("input_tokens", input_tokens), "output_tokens": output_tokens}
    formats: dict[str, Any] = {"dtype": dtype, "weights_dtype": weights_dtype, "kv_dtype": kv_dtype}
    step = llm(
        model,
        "serve",
        **lengths,
        tp=tp,
        pp=pp,
        dp=dp,
        ep=ep,
        **formats,
        stack=stack,
        cuda_graph=cuda_graph,
    )
    if trace is None:
        require((traffic.concurrency > 0) | (traffic.rate > 0), "concurrency must be at least 1")
    return _with_traffic(step, traffic).replace(trace=trace, strict=True)


def _with_traffic(step: Step, traffic: Traffic) -> Step:
    require(traffic.length_spread < 1, "length_spread is a share of the mean, from 0 to below 1")
    require(traffic.acceptance <= 1, "acceptance is a probability, so give 0.7 for 70%")
    require(traffic.prefix_tokens < step.context, "prefix_tokens must be fewer than input_tokens")
    require(traffic.requests <= _MOST_REQUESTS, f"requests must be at most {_MOST_REQUESTS:,}")
    pooled = traced(traffic.prefill_replicas) or bool(np.any(traffic.prefill_replicas))
    if pooled:
        ones = dict.fromkeys(
            ("pp", "dp", "ep", "cp", "interleave", "batch", "microbatch", "context"), 1
        )
        for model in step.models:
            check_layout(model, ones | {"tp": traffic.prefill_tp}, training=False)
    return step.replace(traffic=traffic, disaggregated=pooled)
