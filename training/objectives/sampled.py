"""What the objectives that learn from the model's own answers share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from ..data.store import Sample
from ..recipe import Recipe
from .protocol import Objective


@dataclass(frozen=True)
class Group:
    """Answers to one prompt. They share a micro-batch, where the prompt is computed once."""

    prompt: list[int]
    answers: list[list[int]]  # the ids as they were sampled, with the stop token
    advantages: list[float]
    weight: float  # what each answer adds to the step's divisor

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(map(len, self.answers))

    def samples(self) -> list[Sample]:
        joined = (np.array(self.prompt + answer) for answer in self.answers)
        return [Sample(ids, np.arange(len(ids)) >= len(self.prompt)) for ids in joined]

    def parts(self, tokens: int) -> list["Group"]:
        """Halved until each part has no more than this, or is a single answer."""
        count = len(self.answers)
        if count == 1 or self.size <= tokens:
            return [self]
        halves = (
            replace(self, answers=self.answers[half], advantages=self.advantages[half])
            for half in (slice(count // 2), slice(count // 2, None))
        )
        return [part for half in halves for part in half.parts(tokens)]


class GuidedObjective(Objective):
    """Sees whole rows of logits, beside those of a frozen model if it `needs_guide`."""

    needs_guide: bool

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def sequences(self, example: Any) -> Sequence[Sample]:
        return example.samples() if isinstance(example, Group) else super().sequences(example)

    def weight(self, example: Any) -> float:
        if isinstance(example, Group):
            return example.weight * len(example.answers)
        return super().weight(example)

    @abstractmethod
    def score(self, log_chances: Tensor, guide: Tensor | None, targets: Tensor) -> Tensor:
        """For a chunk of targets, what `loss` gets as their `log_probs`. Both models' rows are
        log-probabilities over the whole vocabulary."""
