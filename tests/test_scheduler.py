"""The scheduler alone, on made-up costs."""

import numpy as np
import pytest

from diffperf.serving import grid
from diffperf.serving.figures import Figures, Load, differentiate_run, simulate_run
from diffperf.serving.scheduler import Requests, Rules, schedule
from tests import serving_reference as reference

PRICES = reference.Prices(step=5e-3, token=2e-5, key=3e-8, prompt=1e-5)
RULES = Rules(0, 2048, 256, True, True, False, False, room=1e9, base=0, slope=1)
LOAD = Load(600, 100, 0.5, 0, rate=0, requests=0, ttft_limit=0, tpot_limit=0)


def costs_of(prices):
    costs = np.zeros(grid.CELLS)
    costs[grid.HOST.step] = prices.step
    costs[grid.PLACES["own"]] = prices.token * np.float64(grid.points("own")[0])
    costs[grid.PLACES["decode"]] = prices.key * np.prod(grid.points("decode"), 0, float)
    costs[grid.PLACES["prompt"]] = prices.prompt * np.float64(grid.points("prompt")[0])
    return costs


def figures(load, rules=RULES, prices=PRICES):
    return Figures(*simulate_run(costs_of(prices), load, rules, None).figures)


@pytest.mark.parametrize("seed", range(24))
def test_it_agrees_with_a_server_that_takes_every_step(seed):
    random, count = np.random.default_rng(seed), 60
    inputs, outputs = random.integers(2, 900, count), random.integers(1, 200, count)
    arrivals = np.cumsum(random.exponential(0.08, count)) if seed % 2 else None
    mixes, chunks, reserves = random.random(3) < 0.6
    rules = RULES._replace(
        clients=0 if seed % 2 else 14,
        budget=int(random.choice([256, 2048])),
        most_running=int(random.choice([6, 256])),
        room=float(random.choice([3500, 1e9])),
        mixes=bool(mixes),
        chunks=bool(chunks),
        reserves=bool(reserves or not chunks),
    )
    sent = [None] * count if arrivals is None else arrivals
    plain = [reference.Request(*x) for x in zip(inputs, outputs, sent, strict=True)]
    reference.serve(plain, PRICES, rules)
    record = schedule(costs_of(PRICES), Requests(inputs, outputs, 0 * inputs, arrivals), rules)
    for name in ("sent", "first", "last"):
        np.testing.assert_allclose(getattr(record, name), [getattr(x, name) for x in plain], 1e-6)


def test_a_full_cache_preempts_unless_outputs_are_reserved():
    tight = RULES._replace(clients=16, room=4000)
    preempting, reserving = (figures(LOAD, tight._replace(reserves=x)) for x in (False, True))
    assert preempting.preemptions > 0 == reserving.preemptions
    assert max(preempting.peak_bytes, reserving.peak_bytes) <= 4000


@pytest.mark.parametrize("rate", [3, 12, 25])
def test_the_batch_follows_littles_law(rate):
    run = figures(LOAD._replace(rate=rate))
    decoding, waiting = rate * run.tpot * (LOAD.output_tokens - 1), rate * run.ttft
    assert 0.98 * decoding < run.running < 1.02 * (decoding + waiting)
    assert run.tokens_per_second == pytest.approx(rate * LOAD.output_tokens, rel=0.01)


@pytest.mark.parametrize("busy", [0.3, 0.6, 0.8])
def test_one_request_at_a_time_is_an_md1_queue(busy):
    service = 0.01
    load = LOAD._replace(output_tokens=1, length_spread=0, rate=busy / service, requests=40_000)
    run = figures(load, RULES._replace(most_running=1), reference.Prices(service))
    assert run.ttft - service == pytest.approx(service * busy / (2 * (1 - busy)), rel=0.05)
    assert run.most_rate == pytest.approx(1 / service, rel=0.01)


def test_a_rate_past_capacity_has_no_latency():
    most = figures(LOAD._replace(rate=1)).most_rate
    under, over = (figures(LOAD._replace(rate=most * x)) for x in (0.9, 1.1))
    assert np.isfinite(under.ttft_p99)
    assert (over.ttft, over.goodput) == (np.inf, 0)
    assert over.tokens_per_second == pytest.approx(most * LOAD.output_tokens, rel=0.01)


@pytest.mark.parametrize(("clients", "rate"), [(32, 0), (0, 15)])
@pytest.mark.parametrize("price", ["step", "token"])
def test_derivatives_match_finite_differences(clients, rate, price):
    load, rules = LOAD._replace(rate=rate), RULES._replace(clients=clients)
    down, up = (PRICES._replace(**{price: getattr(PRICES, price) * x}) for x in (0.85, 1.15))
    slopes = differentiate_run(costs_of(PRICES), load, rules, None)[1]
    predicted = Figures(*slopes @ (costs_of(up) - costs_of(down)))
    real = Figures(
        *np.nan_to_num(figures(load, rules, up)) - np.nan_to_num(figures(load, rules, down))
    )
    for name in ("tpot", "ttft", "running" if rate else "tokens_per_second"):
        assert getattr(predicted, name) == pytest.approx(getattr(real, name), rel=0.1), name


@pytest.mark.parametrize("closed", [False, True])
def test_lanes_give_the_mean_of_their_own_runs_and_its_derivatives(closed):
    """Each request is listed three times in a row, so that each of three lanes gets all of them."""
    random, costs = np.random.default_rng(0), costs_of(PRICES)
    inputs, outputs = random.integers(2, 900, 80), random.integers(1, 200, 80)
    arrivals = None if closed else np.arange(80) * 0.1
    once, rules = (
        Requests(inputs, outputs, 0 * inputs, arrivals),
        RULES._replace(clients=closed),
    )
    thrice = Requests._make(x if x is None else np.repeat(x, 3) for x in once)
    one, by_cost, _ = differentiate_run(costs, LOAD, rules, once)
    three, by_cost_of_three, _ = differentiate_run(
        costs, LOAD, rules._replace(lanes=3, clients=3 * closed), thrice
    )
    for name in ("ttft", "tpot", "tokens_per_second", "running", "busy"):
        at = Figures._fields.index(name)
        assert three[at] == pytest.approx(one[at])
        np.testing.assert_allclose(by_cost_of_three[at] * costs, by_cost[at] * costs, 1e-5, 1e-9)


def test_clients_that_do_not_divide_among_the_lanes_keep_them_all_busy():
    rates = [figures(LOAD, RULES._replace(lanes=4, clients=x)).tokens_per_second for x in (4, 5, 8)]
    assert rates[1] == pytest.approx(0.75 * rates[0] + 0.25 * rates[2], rel=0.02)


def test_clients_on_several_lanes_send_until_the_list_is_empty():
    listed = Requests(np.tile([1100, 100], 50), np.tile([10, 1010], 50), np.zeros(100))
    record = schedule(costs_of(PRICES), listed, RULES._replace(lanes=2, clients=2))
    ends = [record.last[record.lane == lane].max() for lane in (0, 1)]
    assert min(ends) > record.sent.max()
    assert np.all(np.diff(record.sent) >= 0)


@pytest.mark.parametrize("lanes", [1, 3, 8])
def test_a_prefill_replica_is_one_md1_queue_for_all_its_lanes(lanes):
    service, busy, costs = 0.1, 0.5, costs_of(reference.Prices(1e-5))
    costs[grid.PLACES["pool"]] = service
    load = LOAD._replace(output_tokens=2, rate=busy / service, requests=10_000)
    run = Figures(*simulate_run(costs, load, RULES._replace(pool=1, lanes=lanes), None).figures)
    assert run.ttft - service == pytest.approx(service * busy / (2 * (1 - busy)), rel=0.08)
    assert run.most_rate * lanes == pytest.approx(1 / service, rel=0.01)
