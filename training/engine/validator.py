"""When a run measures its held-out loss, on how much data, and which step was the best."""

import math
import time
from collections.abc import Callable

from torch import nn

from ..recipe import validation_tokens
from ..records import Event, ValidationRecord
from ..settings.interval import Interval
from .preferences import Preferences
from .recorder import Recorder
from .validation import subset

Score = Callable[[nn.Module], float]
"""Chooses the best step in place of the loss. Higher is better."""


class Validator:
    def __init__(
        self, recorder: Recorder, every: Interval, total_steps: int, score: Score | None = None
    ) -> None:
        engine, settings = recorder.engine, recorder.engine.settings
        self.engine, self.state, self.recorder, self.every = engine, recorder.state, recorder, every
        self.active = bool(engine.held_out) and every != Interval()
        mean_size = engine.examples.mean_size
        self.tokens = validation_tokens(
            settings.validation, settings.recipe, total_steps, mean_size
        )
        self._score, self._validated_at = score, time.monotonic()

    def due(self) -> bool:
        return self.every.due(self.state.step, time.monotonic() - self._validated_at)

    def validate(self) -> ValidationRecord:
        record = self.measure(self.tokens)
        self.recorder.record(record)
        self._validated_at = time.monotonic()
        return record

    def measure(self, most_tokens: int) -> ValidationRecord:
        held_out, began = self.engine.held_out, time.perf_counter()
        assert held_out is not None
        indices = subset(held_out, min(self.tokens, most_tokens))
        means = self.engine.validate(indices)
        figures = means.figures | self._scored()
        by_example = isinstance(held_out, Preferences)  # whose weight is no count of tokens
        seconds = time.perf_counter() - began
        return ValidationRecord(
            step=self.state.step,
            loss=means.loss,
            tokens=round(held_out.sizes[indices].sum() if by_example else means.weight),
            seconds=seconds,
            figures=figures,
        )

    def keep_if_best(self, record: ValidationRecord) -> bool:
        state = self.state
        to_beat = math.inf if state.best_loss is None else state.best_loss
        loss = -record.figures["metric"] if self._score else record.loss
        wins = loss <= to_beat if self._score else loss < to_beat  # scores often tie
        if is_best := self.engine.settings.recipe.export == "best" and wins:
            state.best_step, state.best_loss = record.step, loss
        return is_best

    def _scored(self) -> dict[str, float]:
        if not self._score:
            return {}
        engine = self.engine
        with engine.precision.autocast():  # on every device, so that none times out waiting
            return {"metric": engine.world.follow(self._score(engine.model))}

    def report_at_pause(self) -> None:
        """Kept out of the history's validations, which choose the best step and the rate."""
        step = self.state.step
        message = f"Step {step}: validation loss {self.measure(self.tokens).loss:.4f}."
        self.recorder.record(Event(step=step, kind="paused", message=message, level="info"))
