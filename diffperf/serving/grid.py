"""The sizes at which a server's steps are simulated, and how other sizes lie between them.

All of a server's costs are one vector: a cell for each size of each part of a step, and then some
host times. A run's figures are piecewise linear in that vector.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072,
          4096, 8192, 16384, 65536)  # fmt: skip
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)
LENGTHS = (2, 128, 512, 1024, 2048, 4096, 8192, 32768, 262144)
CHUNKS = (1, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576,
          32768, 49152, 65536, 98304, 131072)  # fmt: skip
HISTORIES = (0, 8192, 262144)
"""The tokens of a prompt that come before a chunk."""
LARGEST_DECODE = 512
"""Tokens in the largest CUDA graph, beyond which servers take their kernels for prompts."""

AXES: dict[str, tuple[Sequence[int], ...]] = {
    "own": (TOKENS,),
    "shared": (TOKENS,),
    "head": (TOKENS,),
    "decode": (BATCHES, LENGTHS),
    "prompt": (CHUNKS, HISTORIES),
    "pool": (CHUNKS,),
}
"""`own` is what a rank does for its own tokens, and `shared` the experts, which see every rank's.
`decode` and `prompt` are attention. `pool` is a whole prompt on a prefill pool."""


class Host(NamedTuple):
    """The host's times in seconds, or their cells."""

    step: Any
    sequence: Any
    """What each request adds to a step."""
    prompt_launch: Any
    """A step with prompts takes at least as long as the host needs to launch it."""
    decode_launch: Any
    request: Any
    """From a client to the scheduler, and back with the first token."""
    token: Any
    """What each token of the prompt adds to that."""
    transfer: Any
    """The time to bring one byte of a cache from a prefill pool."""


def _places() -> dict[str, slice]:
    sizes = {name: int(np.prod([len(axis) for axis in axes])) for name, axes in AXES.items()}
    sizes["host"] = len(Host._fields)
    ends = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    return {name: slice(*pair) for name, pair in zip(sizes, ends, strict=True)}


PLACES = _places()
"""Where each part's cells lie in the vector."""
CELLS = PLACES["host"].stop
HOST = Host(*range(PLACES["host"].start, CELLS))
"""The cell of each host time."""


def points(part: str) -> list[np.ndarray]:
    """The sizes of a part's cells, one array for each axis."""
    return list(np.array(list(itertools.product(*AXES[part])), np.float32).T)


def _of_prompts() -> np.ndarray:
    marked = np.zeros(CELLS, bool)
    marked[PLACES["prompt"]] = marked[HOST.prompt_launch] = True
    marked[PLACES["own"]] = marked[PLACES["shared"]] = np.array(TOKENS) >= LARGEST_DECODE
    return marked


OF_PROMPTS = _of_prompts()
"""A mask of the cells that steps with prompts use, and other steps seldom do."""
OF_POOL = np.isin(np.arange(CELLS), np.arange(CELLS)[PLACES["pool"]])
"""A mask of the prefill pool's cells."""


def spread(part: str, sizes: Sequence[np.ndarray], amounts: np.ndarray) -> np.ndarray:
    """[row, cell]: how often each cell's cost is paid, by linear interpolation.

    `sizes` has an array [use] for each of the part's axes, and `amounts` [row, use] says how often
    the part runs at each of those sizes. Beyond an axis, its last two cells are extrapolated.
    """
    # The cells around each size, each with its weight. Every axis doubles their number.
    corners = [(np.zeros(amounts.shape[1], int), np.ones(amounts.shape[1]))]
    for knots, size in zip(map(np.array, AXES[part]), sizes, strict=True):
        low = np.clip(np.searchsorted(knots, size, "right") - 1, 0, len(knots) - 2)
        share = np.maximum((size - knots[low]) / (knots[low + 1] - knots[low]), 0)
        corners = [
            (cell * len(knots) + knot, weight * factor)
            for cell, weight in corners
            for knot, factor in ((low, 1 - share), (low + 1, share))
        ]
    cells = PLACES[part].start + np.concatenate([cell for cell, _ in corners])
    weights = np.array([weight for _, weight in corners])
    return np.array([np.bincount(cells, (row * weights).ravel(), CELLS) for row in amounts])


def _between(knots: Sequence[float], size: float) -> tuple[int, float]:
    """The knot below a size, and how far the size lies towards the next, as in `spread`."""
    low = bisect.bisect_right(knots, size, 1, len(knots) - 1) - 1
    share = (size - knots[low]) / (knots[low + 1] - knots[low])
    return low, share if share > 0 else 0


def curve(costs: np.ndarray, part: str) -> Callable[..., float]:
    """A part's seconds at any size."""
    axes, cells = AXES[part], costs[PLACES[part]].tolist()

    def line(size: float) -> float:
        low, share = _between(axes[0], size)
        return cells[low] * (1 - share) + cells[low + 1] * share

    if len(axes) == 1:
        return functools.cache(line)
    locate, stride = functools.cache(functools.partial(_between, axes[0])), len(axes[1])

    def surface(first: float, second: float) -> float:
        (row, down), (column, across) = locate(first), _between(axes[1], second)
        at = row * stride + column
        upper = cells[at] * (1 - across) + cells[at + 1] * across
        lower = cells[at + stride] * (1 - across) + cells[at + stride + 1] * across
        return upper * (1 - down) + lower * down

    return surface
