"""A server's costs: its kernels' tables, with what its stack, drafts and prefill pool add."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.arrays import xp
from diffperf.hardware.model import Hardware
from diffperf.models.rank import present
from diffperf.models.step import Step
from diffperf.serving import grid
from diffperf.serving.settings import pool_step
from diffperf.serving.stacks import of_stack
from diffperf.serving.tables import COLUMNS, KINDS, step_tables
from diffperf.sim.result import CAUSES
from diffperf.sim.stages import prepare


class Scale(NamedTuple):
    """What turns a server's tables into its costs."""

    stack_code: Any
    layers: Any
    eager: Any
    """1 if the host launches every layer, and 0 with CUDA graphs."""
    draft_tokens: Any
    """None without speculative decoding."""
    shards_per_link: Any
    """How many ranks' shares of a cache each link carries from the prefill pool."""
    gpus: Any
    """The GPUs of both pools. A cache takes the fast links only if one domain holds them all."""


def scale_of(step: Step) -> Scale:
    traffic, zero = step.traffic, 0 * step.tp
    return Scale(
        stack_code=step.stack_code,
        layers=zero + len(step.model.layers),
        eager=zero + (not step.cuda_graph),
        draft_tokens=traffic.draft_tokens if present(traffic.draft_tokens) else None,
        shards_per_link=step.tp / xp.minimum(step.tp, traffic.prefill_tp),
        gpus=step.gpus,
    )


def tables_of(step: Step, hw: Hardware, smooth: bool) -> tuple[Any, Any]:
    """The `step_tables` of a server, and those of its prefill pool or None."""
    pool = step_tables(prepare(pool_step, step), hw, smooth) if step.disaggregated else None
    return step_tables(step, hw, smooth), pool


def _interpolation(part: str, sizes: list[np.ndarray]) -> np.ndarray:
    """[size, cell]: the weights of the cells that give a part's cost at each size."""
    return grid.spread(part, sizes, np.eye(len(sizes[0])))


class _Sums(NamedTuple):
    """[cell, cell]: matrices that add up the parts of a pass, at the sizes of some cells."""

    layers: np.ndarray
    """For each decode cell, a pass through all layers."""
    head: np.ndarray
    """For each decode cell, a pass through the output head."""
    prompt: np.ndarray
    """For each pool cell, one whole prompt."""


@functools.cache
def _sums() -> _Sums:
    layers, head, prompt = np.zeros((3, grid.CELLS, grid.CELLS), np.float32)
    (batch, length), (tokens,) = grid.points("decode"), grid.points("pool")
    layers[grid.PLACES["decode"]] = (
        _interpolation("own", [batch])
        + _interpolation("shared", [batch])
        + _interpolation("decode", [batch, length])
    )
    head[grid.PLACES["decode"]] = _interpolation("head", [batch])
    prompt[grid.PLACES["pool"]] = (
        _interpolation("own", [tokens])
        + _interpolation("shared", [tokens])
        + _interpolation("prompt", [tokens, np.zeros_like(tokens)])
        + _interpolation("head", [np.ones_like(tokens)])
    )
    return _Sums(layers, head, prompt)


def _host_times(hw: Hardware, scale: Scale) -> grid.Host:
    own = functools.partial(of_stack, hw.runtime, scale.stack_code)
    eager_launch = scale.eager * scale.layers * hw.runtime.eager_layer
    bandwidth = jnp.where(
        scale.gpus <= hw.link.domain,
        hw.link.bandwidth * hw.link.efficiency,
        hw.nic.bandwidth * hw.nic.efficiency,
    )
    return grid.Host(
        step=own("step"),
        sequence=own("sequence"),
        prompt_launch=jnp.maximum(scale.layers * own("layer_launch"), eager_launch),
        decode_launch=eager_launch,
        request=own("request"),
        token=own("token"),
        transfer=scale.shards_per_link / bandwidth,
    )


def cost_vector(hw: Hardware, scale: Scale, tables: Array, pool_tables: Array | None) -> Array:
    """[kind, cell, column]: a stack's costs. The host's are among the last kind's times."""
    sums, kernels = _sums(), tables
    if scale.draft_tokens is not None:  # Each token of a draft takes one more layer, and the head.
        kernels += scale.draft_tokens * (sums.layers / scale.layers + sums.head) @ tables
    if pool_tables is not None:
        kernels += sums.prompt @ pool_tables
    factors = jnp.stack([of_stack(hw.runtime, scale.stack_code, kind) for kind in KINDS])[:, None]
    time, floor = kernels[..., 0], kernels[..., 1]
    stretch = (floor + factors * (time - floor)) / jnp.where(time > 0, time, 1)
    in_seconds = np.isin(COLUMNS, ("time", *CAUSES))[: tables.shape[-1]]
    costs = kernels * jnp.where(in_seconds, stretch[..., None], 1)
    return costs.at[-1, grid.PLACES["host"], 0].set(jnp.stack(_host_times(hw, scale)))
