"""Encode text a word at a time with a cache of words, which is several times faster.

A byte-level BPE never merges a word with the space after it. So a text can be split there, and the
concatenated ids of its parts are the ids of the whole.
"""

import json
import re
from itertools import chain, pairwise
from typing import Self

import numpy as np
from tokenizers import Tokenizer

_WORD = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s++")  # ends at a space after no whitespace
_MAX_WORDS = 400_000  # about 70 MB
_MAX_CHARACTERS = 8_000_000  # for scripts without spaces, whose "words" are sentences
_WORDS_PER_TEXT = 100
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
        if len(self._known) > _MAX_WORDS or self._characters > _MAX_CHARACTERS:
            self._known, self._characters = {}, 0
        known, cut = self._known, list(map(_WORD.findall, texts))
        new = set(chain.from_iterable(cut)).difference(known)
        self._cache_words([word for word in new if word[0] == " " and not word[-1].isspace()])
        rest = list(new.difference(known))
        known.update(zip(rest, (ids.tobytes() for ids in self._ids(rest)), strict=True))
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

    def _cache_words(self, words: list[str]) -> None:
        """Each text costs the tokenizer as much as several words, so these go in as few texts."""
        groups = [words[at : at + _WORDS_PER_TEXT] for at in range(0, len(words), _WORDS_PER_TEXT)]
        for group, ids in zip(groups, self._ids(list(map("".join, groups))), strict=True):
            starts = np.append(0, self._sizes[ids].cumsum())
            edges = np.cumsum([0, *map(len, map(str.encode, group))])
            at = starts.searchsorted(edges)
            if starts[-1] == edges[-1] and (starts[at] == edges).all():
                packed, cuts = ids.tobytes(), pairwise((at * ids.itemsize).tolist())
                self._known.update(zip(group, [packed[a:b] for a, b in cuts], strict=True))

    def _ids(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]
