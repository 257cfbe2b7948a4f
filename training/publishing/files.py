"""Which of an export's files are published, and with what content."""

import json
import logging
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..reporting.secrets import without_secrets
from ..settings.experiment import Experiment

log = logging.getLogger(__name__)

_MODEL_FILES = (
    "model*.safetensors*",
    "pytorch_model*",
    "adapter_*",
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "model-*.gguf",
    "Modelfile",
)
_WHERE_LOADED_FROM = re.compile(r".*name_or_path|.*_file|cache_dir")


def is_model_file(name: str) -> bool:
    """Whether an engine would load it, as a part of the model or of its adapter."""
    file = name.removeprefix("adapter/")
    return any(
        fnmatch(file, pattern) and file.count("/") == pattern.count("/") for pattern in _MODEL_FILES
    )


def public_files(
    files: Mapping[str, Path], folder: Path, replaced: Mapping[str, str], hub_base: str | None
) -> dict[str, Path | bytes]:
    """`folder` is the model's, which stays as it is: another run may start from it. The files
    outside it, and the texts that are `replaced`, are those that the export stage made."""
    public: dict[str, Path | bytes] = {}
    for name, path in files.items():
        if is_model_file(name) or not path.is_relative_to(folder):
            public[name] = path
        else:
            log.warning("%s is no part of a model, and is not published.", name)
    public |= {name: text.encode() for name, text in replaced.items()}
    for name in [name for name in public if name.endswith("config.json")]:
        content = public[name]
        written = json.loads(content if isinstance(content, bytes) else content.read_bytes())
        config = _without_paths(written)
        if name.endswith("adapter_config.json"):
            config["base_model_name_or_path"] = hub_base
        if config != written:
            public[name] = f"{json.dumps(config, indent=2, ensure_ascii=False)}\n".encode()
    return public


def refuse_secrets_in_model(settings: Experiment) -> None:
    """These are written into the template, the tokenizer or the config, beyond hiding."""
    for key, value in (
        ("data.system_prompt", settings.data.system_prompt),
        ("data.template_options", settings.data.template_options),
        ("data.separator", settings.data.separator),
        ("tokenizer.special_tokens", settings.tokenizer.special_tokens),
        ("model.config", settings.model.config),
    ):
        if without_secrets(str(value)) != str(value):
            raise UserError(
                f"{key} holds a secret or a folder of this machine. It becomes a part of the "
                f"model's files, so push.repo would publish it. Take it out of {key}."
            )


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it found a model's parts, and never reads that back."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (_WHERE_LOADED_FROM.fullmatch(key) and isinstance(value, str) and value)
    }
