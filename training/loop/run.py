"""The training loop."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from ..batching.loader import StepBatch
from ..batching.order import SampleOrder, order_of
from ..callbacks import Callback, RunView
from ..checkpoints.origin import Origin
from ..checkpoints.state import RunState
from ..errors import Paused, Stopped
from ..optim.schedule import batch_should_double, lr_factor
from ..records import Event, RunSummary, StepRecord
from ..settings.interval import Interval
from ..system.memory import peak_memory
from . import spikes
from .budget import Budget, Forecast, RunLength
from .checkpointer import Checkpointer
from .engine import Engine, Gradients
from .recorder import Recorder
from .validator import Score, Validator

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 1000
_SKIPPED = Gradients(StepBatch([], 0, 0), loss=math.nan, norm=math.nan)

StopCheck = Callable[["Run"], Stopped | None]
"""Called after each step but the last. It returns the reason to save and stop, if any."""


class Run:
    """Every device goes through the same loop, with the same state. Hold the lock of `folder`.

    `score` chooses the best step in place of the loss. `rebuild` gives the starting model again,
    for a rollback to before the first checkpoint. `started`, by time.monotonic(), lets the time
    that loading took count too.
    """

    def __init__(
        self,
        engine: Engine,
        folder: Path,
        origin: Origin,
        callbacks: Sequence[Callback],
        *,
        score: Score | None = None,
        rebuild: Callable[[], nn.Module] | None = None,
        forecast: Forecast | None = None,
        budget: Budget | None = None,
        started: float | None = None,
    ) -> None:
        setup, steps = engine.setup, engine.total_steps
        self.engine, self.folder = engine, folder
        self.state = state = RunState(origin=origin.facts, trainable=origin.trainable)
        steps_per_epoch = len(setup.examples) / setup.recipe.batch_size
        validating, saving = (
            Interval.parse(section.every, steps_per_epoch, steps)
            for section in (setup.settings.validation, setup.settings.checkpoint)
        )
        self.length = RunLength(state, steps, setup.recipe.start, forecast, budget)
        self.recorder = Recorder(state, folder, callbacks, engine.world, started)
        self.validator = Validator(engine, state, validating, score)
        self.checkpointer = Checkpointer(
            engine, state, folder, saving, origin, self.recorder, rebuild
        )

    @property
    def total_steps(self) -> int:
        return self.length.total_steps

    @property
    def order(self) -> SampleOrder:
        setup = self.engine.setup
        order = order_of(setup.recipe, len(setup.examples))
        return replace(order, by_image=setup.examples.by_image).doubled_after(self.state.doublings)

    def complete(
        self, should_stop: StopCheck = lambda run: None, resume: Path | None = None
    ) -> RunSummary:
        """Train to the end. The model is left with its best weights, in evaluation mode."""
        sampler = self.engine.sampler
        self.train(lambda run: (sampler and sampler.stop) or should_stop(run), resume=resume)
        summary = self.recorder.summary(self.engine.method, self.checkpointer.restore_best())
        self.engine.module.eval().zero_grad()
        return summary

    def train(
        self, should_stop: StopCheck, *, until: int | None = None, resume: Path | None = None
    ) -> None:
        """From the last checkpoint to the end, or to step `until`, which is not saved."""
        engine, state, recorder = self.engine, self.state, self.recorder
        events = self.checkpointer.resume(resume)
        self.length.reprice(recorder.earlier_seconds)
        view = RunView(
            engine.model, engine.method, self.total_steps, state.history, recorder.seconds
        )
        with recorder.training(view), self.checkpointer.saving():
            recorder.record(*events)
            if self.validator.active and not state.history.validations:
                recorder.record(self.validator.validate())
            while state.step < (until or self.total_steps):
                self._keep_to_budget()
                view.total_steps, view.seconds_left = self.total_steps, self.length.seconds_left()
                self._step(state.step + 1)
                if spikes.has_diverged(state, engine.setup.settings.repair, self.total_steps):
                    self.checkpointer.roll_back()
                else:
                    last = state.step == self.total_steps
                    self._validate_and_save(last, None if last else should_stop(self))

    def _step(self, step: int) -> None:
        engine, state, recipe, order = self.engine, self.state, self.engine.setup.recipe, self.order
        epochs = order.epochs_until(step - 1), order.epochs_until(step)
        for epoch in range(*map(math.ceil, epochs)):
            self.recorder.notify("on_pass_start", epoch + 1)
        self.recorder.notify("on_step_start", step)

        began, skipped = time.perf_counter(), step in state.skipped
        position = self.length.position(step)
        factor = lr_factor(recipe, position, self.length.planned, state.history.validations)
        gradients = _SKIPPED if skipped else self._gradients(step, order)
        if gradients.finite:
            engine.update(gradients, factor)
        self.recorder.record(self._record_of(step, epochs[1], factor, gradients, began))

        if not (skipped or gradients.finite):
            message = (
                f"Step {step} is not finite (loss {gradients.loss:.4g}), so it was not applied."
            )
            self.recorder.record(Event(step=step, kind="non_finite", message=message))
        for epoch in range(*map(math.floor, epochs)):
            self.recorder.notify("on_pass_end", epoch + 1)
        if not skipped:
            spikes.count_bad_step(state, engine.setup.settings.repair)
        state.step = step
        if batch_should_double(recipe.growth, state, order.batch_size_at(step + 1)):
            state.doublings.append(step)

    def _gradients(self, step: int, order: SampleOrder) -> Gradients:
        """In fp16, an overflow only means that the loss scale is too high: the step is redone."""
        engine, state, on_event = self.engine, self.state, self.recorder.record
        prepare = engine.draw(step, engine.total_steps, order, on_event)
        scaling = engine.precision.name == "fp16"
        scale = (state.loss_scale or _FIRST_LOSS_SCALE) if scaling else 1.0
        while True:
            gradients = engine.gradients(step, prepare, on_event, scale)
            if scaling and gradients.finite:
                state.loss_scale = scale * (2 if step % _STEPS_TO_DOUBLE_SCALE == 0 else 1)
            if gradients.finite or scale <= 1 or not math.isfinite(gradients.loss):
                return gradients
            scale /= 4

    def _record_of(
        self, step: int, epochs: float, factor: float, gradients: Gradients, began: float
    ) -> StepRecord:
        batch = gradients.batch
        return StepRecord(
            step=step,
            passes=epochs,
            loss=gradients.loss,
            lr=self.engine.optimizers.lr(factor),
            grad_norm=gradients.norm,
            applied=gradients.finite,
            samples=batch.samples,
            tokens=batch.tokens,
            flops=gradients.flops,
            seconds=time.perf_counter() - began,
            wait_seconds=gradients.wait_seconds,
            memory_bytes=peak_memory(self.engine.world.device),
            figures={**batch.figures, **gradients.figures},
            answers=list(batch.answers),
        )

    def _keep_to_budget(self) -> None:
        length, world = self.length, self.engine.world
        if length.budget and (resize := world.broadcast(length.refit(self.recorder.seconds))):
            self.recorder.record(length.resize(resize))

    def _validate_and_save(self, last: bool, stop: Stopped | None) -> None:
        world, validator, checkpointer = self.engine.world, self.validator, self.checkpointer
        # Clocks and signals differ between devices, so whatever one of them wants is done by all.
        wanted = [last or validator.due(), checkpointer.due(), stop is not None]
        validate, save, stopping = map(bool, world.max(wanted))
        is_best = False
        if validate and validator.active:
            self.recorder.record(record := validator.validate())
            is_best = validator.keep_if_best(record)
        # The last step's weights are saved for an export that may be cut short, unless told not to.
        essential = checkpointer.active if last else is_best or stopping
        if save or essential:
            checkpointer.save(essential)
        if stopping:
            reason = next(reason for reason in world.gather(stop) if reason)
            if isinstance(reason, Paused) and validator.active and not validate:
                self.recorder.record(validator.report_at_pause())
            raise reason
