"""Training data as the engine sees it: numbered examples, each with a size."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, Self

import numpy as np

from ..data.store import LearnFrom, TokenStore
from ..errors import UserError
from ..sample import Group, Preference, Sample


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class ImageGroups:
    """Each example's first image. One with none is alone in its group."""

    of_example: np.ndarray


class Examples(ABC):
    sizes: np.ndarray
    """What each example costs in a micro-batch: its tokens."""
    clusters_by_prefix = True
    """Whether the loader should look for prefixes that examples share."""
    by_image: "ImageGroups | None" = None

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
    def get(self, index: int, epoch: int = 0) -> Any: ...

    def samples(self, index: int) -> Sequence[Sample]:
        """All that an example of a language model holds."""
        example = self.get(index)
        return [example] if isinstance(example, Sample) else getattr(example, "samples", example)

    def first_samples(self) -> list[Sample]:
        """A few, for a trial."""
        first = (sample for index in range(min(2, len(self))) for sample in self.samples(index))
        return [sample.without_images() for sample in first]


class Items(Examples):
    """Any data set with a length and an index. Each item counts as one token."""

    def __init__(self, dataset: Indexable) -> None:
        self.dataset = dataset
        self.sizes = np.ones(len(dataset), np.int64)

    def get(self, index: int, epoch: int = 0) -> Any:
        return self.dataset[index]


class Chats(Examples):
    """Rows that each stand alone. Of pairs or labelled answers, only the good ones.

    A chat that needs several contexts is one example, so that its history is computed once.
    """

    def __init__(self, store: TokenStore) -> None:
        self.store, self.good = store, np.flatnonzero(store.labels)
        firsts = np.flatnonzero(np.diff(store.rows[self.good], prepend=-1))
        self._starts = np.append(firsts, len(self.good))
        self.sizes = np.add.reduceat(store.lengths[self.good], firsts)
        if store.has_images:
            images = (store[int(index)].ids for index in self.good[firsts])
            groups = [
                ids[np.argmax(ids < 0)] if ids.min() < 0 else n for n, ids in enumerate(images)
            ]
            self.by_image = ImageGroups(np.array(groups))

    @property
    def longest(self) -> int:
        return int(self.store.lengths[self.good].max(initial=1))

    def get(self, index: int, epoch: int = 0) -> Sample | list[Sample]:
        places = self.good[self._starts[index] : self._starts[index + 1]]
        samples = [self.store[int(place)] for place in places]
        return samples[0] if len(samples) == 1 else samples


class Blocks(Examples):
    """Documents, which end with their separator, joined and cut into blocks.

    With a seed, each epoch joins them in a new order and starts at a new place, and every block is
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
        self._epoch_layout = lru_cache(maxsize=2)(self._lay_out)

    def get(self, index: int, epoch: int = 0) -> Sample:
        documents, ends, origin = self._epoch_layout(epoch)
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

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray, int]:
        documents, origin = np.arange(len(self.store)), 0
        if self.seed is not None:
            draw = np.random.RandomState([self.seed % 2**32, epoch, 1])
            documents, origin = draw.permutation(documents), int(draw.randint(self.total))
        return documents, np.cumsum(self.store.lengths[documents]), origin


class Preferences(Examples):
    """A pair is one example. So is a labelled answer, with another row's answer to its prompt."""

    def __init__(self, store: TokenStore, learn_from: LearnFrom) -> None:
        if len(store) and store.learn_from not in (learn_from, "pairs"):
            raise UserError(
                f"This objective learns from {learn_from}, and the data has {store.learn_from}. "
                "Pairs are rows with `chosen` and `rejected`, and labelled rows have `label`. "
                "Give such data, or leave train.objective unset."
            )
        self.store, self.paired = store, learn_from == "pairs"
        firsts = slice(None, None, 2 if self.paired else 1)
        self.sizes = store.lengths.reshape(-1, 2).sum(1) if self.paired else store.lengths
        self.good, self.targets = store.labels[firsts], store.supervised[firsts]
        self.reference = np.full((len(self), 2), np.nan, np.float32)
        """Filled in by `ReferenceCache`, for the objectives that need one."""
        self._good_targets = 0.0

    def in_step(self, indices: np.ndarray) -> Self:
        step = copy(self)
        step._good_targets = float((self.targets * self.good)[indices].mean())
        return step

    def get(self, index: int, epoch: int = 0) -> Preference:
        if self.paired:
            samples = self.store[2 * index], self.store[2 * index + 1]
        else:
            samples = self.store[index], self._mismatched(index)
        good = bool(self.good[index])
        return Preference(index, samples, good, self.reference[index], self._good_targets)

    def _mismatched(self, index: int) -> Sample:
        """This prompt with the answer before it, or the one before that if it is a pair's other."""
        prompt, _ = _split(self.store[index])
        other, answer = _split(self.store[(index - 1) % len(self)])
        if np.array_equal(prompt.ids, other.ids):
            _, answer = _split(self.store[(index - 2) % len(self)])
        ids, mask = (np.concatenate(parts) for parts in zip(prompt, answer, strict=True))
        return Sample(ids[: self.store.max_length], mask[: self.store.max_length])


def _split(sample: Sample) -> tuple[Sample, Sample]:
    """The prompt, and the answer."""
    ids, mask = sample
    start = 1 + int(mask[1:].argmax())
    return Sample(ids[:start], mask[:start]), Sample(ids[start:], mask[start:])


class Prompts(Examples):
    """Until it is answered, a prompt stands for its longest possible answer. That is what the
    trials of kernels and of memory run on."""

    def __init__(self, store: TokenStore, max_new_tokens: int) -> None:
        if len(store) and store.learn_from != "prompts":
            raise UserError(
                "This objective samples its own answers, so it needs chats that were read as "
                "prompts. Set data.learn_from: prompts, or pass that to load_tokens."
            )
        self.store = store
        self.sizes = np.minimum(store.lengths - store.supervised + max_new_tokens, store.max_length)

    def get(self, index: int, epoch: int = 0) -> Sample:
        prompt = self.store.prompt(index)
        return answered(prompt, np.resize(prompt, max(1, self.sizes[index] - len(prompt))))


class Groups(Examples):
    """Sampled answers, with each prompt's group split until it fits a micro-batch."""

    clusters_by_prefix = False  # a group is one already

    def __init__(self, groups: Sequence[Group], micro_batch_tokens: int) -> None:
        self.groups = [part for group in groups for part in group.split(micro_batch_tokens)]
        self.sizes = np.array([group.size for group in self.groups], np.int64)

    def get(self, index: int, epoch: int = 0) -> Group:
        return self.groups[index]


def answered(prompt: Sequence[int] | np.ndarray, answer: Sequence[int] | np.ndarray) -> Sample:
    """The answer's tokens are the targets."""
    ids = np.concatenate([prompt, answer]).astype(np.int64)
    return Sample(ids, np.arange(len(ids)) >= len(prompt))


def examples_of(data: TokenStore | Indexable, seed: int | None = None) -> Examples:
    """The data's answers. Give a seed for training data, and none for held-out data."""
    if not isinstance(data, TokenStore):
        return Items(data)
    return Blocks(data, seed) if data.kind == "text" else Chats(data)


def subset(examples: Examples, max_tokens: int | None) -> np.ndarray:
    """The same examples every time, drawn from all over the data, and at least one."""
    if max_tokens is None or examples.sizes.sum() <= max_tokens:
        return np.arange(len(examples))
    drawn = np.random.RandomState(0).permutation(len(examples))
    count = np.searchsorted(np.cumsum(examples.sizes[drawn]), max_tokens, side="right")
    return np.sort(drawn[: max(1, int(count))])
