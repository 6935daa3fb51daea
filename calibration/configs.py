"""Load every config that aiconfigurator ships, and count its parameters in `transformers` too.

    python -m calibration.configs

It writes calibration/reports/configs.md.
"""

import json
import re
import warnings
from typing import Any

import torch
import transformers

import diffperf as dp
from calibration.reporting import markdown, write_report
from calibration.wheel import open_wheel
from diffperf.models.config import read_model

_FOLDER = "aiconfigurator_core/model_configs/"


def count_on_meta_device(config: Any) -> int:
    """The parameters of the language model that `transformers` builds from its config."""
    with torch.device("meta"):
        try:
            model, head = transformers.AutoModelForCausalLM.from_config(config), 0
        except ValueError:  # A multimodal model's language model has no head of its own.
            model = transformers.AutoModel.from_config(config)
            tied = getattr(config, "tie_word_embeddings", False)
            head = config.vocab_size * config.hidden_size * (not tied)
    own = (x for name, x in model.named_parameters() if not re.search("vision|modal", name))
    return sum(x.numel() for x in own) + head


def _count_in_transformers(document: dict[str, Any]) -> int | None:
    """The parameters of a config.json's model, or None if `transformers` lacks its family."""
    outer = {key: document[key] for key in document.keys() & {"tie_word_embeddings"}}
    stated = outer | document.get("text_config", document)
    family = str(stated.pop("model_type", None)).replace("kimi_k2", "deepseek_v3")
    stated = {k: x for k, x in stated.items() if k not in ("quantization_config", "auto_map")}
    if family not in transformers.CONFIG_MAPPING:
        return None
    return count_on_meta_device(transformers.AutoConfig.for_model(family, **stated))


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    with open_wheel() as wheel:
        documents = {
            name.removeprefix(_FOLDER).removesuffix("_config.json"): json.loads(wheel.read(name))
            for name in sorted(wheel.namelist())
            if name.startswith(_FOLDER) and name.endswith("_config.json") and "hf_quant" not in name
        }
    equal, others, refused = 0, [], []
    for name, document in documents.items():
        try:
            ours = read_model(document).parameters
        except dp.InputError as error:
            refused.append([name, error])
            continue
        if (theirs := _count_in_transformers(document)) == ours:
            equal += 1
        else:
            others.append([name, f"{ours:,}", f"{theirs:,}" if theirs else "has no such family"])
    write_report(
        "configs",
        "Published configs",
        "calibration.configs",
        f"{equal + len(others)} of aiconfigurator's {len(documents)} configs load. For {equal}, "
        f"the parameters are exactly those of transformers {transformers.__version__} on the meta "
        "device. The others follow.",
        markdown(["Config", "Parameters", "transformers"], others),
        markdown(["Refused", "Because"], refused),
    )


if __name__ == "__main__":
    main()
