"""Writes a model and its tokenizer as a folder that plain transformers loads."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from ..settings.model import ModelSettings
from .lora import has_adapter, without_adapter_shell


def export_model(
    model: Any,
    tokenizer: Any,
    folder: Path,
    settings: ModelSettings | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Merges an adapter into `model` itself, and casts it, unless `settings` keep them apart."""
    apart = settings and settings.lora and settings.lora.export == "adapter"
    if has_adapter(model) and not apart:
        if getattr(model, "is_loaded_in_4bit", False):
            without_adapter_shell(model).dequantize()
        model = model.float().merge_and_unload()
    if settings and apart:
        model.peft_config["default"].revision = settings.revision
    else:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
    _agree_on_special_tokens(without_adapter_shell(model), tokenizer)

    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    model.save_pretrained(draft)
    tokenizer.save_pretrained(draft)
    without_adapter_shell(model).generation_config.save_pretrained(draft)
    (draft / "README.md").unlink(missing_ok=True)  # peft's blank card
    folder.mkdir(exist_ok=True)
    for file in draft.iterdir():
        file.replace(folder / file.name)
    draft.rmdir()


def _agree_on_special_tokens(model: Any, tokenizer: Any) -> None:
    """Generation must stop on the token that ended every answer in training."""
    generation = model.generation_config or GenerationConfig()
    earlier = generation.eos_token_id
    earlier = earlier if isinstance(earlier, list) else [earlier]
    stops = [id for id in dict.fromkeys([tokenizer.eos_token_id, *earlier]) if id is not None]
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    generation.pad_token_id = tokenizer.pad_token_id
    model.generation_config = generation
    model.config.eos_token_id = tokenizer.eos_token_id
