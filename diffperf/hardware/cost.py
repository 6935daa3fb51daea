"""What one GPU costs to make, in US dollars: no design, masks or margin.

Foundries and memory makers publish no prices, so even the figures with a source are press reports
and analysts' estimates, from 2020 to 2026.
"""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from diffperf.hardware.area import MM2, area, hbm_share, memory_units, require_hardware
from diffperf.hardware.model import Hardware

# Dollars for a wafer, by node in nanometres. 3 and 28 nm are from DigiTimes (November 2022), and
# 5 to 16 nm and 90 nm from TechPowerUp's "Alleged Prices of TSMC Silicon Wafers Appear" (2020).
# Those below 3 nm are estimates.
_WAFER_PRICES: dict[float, float] = {
    **{0.5: 120_000, 2: 30_000, 3: 20_000, 5: 16_988, 7: 9_346},
    **{10: 5_992, 12: 3_984, 16: 3_984, 28: 3_000, 90: 1_650},
}
_WAFER_DIAMETER = 300.0  # Millimetres.
_DEFECTS = 0.1 / 100  # In a square millimetre. AnandTech (August 2020): 0.09 to 0.11 a cm2.

# Estimates of how defects become lost dies.
_CLUSTERING = 3.0  # The shape parameter of the negative binomial yield model.
_NEVER_SPARED = 0.25  # The share of a die in which any defect is fatal.
_USEFUL_SPARES = 0.03  # Each such share of spare SMs cuts the other fatal defects by a factor e.

# From the breakdowns of H100 and B200 at siliconanalysts.com, and Epoch AI's of B200.
_HBM = 15 / 1e9  # For a byte: $2,900 for 192 GB.
_INTERPOSER = 320.0  # For a package with an interposer.
_INTERPOSER_MM2 = 0.32  # For each mm2 on it. The two give H100's $750 and B200's $1,100.
_BOND_YIELD = 0.98  # Of attaching one die or stack. With B200's ten, failures cost about $1,000.
_BOARD = 0.48  # For each watt. B200's other parts cost $480; that they follow TDP is an estimate.

_GDDR = 3.4 / 2**30  # For a byte. DRAMeXchange's spot price of GDDR6, June 2023.
_STACK_MM2 = 110.0  # An estimate of one stack's footprint.
_SUBSTRATE_MM2 = 0.05  # An estimate for each mm2 of die in a package without an interposer.
_MOST_BONDS = 1000  # A cap on the dies and stacks, which keeps an absurd design's cost finite.


class Cost(eqx.Module):
    """The manufacturing cost of one GPU, in US dollars."""

    parts: dict[str, Array]
    """`dies`, `memory`, `packaging` (with what failed packages waste) and `board`."""
    die_yield: Array
    """The share of a wafer's dies that can be sold."""

    @property
    def total(self) -> Array:
        return sum(self.parts.values(), jnp.zeros_like(self.die_yield))


def cost(hardware: Hardware) -> Cost:
    """What a design costs to make, in dollars. Differentiable, and array leaves broadcast.

    >>> cost(load_hardware("h100")).total
    """
    require_hardware("cost", hardware)
    package, die = hardware.package, area(hardware).per_die / MM2
    fatal_share = _NEVER_SPARED + (1 - _NEVER_SPARED) * jnp.exp(
        (package.enabled_fraction - 1) / _USEFUL_SPARES
    )
    die_yield = (1 + _DEFECTS * die * fatal_share / _CLUSTERING) ** -_CLUSTERING
    dies = package.dies * _wafer_price(package.node) / (_dies_on_a_wafer(die) * die_yield)

    hbm, silicon = hbm_share(hardware), package.dies * die
    stacks = hbm * memory_units(hardware)
    in_package = hbm * _HBM * hardware.dram.capacity
    memory = in_package + (1 - hbm) * _GDDR * hardware.dram.capacity
    interposer = _INTERPOSER + _INTERPOSER_MM2 * (silicon + _STACK_MM2 * stacks)
    # Several dies need an interposer between them, whatever the memory.
    has_interposer = jnp.clip(hbm + package.dies - 1, 0, 1)
    carrier = has_interposer * interposer + (1 - has_interposer) * _SUBSTRATE_MM2 * silicon
    failed_per_good = _BOND_YIELD ** -jnp.minimum(package.dies + stacks, _MOST_BONDS) - 1
    parts = {
        "dies": dies,
        "memory": memory,
        "packaging": carrier + failed_per_good * (dies + in_package + carrier),
        "board": _BOARD * hardware.power.tdp,
    }
    return Cost(parts, die_yield)


def _wafer_price(node: Array) -> Array:
    nodes, prices = np.log(np.array(list(_WAFER_PRICES.items()))).T
    return jnp.exp(jnp.interp(jnp.log(node * 1e9), nodes, prices))


def _dies_on_a_wafer(die: Array) -> Array:
    """The dies of `die` mm2 that a wafer's area holds, less those that its rim cuts."""
    rim = math.pi * _WAFER_DIAMETER
    return jnp.maximum(rim * _WAFER_DIAMETER / (4 * die) - rim / jnp.sqrt(2 * die), 1)
