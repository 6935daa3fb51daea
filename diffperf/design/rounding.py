"""From relaxed optima to the best buildable design near them.

The relaxed problem knows nothing of whole waves or tilings, and rounding can break a limit. So
each rounded design is improved by small trades in the stepped simulator: one parameter moves,
and others give up or take up the area. Area and cost are cheap to compute, so few calls are spent
on designs that are over their budget.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.design.problem import Goal, Problem, measure
from diffperf.hardware.area import area
from diffperf.hardware.cost import cost
from diffperf.sim.compiling import quick_jit

BATCH = 32
"""Designs that are simulated together."""

_MOVES = (0.01, 0.5)  # The range of a move's size, as a share of the parameter's range.
_EXTRA_MOVES = 0.7  # The parameters that move besides the first, on average.
_MOVED_ODDS = 0.05  # Multiplies the odds that a parameter pays, if it has just moved.
_SPENDING = 0.8  # The chance that a trial spends the area that its move has freed.
_BISECTIONS = 22
_TIGHT = 0.95  # A design that uses this much of its area budget is limited by it.
_MARGIN = 2e-6  # Keeps a design within its area however the sum is rounded.
_TOLERANCE = {"power": 1e-5, "block": 1e-5}  # These can sit on their limits, up to rounding.
_THRIFT = 1e-4  # Between designs that score alike, prefer the smaller.


class Candidates(NamedTuple):
    """Buildable designs and their stepped metrics, best first once ranked."""

    values: np.ndarray
    metrics: np.ndarray


def excess(problem: Problem, goal: Goal, metrics: np.ndarray) -> np.ndarray:
    """How far each metric is over its limit, on a log scale; 0 where it is within it."""
    slack = np.array([_TOLERANCE.get(name, 0) for name in problem.metric_names])
    with np.errstate(invalid="ignore"):
        over = _levels(goal, metrics) - _levels(goal, np.asarray(goal.limits) * (1 + slack))
    return np.where(np.isfinite(metrics), np.maximum(over, 0), np.inf)


def refine(
    problem: Problem, goal: Goal, starts: np.ndarray, key: Array, rounds: int
) -> tuple[Candidates, np.ndarray]:
    """Climb from each start, dropping the worse half of the climbers as the rounds go by.

    Returns the survivors, and the best feasible objective after each round of `BATCH` calls.
    """
    objective = int(np.argmax(goal.target))
    unknown = np.full((len(starts), len(problem.metric_names)), np.nan)
    climbers = Candidates(starts, unknown)
    opening = -(-len(starts) // BATCH)
    history = []
    for number in range(opening + rounds):
        lineage = (number * BATCH + np.arange(BATCH)) % len(climbers.values)
        trials = _propose(problem, goal, climbers.values[lineage], key, number, number >= opening)
        pool = Candidates(
            np.concatenate([climbers.values, trials]),
            np.concatenate([climbers.metrics, measure(problem, trials)]),
        )
        lineage = np.concatenate([np.arange(len(climbers.values)), lineage])
        # Reversed, so that a trial beats a start that was never rounded and simulated.
        order = len(lineage) - 1 - _rank(problem, goal, pool.metrics[::-1])
        best = np.unique(lineage[order], return_index=True)[1]
        leader = pool.metrics[order[0]]
        history.append(np.inf if excess(problem, goal, leader).any() else leader[objective])
        if number + 1 >= opening:
            left = 1 - (number + 1 - opening) / max(rounds, 1)
            best = np.sort(best)[: int(np.ceil(len(starts) ** left))]
        climbers = Candidates(*(array[order[best]] for array in pool))
    return climbers, np.array(history)


def _levels(goal: Goal, metrics: np.ndarray) -> np.ndarray:
    return np.arcsinh(np.asarray(metrics, float) / np.asarray(goal.scales))


def _rank(problem: Problem, goal: Goal, metrics: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        levels, over = _levels(goal, metrics), excess(problem, goal, metrics).sum(-1)
    size = levels[:, problem.metric_names.index("area")]
    return np.lexsort((levels[:, np.argmax(goal.target)] + _THRIFT * size, over))


@quick_jit
def _propose(
    problem: Problem, goal: Goal, parents: Array, key: Array, number: int, move: bool
) -> Array:
    """A buildable trial near each parent. Without `move`, it is only rounded and rebalanced."""

    def trial(parent: Array, key: Array) -> Array:
        move_key, pay_key = jax.random.split(key)
        child = problem.round(jnp.where(move, _move(problem, parent, move_key), parent))
        return _rebalance(problem, goal, parent, child, pay_key)

    return jax.vmap(trial)(parents, jax.random.split(jax.random.fold_in(key, number), BATCH))


def _move(problem: Problem, values: Array, key: Array) -> Array:
    """One parameter, or sometimes more, moved by at least one grain."""
    count = len(values)
    lottery, extra, size, sign = jax.random.uniform(key, (4, count))
    chosen = (lottery == lottery.max()) | (extra < _EXTRA_MOVES / count)
    low, high = problem.space.low, problem.space.high
    share = _MOVES[0] * (_MOVES[1] / _MOVES[0]) ** size
    upward = ((sign < 0.5) & (values < problem.highest)) | (values <= problem.lowest)
    share = jnp.where(upward, share, -share)
    moved = jnp.where(low > 0, values * (high / low) ** share, values + high * share)
    change = jnp.sign(share) * jnp.maximum(jnp.abs(moved - values), problem.grain)
    return jnp.where(chosen, values + change, values)


def _rebalance(problem: Problem, goal: Goal, parent: Array, child: Array, key: Array) -> Array:
    """Have two parameters in turn take whatever area and cost the rest leave them."""
    limits = dict(zip(problem.metric_names, goal.limits, strict=True))

    def usage(values: Array, relaxed: bool = False) -> Array:
        design = problem.design(values, relaxed)
        silicon = area(design)
        used = jnp.maximum(silicon.total / limits["area"], silicon.per_die / limits["die_area"])
        if "cost" in dict(problem.custom):
            return used
        return jnp.maximum(used, cost(design).total / limits["cost"])

    def spend(values: Array, payer: Array) -> tuple[Array, None]:
        def setting(value: Array) -> Array:
            return problem.round(values.at[payer].set(value))

        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            within = usage(setting(middle)) <= 1 - _MARGIN
            return jnp.where(within, middle, ends[0]), jnp.where(within, ends[1], middle)

        ends = problem.lowest[payer], problem.highest[payer] * (1 + _MARGIN)
        return setting(jax.lax.fori_loop(0, _BISECTIONS, halve, ends)[0]), None

    payer_key, coin_key = jax.random.split(key)
    used, slope = jax.value_and_grad(usage)(parent, True)
    # Large blocks pay most often, since they change least in doing so.
    odds = jnp.sqrt(jax.nn.relu(slope * parent)) * jnp.where(child == parent, 1, _MOVED_ODDS)
    payers = jax.random.categorical(payer_key, jnp.log(odds), shape=(2,))
    spends = (used > _TIGHT) & (jax.random.uniform(coin_key) < _SPENDING)
    needed = (usage(child) > 1 - _MARGIN) | spends
    return jnp.where(needed & (odds.sum() > 0), jax.lax.scan(spend, child, payers)[0], child)
