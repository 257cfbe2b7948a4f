"""Records what happens in a run: in its history, in its journal, and for its callbacks."""

import logging
import math
import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..callbacks import Callback, RunView
from ..checkpoints.state import RunState
from ..distributed.world import World
from ..records import Event, Method, RunSummary, StepRecord, ValidationRecord
from ..system.memory import peak_memory
from .journal import Entry, add_to_history, append_to_journal, restart_journal

log = logging.getLogger(__name__)

_HOOKS = {StepRecord: "on_step_end", ValidationRecord: "on_validation", Event: "on_event"}


class Recorder:
    """Every process keeps the history. Only the main one writes the journal and calls callbacks."""

    def __init__(
        self,
        state: RunState,
        folder: Path,
        callbacks: Sequence[Callback],
        world: World,
        started: float | None = None,
    ) -> None:
        self._state, self._folder, self._world = state, folder, world
        self._started, self.earlier_seconds = started or time.monotonic(), 0.0
        self._callbacks = callbacks if world.is_main else []
        self._failed: set[tuple[int, str]] = set()

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self._started

    def record(self, *entries: Entry) -> None:
        for entry in entries:
            add_to_history(self._state.history, entry)
            if self._world.is_main:
                append_to_journal(self._folder, entry, self.seconds)
            self.notify(_HOOKS[type(entry)], entry)

    def restart_journal(self) -> None:
        self._world.barrier()  # every device has read the old one
        if self._world.is_main:
            restart_journal(self._folder, self._state.history, self.seconds)

    @contextmanager
    def training(self, view: RunView) -> Generator[None]:
        self.notify("on_train_start", view)
        try:
            yield
        finally:
            self._state.seconds = self.seconds
            self.notify("on_train_end", view)

    def checkpoint_written(self, step: int, folder: Path, held_bytes: int) -> None:
        self._state.peak_disk_bytes = max(self._state.peak_disk_bytes, held_bytes)
        self.notify("on_checkpoint", step, folder)

    def summary(self, method: Method, exported_step: int) -> RunSummary:
        """Every device must call this together. The caller adds the cost at today's price."""
        state, history, world = self._state, self._state.history, self._world
        training = sum(step.seconds for step in history.steps)
        tokens = sum(step.tokens for step in history.steps)
        flops = sum(step.flops for step in history.steps)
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

    def notify(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            try:
                getattr(callback, hook)(*arguments)
            except Exception:
                if (id(callback), hook) not in self._failed:
                    self._failed.add((id(callback), hook))
                    log.exception(
                        "%s.%s failed. Training continues.", type(callback).__name__, hook
                    )
