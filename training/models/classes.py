"""Which of transformers' classes holds a model, or why the model cannot learn to write text."""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
)

from ..errors import UserError

# transformers lists these beside the language models. benchmarks/model_families.py finds them.
_UNFIT = {
    "writes sound, not text": ("musicgen", "musicgen_melody"),
    "only captions images": ("git",),
    "only drafts tokens for another model": ("gemma4_assistant", "gemma4_unified_assistant"),
    "is not trained to predict from left to right": ("cpmant", "xlm", "xlnet"),
}


def auto_class(config: Any) -> Any:
    """For some multimodal configs, the causal class would drop the towers from the export."""
    whole = any(not name.endswith("ForCausalLM") for name in config.architectures or ())
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and (whole or not causal):
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def model_class(config: Any) -> Any:
    """The class that `auto_class` builds, whose name the export's config will hold."""
    is_whole = auto_class(config) is AutoModelForMultimodalLM
    return (MODEL_FOR_MULTIMODAL_LM_MAPPING if is_whole else MODEL_FOR_CAUSAL_LM_MAPPING)[
        type(config)
    ]


def refuse_unfit_family(family: str) -> None:
    for reason, families in _UNFIT.items():
        if family in families:
            raise UserError(f"{family} {reason}. Choose another model.")


def refuse_unless_causal(config: Any) -> None:
    kind, text = type(config), config.get_text_config()
    refused = f"{config.model_type} is not a causal language model"
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        raise UserError(f"{refused}. Choose another.")
    refuse_unfit_family(config.model_type)
    if config.is_encoder_decoder or text.is_encoder_decoder:
        raise UserError(f"{refused}: it has an encoder, which would be lost. Choose another.")
    if not hasattr(text, "num_hidden_layers"):
        raise UserError(f"{config.model_type} is not one stack of layers. Choose another model.")
    like_bert = kind in MODEL_FOR_MASKED_LM_MAPPING or config.model_type == "bert-generation"
    if like_bert and getattr(config, "is_decoder", None) is False:
        raise UserError(
            f"{refused}: each token sees those after it. Choose another, or make a decoder of it "
            "with model.config: {is_decoder: true}."
        )
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise UserError(f"{refused}: this one's tokens see those after them. Choose another.")
