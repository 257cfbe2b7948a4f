"""An experiment's runs in the store: one for each set of settings that gives other weights."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ....training.disk.files import write_atomically
from ....training.disk.stored import StoredRecord
from ..layout import Layout
from ..resolved import RunRecord, last_resolved, write_if_changed

RECORD, SETTINGS, COMPLETION = "run.json", "settings.json", "completion.json"


class Completion(StoredRecord):
    number: int  # the K of NAME@K; the first run to finish has 1
    finished: datetime


@dataclass(frozen=True)
class StoredRun:
    experiment: Layout
    record: RunRecord

    @property
    def folder(self) -> Path:
        return self.experiment.runs / self.record.fingerprint

    @property
    def checkpoints(self) -> Path:
        return self.experiment.checkpoints / self.record.fingerprint

    @property
    def summary(self) -> Path:
        return self.folder / "train" / self.experiment.summary.name

    @property
    def completion(self) -> Completion | None:
        """None until it has finished training, or been restored, on this machine."""
        with suppress(FileNotFoundError, ValueError):
            return Completion.read(self.folder / COMPLETION)
        return None

    def complete(self) -> None:
        """Give it the next number, once the store has its train result."""
        if self.summary.exists() and not self.completion:
            numbers = (
                one.number for run in stored_runs(self.experiment) if (one := run.completion)
            )
            finished = datetime.fromtimestamp(self.summary.stat().st_mtime, UTC)
            completion = Completion(number=1 + max(numbers, default=0), finished=finished)
            completion.write(self.folder / COMPLETION)


def stored_runs(layout: Layout) -> list[StoredRun]:
    """The most recently used comes first."""
    runs = []
    for path in sorted(layout.runs.glob(f"*/{RECORD}"), key=lambda path: -path.stat().st_mtime_ns):
        with suppress(ValueError):
            runs.append(StoredRun(layout, RunRecord.read(path)))
    return runs


def begun_runs(layout: Layout) -> list[RunRecord]:
    """With the current one, which is all that a new clone knows of."""
    resolved = last_resolved(layout)
    current = [resolved.run] if resolved and resolved.run.data else []
    return [*current, *(run.record for run in stored_runs(layout))]


def add_run(layout: Layout, record: RunRecord) -> None:
    """Record a run that began elsewhere, unless it is known."""
    if not (path := layout.runs / record.fingerprint / RECORD).exists():
        record.write(path)


def record_current_run(layout: Layout) -> None:
    """Bring the store's record of the current run up to date, if that has begun."""
    if not ((resolved := last_resolved(layout)) and resolved.run.data):
        return
    run, settings = StoredRun(layout, resolved.run), layout.settings.read_bytes()
    if not (copy := run.folder / SETTINGS).exists() or copy.read_bytes() != settings:
        write_atomically(copy, settings)
    write_if_changed(run.record, run.folder / RECORD)
    os.utime(run.folder / RECORD)
    run.complete()
