"""A mix on a GPU, compiled for the few values that a study moves."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from diffperf.design.mix import Mix, Outcome
from diffperf.hardware.model import Hardware
from diffperf.sim.folding import Packed, constants, packed, specialised, unpacked


class FixedMix:
    """`build` makes the mix from whatever varies in it. One of these is a static argument."""

    def __init__(self, hardware: Hardware, build: Callable[[Any], Mix]):
        self._hardware, self._build = constants(hardware), build
        self._known: dict[Any, Callable[..., Any]] = {}

    def run(self, changes: Mapping[str, Any], varied: Any, smooth: bool) -> tuple[Outcome, Any]:
        """One design's outcome, and the mix's weights."""
        leaves, tree = jax.tree.flatten(arguments := (dict(changes), varied))
        shapes = tuple(jax.ShapeDtypeStruct(np.shape(x), x.dtype) for x in leaves)
        if (key := (tree, shapes, smooth)) not in self._known:
            run = functools.partial(self._run, smooth=smooth)
            self._known[key] = specialised(run, *jax.tree.unflatten(tree, shapes))
        return self._known[key](*arguments)

    def _run(self, changes: dict[str, Any], varied: Any, smooth: bool) -> tuple[Outcome, Any]:
        mix = self._build(varied)
        return mix.run(self._hardware.replace(changes), smooth), mix.weights


def fixed_mix(hardware: Hardware, mix: Mix, varying: Sequence[bool] = ()) -> FixedMix:
    """The mix's `varying` leaves are given to `run` as a list. Equal studies share their code."""
    own, tree = jax.tree.flatten((mix, hardware))
    marks = [*varying, *[False] * (len(own) - len(varying))]
    return _fixed_mix(tree, packed(own, marks))


@functools.lru_cache(32)
def _fixed_mix(tree: Any, fixed: Packed) -> FixedMix:
    _, hardware = tree.unflatten(unpacked(fixed, [0.0] * fixed.count(None)))
    return FixedMix(hardware, lambda varied: tree.unflatten(unpacked(fixed, varied))[0])
