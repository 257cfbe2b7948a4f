"""The models that the late stages compare, each loaded alike so that the comparison is fair."""

import gc
from typing import Any

import torch

from ...training.models.loading import build_model, open_model
from ..workspace.job import Job


def trained_model(job: Job) -> Any:
    return placed(job, open_model(job.layout.model, "cpu"))


def base_model(job: Job, tokenizer: Any) -> Any:
    """The weights that training started from."""
    gc.collect()  # a model holds cycles, and the last one must go before this one comes
    settings = job.settings
    base = build_model(settings.model, tokenizer, settings.data.max_length, settings.train.seed)
    return placed(job, base)


def placed(job: Job, model: Any) -> Any:
    """On a GPU that has it, in bf16. A launching machine may have no GPU of its own."""
    device = job.settings.hardware.device
    if device == "cpu" or not torch.cuda.is_available() or getattr(model, "is_quantized", False):
        return model.eval()
    if torch.cuda.is_bf16_supported(including_emulation=False):
        for parameter in model.parameters():  # not the buffers: RoPE's frequencies need fp32
            parameter.data = parameter.data.bfloat16()
    return model.to("cuda" if device == "auto" else device).eval()
