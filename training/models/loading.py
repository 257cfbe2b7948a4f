"""Builds the model that a run starts from, and opens the one that it exported."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from ..errors import UserError
from ..hub import hub_errors
from ..settings.model import ModelSettings
from .configs import config_of
from .lora import add_adapter, four_bit_loading

transformers_logging.disable_progress_bar()


def build_model(
    settings: ModelSettings,
    tokenizer: Any,
    max_length: int | None = None,
    seed: int = 42,
    *,
    dtype: torch.dtype = torch.float32,
    quantize_on: torch.device | None = None,
) -> Any:
    """The base model, or the untrained one, with no adapter. One seed gives one set of weights."""
    config = config_of(settings, len(tokenizer), max_length)
    torch.manual_seed(seed)
    if settings.from_scratch:
        model = _untrained(settings, config, tokenizer)
    else:
        options = four_bit_loading(dtype, quantize_on) if quantize_on else {}
        model = _pretrained(settings, config, dtype=dtype, **options)
    if len(tokenizer) > config.vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    return model.eval()


def build_trainable(
    settings: ModelSettings,
    tokenizer: Any,
    max_length: int | None,
    seed: int,
    device: torch.device,
    compute_dtype: torch.dtype,
) -> Any:
    """With LoRA, the frozen weights need no more precision than the arithmetic has."""
    if not settings.lora:
        return build_model(settings, tokenizer, max_length, seed)
    quantize_on = device if settings.lora.quantize else None
    base = build_model(
        settings, tokenizer, max_length, seed, dtype=compute_dtype, quantize_on=quantize_on
    )
    torch.manual_seed(seed)
    return add_adapter(base, settings.lora)


def build_skeleton(
    settings: ModelSettings,
    vocab_size: int | None,
    max_length: int | None,
    compute_dtype: torch.dtype = torch.float32,
) -> Any:
    """What `build_trainable` gives, on the meta device: every shape, and no memory."""
    config = config_of(settings, vocab_size, max_length)
    config.vocab_size = max(config.get_text_config().vocab_size, vocab_size or 0)
    dtype = compute_dtype if settings.lora else torch.float32
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **_attention(config))
        return add_adapter(model, settings.lora) if settings.lora else model


def load(name: str | Path, device: str = "cpu") -> tuple[Any, Any]:
    """The model and the tokenizer of a Hub id or a folder. On the CPU, weights come in fp32."""
    with hub_errors(f"the tokenizer of {name}"):
        return open_model(name, device), AutoTokenizer.from_pretrained(name)


def open_model(folder: str | Path, device: str = "auto") -> Any:
    """An export, merged or adapter, ready for inference."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float32 if device == "cpu" else "auto"
    if Path(folder, "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM, PeftConfig

        revision = PeftConfig.from_pretrained(str(folder)).revision
        with hub_errors(f"the base model of {folder}"):
            adapted = AutoPeftModelForCausalLM.from_pretrained(
                folder, dtype=dtype, revision=revision
            )
        return adapted.merge_and_unload().to(device).eval()
    settings = ModelSettings(name=str(folder))
    return _pretrained(settings, config_of(settings, None, None), dtype=dtype).to(device).eval()


def _pretrained(settings: ModelSettings, config: Any, **options: Any) -> Any:
    try:
        with hub_errors(f"the model {settings.name}"):
            return AutoModelForCausalLM.from_pretrained(
                settings.name or "",
                revision=settings.revision,
                config=config,
                **_attention(config) | options,
            )
    except OSError as error:
        raise UserError(
            f"The weights of {settings.name} cannot be loaded ({error}). Check model.name, or set "
            "model.weights: random to take its architecture alone."
        ) from error


def _untrained(settings: ModelSettings, config: Any, tokenizer: Any) -> Any:
    # A padding id would freeze that token's embedding, and it is often the separator too.
    config.pad_token_id = None
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **_attention(config))
    if settings.depth:
        _initialise_for_muon(model)
    return model


def _initialise_for_muon(model: Any) -> None:
    """The scales that the depth dial's rates assume: each layer starts as the identity."""
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            nn.init.normal_(weight)
        elif "lm_head" in name:
            nn.init.normal_(weight, std=0.001)
        elif "o_proj" in name or "fc2" in name:
            nn.init.zeros_(weight)
        elif weight.ndim == 2:
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)


def _attention(config: Any) -> dict[str, Any]:
    """SDPA cannot soft-cap attention scores."""
    softcaps = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if softcaps else {}
