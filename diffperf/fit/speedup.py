"""The ratio between two GPUs' times for one workload, with its 90% interval."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.files import PathLike
from diffperf.fit import domain
from diffperf.fit.carry import Outcome, shift
from diffperf.fit.rows import FITTED
from diffperf.fit.uncertainty import Z90
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.kernels.attention import Attention
from diffperf.kernels.elementwise import Elementwise
from diffperf.kernels.gemm import Gemm
from diffperf.kernels.latent import LatentAttention
from diffperf.kernels.moe import Moe
from diffperf.kernels.profile import Profile
from diffperf.kernels.scan import Scan
from diffperf.sim.collective import Collective
from diffperf.sim.experts import Dispatch
from diffperf.simulation import simulate, unchecked
from diffperf.workload import Workload


class Speedup(NamedTuple):
    """Baseline time over candidate time, with its 90% interval."""

    ratio: np.ndarray
    low: np.ndarray
    high: np.ndarray


_FAMILIES = {
    Gemm: "gemm_bf16",
    Attention: "attention_prefill",
    Elementwise: "elementwise",
    Moe: "moe",
    Collective: "collective",
    LatentAttention: "latent_attention",
    Scan: "scan",
    Dispatch: "dispatch",
}


def _log_slopes(hardware: Hardware, work: Workload, shape: tuple[int, ...]) -> dict[str, Any]:
    """The derivative of log time by the logarithm of each fitted parameter.

    Each row has its own copy of the parameters, so that one gradient gives all rows' derivatives.
    """

    def total(values: dict[str, Array]) -> Array:
        return jnp.log(unchecked(work, hardware.replace(values), False).time).sum()

    values = {path: np.broadcast_to(hardware.get(path), shape) for path in FITTED}
    slopes = jax.device_get(jax.grad(total)(values))
    return {path: slopes[path] * values[path] for path in FITTED}


def speedup(
    baseline: Hardware | PathLike, candidate: Hardware | PathLike, workload: Workload
) -> Speedup:
    """How much faster `candidate` runs a workload, and how sure that is. Not traceable.

    Errors that the two share cancel. What is left is the fitted parameters' uncertainty, and
    the error that the model has shown on measured ratios between GPUs this far apart.
    """
    baseline, candidate = load_hardware(baseline), load_hardware(candidate)
    results = simulate(baseline, workload), simulate(candidate, workload)
    ratio = np.asarray(results[0].time / results[1].time, float)
    if isinstance(workload, Profile):
        half_width = domain.carry_error(shift(*map(Outcome.of, jax.device_get(results))))
    else:
        half_width = _library_half_width(baseline, candidate, workload, ratio.shape)
    return Speedup(ratio, ratio * np.exp(-half_width), ratio * np.exp(half_width))


def _library_half_width(
    baseline: Hardware, candidate: Hardware, workload: Workload, shape: tuple[int, ...]
) -> np.ndarray:
    """The 90% half-width of the log speedup, for any workload but a profiled kernel."""
    first, second = (_log_slopes(hw, workload, shape) for hw in (baseline, candidate))
    if baseline.origin.fit == candidate.origin.fit:
        variance = _variance(baseline, {path: first[path] - second[path] for path in FITTED})
    else:
        variance = _variance(baseline, first) + _variance(candidate, second)

    # A program or a model step may lean on any family, so it takes the worse of two.
    families = (
        [_FAMILIES[type(workload)]] if type(workload) in _FAMILIES else ["gemm_bf16", "collective"]
    )
    mismatch = max(domain.ratio_error(baseline, candidate, family) for family in families)
    return np.hypot(Z90 * np.sqrt(variance), mismatch)


def _variance(hardware: Hardware, slopes: dict[str, np.ndarray]) -> np.ndarray:
    """The variance of a quantity with these slopes by the fitted parameters' logarithms.

    A parameter that no fit covers has its prior's spread.
    """
    fit = hardware.origin.fit
    known = list(fit.parameters) if fit else []
    variance = sum(
        (slopes[path] * PARAMETERS[path].spread) ** 2 for path in FITTED if path not in known
    )
    if fit:
        zero = np.zeros_like(slopes[FITTED[0]])
        stacked = np.stack([slopes.get(path, zero) for path in known], axis=-1)
        variance = variance + np.einsum("...i,ij,...j", stacked, fit.covariance_matrix(), stacked)
    return np.maximum(variance, 0)
