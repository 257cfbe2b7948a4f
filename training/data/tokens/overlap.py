"""Detect contamination: held-out prompts or documents with near-duplicates in training."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ...images.markers import keys_in
from ...sample import Sample
from ..splits.rows import read_index, read_rows, rows_at
from ..store import TokenStore

_SIMILARITY = 0.8

# Chinese and Japanese have no spaces. Symbols count, so that 3 + 4 differs from 3 - 4.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|[^\s.,!?;:'\"’“”。、]")
_PROMPTS_SAMPLED = 2000
_BOILERPLATE_SHARE, _BOILERPLATE_PROMPTS = 0.05, 10
_BATCH_PROMPTS = 2048
_MAX_PROMPTS = 5000  # of a held-out split

_NGRAM = 8  # tokens in a row that count as the same text; a power of two
_MAX_TOKENS = 4_000_000  # of a held-out split
_CHUNK = 1 << 18
_FILTER_BITS = 25

Chat = Sequence[Mapping[str, Any]]
_Bigram = tuple[str, str]


def count_copies(rows: Path, train: TokenStore, held_out: dict[str, TokenStore]) -> dict[str, int]:
    """The number of each split's rows that have a near-duplicate in training.

    A chat counts by its prompt alone: any classifier's answers are all in its training data.
    """
    if train.kind == "text":
        return _copied_documents(train, held_out)
    chats = [
        (split, row.messages)
        for split in held_out
        for row in islice(read_rows(rows, split), _MAX_PROMPTS)
    ]
    copied = copied_prompts(rows, [chat for _, chat in chats])
    counts = Counter(split for (split, _), is_copy in zip(chats, copied, strict=True) if is_copy)
    return {split: counts[split] for split in held_out}


def copied_prompts(rows: Path, chats: Sequence[Chat]) -> list[bool]:
    """Whether the user's turns in each chat share 80% of their bigrams with one training row's.

    They must do so also without the bigrams that many prompts share, such as an instruction's.
    """
    if not chats:
        return []
    boilerplate, prompts = _boilerplate(rows), [_words(chat) for chat in chats]
    queries = [set(pairwise(words)) - boilerplate for words in prompts]
    columns = {pair: column for column, pair in enumerate(set().union(*queries))}
    ours, sizes = _matrix(queries, columns).T.tocsr(), np.array(list(map(len, queries)))
    unseen, copied = set(prompts), np.zeros(len(chats), bool)
    training = (_words(row.messages) for row in read_rows(rows, "train"))
    while batch := list(islice(training, _BATCH_PROMPTS)):
        unseen.difference_update(batch)  # a prompt may be all boilerplate, and still a copy
        theirs = [set(pairwise(words)) - boilerplate for words in batch]
        shared = (_matrix(theirs, columns) @ ours).tocoo()
        both = np.array(list(map(len, theirs)))[shared.row] + sizes[shared.col]
        near = (2 * shared.data >= _SIMILARITY * both) & ~copied[shared.col]
        for row, column in zip(shared.row[near], shared.col[near], strict=True):
            copied[column] = copied[column] or _are_similar(batch[row], prompts[column])
    return [bool(near) or words not in unseen for near, words in zip(copied, prompts, strict=True)]


def _words(chat: Chat) -> tuple[str, ...]:
    """What the user says before any tool is called, as that call is what a model is asked for.

    A blank at each end puts the first and the last word in two pairs as well.
    """
    if images := keys_in(chat):  # the same question about another image is a new one
        return ("", *images, "")
    turns = takewhile(lambda turn: "tool_calls" not in turn, chat)
    text = " ".join(turn["content"] for turn in turns if turn["role"] == "user")
    return ("", *_WORD.findall(unicodedata.normalize("NFKC", text).casefold()), "")


def _are_similar(*prompts: tuple[str, ...]) -> bool:
    one, other = (set(pairwise(words)) for words in prompts)
    return 2 * len(one & other) >= _SIMILARITY * (len(one) + len(other))


def _boilerplate(rows: Path) -> set[_Bigram]:
    index = read_index(rows, "train")
    sample = index[np.argsort(index["content"])[:_PROMPTS_SAMPLED]]
    prompts = {_words(row.messages) for row in rows_at(rows, sample)}
    counts = Counter(pair for words in prompts for pair in set(pairwise(words)))
    most = max(_BOILERPLATE_PROMPTS, _BOILERPLATE_SHARE * len(prompts))
    return {pair for pair, count in counts.items() if count > most}


def _matrix(prompts: Iterable[set[_Bigram]], columns: dict[_Bigram, int]) -> Any:
    """A row for each prompt, with a 1 in the column of each of its pairs that has one."""
    from scipy.sparse import csr_array

    found = [[columns[pair] for pair in pairs if pair in columns] for pairs in prompts]
    places = np.array([column for row in found for column in row], np.int64)
    starts = np.cumsum([0, *map(len, found)])
    return csr_array((np.ones(len(places), np.int32), places, starts), (len(found), len(columns)))


def _copied_documents(train: TokenStore, held_out: dict[str, TokenStore]) -> dict[str, int]:
    """Each split's documents with 80% of their token 8-grams somewhere in `train`."""
    samples = {split: _samples(store) for split, store in held_out.items()}
    every = [ngrams for split in samples.values() for ngrams in split]
    if not every:
        return dict.fromkeys(held_out, 0)
    queries = np.unique(np.concatenate(every))
    seen = np.zeros(len(queries), bool)
    prefilter = np.zeros(1 << _FILTER_BITS, bool)  # saves nearly every n-gram the binary search
    prefilter[_slot(queries)] = True
    for chunk in train.stream(_CHUNK):
        ngrams = _ngram_hashes(chunk)
        ngrams = np.sort(ngrams[prefilter[_slot(ngrams)]])
        places = np.searchsorted(queries, ngrams).clip(max=len(queries) - 1)
        seen[places[queries[places] == ngrams]] = True
    return {
        split: sum(
            int(seen[np.searchsorted(queries, ngrams)].mean() >= _SIMILARITY) for ngrams in own
        )
        for split, own in samples.items()
    }


def _samples(store: TokenStore) -> list[np.ndarray]:
    within = np.flatnonzero(np.cumsum(store.lengths) - store.lengths < _MAX_TOKENS)
    return [ngrams for index in within if len(ngrams := _ngram_hashes(store[int(index)]))]


def _ngram_hashes(sample: Sample) -> np.ndarray:
    """A hash of each n-gram of supervised tokens, built from n-grams of half the length."""
    hashes, whole, width = sample.ids.astype(np.uint64), sample.mask, 1
    while width < _NGRAM:
        mixed = (hashes[:-width] + np.uint64(width)) * np.uint64(0x9E3779B97F4A7C15)
        hashes = (mixed ^ (mixed >> np.uint64(29))) + hashes[width:]
        whole = whole[:-width] & whole[width:]
        width *= 2
    return hashes[whole]


def _slot(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).astype(np.int64)
