"""Continuous batching: which requests each step of a server runs, and when each gets its tokens.

It is plain Python on numbers. Decode steps between two events are taken together, so the time that
it takes goes with the requests and not with their tokens.
"""

import collections
import heapq
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from diffperf.serving import grid

_GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples spread the requests' delays evenly, from none to twice their mean. With one delay
for all, each would meet the same point of a step."""
_OUTPUT_ROUNDING, _PROMPT_ROUNDING = 1e-9, 1e-6
"""With drafts, counts of tokens are fractions. A remainder this small is no token."""


class Requests(NamedTuple):
    inputs: np.ndarray
    outputs: np.ndarray
    cached: np.ndarray
    """The tokens at the start of each prompt that the prefix cache has."""
    arrivals: np.ndarray | None = None
    """Seconds, in order. None in a closed loop."""


class Rules(NamedTuple):
    """`lanes` like schedulers, each of which drives `width` data-parallel ranks in step."""

    clients: int
    """The clients of a closed loop, over all lanes; 0 if requests arrive by a clock."""
    budget: float
    """Tokens in one step of one rank."""
    most_running: float
    """Requests in one step of one rank."""
    mixes: bool
    """Whether decoding goes on in a step with prompts."""
    chunks: bool
    """Whether a prompt may be cut to fill a step's budget."""
    reserves: bool
    """Whether a request starts only if its whole output has room. Otherwise it may be preempted."""
    overlaps: bool
    """Whether each step is scheduled while the one before it runs."""
    room: float
    """Bytes for one lane's cache."""
    base: float
    slope: float
    """A request takes `base` bytes, and `slope` for each token."""
    width: int = 1
    queries: float = 1
    """Tokens that a decoding request puts in a step, with its draft."""
    gain: float = 1
    """Tokens that it gets from a step, on average."""
    pool: float = 0
    """The prefill replicas that the lanes share; 0 if each prefills its own prompts."""
    lanes: int = 1

    def cache_bytes(self, tokens: Any) -> Any:
        """The size of the cache of a request with this many tokens."""
        return self.base + self.slope * tokens

    def has_room_for(self, tokens: Any) -> Any:
        """Whether a request with this many tokens fits on a rank that has no other."""
        return self.cache_bytes(tokens) <= self.room / self.width


class Steps(NamedTuple):
    """Runs of like steps, lane by lane and in order."""

    lane: np.ndarray
    start: np.ndarray
    repeats: np.ndarray
    seconds: np.ndarray
    """The duration of each step of the run."""
    own: np.ndarray
    """The tokens of the busiest rank."""
    shared: np.ndarray
    """The tokens of the mean rank, which is what the experts see."""
    sampled: np.ndarray
    """The tokens that pass through a rank's output head."""
    decoding: np.ndarray
    """The decoding requests of the busiest rank."""
    length: np.ndarray
    """The mean context of the decoding requests."""
    requests: np.ndarray
    """The requests in the step, over all ranks."""
    has_prompts: np.ndarray
    launching: np.ndarray
    """Whether it waits for the host's launches."""
    used: np.ndarray
    """Bytes of the cache."""


class Record(NamedTuple):
    """What happened in a run."""

    sent: np.ndarray
    """When each request left its client."""
    queued: np.ndarray
    """When it was tokenised and had reached the server."""
    first: np.ndarray
    """When it got its first token."""
    last: np.ndarray
    """When it got its last."""
    lane: np.ndarray
    """Which scheduler served it."""
    steps: Steps
    chunks: np.ndarray
    """[chunk of a prompt, 4]: its row in `steps`, its tokens, the tokens before it, and the share
    of its attention's time that the step waits for."""
    preemptions: int
    short_of_room: bool
    """Whether any request had to wait or go back because the cache was full."""


class _Front:
    """What the lanes of one run share: the list of requests, their times, and the prefill pool."""

    def __init__(self, costs: np.ndarray, requests: Requests, rules: Rules):
        self.rules, self.host = rules, grid.Host(*costs[grid.PLACES["host"]].tolist())
        self.cost = {part: grid.curve(costs, part) for part in grid.AXES}
        self.inputs, self.outputs, self.cached = (x.tolist() for x in requests[:3])
        count = len(self.inputs)
        self.sent, self.queued, self.first, self.last, self.lane = (
            [math.nan] * count for _ in range(5)
        )
        self.made = [0.0] * count
        """Output tokens. Those of a decoding request are as of the tick at which it started."""
        self.unsent = collections.deque(range(count))
        self.pool_free = 0.0
        """When the prefill pool can next take a prompt."""

    def through_pool(self, i: int, time: float) -> float:
        """When the cache of a request that reaches the pool at `time` has reached its lane."""
        work = self.cost["pool"](self.inputs[i] - self.cached[i])
        start = max(time, self.pool_free)
        self.pool_free = start + work / self.rules.pool
        return start + work + self.host.transfer * self.rules.cache_bytes(self.inputs[i])


class _Lane:
    """One scheduler. A request, named by its index `i`, passes through `coming`, `waiting`,
    `prefilling` and `decoding`."""

    def __init__(self, front: _Front, number: int):
        self.front, self.number = front, number
        self.rules, self.host, self.cost = front.rules, front.host, front.cost
        self.inputs, self.outputs, self.cached = front.inputs, front.outputs, front.cached
        self.made = front.made
        self.now = self.tokeniser_free = 0.0
        self.visible = 0.0
        """The scheduler has seen the requests that came until then."""
        self.used = self.context = 0.0
        """The cache's bytes, and the tokens of all decoding requests."""
        self.tick = 0
        """The number of steps that have decoded."""
        self.preemptions = self.unfinished = 0
        self.short_of_room = False
        self.freed: collections.deque[float] = collections.deque()
        """When each client that has yet to send its next request got its last answer."""
        self.coming: list[tuple[float, int]] = []
        """A heap of the requests that were sent, by when they reach the scheduler."""
        self.waiting: collections.deque[int] = collections.deque()
        self.prefilling: dict[int, float] = {}
        """How many of each one's tokens are in the cache."""
        self.decoding: dict[int, int] = {}
        """The tick at which each started, the latest last."""
        self.endings: list[tuple[int, int, int]] = []
        """A heap of (last tick, request, first tick). A preempted request leaves a stale entry."""
        self.steps: list[tuple[float, ...]] = []
        self.chunks: list[tuple[float, ...]] = []

    def send(self, time: float) -> None:
        """A client sends the next request of the list to this lane."""
        if not (front := self.front).unsent:
            return
        i, self.unfinished = front.unsent.popleft(), self.unfinished + 1
        front.sent[i], front.lane[i] = time, self.number
        # One thread tokenises the prompts in turn.
        self.tokeniser_free = max(time, self.tokeniser_free) + self.host.token * self.inputs[i]
        jitter = 2 * (0.5 + i * _GOLDEN) % 2
        front.queued[i] = time = self.tokeniser_free + self.host.request * jitter
        heapq.heappush(self.coming, (front.through_pool(i, time) if self.rules.pool else time, i))

    def _held(self, i: int, made: float) -> float:
        """The bytes of a request's own cache, once it has `made` output tokens."""
        outputs = self.outputs[i] if self.rules.reserves else made
        return self.rules.cache_bytes(self.inputs[i] - self.cached[i] + outputs)

    def _growth(self) -> float:
        """The bytes that one step adds to the decoding requests."""
        rules = self.rules
        return 0 if rules.reserves else len(self.decoding) * rules.gain * rules.slope

    def _stop_decoding(self, i: int) -> None:
        self.made[i] += (self.tick - self.decoding.pop(i)) * self.rules.gain
        self.used -= self._held(i, self.made[i])
        self.context -= self.inputs[i] + self.made[i]

    def _preempt(self) -> bool:
        """Make room for one more step. The latest requests go back, and are computed again."""
        before = self.preemptions
        while self.used + self._growth() > self.rules.room and len(self.decoding) > 1:
            i = next(reversed(self.decoding))
            self._stop_decoding(i)
            self.waiting.appendleft(i)
            self.preemptions, self.short_of_room = self.preemptions + 1, True
        return self.preemptions > before

    def _finish(self, i: int) -> None:
        self.front.last[i], self.unfinished = self.now, self.unfinished - 1
        self.freed.append(self.now)

    def _start_decoding(self, i: int) -> None:
        """Move on a request whose prompt is complete, and has given one token."""
        if not self.made[i]:
            self.front.first[i] = self.now
        self.made[i] += 1
        if (left := self.outputs[i] - self.made[i]) <= _OUTPUT_ROUNDING:
            self.used -= self._held(i, self.made[i])
            self._finish(i)
            return
        self.decoding[i] = self.tick
        self.context += self.inputs[i] + self.made[i]
        ends = self.tick + math.ceil(left / self.rules.gain - _OUTPUT_ROUNDING)
        heapq.heappush(self.endings, (ends, i, self.tick))

    def _prompts(self, may_admit: bool) -> list[tuple[int, float, float]]:
        """The next step's chunks: a request, its new tokens, and those before them."""
        if not (self.prefilling or self.waiting):
            return []
        rules, chosen = self.rules, []
        left = rules.budget * rules.width - rules.mixes * len(self.decoding) * rules.queries

        def take(i: int, done: float) -> float:
            """Add a request's next chunk, and return the budget that is then left."""
            tokens = self.inputs[i] + self.made[i] - done
            tokens = min(tokens, left, rules.budget) if rules.chunks else tokens
            chosen.append((i, tokens, done))
            return left - tokens

        for i, done in self.prefilling.items():
            left = take(i, done) if left > 0 else left
        while may_admit and self.waiting and left > 0:
            i, running = self.waiting[0], len(self.decoding) + len(self.prefilling)
            needs = self._held(i, self.made[i] + 1)
            if running >= rules.most_running * rules.width:
                break
            if running and self.used + needs + self._growth() > rules.room:
                self.short_of_room = True
                break
            if not rules.chunks and chosen and self.inputs[i] - self.cached[i] > left:
                break
            self.used += needs
            self.waiting.popleft()
            if rules.pool and not self.made[i]:
                self._start_decoding(i)
            else:
                self.prefilling[i] = self.cached[i]
                left = take(i, self.cached[i])
        return chosen

    def _step(
        self, chunks: list[tuple[int, float, float]], decodes: int, ahead: float
    ) -> tuple[float, ...]:
        """The fields of `Steps` from `seconds` to `launching`, for a step in which each decoding
        request is `ahead` tokens longer than now. The busiest rank is timed."""
        rules, cost, host = self.rules, self.cost, self.host
        batch = -(-decodes // rules.width)
        own = shared = sampled = batch * rules.queries
        length = self.context / decodes + ahead if decodes else 0
        seconds = cost["decode"](batch, length) if decodes else 0
        if chunks:
            tokens = [size for _, size, _ in chunks]
            each = [cost["prompt"](size, done) for _, size, done in chunks]
            busiest = max(max(each), sum(each) / rules.width)
            share = busiest / sum(each) if busiest else 0
            self.chunks += [(len(self.steps), size, done, share) for _, size, done in chunks]
            seconds += busiest
            own += max(max(tokens), sum(tokens) / rules.width)
            shared += sum(tokens) / rules.width
            sampled += -(-len(chunks) // rules.width)
        seconds += cost["own"](own) + cost["shared"](shared) + cost["head"](sampled)
        launch = host.prompt_launch if chunks else host.decode_launch
        requests = decodes + len(chunks)
        waits = launch > seconds
        total = (launch if waits else seconds) + host.step + host.sequence * requests / rules.width
        return total, own, shared, sampled, batch, length, requests, bool(chunks), waits

    def _advance(self, count: int, step: tuple[float, ...], decodes: int) -> None:
        """Run `count` like steps, and finish the requests that end with them."""
        start, seconds = self.now, step[0]
        self.now += count * seconds
        self.visible = self.now - seconds * self.rules.overlaps
        if decodes:
            self.tick += count
            self.context += count * decodes * self.rules.gain
            self.used += count * self._growth()
        self.steps.append((self.number, start, count, *step, self.used))
        while self.endings and self.endings[0][0] <= self.tick:
            _, i, started = heapq.heappop(self.endings)
            if self.decoding.get(i) == started:
                self._stop_decoding(i)
                self._finish(i)

    def _decode_until_an_event(self) -> None:
        """Decode until a request ends or arrives, or the cache is full, at the mean step's cost."""
        rules, decodes = self.rules, len(self.decoding)
        count = self.endings[0][0] - self.tick
        if (growth := self._growth()) and decodes > 1:
            count = min(count, int((rules.room - self.used) / growth))
        step = None
        if self.coming and not self.waiting:
            step = self._step([], decodes, 0)
            until = (self.coming[0][0] - self.now) / step[0]
            count = min(count, math.ceil(until) + rules.overlaps)
        count = max(count, 1)
        if step is None or count > 1:
            step = self._step([], decodes, (count - 1) / 2 * rules.gain)
        self._advance(count, step, decodes)

    def run(self) -> Iterator[float]:
        """Serve all that is sent here. Before a client sends again, it yields the time."""
        while self.unfinished:
            if not (self.waiting or self.prefilling or self.decoding):
                self.now = self.visible = max(self.now, self.coming[0][0])
            while self.coming and self.coming[0][0] <= self.visible:
                self.waiting.append(heapq.heappop(self.coming)[1])
            if chunks := self._prompts(may_admit=not self._preempt()):
                decodes = len(self.decoding) * self.rules.mixes
                self._advance(1, self._step(chunks, decodes, 0), decodes)
                for i, size, done in chunks:
                    self.prefilling[i] = done + size
                    if done + size >= self.inputs[i] + self.made[i] - _PROMPT_ROUNDING:
                        del self.prefilling[i]
                        self._start_decoding(i)
            elif self.decoding:
                self._decode_until_an_event()
            while self.freed and self.front.unsent:
                yield self.freed[0]
                self.send(self.freed.popleft())


def _openings(requests: Requests, rules: Rules) -> Iterator[tuple[int, float]]:
    """The lane and time of each request that is sent without waiting for an answer.

    Clients take the lanes in turn. An arrival goes to the lane that has had the fewest tokens.
    """
    if requests.arrivals is None:
        yield from ((client % rules.lanes, 0.0) for client in range(rules.clients))
        return
    loads = [(0.0, lane) for lane in range(rules.lanes)]
    sizes = requests.inputs - requests.cached + requests.outputs
    for time, tokens in zip(requests.arrivals.tolist(), sizes.tolist(), strict=True):
        load, lane = loads[0]
        heapq.heapreplace(loads, (load + tokens, lane))
        yield lane, time


def schedule(costs: np.ndarray, requests: Requests, rules: Rules) -> Record:
    """Run every request to its end. `costs` has the seconds of each of the grid's cells."""
    front = _Front(costs, requests, rules)
    lanes = [_Lane(front, number) for number in range(rules.lanes)]
    for number, time in _openings(requests, rules):
        lanes[number].send(time)
    # The merge resumes the lane with the earliest time, so that requests are sent in order.
    collections.deque(heapq.merge(*(lane.run() for lane in lanes)), maxlen=0)
    steps: list[tuple[float, ...]] = []
    chunks = []
    for lane in lanes:
        chunks.append(np.reshape(lane.chunks, (-1, 4)) + np.array([len(steps), 0.0, 0, 0]))
        steps += lane.steps
    sent, queued, first, last = np.array([front.sent, front.queued, front.first, front.last])
    return Record(
        sent,
        queued,
        first,
        last,
        np.array(front.lane),
        Steps(*np.array(steps, float).reshape(-1, len(Steps._fields)).T),
        np.vstack(chunks),
        sum(lane.preemptions for lane in lanes),
        any(lane.short_of_room for lane in lanes),
    )
