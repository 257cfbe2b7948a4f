"""LoRA through peft, which is imported only when it is asked for."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..errors import UserError
from ..settings.model import LoraSettings
from .targets import choose_targets, describe_choices, vocabulary_layers
from .towers import towers
from .trainable import LoraTargets


def add_adapter(model: Any, lora: LoraSettings, targets: LoraTargets | None = None) -> Any:
    from peft import LoraConfig, get_peft_model

    targets = targets or choose_targets(model, lora)
    # peft would skip a norm inside the embeddings. The head's rows alone teach a model to stop.
    vocabulary = [
        end for end in vocabulary_layers(model) if not [*model.get_submodule(end).children()]
    ]
    rows = {name: list(targets.tokens) for name in vocabulary} if targets.tokens else None
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # pyright: ignore[reportArgumentType]
        lora_dropout=lora.dropout,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        target_modules="all-linear" if targets.modules is None else list(targets.modules),
        target_parameters=list(targets.experts) or None,
        trainable_token_indices=rows,
        exclude_modules=targets.excluded,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    choices = describe_choices(model)
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # about cases that are refused or handled here
            adapted: Any = get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"model.lora does not fit this model: {reason} {choices}") from error
    # peft keeps sets, which would be exported in another order each time.
    chosen = adapted.peft_config["default"]
    chosen.target_modules = sorted(chosen.target_modules or ())
    chosen.target_parameters = sorted(chosen.target_parameters or ()) or None
    adapted.targets = targets
    return adapted


def targets_of(model: Any) -> LoraTargets | None:
    """What another process needs to give a skeleton the same adapter."""
    return model.targets if has_adapter(model) else None


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "get_base_model")


def without_adapter_shell(model: Any) -> Any:
    """The transformers model inside peft's wrapper. The adapter's layers stay in it."""
    return model.get_base_model() if has_adapter(model) else model


def save_adapter(model: Any, folder: Path) -> None:
    """Save the adapter. Its trained rows cover all new tokens, so no full embeddings are saved."""
    rows = model.active_peft_config.trainable_token_indices
    with warnings.catch_warnings(action="ignore"):  # that it saves the embeddings which it adapts
        model.save_pretrained(folder, save_embedding_layers=False if rows else "auto")
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank card


def four_bit_config(skeleton: Any, dtype: torch.dtype) -> Any:
    """How `from_pretrained` loads QLoRA's frozen weights. Towers are not quantized."""
    require_bitsandbytes("model.lora.quantize")
    from transformers import BitsAndBytesConfig

    skipped = list(towers(skeleton))
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped + vocabulary_layers(skeleton) if skipped else None,
    )


def keep_four_bit_weights_trainable(model: nn.Module) -> None:
    """On a CPU with AVX-512 bf16, bitsandbytes would irreversibly repack the weights for inference
    in the first forward pass in eval mode."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def require_bitsandbytes(key: str) -> None:
    if not find_spec("bitsandbytes"):
        raise UserError(f"{key} needs bitsandbytes. Install Fournée with its `quantize` extra.")
