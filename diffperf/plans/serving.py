"""The deployments that meet latency limits, on the front of throughput against time per token.

Each layout's concurrency is doubled until a limit breaks or throughput stops rising. The best
layouts are then refined, and tried with a separate pool for prompts.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from diffperf.checks import whole_number
from diffperf.errors import InputError
from diffperf.hardware.model import Hardware
from diffperf.models.config import load_model
from diffperf.models.layers import Model
from diffperf.models.layout import divisors, expert_choices
from diffperf.models.step import Step
from diffperf.plans.choices import NODE_GPUS, options, tensor_widths
from diffperf.plans.front import Layout, front
from diffperf.serving.server import Server, SteadyState
from diffperf.serving.traffic import serve
from diffperf.units import format_quantity, parse_quantity
from diffperf.workload import size

_DEGREES = ("tp", "pp", "dp", "ep")
_LENGTH_SPREAD = 0.2
"""Requests of exactly one length would move in waves, which real traffic does not."""
_MOST_STAGES = 8
_MOST_CLIENTS = 2048
"""The search stops at this many clients for each replica."""
_LEAST_GAIN = 1.03
"""It also stops when throughput rises by less than this factor."""
_REFINED = 3
"""How many of the best layouts are refined."""
_RESOLUTION = 32
"""Refining finds the largest concurrency to within one part in this many."""
_POOL_SPLITS = 8
"""The GPUs are split between decoding and a prefill pool in steps of one part in this many."""
_LIMITS = {"ttft_s": "time to first token", "tpot_s": "time per output token"}


def _precisions(hw: Hardware, model: Model, fixed: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The checkpoint as it is, and fp8 if it is not quantised. Four bits cost accuracy, so they are
    only used when asked for."""
    if "dtype" in fixed or "weights_dtype" in fixed or hw.lacks("fp8"):
        return [{}]
    return [{}, {"kv_dtype": "fp8"} | ({} if model.is_quantised else {"dtype": "fp8"})]


def shapes_to_try(
    model: Model, gpus: int, domain: int, fixed: Mapping[str, Any]
) -> Iterator[dict[str, int]]:
    """The degrees of parallelism to try. Replicas fill as many of the GPUs as they can."""
    widths = options(fixed, "tp", tensor_widths(model, domain))
    depths = options(fixed, "pp", [x for x in divisors(_MOST_STAGES) if x <= len(model.layers)])
    for tp, pp in itertools.product(widths, depths):
        available = gpus - fixed.get("prefill_replicas", 0) * fixed.get("prefill_tp", tp)
        dp = fixed.get("dp", available // (tp * pp))
        if dp < 1 or tp * pp * dp > available:
            continue
        valid = expert_choices(model, tp * dp)
        # Experts are divided by width, among a replica, or among many replicas that run in step.
        many = min(NODE_GPUS, valid[-1])
        usual = [ep for ep in valid if ep in (1, tp) or (pp == 1 and ep > tp and ep >= many)]
        for ep in options(fixed, "ep", usual):
            if ep in valid:
                yield {"tp": tp, "pp": pp, "dp": dp, "ep": ep}


def with_prefill_pools(
    model: Model, gpus: int, domain: int, choices: Mapping[str, Any], fixed: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The same replicas, with some of the GPUs given to a pool for prompts."""
    tp, pp, ep = choices["tp"], choices["pp"], choices["ep"]
    group = ep // math.gcd(ep, tp)  # The replicas that share one set of experts.
    group_gpus = group * tp * pp
    groups = gpus // group_gpus
    prefill_tp = fixed.get("prefill_tp", max(tensor_widths(model, min(domain, group_gpus))))
    splits = {round(groups * parts / _POOL_SPLITS) for parts in range(1, _POOL_SPLITS)}
    for dp in options(fixed, "dp", [group * x for x in sorted(splits - {0, groups})]):
        if replicas := (gpus - dp * tp * pp) // prefill_tp:
            yield {**choices, "dp": dp, "prefill_tp": prefill_tp, "prefill_replicas": replicas}


class _Search:
    """Simulates layouts with the `given` arguments of `serve`, and keeps all that it has tried."""

    def __init__(
        self,
        hw: Hardware,
        model: Any,
        gpus: int,
        limits: Mapping[str, float],
        given: Mapping[str, Any],
    ):
        self.hw, self.model, self.gpus, self.limits, self.given = hw, model, gpus, limits, given
        self.tried: list[Layout] = []
        self._runs: dict[tuple[Any, ...], SteadyState] = {}
        """Kept by layout and clients, since refining a layout climbs through the same ones."""

    def excess(self, layout: Layout) -> float:
        """The largest ratio of a latency to its limit. Above 1, the layout breaks that limit."""
        return max(layout[name] / limit for name, limit in self.limits.items())

    def broken(self, layout: Layout) -> str:
        """The limits that it breaks, in words."""
        return " and ".join(
            f"a {_LIMITS[name]} of {format_quantity(layout[name], 's')} against the "
            f"{name.removesuffix('_s')} limit of {format_quantity(limit, 's')}"
            for name, limit in self.limits.items()
            if layout[name] > limit
        )

    def step(self, choices: Mapping[str, Any]) -> Step:
        return serve(self.model, **{"concurrency": 1, **choices, **self.given})

    def climb(self, choices: Mapping[str, Any], refine: bool = False) -> Layout | None:
        """A layout at its best concurrency, or None if it does not fit or meet the limits."""
        step = self.step(choices)
        server, replicas, described = Server(step, self.hw), int(step.dp), _described(step)
        if not server.fits:
            return None

        def run(clients: int) -> Layout:
            if (key := (*described.values(), clients)) not in self._runs:
                self._runs[key] = server.closed_loop(clients)
            ttft, tpot, tokens, bottleneck = self._runs[key]
            figures: Layout = {"ttft_s": ttft, "tpot_s": tpot, "tokens_per_second": tokens}
            figures["tokens_per_second_per_gpu"] = tokens / self.gpus
            figures["bottleneck"] = bottleneck
            self.tried.append(described | {"concurrency": clients} | figures)
            return self.tried[-1]

        if "concurrency" in self.given:
            only = run(self.given["concurrency"])
            return only if self.excess(only) <= 1 else None
        best, each = None, 1  # `each` counts the clients of one replica.
        while each <= _MOST_CLIENTS and self.excess(now := run(each * replicas)) <= 1:
            if best and now["tokens_per_second"] < _LEAST_GAIN * best["tokens_per_second"]:
                return best
            best, each = now, each * 2
        low, high = each // 2, min(each, _MOST_CLIENTS)
        while refine and best and high - low > max(low // _RESOLUTION, 1):
            middle = (low + high) // 2
            if self.excess(now := run(middle * replicas)) <= 1:
                low, best = middle, now
            else:
                high = middle
        return best

    def throughput(self, choices: Mapping[str, Any]) -> float:
        """The tokens a second of what `climb` finds, or 0."""
        best = self.climb(choices)
        return best["tokens_per_second"] if best else 0


def _described(step: Step) -> Layout:
    pool = step.traffic.prefill_replicas
    return {name: int(getattr(step, name)) for name in _DEGREES} | {
        "dtype": "checkpoint" if step.model.is_quantised else step.precision("dtype"),
        "kv_dtype": step.precision("kv_dtype"),
        "stack": step.stack,
        "disaggregated": bool(pool),
        "prefill_replicas": int(pool),
        "prefill_tp": int(step.traffic.prefill_tp * (pool > 0)),
        "gpus": int(step.gpus),
    }


def _nearest_miss(search: _Search) -> InputError:
    if not search.tried:
        return InputError(
            f"the model and one request do not fit on {search.gpus} x {search.hw.name} in any "
            "layout; use more GPUs or a narrower dtype"
        )
    nearest = min(search.tried, key=search.excess)
    layout = ", ".join(f"{name}={nearest[name]}" for name in (*_DEGREES, "dtype", "concurrency"))
    return InputError(
        f"no deployment meets the limits: the nearest ({layout}) has {search.broken(nearest)}; "
        "raise the limit, or use more or faster GPUs"
    )


def _positive(name: str, value: Any, unit: str) -> float:
    return float(size(name, parse_quantity(value, unit, name)))


def _leading(
    search: _Search, shapes: list[dict[str, int]], precisions: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The few combinations of a shape and a precision that have the most throughput."""
    found: list[tuple[float, dict[str, Any]]] = []
    least_fitting_pp: dict[Any, int] = {}
    for precision, shape in itertools.product(precisions, sorted(shapes, key=lambda x: x["pp"])):
        # Stages only add latency, so they are doubled only once beyond where the model first fits.
        kind = (shape["tp"], shape["ep"] > 1, str(precision))
        if shape["pp"] > 2 * least_fitting_pp.get(kind, math.inf):
            continue
        tried_before = len(search.tried)
        throughput = search.throughput(shape | precision)
        if len(search.tried) > tried_before:  # It fits.
            least_fitting_pp.setdefault(kind, shape["pp"])
            found.append((throughput, shape | precision))
    return [choices for _, choices in sorted(found, key=lambda x: -x[0])[:_REFINED]]


def plan_serving(
    hw: Hardware, model: Any, gpus: int, **given: Any
) -> tuple[list[Layout], list[Layout]]:
    """The front, with the most throughput first, and every layout that was simulated.

    Whatever is `given` is held fixed.
    """
    limits = {
        f"{x}_s": _positive(x, given.pop(x), "s") if x in given else math.inf
        for x in ("ttft", "tpot")
    }
    price = _positive("price", given.pop("price"), "") if "price" in given else math.nan
    disaggregated = given.pop("disaggregated", None)
    read = load_model(model, checkpoint="dtype" not in given and "weights_dtype" not in given)
    for name, least in (("prefill_replicas", 0), ("prefill_tp", 1)):
        if name in given:
            given[name] = whole_number(name, given[name], least, gpus)
    domain = int(hw.link.domain)
    shapes = list(shapes_to_try(read, gpus, domain, given))
    if not shapes:
        raise InputError(
            f"no layout with the given tp, pp, dp and ep divides the model on {gpus} GPUs"
        )
    others = {name: x for name, x in given.items() if name not in _DEGREES}
    search = _Search(hw, read, gpus, limits, {"length_spread": _LENGTH_SPREAD} | others)
    for dtype in sorted(search.step(shapes[0]).precisions()):
        hw.require(dtype)

    leading = _leading(search, shapes, _precisions(hw, read, given))
    if disaggregated is not False and "prefill_replicas" not in given:
        pools = [x for each in leading for x in with_prefill_pools(read, gpus, domain, each, given)]
        leading += sorted(pools, key=search.throughput, reverse=True)[:_REFINED]
    for choices in leading:
        search.climb(choices, refine=True)
    if disaggregated and search.tried:
        search.tried = [layout for layout in search.tried if layout["disaggregated"]]
        if not search.tried:
            raise InputError(
                f"no layout on {gpus} x {hw.name} leaves room for a prefill pool; use more GPUs "
                "or fewer replicas, or drop disaggregated"
            )

    # Refining a layout climbs through the same concurrencies again.
    tried = list({tuple(layout.items()): layout for layout in search.tried}.values())
    meeting = [layout for layout in tried if search.excess(layout) <= 1]
    if not meeting:
        raise _nearest_miss(search)
    for layout in tried:
        tokens_an_hour = layout["tokens_per_second_per_gpu"] * 3600
        dollars = price / tokens_an_hour * 1e6 if tokens_an_hour else math.nan
        layout["dollars_per_million_tokens"] = None if np.isnan(dollars) else dollars
        if broken := search.broken(layout):
            layout["breaks"] = f"it has {broken}"
    return front(meeting, lambda x: (-x["tokens_per_second"], x["tpot_s"])), tried
