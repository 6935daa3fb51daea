"""`llm`: a checked `Step` from a model's config and a layout."""

import warnings
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from diffperf.arrays import xp
from diffperf.dtypes import find_dtype
from diffperf.errors import DiffperfWarning, InputError, unknown
from diffperf.kernels.moe import skew_leaf
from diffperf.models.config import load_model
from diffperf.models.layers import LARGEST, Attention, Model
from diffperf.models.layout import check_layout
from diffperf.models.step import PHASES, RECOMPUTE, SHARDINGS, Step, Traffic
from diffperf.sim.collective import BACKENDS
from diffperf.sim.framework import SERVERS, TRAINERS
from diffperf.workload import Names, broadcast_shape, code, dtype_code, size, traced, weights_code

_SPELLINGS = {
    "train": "training",
    "serve": "serving",
    "none": "false no 0 zero0 ddp noshard",
    "optimizer": "1 zero1 optimiser",
    "gradients": "2 zero2 shardgradop",
    "full": "true 3 zero3 fsdp fullshard",
    "hybrid": "4 hsdp hybridshard",
    "trtllm": "tensorrtllm",
    "megatron": "megatronlm megatroncore mcore megatronbridge nemo",
    "foundry": "llmfoundry",
}


def llm(
    model: Any,
    phase: str = "decode",
    *,
    batch: ArrayLike = 1,
    context: ArrayLike = 2048,
    tp: ArrayLike = 1,
    pp: ArrayLike = 1,
    dp: ArrayLike = 1,
    ep: ArrayLike = 1,
    cp: ArrayLike = 1,
    dtype: Names | None = None,
    weights_dtype: Names | None = None,
    kv_dtype: Names | None = None,
    microbatch: ArrayLike | None = None,
    recompute: ArrayLike | str = False,
    sharding: Names | int = "optimizer",
    shard_size: ArrayLike = 8,
    interleave: ArrayLike = 1,
    overlap: bool = True,
    output_tokens: ArrayLike = 256,
    stack: Names | None = None,
    skew: ArrayLike | None = None,
    cuda_graph: bool | None = None,
    all_reduce: Names = "custom",
) -> Step:
    """One step of a language model on `tp * pp * dp * cp` GPUs, for `simulate`.

    Args:
        model: A config.json, its folder, a hub name, a built-in name such as `"llama-3-70b"`,
            a config's contents, or a `dp.layers.Model`.
        phase: `"prefill"`, `"decode"`, `"train"` (one optimiser step), or `"serve"` (the mean time
            per output token of a closed loop with `batch` clients a replica; see `serve`).
        batch: Sequences on each replica; in training, the global batch.
        context: The prompt length (prefill, serve), KV length (decode) or sequence length.
        tp, pp, dp, ep, cp: Tensor, pipeline, data, expert and context parallelism. `ep` divides
            `tp * dp * cp`, and `cp` is for training.
        dtype: The precision of the layers' matmuls. Unless it or `weights_dtype` is given,
            inference takes the checkpoint's quantisation, and anything else bf16.
        weights_dtype: A narrower format in which inference stores the weights, such as `"int4"`.
        kv_dtype: The precision of the KV cache; the checkpoint's, or bf16, unless given.
        microbatch: Sequences that pass through a stage together: 1 in training and the whole
            batch in inference, unless given.
        recompute: `"full"` or true: training keeps only each layer's input, and runs its forward
            pass again. `"selective"`: it runs again only what is cheap.
        sharding: What data-parallel training divides among replicas: `"none"`, `"optimizer"`,
            `"gradients"` or `"full"`, which are ZeRO stages 0 to 3. `"hybrid"` is full sharding
            within groups of `shard_size` replicas.
        interleave: Chunks of layers on each pipeline stage in training; 1 is plain 1F1B.
        overlap: Training runs its collectives beside its kernels.
        output_tokens: Tokens that each request generates when serving.
        stack: The server (`"vllm"` unless given, `"trtllm"` or `"sglang"`) or the trainer:
            `"megatron"`, `"torchtitan"`, `"foundry"` or `"nanotron"`. Where gradients are sharded
            the default is torchtitan, or LLM Foundry for a model without rotary positions.
        skew: The power-law exponent of the experts' load. 0 is balanced; by default each token
            picks its experts at random.
        cuda_graph: By default inference replays a CUDA graph and training does not.
        all_reduce: Inference's tensor-parallel backend: `"custom"` or `"nccl"`.

    Sizes and precisions may be arrays, which broadcast, or traced, which skips their checks.
    """
    phase = canonical(phase)
    if phase not in PHASES:
        raise unknown("phase", phase, PHASES)
    training = phase == "train"
    if training and weights_dtype is not None:
        raise InputError("weights_dtype is for inference; training takes only a dtype")
    read = load_model(model, checkpoint=not training and dtype is None and weights_dtype is None)
    asks_for_fp8 = isinstance(dtype, str) and find_dtype(dtype) == "fp8"
    if asks_for_fp8 and not training and weights_dtype is None:
        read = _block_fp8_checkpoint(model) or read
    if microbatch is None:
        microbatch = 1 if training else batch
    counts = {"batch": batch, "context": context, "output_tokens": output_tokens}
    counts |= {"microbatch": microbatch, "tp": tp, "pp": pp, "dp": dp, "ep": ep, "cp": cp}
    counts |= {"interleave": interleave, "shard_size": shard_size}
    sizes = {name: count(name, value) for name, value in counts.items()}
    broadcast_shape(sizes)
    level = code("sharding", sharding, SHARDINGS, canonical)
    computed = dtype_code("bf16" if dtype is None else dtype)
    if stack is None:
        stack = usual_trainer(read, level) if training else 0 * level
    if not traced(recompute) and np.asarray(recompute).dtype.kind in "bif":
        recompute = np.asarray(recompute, float)
    step = Step(
        models=(read,),
        phase=phase,
        cuda_graph=not training if cuda_graph is None else bool(cuda_graph),
        overlap=bool(overlap) and training,
        traffic=Traffic(sizes["batch"] * sizes["dp"] * (phase == "serve")),
        **sizes,
        model_code=size("model", 0, zero=True),
        recompute_code=code("recompute", recompute, RECOMPUTE, canonical),
        skew=skew_leaf(skew),
        dtype_code=computed,
        weights_dtype_code=weights_code(weights_dtype, computed),
        kv_dtype_code=dtype_code(read.kv_dtype if kv_dtype is None else kv_dtype),
        sharding_code=level,
        stack_code=code("stack", stack, TRAINERS if training else SERVERS, canonical),
        backend_code=code("all_reduce", all_reduce, BACKENDS),
    )
    check_layout(read, sizes | {"sharding": level}, training)
    longest = sizes["context"] + (sizes["output_tokens"] if phase == "serve" else 0)
    if not traced(longest) and 0 < read.max_context < np.max(longest, initial=0):
        _warn(
            f"a context of {np.max(longest):,.0f} tokens is beyond the model's limit of "
            f"{read.max_context:,}; it is simulated all the same"
        )
    return step


def _block_fp8_checkpoint(source: Any) -> Model | None:
    """The model's checkpoint if it is published in block fp8, which "fp8" then means."""
    try:
        with warnings.catch_warnings(action="ignore"):
            published = load_model(source)
    except InputError:
        return None
    formats = {each.dtype for kind in published.kinds for _, each in kind.formats}
    return published if formats == {"fp8_block"} else None


def usual_trainer(model: Model, level: Any) -> Any:
    """The code of the trainer to assume at a sharding `level`.

    It is Megatron-LM unless gradients are sharded. Then it is torchtitan, or for a model like MPT,
    LLM Foundry, whose runs had older attention kernels.
    """
    lacks_rotary = any(isinstance(kind, Attention) and not kind.rotary for kind in model.kinds)
    like_mpt = lacks_rotary and len(model.kinds) == 2  # One kind of attention and one of MLP.
    sharded = TRAINERS.index("foundry" if like_mpt else "torchtitan")
    return xp.where(level >= SHARDINGS.index("gradients"), sharded, TRAINERS.index("megatron"))


def _warn(message: str) -> None:
    warnings.warn(message, DiffperfWarning, stacklevel=3)


def canonical(name: Any) -> str:
    """The usual spelling of a phase, a sharding, a kind of recomputation or a stack."""
    word = str(name).strip().lower().replace("-", "").replace("_", "")
    return next((known for known, others in _SPELLINGS.items() if word in others.split()), word)


def count(name: str, value: Any, zero: bool = False) -> Any:
    """`size`, for an argument that must be whole numbers."""
    numbers = size(name, value, zero=zero)
    if not traced(numbers) and (wrong := (numbers % 1 != 0) | (numbers > LARGEST)).any():
        raise InputError(
            f"{name} must be a whole number up to {LARGEST:,}, but got {numbers[wrong][0]:g}"
        )
    return numbers
