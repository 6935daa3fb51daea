"""The values that both searches try for a choice."""

from collections.abc import Mapping, Sequence
from typing import Any

from diffperf.models.layers import Model
from diffperf.models.layout import tensor_choices

NODE_GPUS = 8
"""The GPUs of a usual node."""

_MOST_TP = 16


def options(fixed: Mapping[str, Any], name: str, usual: Sequence[Any]) -> Sequence[Any]:
    """The one value that the user has fixed, or else the usual ones."""
    return [fixed[name]] if name in fixed else usual


def tensor_widths(model: Model, domain: int) -> list[int]:
    """The usual values of `tp`, which stay within one `domain` of fast links."""
    return [tp for tp in tensor_choices(model) if tp <= min(domain, _MOST_TP)]
