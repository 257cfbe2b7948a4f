"""Builds the model that a run starts from, and opens the one that it exported."""

import logging
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import GenerationConfig
from transformers.utils import logging as transformers_logging

from ..errors import UserError
from ..network.hub import hub_errors
from ..settings.model import ModelSettings
from ..tokenizer_files import read_tokenizer
from .classes import auto_class
from .configs import config_of
from .generation_settings import GENERATION_CONFIG, without_contradictions
from .hub_code import forbid_hub_code
from .lora import add_adapter, four_bit_config, keep_four_bit_weights_trainable, targets_of
from .merging import merge_adapter
from .sdpa import attention_options
from .targets import (
    choose_targets,
    describe_choices,
    log_targets,
    refuse_unmatched,
)
from .towers import tower_parameters
from .trainable import LoraTargets, Trainable
from .unlearnt_tokens import init_new_stop_token, unlearnt_tokens

log = logging.getLogger(__name__)
transformers_logging.disable_progress_bar()
forbid_hub_code()

HOST = torch.device("cpu")
# Left quantized, these weights need kernels from the Hub, and cannot be trained.
_DEQUANTIZED_ON_LOAD = ("fp8", "mxfp4")


def build_model(
    settings: ModelSettings,
    tokenizer: Any,
    max_length: int | None = None,
    seed: int = 42,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device = HOST,
    quantize: bool = False,
) -> Any:
    """The base model, or the untrained one, with no adapter. One seed gives one set of weights.

    Pretrained weights go from their files straight to `device`. New ones are drawn on the host.
    """
    config = config_of(settings, len(tokenizer), max_length)
    torch.manual_seed(seed)
    if settings.from_scratch:
        model = _untrained(settings, config, tokenizer)
    else:
        model = _pretrained(settings, config, dtype, device, quantize)
    return _resized_for(tokenizer, model).eval()


def build_trainable(
    settings: ModelSettings,
    tokenizer: Any,
    max_length: int | None,
    seed: int,
    device: torch.device,
    compute_dtype: torch.dtype,
    resumed: Trainable | None = None,
    trained_dtype: torch.dtype = torch.float32,
) -> Any:
    """`resumed` is what the run's checkpoint records, if it has one.

    With LoRA, the frozen weights need no more precision than the arithmetic has.
    """
    resumed = resumed or Trainable()
    if not (lora := settings.lora):
        model = build_model(
            settings, tokenizer, max_length, seed, dtype=trained_dtype, device=device
        )
        for parameter in tower_parameters(model):
            parameter.requires_grad = resumed.towers or settings.train_tower
        if not settings.from_scratch and tokenizer.eos_token_id is not None:
            init_new_stop_token(model, tokenizer, settings)
        return model
    loading: dict[str, Any] = {"dtype": compute_dtype, "device": device, "quantize": lora.quantize}
    base = build_model(settings, tokenizer, max_length, seed, **loading)
    rows = config_of(settings, None, None).get_text_config().vocab_size
    tokens, choices = unlearnt_tokens(base, tokenizer, settings, rows), describe_choices(base)
    targets = resumed.adapter or choose_targets(base, lora, tokens)
    if tokenizer.eos_token_id in targets.tokens:  # so the row is in the adapter
        init_new_stop_token(base, tokenizer, settings)
    torch.manual_seed(seed)
    adapted = add_adapter(base, lora, targets)
    if resumed.adapter:
        return adapted
    refuse_unmatched(base, lora.targets or (), choices)
    log_targets(base)
    if tokens:
        names = " ".join(tokenizer.convert_ids_to_tokens(tokens[:8])) + " ..." * (len(tokens) > 8)
        log.info("It also trains the embeddings of what the base never learnt: %s", names)
    return adapted


def trainable_of(model: Any) -> Trainable:
    """Of a model from `build_trainable`."""
    if adapter := targets_of(model):
        return Trainable(adapter)
    return Trainable(towers=any(parameter.requires_grad for parameter in tower_parameters(model)))


def build_skeleton(
    settings: ModelSettings,
    vocab_size: int | None,
    max_length: int | None,
    compute_dtype: torch.dtype = torch.float32,
    targets: LoraTargets | None = None,
) -> Any:
    """What `build_trainable` gives, on the meta device: every shape, and no memory.

    Only the weights tell which tokens LoRA trains: pass the `targets_of` a real model to have them.
    """
    config = config_of(settings, vocab_size, max_length)
    text = config.get_text_config()
    with torch.device("meta"):
        model = _from_config(config, compute_dtype if settings.lora else torch.float32)
        if vocab_size and vocab_size > text.vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for parameter in tower_parameters(model):
            parameter.requires_grad = settings.train_tower
        return add_adapter(model, settings.lora, targets) if settings.lora else model


def load(name: str | Path, device: str = "cpu") -> tuple[Any, Any]:
    """The model and the tokenizer of a Hub id or a folder. On the CPU, weights come in fp32."""
    with hub_errors(f"the tokenizer of {name}"):
        return open_model(name, device), read_tokenizer(name)


def open_model(folder: str | Path, device: str = "auto", dtype: Any = None) -> Any:
    """An export, merged or adapter, ready for inference. By default a GPU gets it as stored."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = dtype or (torch.float32 if device == "cpu" else "auto")
    if is_adapter(Path(folder)):
        adapted = open_adapter(Path(folder), dtype, torch.device(device))
        return merge_adapter(adapted, adapted.dtype).eval()
    settings = ModelSettings(name=str(folder))
    return _pretrained(
        settings, config_of(settings, None, None), dtype, torch.device(device)
    ).eval()


def open_adapter(
    folder: Path,
    dtype: torch.dtype | str,
    device: torch.device = HOST,
    *,
    quantize: bool = False,
    base: ModelSettings | None = None,
) -> Any:
    """A saved adapter, not merged. By default it is on the base that it names."""
    from peft import PeftModel

    base = base or base_of(folder)
    model = _pretrained(base, config_of(base, None, None), dtype, device, quantize)
    if (folder / "tokenizer_config.json").exists():
        model = _resized_for(read_tokenizer(folder), model)
    if (folder / GENERATION_CONFIG).exists():
        model.generation_config = without_contradictions(GenerationConfig.from_pretrained(folder))
    return PeftModel.from_pretrained(model, folder, torch_device="cpu")


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def base_of(adapter: Path) -> ModelSettings:
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(str(adapter))
    return ModelSettings(name=config.base_model_name_or_path, revision=config.revision)


def count_parameters(settings: ModelSettings) -> int:
    """Of the base, without loading it."""
    return _shapes_only(config_of(settings, None, None)).num_parameters()


def _pretrained(
    settings: ModelSettings, config: Any, dtype: Any, device: torch.device, quantize: bool = False
) -> Any:
    options = attention_options(config)
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and quantization.get("quant_method") in _DEQUANTIZED_ON_LOAD:
        quantization["dequantize"] = True
    if quantize:
        dtype = (config.dtype or torch.float32) if dtype == "auto" else dtype
        options["quantization_config"] = four_bit_config(_shapes_only(config), dtype)
    if quantize or device != HOST:
        options["device_map"] = {"": device}
    try:
        with hub_errors(f"the model {settings.name}"):
            model = auto_class(config).from_pretrained(
                settings.name, revision=settings.revision, config=config, dtype=dtype, **options
            )
    except torch.OutOfMemoryError:
        raise
    except (OSError, ImportError, RuntimeError, ValueError, SafetensorError) as error:
        raise UserError(
            f"The weights of {settings.name} cannot be loaded ({error}). Check model.name and "
            "model.config, or set model.weights: random to take its architecture alone."
        ) from error
    model.generation_config = without_contradictions(model.generation_config)
    keep_four_bit_weights_trainable(model)
    return _with_frozen_towers(model)


def _untrained(settings: ModelSettings, config: Any, tokenizer: Any) -> Any:
    text = config.get_text_config()
    # A padding id would freeze that token's embedding, and it is often the separator too.
    text.pad_token_id = None
    text.bos_token_id, text.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    model = _from_config(config, torch.float32)
    if settings.depth:
        _initialise_for_muon(model)
    return model


def _from_config(config: Any, dtype: torch.dtype) -> Any:
    try:
        model = auto_class(config).from_config(config, dtype=dtype, **attention_options(config))
    except (ImportError, TypeError, ValueError, KeyError, AttributeError, AssertionError) as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"transformers cannot build this {config.model_type} model ({reason}). "
            "Check model.config."
        ) from error
    return _with_frozen_towers(model)


def _shapes_only(config: Any) -> Any:
    with torch.device("meta"):
        return _from_config(deepcopy(config), torch.float32)


def _with_frozen_towers(model: Any) -> Any:
    for parameter in tower_parameters(model):
        parameter.requires_grad = False
    return model


def _resized_for(tokenizer: Any, model: Any) -> Any:
    text = model.config.get_text_config()
    fits = len(tokenizer) <= (getattr(text, "unpadded_vocab_size", None) or len(tokenizer))
    if fits and len(tokenizer) > text.vocab_size:
        model.resize_token_embeddings(len(tokenizer))
        # Some families keep other tables by token, which transformers does not resize.
        loadable = _shapes_only(model.config).state_dict()
        fits = all(
            tensor.shape == loadable.get(name, tensor).shape
            for name, tensor in chain(model.named_parameters(), model.named_buffers())
            if not hasattr(tensor, "quant_state")
        )
    if not fits:
        raise UserError(
            f"The vocabulary of {model.config.model_type} models cannot grow, and the tokenizer "
            f"has {len(tokenizer):,} tokens. Add none: keep the model's own tokenizer and "
            "template, or set data.template: plain."
        )
    return model


def _initialise_for_muon(model: Any) -> None:
    """The initialisation that `depth`'s learning rates assume: each layer starts as identity."""
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            nn.init.normal_(weight)
        elif "lm_head" in name:
            nn.init.normal_(weight, std=0.001)
        elif "o_proj" in name or "fc2" in name:
            nn.init.zeros_(weight)
        elif weight.ndim == 2:
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
