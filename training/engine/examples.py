"""Training data as the engine sees it: numbered examples, each with a size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol, Self

import numpy as np

from ..data.store import Sample, TokenStore


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Examples(ABC):
    sizes: np.ndarray
    """What each example costs in a micro-batch: its tokens."""

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def mean_size(self) -> float:
        return float(self.sizes.mean()) if len(self) else 1.0

    @property
    def longest(self) -> int:
        """The most tokens that cannot be split between micro-batches."""
        return int(self.sizes.max(initial=1))

    def in_step(self, indices: np.ndarray) -> Self:
        """The examples as they are when these make up a step."""
        return self

    @abstractmethod
    def get(self, index: int, pass_number: int = 0) -> Any: ...


class Items(Examples):
    """Any data set with a length and an index. Each item counts as one token."""

    def __init__(self, dataset: Indexable) -> None:
        self.dataset = dataset
        self.sizes = np.ones(len(dataset), np.int64)

    def get(self, index: int, pass_number: int = 0) -> Any:
        return self.dataset[index]


class Listed(Examples):
    """Examples in memory, each made of the token sequences that `sequences` gives for it."""

    def __init__(self, examples: list[Any], sequences: Callable[[Any], Sequence[Sample]]) -> None:
        self.examples = examples
        self.sizes = np.array([sum(len(s.ids) for s in sequences(each)) for each in examples])

    def get(self, index: int, pass_number: int = 0) -> Any:
        return self.examples[index]


class Chats(Examples):
    """Rows that each stand alone. Of pairs or labelled answers, only the good ones.

    A chat that needs several contexts is one example, so that its history is computed once.
    """

    def __init__(self, store: TokenStore) -> None:
        self.store, self.good = store, np.flatnonzero(store.labels)
        firsts = np.flatnonzero(np.diff(store.rows[self.good], prepend=-1))
        self._starts = np.append(firsts, len(self.good))
        self.sizes = np.add.reduceat(store.lengths[self.good], firsts)

    @property
    def longest(self) -> int:
        return int(self.store.lengths[self.good].max(initial=1))

    def get(self, index: int, pass_number: int = 0) -> Sample | list[Sample]:
        places = self.good[self._starts[index] : self._starts[index + 1]]
        samples = [self.store[int(place)] for place in places]
        return samples[0] if len(samples) == 1 else samples


class Blocks(Examples):
    """Documents, which end with their separator, joined and cut into blocks.

    With a seed, each pass joins them in a new order and starts at a new place, and every block is
    full. With none, the text is read once in order, and every token but the first is a target.
    """

    def __init__(self, store: TokenStore, seed: int | None) -> None:
        self.store, self.seed = store, seed
        self.total = int(store.lengths.sum())
        length = min(store.max_length, self.total)
        self.stride = max(1, length - 1)  # a block's last token is only a target
        full, rest = divmod(max(0, self.total - 1), self.stride)
        tail = [rest + 1] if rest and seed is None else []
        self.sizes = np.append(np.full(full, length), tail).astype(np.int64)
        self._arrangement = lru_cache(maxsize=2)(self._arrange)

    def get(self, index: int, pass_number: int = 0) -> Sample:
        documents, ends, origin = self._arrangement(pass_number)
        position, missing = origin + index * self.stride, int(self.sizes[index])
        pieces = []
        while missing:
            position %= self.total
            place = int(np.searchsorted(ends, position, side="right"))
            document = int(documents[place])
            left = int(ends[place]) - position
            start, taken = int(self.store.lengths[document]) - left, min(left, missing)
            pieces.append(self.store.slice(document, start, start + taken).ids)
            position, missing = position + taken, missing - taken
        ids = np.concatenate(pieces)
        return Sample(ids, np.ones(len(ids), bool))

    def _arrange(self, pass_number: int) -> tuple[np.ndarray, np.ndarray, int]:
        documents, origin = np.arange(len(self.store)), 0
        if self.seed is not None:
            draw = np.random.RandomState([self.seed % 2**32, pass_number, 1])
            documents, origin = draw.permutation(documents), int(draw.randint(self.total))
        return documents, np.cumsum(self.store.lengths[documents]), origin


def examples_of(data: TokenStore | Indexable, seed: int | None = None) -> Examples:
    """Give a seed for training data, and none for held-out data."""
    if not isinstance(data, TokenStore):
        return Items(data)
    return Blocks(data, seed) if data.kind == "text" else Chats(data)
