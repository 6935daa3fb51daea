"""Simulating a server: pricing its steps, scheduling its requests, and reporting the run."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from diffperf.errors import InputError
from diffperf.hardware.model import Hardware
from diffperf.models.inference import inference_program
from diffperf.models.result import supported_program
from diffperf.models.step import Step
from diffperf.serving.callback import run_server
from diffperf.serving.costs import cost_vector, scale_of, tables_of
from diffperf.serving.figures import Figures, in_steps, simulate_run
from diffperf.serving.result import ServeResult, result_fields, sizes_of
from diffperf.serving.settings import longest_tokens, on_host, setting
from diffperf.serving.tables import COLUMNS
from diffperf.sim.result import CAUSES
from diffperf.sim.stages import prepare, run_stage
from diffperf.sim.timeline import Schedule, run_program
from diffperf.units import format_quantity
from diffperf.workload import traced


def _costs_and_times(hw: Hardware, given: tuple[Any, ...]) -> tuple[Array, Array]:
    """`cost_vector`, and the seconds of each cell over all kinds of kernel."""
    costs = cost_vector(hw, *given)
    return costs, costs[..., 0].sum(0)


def serve_step(step: Step, hw: Hardware, smooth: bool) -> ServeResult:
    """Simulate one server on one design."""
    given = prepare(setting, (step, hw.dram.capacity))
    pricing = prepare(scale_of, step), *tables_of(step, hw, smooth)
    costs, times = run_stage(_costs_and_times, hw, pricing)
    figures, usage = run_server(times, given.load, given.rules, step.trace)
    fields = run_stage(result_fields, hw, (prepare(sizes_of, step), given, costs, figures, usage))
    schedule = _typical_schedule(step, hw, smooth, fields["running"])
    return ServeResult(**fields, mapping={}, schedule=schedule)


class SteadyState(NamedTuple):
    """A closed loop's mean times to first token and per token, and its output tokens a second."""

    ttft: float
    tpot: float
    tokens_per_second: float
    bottleneck: str


class Server:
    """One layout on one design, priced once so that many loads can be tried. Nothing is traced."""

    def __init__(self, step: Step, hw: Hardware):
        self._step, self._hw = step, hw
        given, (_, longest) = setting((step, np.asarray(hw.dram.capacity))), longest_tokens(step)
        self.fits = bool(given.pool_fits and given.rules.has_room_for(longest))

    @functools.cached_property
    def _priced(self) -> tuple[np.ndarray, ...]:
        """Its costs, and the time of each cell."""
        given = scale_of(self._step), *tables_of(self._step, self._hw, False)
        return tuple(np.asarray(x, float) for x in run_stage(_costs_and_times, self._hw, given))

    def closed_loop(self, clients: int) -> SteadyState:
        step, (costs, times) = self._step, self._priced
        traffic = step.traffic._replace(concurrency=clients, rate=0)
        given = setting((step.replace(traffic=traffic), np.asarray(self._hw.dram.capacity)))
        vector, usage = simulate_run(times, *on_host(given.load, given.rules, None))
        figures = Figures(*vector.tolist())
        each_second = dict(zip(COLUMNS, (in_steps(usage, figures) @ costs).sum(0), strict=True))
        each_second["launch"] += max(1 - each_second["time"], 0)  # Waiting for the host.
        tokens = figures.tokens_per_second * float(given.rules.lanes)
        return SteadyState(
            figures.ttft, figures.tpot, tokens, max(CAUSES, key=each_second.__getitem__)
        )


def require_fit(step: Step, hw: Hardware, result: Any) -> None:
    """Raise if the weights, or some request, can never fit."""
    if traced(result.unfit_request, result.prefill_fits):
        return
    if not np.any(result.unfit_request):
        if not np.all(result.prefill_fits):
            raise InputError(
                f"a prefill replica can never fit: on {hw.name}, the longest prompt's cache has no "
                "room beside its weights; raise prefill_tp, or use a narrower dtype or kv_dtype"
            )
        return
    at = np.argmax(np.ravel(result.unfit_request) > 0)
    number, weights = (np.ravel(x)[at] for x in (result.unfit_request, result.memory["weights"]))
    held = f"{format_quantity(float(weights), 'B')} of weights on each GPU of {hw.name}"
    which = f"the request in {step.trace.place(int(number) - 1)}" if step.trace else "a request"
    raise InputError(
        f"{which} can never fit: its cache has no room beside {held}; raise tp or pp, or use a "
        "narrower dtype or kv_dtype"
    )


def require_capacity(result: Any, hw: Hardware) -> None:
    """Raise if a rate of arrivals overloads the server, which then has no latencies to study."""
    if np.any(result.overloaded & np.isinf(result.ttft)):
        raise InputError(
            f"overload: on {hw.name}, the server keeps up with only {np.min(result.most_rate):.3g} "
            "requests a second; lower the rate or add replicas"
        )


def _typical_schedule(step: Step, hw: Hardware, smooth: bool, running: Any) -> Schedule:
    """The timeline of a decode step with the mean batch. It is for display, so tracing skips it."""
    if traced(step, running) or not np.isfinite(running):
        return Schedule((), (), (), ())
    batch = np.maximum(np.round(running / step.pp), 1)
    usual = step.replace(
        phase="decode",
        batch=batch * step.pp,
        microbatch=batch,
        context=step.context + step.output_tokens // 2,
    )
    program = supported_program(inference_program(usual, usual.rank()), step, hw)
    return run_program(program, hw, smooth).schedule
