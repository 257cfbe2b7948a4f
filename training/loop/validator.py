"""When a run validates, on how much data, and which step was the best."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from ..algorithms.base import MeanLoss
from ..algorithms.on_policy import Rollouts
from ..batching.examples import Examples, Groups, Preferences, subset
from ..checkpoints.state import RunState
from ..records import Event, ValidationRecord
from ..sample import Group
from ..settings.interval import Interval
from .engine import Engine
from .rollouts import failures_in

log = logging.getLogger(__name__)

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
        loss = -record.figures["metric"] if self._score else record.loss
        wins = loss <= to_beat if self._score else loss < to_beat  # scores often tie
        if is_best := self.engine.setup.recipe.export == "best" and wins:
            state.best_step, state.best_loss = record.step, loss
        return is_best

    def report_at_pause(self) -> Event:
        """It is not one of the history's validations, which choose the best step and the lr."""
        step = self.state.step
        message = f"Step {step}: validation loss {self.measure(self.tokens).loss:.4f}."
        return Event(step=step, kind="paused", message=message, level="info")

    def _scored(self) -> dict[str, float]:
        if not self._score:
            return {}
        engine = self.engine
        with engine.precision.autocast():  # on every device, so that none times out waiting
            return {"metric": engine.world.broadcast(self._score(engine.model))}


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
