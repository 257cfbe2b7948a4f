"""A random model that is saved as a published one is, and loaded as a run loads it.

On a GPU it has SmolLM3-3B's widths and vocabulary, which decide the kernels, and two layers.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..models.loading import build_trainable, open_model
from ..models.sdpa import without_cudnn
from ..sample import Sample
from ..settings.model import LoraSettings, ModelSettings
from .machine import Machine, Skip
from .random_runs import SMALL, SMOLLM3_3B, SPECIAL_TOKENS, Size, random_model


def size_on(machine: Machine) -> Size:
    return SMOLLM3_3B._replace(num_hidden_layers=2) if machine.has_gpu else SMALL


@cache
def tokenizer_on(machine: Machine) -> Any:
    """A tokenizer that decodes each id as its number, so that an answer's text gives its ids."""
    words = Tokenizer(WordLevel({str(n): n for n in range(size_on(machine).vocab_size)}, "0"))
    words.pre_tokenizer = WhitespaceSplit()
    named = {key.removesuffix("_id"): str(number) for key, number in SPECIAL_TOKENS.items()}
    return PreTrainedTokenizerFast(tokenizer_object=words, **named)


@cache
def model_folder(machine: Machine, seed: int = 0) -> Path:
    folder, size = Path(mkdtemp(dir=machine.scratch)), size_on(machine)
    # At this scale its logits vary, and depend on the whole context.
    config = {"initializer_range": size.hidden_size**-0.5}
    random_model("smollm3", size, seed, dtype=torch.bfloat16, **config).save_pretrained(folder)
    tokenizer_on(machine).save_pretrained(folder)
    return folder


def settings_on(machine: Machine, lora: LoraSettings | None = None) -> ModelSettings:
    require_packages(lora)
    return ModelSettings(name=str(model_folder(machine)), lora=lora)


def require_packages(lora: LoraSettings | None) -> None:
    for package in ["peft", *["bitsandbytes"] * lora.quantize] if lora else []:
        if not find_spec(package):
            raise Skip(f"it needs `pip install {package}`")


def trainable(machine: Machine, lora: LoraSettings | None, dtype: torch.dtype) -> Any:
    """An adapter comes as if it had been trained: a new one is zero, and hides half of a fault."""
    settings = settings_on(machine, lora)
    model = build_trainable(settings, tokenizer_on(machine), None, 0, machine.device, dtype)
    draw = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data.copy_(
                torch.randn(weight.shape, generator=draw) / weight.shape[1] ** 0.5 / 2
            )
    return model.to(machine.device)


def plain_model(folder: Path, machine: Machine) -> Any:
    """In fp32, with none of the engine's fast paths."""
    return open_model(folder, "cpu").to(machine.device)


def plain_logprobs(model: Any, sample: Sample) -> Tensor:
    """For each target of `sample`, the logprobs of the whole vocabulary."""
    ids, mask = (torch.as_tensor(part) for part in sample)
    predictors = mask[1:].nonzero()[:, 0].to(model.device)
    with without_cudnn():
        output = model(
            input_ids=ids[None].to(model.device), use_cache=False, logits_to_keep=predictors
        )
    return output.logits[0].float().log_softmax(-1)


def of_targets(logprobs: Tensor, sample: Sample) -> Tensor:
    targets = torch.as_tensor(sample.ids[1:][sample.mask[1:]], device=logprobs.device)
    return logprobs.gather(-1, targets[:, None])[:, 0]
