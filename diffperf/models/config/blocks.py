"""The blocks that most families share, built from a config: attention, MLPs and experts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diffperf.errors import InputError
from diffperf.models.config.values import Config
from diffperf.models.layers import LARGEST, MOST_LAYERS, Attention, Block, Experts, Mlp, Model

IS_WINDOWED = {"full_attention": False, "attention": False, "sliding_attention": True}
"""The meanings of the entries of `layer_types`."""
ZERO_OR_ONE = {"0": False, "1": True}
"""The meanings of the entries of a list of flags."""

_USUAL_EXPANSION = 4
"""The width of an MLP without a gate, over the hidden size, where the config states neither."""


class Style(NamedTuple):
    """What a family's code has, and its config does not say."""

    gated: bool = True
    """MLPs have a gate, as in SwiGLU."""
    rotary: bool = True
    qk_norm: bool = False
    layer_norm: bool = False
    """Norms have a bias."""
    norms: int = 2
    """The number of norms in a layer."""
    biases: str = ""
    """Which of "qkv", "out" and "mlp" have biases."""
    experts: bool = False
    """The family can have experts in place of MLPs."""
    shared_gate: bool = False
    """A gate weighs the shared expert."""


def with_vectors(block: Any, count: int) -> Any:
    """The block with `count` more parameters in biases and norms."""
    return dataclasses.replace(block, vectors=block.vectors + count)


def layer_count(c: Config) -> int:
    if (count := c.count("num_hidden_layers")) > MOST_LAYERS:
        raise InputError(f"the config has {count:,} layers, and a model at most {MOST_LAYERS:,}")
    return count


def assemble(c: Config, *columns: Sequence[Block | None], tied: bool = False, **rest: Any) -> Model:
    """A model whose layer `i` has entry `i` of each column. `tied` holds unless the config says."""
    layers = [[block for block in layer if block] for layer in zip(*columns, strict=True)]
    tied = c.flag("tie_word_embeddings", tied)
    return Model(c.count("hidden_size"), c.count("vocab_size"), layers, tied=tied, **rest)


def attention(c: Config, style: Style, **overrides: Any) -> Attention:
    """The config's attention, with any of the arguments of `Attention` overridden."""
    hidden, heads = c.count("hidden_size"), c.count("num_attention_heads")
    kv_heads, head_dim = c.count("num_key_value_heads", heads), c.optional("head_dim")
    if heads % kv_heads and "num_key_value_heads" not in c.stated:
        kv_heads = heads  # The family's default does not suit so many heads.
    if not head_dim and hidden % heads:
        raise InputError(f"{heads} heads do not divide a hidden size of {hidden}; state head_dim")
    usual: dict[str, Any] = {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim or hidden // heads,
        "rotary": style.rotary,
        "qk_norm": style.qk_norm,
    }
    block = Attention(**usual | overrides)

    qkv, *_ = block.parts(hidden)
    biased = c.flag("attention_bias")
    qkv_bias = biased or c.flag("qkv_bias", "qkv" in style.biases)
    out_bias = "out" in style.biases or (biased and "qkv" not in style.biases)
    return with_vectors(block, round(qkv.kept) * qkv_bias + hidden * (out_bias + style.layer_norm))


def windows(c: Config, layers: int) -> list[int]:
    """The sliding window of each layer, or 0."""
    window = max(c.count("sliding_window", 0, low=-1), 0)
    window *= c.flag("use_sliding_window", True)
    period, first = c.optional("sliding_window_pattern"), c.optional("max_window_layers")
    usual = [(i + 1) % period > 0 if period else i >= first for i in range(layers)]
    return [window * has for has in c.by_layer("layer_types", layers, IS_WINDOWED) or usual]


def mlp(c: Config, style: Style, width_key: str = "intermediate_size") -> Mlp:
    hidden = c.count("hidden_size")
    ratio = _USUAL_EXPANSION if c.get("expansion_ratio") is None else c.number("expansion_ratio")
    if not 1 <= ratio * hidden <= LARGEST:
        raise InputError(f"the config's expansion_ratio must be positive and small, not {ratio:g}")
    width = c.count(width_key, None if style.gated else int(ratio * hidden))
    biases = ((1 + style.gated) * width + hidden) * (c.flag("mlp_bias") or "mlp" in style.biases)
    # It takes every norm of the layer but attention's. `Block` already counts one norm's weights.
    norm_vectors = (style.norms - 1) * (1 + style.layer_norm) - 1
    return Mlp(width, style.gated, vectors=biases + norm_vectors * hidden)


def experts(c: Config, style: Style, **overrides: Any) -> Experts:
    """The config's experts, with any of the keyword arguments of `Experts` overridden."""
    hidden, count = c.count("hidden_size"), c.count("num_experts")
    width = c.optional("moe_intermediate_size") or c.count("intermediate_size")
    shared_by_count = width * c.optional("n_shared_experts")
    shared = c.optional("shared_expert_intermediate_size") or shared_by_count
    options: dict[str, Any] = {"shared": shared} | overrides

    further_norms = hidden * (style.norms - 2)
    shared_gate = hidden * (style.shared_gate and options["shared"] > 0)
    expert_biases, router_biases = count * ((1 + style.gated) * width + hidden), count
    biases = (expert_biases + router_biases) * ("mlp" in style.biases)
    vectors = further_norms + shared_gate + biases
    top_k = c.count("num_experts_per_tok")
    return Experts(count, top_k, width, gated=style.gated, vectors=vectors, **options)


def feed_forward(c: Config, style: Style, layers: int) -> list[Block]:
    """Experts or an MLP, for each layer."""
    if not (style.experts and c.optional("num_experts")):
        return [mlp(c, style)] * layers
    c.ignore("intermediate_size mlp_bias")
    step, first = c.count("decoder_sparse_step", 1), c.optional("first_k_dense_replace")
    dense = c.items("mlp_only_layers")
    routed = [i >= first and (i + 1) % step == 0 and i not in dense for i in range(layers)]
    if isinstance(c.get("moe_layer_freq"), list):
        routed = c.by_layer("moe_layer_freq", layers, ZERO_OR_ONE)
    else:
        every = c.count("moe_layer_freq", 1)
        routed = [has and i % every == 0 for i, has in enumerate(routed)]
    routed = c.by_layer("mlp_layer_types", layers, {"dense": False, "sparse": True}) or routed
    blocks = {has: experts(c, style) if has else mlp(c, style) for has in set(routed)}
    return [blocks[has] for has in routed]


def decoder(
    c: Config,
    style: Style,
    adjust_attention: Callable[[Attention], Attention] = lambda block: block,
    **rest: Any,
) -> Model:
    """Attention and then a feed-forward block, in every layer."""
    layers = layer_count(c)
    by_layer = windows(c, layers)
    blocks = {x: adjust_attention(attention(c, style, window=x)) for x in set(by_layer)}
    return assemble(c, [blocks[x] for x in by_layer], feed_forward(c, style, layers), **rest)
