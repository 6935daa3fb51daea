"""What a benchmark would report of a server's run, and its derivatives by the server's costs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from diffperf.serving import grid
from diffperf.serving.scheduler import Record, Requests, Rules, schedule

WAVES = 10
"""A closed loop sends this many requests for each client, as benchmarks usually do."""
_FEWEST, _USUAL, _MOST = 40, 2000, 20_000
"""The numbers of requests that are measured, where none is stated."""
_EDGE = 0.25
"""Poisson traffic has this share more requests at each end, which are not measured."""
_NUDGE = 0.04
"""The relative change of the costs in the runs that give finite differences."""
_ROOM_NUDGES = 3
"""The cache's room is changed by this many nudges, as it acts only through whole requests."""
_LEAST_SPREAD = 0.2
"""The spread of lengths in the run that finds a server's capacity, so that it has no waves."""
_MOST_LANES = 16
"""Unless the requests are listed, no more lanes than this are simulated."""
_LAGGING = 0.8
"""A server is overloaded if it starts listed requests at less than this share of their rate."""
_STATISTICS = {"": (0.5, 0.5), "_p50": (0.5, 0.1), "_p99": (0.99, 0.01)}
"""By the suffix of a latency's name, the requests whose mean gives its derivative: those around a
quantile, up to a distance on each side."""


class Load(NamedTuple):
    """The traffic of all lanes together."""

    input_tokens: Any
    output_tokens: Any
    length_spread: Any
    prefix_tokens: Any
    rate: Any
    """Requests a second; 0 in a closed loop."""
    requests: Any
    ttft_limit: Any
    tpot_limit: Any


class Figures(NamedTuple):
    """What is measured of the mean lane. The figures up to `running` have derivatives."""

    ttft: Any
    tpot: Any
    ttft_p50: Any
    tpot_p50: Any
    ttft_p99: Any
    tpot_p99: Any
    tokens_per_second: Any
    goodput: Any
    running: Any
    peak_running: Any
    peak_bytes: Any
    preemptions: Any
    short_of_room: Any
    busy: Any
    """The share of the time in which it runs a step."""
    overloaded: Any
    most_rate: Any
    """The requests a second that it could keep up with; infinite where that was not needed."""
    unfit: Any
    """The number of the first request that cannot fit even alone, or 0."""


_DIFFERENTIABLE = Figures._fields.index("running") + 1


class Outcome(NamedTuple):
    figures: np.ndarray
    usage: np.ndarray
    """[cell]: how often a second the mean lane pays each cost."""


def in_steps(usage: Any, figures: Figures) -> Any:
    """[cell]: how often each cost is paid in a second of the scheduler's own steps."""
    # It runs no step if a prefill pool gives every request its only token.
    return usage * ~grid.OF_POOL / (figures.busy + (figures.busy == 0))


def _drawn(load: Load, count: int, rate: float = 0) -> Requests:
    """`count` requests. Their lengths and gaps cover their distributions evenly, in an order that
    is always the same."""
    random = np.random.default_rng(0)

    def quantiles() -> np.ndarray:
        return random.permutation((np.arange(count) + 0.5) / count)

    def lengths(mean: float) -> np.ndarray:
        return np.maximum(np.round(mean * (1 + load.length_spread * (2 * quantiles() - 1))), 1)

    inputs, outputs = lengths(load.input_tokens), lengths(load.output_tokens)
    arrivals = np.cumsum(-np.log(quantiles())) / rate if rate else None
    return Requests(inputs, outputs, np.minimum(load.prefix_tokens, inputs - 1), arrivals)


def _fewer_lanes(load: Load, rules: Rules) -> tuple[Load, Rules]:
    """The fewest lanes that stand for all, with their share of the traffic and of the pool.

    They have a whole number of clients between them, and at least one prefill replica.
    """
    needed = rules.lanes // math.gcd(rules.lanes, rules.clients)
    if rules.pool:
        needed *= math.ceil(rules.lanes / rules.pool / needed)
    lanes = min(needed, _MOST_LANES)
    share = lanes / rules.lanes
    requests = math.ceil(load.requests * lanes / rules.lanes)
    return (
        load._replace(rate=load.rate * share, requests=requests),
        rules._replace(lanes=lanes, clients=round(rules.clients * share), pool=rules.pool * share),
    )


class _Experiment:
    """The requests of a run, those of them that are measured, and the rules that serve them."""

    def __init__(self, costs: np.ndarray, load: Load, rules: Rules, listed: Requests | None):
        if not listed:
            load, rules = _fewer_lanes(load, rules)
        self.load, self.most_rate, self.measured = load, np.inf, slice(None)
        stated, every = round(load.requests), listed or _drawn(load, _FEWEST)
        longest = every.inputs + every.outputs
        self.unfit = np.flatnonzero(~rules.has_room_for(longest))
        shared_prefix = rules.slope * every.cached.max() * rules.width
        self.rules = rules._replace(room=rules.room - shared_prefix)
        if listed:
            self.requests = listed
        elif not load.rate:
            usual = np.clip(WAVES * rules.clients, _FEWEST, max(_MOST, rules.clients))
            self.requests = _drawn(load, stated or int(usual) + 2 * rules.clients)
            if not stated:  # The opening burst and the last wave are not the steady state.
                self.measured = slice(rules.clients, rules.clients + int(usual))
        else:
            self._open_loop(costs, stated)

    def _open_loop(self, costs: np.ndarray, stated: int) -> None:
        """Find the server's capacity from a closed loop that always has a queue, and then draw
        the arrivals. If their rate is beyond that capacity, the closed loop stays as the run."""
        load, rules = self.load, self.rules
        held = rules.cache_bytes(load.input_tokens - load.prefix_tokens + load.output_tokens / 2)
        batch = int(np.clip(rules.room / max(held, 1), 1, rules.most_running * rules.width))
        batch *= rules.lanes
        # Five full batches are served. The first and half of the last are not the steady state.
        spread = load._replace(length_spread=max(load.length_spread, _LEAST_SPREAD))
        self.requests = _drawn(spread, max(5 * batch, 200))
        self.rules = rules._replace(clients=2 * batch)
        begun = np.sort(schedule(costs, self.requests, self.rules).first)[batch : -batch // 2]
        self.most_rate = (len(begun) - 1) / (begun[-1] - begun[0])
        if load.rate < self.most_rate:
            # The count is one of only two, so that similar designs meet the same requests.
            needed = 2 * WAVES * batch * load.rate / self.most_rate
            count = stated or (_USUAL if needed < 2 * _USUAL else _MOST // 2)
            edge = round(count * _EDGE)
            self.requests, self.rules = _drawn(load, count + 2 * edge, load.rate), rules
            self.measured = slice(edge, edge + count)

    def lagging_rate(self, record: Record) -> float:
        """The requests a second that it starts, if listed ones arrive faster; otherwise infinite.

        A short list, or one that arrives all at once, has no rate to fall behind.
        """
        arrivals = self.requests.arrivals
        if self.load.rate or arrivals is None or len(arrivals) < _FEWEST:
            return np.inf
        span = np.ptp(arrivals + record.first - record.sent)
        return len(arrivals) / span if 0 < arrivals[-1] < _LAGGING * span else np.inf

    def window(self, record: Record) -> tuple[float, float]:
        """The measured stretch of time."""
        sent = record.sent[self.measured]
        steady = self.measured.start and len(sent) > 1
        return sent[0], sent[-1] if steady else record.last.max()

    def latencies(self, record: Record) -> tuple[np.ndarray, np.ndarray]:
        """Each measured request's time to first token, and its time per output token."""
        gaps = np.maximum(self.requests.outputs - 1, 1)
        ttft, tpot = record.first - record.sent, (record.last - record.first) / gaps
        return ttft[self.measured], tpot[self.measured]

    def shares(self, record: Record) -> np.ndarray:
        """[run]: weights that turn the totals of the runs of steps into the mean lane's rate in
        the window."""
        (start, end), steps = self.window(record), record.steps
        durations = steps.repeats * steps.seconds
        inside = np.clip(steps.start + durations, start, end) - np.clip(steps.start, start, end)
        return inside / durations / (end - start) / self.rules.lanes

    def figures(self, record: Record) -> np.ndarray:
        load, steps, (ttft, tpot) = self.load, record.steps, self.latencies(record)
        tokens, (start, end) = self.requests.outputs[self.measured], self.window(record)
        rate = min(load.rate, self.most_rate)
        throughput = tokens.mean() * rate if rate else tokens.sum() / (end - start)
        if self.measured.start and not rate:  # By Little's law, which needs no window.
            in_server = (record.last - record.sent)[self.measured].sum()
            throughput = self.rules.clients * tokens.sum() / in_server
        throughput /= (lanes := self.rules.lanes)
        good = (ttft <= (load.ttft_limit or np.inf)) & (tpot <= (load.tpot_limit or np.inf))
        timed = tpot[tokens > 1] if np.any(tokens > 1) else ttft
        endless_queue, lagging_rate = load.rate >= self.most_rate, self.lagging_rate(record)
        time_shares = self.shares(record) * steps.repeats * steps.seconds
        ttft_mean, ttft_p50, ttft_p99 = [np.inf] * 3 if endless_queue else _summary(ttft)
        tpot_mean, tpot_p50, tpot_p99 = _summary(timed)
        figures = Figures(
            ttft=ttft_mean,
            tpot=tpot_mean,
            ttft_p50=ttft_p50,
            tpot_p50=tpot_p50,
            ttft_p99=ttft_p99,
            tpot_p99=tpot_p99,
            tokens_per_second=throughput,
            goodput=throughput * np.average(good, weights=tokens) * (not endless_queue),
            running=time_shares @ steps.requests,
            peak_running=steps.requests.max(initial=0),
            peak_bytes=steps.used.max(initial=0),
            preemptions=record.preemptions / lanes,
            short_of_room=record.short_of_room,
            busy=time_shares.sum(),
            overloaded=endless_queue or lagging_rate < np.inf,
            most_rate=min(self.most_rate, lagging_rate) / lanes,
            unfit=self.unfit[0] + 1 if len(self.unfit) else 0,
        )
        return np.array(figures)

    def paid(self, record: Record, weights: np.ndarray) -> np.ndarray:
        """[row, cell]: how often each cost adds to the time of the runs of steps, where each row
        of `weights` [row, run] says how much each run counts."""
        steps, host = record.steps, grid.HOST
        counts = weights * steps.repeats
        paid = self.kernels(record, counts * (1 - steps.launching))
        paid[:, host.step] = counts.sum(1)
        paid[:, host.sequence] = counts @ steps.requests / self.rules.width
        paid[:, host.prompt_launch] = counts @ (steps.launching * steps.has_prompts)
        paid[:, host.decode_launch] = counts @ (steps.launching * (1 - steps.has_prompts))
        return paid

    def kernels(self, record: Record, counts: np.ndarray) -> np.ndarray:
        """[row, cell]: how often the GPU runs each cell, in `counts` [row, run] steps."""
        steps, (run, size, history, share) = record.steps, record.chunks.T
        return (
            grid.spread("own", [steps.own], counts)
            + grid.spread("shared", [steps.shared], counts)
            + grid.spread("head", [steps.sampled], counts)
            + grid.spread("decode", [steps.decoding, steps.length], counts * (steps.decoding > 0))
            + grid.spread("prompt", [size, history], counts[:, run.astype(int)] * share)
        )

    def pool_work(self) -> np.ndarray:
        """[cell]: what the mean request asks of the prefill pool."""
        sizes = self.requests.inputs - self.requests.cached
        return grid.spread("pool", [sizes], np.full((1, len(sizes)), 1 / len(sizes)))[0]


def _summary(values: np.ndarray) -> list[float]:
    """The mean, the median and the 99th percentile."""
    return [values.mean(), *np.quantile(values, [0.5, 0.99])]


def _covered(
    stretches: np.ndarray, start: np.ndarray, stop: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """For each of `stretches` [start and end, stretch], the weighted sum of its overlaps with some
    intervals."""
    order = np.argsort(edges := np.concatenate([start, stop]))
    density = np.cumsum(np.concatenate([weights, -weights])[order])
    total = np.append(0, np.cumsum(density[:-1] * np.diff(edges[order])))
    before, after = np.interp(stretches, edges[order], total)
    return after - before


def _near(values: np.ndarray, quantile: float, reach: float) -> np.ndarray:
    """Equal weights on the values around a quantile."""
    low, high = np.quantile(values, [quantile - reach, quantile + reach], method="nearest")
    chosen = (values >= low) & (values <= high)
    return chosen / chosen.sum()


def _replayed(run: _Experiment, record: Record, figures: Figures) -> np.ndarray:
    """[figure, cell]: the derivatives if every step kept the batch that it had."""
    steps, (ttft, tpot) = record.steps, run.latencies(record)
    durations = steps.repeats * steps.seconds
    period = record.last.max()  # Lanes are laid end to end, so a request meets only its own steps.
    ends = steps.lane * period + np.array([steps.start, steps.start + durations])
    times = record.lane * period + np.array([record.queued, record.first, record.last])
    queued, first, last = times[:, run.measured]
    gaps = np.maximum(run.requests.outputs[run.measured] - 1, 1)
    rows = {}  # For each figure, its derivative by the duration of each run of steps.
    for suffix, (quantile, reach) in _STATISTICS.items():
        waiting, decoding = _near(ttft, quantile, reach), _near(tpot, quantile, reach) / gaps
        rows[f"ttft{suffix}"] = _covered(ends, queued, first, waiting) / durations
        rows[f"tpot{suffix}"] = _covered(ends, first, last, decoding) / durations
    # In a closed loop the run only lasts longer. In an open one, more requests are in the batch.
    shares, is_open = run.shares(record), run.requests.arrivals is not None
    rows["tokens_per_second"] = -figures.tokens_per_second * shares
    rows["goodput"] = -figures.goodput * shares
    rows["running"] = is_open * figures.running / figures.tpot * rows["tpot"]
    slopes = run.paid(record, np.array([rows[x] for x in Figures._fields[:_DIFFERENTIABLE]]))
    # The way to the scheduler lies outside the steps, and adds to every time to first token.
    ttfts = [Figures._fields.index(f"ttft{suffix}") for suffix in _STATISTICS]
    slopes[ttfts, grid.HOST.request] = 1
    slopes[ttfts, grid.HOST.token] = run.requests.inputs.mean()
    return slopes


def simulate_run(costs: np.ndarray, load: Load, rules: Rules, listed: Requests | None) -> Outcome:
    """Serve `listed` requests, or those that `load` describes."""
    run = _Experiment(costs, load, rules, listed)
    record = schedule(costs, run.requests, run.rules)
    figures, steps = run.figures(record), record.steps
    steps_a_second = run.shares(record) * steps.repeats
    (usage,) = run.kernels(record, steps_a_second[None])
    if rules.pool:
        usage += run.pool_work() * Figures(*figures).tokens_per_second / run.requests.outputs.mean()
    return Outcome(figures, usage)


def differentiate_run(
    costs: np.ndarray, load: Load, rules: Rules, listed: Requests | None, by_room: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The figures, and their derivatives by each cost and by the cache's room.

    Replaying the recorded batches says which costs matter. That is the whole answer in a closed
    loop. Where requests arrive on a clock of their own, slower steps also make batches larger and
    queues longer, so further runs give the size of the effect: with the costs of prompts nudged,
    and with the others.
    """
    run = _Experiment(costs, load, rules, listed)
    record = schedule(costs, run.requests, run.rules)
    figures = run.figures(record)
    slopes, room = np.zeros((len(figures), grid.CELLS)), np.zeros(len(figures))
    slopes[:_DIFFERENTIABLE] = _replayed(run, record, Figures(*figures))

    def finite_difference(changed: Callable[[float], tuple[np.ndarray, Rules]]) -> np.ndarray:
        """The figures' derivatives by a factor, for which `changed` gives costs and rules."""
        down, up = (
            run.figures(schedule(each, run.requests, under))[:_DIFFERENTIABLE]
            for each, under in map(changed, (1 - _NUDGE, 1 + _NUDGE))
        )
        with np.errstate(invalid="ignore"):
            return np.nan_to_num((up - down) / (2 * _NUDGE))

    def rescale(cells: np.ndarray) -> None:
        """Scale the slopes of a mask of cells, so that together they match a finite difference."""
        real = finite_difference(lambda factor: (np.where(cells, costs * factor, costs), run.rules))
        replayed = slopes[:_DIFFERENTIABLE, cells] @ costs[cells]
        ratio = np.divide(real, replayed, out=np.zeros(_DIFFERENTIABLE), where=replayed != 0)
        slopes[:_DIFFERENTIABLE, cells] *= ratio[:, None]

    place = np.arange(grid.CELLS)
    pooled = grid.OF_POOL | (place == grid.HOST.transfer)
    if rules.pool or (run.requests.arrivals is not None):
        stepped = ~pooled & (place != grid.HOST.request) & (place != grid.HOST.token)
        rescale(stepped & grid.OF_PROMPTS)
        rescale(stepped & ~grid.OF_PROMPTS)
    if rules.pool:
        moved = rules.cache_bytes(run.requests.inputs.mean())
        slopes[:_DIFFERENTIABLE] += run.pool_work() + moved * (place == grid.HOST.transfer)
        rescale(pooled)
    if by_room and record.short_of_room and rules.room > 0:
        resized = finite_difference(
            lambda factor: (costs, run.rules._replace(room=run.rules.room * factor**_ROOM_NUDGES))
        )
        room[:_DIFFERENTIABLE] = resized / (_ROOM_NUDGES * run.rules.room)
    return figures, slopes, room
