"""What each ATen operator costs, as the nodes of a graph."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffperf.frontends import costs
from diffperf.frontends.costs import Product
from diffperf.frontends.from_torch import products
from diffperf.frontends.from_torch.values import flat_tensors
from diffperf.frontends.graph import Buffer, Node, OnePass, Streamed, Value, words

_ALLOCATIONS = words("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_FILLS = words(
    """arange eye fill full full_like linspace new_full new_ones new_zeros ones ones_like
    scalar_tensor zero zeros zeros_like"""
)
_RANDOM = words("rand rand_like randint randint_like randn randn_like normal uniform exponential")
IGNORES_FIRST_INPUT = _ALLOCATIONS | _FILLS | _RANDOM | {"copy"}
"""These take only a shape from their first input, or overwrite it."""

_GATHERS = words("embedding gather index _unsafe_index index_select take")
SCATTERS = words(
    """index_add index_copy index_fill index_put _index_put_impl _unsafe_index_put index_reduce
    put scatter scatter_add scatter_reduce"""
)
_POINTWISE = {
    costs.MOVE: _FILLS
    | _GATHERS
    | words(
        """_to_copy cat clone constant_pad_nd copy flip repeat repeat_interleave roll stack tril
        triu diag_embed pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im masked_scatter
        select_backward slice_backward diagonal_backward unfold_backward select_scatter
        slice_scatter diagonal_scatter as_strided_scatter complex lift_fresh_copy"""
    ),
    costs.ARITHMETIC: words(
        """floor_divide hardswish hardswish_backward hardsigmoid_backward hardtanh_backward
        leaky_relu leaky_relu_backward masked_fill native_dropout_backward _prelu_kernel
        _prelu_kernel_backward threshold isin"""
    ),
    costs.TRANSCENDENTAL: words(
        """acos acosh asin asinh atan atan2 atanh cos cosh div elu elu_backward erf erfc erfinv exp
        exp2 expm1 gelu gelu_backward glu glu_backward log log10 log1p log2 log_sigmoid_forward
        log_sigmoid_backward mish mish_backward polar pow reciprocal rsqrt sigmoid silu
        silu_backward sin sinh softplus softplus_backward sqrt tan tanh addcdiv _fused_adam
        _fused_adamw _fused_sgd mse_loss_backward smooth_l1_loss_backward huber_loss_backward"""
    ),
    costs.ITERATIVE: _RANDOM | words("bernoulli native_dropout digamma lgamma polygamma"),
}
_INSTRUCTIONS = {name: cost for cost, names in _POINTWISE.items() for name in names}
_REDUCTIONS = {
    **dict.fromkeys(words("cumsum cumprod cummax cummin logcumsumexp norm"), 1),
    **dict.fromkeys(words("mse_loss smooth_l1_loss huber_loss"), 3),
    **dict.fromkeys(words("_softmax _safe_softmax _log_softmax logsumexp"), 12),
    **dict.fromkeys(words("binary_cross_entropy binary_cross_entropy_with_logits"), 20),
    **dict.fromkeys(words("_softmax_backward_data _log_softmax_backward_data"), 4),
}
"""Instructions for each element, of the reductions that PyTorch's tag does not cover."""
_ROW_NORMS = words("native_layer_norm _fused_rms_norm native_group_norm _weight_norm_interface")
_BATCH_NORMS = words(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_no_update batch_norm"""
)
_NORM_INSTRUCTIONS = 8
_WINDOWS = ("_pool", "upsample_", "reflection_pad", "replication_pad", "grid_sampler")
"""Parts of the names of the operators that read a neighbourhood for each output."""


class Call(NamedTuple):
    """One call of an operator."""

    op: Any
    name: str
    """Without its namespace, its overload, or the underscore of an update in place."""
    arguments: products.Arguments
    inputs: list[Tensor]
    """The tensors that it reads."""
    outputs: list[Tensor]
    """The tensors that it writes."""


def translate(call: Call, inputs: list[Value], outputs: list[Buffer]) -> list[Node]:
    """The nodes of a call, given the values of its inputs and the buffers of its outputs."""
    node, name, arguments = Node(call.name, None, inputs, outputs), call.name, call.arguments
    if products.is_attention(call.op, name):
        shape, backward = products.attention(arguments), name.endswith("backward")
        node.name = "attention_backward" if backward else "attention"
        node.work = costs.attention(shape, backward)
        node.matmul_flops = shape.matmul_flops(backward)
    elif call.op.namespace != "aten":
        node.work, node.gap = OnePass(), f"{call.op.namespace}.{name}: {costs.NOT_MODELLED}"
    elif name in products.MATMULS:
        left, right = list(arguments.values())[products.MATMULS[name] :][:2]
        _multiply(node, products.matmul(left, right, arguments), left)
    elif name in ("convolution", "_convolution"):
        image = arguments["input"]
        _multiply(node, products.convolution(image, call.outputs[0], arguments), image, True)
    elif name == "convolution_backward":
        return _convolution_backward(call, inputs, outputs)
    elif name.removesuffix("_backward") in _BATCH_NORMS:
        return _batch_norm(call, inputs, outputs)
    elif streamed := _streamed(call):
        node.work = streamed
        if name in _GATHERS:
            node.inputs = [costs.gathered(inputs[0], outputs[0]), *inputs[1:]]
        elif name.startswith("nll_loss"):  # It reads one logit for each target.
            target = Buffer(arguments["target"].numel() * arguments["self"].element_size())
            place = 1 if name.endswith("backward") else 0
            node.inputs[place] = costs.gathered(inputs[place], target)._replace(view=id(node))
    elif name not in _ALLOCATIONS:
        node.work, node.gap = OnePass(), f"aten.{name}: {costs.NOT_MODELLED}"
    return [node]


def _multiply(node: Node, shape: Product, operand: Tensor, convolution: bool = False) -> Node:
    dtype = products.precision(operand, convolution)
    node.work, node.matmul_flops = costs.product(shape, dtype or "fp32", convolution), shape.flops
    if not dtype and not isinstance(node.work, Streamed):
        node.gap = f"aten.{node.name} in {operand.dtype}: costed as fp32"
    return node


def _convolution_backward(call: Call, inputs: list[Value], outputs: list[Buffer]) -> list[Node]:
    """A kernel for each gradient that is asked for."""
    grad, image, weight = inputs
    of_input, of_weight = products.convolution_gradients(call.arguments)
    operand = call.arguments["grad_output"]
    nodes = [
        _multiply(Node("convolution_dgrad", None, [grad, weight], []), of_input, operand, True),
        _multiply(Node("convolution_wgrad", None, [grad, image], []), of_weight, operand, True),
        Node("sum", Streamed(operand.numel(), joins_readers=False), [grad], []),
    ]
    asked = list(itertools.compress(nodes, call.arguments["output_mask"]))
    # The meta kernel may also return the gradients that were not asked for.
    for node, buffer in zip(asked if len(outputs) == len(asked) else nodes, outputs, strict=False):
        node.outputs = [buffer]
    return asked


def _batch_norm(call: Call, inputs: list[Value], outputs: list[Buffer]) -> list[Node]:
    """In training, one pass sums over the batch and a second applies the sums."""
    arguments, flops = call.arguments, _NORM_INSTRUCTIONS / 2 * call.inputs[0].numel()
    apply = Node(call.name, Streamed(flops), inputs, outputs)
    backward = call.name.endswith("backward")
    if not (backward or arguments.get("training") or call.name.endswith("with_update")):
        return [apply]
    sums = Node("batch_statistics", Streamed(flops, joins_readers=False), inputs, outputs[1:])
    apply.inputs = [*inputs, *(Value(buffer, buffer.bytes) for buffer in sums.outputs)]
    apply.outputs = outputs[:1]
    return [sums, apply]


def _streamed(call: Call) -> Streamed | None:
    """How an operator fuses, or None if it does not."""
    name, arguments = call.name, call.arguments
    produced = max(tensor.numel() for tensor in call.outputs)
    largest = max((tensor.numel() for tensor in call.inputs), default=0)
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
        each = _INSTRUCTIONS.get(name.removeprefix("_foreach_"), costs.ARITHMETIC)
        first = flat_tensors(next(iter(arguments.values())))
        return Streamed(each * sum(tensor.numel() for tensor in first))
    if name in _INSTRUCTIONS or torch.Tag.pointwise in call.op.tags:
        return Streamed(_INSTRUCTIONS.get(name, costs.ARITHMETIC) * produced)
    if name in _REDUCTIONS or torch.Tag.reduction in call.op.tags:
        axes = arguments.get("dim")
        axes = [axes] if isinstance(axes, int) else axes or [0]
        shape = call.inputs[0].shape
        row = math.prod(shape[min(axis % max(len(shape), 1) for axis in axes) :])
        return costs.reduction(_REDUCTIONS.get(name, costs.ARITHMETIC) * largest, row)
    if name in _ROW_NORMS:
        rows = call.outputs[1].numel()  # Its second output has a statistic for each row.
        return costs.reduction(_NORM_INSTRUCTIONS * largest, largest // rows)
    if name.removesuffix("_backward") in _ROW_NORMS:  # Its weights' gradient sums over all rows.
        return Streamed(_NORM_INSTRUCTIONS * largest, joins_readers=False)
    if name.startswith("nll_loss"):
        return Streamed(arguments["target"].numel(), joins_readers=name.endswith("backward"))
    if name in SCATTERS or name in ("embedding_dense_backward", "masked_scatter_backward"):
        return Streamed(call.inputs[-1].numel(), joins_readers=False)
    if any(part in name for part in _WINDOWS):
        taps = math.prod(arguments.get("kernel_size", ()))
        return Streamed(max(min(produced, largest) * taps, produced, largest), joins_readers=False)
    return None


def scattered_bytes(call: Call) -> float:
    """How much of its first input a scatter updates."""
    target, arguments = call.outputs[0], call.arguments
    if "indices" in arguments:
        indices = [index for index in arguments["indices"] if index is not None]
        if any(index.dtype == torch.bool for index in indices):
            return target.numel() * target.element_size()
        places = torch.broadcast_shapes(*(index.shape for index in indices)).numel()
        axes = [axis for axis, index in enumerate(arguments["indices"]) if index is not None]
    else:
        places = arguments["index"].numel()
        axes = [arguments["dim"]] if call.name.startswith("index") else [*range(target.ndim)]
    each = target.numel() / math.prod(target.shape[axis] for axis in axes)
    return min(places * each, target.numel()) * target.element_size()
