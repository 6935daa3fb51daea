"""Where a hardware description came from, and the record of its fit."""

import base64
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Metrics(_Record):
    """Predicted against measured time. Errors are fractions of the measured time."""

    rows: int
    mape: float
    """The mean absolute error. The next two are its median and its 95th percentile."""
    median_ape: float
    p95_ape: float
    pearson_r: float | None = None
    """None where it is undefined: a single row, or no spread."""
    log_pearson_r: float | None = None


class FamilyFit(_Record):
    """What one family of kernels was fitted to."""

    gpu: str
    stack: str
    data_sha256: str
    seed: int
    held_out: Metrics | None = None
    interval: tuple[float, float]
    """The 5th and 95th percentiles of log(measured / predicted)."""
    ranges: dict[str, tuple[float, float]]
    """The least and greatest value of each column among the fitted rows."""
    datasheet: dict[str, float]
    """The stated parameters that bear on this family, as they were in the fit."""


class Estimate(_Record):
    """A fitted parameter's prior and 90% interval."""

    prior: float
    low: float
    high: float
    identified: bool
    """Whether the rows, and not the prior, settle the value."""
    at_bound: bool


class FitRecord(_Record):
    """What a calibration was fitted to, and how well it knows each parameter."""

    families: dict[str, FamilyFit]
    parameters: dict[str, Estimate]
    covariance: str
    """The covariance of the logarithms of `parameters`, in their order: base64 of the lower
    triangle, row by row, as little-endian float32."""

    @staticmethod
    def pack(covariance: np.ndarray) -> str:
        triangle = covariance[np.tril_indices(len(covariance))]
        return base64.b64encode(triangle.astype("<f4").tobytes()).decode()

    def covariance_matrix(self) -> np.ndarray:
        lower = np.zeros((len(self.parameters),) * 2)
        lower[np.tril_indices(len(lower))] = np.frombuffer(base64.b64decode(self.covariance), "<f4")
        return lower + np.tril(lower, -1).T

    @model_validator(mode="after")
    def _check_covariance_size(self) -> Self:
        count = len(self.parameters)
        entries = count * (count + 1) // 2
        if len(base64.b64decode(self.covariance)) != entries * np.dtype("<f4").itemsize:
            raise ValueError("the covariance does not match the list of parameters")
        return self


class Origin(_Record):
    """Provenance. It is not part of the pytree, so no JAX transformation sees it."""

    name: str = "custom"
    description: str = ""
    sources: tuple[str, ...] = ()
    fit: FitRecord | None = None

    def status(self) -> str:
        """Whether this GPU was fitted, or whose fit it borrows."""
        fitted_on = sorted(
            {family.gpu for family in self.fit.families.values()} if self.fit else ()
        )
        if self.name in fitted_on:
            return "fitted"
        return f"borrows from {' and '.join(fitted_on)}" if fitted_on else "not fitted"
