"""A plan's layouts as rows of text."""

from collections.abc import Mapping, Sequence
from typing import Any

from diffperf.units import format_quantity

_HEADERS = {
    "time_s": "step",
    "memory_bytes": "memory",
    "ttft_s": "first token",
    "tpot_s": "per token",
    "tokens_per_second_per_gpu": "tokens/s a GPU",
    "dollars_per_million_tokens": "$ a million",
}
_HIDDEN = ("stack", "command", "gpus", "disaggregated", "tokens_per_second")


def layout_table(layouts: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """A header and rows, without the choices that no layout uses."""
    keys = [key for key in layouts[0] if key not in _HIDDEN and any(x[key] for x in layouts)]
    header = [_HEADERS.get(key, key.replace("_", " ")) for key in keys]
    return header, [[_cell(key, layout[key]) for key in keys] for layout in layouts]


def _cell(key: str, value: Any) -> str:
    if key.endswith(("_s", "_bytes")):
        return format_quantity(value, "s" if key.endswith("_s") else "B")
    if key == "mfu":
        return f"{value:.1%}"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:,.2f}"
    return str(value)
