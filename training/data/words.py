"""Encodes text a word at a time and remembers the words, which is several times faster.

A byte-level BPE never joins a word to the space after it. So a text can be cut there, and the ids
of its parts, end to end, are the ids of the whole.
"""

import json
import re
from array import array
from itertools import chain
from typing import Self

import numpy as np
from tokenizers import Tokenizer

_WORD = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s++")  # ends at a space after no whitespace
_MOST_WORDS = 400_000  # about 70 MB
_MOST_CHARACTERS = 8_000_000  # for scripts without spaces, whose "words" are sentences
_PROBE = (
    "It's  a test,\n of 12345 67 words. \n\n\tL'été: « déjà » ! 日本 語 e\u0301 (a) 's . \r\n x  "
)


class WordCache:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._known: dict[str, bytes] = {}
        self._characters = 0
        vocabulary = backend.get_vocab()
        self._sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
        self._sizes[list(vocabulary.values())] = list(map(len, vocabulary))
        for number, token in backend.get_added_tokens_decoder().items():
            self._sizes[number] = len(token.content.encode())

    @classmethod
    def of(cls, backend: Tokenizer) -> Self | None:
        """None for a tokenizer whose ids could depend on anything beyond the word."""
        parts = json.loads(backend.to_str())
        model, added = parts["model"], parts["added_tokens"]
        if (
            model["type"] != "BPE"
            or model["dropout"]
            or "ByteLevel" not in str(parts["pre_tokenizer"])
            or parts["normalizer"] not in (None, {"type": "NFC"})
            or any(token["rstrip"] or re.search(r"\S ", token["content"]) for token in added)
            or re.search("[!-~]Ġ", "\n".join(model["vocab"]))  # Ġ is how it spells a space
        ):
            return None
        cache = cls(backend)
        whole = backend.encode(_PROBE, add_special_tokens=False).ids
        return cache if cache.encode([_PROBE])[0].tolist() == whole else None

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if len(self._known) > _MOST_WORDS or self._characters > _MOST_CHARACTERS:
            self._known, self._characters = {}, 0
        known, cut = self._known, list(map(_WORD.findall, texts))
        new = list(set(chain.from_iterable(cut)).difference(known))
        encodings = self._backend.encode_batch_fast(new, add_special_tokens=False)
        known.update(zip(new, (array("I", each.ids).tobytes() for each in encodings), strict=True))
        self._characters += sum(map(len, new))
        return [np.frombuffer(b"".join(map(known.__getitem__, words)), np.uint32) for words in cut]

    def tokens_over(
        self, text: str, ids: np.ndarray, spans: list[tuple[int, int]]
    ) -> list[slice] | None:
        """The tokens that hold each span of characters. None if `ids` do not spell `text`."""
        if not spans:
            return []
        ends = self._sizes[ids].cumsum()
        edges, size, before = [], 0, 0
        for edge in [*chain.from_iterable(spans), len(text)]:
            size, before = size + len(text[before:edge].encode()), edge
            edges.append(size)
        if size != ends[-1]:
            return None
        return [
            slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
            for start, stop in zip(edges[:-1:2], edges[1::2], strict=True)
        ]
