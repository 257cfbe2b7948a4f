"""A tokenizer's special tokens, and how a row that spells one is kept from forging a turn."""

import json
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from ..sources.records import RowError

WRITABLE = "writable_tokens"
"""In tokenizer_config.json: the special tokens that a row's text may hold."""
_MARKUP = re.compile(r"</?(think|tools?|tool_call|tool_response)>")  # an answer may write these

_STAND_INS = 0xDC00  # lone surrogates, which no row can hold
_HIDDEN = re.compile("[\udc00-\udfff]")
_ALIAS = "\ufdd0"  # a code point that Unicode keeps for a program's own use


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts` that fits, and nothing if there are none."""
    ordered = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


def starts_with_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def turn_tokens(tokenizer: Any) -> list[str]:
    """The added tokens that a template could set turns apart with."""
    added = (token.content for token in tokenizer.added_tokens_decoder.values())
    return [token for token in added if len(token.strip()) > 1 and not _MARKUP.fullmatch(token)]


def reserved_tokens(tokenizer: Any) -> set[str]:
    """The special tokens that only we may write, and never a row's text."""
    special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
    writable = tokenizer.init_kwargs.get(WRITABLE, ())
    return {token for token in special if not _MARKUP.fullmatch(token) and token not in writable}


class Escaper:
    """Keeps spelt tokens ordinary text. It swaps one character for one, so positions stay true."""

    def __init__(self, backend: Tokenizer, tokens: Collection[str]) -> None:
        self._backend, self._tokens = backend, tokens
        self._pattern = any_of(tokens)
        initials = sorted({token[0] for token in tokens})
        self._stand_in = {first: chr(_STAND_INS + n) for n, first in enumerate(initials)}
        self._restored = {ord(stand_in): first for first, stand_in in self._stand_in.items()}

    def hide(self, value: Any) -> Any:
        """`value`, with each token that its strings spell changed so that nothing matches it."""
        if isinstance(value, str):
            return self._pattern.sub(self._hidden, value)
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return value

    def hides_any(self, text: str) -> bool:
        return not text.isascii() and _HIDDEN.search(text) is not None

    def encode(self, text: str) -> tuple[Encoding, np.ndarray]:
        """Encode a text in which only the tokens that were not hidden are special."""
        if _ALIAS in text:
            raise RowError("it spells a special token and holds the reserved character U+FDD0")
        aliased = self._pattern.sub(lambda match: _ALIAS + match[0][1:], text)
        twin, true_ids = self._twin
        encoding = twin.encode(aliased.translate(self._restored), add_special_tokens=False)
        ids = true_ids[np.array(encoding.ids, np.int64)]
        if (ids < 0).any():
            raise RowError("it spells a special token that this tokenizer cannot write as text")
        return encoding, ids

    def _hidden(self, match: re.Match[str]) -> str:
        return self._stand_in[match[0][0]] + match[0][1:]

    @cached_property
    def _twin(self) -> tuple[Tokenizer, np.ndarray]:
        """A copy that knows special tokens only by their aliases, and the real id of each id."""
        description = json.loads(self._backend.to_str())
        real = {}
        for token in description["added_tokens"]:
            if token["content"] in self._tokens:
                token["content"] = _ALIAS + token["content"][1:]
            real[token["content"]] = token["id"]
        twin = Tokenizer.from_str(json.dumps(description))
        twin_ids = {content: twin.token_to_id(content) or 0 for content in real}
        true_ids = np.arange(max(twin.get_vocab().values()) + 1)
        unknown = description["model"].get("unk_token")
        for token in set(self._tokens) - {unknown}:
            if (spelt := twin.token_to_id(token)) is not None:
                true_ids[spelt] = -1
        true_ids[list(twin_ids.values())] = list(real.values())
        return twin, true_ids
