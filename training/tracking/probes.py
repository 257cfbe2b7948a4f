"""Sample answers and histograms of the live model. Neither changes weights or random state."""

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
_VALUES_PER_TENSOR = 8192


def answers(model: nn.Module, tokenizer: Any, settings: Experiment) -> list[tuple[str, str]]:
    prompts = settings.tracking.prompts
    kind = "chat" if tokenizer.chat_template else "text"
    ids = [prompt_ids(tokenizer, prompt, settings.data, kind) for prompt in prompts]
    written = generate(model, tokenizer, ids, settings.tracking.answer_tokens)
    return [(prompt, answer.text) for prompt, answer in zip(prompts, written, strict=True)]


def histograms(model: nn.Module) -> dict[str, Histogram]:
    """Histograms of trained weights and their gradients, pooled over layers."""
    groups: dict[str, list[torch.Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        role = ".".join(part for part in name.split(".") if not part.isdigit())
        if parameter.requires_grad:
            groups[f"weights/{role}"].append(_strided_sample(parameter))
        if parameter.grad is not None:
            groups[f"gradients/{role}"].append(_strided_sample(parameter.grad))
    found = {name: torch.cat(samples) for name, samples in groups.items()}
    return {name: _histogram(values) for name, values in found.items() if len(values)}


def _strided_sample(tensor: torch.Tensor) -> torch.Tensor:
    """A strided sample of the finite values. A sharded tensor gives only this rank's shard."""
    local = tensor.detach()
    flat = (local.to_local() if isinstance(local, DTensor) else local).flatten()
    sample = flat[:: len(flat) // _VALUES_PER_TENSOR | 1].float().cpu()  # odd, to miss no column
    return sample[sample.isfinite()]


def _histogram(values: torch.Tensor) -> Histogram:
    counts, edges = torch.histogram(values.double(), bins=_BINS)
    return Histogram(counts=counts.long().tolist(), edges=edges.tolist())
