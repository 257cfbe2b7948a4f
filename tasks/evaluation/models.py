"""The models that the late stages compare, each loaded alike so that the comparison is fair."""

import gc
from pathlib import Path
from typing import Any

import torch

from ...training.models.loading import build_model, cast_weights, open_model
from ..workspace.job import Job


def exported_model(job: Job, folder: Path) -> Any:
    return placed(job, open_model(folder, "cpu", inference_dtype(job)))


def base_model(job: Job, tokenizer: Any) -> Any:
    """The weights that training started from."""
    gc.collect()  # a model holds cycles, and the last one must go before this one comes
    settings, dtype = job.settings, inference_dtype(job)
    length, seed = settings.data.max_length, settings.train.seed
    return placed(job, build_model(settings.model, tokenizer, length, seed, dtype=dtype))


def placed(job: Job, model: Any) -> Any:
    if not is_on_gpu(job) or getattr(model, "is_quantized", False):
        return model.eval()
    device = job.settings.hardware.device
    return (
        cast_weights(model, inference_dtype(job)).to("cuda" if device == "auto" else device).eval()
    )


def is_on_gpu(job: Job) -> bool:
    """A launching machine may have no GPU of its own."""
    return job.settings.hardware.device != "cpu" and torch.cuda.is_available()


def inference_dtype(job: Job) -> torch.dtype:
    """Weights are read in this one, so that the host never holds a wider copy."""
    has_bf16 = is_on_gpu(job) and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32
