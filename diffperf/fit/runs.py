"""The log times of whole runs, and their Jacobian, for the fit.

A run moves the parameters of its framework and of the network. Its kernels' costs depend on
neither, so they are simulated once, and each step of the fit only schedules them again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.fit.rows import FITTED
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.hardware.origin import Origin
from diffperf.models.result import build
from diffperf.models.step import Step
from diffperf.serving.figures import Figures, differentiate_run
from diffperf.serving.server import cost_vector, on_host, scale_of, setting, tables_of
from diffperf.sim.collective import Collective
from diffperf.sim.compiling import quick_jit
from diffperf.sim.framework import trainer
from diffperf.sim.timeline import padded, scan_blocks, table_cost

Linearise = Callable[[np.ndarray], tuple[Any, Any]]
"""From the logarithms of `MOVED` to those of a run's figures, and their Jacobian. A training run
has one figure, its time. A server has two, its times per output token and to the first token."""

MOVED = tuple(path for path in FITTED if path.startswith(("runtime.", "nic.")))
"""The parameters that whole runs are fitted with."""
_COLUMNS = np.array([FITTED.index(path) for path in MOVED])
_LATENCIES = [Figures._fields.index(name) for name in ("tpot", "ttft")]
_OVERLOAD = 1e4
"""Seconds that stand in for the wait at an overloaded server."""
_COLLECTIVES = 32
"""The rows that a run's collectives are padded to, or a multiple of it."""
_TRUSTED = 0.25
"""While no logarithm has moved further, Adam takes a run's time from its last linearisation."""


class _Training(NamedTuple):
    """What it takes to schedule a training step again, with new costs for its collectives."""

    program: tuple[Any, Any, Any]
    """The padded structure, the costs of the ops and the repeats."""
    collectives: Collective
    places: np.ndarray
    """Each collective's index among the costs. Those that are padding lie out of range."""
    layout: tuple[Any, ...]
    """The arguments of `trainer` after the hardware."""


def _all_values(hardware: Hardware) -> np.ndarray:
    return np.array([hardware.get(path) for path in PARAMETERS])


def _hardware(all_values: Array, logs: Array) -> Hardware:
    """The hardware that has `all_values`, except that the `MOVED` ones come from `logs`."""
    values = dict(zip(PARAMETERS, all_values, strict=True))
    values.update(zip(MOVED, jnp.exp(logs), strict=True))
    return Hardware.from_values(values, Origin())


@quick_jit
def _log_time(logs: Array, all_values: Array, run: _Training) -> tuple[Array, Array]:
    structure, costs, repeats = run.program

    def with_collectives(old: Array, new: Array) -> Array:
        return old.at[run.places].set(new, mode="drop")

    def log_time(logs: Array) -> Array:
        hw = _hardware(all_values, logs)
        new_costs = jax.tree.map(with_collectives, costs, table_cost(run.collectives, hw, False))
        given = structure, new_costs, repeats, trainer(hw, *run.layout)
        return jnp.log(scan_blocks(hw, given)[0]["time"])

    return jax.value_and_grad(log_time)(logs)


def _training_run(hardware: Hardware, step: Step) -> Linearise:
    program, _ = build(step, hardware)
    tables = [table_cost(table, hardware, False) for table in program.tables]
    starts = np.cumsum([0, *(len(table.time) for table in tables)])
    # A step on one GPU has no collectives, and this one is then all padding.
    collectives, places = jax.tree.map(np.atleast_1d, Collective("all_reduce", 1, 1)), []
    for table, start, end in zip(program.tables, starts, starts[1:], strict=False):
        if isinstance(table, Collective):
            collectives, places = table, list(range(start, end))
    count = _COLLECTIVES * (len(places) // _COLLECTIVES + 1)
    nowhere = [np.iinfo(np.int32).max] * (count - len(places))
    run = _Training(
        program=padded(program, tables),
        collectives=jax.tree.map(lambda x: np.resize(x, count), collectives),
        places=np.array(places + nowhere, np.int32),
        layout=(step.stack_code, step.pp, step.gpus, step.ep),
    )
    run, all_values = jax.device_put(run), _all_values(hardware)
    return lambda logs: _log_time(logs, all_values, run)


@quick_jit
def _server_costs(logs: Array, all_values: Array, given: Any) -> tuple[Array, Array]:
    """The times that a server's scheduler works with, and their Jacobian by `logs`."""

    def costs(logs: Array) -> tuple[Array, Array]:
        times = cost_vector(_hardware(all_values, logs), *given)[..., 0].sum(0)
        return times, times

    slopes, values = jax.jacfwd(costs, has_aux=True)(logs)
    return values, slopes


def _serving_run(hardware: Hardware, step: Step) -> Linearise:
    load, rules, *_ = setting((step, np.asarray(hardware.dram.capacity)))
    # Of the tables' columns, only the time and its floor are needed, and not the stalls.
    tables = jax.tree.map(lambda x: x[..., :2], tables_of(step, hardware, False))
    given, all_values = (scale_of(step), *tables), _all_values(hardware)

    def linearise(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        costs, by_logs = (np.asarray(x, float) for x in _server_costs(logs, all_values, given))
        figures, slopes, _ = differentiate_run(costs, *on_host(load, rules, None), by_room=False)
        times = np.minimum(figures[_LATENCIES], _OVERLOAD)
        return np.log(times), slopes[_LATENCIES] @ by_logs / times[:, None]

    return linearise


class _Run:
    """One run, and where it was last linearised."""

    def __init__(self, hardware: Hardware, step: Step):
        prepare = _training_run if step.phase == "train" else _serving_run
        self._prepared = functools.cache(lambda: prepare(hardware, step))
        self._anchor = np.full(len(MOVED), np.inf)

    def at(self, logs: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """The logarithms of its figures, and their Jacobian.

        They are extrapolated from the last linearisation, if that lies within `reach` of `logs`.
        """
        if np.abs(logs - self._anchor).max() > reach:
            figures, slopes = self._prepared()(logs)
            self._figures, self._slopes = np.atleast_1d(figures), np.atleast_2d(slopes)
            self._anchor = logs
        return self._figures + self._slopes @ (logs - self._anchor), self._slopes


class Runs(NamedTuple):
    """One figure of some rows' runs on one GPU."""

    each: Sequence[_Run]
    figure: int = 0
    """Which of a run's figures is fitted; see `Linearise`."""

    def first_tokens(self) -> "Runs":
        """The same servers' times to the first token."""
        return self._replace(figure=1)

    def only(self, rows: np.ndarray) -> "Runs":
        return self._replace(each=[self.each[row] for row in rows])

    def linearise(self, values: np.ndarray, rows: np.ndarray, exact: bool) -> tuple[Any, Any]:
        """As `rows.linearise` does. Unless it must be `exact`, it may be from a point nearby."""
        logs = np.log(values[_COLUMNS])
        distinct, inverse = np.unique(rows, return_inverse=True)
        figures = np.zeros(len(distinct), logs.dtype)
        jacobian = np.zeros((len(distinct), len(FITTED)), logs.dtype)
        for index, row in enumerate(distinct):
            its_figures, its_slopes = self.each[row].at(logs, 0 if exact else _TRUSTED)
            figures[index] = its_figures[self.figure]
            jacobian[index, _COLUMNS] = its_slopes[self.figure]
        return figures[inverse], jacobian[inverse]


def runs_of(hardware: Hardware, steps: Step) -> Runs:
    return Runs([_Run(hardware, step) for step in steps.rows()])
