"""Writes a model and its tokenizer as a folder that plain transformers loads."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers.utils.hub import cached_file

from ..images.processor import processor_of
from ..settings.model import ModelSettings
from .export_check import ExportCheck, MaskedIds
from .generation_settings import GENERATION_CONFIG, agree_with_tokenizer, with_decoding
from .lora import has_adapter, save_adapter, without_adapter_shell
from .portable import json_text, make_portable
from .towers import towers
from .vllm import vllm_refusal
from .weight_files import save_merged
from .weights import free_weights

log = logging.getLogger(__name__)

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def export_trained(
    model: Any,
    tokenizer: Any,
    settings: ModelSettings,
    folder: Path,
    *,
    dtype: torch.dtype,
    device: torch.device,
    samples: Iterable[MaskedIds],
    temperature: float = 0.0,
) -> None:
    """Writes nothing unless the files, loaded again, give `model`'s loss on the first `samples`.

    `dtype` and `device` are those of training. The export is in bf16 if that is all that the
    passes saw of the weights. An adapter is merged unless `settings` say not to, and is then
    kept in `folder`/adapter too. `model`'s weights are freed, to make room for the check.
    `temperature` becomes the default of whatever serves it.
    """
    stored = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    check = ExportCheck(model, samples, dtype, device)
    lora = settings.lora

    def write(folder: Path, merged_as: torch.dtype | None = None) -> None:
        _write(model, tokenizer, folder, settings.revision, merged_as)
        shipped = json.loads((folder / GENERATION_CONFIG).read_bytes())
        (folder / GENERATION_CONFIG).write_text(json_text(with_decoding(shipped, temperature)))

    with _staged(folder) as staging:
        if lora:
            model.peft_config["default"].revision = settings.revision
            if refusal := vllm_refusal(vars(model.peft_config["default"])):
                remedy = (
                    "Set model.lora.export: merged"
                    if lora.export == "adapter"
                    else "Use the merged model"
                )
                log.warning("%s %s to serve it there.", refusal, remedy)
        if lora and lora.export == "adapter":
            write(staging)
            free_weights(model.parameters())
            check.adapter_in(staging, lora.quantize)
            return
        if lora:
            write(staging / "adapter")
        write(staging, merged_as=stored)
        check.model_in(staging)
        check.tokenizer_in(staging, tokenizer)


def save(model: Any, tokenizer: Any, folder: str | Path) -> None:
    """A folder that plain transformers loads, and that stops on the tokenizer's end token."""
    with _staged(Path(folder)) as staging:
        _write(model, tokenizer, staging)


def save_with_adapter_merged(model: Any, tokenizer: Any, folder: Path) -> None:
    """As `save`, in the dtype of the base. `model`'s weights are freed."""
    with _staged(folder) as staging:
        _write(model, tokenizer, staging, merged_as=model.dtype)


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Each file appears whole, and other files in `folder` are left alone."""
    staging = folder.resolve().with_name(f".{folder.resolve().name}.staging")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
        for file in [path for path in staging.rglob("*") if path.is_file()]:
            place = folder / file.relative_to(staging)
            place.parent.mkdir(parents=True, exist_ok=True)
            file.replace(place)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write(
    model: Any,
    tokenizer: Any,
    folder: Path,
    revision: str | None = None,
    merged_as: torch.dtype | None = None,
) -> None:
    causal = without_adapter_shell(model)
    agree_with_tokenizer(causal, tokenizer)
    if merged_as:
        with _without_router_loss(causal.config):
            save_merged(model, folder, merged_as)
    elif has_adapter(model):
        save_adapter(model, folder)
    else:
        with _without_router_loss(model.config):
            model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    causal.generation_config.save_pretrained(folder)
    if causal.name_or_path and towers(causal):
        for name in _PROCESSOR_FILES:  # they prepare images and sound for the towers
            with suppress(OSError):
                found = cached_file(causal.name_or_path, name, revision=revision)
                shutil.copyfile(found or "", folder / name)
    if processor := processor_of(tokenizer):  # with the resolution that was trained on
        processor.save(folder)
    make_portable(folder)


@contextmanager
def _without_router_loss(config: Any) -> Iterator[None]:
    """It balances the experts in training, and makes `generate` fail."""
    parts = [config, config.get_text_config()]
    asking = [part for part in parts if getattr(part, "output_router_logits", False)]
    for part in asking:
        part.output_router_logits = False
    try:
        yield
    finally:
        for part in asking:
            part.output_router_logits = True
