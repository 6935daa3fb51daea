"""A server's result, from the figures of one of its schedulers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from diffperf.hardware.model import Hardware
from diffperf.models import footprint
from diffperf.models.result import StepResult, peak_rate
from diffperf.models.step import Step
from diffperf.serving import grid
from diffperf.serving.figures import Figures, in_steps
from diffperf.serving.settings import Setting
from diffperf.serving.tables import COLUMNS, KINDS
from diffperf.sim.power import idle_power
from diffperf.sim.result import CAUSES


class ServeResult(StepResult):
    """A simulated server. `time` is the mean time per output token, and `energy` and the other
    totals are those of one GPU in that time."""

    ttft: Array
    """The mean time to first token. It is infinite if a `rate` overloads the server."""
    ttft_p50: Array
    ttft_p99: Array
    tpot_p50: Array
    tpot_p99: Array
    goodput: Array
    """The output tokens a second of the requests that meet both limits."""
    running: Array
    """The mean requests in a replica's batch."""
    preemptions: Array
    most_rate: Array
    """The requests a second that it keeps up with, given a `rate` or a list that overloads it."""
    overloaded: Array
    unfit_request: Array
    """The number of the first request that cannot fit even alone, or 0."""
    prefill_fits: Array
    """Whether a replica of the prefill pool holds the weights and the longest prompt's cache."""

    @property
    def tpot(self) -> Array:
        return self.time


class Sizes(NamedTuple):
    """What a result needs to know of its step."""

    tp: Any
    dp: Any
    gpus: Any
    prefill_tp: Any
    dtype_code: Any
    clients: Any
    """Of one replica in a closed loop, and otherwise 0."""
    full_bytes: Any
    """The cache of one request at its full length."""


def sizes_of(step: Step) -> Sizes:
    full = footprint.state_bytes(step, step.rank(), step.context + step.output_tokens).max()
    clients = step.traffic.concurrency / step.dp
    return Sizes(
        step.tp, step.dp, step.gpus, step.traffic.prefill_tp, step.peak_code, clients, full
    )


def result_fields(
    hw: Hardware, given: tuple[Sizes, Setting, Array, Array, Array]
) -> dict[str, Any]:
    """The fields of a `ServeResult`, from the server's costs and what `simulate_run` returned."""
    sizes, setting, costs, vector, usage = given
    figures, lanes, clock = Figures(*vector), setting.rules.lanes, hw.sm.clock
    # The share of all GPUs that each cell's work takes, while it runs.
    cell_gpus = jnp.where(grid.OF_POOL, sizes.prefill_tp, sizes.tp * setting.rules.width)
    shares = cell_gpus * lanes / sizes.gpus
    time = figures.tpot
    # What the mean GPU spends during one output token, in which it may also be idle.
    total = dict(zip(COLUMNS, time * jnp.einsum("c,kcx->x", usage * shares, costs), strict=True))
    # [kind, column]: what the token itself waits for.
    spent = time * jnp.einsum("c,kcx->kx", in_steps(usage, figures), costs)
    path = dict(zip(COLUMNS, spent.sum(0), strict=True))
    network = spent[KINDS.index("network"), 0]
    waiting = jnp.maximum(time - path["time"], 0)
    stalls = {cause: path[cause] + waiting * (cause == "launch") for cause in CAUSES}
    lanes_per_replica = lanes / sizes.dp
    peak = figures.peak_bytes * lanes_per_replica
    prefix = setting.rules.slope * setting.load.prefix_tokens  # All clients share one copy.
    cache = jnp.where(sizes.clients > 0, sizes.clients * (sizes.full_bytes - prefix) + prefix, peak)
    memory = setting.memory._replace(kv_cache=cache)
    needed = sum(memory)
    return {
        "time": time,
        "energy": total["energy"] + idle_power(hw) * time,
        "cycles": time * clock,
        "stalls": {cause: x * clock for cause, x in stalls.items()},
        "flops": total["flops"],
        "dram_bytes": total["dram_bytes"],
        "sm_share": jnp.minimum(total["time"] / time, 1),
        "compute": path["time"] - network,
        "hidden_communication": 0 * time,
        "exposed_communication": network,
        "bubble": 0 * time,
        "host": waiting,
        "memory": memory._asdict(),
        "memory_bytes": needed,
        "reserve_bytes": 0 * needed,
        "fits": (needed <= hw.dram.capacity)
        & (figures.unfit == 0)
        & (setting.pool_fits > 0)
        & ((figures.short_of_room == 0) | (sizes.clients == 0)),
        "tokens_per_second": figures.tokens_per_second * lanes,
        "mfu": total["flops"] / (time * peak_rate(sizes.dtype_code, hw)),
        "sequences": figures.peak_running * lanes_per_replica,
        **{
            name: getattr(figures, name)
            for name in ("ttft", "ttft_p50", "ttft_p99", "tpot_p50", "tpot_p99")
        },
        "goodput": figures.goodput * lanes,
        "running": figures.running * lanes_per_replica,
        "preemptions": figures.preemptions * lanes,
        "most_rate": figures.most_rate * lanes,
        "overloaded": figures.overloaded == 1,
        "unfit_request": figures.unfit,
        "prefill_fits": setting.pool_fits > 0,
    }
