"""Merge a LoRA adapter into its base model's weights, with the same outputs."""

import warnings
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def merge_adapter(model: Any) -> Any:
    """Returns a plain fp32 model on the CPU."""
    model = model.cpu()
    if getattr(model, "is_loaded_in_4bit", False):
        model = _on_dequantized_base(model)
    _untie_adapted_embeddings(model.float().get_base_model())
    with warnings.catch_warnings(action="ignore"):  # of the tied embeddings
        return model.merge_and_unload()


def _untie_adapted_embeddings(model: Any) -> None:
    """An update to the head must not reach embeddings that share its weight, nor the reverse."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    share_rows = all(hasattr(layer, "token_adapter") for layer in ends)
    own = [getattr(end, "original_module", getattr(end, "base_layer", end)) for end in ends]
    embeddings, head = own
    if own != ends and not share_rows and head.weight is embeddings.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def _on_dequantized_base(model: Any) -> Any:
    """The same adapter on the dequantized weights, or peft would round the merge to 4 bits."""
    from peft import get_peft_model

    config = model.peft_config["default"]
    trained = {name: p.data for name, p in model.named_parameters() if p.requires_grad}
    plain = model.unload()
    modules = plain.named_modules()
    transposed = [name for name, m in modules if getattr(m, "source_cls", None) is Conv1D]
    plain = plain.dequantize().float()
    for name in transposed:  # these come back as linear layers, with transposed weights
        linear = plain.get_submodule(name)
        layer = Conv1D(linear.out_features, linear.in_features)
        layer.weight, layer.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
        plain.set_submodule(name, layer)
    config.fan_in_fan_out = bool(transposed)
    again = get_peft_model(plain, config)
    again.load_state_dict(trained, strict=False)
    return again
