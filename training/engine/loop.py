"""The training loop."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from ..callbacks import RunView
from ..checkpoints.state import RunState
from ..errors import Paused, Stopped
from ..memory import peak_memory
from ..order import Order
from ..recipe import order_of, validation_tokens
from ..records import Event, RunSummary, StepRecord, ValidationRecord
from ..settings.interval import Interval
from . import guard
from .assembly import Engine
from .cutting import Limits
from .ledger import Ledger
from .loader import StepBatch
from .schedule import batch_should_double, rate_factor
from .stepper import Gradients
from .validation import subset, summed_loss

StopCheck = Callable[[StepRecord, float], Stopped | None]
"""Given the last step and the run's seconds so far: the reason to save and stop, if any."""

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 1000


class Run:
    def __init__(self, engine: Engine, ledger: Ledger, total_steps: int) -> None:
        self.engine, self.ledger, self.total_steps = engine, ledger, total_steps
        self.settings, self.recipe = engine.settings, engine.settings.recipe
        steps_per_pass = len(engine.examples) / self.recipe.batch_size
        self.validating, self.saving = (
            Interval.parse(section.every, steps_per_pass, total_steps)
            for section in (self.settings.validation, self.settings.checkpoint)
        )
        self.validates = bool(engine.held_out) and self.validating != Interval()
        self._validated_at = self._saved_at = time.monotonic()

    def train(
        self,
        *,
        until: int | None = None,
        resume: Path | None = None,
        should_stop: StopCheck = lambda record, seconds: None,
    ) -> None:
        """Go on from the last checkpoint to the end, or to step `until`, which is not saved."""
        ledger = self.ledger
        news = ledger.resume(resume)
        view = self._view()
        ledger.observers.tell("on_train_start", view)
        try:
            ledger.record(*news)
            if self.validates and not self.state.history.validations:
                self.validate()
            while self.state.step < (until or self.total_steps):
                record = self._step(self.state.step + 1)
                if self._has_diverged():
                    ledger.roll_back()
                    continue
                stop = (
                    should_stop(record, ledger.seconds) if record.step < self.total_steps else None
                )
                self._validate_and_save(stop)
        finally:
            try:
                ledger.finish_saving()
            finally:
                self.state.seconds = ledger.seconds
                ledger.observers.tell("on_train_end", view)

    def _step(self, step: int) -> StepRecord:
        engine, state, order = self.engine, self.state, self.order
        passes_before, passes = order.passes_until(step - 1), order.passes_until(step)
        for number in range(math.ceil(passes_before), math.ceil(passes)):
            self.ledger.observers.tell("on_pass_start", number + 1)
        self.ledger.observers.tell("on_step_start", step)

        began, self._waited = time.perf_counter(), 0.0
        factor = rate_factor(self.recipe, step, self.total_steps, state.history.validations)
        skipped = step in state.skipped
        batch, gradients = _NOTHING if skipped else self._gradients(step)
        if gradients.finite:
            engine.update(gradients, factor)
        record = StepRecord(
            step=step,
            passes=passes,
            loss=gradients.loss,
            lr=engine.optimizers.rate(factor),
            grad_norm=gradients.norm,
            applied=gradients.finite,
            samples=batch.samples,
            tokens=batch.tokens,
            flops=gradients.flops,
            seconds=time.perf_counter() - began,
            wait_seconds=self._waited,
            memory_bytes=peak_memory(engine.world.device),
        )

        if not skipped:
            bad = guard.is_bad(record, state, self.settings.repair)
            state.bad_steps = state.bad_steps + 1 if bad else 0
        state.step = step
        self.ledger.record(record)
        if not (skipped or gradients.finite):
            message = f"Step {step} is not finite (loss {record.loss:.4g}), so it was not applied."
            self.ledger.record(Event(step=step, kind="non_finite", message=message))
        self._grow_batch()
        for number in range(math.floor(passes_before), math.floor(passes)):
            self.ledger.observers.tell("on_pass_end", number + 1)
        return record

    def _validate_and_save(self, stop: Stopped | None) -> None:
        step, now, world = self.state.step, time.monotonic(), self.engine.world
        last = step == self.total_steps
        # Clocks and signals differ between devices, so whatever one of them wants is done by all.
        validate, save, stopping = world.max(
            [
                last or self.validating.due(step, now - self._validated_at),
                self.saving.due(step, now - self._saved_at) and not self.state.bad_steps,
                stop is not None,
            ]
        )
        is_best = bool(validate and self.validates) and self._is_best(self.validate())
        # The last step's weights are saved for an export that may be cut short, unless told not to.
        essential = self.saving != Interval() if last else is_best or bool(stopping)
        if save or essential:
            self.ledger.save(essential)
            self._saved_at = time.monotonic()
        if stopping:
            reason = next(reason for reason in world.gather(stop) if reason)
            if isinstance(reason, Paused) and self.validates and not validate:
                # Kept out of the history's validations, which choose the best step and the rate.
                message = f"Step {step}: validation loss {self.measure_validation().loss:.4f}."
                self.ledger.record(Event(step=step, kind="paused", message=message, level="info"))
            raise reason

    def validate(self) -> ValidationRecord:
        record = self.measure_validation()
        self.ledger.record(record)
        self._validated_at = time.monotonic()
        return record

    def measure_validation(self, most_tokens: int | None = None) -> ValidationRecord:
        engine, held_out, began = self.engine, self.engine.held_out, time.perf_counter()
        assert held_out is not None
        mean_size = float(engine.examples.sizes.mean())
        cap = validation_tokens(self.settings.validation, self.recipe, self.total_steps, mean_size)
        indices = subset(held_out, min(cap, most_tokens or cap))
        limits = engine.fitting.limits.model_copy(update={"passes": 1})
        nats = summed_loss(
            engine.objective, held_out, indices, limits, engine.precision, engine.world
        )
        engine.parallel.rest()
        tokens = int(held_out.weights[indices].sum())
        seconds = time.perf_counter() - began
        return ValidationRecord(
            step=self.state.step, loss=nats / tokens, tokens=tokens, seconds=seconds
        )

    def summary(self, exported_step: int, seconds: float) -> RunSummary:
        """Every device must call this together. The cost is left to the caller."""
        state, history, method = self.state, self.state.history, self.engine.method
        training = sum(step.seconds for step in history.steps)
        tokens = sum(step.tokens for step in history.steps)
        flops = sum(step.flops for step in history.steps)
        memory = max(
            peak_memory(self.engine.world.device), *(s.memory_bytes for s in history.steps)
        )
        losses = [step.loss for step in history.steps if step.applied]
        validated = [v.loss for v in history.validations if v.step and math.isfinite(v.loss)]
        return RunSummary(
            seconds=seconds,
            peak_memory_bytes=int(self.engine.world.max([memory])[0]),
            disk_bytes=state.peak_disk_bytes,
            dollars=0.0,
            steps=state.step,
            tokens_per_second=tokens / training,
            mfu=flops / training / method.peak_flops if method.peak_flops else None,
            tokens=tokens,
            passes=history.steps[-1].passes,
            training_seconds=training,
            validation_seconds=sum(validation.seconds for validation in history.validations),
            saving_seconds=state.saving_seconds,
            exported_step=exported_step,
            final_loss=losses[-1],
            best_validation_loss=min(validated, default=None),
            method=method,
        )

    @property
    def state(self) -> RunState:
        return self.ledger.state

    @property
    def order(self) -> Order:
        return order_of(self.recipe, len(self.engine.examples)).doubled_after(self.state.doublings)

    def _gradients(self, step: int) -> tuple[StepBatch, Gradients]:
        """In fp16, an overflow only means that the loss scale is too high: the step is redone."""
        state, scaling = self.state, self.engine.precision.name == "fp16"
        scale = (state.loss_scale or _FIRST_LOSS_SCALE) if scaling else 1.0

        def fetch(limits: Limits) -> StepBatch:
            began = time.perf_counter()
            batch = self.engine.loader.step(step, self.total_steps, self.order, limits)
            self._waited += time.perf_counter() - began
            return batch

        while True:
            batch, gradients = self.engine.gradients(step, fetch, scale, self.ledger.record)
            if gradients.finite or scale <= 1 or not math.isfinite(gradients.loss):
                break
            scale /= 4
        if scaling and gradients.finite:
            state.loss_scale = scale * (2 if step % _STEPS_TO_DOUBLE_SCALE == 0 else 1)
        return batch, gradients

    def _has_diverged(self) -> bool:
        state = self.state
        if state.step == self.total_steps and not any(step.applied for step in state.history.steps):
            raise guard.divergence(state, "no step at all could be applied")
        return state.bad_steps >= self.settings.repair.patience

    def _is_best(self, validation: ValidationRecord) -> bool:
        state = self.state
        to_beat = math.inf if state.best_loss is None else state.best_loss
        if self.recipe.export == "last" or not validation.loss < to_beat:
            return False
        state.best_step, state.best_loss = validation.step, validation.loss
        return True

    def _grow_batch(self) -> None:
        growth, state = self.recipe.growth, self.state
        if growth and self.order.batch_size_at(state.step + 1) < growth.max_batch_size:
            last_doubled = max(state.doublings, default=0)
            if batch_should_double(growth, state.history.steps, last_doubled):
                state.doublings.append(state.step)

    def _view(self) -> RunView:
        engine, ledger = self.engine, self.ledger
        history = self.state.history
        return RunView(engine.model, engine.method, self.total_steps, history, ledger.seconds)


_NOTHING = StepBatch([], 0, 0, 0), Gradients(math.nan, math.nan, 0.0, 1.0)
