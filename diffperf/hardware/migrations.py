"""Bringing hardware files of earlier formats up to date. Every value that they state is kept."""

from typing import Any

Document = dict[str, Any]

_HELPER_LATENCY = 0.6e-6
"""Seconds. Format 1's set-up times include the latency of a call's small helper kernels, which the
engine adds itself. As `library.launch_overlap`, this takes it off again."""
_NO_TAIL = 0.005
"""The least `routing.tail`. Format 1's `routing.imbalance` already includes that effect."""
_ABSENT = {
    "sm.block_latency": 1,
    "launch.dispatch": 0.01,
    "l2.remote_copies": 0.002,
    "l2.miss_limit": 1,
    "power.voltage_floor": 0.01,
    "power.idle_share": 0.002,
    "power.dram_share": 0.002,
    "tiles.drift": 0.02,
    "attention.drift": 0.02,
    "tiles.merged": 0.002,
    "tiles.multicast_load": 1,
    "elementwise.output_footprint": 1,
}
"""Parameters of mechanisms that format 1 lacked. Its fitted values absorbed their effects, so each
gets the value at which it does least."""


def add_engine_parameters(document: Document) -> Document:
    """Format 2 has parameters for the engine. A file with a `base` inherits them from it."""
    if "base" in document:
        return document
    added = {
        "sm.fp64_rate": 128 if document.get("sm.tma") else 64,
        "sm.fp64_ratio": 0,
        "sm.l1_reserve": "28 KiB",
        "sm.l1_ratio": 1,
        "dram.clock": "2619 MHz",
        "power.reference_clock": document.get("sm.clock", "1 GHz"),
        **_ABSENT,
        "library.largest_tile": 160 * 256,
        "library.odd_tiles": True,
        # Of the libraries in format 1, only FlashAttention-3 splits prefill.
        "library.one_kernel": document.get("library.splits_prefill", False),
        "library.launch_overlap": _HELPER_LATENCY,
        "routing.tail": _NO_TAIL,
        "library.tuned_sms": document.get("sm.count", 1),
    }
    return added | document
