"""Carry kernels from their top clocks to lower ones, and fit each card's voltage curve.

    python -m calibration.clocks TABLE

It writes calibration/reports/clocks.md. V100's values belong, rounded, in its catalogue entry.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import least_squares

from calibration.reporting import markdown, percent, write_report
from diffperf.fit.metrics import held_out
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import Hardware
from diffperf.measurements.readers import read_table
from diffperf.measurements.table import Table
from diffperf.simulation import simulate

_GTX_980 = {
    "sm.count": 16,
    "sm.clock": "1216 MHz",
    "sm.fp32_rate": 256,
    "sm.fp64_rate": 8,
    "sm.sfu_rate": 32,
    "l2.capacity": "2 MiB",
    "l2.bandwidth": 400,
    "dram.bandwidth": "224 GB/s",
    "dram.clock": "3505 MHz",
    "power.reference_clock": "1216 MHz",
}
CARDS: dict[str, dict[str, Any]] = {"v100": {}, "gtx980": _GTX_980}
"""What differs from the catalogue's V100. GTX 980's L2 bandwidth is an estimate."""
_CURVE = {
    "power.idle": (5, 150),
    "power.idle_share": (0.002, 1),
    "power.voltage_exponent": (0.3, 4),
    "power.voltage_floor": (0.3, 1),
    "power.vector_energy": (1e-12, 1e-10),
    "power.dram_energy": (2e-11, 1e-9),
}
"""The parameters that are fitted, with their bounds."""
_ABSOLUTE = 0.3
"""The weight of a row's error in watts. Its error relative to the top clocks has weight 1."""


class Runs(NamedTuple):
    """One card's rows, and for each the row of the same kernel at the top clocks."""

    table: Table
    top: np.ndarray

    @classmethod
    def of(cls, table: Table) -> "Runs":
        order = np.lexsort((table.numbers("memory_mhz"), table.numbers("sm_clock_mhz")))
        kernels = table.group_hash()
        last = dict(zip(kernels[order], order, strict=True))
        return cls(table, np.array([last[kernel] for kernel in kernels]))

    def relative(self, values: Any) -> Any:
        """Each row's value over that of the same kernel at the top clocks."""
        return values / values[self.top]

    def simulated(self, hardware: Hardware) -> tuple[Array, Array]:
        """Seconds and watts. Only the clocks are a row's own: its counters are the top row's."""
        arrow = self.table.take(self.top).arrow
        for name in ("sm_clock_mhz", "memory_mhz"):
            arrow = arrow.drop_columns(name).append_column(name, self.table.arrow[name])
        ((_, work),) = Table(arrow).workloads()
        result = simulate(hardware, work)
        return result.time, result.power


def fit_power(hardware: Hardware, runs: Runs, rows: np.ndarray) -> dict[str, float]:
    """The values of `_CURVE` that best give the power of these rows."""
    watts = runs.table.numbers("power_w")

    def values(logs: Any) -> dict[str, Array]:
        return dict(zip(_CURVE, jnp.exp(logs), strict=True))

    def residuals(logs: Array) -> Array:
        error = runs.simulated(hardware.replace(values(logs)))[1] / watts
        return jnp.log(jnp.concatenate([runs.relative(error)[rows], error[rows] ** _ABSOLUTE]))

    start = np.log([float(hardware.get(path)) for path in _CURVE])
    found = least_squares(
        jax.jit(residuals),
        start,
        jax.jit(jax.jacfwd(residuals)),
        np.log(list(_CURVE.values())).T,
        loss="soft_l1",
        f_scale=0.03,
    )
    return {path: float(f"{x:.3g}") for path, x in values(found.x).items()}


def _lines(card: str, runs: Runs, hardware: Hardware) -> list[list[object]]:
    table, moved = runs.table, runs.top != np.arange(len(runs.top))
    time, power = (runs.relative(np.asarray(x)) for x in runs.simulated(hardware))
    clock = runs.relative(table.numbers("sm_clock_mhz"))
    true_time, true_power = runs.relative(table.time), runs.relative(table.numbers("power_w"))
    ratios = time / true_time, 1 / clock / true_time, power / true_power, clock / true_power
    return [
        [card, name, len(set(runs.top[rows])), rows.sum()]
        + [percent(float(np.abs(ratio[rows] - 1).mean())) for ratio in ratios]
        for name, rows in (("held out", moved & held_out(table)), ("all", moved))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "table",
        type=Path,
        help="the runs of github.com/HKBU-HPML/NV-DVFS-Benchmark (commit bc70c55), as a diffperf "
        "table whose `group` names the kernel",
    )
    path, lines, curves = parser.parse_args().table, [], []
    for card, changes in CARDS.items():
        runs = Runs.of(read_table(path, gpu=card))
        hardware = load_hardware("v100").replace(changes)
        curve = fit_power(hardware, runs, np.flatnonzero(~held_out(runs.table)))
        lines += _lines(card, runs, hardware.replace(curve))
        curves.append([card, *(f"{x:.3g}" for x in curve.values())])
    header = ["Card", "Kernels", "Count", "Rows", "Time", "Baseline", "Power", "Baseline"]
    write_report(
        "clocks",
        "From one clock to the others",
        "calibration.clocks TABLE",
        "CUDA SDK and Rodinia kernels, measured by github.com/HKBU-HPML/NV-DVFS-Benchmark. V100's "
        "core clock varies, and both of GTX 980's. Each kernel's counters, time and power at the "
        "top clocks predict its other rows. The figures are mean errors. The baselines make speed "
        "and power proportional to the core clock. Nothing is fitted to these times.",
        markdown(header, lines),
        "The power values are fitted to each card's training kernels:",
        markdown(["Card", *(f"`{path}`" for path in _CURVE)], curves),
    )


if __name__ == "__main__":
    main()
