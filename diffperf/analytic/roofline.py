"""The datasheet roofline: the time that peaks and bandwidths alone would allow."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.analytic.demand import demand
from diffperf.dtypes import COMPUTED
from diffperf.errors import InputError
from diffperf.hardware.model import Hardware
from diffperf.workload import Workload, names

BOUNDS = ("compute", "memory", "link")

_IS_FP32, _IS_FP64 = (np.array(COMPUTED) == dtype for dtype in ("fp32", "fp64"))


class Roofline(eqx.Module):
    """A workload under one GPU's roofs. Each array has the broadcast shape of the inputs."""

    flops: Array
    memory_bytes: Array
    """Each input and output, counted once."""
    peak: Array
    """FLOP/s at the workload's precision; for several, their work over their time."""
    bandwidth: Array
    """The DRAM's, in bytes a second."""
    tensor_flops: Array
    tensor_time: Array
    """The part of `compute_time` that is on tensor cores."""
    compute_time: Array
    memory_time: Array
    link_time: Array

    @property
    def time(self) -> Array:
        return jnp.maximum(jnp.maximum(self.compute_time, self.memory_time), self.link_time)

    @property
    def intensity(self) -> Array:
        """FLOPs for each byte of memory traffic."""
        return self.flops / jnp.maximum(self.memory_bytes, 1)

    @property
    def ridge(self) -> Array:
        """The intensity from which compute is the bound."""
        return self.peak / self.bandwidth

    @property
    def attainable(self) -> Array:
        """FLOP/s under the roof at this intensity."""
        return jnp.minimum(self.peak, self.intensity * self.bandwidth)

    @property
    def bound(self) -> Any:
        """The name in `BOUNDS` of the roof that sets `time`, or an array of names."""
        times = np.stack([self.compute_time, self.memory_time, self.link_time])
        return names(times.argmax(axis=0), BOUNDS)


def roofline(hardware: Hardware, workload: Workload) -> Roofline:
    """The roofline of a kernel, a collective, or the totals of a program or a model step.

    Nothing in it is fitted. It broadcasts and is differentiable, like `simulate`.
    """
    if not isinstance(hardware, Hardware) or not isinstance(workload, Workload):
        raise InputError("roofline needs hardware from dp.load_hardware, and then a workload")
    for dtype in sorted(workload.precisions()):
        hardware.require(dtype)
    return _roofline(hardware, workload)


@jax.jit
def _roofline(hw: Hardware, work: Workload) -> Roofline:
    flops, memory_bytes, link_bytes = demand(work)
    peaks = jnp.stack(jnp.broadcast_arrays(*map(hw.peak, COMPUTED)), axis=-1)
    lacking = jnp.where(flops > 0, jnp.inf, 0)
    times = jnp.where(peaks > 0, flops / jnp.maximum(peaks, 1), lacking)
    total, compute_time = flops.sum(axis=-1), times.sum(axis=-1)
    computes = total > 0
    peak = jnp.where(computes, total / jnp.where(computes, compute_time, 1), hw.peak("fp32"))
    on_cuda_cores = _IS_FP32 | (_IS_FP64 & (hw.sm.fp64_ratio == 0)[..., None])
    fields = {
        "flops": total,
        "memory_bytes": memory_bytes,
        "peak": peak,
        "bandwidth": hw.dram.bandwidth,
        "tensor_flops": jnp.where(on_cuda_cores, 0, flops).sum(axis=-1),
        "tensor_time": jnp.where(on_cuda_cores, 0, times).sum(axis=-1),
        "compute_time": compute_time,
        "memory_time": memory_bytes / hw.dram.bandwidth,
        "link_time": link_bytes / hw.link.bandwidth,
    }
    return Roofline(**dict(zip(fields, jnp.broadcast_arrays(*fields.values()), strict=True)))
