"""What an objective adds to a plan on paper: sampled answers, a teacher, a reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..records import Inference
from .bill import InferenceWork
from .memory_estimate import ANSWERS_AT_ONCE, cache_bytes
from .placement import Workload


@dataclass(frozen=True)
class ObjectiveCost:
    """For examples of `given` tokens, on `gpus` GPUs. Every sampled answer runs to its limit."""

    work: Workload
    given: float
    gpus: int
    kv_cache_limit: float  # bytes on each GPU

    @property
    def length(self) -> float:
        """Of one sequence in a micro-batch."""
        return self.given + self._new_tokens

    @property
    def group_size(self) -> int:
        return self.work.train.sampling.group_size or 1

    @property
    def trained_tokens(self) -> float:
        """For one example. The answers to a prompt share it."""
        return self.given + self.group_size * self._new_tokens

    def step_seconds(self, examples: int, speed: Inference) -> float:
        """The time apart from the forward and backward passes. `speed` is one GPU's."""
        passes = bool(self.work.train.algorithm.prepass) + self._frozen_passes
        reading = InferenceWork(round(passes * examples * self.trained_tokens / self.gpus))
        return reading.seconds(speed) + self._sampling(examples, self.group_size).seconds(speed)

    def validation_seconds(self, examples: float, speed: Inference) -> float:
        """Rewards score a held-out answer as it is written. Other objectives read it."""
        passes = self.work.train.algorithm.validation_passes * (1 + self._frozen_passes)
        reading = passes * examples * self.length / self.gpus * speed.read_seconds
        return reading + self._sampling(examples, 1).seconds(speed)

    def reference_seconds(self, examples: int, speed: Inference) -> float:
        passes = self.work.train.algorithm.reference_passes
        return passes * examples * self.given / self.gpus * speed.read_seconds

    def assumptions(self, speed: Inference) -> Iterator[str]:
        if self._new_tokens:
            yield (
                f"Every answer runs to its limit of {self._new_tokens:,} tokens. A GPU decodes "
                f"{self._at_once:,} at once, and waits {1000 * speed.step_seconds:g} ms for each "
                "token on top of the arithmetic."
            )
        if self.work.train.rewards:
            yield "The time that rewards take is not counted."
        if teacher := self.work.teacher:
            yield f"Each GPU holds the whole teacher, of {teacher.parameters:,} parameters."

    @property
    def _new_tokens(self) -> int:
        train = self.work.train
        return train.sampling.max_new_tokens if train.samples_answers else 0

    @property
    def _frozen_passes(self) -> float:
        """A frozen model's forward pass, in those of the model that is trained."""
        if teacher := self.work.teacher:
            return teacher.matrix_parameters / self.work.shape.matrix_parameters
        return float(self.work.train.algorithm.holds_reference)

    @property
    def _at_once(self) -> int:
        tokens = self.trained_tokens / self.group_size  # a group stores its prompt once
        fitting = int(self.kv_cache_limit / cache_bytes(self.work.shape, itemsize=2) / tokens)
        return max(1, min(ANSWERS_AT_ONCE["cuda"], fitting))

    def _sampling(self, prompts: float, each: int) -> InferenceWork:
        """The busiest GPU's share."""
        if not self._new_tokens:
            return InferenceWork()
        own = math.ceil(prompts / self.gpus)
        rounds = math.ceil(own * each / self._at_once)
        return InferenceWork(
            round(own * self.given), own * each * self._new_tokens, rounds * self._new_tokens
        )
