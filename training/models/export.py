"""Writes a model and its tokenizer as a folder that plain transformers loads."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from ..settings.model import ModelSettings
from .lora import has_adapter, merge_adapter, without_adapter_shell
from .portable import make_portable


def finished(model: Any, settings: ModelSettings, dtype: torch.dtype) -> Any:
    """Changes `model` for good: merges its adapter unless `settings` say not to, and casts it."""
    if settings.lora and settings.lora.export == "adapter":
        model.peft_config["default"].revision = settings.revision
        return model
    if has_adapter(model):
        model = merge_adapter(model)
    for parameter in model.parameters():
        parameter.grad, parameter.data = None, parameter.data.to(dtype)
    return model


def save(model: Any, tokenizer: Any, folder: str | Path) -> None:
    """Each file appears whole, and other files in `folder` are left alone."""
    causal, folder = without_adapter_shell(model), Path(folder).resolve()
    _agree_on_special_tokens(causal, tokenizer)
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        causal.generation_config.save_pretrained(draft)
        (draft / "README.md").unlink(missing_ok=True)  # peft's blank card
        make_portable(draft)
        folder.mkdir(exist_ok=True)
        for file in draft.iterdir():
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _agree_on_special_tokens(model: Any, tokenizer: Any) -> None:
    """Generation must stop on the token that ended every answer in training."""
    generation = model.generation_config or GenerationConfig()
    earlier = generation.eos_token_id
    earlier = earlier if isinstance(earlier, list) else [earlier]
    stops = [stop for stop in dict.fromkeys([tokenizer.eos_token_id, *earlier]) if stop is not None]
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    generation.pad_token_id = tokenizer.pad_token_id
    model.generation_config = generation
    model.config.eos_token_id = tokenizer.eos_token_id
