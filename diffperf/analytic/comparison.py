"""One accelerator against another: by their datasheets, and on a simulated workload."""

from typing import Any

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from diffperf.dtypes import tensor_dtype
from diffperf.errors import InputError
from diffperf.files import PathLike
from diffperf.hardware.files import load_hardware
from diffperf.hardware.model import Hardware
from diffperf.sim.result import CAUSES, Result
from diffperf.simulation import simulate
from diffperf.workload import Workload, size

_ACTIVITIES = {
    "launch": "launching kernels",
    "tensor": "tensor-core work",
    "vector": "work on CUDA cores",
    "issue": "issuing instructions",
    "l2": "waiting on L2 bandwidth",
    "dram": "waiting on DRAM bandwidth",
    "latency": "waiting on latency",
    "epilogue": "writing results",
    "quantisation": "padded tiles and idle SMs",
    "power": "the clock lost to the power limit",
    "link": "waiting on links",
    "bubble": "waiting for other ranks",
}
_NOTABLE = 0.03
"""The least shortfall, as a share of the candidate's time, that an explanation mentions."""
_MOST_REASONS = 3
_VISIBLE = 0.005
"""The least share of the time that does not print as 0%."""


class SimulatedComparison(eqx.Module):
    """One workload on two GPUs, beside the ratio of their peaks."""

    baseline: Result
    candidate: Result
    peak_ratio: Array

    @property
    def speedup(self) -> Array:
        return self.baseline.time / self.candidate.time

    @property
    def energy_ratio(self) -> Array:
        """The candidate's energy over the baseline's."""
        return self.candidate.energy / self.baseline.energy

    @property
    def efficiency_ratio(self) -> Array:
        """The simulated gain in work for each joule."""
        return self.baseline.energy / self.candidate.energy

    @property
    def seconds(self) -> dict[str, tuple[Array, Array]]:
        """The baseline's and the candidate's time charged to each cause."""

        def charged(result: Result, cause: str) -> Array:
            return result.stalls[cause] / result.cycles * result.time

        return {c: (charged(self.baseline, c), charged(self.candidate, c)) for c in CAUSES}

    @property
    def shortfall(self) -> dict[str, Array]:
        """For each cause, the share of the candidate's time that would go if that cause had
        sped up by the peak ratio. They sum to `1 - speedup / peak_ratio`."""
        return {
            cause: (after - before / self.peak_ratio) / self.candidate.time
            for cause, (before, after) in self.seconds.items()
        }

    def explain(self) -> str:
        """Why the speedup differs from the peak ratio, in words. For one workload and pair."""
        if np.ndim(self.baseline.time) or np.ndim(self.candidate.time):
            raise InputError("explain describes one comparison; read `shortfall` for a batch")
        for role, result in (("baseline", self.baseline), ("candidate", self.candidate)):
            if not 0 < result.time < np.inf:
                raise InputError(
                    f"the workload takes {result.time:g} s on the {role}, so it has no speedup; "
                    "give one that does some work and that both GPUs can run"
                )
        gap = 1 - float(self.speedup / self.peak_ratio)
        opening = (
            f"The simulated speedup is {self.speedup:.2f}x and the peak ratio "
            f"{self.peak_ratio:.2f}x"
        )
        if abs(gap) < _NOTABLE:
            return f"{opening}: this workload follows the peaks."
        blame = {cause: float(part) * np.sign(gap) for cause, part in self.shortfall.items()}
        first, *rest = sorted(blame, key=blame.__getitem__, reverse=True)[:_MOST_REASONS]
        reasons = [first, *(cause for cause in rest if blame[cause] >= _NOTABLE)]
        verb = "gains less" if gap > 0 else "gains more"
        lines = [f"  {self._describe(cause)}" for cause in reasons]
        return "\n".join([f"{opening}. What {verb} than the peak:", *lines])

    def _describe(self, cause: str) -> str:
        before, after = map(float, self.seconds[cause])
        old, new = before / float(self.baseline.time), after / float(self.candidate.time)
        change = f" (speedup {before / after:.2f}x)" if min(old, new) >= _VISIBLE else ""
        return (
            f"{_ACTIVITIES[cause]}: {old:.0%} of the baseline's time, "
            f"{new:.0%} of the candidate's{change}"
        )


class AcceleratorComparison(eqx.Module):
    """Is the upgrade worth it? A pytree, so it works under `jax.grad` and `jax.vmap`.

    Each GPU is a catalogue name, a hardware file or a `Hardware`. Both peaks are dense and taken
    at one `precision`; None means fp16. Every ratio is the candidate over the baseline.
    """

    baseline: Hardware
    candidate: Hardware
    precision: str | None = eqx.field(static=True)
    baseline_device_hours: Array | None

    def __init__(
        self,
        baseline: PathLike | Hardware,
        candidate: PathLike | Hardware,
        precision: Any = None,
        baseline_device_hours: ArrayLike | None = None,
    ):
        self.baseline, self.candidate = load_hardware(baseline), load_hardware(candidate)
        self.precision = None if precision is None else tensor_dtype(precision)
        hours = baseline_device_hours
        self.baseline_device_hours = None if hours is None else size("hours", hours, zero=True)
        self.baseline.require(self.dtype)
        self.candidate.require(self.dtype)

    @property
    def dtype(self) -> str:
        """The precision of the peaks."""
        return self.precision or "fp16"

    @property
    def peak_ratio(self) -> Array:
        return self.candidate.peak(self.dtype) / self.baseline.peak(self.dtype)

    @property
    def tdp_ratio(self) -> Array:
        return self.candidate.power.tdp / self.baseline.power.tdp

    @property
    def efficiency_ratio(self) -> Array:
        """The gain in peak FLOP/s for each watt of TDP."""
        return self.peak_ratio / self.tdp_ratio

    def equivalent_hours(self, hours: ArrayLike) -> Array:
        """The candidate's hours for the work of these hours on the baseline, both at peak."""
        return size("hours", hours, zero=True) / self.peak_ratio

    @property
    def candidate_device_hours(self) -> Array | None:
        hours = self.baseline_device_hours
        return None if hours is None else hours / self.peak_ratio

    def simulate(self, workload: Workload, *, smooth: bool = False) -> SimulatedComparison:
        """Run one workload on both GPUs. Give it the comparison's precision."""
        return SimulatedComparison(
            simulate(self.baseline, workload, smooth=smooth),
            simulate(self.candidate, workload, smooth=smooth),
            self.peak_ratio,
        )


class _Scenario:
    """A class attribute that loads its GPUs when it is read, not at import."""

    def __init__(self, baseline: str, candidate: str, hours: float | None = None):
        self._arguments = baseline, candidate, None, hours

    def __get__(self, instance: object, owner: type | None = None) -> AcceleratorComparison:
        return AcceleratorComparison(*self._arguments)


class Scenarios:
    """Ready-made comparisons."""

    V100ToB200 = _Scenario("v100", "b200")
    V100ToH100 = _Scenario("v100", "h100", hours=10_000.0)
