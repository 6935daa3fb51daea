"""`diffperf llm`: one step of a transformer."""

import math
import warnings
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffperf.cli.common import (
    HardwareOption,
    JsonFlag,
    SetOption,
    open_hardware,
    print_json,
    print_table,
    require_finite,
    say,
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
from diffperf.files import check_writable
from diffperf.units import format_quantity

if TYPE_CHECKING:
    from diffperf.hardware.model import Hardware
    from diffperf.models.step import Step

_PARTS = {
    "compute": "compute",
    "exposed_communication": "exposed communication",
    "bubble": "pipeline bubble",
    "host": "waiting for the host",
    "hidden_communication": "hidden communication",
}
_OUTPUT_TOKENS = 256
_SHOWN_OPS = 12
_LEAST_PART = 1e-4
"""A part that takes a smaller share of the step is not printed."""
_TIME_LABELS = {
    "prefill": "prefill",
    "decode": "decode step",
    "train": "optimiser step",
    "serve": "time per output token",
}


def command(
    config: ModelArgument,
    phase: Annotated[str, option("What to time.", "prefill|decode|train|serve")] = "decode",
    batch: Annotated[int, option("Sequences on each replica; train: the global batch.")] = 1,
    context: Annotated[int, option("Prompt, KV or training sequence length.")] = 2048,
    tp: Annotated[int, option("Tensor-parallel ranks.")] = 1,
    pp: Annotated[int, option("Pipeline stages.")] = 1,
    dp: Annotated[int, option("Data-parallel replicas.")] = 1,
    ep: Annotated[int, option("Expert-parallel ranks; divides tp x dp x cp.")] = 1,
    cp: Annotated[int, option("Train: context-parallel ranks.")] = 1,
    dtype: DtypeOption = None,
    weights_dtype: WeightsOption = None,
    kv_dtype: KvOption = None,
    microbatch: Annotated[
        int | None, option("Sequences in one pass.  [default: train 1, otherwise the batch]")
    ] = None,
    recompute: Annotated[bool, option("Train: recompute each layer's activations.")] = False,
    selective: Annotated[bool, option("Train: recompute only what is cheap.")] = False,
    sharding: Annotated[
        str,
        option("Train: what is sharded over the replicas.", "none|optimizer|gradients|full|hybrid"),
    ] = "optimizer",
    shard_size: Annotated[int, option("Train: replicas in a group of hybrid sharding.")] = 8,
    interleave: Annotated[int, option("Train: chunks of layers on each stage.")] = 1,
    overlap: Annotated[bool, option("Train: run collectives beside kernels.")] = True,
    output_tokens: Annotated[
        int, option("Serve: tokens that each request generates.")
    ] = _OUTPUT_TOKENS,
    stack: Annotated[
        str | None,
        option(
            "Serve: vllm (the default), trtllm or sglang. Train: megatron, torchtitan (the "
            "default where gradients are sharded), foundry or nanotron."
        ),
    ] = None,
    skew: Annotated[
        float | None, option("Power-law exponent of the experts' load.  [default: random routing]")
    ] = None,
    cuda_graph: Annotated[
        bool | None,
        typer.Option(
            "--cuda-graph/--no-cuda-graph",
            help="Launch kernels from a CUDA graph.  [default: on, except in training]",
        ),
    ] = None,
    all_reduce: Annotated[
        str, option("Inference: the all-reduce kernels.", "custom|nccl")
    ] = "custom",
    trace: Annotated[str | None, option("Write a Chrome trace for Perfetto.", "FILE")] = None,
    hardware: HardwareOption = "h100",
    settings: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Simulate prefill, decode, serving or training of a transformer on a cluster."""
    if trace is not None:
        check_writable(trace)
    from diffperf.models.transformer import llm
    from diffperf.report.chrome import save_trace
    from diffperf.simulation import simulate

    step = llm(
        config,
        phase,
        batch=batch,
        context=context,
        tp=tp,
        pp=pp,
        dp=dp,
        ep=ep,
        cp=cp,
        dtype=dtype,
        weights_dtype=weights_dtype,
        kv_dtype=kv_dtype,
        microbatch=microbatch,
        recompute="selective" if selective else recompute,
        shard_size=shard_size,
        sharding=sharding,
        interleave=interleave,
        overlap=overlap,
        output_tokens=output_tokens,
        stack=stack,
        skew=skew,
        cuda_graph=cuda_graph,
        all_reduce=all_reduce,
    )
    infers = step.phase != "train"
    unused = {
        "--recompute": infers and recompute,
        "--selective": infers and selective,
        "--sharding": infers and sharding != "optimizer",
        "--no-overlap": infers and not overlap,
        "--stack": step.phase in ("prefill", "decode") and stack,
        "--kv-dtype": not infers and kv_dtype,
        "--output-tokens": step.phase != "serve" and output_tokens != _OUTPUT_TOKENS,
    }
    warn_of_unused(unused, f"with --phase {step.phase}")
    hw = open_hardware(hardware, settings)
    result: Any = simulate(hw, step)
    require_finite([result.time, result.energy], hw)
    if trace is not None:
        save_trace(result, trace)
    report = _report(config, hw, step, vars(result))
    if not report["fits"]:
        warnings.warn(_does_not_fit(report), DiffperfWarning, stacklevel=1)
    if as_json:
        print_json(report)
    else:
        _print(report)


def _report(config: str, hw: "Hardware", step: "Step", totals: dict[str, Any]) -> dict[str, Any]:
    from diffperf.fit.domain import trust_in_step
    from diffperf.models.tally import tally

    low, high, outside = trust_in_step(hw, step)
    memory = {part: round(float(size)) for part, size in totals["memory"].items()}
    return {
        "model": config,
        "hardware": hw.name,
        "phase": step.phase,
        "stack": step.stack,
        "gpus": int(step.tp) * int(step.pp) * int(step.dp) * int(step.cp),
        **{f"{part}_s": float(totals[part]) for part in ("time", *_PARTS)},
        "low_s": float(totals["time"]) * math.exp(low),
        "high_s": float(totals["time"]) * math.exp(high),
        "outside": outside,
        "bottleneck": max(totals["stalls"], key=lambda cause: float(totals["stalls"][cause])),
        **{name: float(totals[name]) for name in ("tokens_per_second", "mfu", "sequences")},
        **({"ttft_s": float(totals["ttft"])} if step.phase == "serve" else {}),
        "energy_j": float(totals["energy"]),
        "parameters": step.parameters,
        "kv_cache_bytes": memory["kv_cache"],
        "memory_bytes": sum(memory.values()),
        "memory": memory,
        "reserve_bytes": round(float(totals["reserve_bytes"])),
        "capacity_bytes": round(float(hw.dram.capacity)),
        "fits": bool(totals["fits"]),
        "ops": [
            {"name": op.name, "stream": op.stream, "runs": op.runs, "time_s": op.seconds}
            for op in tally(totals["schedule"])
        ],
    }


def _bytes(count: float) -> str:
    return format_quantity(count, "B")


def _does_not_fit(report: dict[str, Any]) -> str:
    largest = max(report["memory"], key=report["memory"].get)
    if report["phase"] != "train":
        remedy = "use a narrower --dtype" if largest == "weights" else "lower --batch or --context"
    elif largest == "activations":
        remedy = "use --recompute or a smaller --microbatch"
    else:
        remedy = "use --sharding full over more --dp replicas"
    if report["phase"] == "serve":
        return (
            f"the cache of the whole batch does not fit: at most {report['sequences']:.0f} "
            f"requests run at once, and the others wait; raise --tp or --pp, or {remedy}"
        )
    needed = report["memory_bytes"] + report["reserve_bytes"]
    return (
        f"the model does not fit: each GPU needs {_bytes(needed)} and has "
        f"{_bytes(report['capacity_bytes'])}; raise --tp or --pp, or {remedy}"
    )


def _print(report: dict[str, Any]) -> None:
    time, used = report["time_s"], report["memory_bytes"]
    low, high = (format_quantity(report[f"{end}_s"], "s") for end in ("low", "high"))
    rows = [
        (_TIME_LABELS[report["phase"]], format_quantity(time, "s"), f"90% interval {low} to {high}")
    ]
    for part, label in _PARTS.items():
        if (seconds := report[f"{part}_s"]) > time * _LEAST_PART:
            rows.append((f"  {label}", format_quantity(seconds, "s"), f"{seconds / time:.1%}"))
    verdict = "fits in" if report["fits"] else "does not fit in"
    rows += [
        ("tokens/s", f"{report['tokens_per_second']:,.0f}", ""),
        ("MFU", f"{report['mfu']:.1%}", ""),
        ("bottleneck", report["bottleneck"], ""),
        ("power per GPU", format_quantity(report["energy_j"] / time, "W"), ""),
        ("memory per GPU", _bytes(used), f"{verdict} {_bytes(report['capacity_bytes'])}"),
    ]
    rows += [
        (f"  {part.replace('kv_', 'KV ')}", _bytes(size), f"{size / used:.1%}")
        for part, size in report["memory"].items()
        if size
    ]
    if report["reserve_bytes"]:
        rows.append(("allocator's reserve", _bytes(report["reserve_bytes"]), ""))
    title = (
        f"{report['model']} ({report['parameters'] / 1e9:.2f} B parameters) on "
        f"{report['gpus']:,} x {report['hardware']}"
    )
    if report["stack"]:
        title += f", {report['stack']}"
    print_table(("", "", ""), rows, title)
    ops = [
        (
            x["name"],
            x["stream"],
            f"{x['runs']:,.0f}",
            format_quantity(x["time_s"], "s"),
            f"{x['time_s'] / time:.1%}",
        )
        for x in report["ops"][:_SHOWN_OPS]
    ]
    say()
    print_table(("Longest ops", "Stream", "Runs", "Time", "Share"), ops)
