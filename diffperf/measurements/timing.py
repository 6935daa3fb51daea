"""Timing kernels on the local JAX device."""

import functools
import math
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffperf.dtypes import BYTES
from diffperf.errors import DiffperfWarning
from diffperf.measurements.shapes import Shape

STORAGE = {
    "bf16": jnp.bfloat16,
    "fp16": jnp.float16,
    "tf32": jnp.float32,
    "fp32": jnp.float32,
    "fp8": jnp.float8_e4m3fn,
}
"""The precisions that can be measured."""

_WARM_UP = 3
_REPEATS = 7
_HOST_SAMPLE_SECONDS = 2e-3
"""The host clock times enough launches in a row to last this long."""
_MOST_LAUNCHES = 100
_RANDOM_VALUES = 2**22 + 1
"""Larger operands repeat this many random values; an odd count keeps their rows distinct."""


class JaxKernel(NamedTuple):
    function: Callable[..., jax.Array]
    operands: list[tuple[int, ...]]


def _matmul(x: jax.Array, w: jax.Array, *, dtype: str) -> jax.Array:
    return jnp.matmul(
        x,
        w.T,
        precision="highest" if dtype == "fp32" else "default",
        preferred_element_type=jnp.bfloat16 if dtype == "fp8" else None,
    )


def kernel_for(shape: Shape, *, cudnn: bool) -> JaxKernel:
    """The JAX function that does a row's work, and the shapes of its operands."""
    if shape["op"] == "gemm":
        operands = [(shape["m"], shape["k"]), (shape["n"], shape["k"])]
        return JaxKernel(functools.partial(_matmul, dtype=shape["dtype"]), list(operands))
    if shape["op"] == "elementwise":
        elements = int(shape["bytes_written"] / BYTES[shape["dtype"]])
        inputs = shape["bytes_read"] // shape["bytes_written"]
        return JaxKernel(jnp.negative if inputs == 1 else jnp.add, [(elements,)] * inputs)
    queries = (shape["batch"], shape["q_len"], shape["heads"], shape["head_dim"])
    keys = (shape["batch"], shape["kv_len"], shape["kv_heads"], shape["head_dim"])
    attention = functools.partial(
        jax.nn.dot_product_attention,
        # JAX aligns its mask with the first key, which would hide a decode step's history.
        is_causal=shape["causal"] and shape["q_len"] > 1,
        # Only cuDNN's is fused, and the model describes no other.
        implementation="cudnn" if cudnn else "xla",
    )
    return JaxKernel(attention, [queries, keys, keys])


def host_seconds(function: Callable[..., Any], *operands: Any) -> float:
    """The median time of one call among several that are queued back to back."""

    def sample(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            result = function(*operands)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / launches

    launches = min(math.ceil(_HOST_SAMPLE_SECONDS / max(sample(1), 1e-9)), _MOST_LAUNCHES)
    return statistics.median(sample(launches) for _ in range(_REPEATS))


def cupti_seconds(function: Callable[..., Any], *operands: Any) -> float:
    """The median time that the GPU spends in one call's kernels."""
    from jax.experimental.mosaic.gpu import profiler

    measured = profiler.Cupti(finalize=False).measure(function, iterations=_REPEATS)
    milliseconds = measured(*operands)[1]
    if not milliseconds:
        raise RuntimeError("CUPTI saw no kernels")
    return statistics.median(milliseconds) / 1e3


class Bench:
    """One device, its clock, and random data for it."""

    def __init__(self, device: Any, seed: int):
        self.device = device
        self._random = np.random.default_rng(seed).standard_normal(_RANDOM_VALUES, np.float32)
        self._is_cuda = "cuda" in device.client.platform_version.lower()
        self.timer, self._seconds = "host", host_seconds
        if self._is_cuda:
            try:
                cupti_seconds(jax.jit(jnp.negative), self.operand((1024,), "fp32", 0))
            except Exception as error:  # It is experimental, and fails in many ways.
                warnings.warn(
                    f"device-side timing is unavailable ({error}); the host's clock adds launch "
                    "cost to kernels under about 20 us",
                    DiffperfWarning,
                    stacklevel=2,
                )
            else:
                self.timer, self._seconds = "cupti", cupti_seconds

    def source(self) -> dict[str, str]:
        """The columns that say where a time came from."""
        backend = " ".join(self.device.client.platform_version.split())
        return {
            "gpu": self.device.device_kind,
            "stack": f"jax {jax.__version__} ({self.timer} timer)",
            "jaxlib": jax.lib.__version__,
            "platform": backend if self._is_cuda else self.device.platform,
        }

    def operand(self, shape: tuple[int, ...], dtype: str, offset: int) -> jax.Array:
        """Gaussian values: constant ones draw less power, which flatters a capped GPU."""
        values = np.roll(self._random, offset)[: math.prod(shape)].astype(STORAGE[dtype])
        return jax.device_put(np.resize(values, shape), self.device)

    def seconds(self, shape: Shape) -> float:
        """Compile a row's kernel, warm it up and time it."""
        function, shapes = kernel_for(shape, cudnn=self._is_cuda)
        operands = [self.operand(each, shape["dtype"], i) for i, each in enumerate(shapes)]
        compiled = jax.jit(function).lower(*operands).compile()
        for _ in range(_WARM_UP):
            jax.block_until_ready(compiled(*operands))
        return self._seconds(compiled, *operands)
