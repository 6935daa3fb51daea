"""`diffperf hardware`: list the catalogue, or show one GPU."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffperf.cli.common import (
    JsonFlag,
    SetOption,
    apply_settings,
    note,
    print_json,
    print_table,
    say,
)
from diffperf.errors import InputError
from diffperf.units import format_quantity

if TYPE_CHECKING:
    from diffperf.hardware.model import Hardware

_LISTED = {
    "sm.count": "SMs",
    "dram.capacity": "Memory",
    "dram.bandwidth": "Bandwidth",
    "power.tdp": "TDP",
}
"""The parameters in the list of the catalogue, with their headings."""


def command(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME|FILE]", help="The GPU to show.")
    ] = None,
    hardware: Annotated[str | None, typer.Option("--hardware", hidden=True)] = None,
    settings: SetOption = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Show the fitted parameters too.")
    ] = False,
    out: Annotated[Path | None, typer.Option(help="Write it as a hardware file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the catalogue, or show one GPU with its sources and its fit."""
    from diffperf.hardware.files import CATALOGUE, load_hardware, save_hardware

    if not (name := name or hardware):
        if settings or out:
            raise InputError("name the GPU to change or write, as in `diffperf hardware h100`")
        _list([load_hardware(entry) for entry in CATALOGUE], as_json)
        return
    gpu = apply_settings(load_hardware(name), settings)
    if out:
        save_hardware(gpu, out)
        note(f"Wrote {out}")
    if as_json:
        print_json(_summary(gpu) | {"parameters": _parameters(gpu)})
    else:
        _show(gpu, everything)


@functools.cache
def _silicon() -> Callable[["Hardware"], dict[str, Any]]:
    """A GPU's area and cost, compiled once for the whole catalogue."""
    from diffperf.hardware.area import MM2, area
    from diffperf.hardware.cost import cost
    from diffperf.sim.compiling import quick_jit

    def figures(gpu: "Hardware") -> dict[str, Any]:
        silicon, dollars = area(gpu), cost(gpu)
        return {
            "area_mm2": silicon.total / MM2,
            "shoreline_fraction": silicon.shoreline,
            "cost_usd": dollars.total,
            "cost_parts_usd": dollars.parts,
        }

    return quick_jit(figures, runs_once=True)


def _summary(gpu: "Hardware") -> dict[str, Any]:
    from diffperf.dtypes import DTYPES

    origin = gpu.origin
    families = origin.fit.families if origin.fit else {}
    return {
        "name": origin.name,
        "description": origin.description,
        "sources": origin.sources,
        "status": origin.status(),
        "peaks": {
            dtype: float(gpu.peak(dtype))
            for dtype in DTYPES
            if not gpu.lacks(dtype) and dtype != "fp8_block"  # Its peak is fp8's.
        },
        **{path: float(gpu.get(path)) for path in _LISTED},
        **_silicon()(gpu),
        "fit": {
            family: fit.model_dump(include={"gpu", "stack", "data_sha256", "seed", "held_out"})
            for family, fit in families.items()
        },
    }


def _parameters(gpu: "Hardware") -> dict[str, dict[str, Any]]:
    from diffperf.hardware.model import PARAMETERS

    estimates = gpu.origin.fit.parameters if gpu.origin.fit else {}
    return {
        path: {
            "value": float(gpu.get(path)),
            "unit": spec.unit,
            "meaning": spec.meaning,
            "source": spec.source,
            "fitted": spec.fitted,
            "scope": spec.scope,
            "retired": bool(spec.retired),
        }
        | (estimates[path].model_dump() if path in estimates else {})
        for path, spec in PARAMETERS.items()
    }


def _list(gpus: list["Hardware"], as_json: bool) -> None:
    from diffperf.hardware.model import PARAMETERS

    summaries = [_summary(gpu) for gpu in gpus]
    if as_json:
        print_json({"hardware": summaries})
        return
    rows = [
        [
            summary["name"],
            format_quantity(summary["peaks"]["fp16"], "FLOP/s"),
            *(format_quantity(summary[path], PARAMETERS[path].unit) for path in _LISTED),
            f"${summary['cost_usd']:,.0f}",
            summary["status"],
        ]
        for summary in summaries
    ]
    print_table(["Name", "Dense fp16", *_LISTED.values(), "Cost to make", "Fit"], rows)


def _show(gpu: "Hardware", everything: bool) -> None:
    summary = _summary(gpu)
    say(" - ".join(filter(None, (gpu.name, summary["description"], summary["status"]))))
    peaks = (
        f"{dtype} {format_quantity(peak, 'FLOP/s')}" for dtype, peak in summary["peaks"].items()
    )
    say(f"Dense peaks: {', '.join(peaks)}")
    say(
        f"Modelled area: {summary['area_mm2']:.0f} mm2, "
        f"with {summary['shoreline_fraction']:.0%} of the usable die edge taken"
    )
    parts = ", ".join(f"{name} ${x:,.0f}" for name, x in summary["cost_parts_usd"].items())
    say(f"Estimated cost to make: ${summary['cost_usd']:,.0f} ({parts})\n")
    rows = []
    for path, entry in _parameters(gpu).items():
        if (everything or not entry["fitted"]) and not entry["retired"]:
            shown = [
                format_quantity(entry[key], entry["unit"])
                for key in ("value", "low", "high")
                if key in entry
            ]
            interval = f" ({shown[1]} to {shown[2]})" if len(shown) > 1 else ""
            source = f" [{entry['source']}]" if entry["fitted"] else ""
            rows.append([path, shown[0] + interval, entry["scope"], entry["meaning"] + source])
    print_table(
        ["Parameter", "Value (90% interval)" if everything else "Value", "Scope", "Meaning"], rows
    )
    fits = [
        [
            family,
            fit["gpu"],
            fit["stack"],
            f"{fit['held_out']['mape']:.1%}" if fit["held_out"] else "-",
        ]
        for family, fit in summary["fit"].items()
    ]
    if fits:
        say()
        print_table(["Family", "Fitted on", "Stack", "Held-out error there"], fits)
    if summary["sources"]:
        say("\nSources:\n" + "\n".join(f"  {source}" for source in summary["sources"]))
