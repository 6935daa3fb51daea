"""A config's values, checked as they are read, and the keys that nothing read."""

import re
from collections.abc import Mapping
from typing import Any

from diffperf.checks import checked, whole_number, yes_or_no
from diffperf.errors import InputError
from diffperf.models.layers import LARGEST

_SPELLINGS = {
    "num_hidden_layers": "n_layer n_layers num_layers",
    "hidden_size": "n_embd d_model",
    "num_attention_heads": "n_head n_heads",
    "num_key_value_heads": "kv_n_heads num_attention_groups",
    "head_dim": "attention_head_dim",
    "intermediate_size": "n_inner ffn_dim ffn_hidden_size",
    "max_position_embeddings": "n_positions max_seq_len",
    "sliding_window": "sliding_window_size",
    "sliding_window_pattern": "_sliding_window_pattern",
    "num_experts": "num_local_experts n_routed_experts moe_num_experts",
    "num_experts_per_tok": "experts_per_token top_k_experts moe_top_k",
    "moe_intermediate_size": "expert_intermediate_size",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size "
    "shared_intermediate_size share_expert_dim",
    "ssm_state_size": "state_size",
}
"""The other names that configs give to a key."""
_GROUPS = ("attn_config", "ffn_config")
"""MPT nests some of its keys."""
_STRUCTURAL = re.compile(
    r"expert|moe|mamba|ssm|lora|linear|window|chunk|layer|head|dim\b|hidden|intermediate|sparse|"
    r"kv|attn|attention|index|share|rank|conv|state|ffn|mlp|block|recurren|latent|width|expan"
)
"""Keys that sound as if they change a size."""
_HARMLESS = re.compile(
    r"eps|drop|_act$|_activation|scal(e|ing|ar)|theta|loss|softcap|dtype|^output_|token_(id|index)|"
    r"rope|rotary|_impl|kernels|fp32|^reorder|temperature|time_step|overlap|^swiglu|router_bias|"
    r"norm_before|^chunk_size(_feed_forward)?$|^_name|^vision|^audio|^image|^video|^tokenizer|"
    r"mtp|nextn|^use_bidirectional|^init|^summary|uses_sequence_id|^clip_qkv$|^mask|^_remove"
)
"""The exceptions: numerical details, other towers, and the layers for speculative decoding."""


class Config:
    """A config's keys and values. An absent key takes its family's default; a null one does not."""

    def __init__(self, document: Mapping[Any, Any]):
        parts = [document[key] for key in _GROUPS if isinstance(document.get(key), Mapping)]
        self.stated = {
            str(key).strip().lower(): value
            for part in (*parts, document)
            for key, value in part.items()
            if key not in _GROUPS
        }
        self.defaults: Mapping[str, Any] = {}
        self._read: set[str] = set()

    def get(self, key: str) -> Any:
        names = [key, *_SPELLINGS.get(key, "").split()]
        self._read.update(names)
        if values := [self.stated[name] for name in names if name in self.stated]:
            return next((value for value in values if value is not None), None)
        return self.defaults.get(key)

    def count(self, key: str, default: int | None = None, low: int = 1) -> int:
        """A whole number of at least `low`. Without a `default`, it is required."""
        if self.get(key) is not None:
            return whole_number(f"the config's {key}", self.number(key), low, LARGEST)
        if default is None:
            raise InputError(f"the config has no {key}; add it")
        return default

    def optional(self, key: str) -> int:
        """A count that may be absent or 0."""
        return self.count(key, 0, low=0)

    def number(self, key: str) -> float:
        # As text, so that true is not taken for 1.
        return checked(float, str(self.get(key)), f"the config's {key}", "a number")

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        return default if value is None else yes_or_no(f"the config's {key}", value)

    def text(self, key: str) -> str:
        return str(self.get(key) or "").strip().lower()

    def items(self, key: str) -> list[Any]:
        return checked(list, self.get(key) or [], f"the config's {key}", "a list")

    def by_layer(self, key: str, layers: int, meanings: Mapping[Any, Any]) -> list[Any]:
        """The meaning of each layer's entry in the list at `key`; empty if there is no list."""
        listed = self.items(key)
        if 0 < len(listed) < layers:
            raise InputError(f"the config lists {len(listed)} {key} for {layers} layers")
        for entry in listed[:layers]:
            if str(entry).lower() not in meanings:
                raise InputError(
                    f"the config's {key} has {entry!s:.40} layers, which diffperf does not model "
                    "in this family"
                )
        return [meanings[str(entry).lower()] for entry in listed[:layers]]

    def ignore(self, keys: str) -> None:
        """Mark keys that change no size in this family."""
        self._read.update(keys.split())

    def require_all_understood(self, family: str) -> None:
        """Refuse a key that sounds structural, and that the family has no use for."""
        for key, value in self.stated.items():
            start = key[:80]  # This bounds the time that the patterns take.
            structural = _STRUCTURAL.search(start) and not _HARMLESS.search(start)
            if value and structural and key not in self._read:
                raise InputError(
                    f"the config has {key:.60} = {value!r:.40}, which diffperf does not understand "
                    f"in a {family} model; if it changes no size, remove it"
                )
