"""`optimize` against random search and CMA-ES, on the twelve parameters of studies/serving.toml.

    python -m experiments.bench_optimize [--random-calls 1000000]

All three search the same buildable designs and are scored by the stepped simulator. The rivals
are given the area model for nothing: a design over its area is rejected without a call. One of
`optimize`'s gradients counts as one call; the comparison at equal time charges it in full.
"""

import argparse
import os
import time
from collections.abc import Callable
from typing import Any

import cma
import jax
import numpy as np

import diffperf as dp
from calibration.reporting import markdown
from diffperf.design.problem import Problem, measure
from diffperf.design.search import Optimum
from diffperf.design.study import load_study
from diffperf.report.figures import new_figure
from experiments.common import STUDIES, publish

RANDOM_CALLS = 10**6
SEEDS = range(5)
NEAR = 0.01
RANDOM_BATCH = 2048


class Judge:
    """Scores points of the unit cube, whose axes are the parameters on a log scale."""

    def __init__(self, best: Optimum, problem: Problem):
        self.problem, self.limits = problem, best.limits
        self.size = len(problem.space.names)

        def build(point: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = problem.round(problem.space.values(jax.scipy.special.logit(point)))
            return values, dp.area(problem.design(values)).total / best.limits["area"]

        self._build = jax.jit(jax.vmap(build))

    def designs(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The buildable designs, and their areas over the limit."""
        return jax.device_get(self._build(np.asarray(points, np.float32)))

    def times(self, designs: np.ndarray) -> np.ndarray:
        """The objective; infinite where a limit is broken."""
        columns = np.asarray(measure(self.problem, designs)).T
        metrics = dict(zip(self.problem.metric_names, columns, strict=True))
        within = [metrics[name] <= limit * (1 + 1e-5) for name, limit in self.limits.items()]
        return np.where(np.all(within, axis=0), metrics["time"], np.inf)


def random_search(judge: Judge, calls: int) -> np.ndarray:
    """The objective of each design that was simulated."""
    random = np.random.default_rng(0)
    times: list[np.ndarray] = []
    waiting = np.empty((0, judge.size), np.float32)
    while len(times) * RANDOM_BATCH < calls:
        while len(waiting) < RANDOM_BATCH:
            designs, area = judge.designs(random.random((RANDOM_BATCH, judge.size)))
            waiting = np.concatenate([waiting, designs[area <= 1]])
        times.append(judge.times(waiting[:RANDOM_BATCH]))
        waiting = waiting[RANDOM_BATCH:]
    return np.concatenate(times)


def cma_search(
    judge: Judge, seed: int, enough: Callable[[int, float], bool], diagonal: bool = False
) -> np.ndarray:
    """Rows of (calls, seconds, best objective), restarting whenever CMA-ES converges."""
    start, calls, best, strategy = time.perf_counter(), 0, np.inf, None
    history: list[tuple[int, float, float]] = []
    while not enough(calls, time.perf_counter() - start):
        if strategy is None or strategy.stop():
            options = {"bounds": [0, 1], "verbose": -9, "tolfun": 1e-5}
            options |= {"seed": 1 + seed + 100 * len(history), "CMA_diagonal": diagonal}
            strategy = cma.CMAEvolutionStrategy([0.5] * judge.size, 0.25, options)
        points = strategy.ask()
        designs, area = judge.designs(np.array(points))
        times = judge.times(designs)
        # Any feasible design beats any other, and those are ranked by their area.
        strategy.tell(points, np.where(np.isfinite(times), np.log(times), 100 + area).tolist())
        calls, best = calls + int(np.sum(area <= 1)), min(best, times.min())
        history.append((calls, time.perf_counter() - start, best))
    return np.array(history)


def timed(function: Callable, *arguments: object, **keywords: object) -> tuple:
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-calls", type=int, default=RANDOM_CALLS)
    random_calls = parser.parse_args().random_calls
    jax.config.update("jax_enable_compilation_cache", False)

    study = load_study(STUDIES / "serving.toml")
    first, cold = timed(study.optimize)
    ours, seconds = zip(*(timed(study.optimize, seed=seed) for seed in SEEDS), strict=True)
    calls, warm = first.calls, float(np.median(seconds))
    patient = study.optimize(rounds=1000)

    judge = Judge(first, Problem(study.hardware, study.mix(), study.bounds(), {}, True))
    _, rival_cold = timed(cma_search, judge, 0, lambda done, _: done > 0)
    spare = max(cold - rival_cold, warm)

    def rival(seed: int) -> np.ndarray:
        """The first also gets the time that `optimize` spent on compiling and it did not."""
        budget = warm if seed else spare
        return cma_search(judge, seed, lambda done, spent: done >= calls and spent >= budget)

    rivals = [rival(seed) for seed in SEEDS]
    sampled = random_search(judge, random_calls)

    found = np.array([design.metrics["time"] for design in ours])
    best = min(found.min(), patient.metrics["time"], sampled.min(), *(r[-1, 2] for r in rivals))

    def at(history: np.ndarray, column: int, budget: float) -> float:
        return history[min(int(np.searchsorted(history[:, column], budget)), len(history) - 1), 2]

    def line(method: str, budget: str, values: Any) -> list[str]:
        gaps = np.atleast_1d(values) / best - 1
        return [method, budget, str(len(gaps)), f"{np.median(gaps):.2%}", f"{gaps.max():.2%}"]

    equal_parts = sampled[: calls * min(len(SEEDS), len(sampled) // calls)].reshape(-1, calls)
    lines = [
        line("optimize", f"{calls:,} calls, {warm:.2f} s once compiled", found),
        line("optimize", f"{patient.calls:,} calls", patient.metrics["time"]),
        line("CMA-ES", "equal calls", [at(rival, 0, calls) for rival in rivals]),
        line("CMA-ES", "equal time, once compiled", [at(rival, 1, warm) for rival in rivals]),
        line("CMA-ES", f"equal time with compilation, {cold:.0f} s", at(rivals[0], 1, spare)),
        line("Random search", "equal calls", equal_parts.min(axis=1)),
        line("Random search", f"{len(sampled):,} calls", sampled.min()),
    ]
    hits = int(np.sum(sampled <= best * (1 + NEAR)))
    needed = len(sampled) / max(hits, 1)
    verdict = (
        f"{hits} of {len(sampled):,} random designs came within {NEAR:.0%} of the best, so "
        f"random search needs {'about' if hits else 'over'} {needed / calls:,.0f}x the calls of "
        f"`optimize`. Timed on {os.cpu_count()} CPU cores."
    )

    figure, (panel,) = new_figure(size=(6.5, 4.2))
    curves = {
        "optimize": [design.history for design in ours],
        "CMA-ES": [rival[:, ::2] for rival in rivals],
        "random search": [np.c_[1 : len(sampled) + 1, np.minimum.accumulate(sampled)]],
    }
    for colour, (label, histories) in enumerate(curves.items()):
        for number, (count, value) in enumerate(history.T for history in histories):
            panel.plot(count, 100 * (value / best - 1), f"C{colour}", label="_" * number + label)
    panel.axhline(100 * NEAR, color="0.5", linestyle=":")
    panel.set_yscale("symlog", linthresh=0.1)
    panel.set(xscale="log", xlim=10, ylim=0, xlabel="simulator calls", ylabel="% above the best")
    panel.legend(frameon=False)
    header = ["Method", "Budget", "Runs", "Above the best, median", "Worst"]
    title = "optimize against random search and CMA-ES"
    keep = random_calls == RANDOM_CALLS
    publish("bench_optimize", title, figure, markdown(header, lines), verdict, keep=keep)


if __name__ == "__main__":
    main()
