"""An objective turns the log-probabilities of a micro-batch's targets into a loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.store import Sample


class Scores(NamedTuple):
    """What the model made of one micro-batch. An example is never split between two."""

    examples: Sequence[Any]
    log_probs: Tensor  # fp32 [targets], sequence after sequence
    counts: list[int]  # the targets of each sequence
    survey: Mapping[str, float]  # the figures of the objective's survey, over the whole step

    def by_sequence(self) -> tuple[Tensor, ...]:
        return self.log_probs.split(self.counts)

    def sums(self) -> Tensor:
        return torch.stack([part.sum() for part in self.by_sequence()])


class Loss(NamedTuple):
    summed: Tensor  # over the micro-batch; the engine divides by the weight of the whole step
    figures: Mapping[str, Tensor] = {}  # each is reported as the mean of its elements over the step


class Objective(ABC):
    """Keep each example's loss independent of the others in its micro-batch. A step's loss is then
    the same however it is cut, and on any number of devices."""

    name = "custom"
    survey: "Objective | None" = None
    """Run over the whole step first, with no gradients, for what no micro-batch knows alone."""

    def sequences(self, example: Any) -> Sequence[Sample]:
        return [example] if isinstance(example, Sample) else example

    def weight(self, example: Any) -> float:
        """What the example adds to the step's divisor. By default, its targets."""
        return sum(int(sample.mask[1:].sum()) for sample in self.sequences(example))

    @abstractmethod
    def loss(self, scores: Scores) -> Loss: ...
