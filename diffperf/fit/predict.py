"""Predictions of a table's rows, with their 90% intervals."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import pyarrow as pa

from diffperf.errors import DiffperfWarning
from diffperf.files import PathLike
from diffperf.fit import domain
from diffperf.fit.carry import Outcome, carry
from diffperf.fit.rows import simulate_rows
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import Hardware
from diffperf.measurements.readers import read_table
from diffperf.measurements.readers.skipped import counted
from diffperf.measurements.table import Table
from diffperf.shown import Shown
from diffperf.sim.result import CAUSES


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction(Shown):
    """A time for each row of a table, in its order. Times are in seconds."""

    table: Table
    time: np.ndarray
    low: np.ndarray
    """The lower end of the 90% interval of what a measurement would give."""
    high: np.ndarray
    """The upper end of that interval."""
    bottleneck: np.ndarray
    outside: np.ndarray
    """Which of shape, dtype, conditions and hardware the fit has not seen; empty if none."""
    power: np.ndarray | None = None
    """The board's mean watts."""
    ttft: np.ndarray | None = None
    """A server's time to the first token; NaN in other rows. Its `time` is per output token."""
    tokens_per_second: np.ndarray | None = None
    """A server's output tokens a second; NaN in other rows."""

    def to_table(self) -> Table:
        """The rows with `predicted_us`, `low_us`, `high_us`, `bottleneck` and `outside`, and with
        `predicted_power_w` if they have `power_w`."""
        added = {
            "predicted_us": np.round(self.time * 1e6, 4),
            "low_us": np.round(self.low * 1e6, 4),
            "high_us": np.round(self.high * 1e6, 4),
            "bottleneck": self.bottleneck,
            "outside": self.outside,
        }
        arrow = self.table.arrow
        serves = self.table.serves
        if serves.any():
            served = {"predicted_ttft_ms": self.ttft, "predicted_tpot_ms": self.time}
            served |= {"low_tpot_ms": self.low, "high_tpot_ms": self.high}
            served = {name: 1e3 * np.asarray(x) for name, x in served.items()}
            served["predicted_tokens_per_s"] = self.tokens_per_second
            added |= {name: pa.array(np.round(x, 3), mask=~serves) for name, x in served.items()}  # type: ignore[arg-type]
        if self.power is not None and (serves.any() or "power_w" in arrow.column_names):
            added["predicted_power_w"] = np.round(self.power, 1)
        arrow = arrow.drop_columns([name for name in added if name in arrow.column_names])
        for name, values in added.items():
            arrow = arrow.append_column(name, pa.array(values))
        return Table(arrow, self.table.notes)


def predict(
    table: Any,
    hardware: Hardware | PathLike = "h100",
    measured_on: Hardware | PathLike | None = None,
) -> Prediction:
    """Predict each row of a table, which may be anything that `read_table` takes.

    With `measured_on`, each row's time on that GPU is carried to `hardware` by the ratio that the
    simulator gives between the two. Most of the model's error cancels in the ratio.
    """
    table, hardware = read_table(table), load_hardware(hardware)
    low, high, outside = domain.trust(hardware, table)
    if measured_on is None:
        outcome = simulate_rows(hardware, table, Outcome.of)
    else:
        outcome, high = carry(table, load_hardware(measured_on), hardware)
        low = -high
    if len(unfit := np.flatnonzero(~outcome.fits)):
        more = f" and {counted(len(unfit) - 1, 'more row')}" * (len(unfit) > 1)
        warnings.warn(
            f"row {unfit[0] + 1}{more}: the run does not fit in the memory of {hardware.name}, and "
            "is timed as if it did; check its tp, pp and dtype",
            DiffperfWarning,
            stacklevel=2,
        )
    return Prediction(
        table,
        time=outcome.time,
        low=outcome.time * np.exp(low),
        high=outcome.time * np.exp(high),
        bottleneck=np.array(CAUSES, dtype=object)[outcome.cause],
        outside=outside,
        power=outcome.power,
        ttft=outcome.ttft,
        tokens_per_second=outcome.tokens_per_second,
    )
