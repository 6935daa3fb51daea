"""Silicon area, block by block, and the die edge that interfaces take.

The main blocks take their sizes from the LLMCompass cost model of GA100
(github.com/PrincetonUniversity/LLMCompass), which was itself built from die photographs, so
the split between blocks is an estimate. So is the way that each block divides among its
parameters, which was chosen with the areas of later dies in view.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from diffperf.errors import InputError
from diffperf.hardware.model import PARAMETERS, Hardware

MM2 = 1e-6
"""One square millimetre in square metres."""
RETICLE = 26 * 33 * MM2
"""The largest die that one exposure can print."""

MULTIPLIER_SIZES = {"bf16": 1.0, "tf32": 2.0, "fp8": 0.5, "int8": 0.5, "fp4": 0.25, "fp64": 16.0}
"""The area of one multiply-add in each format, relative to fp16. It is proportional to the format's
width, and for fp64, whose long mantissa is most of the work, to the square of the width."""

_KIB, _MIB = 2.0**10, 2.0**20

# Area scales as a power of the node's nominal size. Each exponent is set by the ratio of the
# densities at 5 nm and at 7 nm: of transistors for logic, and of cache for SRAM.
_NODE = 7e-9
_LOGIC_EXPONENT = math.log(138.2 / 96.3) / math.log(7 / 5)
_SRAM_EXPONENT = math.log(2.37 / 1.74) / math.log(7 / 5)

# From LLMCompass, in mm2 at 7 nm. A quotient is a block's area over what the block provides.
_CONTROL = 1.32  # For one SM.
_REGISTERS = 1.57 / (256 * _KIB)  # For a byte.
_L1 = 0.51 / (192 * _KIB)  # For a byte.
_ALUS = 0.43  # For one SM's CUDA cores.
_TENSOR = 0.27 / 2048  # For one fp16 FLOP a cycle.
_CROSSBAR = 0.46  # For one SM's port.
_L2 = 2.37 / _MIB  # For a byte.
_DRAM_PHY = 10.45  # For a stack. A PHY is analogue, and does not shrink with the node.
_DRAM_CONTROLLER = 5.74 / 670e9  # For a byte a second, from one HBM3 stack.
_LINK_PHY = 0.97  # For a link.
_LINK_CONTROLLER = 0.78 / 25e9  # For a byte a second, from one NVLink 4 link.


class _Part(NamedTuple):
    """The part of a block whose area depends on one parameter."""

    share: float
    """Its share of the block's listed area, when the parameter has its `reference` value."""
    reference: float


# Estimates of how those blocks divide. Each part grows in proportion to its parameter of the SM.
_CONTROL_PARTS = {
    "schedulers": _Part(0.50, 4),
    "max_threads": _Part(0.15, 2048),
    "max_blocks": _Part(0.03, 32),
    "max_stages": _Part(0.01, 6),
    "async_copy": _Part(0.02, 1),
    "tma": _Part(0.05, 1),
    "async_mma": _Part(0.03, 1),
    "paired_mma": _Part(0.02, 1),
    "cluster_size": _Part(0.02, 8),
}
_CONTROL_FIXED = 0.29  # The share of the control logic that depends on no parameter.
_ALU_PARTS = {
    "fp32_rate": _Part(0.425, 128),
    "fp64_rate": _Part(0.425, 64),
    "sfu_rate": _Part(0.15, 16),
}
_BORROWED = 0.96  # The share of the fp16 multipliers, and of their cost, that a format can reuse.
_A100_FORMATS = 4  # A100's tensor formats beside fp16. Each is as fast as its size allows.
_SHARED_PORTS = 0.10 / 128  # mm2 of banks and their crossbar, for each byte a cycle.
_L1_TAGS = 0.05 / 128  # mm2 for each byte of hits a cycle.
# The crossbar's area is half for the SMs' ports and half for L2's bandwidth, at this B/cycle an SM.
_L2_BANDWIDTH_PER_SM = 24.0
# L2's area is half storage and half its slices' logic, at A100's ratio of capacity to B/cycle.
_L2_BYTES_PER_PORT = 40 * _MIB / 3800
_FASTEST_STACK = 1e12  # Bytes a second, of HBM3e. More than this takes more PHYs.
_FASTEST_CHANNEL = 256e9  # 64 bits of GDDR7, whose PHY is taken to be as large as a stack's.
_FASTEST_LINK = 50e9  # NVLink 5.
_DIE_INTERFACE = 2.0 / 1e12  # mm2 for each byte a second, at each end of a die-to-die link.
_REDUCTION_LOGIC = 0.05  # The share that reductions in the switch add to a link's controller.
_PEER_TABLES = 0.02  # The share that each doubling of the reachable GPUs adds to it.
_WIDEST_CHANNEL, _NARROWEST_STACK = 56.0, 80.0  # Bytes a memory clock: GDDR has 16 and HBM 256.

# Estimates of what low latency costs, in smaller arrays and wider wires. Each part doubles when its
# parameter halves. The latencies are in cycles.
_SHARED_LATENCY = _Part(0.5, 29)  # Of shared memory's banks.
_NEAR_LATENCY = _Part(0.1, 176)  # Of L2.
_FAR_LATENCY = _Part(0.1, 325)  # Of the crossbar, by the total latency of another partition.
_DIE_LATENCY = _Part(0.25, 566)  # Of the die-to-die link, by the total latency of another die.
_PARTITIONS = _Part(0.2, 2)  # Of the crossbar, which is smaller when L2 has more partitions.

# Estimates of die edge, in metres. A die of H100's size then has room for its six stacks and its
# links, and B200's die-to-die link takes one side of each die.
_STACK_EDGE, _CHANNEL_EDGE, _LINK_EDGE = 11e-3, 10e-3, 1.3e-3
_DIE_LINK_EDGE = 2.5e-3 / 1e12  # For each byte a second.
_USABLE_EDGE = 0.86  # The share of the perimeter. The corners take the rest.

UNPRICED = frozenset(
    {
        "sm.rated_fraction",
        "dram.capacity",
        "package.node",
        "package.enabled_fraction",
        *(x for x, spec in PARAMETERS.items() if x.startswith("power.") and not spec.fitted),
    }
)
"""Datasheet values that can improve without taking more area, or more energy for the same work.
They change a kernel's time only through the power limit."""


class Area(eqx.Module):
    """The silicon of a GPU's compute dies, in square metres. Memory dies are not counted."""

    blocks: dict[str, Array]
    """Each kind of block over all dies, disabled spares included."""
    dies: Array
    edges: dict[str, Array]
    """The metres of die edge that memory, links and die-to-die links take."""

    @property
    def total(self) -> Array:
        return sum(self.blocks.values(), jnp.zeros_like(self.dies))

    @property
    def per_die(self) -> Array:
        return self.total / self.dies

    @property
    def fits_reticle(self) -> Array:
        return self.per_die <= RETICLE

    @property
    def usable_edge(self) -> Array:
        """The metres of edge that square dies have for interfaces."""
        return _USABLE_EDGE * 4 * jnp.sqrt(self.per_die) * self.dies

    @property
    def shoreline(self) -> Array:
        """The share of the usable edge that the interfaces take."""
        return sum(self.edges.values()) / self.usable_edge

    @property
    def fits_shoreline(self) -> Array:
        return self.shoreline <= 1


def require_hardware(function: str, hardware: object) -> None:
    if not isinstance(hardware, Hardware):
        raise InputError(
            f"{function} needs hardware, not a {type(hardware).__name__}; "
            "get it from dp.load_hardware"
        )


def hbm_share(hardware: Hardware) -> Array:
    """1 if the memory is HBM and 0 if it is GDDR, judged by the width of one stack or channel.

    Widths between the two give a blend, so that area and cost stay continuous.
    """
    dram = hardware.dram
    width = dram.bandwidth / dram.clock / dram.stacks
    return jnp.clip((width - _WIDEST_CHANNEL) / (_NARROWEST_STACK - _WIDEST_CHANNEL), 0, 1)


def memory_units(hardware: Hardware) -> Array:
    """The stacks or channels that are stated, or that the bandwidth needs if those are more."""
    fastest = _FASTEST_CHANNEL + hbm_share(hardware) * (_FASTEST_STACK - _FASTEST_CHANNEL)
    return jnp.maximum(hardware.dram.stacks, hardware.dram.bandwidth / fastest)


def _format_cost(demand: Array | float) -> Array:
    """What a format adds to the fp16 multipliers, if it alone would need `demand` times as many.

    It borrows them as far as they go, and pays in full for the rest.
    """
    return demand - _BORROWED * jnp.minimum(demand, _BORROWED)


def _inversely(part: _Part, value: Array) -> Array:
    """A block's area over its listed one, when `part` of it is inverse to `value`."""
    return 1 - part.share + part.share * part.reference / value


def _tensor_core(hardware: Hardware) -> Array:
    """The mm2 of one SM's tensor cores at 7 nm: the fp16 multipliers, and what each format adds."""
    sm = hardware.sm
    demands = (getattr(sm, f"{name}_ratio") * size for name, size in MULTIPLIER_SIZES.items())
    as_in_a100 = 1 + _A100_FORMATS * (1 - _BORROWED**2)
    return _TENSOR / as_in_a100 * sm.tensor_rate * (1 + sum(map(_format_cost, demands)))


def area(hardware: Hardware) -> Area:
    """The area of a design, and its use of die edge. Differentiable, and array leaves broadcast.

    >>> area(load_hardware("h100")).total * 1e6  # square millimetres
    """
    require_hardware("area", hardware)
    sm, l2, dram, link = hardware.sm, hardware.l2, hardware.dram, hardware.link
    package, nic = hardware.package, hardware.nic
    logic = (package.node / _NODE) ** _LOGIC_EXPONENT
    sram = (package.node / _NODE) ** _SRAM_EXPONENT

    def sized(parts: Mapping[str, _Part]) -> Array | float:
        return sum(part.share * getattr(sm, name) / part.reference for name, part in parts.items())

    banks = (_SHARED_PORTS + _L1_TAGS * sm.l1_ratio) * sm.shared_bandwidth
    one_sm = {
        "control": logic * _CONTROL * (_CONTROL_FIXED + sized(_CONTROL_PARTS)),
        "registers": sram * _REGISTERS * sm.register_capacity,
        "shared": sram * _L1 * (sm.shared_capacity + sm.l1_reserve + sm.tensor_memory)
        + logic * banks * _inversely(_SHARED_LATENCY, sm.shared_latency),
        "vector": logic * _ALUS * sized(_ALU_PARTS),
        "tensor": logic * _tensor_core(hardware),
    }
    ports = (sm.count + l2.bandwidth / _L2_BANDWIDTH_PER_SM) / 2
    wires = _inversely(_FAR_LATENCY, l2.latency + l2.far_latency)
    slices = (l2.capacity + _L2_BYTES_PER_PORT * l2.bandwidth) / 2
    units = memory_units(hardware)
    # The network's traffic leaves through the host's interface, which is priced as more links.
    links = jnp.maximum(link.count, link.bandwidth / _FASTEST_LINK) + nic.bandwidth / _FASTEST_LINK
    routing = 1 + _REDUCTION_LOGIC * link.switch_reduction + _PEER_TABLES * jnp.log2(link.domain)
    controlled_bandwidth = link.bandwidth * routing + nic.bandwidth
    between_dies = 2 * (package.dies - 1) * package.die_bandwidth
    # SMs, L2 slices and memory channels are built with spares, in the same proportion.
    enabled = {name: sm.count * size for name, size in one_sm.items()} | {
        "crossbar": logic * _CROSSBAR * ports * wires * _inversely(_PARTITIONS, l2.partitions),
        "l2": sram * _L2 * slices * _inversely(_NEAR_LATENCY, l2.latency),
        "dram_interface": _DRAM_PHY * units + logic * _DRAM_CONTROLLER * dram.bandwidth,
    }
    blocks = {name: size / package.enabled_fraction for name, size in enabled.items()} | {
        "links": _LINK_PHY * links + logic * _LINK_CONTROLLER * controlled_bandwidth,
        "die_interface": _DIE_INTERFACE
        * between_dies
        * _inversely(_DIE_LATENCY, l2.latency + package.die_latency),
    }
    edges = {
        "dram_interface": units
        * (_CHANNEL_EDGE + hbm_share(hardware) * (_STACK_EDGE - _CHANNEL_EDGE)),
        "links": _LINK_EDGE * links,
        "die_interface": _DIE_LINK_EDGE * between_dies,
    }
    return Area({name: size * MM2 for name, size in blocks.items()}, package.dies, edges)
