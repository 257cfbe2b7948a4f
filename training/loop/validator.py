"""When a run validates, on how much data, and which step was the best."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..algorithms.base import Loss, MeanLoss, Objective, Scores
from ..algorithms.on_policy import Rollouts
from ..batching.examples import Examples, Groups, Preferences, subset
from ..checkpoints.state import RunState
from ..records import Event, ValidationRecord
from ..sample import Group
from ..settings.interval import Interval
from .engine import Engine
from .rollouts import failures_in

log = logging.getLogger(__name__)

LABEL_ACCURACY = "label_accuracy"

Score = Callable[[nn.Module], float]
"""Chooses the best step in place of the loss. Higher is better."""


class Validator:
    def __init__(
        self, engine: Engine, state: RunState, every: Interval, score: Score | None = None
    ) -> None:
        self.engine, self.state, self.every = engine, state, every
        self.active = bool(engine.setup.held_out) and every != Interval()
        self.tokens = engine.setup.validation_tokens(engine.total_steps)
        self._score, self._validated_at = score, time.monotonic()

    def due(self) -> bool:
        return self.every.due(self.state.step, time.monotonic() - self._validated_at)

    def validate(self) -> ValidationRecord:
        record = self.measure(self.tokens)
        self._validated_at = time.monotonic()
        return record

    def measure(self, max_tokens: int) -> ValidationRecord:
        setup, began = self.engine.setup, time.perf_counter()
        examples = setup.held_out
        assert examples is not None
        indices = subset(examples, min(self.tokens, max_tokens))
        if setup.is_classifier:
            with self.engine.forward_only() as forward:
                mean = forward.mean_loss(examples, indices, algorithm=_LossAndAccuracy())
        else:
            mean = setup.algorithm.validate(_HeldOut(self.engine, examples, indices))
        figures = mean.figures | self._scored()
        by_example = isinstance(examples, Preferences)  # whose weight is not a count of tokens
        return ValidationRecord(
            step=self.state.step,
            loss=mean.loss,
            tokens=round(examples.sizes[indices].sum() if by_example else mean.weight),
            seconds=time.perf_counter() - began,
            figures=figures,
        )

    def keep_if_best(self, record: ValidationRecord) -> bool:
        state = self.state
        to_beat = math.inf if state.best_loss is None else state.best_loss
        if self._score:
            loss = -record.figures["metric"]
            wins = loss <= to_beat  # scores often tie
        elif self.engine.setup.is_classifier:
            # Its loss rises with overconfidence, which calibration undoes, and a few rows decide
            # it. So the later step, whose lr has decayed further, wins unless it is clearly worse.
            accuracy = record.figures[LABEL_ACCURACY]
            loss = min(-accuracy, to_beat)
            wins = math.isfinite(record.loss) and accuracy >= -loss - self._noise(-loss)
        else:
            loss, wins = record.loss, record.loss < to_beat
        if is_best := self.engine.setup.recipe.export == "best" and wins:
            state.best_step, state.best_loss = record.step, loss
        return is_best

    def report_at_pause(self) -> Event:
        """It is not one of the history's validations, which choose the best step and the lr."""
        step = self.state.step
        message = f"Step {step}: validation loss {self.measure(self.tokens).loss:.4f}."
        return Event(step=step, kind="paused", message=message, level="info")

    def _noise(self, accuracy: float) -> float:
        """One row, and one standard error by Laplace's rule, which is never 0."""
        assert self.engine.setup.held_out is not None
        rows = len(subset(self.engine.setup.held_out, self.tokens))
        share = (accuracy * rows + 1) / (rows + 2)
        return 1 / rows + math.sqrt(share * (1 - share) / rows)

    def _scored(self) -> dict[str, float]:
        if not self._score:
            return {}
        engine = self.engine
        with engine.precision.autocast():  # on every device, so that none times out waiting
            return {"metric": engine.world.broadcast(self._score(engine.model))}


class _LossAndAccuracy(Objective):
    """The cross-entropy, and whether greedy decoding would write each answer."""

    needs_distributions = True

    def per_token(self, log_probs: Tensor, ref_log_probs: Tensor | None, targets: Tensor) -> Tensor:
        own = log_probs.gather(-1, targets[:, None])[:, 0]
        return torch.stack([own, (log_probs.argmax(-1) == targets).float()], -1)

    def loss(self, scores: Scores) -> Loss:
        is_right = torch.stack([part[:, 1].min() for part in scores.by_sequence()])
        return Loss(-scores.log_probs[:, 0].sum(), {LABEL_ACCURACY: is_right})


@dataclass(frozen=True)
class _HeldOut:
    """What `Algorithm.validate` is given."""

    engine: Engine
    examples: Examples
    indices: np.ndarray

    def mean_loss(self, groups: Sequence[Group] | None = None) -> MeanLoss:
        with self.engine.forward_only() as forward:
            if groups is None:
                return forward.mean_loss(self.examples, self.indices)
            examples = Groups([group for group in groups if group.samples], forward.limits.tokens)
            return forward.mean_loss(examples, np.arange(len(examples)))

    def rollouts(self, temperature: float) -> Rollouts:
        assert self.engine.sampler
        rollouts = self.engine.sampler.sample(self.examples, self.indices, 0, 1, temperature)
        if (failures := failures_in(rollouts)) and self.engine.world.is_main:
            log.warning("Validation leaves out %d answer(s). %s", len(failures), failures[0])
        return rollouts
