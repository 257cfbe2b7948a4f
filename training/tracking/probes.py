"""Looks at the live model that change neither its weights nor any random state."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..data.tokens.tokenizer import prompt_ids
from ..sampling.sampler import generate
from ..settings.experiment import Experiment
from .messages import Histogram

_BINS = 48
_VALUES_A_TENSOR = 8192


def answers(model: nn.Module, tokenizer: Any, settings: Experiment) -> list[tuple[str, str]]:
    prompts = settings.tracking.prompts
    kind = "chat" if tokenizer.chat_template else "text"
    ids = [prompt_ids(tokenizer, prompt, settings.data, kind) for prompt in prompts]
    written = generate(model, tokenizer, ids, settings.tracking.answer_tokens)
    return [(prompt, answer.text) for prompt, answer in zip(prompts, written, strict=True)]


def histograms(model: nn.Module) -> dict[str, Histogram]:
    """Of the trained weights and their gradients, with like tensors of all layers together."""
    groups: dict[str, list[torch.Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        role = ".".join(part for part in name.split(".") if not part.isdigit())
        if parameter.requires_grad:
            groups[f"weights/{role}"].append(_spaced_sample(parameter))
        if parameter.grad is not None:
            groups[f"gradients/{role}"].append(_spaced_sample(parameter.grad))
    found = {name: torch.cat(samples) for name, samples in groups.items()}
    return {name: _histogram(values) for name, values in found.items() if len(values)}


def _spaced_sample(tensor: torch.Tensor) -> torch.Tensor:
    """When sharded, of this device's part: the others are not here to send theirs."""
    local = tensor.detach()
    flat = (local.to_local() if isinstance(local, DTensor) else local).flatten()
    sample = flat[:: len(flat) // _VALUES_A_TENSOR | 1].float().cpu()  # odd, to miss no column
    return sample[sample.isfinite()]


def _histogram(values: torch.Tensor) -> Histogram:
    counts, edges = torch.histogram(values.double(), bins=_BINS)
    return Histogram(counts=counts.long().tolist(), edges=edges.tolist())
