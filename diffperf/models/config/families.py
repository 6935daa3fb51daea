"""The families of models: how each `model_type` is built, and the defaults of its config.

The defaults are those of the transformers library.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from diffperf.models.config import architectures
from diffperf.models.config.architectures import GPT_STYLE
from diffperf.models.config.blocks import Style, decoder
from diffperf.models.config.values import Config
from diffperf.models.layers import Model

_SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "max_position_embeddings",
)


class Family(NamedTuple):
    read: Callable[[Config], Model]
    defaults: Mapping[str, Any]


def _family(
    read: Callable[[Config], Model] | Style, sizes: Sequence[int | None] = (), **defaults: Any
) -> Family:
    """A `Style` stands for a plain decoder. `sizes` are the defaults of `_SIZE_KEYS`."""
    if isinstance(read, Style):
        read = partial(decoder, style=read)
    return Family(read, dict(zip(_SIZE_KEYS, sizes, strict=False)) | defaults)


def _routing(experts: int, top_k: int, width: int | None = None, shared: int = 0) -> dict[str, Any]:
    return {
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": shared,
    }


_GPTJ_STYLE = GPT_STYLE._replace(rotary=True, norms=1, biases="mlp")

# Defaults that several families share.
_TIED = {"tie_word_embeddings": True}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = _TIED | {"sliding_window": 4096}
_LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_DEEPSEEK_V3 = {
    **_LATENT,
    **_routing(experts=256, top_k=8, width=2048),
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
}
_DEEPSEEK_V32 = _DEEPSEEK_V3 | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_GLM5 = _DEEPSEEK_V32 | {
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
}
_DELTA_RULE = {
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,
}
_MAMBA: dict[str, Any] = {"n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4}

# fmt: off
FAMILIES = {
    # (vocabulary, hidden, layers, heads, KV heads, head_dim, MLP width, longest context)
    "llama": _family(Style(),
        ( 32000,  4096,   32,   32,  None,  None,  11008,    2048)),
    "mistral": _family(Style(),
        ( 32000,  4096,   32,   32,     8,  None,  14336,  131072), sliding_window=4096),
    "ministral3": _family(Style(),
        (131072,  4096,   34,   32,     8,   128,  14336,  262144)),
    "mixtral": _family(Style(experts=True),
        ( 32000,  4096,   32,   32,     8,  None,  14336,  131072), **_routing(experts=8, top_k=2)),
    "phi3": _family(Style(),
        ( 32064,  3072,   32,   32,  None,  None,   8192,    4096)),
    "qwen2": _family(Style(biases="qkv"),
        (151936,  4096,   32,   32,    32,  None,  22016,   32768), **_QWEN),
    "qwen2_vl": _family(Style(biases="qkv"),
        (152064,  8192,   80,   64,     8,  None,  29568,   32768), **_QWEN),
    "qwen2_moe": _family(Style(biases="qkv", experts=True, shared_gate=True),
        (151936,  2048,   24,   16,    16,  None,   5632,   32768), **_QWEN,
        **_routing(experts=60, top_k=4, width=1408, shared=5632)),
    "qwen3": _family(Style(qk_norm=True),
        (151936,  4096,   32,   32,    32,   128,  22016,   32768), **_QWEN),
    "qwen3_moe": _family(Style(qk_norm=True, experts=True),
        (151936,  2048,   24,   32,     4,  None,   6144,   32768), **_QWEN,
        **_routing(experts=128, top_k=8, width=768)),
    "qwen3_next": _family(architectures.qwen_hybrid,
        (151936,  2048,   48,   16,     2,   256,   5632,   32768), **_DELTA_RULE,
        **_routing(experts=512, top_k=10, width=512, shared=512)),
    "qwen3_5": _family(partial(architectures.qwen_hybrid, experts=False),
        (248320,  4096,   32,   16,     4,   256,  12288,   32768), **_DELTA_RULE),
    "qwen3_5_moe": _family(architectures.qwen_hybrid,
        (248320,  2048,   40,   16,     2,   256,   None,   32768), **_DELTA_RULE,
        **_routing(experts=256, top_k=8, width=512, shared=512)),
    "gemma": _family(Style(),
        (256000,  3072,   28,   16,    16,   256,  24576,    8192), **_TIED),
    "gemma2": _family(Style(norms=4),
        (256000,  2304,   26,    8,     4,   256,   9216,    8192), **_GEMMA,
        sliding_window_pattern=2),
    "gemma3": _family(Style(norms=4, qk_norm=True),
        (262208,  2304,   26,    8,     4,   256,   9216,  131072), **_GEMMA,
        sliding_window_pattern=6),
    "gemma4": _family(architectures.gemma4,
        (262144,  2304,   30,    8,     4,   256,   9216,  131072), **_TIED, sliding_window=512,
        sliding_window_pattern=6, global_head_dim=512, hidden_size_per_layer_input=256),
    "gpt2": _family(architectures.gpt,
        ( 50257,   768,   12,   12,  None,  None,   None,    1024)),
    "gpt_bigcode": _family(architectures.gpt,
        ( 50257,   768,   12,   12,  None,  None,   None,    1024), multi_query=True),
    "gpt_neox": _family(partial(architectures.gpt, style=GPT_STYLE._replace(rotary=True)),
        ( 50432,  6144,   44,   64,  None,  None,  24576,    2048)),
    "gptj": _family(partial(architectures.gpt, style=_GPTJ_STYLE, head_bias=True),
        ( 50400,  4096,   28,   16,  None,  None,   None,    2048)),
    "opt": _family(partial(architectures.gpt, extra_positions=2),
        ( 50272,   768,   12,   12,  None,  None,   3072,    2048)),
    "mpt": _family(architectures.gpt,
        ( 50368,  2048,   24,   16,  None,  None,   None,    2048), no_bias=True, alibi=True,
        **_TIED),
    "gpt_oss": _family(architectures.gpt_oss,
        (201088,  2880,   36,   64,     8,    64,   2880,  131072),
        **_routing(experts=128, top_k=4), sliding_window=128, sliding_window_pattern=2),
    "llama4": _family(architectures.llama4,
        (202048,  5120,   48,   40,     8,   128,   8192,  131072),
        **_routing(experts=16, top_k=1), intermediate_size_mlp=16384, interleave_moe_layer_step=1,
        no_rope_layer_interval=4, attention_chunk_size=8192),
    "deepseek_v2": _family(architectures.deepseek,
        (102400,  4096,   32,   32,  None,  None,  11008,    2048), **_LATENT,
        **_routing(experts=64, top_k=6, width=1407), n_shared_experts=2),
    "deepseek_v3": _family(architectures.deepseek,
        (129280,  7168,   61,  128,  None,  None,  18432,    4096), **_DEEPSEEK_V3),
    "deepseek_v32": _family(partial(architectures.deepseek, sparse=True),
        (129280,  7168,   61,  128,  None,  None,  18432,  163840), **_DEEPSEEK_V32),
    "glm_moe_dsa": _family(partial(architectures.deepseek, sparse=True),
        (154880,  6144,   78,   64,  None,  None,  12288,  202752), **_GLM5),
    "glm4_moe": _family(architectures.glm4,
        (151552,  4096,   46,   96,     8,    42,  10944,  131072),
        **_routing(experts=128, top_k=8, width=1408), n_shared_experts=1, first_k_dense_replace=1),
    "minimax_m2": _family(architectures.minimax,
        (200064,  3072,   62,   48,     8,   128,   1536,  196608),
        **_routing(experts=256, top_k=8)),
    "mimo_v2_flash": _family(architectures.mimo_flash,
        (152576,  4096,   48,   64,     4,   192,  16384,  131072),
        **_routing(experts=256, top_k=8, width=2048), v_head_dim=128, sliding_window=128,
        first_k_dense_replace=1),
    "step3p5": _family(architectures.step3p5,
        (128815,  4096,   45,   64,     8,   128,  11264,  128000),
        **_routing(experts=288, top_k=8, width=1280, shared=1280), first_k_dense_replace=3),
    "mamba2": _family(architectures.mamba2,
        vocab_size=32768, hidden_size=4096, num_hidden_layers=64, head_dim=64, num_heads=128,
        **_MAMBA),
    "nemotron_h": _family(architectures.nemotron_h,
        (131072,  4096, None,   32,     8,   128,  21504,    4096), **_MAMBA, mamba_num_heads=128,
        mamba_head_dim=64, hybrid_override_pattern="ME*-",
        **_routing(experts=8, top_k=2, width=7688, shared=7688)),
    "nemotron_nas": _family(architectures.nemotron_nas),
}
# fmt: on
SAME_AS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_text"), "qwen3"),
    **dict.fromkeys(("qwen3_vl_moe", "qwen3_vl_moe_text"), "qwen3_moe"),
    **dict.fromkeys(("qwen2_5_vl", "qwen2_5_vl_text"), "qwen2_vl"),
    "ministral": "mistral",
    "mimo": "qwen2",
    "kimi_k2": "deepseek_v3",
    "step3p7": "step3p5",
    "mosaic_gpt": "mpt",
}
"""Other values of `model_type`, with the family that has the same layers."""
