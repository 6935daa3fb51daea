"""What a PyTorch operator computes, from the arguments that the profiler recorded.

Argument positions follow PyTorch's `native_functions.yaml`. Every function here returns a row
of a table, and raises one of `UNREADABLE` if the recorded arguments do not describe one.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from diffperf.dtypes import BYTES, canonical_dtype, element_bytes, find_dtype
from diffperf.sim.collective import COLLECTIVES

Row = dict[str, Any]
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)

_LARGEST = 2**53
_TF32_KERNEL = re.compile(r"tf32|tensorop|s1688")

_PRODUCTS = "mm bmm mv matmul linear _int_mm _scaled_mm _scaled_mm_v2"
_PRODUCTS_WITH_BIAS = "addmm addmm_ addmv addmv_ baddbmm baddbmm_ _addmm_activation"
MATMULS = {
    f"aten::{name}": position
    for position, names in enumerate((_PRODUCTS, _PRODUCTS_WITH_BIAS))
    for name in names.split()
}
"""The position of the left operand. The right one follows it."""


class _Attention(NamedTuple):
    """Where an attention operator has its arguments."""

    query: int
    """The position of the queries. The keys and the values follow."""
    causal: int
    """The position of the causal flag, or of the kind of mask."""
    heads_axis: int = 1
    """1 for tensors of shape [batch, heads, length, width], 2 for [batch, length, heads, width]."""
    window: int | None = None
    """The position of the number of earlier keys that a query sees."""
    packed: tuple[int, int] | None = None
    """The positions of the packed queries' offsets and longest length. The keys' follow each."""
    paged: tuple[int, ...] = ()
    """The positions of tensors that, if given, hold lengths that the trace does not record."""


ATTENTIONS = {
    "aten::scaled_dot_product_attention": _Attention(0, 5),
    "aten::_scaled_dot_product_flash_attention": _Attention(0, 4),
    "aten::_scaled_dot_product_efficient_attention": _Attention(0, 6),
    "aten::_scaled_dot_product_cudnn_attention": _Attention(0, 6),
    "aten::_scaled_dot_product_flash_attention_backward": _Attention(1, 11),
    "aten::_scaled_dot_product_efficient_attention_backward": _Attention(1, 11),
    "aten::_scaled_dot_product_cudnn_attention_backward": _Attention(1, 14),
    "aten::_flash_attention_forward": _Attention(0, 8, 2, 11, (3, 5)),
    "aten::_flash_attention_backward": _Attention(1, 11, 2, 15, (6, 8)),
    "aten::_efficient_attention_forward": _Attention(0, 9, 2, 13, (4, 6), (12,)),
    "aten::_efficient_attention_backward": _Attention(1, 14, 2, 18, (6, 8)),
    "flash_attn::_flash_attn_forward": _Attention(0, 5, 2, 6),
    "flash_attn::_flash_attn_backward": _Attention(1, 11, 2, 12),
    "flash_attn::_flash_attn_varlen_forward": _Attention(0, 9, 2, 10, (3, 5), (15, 17)),
    "flash_attn::_flash_attn_varlen_backward": _Attention(1, 15, 2, 16, (9, 11)),
    **dict.fromkeys(
        ("flash_attn_3::_flash_attn_forward", "flash_attn_3::fwd"),
        _Attention(0, 24, 2, 25, (7, 12), (10, 11, 14)),
    ),
    "flash_attn_3::_flash_attn_backward": _Attention(1, 16, 2, 17, (6, 10), (8, 9)),
}
FUSED_ATTENTIONS = ATTENTIONS.keys() - {"aten::scaled_dot_product_attention"}
"""The general operator is left out, as it may run matmuls and a softmax, which are read as such."""

_COLLECTIVES = {op.replace("_", ""): op for op in COLLECTIVES}
_COLLECTIVES |= {"send": "send_recv", "recv": "send_recv"}

STREAMING_KERNEL = re.compile(
    r"elementwise|reduce_kernel|norm|soft_?max|CatArray|multi_tensor_apply|index_?Select"
    r"|gather|dropout|GammaBeta|^triton_(?:poi|red|per)",
    re.IGNORECASE,
)
_REDUCTION = re.compile(r"reduce_kernel")
_WRITE_ONLY = ("aten::fill_", "aten::zero_", "aten::arange")
_PICKS = {"index_select": 2, "embedding": 1, "gather": 2}
"""Operators that read part of their first argument, and the position of their index."""
_PLACES = {"index_copy": 3, "index_add": 3, "index_put": 2, "index_put_impl": 2}
"""Operators that write part of their first argument, and the position of the values."""
_INDEXED_KERNEL = re.compile(r"index_elementwise|scatter_gather")
_LIST_ELEMENT = re.compile(r"OpaqueType<(\d+)|(BFloat16|Half)")


class Call(NamedTuple):
    """An operator and its arguments, as recorded: any of the three lists may be malformed."""

    name: str
    shapes: Any
    types: Any
    values: Any


def _size(value: Any) -> int:
    """The value if it is a positive integer of a possible size, and otherwise a `ValueError`."""
    if type(value) is not int or not 0 < value < _LARGEST:
        raise ValueError(value)
    return value


def _elements(shape: Any) -> int:
    return _size(math.prod(_size(length) for length in shape[:64]))


def matmul(call: Call, kernel_names: str) -> Row:
    first = MATMULS[call.name]
    left, right = call.shapes[first], call.shapes[first + 1]
    if call.name == "aten::linear":
        right = right[::-1]
    right = [*right, 1] if len(right) == 1 else right
    if left[-1] != right[-2]:
        raise ValueError("the operands do not multiply")
    if len(right) == 2:  # One weight serves every leading dimension.
        batch, m = 1, _elements(left[:-1])
    else:
        batch, m = max(_elements(left[:-2]), _elements(right[:-2])), _size(left[-2])
    dtype = canonical_dtype(call.types[first])
    if dtype == "fp32" and _TF32_KERNEL.search(kernel_names):
        dtype = "tf32"
    k = _size(left[-1]) * (2 if dtype == "fp4" else 1)  # Two to an element.
    return {"op": "gemm", "dtype": dtype, "m": m, "n": _size(right[-1]), "k": k, "batch": batch}


def _recorded(call: Call, position: int | None) -> str:
    """The value of a scalar argument as text, which is empty if the trace does not have it."""
    present = position is not None and isinstance(call.values, list) and position < len(call.values)
    return str(call.values[position]) if present else ""


def _has_tensor(call: Call, position: int) -> bool:
    return position < len(call.shapes) and bool(call.shapes[position])


def _unpacked(call: Call, shape: list[int], offsets: int, longest: int) -> list[int]:
    """The shape, as a batch, of sequences packed end to end. It is known only for equal lengths."""
    batch, length = _size(call.shapes[offsets][0] - 1), _size(int(_recorded(call, longest)))
    if batch * length != _elements(shape[:-2]):
        raise ValueError("packed sequences do not record their lengths")
    return [batch, length, *shape[-2:]]


def attention(call: Call) -> Row:
    layout = ATTENTIONS[call.name]
    query, key = ([_size(n) for n in call.shapes[layout.query + i]] for i in (0, 1))
    if layout.packed and _has_tensor(call, layout.packed[0]):
        offsets, longest = layout.packed
        query = _unpacked(call, query, offsets, longest)
        key = _unpacked(call, key, offsets + 1, longest + 1)
    if len(query) != 4 or len(key) != 4 or any(_has_tensor(call, i) for i in layout.paged):
        raise ValueError("the lengths are not recorded")
    heads, length = layout.heads_axis, 3 - layout.heads_axis
    if key[heads] > query[heads]:
        raise ValueError("more KV heads than heads")
    window, mask = _recorded(call, layout.window), _recorded(call, layout.causal)
    # Only the efficient kernel's window includes the query's own key.
    seen = int(window) + ("efficient" not in call.name) if window.isdecimal() else 0
    # PyTorch's own causal mask starts at the first key, so it hides any beyond the queries.
    if mask == "1" or (mask == "True" and "scaled_dot_product" in call.name):
        key[length] = min(key[length], query[length])
    return {
        "op": "attention",
        "dtype": canonical_dtype(call.types[layout.query]),
        "batch": query[0],
        "q_len": query[length],
        "kv_len": key[length],
        "heads": query[heads],
        # Values may be narrower than keys, as in latent attention. The mean has the same FLOP.
        "head_dim": (query[3] + _size(call.shapes[layout.query + 2][-1])) // 2,
        "kv_heads": key[heads],
        "causal": mask in ("True", "1", "2"),
        "window": _size(seen) if seen else 0,
    } | ({"backward": True} if call.name.endswith("backward") else {})


def collective(arguments: Mapping[str, Any], rank: Any) -> Row:
    """From the arguments of a NCCL kernel or of `record_param_comms`, and the trace's rank."""
    name = re.sub(r"[^a-z]", "", arguments["Collective name"][:80].lower())
    op = [op for word, op in _COLLECTIVES.items() if word in name][0]  # noqa: RUF015
    # The larger side is one rank's full buffer, which is the size that nccl-tests prints.
    elements = _size(max(arguments["In msg nelems"], arguments["Out msg nelems"]))
    gpus = 2 if op == "send_recv" else _size(arguments["Group size"])
    if gpus == 1:
        raise ValueError("a group of one only copies")
    size = _size(math.ceil(elements * element_bytes(arguments["dtype"])))
    row = {"op": op, "dtype": find_dtype(arguments["dtype"]), "bytes": size, "gpus": gpus}
    ranks = re.match(r"\[(\d{1,7}), *(\d{1,7})", str(arguments.get("Process Group Ranks")))
    stride = int(ranks[2]) - int(ranks[1]) if ranks else 1
    peer = arguments.get("Dst Rank", arguments.get("Src Rank"))
    if op == "send_recv" and type(peer) is int and type(rank) is int:
        stride = abs(peer - rank)
    if stride > 1:
        row["stride"] = _size(stride)
    return row


def _tensor_bytes(call: Call, kernel_names: str) -> list[float]:
    """The size of each argument; 0 for those that are not tensors."""
    sizes = []
    for shape, kind in zip(call.shapes, call.types, strict=True):
        if not shape or shape == [0]:
            sizes.append(0.0)
        elif kind == "TensorList":  # Only the kernel's name says what its elements are.
            element = _LIST_ELEMENT.search(kernel_names)
            width = int(element[1] or 2) if element else BYTES["fp32"]
            sizes.append(sum(_elements(each) for each in shape) * width)
        else:
            sizes.append(_elements(shape) * element_bytes(kind))
    return sizes


def streaming(call: Call, kernel_names: str) -> Row:
    """An operator that reads each input once. The profiler does not record outputs, so the
    output is taken to match the largest input."""
    sizes = _tensor_bytes(call, kernel_names)
    name = call.name.removeprefix("aten::").strip("_")
    read, written = sum(sizes), max(sizes)
    if call.name in _WRITE_ONLY:
        read = 0
    elif call.name == "aten::copy_":
        read, written = sizes[1], sizes[0]
    elif name in _PICKS or name.startswith("scatter"):
        picked, source = _elements(call.shapes[_PICKS.get(name, 2)]), call.shapes[0]
        axis = int(_recorded(call, 1) or 0) if name == "index_select" else 0
        choices = source[axis] if name in ("index_select", "embedding") else _elements(source)
        read = written = sizes[0] * picked / _size(choices)
    elif name in _PLACES:
        read = written = sizes[_PLACES[name]]
    elif _INDEXED_KERNEL.search(kernel_names):
        raise ValueError("the indices are not recorded")
    elif call.name.startswith("triton_"):  # Its outputs are among its arguments.
        read = written = read / 2
    elif _REDUCTION.search(kernel_names):
        written = 0
    return moved(read, written)


def moved(read: float, written: float) -> Row:
    """An elementwise row that reads and writes so many bytes."""
    _size(math.ceil(read + written))
    return {"op": "elementwise", "bytes_read": math.ceil(read), "bytes_written": math.ceil(written)}
