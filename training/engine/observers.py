"""Passes each moment of a run to its callbacks, none of which can stop it."""

import logging
import math
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from runpy import run_path
from typing import Any

from ..callbacks import Callback, RunView
from ..errors import UserError
from ..progress import Progress
from ..records import Event, StepRecord, ValidationRecord

log = logging.getLogger(__name__)

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class Observers:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = list(callbacks)
        self._failed: set[tuple[int, str]] = set()

    def tell(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            try:
                getattr(callback, hook)(*arguments)
            except Exception:
                if (id(callback), hook) not in self._failed:
                    self._failed.add((id(callback), hook))
                    log.exception("%s.%s failed. Training goes on.", type(callback).__name__, hook)


class Narrator(Callback):
    """Shows progress, validations and events."""

    def __init__(self, label: str = "Training", until: int | None = None) -> None:
        self._label, self._until = label, until

    def on_train_start(self, run: RunView) -> None:
        done, total = len(run.history.steps), self._until or run.total_steps
        self._progress = Progress(self._label, total if done < total else None, "steps", done)
        self._progress.__enter__()

    def on_step_end(self, record: StepRecord) -> None:
        note = f"loss {record.loss:.4f}" if math.isfinite(record.loss) else "loss not finite"
        self._progress.advance(record.step - self._progress.done, note)

    def on_validation(self, record: ValidationRecord) -> None:
        log.info("Step %d: validation loss %.4f.", record.step, record.loss)

    def on_event(self, event: Event) -> None:
        log.log(_LEVELS[event.level], "%s", event.message)

    def on_train_end(self, run: RunView) -> None:
        self._progress.__exit__(None)


def named_callback(name: str) -> Callback:
    """An instance of the class named as `module:Class` or `file.py:Class`."""
    source, _, attribute = name.rpartition(":")
    try:
        in_file = Path(source).suffix == ".py"
        callback = (run_path(source) if in_file else vars(import_module(source)))[attribute]()
    except Exception as error:
        raise UserError(
            f"train.callbacks: {name} cannot be made ({type(error).__name__}: {error}). Name a "
            "class that takes no arguments, as module:Class or file.py:Class."
        ) from error
    if not isinstance(callback, Callback):
        raise UserError(f"train.callbacks: {name} must be a subclass of fournee.training.Callback.")
    return callback
