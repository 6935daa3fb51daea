"""Listed requests on several schedulers, as the record of one run."""

import heapq

import numpy as np

from diffperf.serving.scheduler import Record, Requests, Rules, Steps, schedule


def _deal(requests: Requests, lanes: int) -> list[np.ndarray]:
    """Each scheduler's requests. A request goes to the one with the fewest tokens so far."""
    loads, dealt = [(0.0, lane) for lane in range(lanes)], []
    for tokens in (requests.inputs - requests.cached + requests.outputs).tolist():
        load, lane = loads[0]
        heapq.heapreplace(loads, (load + tokens, lane))
        dealt.append(lane)
    return np.split(np.argsort(dealt, kind="stable"), np.cumsum(np.bincount(dealt))[:-1])


def _idle(seconds: float) -> np.ndarray:
    """[field of `Steps`, run]: a wait. It has no run if it takes no time."""
    run = np.zeros((len(Steps._fields), int(seconds > 0)))
    run[0], run[1] = 1, seconds
    return run


def schedule_lanes(costs: np.ndarray, requests: Requests, rules: Rules, lanes: int) -> Record:
    """Deal the requests to `lanes` schedulers, and lay their runs end to end.

    Each run is padded with idle time to the length of the longest. A rate over the whole record is
    then that of the mean scheduler, and every request keeps its own latencies.
    """
    if lanes == 1:
        return schedule(costs, requests, rules)
    dealt = _deal(requests, lanes)
    records = [
        schedule(costs, Requests._make(x if x is None else x[own] for x in requests), rules)
        for own in dealt
    ]
    longest = max(record.last.max() for record in records)
    times, steps, chunks, runs = np.zeros((4, len(requests.inputs))), [], [], 0
    for lane, (own, record) in enumerate(zip(dealt, records, strict=True)):
        times[:, own] = np.array(record[:4]) + lane * longest
        chunks.append(record.chunks + np.array([runs, 0, 0, 0]))
        steps.append(np.hstack([record.steps, _idle(longest - record.last.max())]))
        runs += steps[-1].shape[1]
    steps.append(_idle((lanes - len(dealt)) * longest))  # The schedulers that got no request.
    sent, queued, first, last = times
    return Record(
        sent,
        queued,
        first,
        last,
        Steps(*np.hstack(steps)),
        np.vstack(chunks),
        sum(record.preemptions for record in records) / lanes,
        any(record.short_of_room for record in records),
    )
