"""How a hardware parameter is declared: its meaning, unit, range and source."""

import dataclasses
import math
from typing import Any, Literal

import equinox as eqx

Scope = Literal["silicon", "library", "harness", "framework"]
"""What a value describes: the chip, the kernels that run on it, the benchmark that times them, or
the program that drives a whole model."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    """What is known about one leaf of `Hardware` before any value is given."""

    meaning: str
    unit: str
    """Empty for a ratio, a share, a count or a switch."""
    low: float
    high: float
    """With `low`: the valid range of a stated parameter, or a fitted one's calibration bounds."""
    whole: bool = False
    """Whether a real design needs a whole number here, as for a count of SMs."""
    scope: Scope = "silicon"
    prior: float | None = None
    """The value of a fitted parameter before any fit. None for a value that is stated."""
    spread: float = 0.0
    """The standard deviation of the prior's logarithm."""
    source: str = "the catalogue entry's sources"
    pinned: bool = False
    """The value is known from elsewhere, so calibration moves it only when asked to by name."""
    choices: tuple[float, ...] = ()
    """The values that real libraries use. Calibrating to a user's rows picks the best of them."""
    retired: str = ""
    """For a parameter that no longer has a role, what explains its effect now."""

    @property
    def fitted(self) -> bool:
        return self.prior is not None


def stated(
    meaning: str,
    unit: str = "",
    *,
    low: float,
    high: float = math.inf,
    whole: bool = False,
    choices: tuple[float, ...] = (),
) -> Any:
    """A value from a datasheet. `low` and `high` only catch mistakes such as a missing unit."""
    return eqx.field(
        metadata={"parameter": Parameter(meaning, unit, low, high, whole, choices=choices)}
    )


def feature(meaning: str) -> Any:
    """An architecture feature: 1 where the GPU has it, 0 where it does not."""
    return stated(meaning, low=0, high=1, whole=True)


def fitted(
    meaning: str,
    unit: str = "",
    *,
    prior: float,
    bounds: tuple[float, float],
    source: str = "estimate",
    spread: float = 0.5,
    scope: Scope = "library",
    pinned: bool = False,
) -> Any:
    """A value that calibration moves, within positive physical `bounds`, from a `prior`."""
    parameter = Parameter(
        meaning,
        unit,
        *bounds,
        scope=scope,
        prior=prior,
        spread=spread,
        source=source,
        pinned=pinned,
    )
    return eqx.field(metadata={"parameter": parameter})


def measured(
    meaning: str,
    unit: str,
    value: float,
    bounds: tuple[float, float],
    source: str = "github.com/RRZE-HPC/gpu-benches",
) -> Any:
    """A pinned value of the silicon: microbenchmarks give it, and all kernels share it."""
    return fitted(
        meaning, unit, prior=value, bounds=bounds, source=source, scope="silicon", pinned=True
    )


def share(meaning: str, prior: float) -> Any:
    """A fitted fraction whose prior is a loose estimate."""
    return fitted(meaning, prior=prior, bounds=(0.002, 1.0), spread=1.0)


def seconds(meaning: str, prior: float, high: float = 30e-6, scope: Scope = "library") -> Any:
    """A fitted overhead whose prior is a loose estimate."""
    return fitted(meaning, "s", prior=prior, bounds=(0.02e-6, high), spread=0.8, scope=scope)


def cycles(meaning: str, prior: float, scope: Scope = "library") -> Any:
    """A fitted cycle count whose prior is a loose estimate."""
    return fitted(
        meaning, "cycle", prior=prior, bounds=(prior / 50, prior * 12), spread=0.8, scope=scope
    )
