"""What a language model trains on: samples, and the examples that hold several of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One sequence of tokens. It unpacks as `ids, mask`."""

    ids: np.ndarray
    """Negative at the positions of an image (see images/processor.py)."""
    mask: np.ndarray
    """True where the token is a target. Nothing predicts the first token, so mask[0] is ignored."""
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Arrays by token, such as advantages. A loss gets their entries at the targets."""
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Other keyword arguments of the model. A micro-batch joins them along their first axis."""

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.ids, self.mask))

    @property
    def target_count(self) -> int:
        return int(self.mask[1:].sum())

    @property
    def has_images(self) -> bool:
        return bool(self.ids.min(initial=0) < 0)

    def without_images(self) -> Sample:
        """Its text, for trials that cut and shuffle tokens."""
        is_text = self.ids >= 0
        return Sample(self.ids[is_text], self.mask[is_text]) if self.has_images else self

    def at_targets(self, by_token: np.ndarray) -> np.ndarray:
        return by_token[1:][self.mask[1:]]

    def with_values(self, **values: float | np.ndarray) -> Sample:
        """Each value is an array by token, or one number for all targets."""
        by_token = {name: self.mask * value for name, value in values.items()}
        return replace(self, values={**self.values, **by_token})


@dataclass(frozen=True)
class Preference:
    """A chosen answer and a rejected one; or a labelled answer and another prompt's answer."""

    index: int  # in its data set
    samples: tuple[Sample, Sample]
    good: bool  # whether the first is; a pair's always is
    reference: np.ndarray  # each one's summed log-probability under the starting model
    good_targets: float  # the targets of good answers, per example of its step


@dataclass(frozen=True)
class Group:
    """Answers to one prompt. In one micro-batch, the prompt is computed once."""

    samples: Sequence[Sample]
    weight: float | None = None  # what each adds to the step's divisor; by default its targets

    @property
    def size(self) -> int:
        """Its tokens, with the prompt counted once."""
        first, *others = self.samples
        return len(first.ids) + sum(sample.target_count for sample in others)

    def split(self, tokens: int) -> list[Group]:
        """Halved until each part has at most so many tokens, or is a single answer."""
        middle = len(self.samples) // 2
        if not middle or self.size <= tokens:
            return [self]
        halves = self.samples[:middle], self.samples[middle:]
        return [part for half in halves for part in Group(half, self.weight).split(tokens)]
