"""The `Hardware` pytree."""

import dataclasses
import operator
import typing
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from diffperf.dtypes import DTYPES, WEIGHTS_ONLY, tensor_dtype
from diffperf.errors import InputError, unknown
from diffperf.hardware.attention import AttentionKernel, AttentionStack, CacheWrite
from diffperf.hardware.changes import resolve
from diffperf.hardware.chip import L2, SM, Dram, Package, Power
from diffperf.hardware.fields import Parameter, Scope
from diffperf.hardware.interconnect import CollectiveStack, Link, Nic
from diffperf.hardware.layers import DispatchStack, Latent, Quantised, QuantisedExperts, ScanStack
from diffperf.hardware.matmul import Dense, GemmStack, Routing, Template, Tiles
from diffperf.hardware.origin import Origin
from diffperf.hardware.retired import RETIRED
from diffperf.hardware.runtime import Runtime
from diffperf.hardware.software import ElementwiseStack, Launch, Library, Timer, Warps
from diffperf.shown import Shown


class Hardware(eqx.Module, Shown):
    """A GPU, its interconnect and its software, as a pytree of float arrays in SI units.

    Every GPU has the same tree structure, so different ones stack with `jax.tree.map` and
    share one compiled simulator. Parameters are named by path, as in `"dram.bandwidth"`.
    """

    sm: SM
    l2: L2
    dram: Dram
    package: Package
    power: Power
    link: Link
    nic: Nic
    launch: Launch
    timer: Timer
    library: Library
    tiles: Tiles
    dense: Dense
    gemm: GemmStack
    narrow_gemm: GemmStack
    grouped_gemm: GemmStack
    template: Template
    routing: Routing
    quantised: Quantised
    quantised_experts: QuantisedExperts
    attention: AttentionStack
    prefill: AttentionKernel
    decode: AttentionKernel
    cache_write: CacheWrite
    latent: Latent
    scan: ScanStack
    elementwise: ElementwiseStack
    warps: Warps
    collective: CollectiveStack
    dispatch: DispatchStack
    runtime: Runtime

    @classmethod
    def from_values(cls, values: Mapping[str, Any], origin: Origin) -> "Hardware":
        """Build from a value for every parameter, without checking them."""
        groups: dict[str, dict[str, Any]] = {name: {} for name in _GROUPS}
        for path in PARAMETERS:
            group, _, leaf = path.partition(".")
            groups[group][leaf] = values[path]
        hardware = cls(**{name: _GROUPS[name](**leaves) for name, leaves in groups.items()})
        # Kept outside the fields: as static data it would force a compilation for each GPU,
        # and jit could hand one GPU's record back on another's values.
        object.__setattr__(hardware, "_origin", origin)
        return hardware

    @property
    def origin(self) -> Origin:
        """Name, sources and fit record. `replace` keeps them; JAX transformations do not."""
        return self.__dict__.get("_origin") or Origin()

    @property
    def name(self) -> str:
        return self.origin.name

    def get(self, path: str) -> Array:
        """The value of one parameter."""
        parameter(path)
        return operator.attrgetter(path)(self)

    def values(self) -> dict[str, Array]:
        """Every parameter by path."""
        return {path: operator.attrgetter(path)(self) for path in PARAMETERS}

    def replace(self, changes: Mapping[str, ArrayLike | str]) -> "Hardware":
        """A copy with some parameters changed. Traceable.

        A value is a number or array in SI units, a string with a unit (`"4.8 TB/s"`), or a
        change with a sign (`"+30%"`, `"-12"`). Arrays broadcast against each other in `simulate`.
        """
        values = self.values()
        for path, value in changes.items():
            resolved = resolve(path, parameter(path), value, values.get(path))
            values[path] = jnp.asarray(resolved, dtype=float)
        return Hardware.from_values(values, self.origin)

    def rates(self) -> list[Array]:
        """FLOP per cycle of one SM for each of `DTYPES`; 0 where the GPU lacks it."""
        sm = self.sm
        own = {"fp32": sm.fp32_rate, "fp16": sm.tensor_rate}
        own["fp64"] = jnp.where(sm.fp64_ratio > 0, sm.tensor_rate * sm.fp64_ratio, sm.fp64_rate)
        own["fp8_block"] = sm.tensor_rate * sm.fp8_ratio
        own |= dict.fromkeys(WEIGHTS_ONLY, 0 * sm.tensor_rate)
        return [
            own[name] if name in own else sm.tensor_rate * getattr(sm, f"{name}_ratio")
            for name in DTYPES
        ]

    def require(self, dtype: str) -> None:
        """Raise if the GPU lacks a precision. Traced values cannot be checked."""
        if self.lacks(dtype):
            present = [name for name in DTYPES if not self.lacks(name)]
            nearest = next(name for name in (*_FALLBACKS[dtype], "fp16") if name in present)
            raise InputError(
                f"{self.name} has no {dtype}; the nearest precision that it has is {nearest} "
                f"(choose from {', '.join(present)})"
            )

    def lacks(self, dtype: str) -> bool:
        """Whether the GPU is known not to have a precision."""
        if dtype in WEIGHTS_ONLY:
            return True
        name = dtype.removesuffix("_block")
        ratio = 1.0 if dtype == "fp64" else getattr(self.sm, f"{name}_ratio", 1.0)
        return not isinstance(ratio, jax.core.Tracer) and bool(np.any(np.asarray(ratio) == 0))

    def peak(self, dtype: str = "fp16") -> Array:
        """The dense datasheet peak in FLOP/s. fp32 and fp64 are rated at the maximum clock."""
        dtype = tensor_dtype(dtype)
        self.require(dtype)
        clock = self.sm.clock * (1.0 if dtype in ("fp32", "fp64") else self.sm.rated_fraction)
        return self.sm.count * clock * self.rates()[DTYPES.index(dtype)]


_FALLBACKS = {
    "bf16": (),
    "tf32": ("fp32",),
    "fp8": ("int8",),
    "fp4": ("fp8", "int8"),
    "int8": ("fp8",),
    "fp8_block": ("int8",),
    **dict.fromkeys(WEIGHTS_ONLY, ("fp4", "fp8", "int8")),
}
"""For a precision that a GPU may lack, those to suggest before fp16, the nearest first."""

_GROUPS: dict[str, Any] = {
    field.name: typing.cast(Any, field.type) for field in dataclasses.fields(Hardware)
}

_SCOPES: dict[str, Scope] = {"library": "library", "runtime": "framework"}
"""Groups whose parameters all have one scope."""


def _declared(group: str, field: dataclasses.Field) -> Parameter:
    spec: Parameter = field.metadata["parameter"]
    retired = RETIRED.get(f"{group}.{field.name}", "")
    return dataclasses.replace(spec, scope=_SCOPES.get(group, spec.scope), retired=retired)


PARAMETERS: dict[str, Parameter] = {
    f"{name}.{field.name}": _declared(name, field)
    for name, group in _GROUPS.items()
    for field in dataclasses.fields(group)
}
"""Every leaf of `Hardware` by path, in the order of `jax.tree.leaves`."""


def parameter(path: str) -> Parameter:
    """The declaration of a parameter, or an error that names the nearest one."""
    if path not in PARAMETERS:
        raise unknown("parameter", path, PARAMETERS)
    return PARAMETERS[path]
