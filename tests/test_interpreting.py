"""NumPy gives what XLA gives, for each kind of operation that it runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from diffperf.sim.interpreting import interpreted, mostly_interpreted

TABLE = np.arange(5, dtype=np.float32) ** 2


def whole(x):
    return (x * 9).astype(np.int32)


def loop(x, vector, reverse=False):
    def step(carry, entry):
        return carry * 0.5 + jnp.exp(entry * x) * vector, (carry.sum(), entry * x, 1.0)

    return lax.scan(step, vector, jnp.concatenate([vector, TABLE / 9]), reverse=reverse)


def branch(x, vector):
    return lax.switch(whole(x) % 3, [lambda: vector * x, lambda: -vector, lambda: jnp.ones(3)])


FUNCTIONS = {
    "arithmetic": lambda x, v: (jnp.where(x > 0, jnp.sqrt(x), x**3) / v, v**-2, abs(x) ** v),
    "whole numbers": lambda x, v: (whole(x) // 2, whole(x) % 4, lax.div(whole(x), np.int32(2))),
    "rounding": lambda x, v: (jnp.round(whole(x) / 2), lax.bitcast_convert_type(x, np.int32)),
    "reductions": lambda x, v: ((v * x).sum(), (v * x).max(), (v * x).argmax(), whole(v).sum()),
    "shapes": lambda x, v: jnp.stack([v, v * x], 1).T.reshape(1, 6)[0, 1::2] + jnp.arange(3.0),
    "padding": lambda x, v: (jnp.pad(v, (1, 2), constant_values=x), jnp.split(v * x, [1])),
    "indices": lambda x, v: (v[whole(x)], jnp.take(TABLE, whole(v * x), mode="fill")),
    "loop": loop,
    "loop backwards": lambda x, v: loop(x, v, True),
    "branch": branch,
    "gradient": jax.grad(lambda x, v: (loop(x, v)[0] * branch(x, v)).sum(), (0, 1)),
}


@pytest.mark.parametrize(("rows", "shared"), [(1, True), (7, True), (1500, False)])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_numpy_agrees_with_xla(function, rows, shared):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, rows).astype(np.float32)
    vectors = random.uniform(0.5, 2, (3, 1 if shared else rows)).astype(np.float32)
    found = interpreted(jax.make_jaxpr(function)(x[0], vectors[:, 0]))([x, vectors])
    expected = jax.jit(jax.vmap(function, -1, -1))(x, np.broadcast_to(vectors, (3, rows)))
    for ours, theirs in zip(found, jax.tree.leaves(expected), strict=True):
        assert (ours.dtype, ours.shape[:-1]) == (theirs.dtype, theirs.shape[:-1])
        np.testing.assert_allclose(np.broadcast_to(ours, theirs.shape), theirs, 1e-5, 1e-5)


def test_another_operation_is_left_to_xla():
    assert interpreted(jax.make_jaxpr(jnp.sort)(TABLE)) is None


def test_xla_can_run_only_the_operations_that_numpy_lacks():
    def function(x, vector):
        return lax.scan(lambda v, _: (jnp.sort(jnp.sin(v * x)) + vector, v @ v), vector, length=5)

    x, vector = np.float32([0.3, -2, 5]), np.float32([3, 1, 2])
    found = mostly_interpreted(jax.make_jaxpr(function)(x[0], vector))([x, vector[:, None]])
    expected = jax.vmap(function, (0, None), -1)(x, vector)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4)
