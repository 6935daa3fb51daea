"""Figures of the closed forms: the roofline, and the phase diagram of specialisation."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from diffperf.analytic import amdahl
from diffperf.analytic.roofline import roofline
from diffperf.checks import checked
from diffperf.errors import InputError
from diffperf.files import PathLike
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import Hardware
from diffperf.report.figures import new_figure
from diffperf.simulation import simulate
from diffperf.workload import Workload

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TERA = 1e12
_SIZE = (6.4, 4.4)
_GRID = 241
"""Points along each side of the phase diagram."""
_LEAST_TOP_RATIO = 100
"""Its axis of `R` reaches at least this high."""
_ALLOCATIONS = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1)
"""The levels of its shading."""
_SPEEDUPS = (1.05, 1.25, 1.5, 2, 4, 10)
"""The levels of its contour lines."""


def _literal(text: str) -> str:
    """A user's text, kept from being read as TeX."""
    return str(text).replace("$", r"\$")


def plot_roofline(workload: Workload, *hardware: Hardware | PathLike) -> "Figure":
    """Each GPU's roof, with the simulated rate of the workload (or an array of them) under it."""
    gpus = [load_hardware(gpu) for gpu in hardware or ("h100",)]
    if any(np.ndim(leaf) for leaf in jax.tree.leaves(gpus)):
        raise InputError("a roofline is drawn for single designs; pass each as its own argument")
    roofs = [jax.device_get(roofline(gpu, workload)) for gpu in gpus]
    shown = np.ravel(roofs[0].flops) >= 1
    if not shown.any():
        raise InputError("the workload has no FLOPs, so it has no place on a roofline")
    intensity = np.ravel(roofs[0].intensity)[shown]
    marks = np.concatenate([intensity, *(np.ravel(roof.ridge) for roof in roofs)])
    span = marks.min() / 10, marks.max() * 10

    figure, (panel,) = new_figure(size=_SIZE)
    for number, (gpu, roof) in enumerate(zip(gpus, roofs, strict=True)):
        colour, bandwidth = f"C{number}", float(gpu.dram.bandwidth)
        # One roof for each precision. Rounding merges peaks that differ only by float error.
        for peak in np.unique([float(f"{x:.3g}") for x in np.ravel(roof.peak)[shown]]):
            corners = np.array([span[0], peak / bandwidth, span[1]])
            panel.loglog(corners, np.minimum(peak, corners * bandwidth) / _TERA, color=colour)
        rate = np.ravel(roof.flops / simulate(gpu, workload).time)[shown]
        panel.loglog(intensity, rate / _TERA, "o", color=colour, label=_literal(gpu.name))
    panel.set(xlabel="FLOPs for each byte of inputs and outputs", ylabel="TFLOP/s", xlim=span)
    panel.set_title("Datasheet roofs (lines) and simulated rates (points)")
    panel.legend(loc="lower right")
    return figure


def plot_phase_diagram(points: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None) -> "Figure":
    """The optimal allocation over `S` and `R`, with named `(S, R)` points marked."""
    pairs = checked(dict[Any, tuple[float, float]], points or {}, "points", "(S, R) pairs by name")
    marks = {name: np.array(point) for name, point in pairs.items()}
    ratios = [ratio for _, ratio in marks.values()]
    low = min([1, *(ratio / 1.2 for ratio in ratios if ratio < 1)])
    high = max([_LEAST_TOP_RATIO, *(2 * ratio for ratio in ratios)])
    figure, (panel,) = new_figure(size=_SIZE)
    _draw_phases(figure, panel, np.geomspace(low, high, _GRID))
    for name, (fraction, ratio) in marks.items():
        panel.plot(fraction, ratio, "o", color="C3", markeredgecolor="white", clip_on=False)
        side = -1 if fraction > 0.5 else 1
        panel.annotate(
            _literal(name),
            (fraction, ratio),
            (7 * side, 5),
            textcoords="offset points",
            ha="right" if side < 0 else "left",
            bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1},
        )
    return figure


def _draw_phases(figure: "Figure", panel: "Axes", ratio: np.ndarray) -> None:
    from matplotlib import colormaps

    fraction = np.linspace(0, 1, _GRID)
    allocation, speedup = (
        np.asarray(jax.jit(law)(fraction, ratio[:, None]))
        for law in (amdahl.optimal_allocation, amdahl.optimal_speedup)
    )
    shades = colormaps["Blues"](np.linspace(0.05, 0.9, len(_ALLOCATIONS) - 1))
    filled = panel.contourf(fraction, ratio, allocation, _ALLOCATIONS, colors=shades)
    figure.colorbar(filled, label="Optimal share x* for specialised hardware")
    threshold = np.clip(1 - 1 / ratio, 0, 1)
    panel.fill_betweenx(ratio, threshold, 1, color="0.85", zorder=2)
    panel.plot(threshold, ratio, color="black", label="Threshold S = 1 - 1/R")
    panel.set(xlabel="Value-scalable fraction S", ylabel="Efficiency ratio R", yscale="log")
    lines = panel.contour(fraction, ratio, speedup, _SPEEDUPS, colors="C1", linewidths=0.9)
    panel.clabel(lines, fmt="%gx", fontsize=8)
    panel.plot([], [], color="C1", linewidth=0.9, label="Speedup at x*")
    panel.legend(loc="lower right", title="Grey: specialise nothing")
    panel.set(xlim=(0, 1), ylim=(ratio[0], ratio[-1]), title="When specialisation pays")
