"""A server's latencies against its throughput, as its load rises."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from diffperf.hardware.model import Hardware
from diffperf.models.step import Step
from diffperf.report.figures import new_figure
from diffperf.serving.server import Server, SteadyState

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = {"ttft_s": "Mean time to first token (ms)", "tpot_s": "Mean time per output token (ms)"}
_MOST_CLIENTS = 2048
"""On one replica."""
_LEAST_LOADS = 3
_LEAST_GAIN = 1.02
"""The server is saturated when twice the clients raise its throughput by no more than this."""


def _rising_loads(hw: Hardware, step: Step) -> dict[int, SteadyState]:
    """Closed loops by their clients, which double until the server is saturated."""
    server, replicas = Server(step.replace(trace=None), hw), int(step.dp)
    states: dict[int, SteadyState] = {}
    clients, previous = replicas, 0.0
    while clients <= _MOST_CLIENTS * replicas:
        states[clients] = server.closed_loop(clients)
        throughput = states[clients].tokens_per_second
        if len(states) >= _LEAST_LOADS and not throughput > _LEAST_GAIN * previous:
            break
        clients, previous = 2 * clients, throughput
    return states


def plot_latencies(hw: Hardware, step: Step, run: Mapping[str, Any]) -> "Figure":
    """Closed loops with more and more clients, and the `run` that was asked about."""
    points = [
        (clients, state.ttft, state.tpot, state.tokens_per_second)
        for clients, state in _rising_loads(hw, step).items()
    ]
    clients, *latencies, tokens = np.transpose(points)
    figure, panels = new_figure(1, 2)
    for panel, (name, label), times in zip(panels, _PANELS.items(), latencies, strict=True):
        panel.plot(tokens, 1e3 * times, "o-", label="closed loop, by clients")
        for count, *point in zip(clients, tokens, 1e3 * times, strict=True):
            panel.annotate(
                f"{count:.0f}", point, (-4, 6), textcoords="offset points", ha="right", size=8
            )
        if run[name] is not None:
            panel.plot(
                run["tokens_per_second"], 1e3 * run[name], "*", markersize=14, label="this run"
            )
        panel.set(xlabel="Output tokens a second", ylabel=label, yscale="log")
    panels[0].legend()
    return figure
