"""The callback that logs a run to its trackers."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

from ..callbacks import Callback, RunView
from ..disk.stored import Record
from ..errors import UserError
from ..records import Event, StepRecord, ValidationRecord
from ..settings.experiment import Experiment
from ..settings.private import without_private
from ..settings.tracking import TrackingSettings
from .channel import Channel
from .clients import TRACKERS
from .messages import Alert, CheckpointSaved, Destination, EvaluationScores, Point
from .metrics import Thresholds, summarise, validation_values

log = logging.getLogger(__name__)


def trackers(
    settings: Experiment, name: str, fingerprint: str, tokenizer: Any, folder: Path
) -> list[Callback]:
    """`folder` takes what the dashboards keep beside the workspace, such as offline runs."""
    destinations = _destinations(settings, name, fingerprint, folder)
    wanted = destinations or settings.tracking.alerts
    return [Tracking(settings, tokenizer, destinations)] if wanted else []


@contextmanager
def sending_scores(
    settings: Experiment, name: str, fingerprint: str, folder: Path, scores: EvaluationScores
) -> Iterator[None]:
    """Add a finished run's held-out scores to its dashboards, while the block does other work."""
    destinations = _destinations(settings, name, fingerprint, folder) if scores.values else []
    with ExitStack() as channels:
        for destination in destinations:
            channels.enter_context(closing(Channel(destination))).send(scores)
        yield


def _destinations(
    settings: Experiment, name: str, fingerprint: str, folder: Path
) -> list[Destination]:
    return [
        Destination(
            service=service,
            tracking=settings.tracking,
            experiment=name,
            fingerprint=fingerprint,
            config=without_private(settings.model_dump(mode="json")),
            folder=folder.absolute() / "tracking",
        )
        for service in services(settings.tracking)
    ]


def services(tracking: TrackingSettings) -> list[str]:
    """The trackers that are switched on. Each is named after its package and its extra."""
    chosen = [name for name in TRACKERS if getattr(tracking, name) not in (False, "off")]
    for name in chosen:
        if find_spec(name) is None:
            raise UserError(f"tracking.{name} needs the extra: pip install 'fournee[{name}]'.")
    return chosen


class Tracking(Callback):
    """Gathers each step's values into one point, which is sent as the next step starts."""

    def __init__(
        self, settings: Experiment, tokenizer: Any, destinations: list[Destination]
    ) -> None:
        self._settings = settings
        self._tracking = settings.tracking
        self._tokenizer = tokenizer
        self._destinations = destinations
        self._thresholds = Thresholds(settings.tracking.alerts)
        self._channels: list[Channel] = []
        self._recent: list[StepRecord] = []
        self._point: Point | None = None

    def on_train_start(self, run: RunView) -> None:
        self._run = run
        self._started = time.monotonic() - run.earlier_seconds
        self._channels = [Channel(destination) for destination in self._destinations]
        self._answers = bool(self._tracking.prompts)
        if self._answers and run.method.placement.sharded:
            log.warning("tracking.prompts get no answers: no device holds the whole model.")
            self._answers = False
        self._backfill(run)

    def on_step_start(self, step: int) -> None:
        self._send_point()

    def on_step_end(self, record: StepRecord) -> None:
        self._log_step(record, time.monotonic() - self._started)
        if self._tracking.histograms and record.step % self._tracking.histograms == 0:
            from .probes import histograms

            self._log(record.step, histograms=histograms(self._run.model))

    def on_validation(self, record: ValidationRecord) -> None:
        self._log(record.step, validation_values(record))
        if self._answers:
            from .probes import answers

            self._log(
                record.step, answers=answers(self._run.model, self._tokenizer, self._settings)
            )

    def on_checkpoint(self, step: int, folder: Path) -> None:
        if self._tracking.artifacts:
            self._send(CheckpointSaved(step=step, folder=folder.absolute()))

    def on_event(self, event: Event) -> None:
        title = event.kind.replace("_", " ")
        self._send(Alert(step=event.step, title=title, text=event.message, level=event.level))

    def on_train_end(self, run: RunView) -> None:
        self._send_point()
        for channel in self._channels:
            channel.close()

    def _backfill(self, run: RunView) -> None:
        """Send the run so far: the dry run's steps, and any that a kill left unlogged."""
        steps = run.history.steps
        validations = {record.step: validation_values(record) for record in run.history.validations}
        spent = list(accumulate(step.seconds for step in steps))
        if 0 in validations:
            self._log(0, validations[0])
        for record, seconds in zip(steps, spent, strict=True):
            self._log_step(record, run.earlier_seconds * seconds / (spent[-1] or 1))
            if record.step in validations:
                self._log(record.step, validations[record.step])
        for event in run.history.events:
            self.on_event(event)

    def _log_step(self, record: StepRecord, seconds: float) -> None:
        while self._recent and self._recent[-1].step >= record.step:  # after a rollback
            self._recent.pop()
        self._recent.append(record)
        if record.step % self._tracking.every and record.step not in (1, self._run.total_steps):
            return
        values = summarise(self._recent, self._run.method.peak_flops)
        if self._settings.cost.per_hour:
            values["dollars"] = self._settings.cost.dollars(seconds)
        self._log(record.step, values)
        self._recent = []

    def _log(self, step: int, values: dict[str, float] | None = None, **more: Any) -> None:
        if self._point is None or self._point.step != step:
            self._send_point()
        point = self._point or Point(step=step)
        self._point = point.model_copy(update={"values": point.values | (values or {}), **more})
        for alert in self._thresholds.check(step, values or {}):
            log.warning("Alert, %s: %s", alert.title, alert.text)
            self._send(alert)

    def _send_point(self) -> None:
        if self._point is not None:
            self._send(self._point)
            self._point = None

    def _send(self, message: Record) -> None:
        for channel in self._channels:
            channel.send(message)
