"""The transformers folder as it is served and published.

The train stage's folder never changes, since other runs may start from it. What must differ in it
is laid over it: the temperature of the generation tests, and all that an earlier release left out.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoProcessor

from ..data.templates.adapting import with_adapter
from ..data.templates.response_template import response_template
from ..data.templates.template import Template
from ..data.tokens.tokenizer import load_tokenizer
from ..models.export import save_with_adapter_merged
from ..models.generation_settings import GENERATION_CONFIG, with_decoding
from ..models.loading import HOST, is_adapter, open_adapter
from ..models.portable import json_text, respelled
from .exchanges import Exchange, id_faults
from .exporter import ExportSource

log = logging.getLogger(__name__)


def complete_template(tokenizer: Any) -> None:
    """Gives an earlier release's chat tokenizer the adapter that it was trained through."""
    if not Template(tokenizer).head:
        tokenizer.chat_template = with_adapter(tokenizer, standard_tools=False)
        tokenizer.response_template = response_template(tokenizer)


def replaced_files(folder: Path, trained: Any, is_chat: bool, temperature: float) -> dict[str, str]:
    """The text of each file that is served in place of `folder`'s. `trained` is the tokenizer."""
    files = {name: content.decode() for name, content in respelled(folder).items()}

    def read(name: str) -> dict[str, Any]:
        return json.loads(files.get(name) or (folder / name).read_bytes())

    if (decoding := with_decoding(read(GENERATION_CONFIG), temperature)) != read(GENERATION_CONFIG):
        files[GENERATION_CONFIG] = json_text(decoding)
    if is_chat and not Template(trained).head:
        complete_template(tokenizer := load_tokenizer(folder))
        templates = {key: getattr(tokenizer, key) for key in ("chat_template", "response_template")}
        files["chat_template.jinja"] = tokenizer.chat_template
        files["tokenizer_config.json"] = json_text(read("tokenizer_config.json") | templates)
    return files


@contextmanager
def served_folder(folder: Path, replaced: Mapping[str, str], within: Path) -> Iterator[Path]:
    """`folder` with those files replaced. The others are linked, not copied."""
    with TemporaryDirectory(prefix=".served-", dir=within) as scratch:
        served = Path(scratch).absolute()
        for file in folder.iterdir():
            if file.is_file() and file.name not in replaced:
                (served / file.name).symlink_to(file.resolve())
        for name, text in replaced.items():
            (served / name).write_text(text, "utf-8")
        yield served


def merge_into(served: Path, quantized: bool = False, device: torch.device = HOST) -> None:
    """Makes a whole model of a `served_folder` that holds an adapter.

    One that was trained on a `quantized` base is merged into that, which is quantized on `device`.
    """
    if not is_adapter(served):
        return
    decoding = (served / GENERATION_CONFIG).read_bytes()
    model = open_adapter(served, "auto", device if quantized else HOST, quantize=quantized)
    save_with_adapter_merged(model, load_tokenizer(served), served)
    (served / GENERATION_CONFIG).write_bytes(decoding)
    for link in served.glob("adapter_*"):
        link.unlink()


def ensure_processor_loads(served: Path) -> None:
    """transformers' server loads a multimodal model's processor, whose files the base may have
    lacked and whose libraries this machine may lack. The tokenizer then takes its place."""
    try:
        AutoProcessor.from_pretrained(served)
    except (OSError, ImportError, ValueError, AttributeError, TypeError) as error:
        reason = " ".join(str(error).split())[:160]
        log.warning("Only text is served, as the model's processor cannot be loaded (%s).", reason)
        for file in served.glob("*processor_config.json"):
            file.unlink()
        (served / "processor_config.json").write_text('{"processor_class": "TokenizersBackend"}')


def folder_faults(source: ExportSource) -> list[str]:
    """Where the prompts of transformers, and so of vLLM, differ from training's."""

    def prompt_ids(exchange: Exchange) -> list[int]:
        how = {"tools": exchange.tools, "add_generation_prompt": True, "return_dict": False}
        return source.tokenizer.apply_chat_template(exchange.messages, **how)

    if source.kind == "text":
        return []
    try:
        return id_faults(source.exchanges, source.tokenizer, prompt_ids)
    except Exception as error:  # a template is a program, and can fail as any can
        return [f"its chat template fails on a chat of the data ({str(error)[:200]})"]
