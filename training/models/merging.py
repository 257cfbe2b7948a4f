"""Merges a LoRA adapter into its base model a layer at a time, with the same outputs."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from .layers import repeated_layers
from .lora import has_adapter, without_adapter_shell
from .weights import cast_weights


def merge_adapter(model: Any, dtype: torch.dtype) -> Any:
    """The plain model, in `dtype` and on its own device. `model` is not usable afterwards."""
    *_, merged = merge_layers(model, dtype)
    return merged


def merge_layers(model: Any, dtype: torch.dtype) -> Iterator[nn.Module]:
    """Yields each layer once it is merged and cast, and last the plain model that holds them.

    Only one adapted module at a time is in fp32. A model without an adapter is only cast.
    """
    causal, is_adapted = without_adapter_shell(model), has_adapter(model)
    if is_adapted:
        _untie_adapted_embeddings(causal)
        vars(causal).pop("peft_config", None)
        if vars(causal).pop("is_loaded_in_4bit", False):
            causal.hf_quantizer.remove_quantization_config(causal)
    for part in [*repeated_layers(causal), causal]:
        if is_adapted:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # of tied embeddings
                _merge_children(part, dtype)
        yield cast_weights(part, dtype)


def _merge_children(parent: nn.Module, dtype: torch.dtype) -> None:
    for name, child in list(parent.named_children()):
        if (merged := _merged(child)) is not child:
            setattr(parent, name, cast_weights(merged, dtype))
        _merge_children(merged, dtype)


def _merged(module: Any) -> nn.Module:
    """The plain module for one that is adapted or quantized, and otherwise `module` itself."""
    from peft.tuners.lora import Linear

    base = getattr(module, "base_layer", module)
    if hasattr(base, "quant_state"):
        linear = _dequantized(base)
        if base is not module:  # peft's merge for 4-bit layers would round to 4 bits again
            module.base_layer = linear
            Linear.merge(module.float())
        return _as_conv1d(linear) if getattr(base, "source_cls", None) is Conv1D else linear
    if hasattr(type(module), "unload_and_optionally_merge_module"):  # experts, and trained tokens
        return module.float().unload_and_optionally_merge_module(True, False, None)
    if base is not module:
        module.float().merge()
    return base


def _dequantized(layer: Any) -> nn.Linear:
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    linear.weight, linear.bias = nn.Parameter(dequantize_bnb_weight(layer.weight)), layer.bias
    # A 4-bit weight and its layer refer to each other, so only the collector would free them.
    layer.weight.module = None
    return linear


def _as_conv1d(linear: nn.Linear) -> Conv1D:
    with torch.device("meta"):
        layer = Conv1D(linear.out_features, linear.in_features)
    layer.weight, layer.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
    return layer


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
