"""The families that are more than a plain decoder. Each function builds one from its config."""

import dataclasses
import math

from diffperf.errors import InputError
from diffperf.models.config import blocks
from diffperf.models.config.blocks import IS_WINDOWED, ZERO_OR_ONE, Style, with_vectors
from diffperf.models.config.values import Config
from diffperf.models.layers import Attention, Block, DeltaRule, LatentAttention, Mamba2, Mlp, Model

GPT_STYLE = Style(gated=False, rotary=False, layer_norm=True, biases="qkv out mlp")

_SPARSE_LAYER_TYPES = ("deepseek_sparse_attention", "indexed_attention", "full_attention")
_MIMO_PERIOD = 6
"""Unless its config lists the layers, MiMo has full attention in the first and in every sixth."""
_NAS_WIDTH_MULTIPLE = 256
"""Nemotron-NAS rounds the width of an MLP up to this."""


def gpt(
    c: Config, style: Style = GPT_STYLE, extra_positions: int = 0, head_bias: bool = False
) -> Model:
    """GPT-2 and its relatives. `extra_positions` are unused rows of the table of positions."""
    hidden = c.count("hidden_size")
    if c.count("word_embed_proj_dim", hidden) != hidden:
        raise InputError("embeddings narrower than the hidden size are not modelled")
    if not c.flag("layer_norm_elementwise_affine", True):
        raise InputError("norms without weights (layer_norm_elementwise_affine) are not modelled")
    if c.flag("no_bias"):
        style = style._replace(biases="", layer_norm=False)
    style = style._replace(
        gated=c.text("ffn_type") == "mptglu", rotary=style.rotary or c.flag("rope")
    )
    if c.flag("multi_query") or c.text("attn_type") == "multiquery_attention":
        c.stated["num_key_value_heads"] = 1
    learned = not (style.rotary or c.flag("alibi")) and c.flag("learned_pos_emb", True)
    positions = learned * (c.optional("max_position_embeddings") + extra_positions)
    vectors = hidden * style.layer_norm + c.count("vocab_size") * head_bias
    return blocks.decoder(c, style, positions=positions, vectors=vectors, tied=not style.rotary)


def gpt_oss(c: Config) -> Model:
    def with_sinks(block: Attention) -> Attention:
        return with_vectors(block, block.heads)

    return blocks.decoder(c, Style(biases="qkv out mlp", experts=True), with_sinks)


def glm4(c: Config) -> Model:
    biases = "qkv" if c.flag("attention_bias") else ""
    return blocks.decoder(c, Style(qk_norm=c.flag("use_qk_norm"), biases=biases, experts=True))


def minimax(c: Config) -> Model:
    """Its norms of queries and keys span all heads, where other families' span one."""
    c.by_layer("attn_type_list", blocks.layer_count(c), {"1": True})  # Refuses linear attention.

    def with_wide_norms(block: Attention) -> Attention:
        return with_vectors(block, (block.heads + block.kv_heads - 2) * block.head_dim)

    return blocks.decoder(c, Style(qk_norm=True, experts=True), with_wide_norms)


def step3p5(c: Config) -> Model:
    """One number gates each head's output, and sliding layers have their own number of heads."""

    def gated(block: Attention) -> Attention:
        heads = c.count("num_sliding_attention_heads", block.heads)
        return dataclasses.replace(block, gate=1, heads=heads if block.window else block.heads)

    return blocks.decoder(c, Style(qk_norm=True, experts=True), gated)


def mimo_flash(c: Config) -> Model:
    """Its sliding layers have sizes of their own, and a sink for each head."""
    layers, style = blocks.layer_count(c), Style(experts=True)
    c.ignore("attention_chunk_size add_swa_attention_sink_bias")
    full = blocks.attention(c, style, value_dim=c.count("v_head_dim"))
    heads = c.count("swa_num_attention_heads", full.heads)
    sliding = Attention(
        heads,
        c.count("swa_num_key_value_heads", 2 * full.kv_heads),
        c.count("swa_head_dim", full.head_dim),
        value_dim=c.count("swa_v_head_dim", full.value_dim),
        window=c.count("sliding_window"),
        vectors=heads,
    )
    windowed = c.by_layer("hybrid_layer_pattern", layers, ZERO_OR_ONE)
    windowed = c.by_layer("layer_types", layers, IS_WINDOWED) or windowed
    windowed = windowed or [i > 0 and (i + 1) % _MIMO_PERIOD > 0 for i in range(layers)]
    mixers = [sliding if has else full for has in windowed]
    return blocks.assemble(c, mixers, blocks.feed_forward(c, style, layers))


def llama4(c: Config) -> Model:
    """Layers with rotary positions attend within chunks, which are taken as a sliding window."""
    layers, style = blocks.layer_count(c), Style(experts=True)
    period, step = c.count("no_rope_layer_interval"), c.count("interleave_moe_layer_step")
    local = c.by_layer("no_rope_layers", layers, ZERO_OR_ONE)
    local = c.by_layer("layer_types", layers, IS_WINDOWED | {"chunked_attention": True}) or local
    local = local or [(i + 1) % period > 0 for i in range(layers)]
    chunked = blocks.attention(c, style, window=c.optional("attention_chunk_size"))
    full = blocks.attention(c, style, rotary=False)
    routed = c.items("moe_layers") or range(step - 1, layers, step)
    experts = blocks.experts(c, style, shared=c.count("intermediate_size"))
    mlp = blocks.mlp(c, style, "intermediate_size_mlp")
    feed = [experts if i in routed else mlp for i in range(layers)]
    return blocks.assemble(c, [chunked if has else full for has in local], feed)


def gemma4(c: Config) -> Model:
    """Its layers of full attention, which include the last, have wider heads."""
    layers, style = blocks.layer_count(c), Style(qk_norm=True, norms=4)
    if c.optional("hidden_size_per_layer_input"):
        raise InputError("embeddings for each layer (hidden_size_per_layer_input) are not modelled")
    c.ignore("vocab_size_per_layer_input per_layer_config")
    sliding, shared_kv = blocks.attention(c, style), c.flag("attention_k_eq_v")
    global_kv_heads = c.count("num_global_key_value_heads", sliding.kv_heads)
    full = blocks.attention(
        c,
        style,
        kv_heads=global_kv_heads if shared_kv else sliding.kv_heads,
        head_dim=c.count("global_head_dim"),
        shared_kv=shared_kv,
    )
    windows = blocks.windows(c, layers)
    feed: Block = blocks.mlp(c, style)
    if c.flag("enable_moe_block"):  # The MLP runs beside the experts, and each has more norms.
        experts = blocks.experts(c, style._replace(norms=8), shared=c.count("intermediate_size"))
        feed = with_vectors(experts, experts.experts)  # The router has a scale for each expert.
    mixers = [dataclasses.replace(sliding, window=x) if x else full for x in windows[:-1]]
    return blocks.assemble(c, [*mixers, full], [feed] * layers)


def deepseek(c: Config, sparse: bool = False) -> Model:
    """Latent attention. If it is `sparse`, some layers pick the keys that they and the next use."""
    layers = blocks.layer_count(c)
    c.ignore("num_key_value_heads head_dim qk_head_dim")
    block = LatentAttention(
        c.count("num_attention_heads"),
        c.optional("q_lora_rank"),
        latent_dim=c.count("kv_lora_rank"),
        rope_dim=c.count("qk_rope_head_dim"),
        head_dim=c.count("qk_nope_head_dim"),
        value_dim=c.count("v_head_dim"),
    )
    mixers = [block] * layers
    if sparse:
        block = dataclasses.replace(block, top_k=c.count("index_topk"))
        heads, width = c.count("index_n_heads"), c.count("index_head_dim")
        picking = dataclasses.replace(block, index_heads=heads, index_dim=width)
        c.by_layer("layer_types", layers, dict.fromkeys(_SPARSE_LAYER_TYPES))  # Refuses others.
        every = c.count("index_topk_freq", default=1)
        skipped = c.count("index_skip_topk_offset", default=2, low=0)
        picks = c.by_layer("indexer_types", layers, {"full": True, "shared": False})
        picks = picks or [max(i - skipped + 1, 0) % every == 0 for i in range(layers)]
        mixers = [picking if has else block for has in picks]
    return blocks.assemble(c, mixers, blocks.feed_forward(c, Style(experts=True), layers))


def qwen_hybrid(c: Config, experts: bool = True) -> Model:
    """The gated delta rule, with gated full attention every few layers."""
    layers, style = blocks.layer_count(c), Style(qk_norm=True, experts=experts, shared_gate=True)
    full = blocks.attention(c, style, gate=c.count("head_dim") * c.flag("attn_output_gate", True))
    linear = DeltaRule(
        heads=c.count("linear_num_value_heads"),
        key_heads=c.count("linear_num_key_heads"),
        key_dim=c.count("linear_key_head_dim"),
        value_dim=c.count("linear_value_head_dim"),
        convolution=c.count("linear_conv_kernel_dim"),
    )
    period = c.count("full_attention_interval")
    mixers = c.by_layer("layer_types", layers, {"full_attention": full, "linear_attention": linear})
    mixers = mixers or [linear if (i + 1) % period else full for i in range(layers)]
    return blocks.assemble(c, mixers, blocks.feed_forward(c, style, layers))


def _mamba_block(c: Config, heads_key: str, head_dim_key: str) -> Mamba2:
    c.ignore("expand")
    block = Mamba2(
        heads=c.count(heads_key),
        key_heads=c.count("n_groups"),
        key_dim=c.count("ssm_state_size"),
        value_dim=c.count(head_dim_key),
        convolution=c.count("conv_kernel"),
    )
    if c.flag("use_conv_bias", True):
        return block
    convolution_biases = block.heads * block.value_dim + 2 * block.key_heads * block.key_dim
    return with_vectors(block, -convolution_biases)


def mamba2(c: Config) -> Model:
    return blocks.assemble(c, [_mamba_block(c, "num_heads", "head_dim")] * blocks.layer_count(c))


def nemotron_h(c: Config) -> Model:
    """Each layer is one block, named by a word in a list or by a character in a pattern."""
    style = Style(gated=False, rotary=False)
    kinds = {
        ("m", "mamba", "linear_attention"): _mamba_block(c, "mamba_num_heads", "mamba_head_dim"),
        ("*", "attention", "full_attention"): blocks.attention(c, style),
        ("-", "mlp"): blocks.mlp(c, style),
        ("e", "moe"): blocks.experts(c, style, latent=c.optional("moe_latent_size")),
    }
    named = {name: block for names, block in kinds.items() for name in names}
    c.ignore("num_hidden_layers")
    key = "hybrid_override_pattern"
    if pattern := c.text(key):
        c.stated[key] = list(pattern)
    if not pattern or c.get("layers_block_type"):
        key = "layers_block_type"
    return blocks.assemble(c, c.by_layer(key, len(c.items(key)), named))


def nemotron_nas(c: Config) -> Model:
    """Each layer has sizes of its own, and may lack either block."""
    hidden, heads = c.count("hidden_size"), c.count("num_attention_heads")
    c.ignore("num_hidden_layers")
    mixers, feed = [], []
    for entry in c.items("block_configs"):
        parts = [entry.get(key) for key in ("attention", "ffn")] if isinstance(entry, dict) else []
        if [type(part) for part in parts] != [dict, dict]:
            raise InputError("each of the config's block_configs needs an attention and an ffn")
        attention, ffn = Config(entry["attention"]), Config(entry["ffn"])
        mixer = mlp = None
        if not attention.flag("no_op"):
            group = attention.count("n_heads_in_group")
            window = attention.optional("window_length")
            mixer = Attention(heads, heads // group, hidden // heads, window=window)
        if not ffn.flag("no_op"):
            # `ffn_mult` is for an MLP of two matrices. A gated one has three, each 2/3 as wide.
            width = int(2 * ffn.number("ffn_mult") * hidden / 3)
            mlp = Mlp(_NAS_WIDTH_MULTIPLE * math.ceil(width / _NAS_WIDTH_MULTIPLE))
        attention.require_all_understood("nemotron_nas")
        ffn.require_all_understood("nemotron_nas")
        mixers.append(mixer)
        feed.append(mlp)
    return blocks.assemble(c, mixers, feed)
