"""The models that the late stages compare, loaded so that any device that trained them holds them.

The files that will be served are used wherever they fit. Otherwise a QLoRA run uses its adapter on
the 4-bit base, which the export's check found equal, and any other streams layers from the host.
"""

import gc
from pathlib import Path
from typing import Any

import torch

from ...training.models.loading import (
    HOST,
    base_of,
    build_model,
    count_parameters,
    is_adapter,
    open_adapter,
    open_model,
)
from ...training.models.weights import cast_weights, stream_layers
from ...training.planning.devices import machine_memory
from ...training.planning.memory_estimate import INFERENCE_WEIGHT_SHARE
from ...training.settings.model import ModelSettings
from ..workspace.job import Job


def exported_model(job: Job, folder: Path) -> Any:
    """`folder` is an export of this experiment."""
    if not runs_in_four_bits(job, folder):
        return model_in(job, folder)
    adapter, dtype = folder if is_adapter(folder) else folder / "adapter", inference_dtype(job)
    model = open_adapter(adapter, dtype, device_of(job), quantize=True, base=job.settings.model)
    return cast_weights(model, dtype).eval()


def model_in(job: Job, folder: Path) -> Any:
    """Any export. An adapter is merged."""
    device = _loading_device(job, _whole_model(folder))
    return placed(job, open_model(folder, str(device), inference_dtype(job)))


def base_model(job: Job, tokenizer: Any) -> Any:
    """The weights that training started from."""
    gc.collect()  # a model holds cycles, and the last one must go before this one comes
    settings, quantize = job.settings, base_runs_in_four_bits(job)
    device = device_of(job) if quantize else _loading_device(job, settings.model)
    sizes, dtype = (settings.data.max_length, settings.train.seed), inference_dtype(job)
    model = build_model(
        settings.model, tokenizer, *sizes, dtype=dtype, device=device, quantize=quantize
    )
    return placed(job, model)


def other_model(job: Job, settings: ModelSettings, tokenizer: Any) -> Any:
    dtype, device = inference_dtype(job), _loading_device(job, settings)
    return placed(job, build_model(settings, tokenizer, dtype=dtype, device=device))


def runs_in_four_bits(job: Job, folder: Path) -> bool:
    """An adapter that is exported alone is served on the base that it was trained on."""
    return job.settings.model.quantized and (
        is_adapter(folder) or not _fits(job, _whole_model(folder))
    )


def base_runs_in_four_bits(job: Job) -> bool:
    """The true base is the fairer comparison, as it shows what quantization cost."""
    return job.settings.model.quantized and not _fits(job, job.settings.model)


def placed(job: Job, model: Any) -> Any:
    if not is_on_gpu(job) or getattr(model, "is_quantized", False):
        return model.eval()
    cast_weights(model, inference_dtype(job))
    return stream_layers(model, device_of(job), _weight_budget(job)).eval()


def is_on_gpu(job: Job) -> bool:
    """A launching machine may have no GPU of its own."""
    return job.settings.hardware.device != "cpu" and torch.cuda.is_available()


def device_of(job: Job) -> torch.device:
    if not is_on_gpu(job):
        return HOST
    index = job.settings.hardware.device.partition(":")[2]
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def inference_dtype(job: Job) -> torch.dtype:
    """Weights are read in this one, so that the host never holds a wider copy."""
    has_bf16 = is_on_gpu(job) and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def _whole_model(folder: Path) -> ModelSettings:
    return base_of(folder) if is_adapter(folder) else ModelSettings(name=str(folder))


def _loading_device(job: Job, model: ModelSettings) -> torch.device:
    """On the host the weights stay in their mapped files."""
    is_direct = is_on_gpu(job) and not model.from_scratch and _fits(job, model)
    return device_of(job) if is_direct else HOST


def _fits(job: Job, model: ModelSettings) -> bool:
    return count_parameters(model) * inference_dtype(job).itemsize <= _weight_budget(job)


def _weight_budget(job: Job) -> float:
    if not is_on_gpu(job):
        return INFERENCE_WEIGHT_SHARE * machine_memory()
    return INFERENCE_WEIGHT_SHARE * torch.cuda.get_device_properties(device_of(job)).total_memory
