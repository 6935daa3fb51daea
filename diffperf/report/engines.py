"""A picture of one SM's engines over time."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from diffperf.hardware.model import Hardware
from diffperf.kernels.base import Kernel
from diffperf.report.figures import new_figure
from diffperf.report.inside import Event, Inside, look_inside
from diffperf.units import format_quantity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLOSE_STEPS = 4
"""The steps of the loop in the close-up."""
_SHOWN_WAVES = 3


def plot_engines(kernel: Kernel, hardware: Hardware) -> "Figure":
    """Draw which slot holds each engine of the busiest SM: its first waves, and a few steps."""
    inside = look_inside(hardware, kernel)
    events = [x for x in inside.events if x.released > x.start and x.wave < _SHOWN_WAVES]
    engines = list(dict.fromkeys(event.slot.engine for event in events))
    figure, (whole, close) = new_figure(2, size=(10, 1.2 + 0.35 * len(engines)))
    first, last = _middle_steps(inside)
    _draw(whole, events, engines, outlined=False)
    _draw(close, events, engines, outlined=True)
    whole.axvspan(first, last, color="black", alpha=0.12, linewidth=0)
    whole.set_xlim(left=0)
    whole.set_title("From the launch of the first block", loc="left", fontsize="medium")
    close.set(xlim=(first, last), xlabel="Cycles")
    figure.supxlabel(inside.caption, fontsize="small")
    close.set_title("The shaded steps, close up", loc="left", fontsize="medium")
    labels = list(dict.fromkeys(event.slot.name for event in events))
    legend = figure.legend(whole.collections, labels, loc="outside right center", frameon=False)
    time, bottleneck = format_quantity(float(inside.result.time), "s"), inside.result.bottleneck
    title = figure.suptitle(f"{inside.title}: {time}, mostly {bottleneck}")
    for text in (title, *legend.get_texts()):
        text.set_parse_math(False)
    return figure


def _middle_steps(inside: Inside) -> tuple[float, float]:
    """The cycles of a few steps halfway through the first wave."""
    ends = {x.step: x.end for x in inside.events if x.wave == 0 and x.step is not None}
    if len(ends) <= _CLOSE_STEPS:
        return 0.0, max(1.0, *(x.end for x in inside.events if x.wave == 0))
    first = (len(ends) - _CLOSE_STEPS) // 2
    return ends[first], max(ends[first + _CLOSE_STEPS], ends[first] + 1)


def _draw(panel: Any, events: list[Event], engines: list[str], outlined: bool) -> None:
    spans = defaultdict(list)
    for event in events:
        spans[event.slot].append((event.start, event.released - event.start))
    for number, (slot, held) in enumerate(spans.items()):
        row = (engines.index(slot.engine) - 0.4, 0.8)
        style = {"edgecolor": "white", "linewidth": 0.8 * outlined}
        hatch = "//" * (number // 10)  # Matplotlib's colours repeat after ten.
        panel.broken_barh(held, row, facecolor=f"C{number}", hatch=hatch, **style)
    panel.set(yticks=range(len(engines)), yticklabels=engines, ylim=(len(engines) - 0.5, -0.5))
