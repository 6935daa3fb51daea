"""Running the simulator over a table's rows, in chunks of one size so that it compiles once."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.errors import InputError
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.kernels.gemm import Gemm
from diffperf.kernels.profile import Profile
from diffperf.measurements.table import Table
from diffperf.sim.compiling import quick_jit
from diffperf.sim.result import Result
from diffperf.simulation import evaluate, simulate, unchecked
from diffperf.workload import Workload

FITTED = tuple(path for path, spec in PARAMETERS.items() if spec.fitted and not spec.retired)
"""The parameters that calibration can move, in the order of a Jacobian's columns."""

CHUNK = 512
"""The rows in one call of `linearise`, and so in a minibatch."""
_FORWARD_CHUNK = 4096
"""The rows in one simulation without derivatives."""


def pick(work: Workload, rows: np.ndarray | Array) -> Workload:
    return jax.tree.map(operator.itemgetter(rows), work)


def in_chunks(function: Callable[[np.ndarray], Any], count: int, chunk: int) -> Any:
    """Call `function` on `chunk` row indices at a time, and join what it returns.

    The last chunk is filled up by repeating the last row.
    """
    starts = range(0, count, chunk)
    parts = [function(np.minimum(np.arange(i, i + chunk), count - 1)) for i in starts]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)


def simulate_rows(
    hardware: Hardware,
    table: Table,
    read: Callable[[Result], Any],
    change: Callable[[Workload], Workload] = lambda work: work,
) -> Any:
    """What `read` takes from each row's result, in the table's order, after any `change`."""

    def run(work: Workload, rows: np.ndarray) -> Any:
        return read(jax.device_get(simulate(hardware, pick(work, rows))))

    parts = [(rows, change(work)) for rows, work in table.workloads()]
    for rows, work in parts:
        require_stated_room(hardware, work, rows)
    outputs = [in_chunks(functools.partial(run, w), len(rows), _FORWARD_CHUNK) for rows, w in parts]
    order = np.argsort(np.concatenate([rows for rows, _ in parts]))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[order], *outputs)


def require_stated_room(hardware: Hardware, work: Workload, rows: np.ndarray) -> None:
    """Raise for the first of a table's `rows` whose stated tiling, or profiled block, does not fit
    the GPU."""
    is_stated = work.is_stated if isinstance(work, Gemm) else isinstance(work, Profile)
    if not len(stated := np.flatnonzero(np.broadcast_to(is_stated, rows.shape))):
        return
    time = in_chunks(
        lambda i: unchecked(pick(work, stated[i]), hardware, False).time,
        len(stated),
        _FORWARD_CHUNK,
    )
    if len(too_large := stated[np.isinf(time)]):
        try:  # On its own, the row raises an error that gives the reason.
            simulate(hardware, pick(work, too_large[0]))
        except InputError as error:
            raise InputError(f"row {rows[too_large[0]] + 1}: {error}") from None


def fitted_values(hardware: Hardware) -> np.ndarray:
    return np.array([float(hardware.get(path)) for path in FITTED])


@quick_jit
def linearise(
    hardware: Hardware, values: Array, work: Workload, power: Array
) -> tuple[Array, Array]:
    """Each row's log time, or log power where `power` is set, and its Jacobian.

    `values` stands in for the `FITTED` parameters, and derivatives are by their logarithms.
    """

    def observe(parameters: dict[str, Array], row: Workload, is_power: Array) -> Array:
        result = evaluate(row, hardware.replace(parameters), False)
        return jnp.log(jnp.where(is_power, result.power, result.time))

    parameters = dict(zip(FITTED, values, strict=True))
    logs, slopes = jax.vmap(jax.value_and_grad(observe), (None, 0, 0))(parameters, work, power)
    return logs, jnp.stack([slopes[path] for path in FITTED]).T * values
