"""`diffperf plan`: the best layouts of a model on some GPUs."""

import math
from collections.abc import Container
from typing import Annotated, Any

import typer

from diffperf.cli.common import (
    HardwareOption,
    JsonFlag,
    SetOption,
    note,
    open_hardware,
    print_json,
    print_table,
    say,
)
from diffperf.cli.options import DtypeOption, KvOption, ModelArgument, WeightsOption, option
from diffperf.cli.studies import ReportOption
from diffperf.errors import InputError
from diffperf.files import check_outputs
from diffperf.report.layouts import layout_table

_PHASE_OPTIONS = {
    "train": "batch context cp microbatch interleave recompute sharding",
    "serve": "input_tokens output_tokens ttft tpot price concurrency disaggregated weights_dtype "
    "kv_dtype length_spread prefix_tokens draft_tokens",
}
"""The options that only one phase takes."""
_NOT_FOR_SEARCH = ("model", "phase", "report", "hardware", "settings", "as_json")
"""The command's other arguments go to `search_layouts` under their own names."""
_SHOWN_ROWS = 20


def _searched(text: str) -> Any:
    return option(f"{text}  [default: searched]")


def command(
    model: ModelArgument,
    gpus: Annotated[int, option("The GPUs to use.")],
    phase: Annotated[str, option("What to plan.", "serve|train")] = "serve",
    input_tokens: Annotated[int | None, option("Serve: mean tokens in a prompt.")] = None,
    output_tokens: Annotated[int | None, option("Serve: mean tokens in an answer.")] = None,
    ttft: Annotated[
        str | None, option("Serve: limit on the mean time to first token, such as 500ms.")
    ] = None,
    tpot: Annotated[
        str | None, option("Serve: limit on the mean time per output token, such as 30ms.")
    ] = None,
    price: Annotated[float | None, option("Serve: dollars a GPU-hour.")] = None,
    length_spread: Annotated[
        float | None, option("Serve: lengths are within this share of their mean.  [default: 0.2]")
    ] = None,
    prefix_tokens: Annotated[
        int | None, option("Serve: tokens of each prompt in the prefix cache.")
    ] = None,
    draft_tokens: Annotated[
        int | None, option("Serve: tokens drafted a step in speculative decoding.")
    ] = None,
    batch: Annotated[int | None, option("Train: the global batch.")] = None,
    context: Annotated[int | None, option("Train: the sequence length.")] = None,
    stack: Annotated[
        str | None, option("The server or trainer.  [default: vllm, megatron]")
    ] = None,
    dtype: DtypeOption = None,
    weights_dtype: WeightsOption = None,
    kv_dtype: KvOption = None,
    tp: Annotated[int | None, _searched("Tensor-parallel ranks.")] = None,
    pp: Annotated[int | None, _searched("Pipeline stages.")] = None,
    dp: Annotated[int | None, _searched("Replicas.")] = None,
    ep: Annotated[int | None, _searched("Expert-parallel ranks.")] = None,
    cp: Annotated[int | None, _searched("Train: context-parallel ranks.")] = None,
    microbatch: Annotated[int | None, _searched("Train: sequences in one pass.")] = None,
    interleave: Annotated[int | None, _searched("Train: chunks of layers on each stage.")] = None,
    recompute: Annotated[str | None, _searched("Train: none, selective or full.")] = None,
    sharding: Annotated[
        str | None, _searched("Train: none, optimizer, gradients, full or hybrid.")
    ] = None,
    concurrency: Annotated[
        int | None, _searched("Serve: concurrent clients, over all replicas.")
    ] = None,
    disaggregated: Annotated[
        bool | None,
        typer.Option("--disaggregated/--aggregated", help="Serve: run prefill on its own GPUs."),
    ] = None,
    report: ReportOption = None,
    hardware: HardwareOption = "h100",
    settings: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Search the layouts for serving within latency limits, or for training."""
    options = {k: x for k, x in locals().items() if k not in _NOT_FOR_SEARCH and x is not None}
    from diffperf.models.transformer import canonical
    from diffperf.plans import search_layouts

    _refuse_other_phases(canonical(phase), options)
    check_outputs(report)
    hw = open_hardware(hardware, settings)
    flags = ["--hardware", hardware, *(word for x in settings or () for word in ("--set", x))]
    found = search_layouts(model, phase, hw, flags, **options)
    if report:
        from diffperf.report.explorer.plan import plan_page

        plan_page(found).write(report)
        note(f"Wrote {report}")
    if as_json:
        about = {"model": model, "hardware": hw.name, "phase": canonical(phase), "gpus": gpus}
        print_json(about | {"best": found.best, "front": found.front})
        return
    stride = math.ceil(len(found.front) / _SHOWN_ROWS)
    print_table(
        *layout_table(found.front[::stride]),
        f"{model} on {gpus:,} x {hw.name}, {found.best['stack']}: the front, the best first",
    )
    say(f"\n{found.best['command']}")


def _refuse_other_phases(phase: str, given: Container[str]) -> None:
    if phase not in _PHASE_OPTIONS:
        return  # The search refuses the phase itself.
    for other, names in _PHASE_OPTIONS.items():
        for name in names.split():
            if other != phase and name in given:
                raise InputError(f"--{name.replace('_', '-')} is for --phase {other}; drop it")
