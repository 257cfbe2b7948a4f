"""Tokenizers: loading one, fitting it to an experiment, and using it afterwards."""

import logging
import os
import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...disk.files import expand_home
from ...errors import UserError
from ...network.hub import hub_errors
from ...settings.data import DataSettings
from ...tokenizer_files import read_tokenizer
from ..sources.records import RowError
from ..store import Kind
from ..templates import pinning
from ..templates.adapting import with_adapter
from ..templates.dialect import learn, takes_only_parts
from ..templates.images import adopt_processor, with_processors_bos
from ..templates.response_template import response_template
from ..templates.special_tokens import WRITABLE, starts_with_bos, turn_tokens
from ..templates.template import Template, without_adapter

if TYPE_CHECKING:
    from .encoding import Encoder

log = logging.getLogger(__name__)

_ADAPTER_EDITION = 4  # since which the template holds its adapter, and standardizes tools
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_CHAT_SETTINGS = ("system_prompt", "template", "template_options", "loss_on", "too_long")


def leave_torch_unloaded() -> None:
    """For a process that only tokenizes: transformers would spend seconds importing torch."""
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        modules: dict[str, Any] = sys.modules
        modules["torch"] = None


def load_tokenizer(folder: Path | str, revision: str | None = None) -> Any:
    """The tokenizer in a folder or, given a Hub id, in that repository."""
    name = os.path.expanduser(folder)  # noqa: PTH111 (a Hub id is not a path)
    try:
        with hub_errors(f"The model {name}"):
            tokenizer = read_tokenizer(name, revision)
    except (OSError, ValueError, TypeError, KeyError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"{name} has no tokenizer that can be loaded ({reason}).") from error
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.tokenize("a"):
        raise UserError(f"{name} has no tokenizer.json. Add one, or set tokenizer.name.")
    tokenizer.revision = revision  # its processor has to come from the same commit
    return tokenizer


def context_of(tokenizer: Any, model: str | None = None, revision: str | None = None) -> int | None:
    """The model's context length, from its config or else from its tokenizer."""
    from transformers import PreTrainedConfig

    config: dict[str, Any] = {}
    if model:
        try:
            with hub_errors(f"The model {model}"):
                config = PreTrainedConfig.get_config_dict(expand_home(model), revision=revision)[0]
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"{model} has no config.json that can be read ({error}).") from error
    stated = [
        *map((config.get("text_config") or config).get, _CONTEXT_KEYS),
        None if tokenizer is None else tokenizer.model_max_length,
    ]
    return next((n for n in stated if isinstance(n, int) and 1 < n < 10**9), None)  # 1e30 is none


def fit_tokenizer(
    tokenizer: Any,
    settings: DataSettings,
    kind: Kind,
    special_tokens: Sequence[str] = (),
    images: Sequence[str] = (),
) -> None:
    """Change `tokenizer` in place into the one that is trained with and exported.

    `images` are the keys of some training images, if the rows have any.
    """
    if images:
        adopt_processor(tokenizer, settings, images)
    elif settings.max_image_size:
        log.warning("data.max_image_size does nothing for rows without images.")
    _add(tokenizer, special_tokens)
    specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    formats = " ".join(str(source.format or "") for _, source in settings.sources())
    writable = {*special_tokens, *(token for token in specials if token in formats)}
    if writable:
        tokenizer.init_kwargs[WRITABLE] = sorted(
            {*writable, *tokenizer.init_kwargs.get(WRITABLE, [])}
        )
    unused = _CHAT_SETTINGS if kind == "text" else ("separator",)
    for key in settings.model_dump(include=set(unused), exclude_defaults=True):
        log.warning(
            "data.%s does nothing for %s.", key, "plain text" if kind == "text" else "chats"
        )
    if kind == "text" and settings.separator:
        _add(tokenizer, [settings.separator])
        tokenizer.eos_token = settings.separator
    if kind == "chat":
        _fit_template(tokenizer, settings, bool(images))
    if tokenizer.eos_token is None:
        setting = "data.separator" if kind == "text" else "data.template: chatml"
        raise UserError(f"The tokenizer has no end-of-text token. Set {setting}.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    for local in ("name_or_path", "is_local", "local_files_only"):
        tokenizer.init_kwargs.pop(local, None)
    tokenizer.save_pretrained(folder)


def prompt_ids(
    tokenizer: Any,
    prompt: str | list[dict[str, Any]],
    settings: DataSettings,
    kind: Kind,
    tools: list[dict[str, Any]] | None = None,
) -> list[int]:
    """The tokens from which a model answers `prompt`, exactly as training would write them."""
    encoder = _encoder(tokenizer, tokenizer.chat_template and tokenizer.get_chat_template(), kind)
    try:
        return encoder.prompt(prompt, tools, settings.system_prompt)
    except RowError as error:
        raise UserError(f"The prompt {str(prompt)[:80]!r} cannot be used: {error}.") from error


def token_bytes(tokenizer: Any) -> np.ndarray:
    """The UTF-8 bytes of text that each id stands for. Special tokens stand for none."""
    vocabulary = tokenizer.get_vocab()
    is_byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)
    sizes = np.zeros(max(len(tokenizer), max(vocabulary.values()) + 1), np.int64)
    for token, number in vocabulary.items():
        if is_byte_level:
            sizes[number] = len(token)
        else:
            is_byte = re.fullmatch("<0x[0-9A-F]{2}>", token)
            sizes[number] = 1 if is_byte else len(token.replace("▁", " ").encode())
    for number, token in tokenizer.added_tokens_decoder.items():
        sizes[number] = 0 if token.special else len(token.content.replace("▁", " ").encode())
    return sizes


@lru_cache(maxsize=4)
def _encoder(tokenizer: Any, _template: str | None, kind: Kind) -> "Encoder":
    from .encoding import Encoder  # it needs xxhash, which training alone does not

    return Encoder(tokenizer, kind)


def _fit_template(tokenizer: Any, settings: DataSettings, has_images: bool) -> None:
    if settings.template == "chatml":
        _add(tokenizer, pinning.CHATML_TOKENS)
    own = tokenizer.get_chat_template() if tokenizer.chat_template else None
    source = without_adapter(pinning.choose(own, settings, starts_with_bos(tokenizer)))
    tokenizer.chat_template = source
    if takes_only_parts(Template(tokenizer)):
        tokenizer.chat_template = source = pinning.with_text_as_parts(source)
    source = with_processors_bos(source, tokenizer) if has_images else source
    tokenizer.chat_template = source = pinning.with_date_and_options(source, settings)
    dialect = learn(Template(tokenizer), turn_tokens(tokenizer), tokenizer.eos_token)
    if not dialect.writes_system:
        log.info("The chat template has no system turn, so a system prompt joins the user's.")
        source = pinning.with_system_in_user_turn(source)
    if settings.system_prompt is not None:
        source = pinning.with_system_prompt(source, settings.system_prompt)
    if dialect.stop is None:
        log.warning("The chat template ends an answer with no stop token, so one is added.")
        source = pinning.with_final_stop(source)
    elif dialect.stop != tokenizer.eos_token:
        source = pinning.with_eos(source, tokenizer.eos_token or "")
        tokenizer.eos_token = dialect.stop
    tokenizer.chat_template = source
    if settings.edition >= _ADAPTER_EDITION:
        tokenizer.chat_template = with_adapter(tokenizer)
        tokenizer.response_template = response_template(tokenizer)


def _add(tokenizer: Any, tokens: Sequence[str]) -> None:
    known = {token.content for token in tokenizer.added_tokens_decoder.values()}
    if new := [token for token in tokens if token not in known]:
        tokenizer.add_special_tokens(
            {"extra_special_tokens": new}, replace_extra_special_tokens=False
        )
        log.info("Adding to the tokenizer: %s", " ".join(new))
