"""The callback that shows a run's progress, validations and events."""

import logging
import math

from ..callbacks import Callback, RunView
from ..display.progress import Progress
from ..records import Event, StepRecord, ValidationRecord
from .validator import LABEL_ACCURACY

log = logging.getLogger(__name__)

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class ProgressLogger(Callback):
    def __init__(self, label: str = "Training", until: int | None = None) -> None:
        self._label, self._until = label, until

    def on_train_start(self, run: RunView) -> None:
        self._run, done, total = run, len(run.history.steps), self._until or run.total_steps
        self._progress = Progress(self._label, total if done < total else None, "steps", done)
        self._progress.__enter__()

    def on_step_end(self, record: StepRecord) -> None:
        note = f"loss {record.loss:.4f}" if math.isfinite(record.loss) else "loss not finite"
        if "reward" in record.figures:  # the loss is then near 0 by construction
            note = f"reward {record.figures['reward']:.3f}"
        left = self._run.seconds_left
        self._progress.total = self._until or self._run.total_steps
        self._progress.seconds_left = left and max(0.0, left - record.seconds)
        self._progress.advance(record.step - self._progress.done, note)

    def on_validation(self, record: ValidationRecord) -> None:
        what = "reward" if "reward" in record.figures else "loss"
        value = record.figures.get(what, record.loss)
        accuracy = record.figures.get(LABEL_ACCURACY)
        more = "" if accuracy is None else f", accuracy {accuracy:.3f}"
        log.info("Step %d: validation %s %.4f%s.", record.step, what, value, more)

    def on_event(self, event: Event) -> None:
        if event.kind == "resized" and event.level == "info":
            return  # only the first is logged, as the progress line shows the length
        log.log(_LEVELS[event.level], "%s", event.message)

    def on_train_end(self, run: RunView) -> None:
        self._progress.__exit__(None)
