"""`diffperf serve`: a server under some traffic."""

import math
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from diffperf.cli.common import (
    HardwareOption,
    JsonFlag,
    SetOption,
    open_hardware,
    print_json,
    print_table,
    require_finite,
)
from diffperf.cli.options import (
    DtypeOption,
    KvOption,
    ModelArgument,
    WeightsOption,
    option,
    warn_of_unused,
)
from diffperf.errors import DiffperfWarning
from diffperf.units import format_quantity

_ACCEPTANCE = 0.7
_LATENCIES = {"ttft": "time to first token", "tpot": "time per output token"}
_STATISTICS = ("", "_p50", "_p99")
"""The suffixes of a latency's mean, median and 99th percentile."""
_NOT_FOR_SERVE = ("model", "plot", "hardware", "settings", "as_json")
"""The command's other arguments go to `dp.serve` under their own names."""


def command(
    model: ModelArgument,
    input_tokens: Annotated[int | None, option("Mean tokens in a prompt.")] = None,
    output_tokens: Annotated[int | None, option("Mean tokens in an answer.")] = None,
    concurrency: Annotated[
        int | None, option("Clients, over all replicas, that each send one request after another.")
    ] = None,
    rate: Annotated[float | None, option("Requests a second, with Poisson arrivals.")] = None,
    requests: Annotated[
        str | None,
        option(
            "How many are sent, or a CSV of arrival_s, input_tokens and output_tokens.  "
            "[default: the steady state]",
            "N|FILE",
        ),
    ] = None,
    length_spread: Annotated[float, option("Lengths are within this share of their mean.")] = 0.0,
    prefix_tokens: Annotated[int, option("Tokens of each prompt in the prefix cache.")] = 0,
    tp: Annotated[int, option("Tensor-parallel ranks.")] = 1,
    pp: Annotated[int, option("Pipeline stages.")] = 1,
    dp: Annotated[int, option("Replicas.")] = 1,
    ep: Annotated[int, option("Expert-parallel ranks; divides tp x dp.")] = 1,
    dtype: DtypeOption = None,
    weights_dtype: WeightsOption = None,
    kv_dtype: KvOption = None,
    stack: Annotated[str, option("The server.", "vllm|trtllm|sglang")] = "vllm",
    token_budget: Annotated[
        int | None, option("Most tokens in a step.  [default: the stack's]")
    ] = None,
    max_running: Annotated[
        int | None, option("Most requests in a step.  [default: the stack's]")
    ] = None,
    draft_tokens: Annotated[int, option("Speculative decoding: tokens drafted a step.")] = 0,
    acceptance: Annotated[
        float, option("The probability that a drafted token is kept.")
    ] = _ACCEPTANCE,
    prefill_replicas: Annotated[int, option("Separate replicas that only run prefill.")] = 0,
    prefill_tp: Annotated[
        int | None, option("GPUs in each prefill replica.  [default: tp]")
    ] = None,
    cuda_graph: Annotated[
        bool, typer.Option("--cuda-graph/--no-cuda-graph", help="Launch kernels from CUDA graphs.")
    ] = True,
    ttft: Annotated[
        str | None, option("The goodput's limit on the time to first token, such as 500ms.")
    ] = None,
    tpot: Annotated[
        str | None, option("The goodput's limit on the time per output token, such as 30ms.")
    ] = None,
    plot: Annotated[Path | None, option("Draw latency against throughput.", "FILE")] = None,
    hardware: HardwareOption = "h100",
    settings: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Simulate a server request by request: latencies, throughput and power."""
    options = {name: value for name, value in locals().items() if name not in _NOT_FOR_SERVE}
    from diffperf.fit.domain import trust_in_step
    from diffperf.report.figures import check_figure_path, save_figure
    from diffperf.serving.traffic import serve
    from diffperf.simulation import simulate

    if plot:
        check_figure_path(plot)
    if requests is not None and requests.strip().lstrip("-").isdigit():
        options["requests"] = int(requests)
    step = serve(model, **options)
    if not draft_tokens:
        warn_of_unused({"--acceptance": acceptance != _ACCEPTANCE}, "without --draft-tokens")
    if not prefill_replicas:
        warn_of_unused({"--prefill-tp": prefill_tp}, "without --prefill-replicas")
    hw = open_hardware(hardware, settings)
    result: Any = simulate(hw, step)
    require_finite([result.time, result.energy], hw)
    low, high, outside = trust_in_step(hw, step)
    report = {"model": model, "hardware": hw.name, "stack": step.stack, "gpus": int(step.gpus)}
    report |= _figures(result) | {"outside": outside}
    report |= {
        "low_tpot_s": report["tpot_s"] * math.exp(low),
        "high_tpot_s": report["tpot_s"] * math.exp(high),
    }
    if report["overloaded"] and not rate:
        _warn(
            f"overload: the requests arrive faster than the {report['most_rate']:.3g} a second "
            "that this server keeps up with, so a longer list would wait longer; add replicas"
        )
    elif report["overloaded"]:
        report |= {key: None for key in report if key.startswith(("ttft", "tpot", "low", "high"))}
        _warn(
            f"overload: {rate:g} requests a second are more than the {report['most_rate']:.3g} "
            "that this server keeps up with, so its queue grows without limit; add replicas"
        )
    elif concurrency and not result.fits:
        _warn(
            f"the cache has room for only {float(result.sequences):.0f} requests on a replica, so "
            "the others wait; raise --tp, or use --kv-dtype fp8"
        )
    if plot:
        from diffperf.report.serving import plot_latencies

        save_figure(plot_latencies(hw, step, report), plot)
    if as_json:
        print_json(report)
    else:
        _print(report, limited=bool(ttft or tpot))


def _warn(message: str) -> None:
    warnings.warn(message, DiffperfWarning, stacklevel=1)


def _figures(result: Any) -> dict[str, Any]:
    times = (name + suffix for name in _LATENCIES for suffix in _STATISTICS)
    others = ("tokens_per_second", "goodput", "running", "preemptions", "most_rate", "mfu")
    return {
        **{f"{name}_s": float(getattr(result, name)) for name in times},
        **{name: float(getattr(result, name)) for name in others},
        "overloaded": bool(result.overloaded),
        "power_w": float(result.power),
        "bottleneck": result.bottleneck,
        "weights_bytes": round(float(result.memory["weights"])),
    }


def _print(report: dict[str, Any], limited: bool) -> None:
    def seconds(key: str) -> str:
        return "overload" if report[key] is None else format_quantity(report[key], "s")

    rows = [
        (label, *(seconds(f"{name}{suffix}_s") for suffix in _STATISTICS))
        for name, label in _LATENCIES.items()
    ]
    others = {
        "  its 90% interval": report["tpot_s"]
        and f"{seconds('low_tpot_s')} to {seconds('high_tpot_s')}",
        "output tokens/s": f"{report['tokens_per_second']:,.0f}",
        "  within the limits": limited and f"{report['goodput']:,.0f}",
        "most requests/s": math.isfinite(report["most_rate"]) and f"{report['most_rate']:.3g}",
        "running on a replica": f"{report['running']:.1f}",
        "preemptions": report["preemptions"] and f"{report['preemptions']:,.0f}",
        "power per GPU": format_quantity(report["power_w"], "W"),
        "bottleneck": report["bottleneck"],
    }
    rows += [(label, text, "", "") for label, text in others.items() if text]
    title = f"{report['model']} on {report['gpus']:,} x {report['hardware']}, {report['stack']}"
    print_table(("", "Mean", "Median", "99th percentile"), rows, title)
