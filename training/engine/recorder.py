"""Takes down what happens in a run: in its history, in its journal, and for its callbacks."""

import logging
import math
import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..callbacks import Callback, RunView
from ..checkpoints.state import RunState
from ..order import SampleOrder
from ..records import Event, RunSummary, StepRecord, ValidationRecord
from ..system.memory import peak_memory
from .assembly import Engine
from .journal import Entry, add_to_history, append_to_journal, restart_journal
from .loader import StepBatch
from .pace import Pace
from .stepper import Gradients

log = logging.getLogger(__name__)

_HOOKS = {StepRecord: "on_step_end", ValidationRecord: "on_validation", Event: "on_event"}


class Work(NamedTuple):
    batch: StepBatch
    gradients: Gradients
    wait_seconds: float


_NO_WORK = Work(StepBatch([], 0, 0), Gradients(math.nan, math.nan, 0.0, 1.0), 0.0)


class Recorder:
    """Every device keeps the history. Only the leader writes the journal and tells callbacks."""

    def __init__(
        self, engine: Engine, state: RunState, folder: Path, callbacks: Sequence[Callback]
    ) -> None:
        self.engine, self.state, self.folder = engine, state, folder
        self.started, self.earlier_seconds = time.monotonic(), 0.0
        self._callbacks = callbacks if engine.world.leads else []
        self._failed: set[tuple[int, str]] = set()

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.started

    def record(self, *entries: Entry) -> None:
        for entry in entries:
            add_to_history(self.state.history, entry)
            if self.engine.world.leads:
                append_to_journal(self.folder, entry, self.seconds)
            self._tell(_HOOKS[type(entry)], entry)

    def restart_journal(self) -> None:
        self.engine.world.follow()  # every device has read the old one
        if self.engine.world.leads:
            restart_journal(self.folder, self.state.history, self.seconds)

    @contextmanager
    def training(self, pace: Pace) -> Generator[None]:
        engine, history = self.engine, self.state.history
        view = RunView(engine.model, engine.method, pace.total_steps, history, self.seconds)
        self._view, self._pace = view, pace
        self._tell("on_train_start", view)
        try:
            yield
        finally:
            self.state.seconds = self.seconds
            self._tell("on_train_end", view)

    def begin_step(self, step: int, order: SampleOrder) -> None:
        self._step, self._passes = step, (order.passes_until(step - 1), order.passes_until(step))
        for number in range(*map(math.ceil, self._passes)):
            self._tell("on_pass_start", number + 1)
        self._view.total_steps = self._pace.total_steps
        self._view.seconds_left = self._pace.seconds_left()
        self._tell("on_step_start", step)
        self._began = time.perf_counter()

    def end_step(self, rate_factor: float, work: Work | None) -> None:
        """A step that is skipped after a rollback has no `work`."""
        step, (batch, gradients, waited) = self._step, work or _NO_WORK
        record = StepRecord(
            step=step,
            passes=self._passes[1],
            loss=gradients.loss,
            lr=self.engine.optimizers.rate(rate_factor),
            grad_norm=gradients.norm,
            applied=gradients.finite,
            samples=batch.samples,
            tokens=batch.tokens,
            flops=gradients.flops,
            seconds=time.perf_counter() - self._began,
            wait_seconds=waited,
            memory_bytes=peak_memory(self.engine.world.device),
            figures={**batch.figures, **gradients.figures},
            answers=list(batch.answers),
        )
        self.record(record)
        if work and not gradients.finite:
            message = f"Step {step} is not finite (loss {record.loss:.4g}), so it was not applied."
            self.record(Event(step=step, kind="non_finite", message=message))
        for number in range(*map(math.floor, self._passes)):
            self._tell("on_pass_end", number + 1)

    def checkpoint_written(self, step: int, folder: Path, held_bytes: int) -> None:
        self.state.peak_disk_bytes = max(self.state.peak_disk_bytes, held_bytes)
        self._tell("on_checkpoint", step, folder)

    def summary(self, exported_step: int) -> RunSummary:
        """Every device must call this together. The caller adds the cost at today's price."""
        state, history, method = self.state, self.state.history, self.engine.method
        training = sum(step.seconds for step in history.steps)
        tokens = sum(step.tokens for step in history.steps)
        flops = sum(step.flops for step in history.steps)
        world = self.engine.world
        memory = max(peak_memory(world.device), *(step.memory_bytes for step in history.steps))
        losses = [step.loss for step in history.steps if step.applied]
        validated = [v.loss for v in history.validations if v.step and math.isfinite(v.loss)]
        return RunSummary(
            seconds=self.seconds,
            peak_memory_bytes=int(world.max([memory])[0]),
            disk_bytes=state.peak_disk_bytes,
            dollars=state.surcharge,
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

    def _tell(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            try:
                getattr(callback, hook)(*arguments)
            except Exception:
                if (id(callback), hook) not in self._failed:
                    self._failed.add((id(callback), hook))
                    log.exception("%s.%s failed. Training goes on.", type(callback).__name__, hook)
