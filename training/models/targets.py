"""Which weights of a model a LoRA adapter changes."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..errors import UserError
from ..settings.model import LoraSettings
from .towers import text_modules, towers
from .trainable import LoraTargets

log = logging.getLogger(__name__)


def choose_targets(model: Any, lora: LoraSettings, tokens: Sequence[int] = ()) -> LoraTargets:
    fused = [name for name, weight in expert_weights(model).items() if weight.ndim == 3]
    if lora.targets:
        modules, experts = lora.targets, [name for name in fused if is_named(name, lora.targets)]
    else:
        # peft adds to stacked experts before the matmul, which rules out dropout and DoRA.
        modules, experts = _default_modules(model), [] if lora.dropout or lora.dora else fused
    excluded = "|".join(rf"{re.escape(name)}(\..*)?" for name in towers(model))
    targets = LoraTargets(tuple(modules), tuple(experts), tuple(tokens), excluded or None)
    ends = vocabulary_layers(model)
    if tokens and any(is_named(name, modules) for name in ends):  # peft wraps a layer only once
        return replace(targets, modules=(*modules, *ends), tokens=())
    return targets


def refuse_unmatched(model: Any, asked: Sequence[str], choices: str) -> None:
    """Refuse targets that match nothing. peft needs only one to match, and drops those that it
    translates into fused weights."""
    left = model.peft_config["default"].target_modules
    names = [*_adapted_modules(model), *_adapted_experts(model)]
    unmatched = [end for end in asked if end in left and not any(is_named(n, [end]) for n in names)]
    if unmatched:
        raise UserError(
            f"model.lora.targets: this model has no {', '.join(unmatched)}. {choices} "
            "Name some of these, or remove the setting to adapt them all."
        )


def describe_choices(model: Any) -> str:
    return f"Its layers are {_kinds([*linear_layers(model), *expert_weights(model)])}."


def log_targets(model: Any) -> None:
    """Log which layers the adapter changes, and which experts stay frozen."""
    adapted = _adapted_experts(model)
    of_experts = f", and the experts' {_kinds(adapted)}" if adapted else ""
    log.info("LoRA adapts %s%s.", _kinds(_adapted_modules(model)) or "no layer", of_experts)
    fused = [name.replace(".base_layer", "") for name in expert_weights(model)]
    if frozen := [name for name in fused if name not in adapted]:
        log.warning(
            "The experts' %s stay frozen. LoRA adapts experts that are stacked in one weight, "
            "unless model.lora has dropout, dora, or targets that leave them out.",
            _kinds(frozen),
        )


def is_named(name: str, ends: Sequence[str]) -> bool:
    return any(name == end or name.endswith(f".{end}") for end in ends)


def vocabulary_layers(model: Any) -> list[str]:
    """The names of the embeddings and the head."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def expert_weights(model: Any) -> dict[str, nn.Parameter]:
    """The matrices of experts that are not linear layers of their own."""
    return {
        f"{name}.{key}": weight
        for name, module in text_modules(model).items()
        for key, weight in module.named_parameters(recurse=False)
        if "Expert" in type(module).__name__ and weight.ndim >= 2 and "bias" not in key
    }


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """The text model's linear layers, without the head. GPT-2's are Conv1D."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in text_modules(model).items()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def _default_modules(model: Any) -> list[str]:
    def suits(name: str, layer: nn.Module) -> bool:
        above, _, own = name.rpartition(".")
        parent = model.get_submodule(above)
        routes = own in ("gate", "router") or "Router" in f"{type(layer)} {type(parent)}"
        # A state-space layer hands these weights to its kernels, which would skip an adapter.
        scans = hasattr(parent, "A_log") and hasattr(parent, "D")
        grouped = "Grouped" in type(layer).__name__  # blocks of a matrix, which peft takes for one
        return not (routes or grouped or (scans and own in ("out_proj", "dt_proj")))

    return [name for name, layer in linear_layers(model).items() if suits(name, layer)]


def _adapted_modules(model: Any) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if hasattr(module, "lora_A") and not hasattr(module, "parameter_name")
    ]


def _adapted_experts(model: Any) -> list[str]:
    return [
        f"{name.replace('.base_layer', '')}.{module.parameter_name}"
        for name, module in model.named_modules()
        if hasattr(module, "parameter_name")
    ]


def _kinds(names: Sequence[str]) -> str:
    return ", ".join(sorted({name.rpartition(".")[2] for name in names}))
