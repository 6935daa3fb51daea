import json
import warnings
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import diffperf as dp
from calibration.configs import count_on_meta_device
from diffperf.models import footprint
from diffperf.models.config import read_model
from diffperf.models.config.families import FAMILIES
from diffperf.models.config.source import BUILT_IN

FAULTS = Path(__file__).parent / "files" / "faults"
LLAMA = BUILT_IN["llama-3-8b"]


def config(family, layers, hidden, heads, vocabulary, **rest):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": family, "vocab_size": vocabulary, **sizes, **rest}


GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_inner": None}
GPT2 |= {"n_positions": 1024, "vocab_size": 50257}
MPT = {"model_type": "mpt", "d_model": 4096, "n_heads": 32, "n_layers": 32, "expansion_ratio": 4}
MPT |= {"max_seq_len": 2048, "vocab_size": 50368, "no_bias": False, "attn_config": {"alibi": False}}
QWEN2 = config("qwen2", 28, 1536, 12, 151936, num_key_value_heads=2, intermediate_size=8960)
QWEN2 |= {"tie_word_embeddings": True, "sliding_window": 4096, "max_window_layers": 21}
QWEN_MOE = config("qwen2_moe", 24, 2048, 16, 151936, intermediate_size=5632, num_experts=60)
QWEN_MOE |= {"num_experts_per_tok": 4, "moe_intermediate_size": 1408}
QWEN_MOE |= {"shared_expert_intermediate_size": 5632}
GEMMA2 = config("gemma2", 42, 3584, 16, 256000, num_key_value_heads=8, intermediate_size=14336)


# The counts are those of the published checkpoints, and of llm-foundry's benchmark for MPT.
@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("llama-3-70b", 70_553_706_496),
        ("Llama-3.1-8B", 8_030_261_248),
        ("llama-3.1-405b", 405_853_388_800),
        ("llama2_7b", 6_738_415_616),
        ("mistral-7b", 7_241_732_096),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen3-32b", 32_762_123_264),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3-235b-a22b", 235_093_634_560),
        ("qwen3-8b", 8_190_735_360),
        ("qwen3-14b", 14_768_307_200),
        ("deepseek-v3", 671_026_404_352),
        ("gpt-oss-120b", 116_829_156_672),
        ("gpt-oss-20b", 20_914_757_184),
        ("mpt-7b", 6_649_286_656),
        (GPT2, 124_439_808),
        (MPT, 6_658_859_008),
        (QWEN2, 1_543_714_304),
        (QWEN_MOE, 14_315_784_192),
        (GEMMA2, 9_241_705_984),
        (config("gpt_neox", 32, 4096, 32, 50432, intermediate_size=16384), 6_857_302_016),
        (config("opt", 24, 2048, 32, 50272, ffn_dim=8192), 1_315_758_080),
    ],
)
def test_parameter_counts_match_the_published_ones(model, published):
    assert dp.llm(model, context=128).parameters == published


@pytest.mark.parametrize(
    ("document", "window", "layers"),
    [
        (BUILT_IN["mistral-7b"], 4096, 32),
        (BUILT_IN["mistral-7b"] | {"sliding_window": None}, 0, 0),
        (QWEN2, 0, 0),
        (QWEN2 | {"use_sliding_window": True}, 4096, 7),
        (GEMMA2 | {"sliding_window": 4096}, 4096, 21),
        (
            LLAMA | {"sliding_window": 128, "layer_types": ["sliding_attention", "attention"] * 16},
            128,
            16,
        ),
    ],
)
def test_sliding_windows(document, window, layers):
    windows = [layer[0].window for layer in read_model(document).layers]
    assert (max(windows), windows.count(window or None)) == (window, layers)


# What transformers calls the language model of each family, where that is not the family's name.
TEXT = {name: f"{name}_text" for name in ("gemma3", "gemma4", "llama4", "qwen2_vl")}
TEXT |= {name: f"{name}_text" for name in ("qwen3_5", "qwen3_5_moe")}
# The first has no default, and the second's is refused.
STATED = {"deepseek_v2": {"num_experts_per_tok": 6}, "gemma4": {"hidden_size_per_layer_input": 0}}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"nemotron_nas", "step3p5"}))
def test_a_family_has_the_defaults_and_the_parameters_of_transformers(family):
    stated = STATED.get(family, {})
    theirs = transformers.AutoConfig.for_model(TEXT.get(family, family), **stated)
    count = count_on_meta_device(theirs)
    assert read_model({"model_type": family, **stated}).parameters == count
    assert read_model(theirs.to_dict()).parameters == count


def test_maverick_has_experts_in_every_other_layer():
    maverick = {"model_type": "llama4_text", "num_local_experts": 128}
    count = read_model(maverick | {"interleave_moe_layer_step": 2}).parameters
    assert count == pytest.approx(400e9, rel=0.01)


def gibibytes(source, **options):
    step = dp.llm(source, **options)
    return footprint.Memory(*(x / 2**30 for x in footprint.inference_memory(step, step.rank())))


@pytest.mark.filterwarnings("ignore:only the language model")
def test_absent_keys_take_the_defaults_of_the_family():
    assert dp.llm(FAULTS / "gemma3_defaults.json").parameters == pytest.approx(3.88e9, rel=1e-3)
    cache = gibibytes(FAULTS / "gemma3_defaults.json", context=131072).kv_cache
    assert cache == pytest.approx(2.61, abs=0.01)
    assert dp.llm(FAULTS / "llava15.json").parameters == pytest.approx(6.74e9, rel=1e-3)


@pytest.mark.parametrize(
    ("source", "options", "weights"),
    [
        (FAULTS / "fp8_sidecar", {"tp": 2}, 33.8),
        (FAULTS / "moe_mxfp4_120b.json", {}, 61),
        (FAULTS / "w4a16_8b.json", {}, 5.3),
        (FAULTS / "w4a16_8b.json", {"dtype": "bf16"}, 15),
        ("llama-3-8b", {"weights_dtype": "int4"}, 5.3),
        ("gpt-oss-120b", {}, 61),
        ("deepseek-v3", {}, 627),
    ],
)
def test_a_checkpoint_is_as_large_as_its_quantisation_makes_it(source, options, weights):
    assert gibibytes(source, **options).weights == pytest.approx(weights, rel=0.01)


def test_latent_attention_caches_one_vector_a_token_on_every_rank():
    for tp in (1, 8):
        assert gibibytes("deepseek-v3", context=1024, tp=tp).kv_cache == 61 * 576 * 2 / 2**20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lora_rank": 512}, "kv_lora_rank = 512, which diffperf does not understand"),
        ({"text_config": LLAMA | {"kv_lora_rank": 512}}, "kv_lora_rank"),
        ({"model_type": "jamba"}, "'jamba' is not modelled"),
        ({"mamba_d_state": 16}, "mamba_d_state"),
        ({"compress_ratios": [4]}, "compressed attention"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantisation .* is not modelled"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantisation \(.*hqq"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "t5 has an encoder"),
        ({"model_type": "bert"}, "'bert' is not modelled"),
        ({"model_type": None, "architectures": ["BertModel"]}, "'bert' is not modelled"),
        ({"num_local_experts": 8}, "num_local_experts = 8"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": "wide"}, "hidden_size must be a number"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a whole number"),
        ({"num_key_value_heads": 5}, "5 KV heads do not divide"),
        ({"hidden_size": 4100}, "state head_dim"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(changes, message):
    with pytest.raises(dp.InputError, match=message):
        dp.llm(LLAMA | changes)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"model_type": "llava", "text_config": LLAMA}, "only the language model"),
        (LLAMA | {"model_type": None}, 'reading it as "llama"'),
        (LLAMA | {"max_position_embeddings": 2047}, "beyond the model's limit of 2,047"),
    ],
)
def test_assumptions_warn(document, message):
    with pytest.warns(dp.DiffperfWarning, match=message):
        assert dp.llm(document, context=2048).parameters == 8_030_261_248


def test_yarn_extends_the_limit():
    scaled = LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    assert read_model(scaled).max_context == 4 * 8192


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_and_its_folder_give_the_same_model(tmp_path, encoding):
    loose = LLAMA | {"hidden_size": "4096", "vocab_size": 128256.0, "tie_word_embeddings": "False"}
    (tmp_path / "config.json").write_text(json.dumps(loose, indent=2), encoding, newline="\r\n")
    for source in (tmp_path, str(tmp_path), tmp_path / "config.json"):
        assert dp.llm(source).parameters == 8_030_261_248


def test_a_hub_name_is_downloaded(tmp_path, monkeypatch):
    (tmp_path / "cached").write_text(json.dumps(GPT2))

    def download(name, file):
        if (name, file) != ("openai-community/gpt2", "config.json"):
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return str(tmp_path / "cached")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert dp.llm("openai-community/gpt2", context=64).parameters == 124_439_808
    for source, message in {
        "nobody/nothing": "not a file or folder here, and the hub did not serve it",
        "models/config.json": "no such file",
        "lama-3-70b": "nearest is 'llama-3-70b'",
        str(tmp_path): "config.json: No such file",
    }.items():
        with pytest.raises(dp.InputError, match=message):
            dp.llm(source)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["factor", "type", "alibi", "x"]), inner, max_size=3)
    ),
    max_leaves=4,
)
KEYS = {*LLAMA, *MPT, *QWEN2, *QWEN_MOE, "text_config", "layer_types", "architectures"}
KEYS |= {"rope_scaling", "head_dim", "mlp_only_layers", "quantization_config"}


@pytest.mark.parametrize("base", [LLAMA, MPT, QWEN_MOE])
@given(changes=st.dictionaries(st.sampled_from(sorted(KEYS)), VALUES, min_size=1, max_size=2))
def test_any_config_gives_a_model_or_a_clear_error(base, changes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dp.DiffperfWarning)
        try:
            assert dp.llm(base | changes).parameters > 0
        except dp.InputError as error:
            assert 10 < len(str(error)) < 400
