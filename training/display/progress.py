"""Progress with an ETA: a live line on a terminal, and an occasional line in a log."""

import logging
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from ..disk.stored import StoredRecord
from .units import duration

log = logging.getLogger(__name__)

_DRAW_SECONDS = 0.5
_LOG_SECONDS = 15.0
_RATE_WINDOW = 120  # updates in the throughput's moving window
ERASE_LINE = "\r\x1b[K"


class ProgressSnapshot(StoredRecord):
    """The state of a progress bar, as `fournee status` and the stall detector read it."""

    label: str
    done: float
    total: float | None
    unit: str
    note: str = ""
    seconds_left: float | None = None
    is_wait: bool = False

    def __str__(self) -> str:
        if self.is_wait:
            return self.label
        amount = f"{self.done:,.0f} {self.unit}"
        if self.total:
            share = min(1.0, self.done / self.total)
            amount = f"{self.done:,.0f}/{self.total:,.0f} {self.unit} ({share:.0%})"
        left = f"{duration(self.seconds_left)} left" if self.seconds_left else ""
        return f"{self.label}: " + ", ".join(part for part in (amount, left, self.note) if part)


listeners: list[Callable[[ProgressSnapshot | None], None]] = []
"""Called with all progress in this process, about twice a second."""


@contextmanager
def waiting_status(reason: str) -> Iterator[None]:
    """Report a wait for another process, so that it shows as a status and not as a stall."""
    _publish(ProgressSnapshot(label=reason, done=0, total=None, unit="", is_wait=True))
    try:
        yield
    finally:
        _publish(None)


def _publish(snapshot: ProgressSnapshot | None) -> None:
    for listener in listeners:
        listener(snapshot)


class Progress:
    """Counts work inside a `with` block. `done` is what an earlier process already finished."""

    def __init__(
        self, label: str, total: float | None, unit: str = "rows", done: float = 0
    ) -> None:
        self.label, self.total, self.unit, self.done = label, total, unit, done
        self.seconds_left: float | None = None
        """Overrides the ETA from recent throughput."""
        self._note = ""
        self._shown = os.environ.get("RANK", "0") == "0" and done != total
        self._live = self._shown and sys.stderr.isatty()
        self._logged_at = time.monotonic()
        self._samples = deque([(self._logged_at, done)], maxlen=_RATE_WINDOW)

    def __enter__(self) -> Self:
        self._show()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._show()
        self._draw("")
        if self._shown and failure is None:
            log.info("%s", self.snapshot().model_copy(update={"seconds_left": None}))

    def advance(self, n: float = 1, note: str = "") -> None:
        self.done += n
        self._note = note or self._note
        now = time.monotonic()
        if now - self._samples[-1][0] < _DRAW_SECONDS:
            return
        self._samples.append((now, self.done))
        if self._shown and now - self._logged_at >= _LOG_SECONDS and self.done != self.total:
            self._logged_at = now
            log.info("%s", self.snapshot(), extra={"drawn": self._live})
        self._show()

    def snapshot(self) -> ProgressSnapshot:
        (start, before), (end, after) = self._samples[0], self._samples[-1]
        left = self.seconds_left
        if left is None and self.total and after > before:
            left = max(0.0, self.total - self.done) * (end - start) / (after - before)
        return ProgressSnapshot(
            label=self.label,
            done=self.done,
            total=self.total,
            unit=self.unit,
            note=self._note,
            seconds_left=left,
        )

    def _show(self) -> None:
        if not self._shown:
            return
        snapshot = self.snapshot()
        self._draw(str(snapshot))
        _publish(snapshot)

    def _draw(self, line: str) -> None:
        if self._live:
            sys.stderr.write(ERASE_LINE + line[: shutil.get_terminal_size().columns - 1])
            sys.stderr.flush()
