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

from ..settings.model import ModelSettings
from .export_check import ExportCheck, MaskedIds
from .generation_settings import GENERATION_CONFIG, agree_with_tokenizer, with_decoding
from .loading import cast_weights
from .lora import has_adapter, save_adapter, without_adapter_shell
from .merging import merge_adapter
from .portable import json_text, make_portable
from .towers import towers
from .vllm import vllm_refusal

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
    passes saw of the weights. `model` is changed for good: it is cast, and its adapter is merged
    unless `settings` say not to. The adapter itself is then kept in `folder`/adapter.
    `temperature` becomes the default of whatever serves it.
    """
    stored = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    check = ExportCheck(model, samples, dtype, device)
    lora = settings.lora

    def write(model: Any, folder: Path) -> None:
        _write(model, tokenizer, folder, settings.revision)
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
            write(model, staging)
            check.adapter_in(staging, lora.quantize)
            return
        if lora:
            write(model, staging / "adapter")
            model = merge_adapter(model)
        write(cast_weights(model, stored), staging)
        check.model_in(staging)
        check.tokenizer_in(staging, tokenizer)


def save(model: Any, tokenizer: Any, folder: str | Path) -> None:
    """A folder that plain transformers loads, and that stops on the tokenizer's end token."""
    with _staged(Path(folder)) as staging:
        _write(model, tokenizer, staging)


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


def _write(model: Any, tokenizer: Any, folder: Path, revision: str | None = None) -> None:
    causal = without_adapter_shell(model)
    agree_with_tokenizer(causal, tokenizer)
    if has_adapter(model):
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
