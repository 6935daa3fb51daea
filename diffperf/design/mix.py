"""Weighted mixes of workloads, and the figures that a design is judged by."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from diffperf.arrays import xp
from diffperf.design.profiles import anchored
from diffperf.errors import InputError
from diffperf.hardware.model import Hardware
from diffperf.kernels.base import Kernel
from diffperf.models.step import Step
from diffperf.serving.server import require_capacity
from diffperf.sim.compiling import inside_jit
from diffperf.sim.result import CAUSES
from diffperf.simulation import evaluate, require_room, unchecked
from diffperf.workload import Workload, size, traced

Weighted = Workload | tuple[Workload, float]

_RESOURCES = ("threads", "registers", "shared_memory", "tensor_memory")


class Outcome(NamedTuple):
    """One run of each workload of a mix. An array of kernels runs one after another."""

    time: Array
    """Infinite if a tile does not fit, or if a rate of arrivals overloads a server."""
    energy: Array
    power: Array
    memory_bytes: Array
    stalls: Array
    """Cycles, with `CAUSES` along the last axis."""
    ttft: Array
    gpu_time: Array
    """The GPU-seconds of one output token. Both are 0 unless it is a server."""
    block: Array
    """The share of an SM's scarcest resource that one thread block takes."""


class Mix(eqx.Module):
    """Workloads, each with the number of times that it runs."""

    workloads: tuple[Workload, ...]
    weights: Array
    names: tuple[str, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, given: "MixLike") -> "Mix":
        if isinstance(given, Mix):
            return given
        if isinstance(given, Mapping):
            named = {str(name): _pair(item) for name, item in given.items()}
        elif isinstance(given, list | tuple) and not _is_pair(given):
            named = {f"workload_{i}": _pair(item) for i, item in enumerate(given, 1)}
        else:
            named = {"workload": _pair(given)}
        if not named:
            raise InputError("the mix is empty; give at least one workload")
        workloads, weights = zip(*named.values(), strict=True)
        return cls(workloads, np.array(weights), tuple(named))  # type: ignore[arg-type]

    @property
    def serves(self) -> bool:
        """Whether any of its workloads is a server."""
        return any(map(_serves, self.workloads))

    def anchored(self, hardware: Hardware) -> "Mix":
        """This mix with each profile that does not know its GPU taken as one of `hardware`."""
        workloads = tuple(anchored(work, hardware) for work in self.workloads)
        return Mix(workloads, self.weights, self.names)

    def require(self, hardware: Hardware) -> None:
        """Raise if the GPU lacks a precision that the mix needs."""
        for dtype in sorted(set().union(*(work.precisions() for work in self.workloads))):
            hardware.require(dtype)

    def require_room(self, hardware: Hardware, time: Any) -> None:
        """Raise if `time` is infinite because a tile does not fit or a server is overloaded."""
        if not traced(time) and np.isinf(time).any():
            for work in self.workloads:
                require_room(work, hardware)
                if _serves(work):
                    require_capacity(unchecked(work, hardware, False), hardware)

    def normalized(self, hardware: Hardware) -> "Mix":
        """This mix with each weight read as a share of one second on `hardware`."""
        shares, times = self.weights / self.weights.sum(), np.asarray(self.run(hardware).time)
        self.require_room(hardware, times)
        return Mix(self.workloads, shares / times, self.names)

    def run(self, hardware: Hardware, smooth: bool = False) -> Outcome:
        """Simulate each workload on one design. Under `jit`, those of one structure share code."""
        alike: dict[Any, list[int]] = {}
        for index, work in enumerate(self.workloads):
            leaves, tree = jax.tree.flatten(work)
            # A step that is not traced has a much shorter program of its own.
            shares = inside_jit() and (traced(leaves) or not isinstance(work, Step))
            alike.setdefault((tree, *map(np.shape, leaves)) if shares else index, []).append(index)
        run, parts = functools.partial(_run_one, hardware=hardware, smooth=smooth), []
        for indices in alike.values():
            works = [self.workloads[i] for i in indices]
            if len(works) > 1:
                parts.append(jax.vmap(run)(jax.tree.map(lambda *xs: xp.stack(xs), *works)))
            else:
                parts.append(jax.tree.map(lambda x: xp.reshape(x, (1, *np.shape(x))), run(*works)))
        order = np.argsort(np.concatenate(list(alike.values())))
        return jax.tree.map(lambda *xs: xp.take(xp.concatenate(xs), order, 0), *parts)


MixLike = Mix | Weighted | Sequence[Weighted] | Mapping[str, Weighted]
"""A workload, or several in a list or by name. Each may be paired with how often it runs."""


def _serves(work: Workload) -> bool:
    return getattr(work, "phase", None) == "serve"


def _run_one(work: Any, hardware: Hardware, smooth: bool) -> Outcome:
    result: Any = (evaluate if inside_jit() else unchecked)(work, hardware, smooth)
    needed = sum(getattr(result, name, 0.0) for name in ("memory_bytes", "reserve_bytes"))
    ttft = xp.max(result.ttft if _serves(work) else 0.0)
    with np.errstate(invalid="ignore"):
        return Outcome(
            time=xp.where(xp.isinf(ttft), np.inf, result.time.sum()),
            energy=result.energy.sum(),
            power=result.energy.sum() / result.time.sum(),
            memory_bytes=xp.max(needed),
            stalls=xp.stack([result.stalls[cause].sum() for cause in CAUSES]),
            ttft=ttft,
            gpu_time=xp.sum(work.gpus / result.tokens_per_second if _serves(work) else 0.0),
            block=_largest_block(work, result),
        )


def _largest_block(work: Workload, result: Any) -> Any:
    if not isinstance(work, Kernel):
        return xp.where(xp.isinf(result.time).any(), 2.0, 0.0)
    rooms = [result.counters[f"blocks_by_{name}"].min() for name in _RESOURCES]
    return 1 / xp.maximum(xp.min(xp.stack(rooms)), 0.01)


def _is_pair(item: Any) -> bool:
    return (
        isinstance(item, list | tuple)
        and len(item) == 2
        and not isinstance(item[1], Workload | list | tuple)
    )


def _pair(item: Any) -> tuple[Workload, Any]:
    work, weight = item if _is_pair(item) else (item, 1.0)
    if not isinstance(work, Workload):
        raise InputError(
            f"a mix holds workloads such as dp.Gemm, or (workload, weight) pairs, not {work!r:.40}"
        )
    if np.ndim(weight := size("weight", weight)):
        raise InputError("a workload's weight must be one number")
    return work, weight
