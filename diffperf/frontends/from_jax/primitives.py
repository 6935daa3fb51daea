"""What each JAX primitive costs, as a kernel, a collective or a part of a fused kernel."""

import math
from collections.abc import Container
from typing import Any

import jax

from diffperf.dtypes import BYTES, find_dtype
from diffperf.frontends import costs
from diffperf.frontends.costs import AttentionShape, Product
from diffperf.frontends.from_jax.equations import Equation, elements, nbytes
from diffperf.frontends.graph import Buffer, Node, OnePass, Streamed, Value, words
from diffperf.sim.collective import Collective

PRODUCTS = words("dot_general ragged_dot_general conv_general_dilated")
_POINTWISE = {
    costs.MOVE: "copy concatenate stack pad gather real imag complex",
    costs.ARITHMETIC: """abs add add_any and ceil clamp clz conj convert_element_type eq eq_to floor
        ge gt integer_pow is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter not
        one_minus_square or population_count reduce_precision round select_n shift_left
        shift_right_arithmetic shift_right_logical sign square sub xor""",
    costs.TRANSCENDENTAL: """acos acosh asin asinh atan atan2 atanh cbrt cos cosh div erf erf_inv
        erfc exp exp2 expm1 log log1p log2 logistic pow rem rsqrt sin sinh sqrt tan tanh""",
    costs.ITERATIVE: """bessel_i0e bessel_i1e digamma igamma igamma_grad_a igammac lgamma polygamma
        regularized_incomplete_beta zeta random_bits random_fold_in random_seed random_split
        rng_bit_generator rng_uniform threefry2x32""",
}
_INSTRUCTIONS = {name: cost for cost, names in _POINTWISE.items() for name in names.split()}
_REDUCTIONS = words(
    """reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor argmax
    argmin cumlogsumexp cummax cummin cumprod cumsum"""
)
_WINDOWS = words(
    """reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_scatter
    select_and_scatter_add select_and_gather_add"""
)
_CUDNN_ATTENTION = words("dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper")

_COLLECTIVES = {
    "all_reduce": "psum psum2 psum_invariant unreduced_psum pmax pmin unreduced_pmax "
    "unreduced_pmin",
    "all_gather": "all_gather all_gather_invariant all_gather_reduced pbroadcast",
    "reduce_scatter": "reduce_scatter unreduced_reduce_scatter",
    "all_to_all": "all_to_all ragged_all_to_all",
    "send_recv": "ppermute psend",
}
_COLLECTIVE_OP = {name: op for op, names in _COLLECTIVES.items() for name in names.split()}
_PRESETS = {"F16": "fp16", "BF16": "bf16", "TF32": "tf32", "F32": "fp32", "ANY": "fp8"}
"""By the first word of a `DotAlgorithmPreset`, the precision of its operands."""


def translate(eqn: Equation, inputs: list[Value], arguments: Container[Buffer | None]) -> Node:
    """The node for a primitive that is neither a view, a call, a loop nor a branch."""
    node = Node(eqn.name, None, inputs, [Buffer(nbytes(aval)) for aval in eqn.out_avals])
    if eqn.name.removesuffix("_start") in _COLLECTIVE_OP:
        node.work = _collective(eqn)
    elif eqn.name in PRODUCTS:
        convolution = eqn.name == "conv_general_dilated"
        given = [value.buffer in arguments for value in inputs[:2]]
        shape, dtype = _convolution(eqn) if convolution else _dot(eqn, *given), product_dtype(eqn)
        node.work = costs.product(shape, dtype or "fp32", convolution)
        node.matmul_flops = shape.flops
        if not dtype and not isinstance(node.work, Streamed):
            precision = eqn.params.get("precision") or eqn.in_avals[0].dtype
            node.gap = f"{eqn.name} in {precision}: costed as fp32"
    elif eqn.name in _CUDNN_ATTENTION:
        sizes, backward = _cudnn_attention(eqn), "bwd" in eqn.name
        node.name = "attention_backward" if backward else "attention"
        node.work = costs.attention(sizes, backward)
        node.matmul_flops = sizes.matmul_flops(backward)
    elif streamed := _streamed(eqn, inputs):
        node.work = streamed
        if eqn.name == "gather":
            node.inputs = [costs.gathered(inputs[0], node.outputs[0]), *inputs[1:]]
        elif streamed.written is not None and inputs[0].buffer:
            node.outputs[0].overwrites = inputs[0].buffer.allocation
    else:
        node.work, node.gap = OnePass(), f"{eqn.name}: {costs.NOT_MODELLED}"
    return node


def _streamed(eqn: Equation, inputs: list[Value]) -> Streamed | None:
    """How a primitive fuses, or None if it does not."""
    name, params = eqn.name, eqn.params
    produced = max(map(elements, eqn.out_avals), default=0)
    if name in _INSTRUCTIONS:
        return Streamed(_INSTRUCTIONS[name] * produced)
    if name in _REDUCTIONS:
        shape = eqn.in_avals[0].shape
        axes = params.get("axes", params.get("dimensions", (params.get("axis"),)))
        return costs.reduction(math.prod(shape), row=math.prod(shape[min(axes, default=0) :]))
    if name in _WINDOWS:
        windows = min(produced, elements(eqn.in_avals[0]))
        return Streamed(windows * math.prod(params["window_dimensions"]), joins_readers=False)
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        updates = eqn.in_avals[1 if name == "dynamic_update_slice" else 2]
        in_place = inputs[0].buffer is not None and inputs[0].view is None
        written = nbytes(updates) if in_place else None
        return Streamed(elements(updates), joins_readers=False, written=written)
    return None


def _cudnn_attention(eqn: Equation) -> AttentionShape:
    query, key, value = eqn.in_avals[:3]
    length, heads = (-2, -3) if eqn.params["layout"] else (-3, -2)  # BNTH, or else BTNH.
    return AttentionShape(
        batch=math.prod(query.shape[:-3]),
        q_len=query.shape[length],
        kv_len=key.shape[length],
        heads=query.shape[heads],
        kv_heads=key.shape[heads],
        head_dim=(query.shape[-1] + value.shape[-1]) / 2,
        dtype=_dtype(query) or "bf16",
        causal="CAUSAL" in eqn.params["mask_type"].name,
        window=eqn.params["sliding_window_length"] or 0,
    )


def _dot(eqn: Equation, left_is_argument: bool, right_is_argument: bool) -> Product:
    lhs, rhs = eqn.in_avals[:2]
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    numbers = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    (contracted, _), (batched, _) = numbers
    k, batch = (math.prod(lhs.shape[i] for i in axes) for axes in (contracted, batched))
    m, n = (elements(side) / max(k * batch, 1) for side in (lhs, rhs))
    if ragged:  # The groups are taken to be equal.
        groups = eqn.in_avals[2].shape[-1]
        if ragged.rhs_group_dimensions:
            return Product(m / groups, n / groups, k, batch * groups)
        if ragged.lhs_ragged_dimensions[0] in contracted:
            return Product(m, n, k / groups, batch * groups)
    # In a `Gemm` the weights are on the right. They are an argument, or else the larger one.
    swap = left_is_argument and (not right_is_argument or m > n)
    return Product(n, m, k, batch) if swap else Product(m, n, k, batch)


def _convolution(eqn: Equation) -> Product:
    """An implicit GEMM: output positions by output channels, over the filter's taps."""
    (image, weights), params = eqn.in_avals, eqn.params
    groups = params["feature_group_count"] * params["batch_group_count"]
    channels = weights.shape[params["dimension_numbers"].rhs_spec[0]]
    # The zeros that dilate the input of a transposed convolution are skipped.
    k = elements(weights) / channels / math.prod(params["lhs_dilation"])
    positions = elements(eqn.out_avals[0]) / channels
    return costs.implicit_gemm(elements(image), positions, channels, k, groups)


def product_dtype(eqn: Equation) -> str | None:
    """The precision that a GPU would multiply in, or None if diffperf has no rate for it."""
    precision = eqn.params.get("precision")
    if isinstance(precision, jax.lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        one_pass = "_X" not in precision.name  # BF16_BF16_F32_X3 takes three.
        return _PRESETS.get(precision.name.partition("_")[0]) if one_pass else None
    dtypes = [_dtype(aval) for aval in eqn.in_avals[:2]]
    if None in dtypes:
        return None
    widest = max(map(str, dtypes), key=BYTES.__getitem__)
    exact = isinstance(precision, tuple) and jax.lax.Precision.HIGHEST in precision
    return "tf32" if widest == "fp32" and not exact else widest


def _dtype(aval: Any) -> str | None:
    name = str(aval.dtype)
    return "fp8" if name.startswith("float8") else find_dtype(name)


def _collective(eqn: Equation) -> Collective | None:
    """The collective that a primitive under `shard_map` runs; None if it has no one to talk to."""
    op = _COLLECTIVE_OP[eqn.name.removesuffix("_start")]
    given = eqn.params.get("axes", eqn.params.get("axis_name"))
    used = given if isinstance(given, tuple | list) else (given,)
    places = [i for i, axis in enumerate(eqn.mesh) if axis in used and eqn.mesh[axis] > 1]
    avals = eqn.out_avals if op == "all_gather" else eqn.in_avals
    size = nbytes(avals[0]) if op == "all_to_all" else sum(map(nbytes, avals))
    if not places or not size:
        return None
    sizes = list(eqn.mesh.values())
    gpus = math.prod(sizes[i] for i in places)
    # The mean distance between ranks, which is exact if the axes are neighbours in the mesh.
    stride = math.prod(sizes[places[0] :]) / gpus
    if groups := eqn.params.get("axis_index_groups"):
        gpus = len(groups[0])
        stride *= max((max(groups[0]) - min(groups[0])) / max(gpus - 1, 1), 1)
    return Collective(op, size, gpus, _dtype(avals[0]) or "fp32", stride=stride)
