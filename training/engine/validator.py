"""When a run measures its held-out loss, on how much data, and which step was the best."""

import math
import time

from ..recipe import validation_tokens
from ..records import Event, ValidationRecord
from ..settings.interval import Interval
from .preferences import Preferences
from .recorder import Recorder
from .validation import subset


class Validator:
    def __init__(self, recorder: Recorder, every: Interval, total_steps: int) -> None:
        engine, settings = recorder.engine, recorder.engine.settings
        self.engine, self.state, self.recorder, self.every = engine, recorder.state, recorder, every
        self.active = bool(engine.held_out) and every != Interval()
        mean_size = engine.examples.mean_size
        self.tokens = validation_tokens(
            settings.validation, settings.recipe, total_steps, mean_size
        )
        self._validated_at = time.monotonic()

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
        by_example = isinstance(held_out, Preferences)  # whose weight is no count of tokens
        seconds = time.perf_counter() - began
        return ValidationRecord(
            step=self.state.step,
            loss=means.loss,
            tokens=round(held_out.sizes[indices].sum() if by_example else means.weight),
            seconds=seconds,
            figures=means.figures,
        )

    def keep_if_best(self, record: ValidationRecord) -> bool:
        state = self.state
        to_beat = math.inf if state.best_loss is None else state.best_loss
        if is_best := self.engine.settings.recipe.export == "best" and record.loss < to_beat:
            state.best_step, state.best_loss = record.step, record.loss
        return is_best

    def report_at_pause(self) -> None:
        """Kept out of the history's validations, which choose the best step and the rate."""
        step = self.state.step
        message = f"Step {step}: validation loss {self.measure(self.tokens).loss:.4f}."
        self.recorder.record(Event(step=step, kind="paused", message=message, level="info"))
