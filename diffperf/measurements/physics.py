"""Catching times that no GPU of a kind could give, which usually means a wrong unit."""

import re
import warnings

import numpy as np

from diffperf.dtypes import DTYPES
from diffperf.errors import DiffperfWarning, InputError
from diffperf.hardware.model import Hardware
from diffperf.measurements.demand import demand
from diffperf.measurements.table import FAMILIES, NETWORK_FAMILIES, Table

_MARGIN = 1.05
"""Timers and clocks are allowed this much before a row counts as impossible."""
_SLOW = 300.0
"""Rows that typically take this many times their bound have the wrong unit the other way."""
_SHORTEST_KERNEL, _SHORTEST_COLLECTIVE = 2e-6, 20e-6
"""Rough fixed costs in seconds. Slowness is judged against these where a row's bound is less."""


def least_time(table: Table, hardware: Hardware) -> np.ndarray:
    """Seconds that each row needs at least: at the maximum clock, with all that fits in L2."""
    sm, l2 = hardware.sm, hardware.l2
    sm_cycles_per_second = float(sm.count) * float(sm.clock)
    egress = float(hardware.link.bandwidth) + float(hardware.nic.bandwidth)
    rates = np.array([float(rate) for rate in hardware.rates()])
    rates = np.where(rates > 0, rates, rates.max())  # A missing precision is another error.
    # fp32 may have run as tf32, and attention may have run in its cache's precision.
    rates[DTYPES.index("fp32")] = max(rates[DTYPES.index("fp32")], rates[DTYPES.index("tf32")])
    rate = np.full(len(table), rates.max())
    for rows, columns in table.columns():
        # Collectives, and servers, whose precision may be unstated, keep the highest rate.
        if "dtype" in columns and "gpus" not in columns and "input_tokens" not in columns:
            codes = (columns.get(name, columns["dtype"]) for name in ("dtype", "kv_dtype"))
            rate[rows] = np.maximum(*(rates[code.astype(int)] for code in codes))
    flops, memory_bytes, link_bytes = demand(table)
    return np.max(
        [
            flops / (rate * sm_cycles_per_second),
            (memory_bytes - float(l2.capacity)) / float(hardware.dram.bandwidth),
            memory_bytes / (float(sm.shared_bandwidth) * sm_cycles_per_second),
            link_bytes / egress,
            np.where(flops + memory_bytes > 0, float(l2.latency) / float(sm.clock), 0),
        ],
        axis=0,
    )


def _check_name(table: Table, hardware: Hardware) -> None:
    """Warn if the rows name their GPU, and no name holds the hardware's model, such as `h100`."""
    model = re.match(r"[a-z]{1,2}\d{2,3}", hardware.name.lower())
    labels = table.labels("gpu")
    named = [label for label in labels if re.search(r"[a-zA-Z]{3}|[a-zA-Z]\d\d", label)]
    if model and named and not any(re.search(f"{model[0]}|^cuda", x.lower()) for x in named):
        warnings.warn(
            f"the rows were measured on {named[0][:60]}, but the hardware is {hardware.name}; "
            "choose another with --hardware if that is not meant",
            DiffperfWarning,
            stacklevel=3,
        )


def _check_slowness(family: str, time: np.ndarray, bound: np.ndarray, hardware: Hardware) -> None:
    shortest = _SHORTEST_COLLECTIVE if family in NETWORK_FAMILIES else _SHORTEST_KERNEL
    if (slowness := np.median(time / np.maximum(bound, shortest))) > _SLOW:
        warnings.warn(
            f"the {family} rows are about {slowness:,.0f} times slower than {hardware.name} "
            "can be; check the unit of the time column",
            DiffperfWarning,
            stacklevel=3,
        )


def check_physics(
    table: Table, hardware: Hardware, *, refuse: bool = True, same_gpu: bool = True
) -> np.ndarray:
    """Report the rows that are faster than `hardware` can be, and return them as a mask.

    A few such rows give a warning. If they are most of a family and `refuse` is set, they
    raise `InputError`. With `same_gpu`, rows that name another GPU or that are hundreds of
    times too slow give a warning too.
    """
    bound, time = least_time(table, hardware), table.time
    impossible = time * _MARGIN < bound
    timed = {name: rows[time[rows] > 0] for name, rows in table.families().items()}
    timed = {name: rows for name, rows in timed.items() if len(rows)}
    if same_gpu:
        _check_name(table, hardware)
    if impossible.any():
        worst = int(np.nanargmax(np.where(impossible, bound / time, 0)))
        message = (
            f"{impossible.sum():,} of {len(table):,} rows are faster than physics allows on "
            f"{hardware.name}: row {worst + 1} ({FAMILIES[table.family[worst]]}) took "
            f"{time[worst] * 1e6:.3g} us but needs at least {bound[worst] * 1e6:.3g} us. This is "
            "likely a unit mistake; check the unit of the time column, and the GPU (--hardware)"
        )
        if refuse and any(impossible[rows].mean() > 0.5 for rows in timed.values()):
            raise InputError(message)
        warnings.warn(message, DiffperfWarning, stacklevel=2)
    if same_gpu:
        for family, rows in timed.items():
            _check_slowness(family, time[rows], bound[rows], hardware)
    return impossible
