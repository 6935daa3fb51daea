"""How many rows and active experts the busiest rank of a mixture-of-experts layer gets."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from diffperf.hardware.matmul import Routing
from diffperf.sim import relax
from diffperf.sim.relax import clip, larger, smaller

if TYPE_CHECKING:
    from diffperf.kernels.moe import Moe

_QUANTILES = 16
"""The points at which the power law of the experts' popularity is sampled."""
_SPARSE_RANGE = 200.0
"""Most over least popular expert, when there are fewer routed tokens than experts."""
_HOTTEST_SHARE = 0.8
"""Otherwise that ratio is this share of the tokens. Both follow aiconfigurator's collector."""


def _largest_at_random(work: "Moe") -> Array:
    """The most rows of any rank: Blom's mean of a normal maximum, with a Poisson count's skew."""
    mean, ranks = work.tokens * work.top_k / work.ep, larger(work.ep, 1)
    deviations = ndtri((ranks - 0.375) / (ranks + 0.25))
    spread = jnp.sqrt(mean * (1 - work.top_k / work.experts) + 1e-9)
    return mean + deviations * spread + larger(deviations**2 - 1, 0) / 6


def busiest_rank(work: "Moe", routing: Routing, smooth: bool) -> tuple[Array, Array, Array]:
    """The busiest rank's routed rows, its experts that get any, and how uneven they are (0-1)."""
    routed, local = work.tokens * work.top_k, relax.ceil(work.experts / work.ep, smooth)
    span = jnp.where(routed > work.experts, larger(_HOTTEST_SHARE * work.tokens, 1), _SPARSE_RANGE)
    exponent = jnp.where(jnp.abs(1 - work.skew) < 1e-3, 1e-3, 1 - work.skew)
    uneven, random = clip(work.skew, 0, 1), work.skew < 0

    def popularity(quantile: Array) -> Array:
        return jnp.exp(
            uneven * jnp.log1p(quantile * jnp.expm1(exponent * jnp.log(span))) / exponent
        )

    weight = popularity((jnp.arange(_QUANTILES) + 0.5) / _QUANTILES)
    scale = routed / work.experts / weight.mean()
    load = smaller(weight * scale, work.tokens)
    chance = smaller(load, 1)
    variance = jnp.var(load) + uneven * jnp.mean(chance * (1 - chance))

    # The largest of `ep` sums of `local` draws lies about sqrt(2 ln ep) deviations above the mean.
    reach = 2 * jnp.log(work.ep) * (1 - 1 / work.ep)
    excess = routing.imbalance * jnp.sqrt(variance * local * reach + 1e-9)
    # Skewed draws put the largest sum further out (the Cornish-Fisher correction).
    third = jnp.mean((load - load.mean()) ** 3)
    excess += routing.tail * (2 * jnp.log(work.ep) - 1 + 1 / work.ep) * third / (variance + 1e-9)
    # With few experts on a rank, that overshoots what the hottest of all can bring.
    hottest = smaller(popularity(work.experts / (work.experts + 1)) * scale, work.tokens)
    others = routing.imbalance**2 * variance * (local - 1) * reach
    bound = jnp.sqrt((hottest - routed / work.experts) ** 2 + others + 1e-9)
    mean = routed / work.ep
    skewed = mean + smaller(excess, bound) + 0.5 * (1 - 1 / work.ep)
    rows = relax.mix(uneven, skewed, relax.ceil(mean, smooth))
    rows = jnp.where(random, _largest_at_random(work), rows)
    rows = clip(rows, 1, larger(work.tokens * smaller(work.top_k, local), 1))
    used = relax.mix(uneven, jnp.mean(smaller(load * rows / (mean * routing.sparsity), 1)), 1.0)
    missed = larger(1 - rows / (local * work.tokens), 1e-9) ** work.tokens
    return rows, clip(local * jnp.where(random, 1 - missed, used), 1, rows), uneven
