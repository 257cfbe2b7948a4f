"""Detects a stage that makes no progress, and stops it, so that the flow's retry resumes it."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

import psutil

from ..tasks.workspace.bookkeeping.attempt import last_attempt
from ..tasks.workspace.layout import Layout
from ..tasks.workspace.request import RunRequest
from ..training.checkpoints.uploader import LAST_UPLOAD
from ..training.display.progress import ProgressSnapshot
from ..training.display.units import duration
from ..training.errors import FourneeError, KilledError
from ..training.planning.plan import Plan
from ..training.settings.experiment import Experiment
from ..training.system.locks import is_locked
from .notices import send_notice

log = logging.getLogger(__name__)

_MIN_SECONDS = 600
_FORECAST_FACTOR = 10
_BUSY_FACTOR = 6  # outside training, nothing forecasts the time from one count to the next
_SAVE_SECONDS = 120  # for a stage that can still hear the stop
_IDLE_CORES, _IDLE_BYTES_PER_SECOND = 0.05, 10_000  # well above what background threads use
_SLURM_JOBS = ("dry_run", "train", "evaluate", "generate", "export")


@contextmanager
def watching_for_stall(request: RunRequest, stage: str) -> Iterator[None]:
    """If the stage stalls, whatever it then ends with becomes KilledError."""
    layout, settings = request.layout, request.resolution.settings
    # A Slurm job may be queued for hours, and has a time limit anyway.
    if settings.hardware.slurm and stage in _SLURM_JOBS:
        yield
        return
    ended, limit = threading.Event(), _limit(layout, settings, stage)
    stalls: list[str] = []

    def watch() -> None:
        if not (seconds := _await_stall(layout, limit, ended)):
            return
        stalls.append(
            f"The {stage} stage of {layout.name} made no progress for {duration(seconds)}."
        )
        notice = f"{stalls[0]} It is being stopped, and resumes from what it has saved."
        log.warning("%s", notice)
        send_notice(settings.finish.notify, f"{layout.name} has stalled", notice)
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in _stage_processes(layout):
                with suppress(psutil.Error):
                    end(process)
            if ended.wait(min(limit, _SAVE_SECONDS)):
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except FourneeError:
        if stalls:
            raise KilledError(stalls[0]) from None
        raise
    finally:
        ended.set()
        watcher.join()  # or it might take the retry for the stage that stalled


def _limit(layout: Layout, settings: Experiment, stage: str) -> float:
    if minutes := settings.finish.stall_minutes:
        return 60 * minutes
    if stage != "train":
        return _MIN_SECONDS
    plan = Plan.read(layout.plan)
    longest_pause = (
        plan.training_seconds / max(1, plan.steps)
        + plan.validation_seconds / max(1, plan.validations)
        + plan.saving_seconds / max(1, plan.saves)
        + plan.overhead_seconds
    )
    return max(_MIN_SECONDS, _FORECAST_FACTOR * longest_pause)


@dataclass(frozen=True)
class Usage:
    """What some processes and their descendants have used so far."""

    cpu_seconds: float = 0.0
    io_bytes: int = 0

    @classmethod
    def of(cls, processes: list[psutil.Process]) -> Self:
        family, seconds, moved = set(processes), 0.0, 0
        for process in processes:
            with suppress(psutil.Error):
                family.update(process.children(recursive=True))
        for process in family:
            with suppress(psutil.Error):
                times = process.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
                if psutil.LINUX:
                    counters = process.io_counters()
                    moved += counters.read_chars + counters.write_chars
        return cls(seconds, moved)

    def is_work_since(self, earlier: Self, seconds: float) -> bool:
        """A process that has ended takes its counts with it, which is a sign of life too."""
        return (
            abs(self.cpu_seconds - earlier.cpu_seconds) > _IDLE_CORES * seconds
            or abs(self.io_bytes - earlier.io_bytes) > _IDLE_BYTES_PER_SECOND * seconds
        )


class StallDetector:
    """Much work reports no progress, such as loading or uploading a model, so usage counts too.

    It cannot be all, since a process that waits for a hung GPU keeps a core busy.
    """

    def __init__(self, limit: float, now: float) -> None:
        self._limit = limit
        self._progress: ProgressSnapshot | None = None
        self._usage = Usage()
        self._advanced_at = self._worked_at = now
        self._is_training = False

    def reset(self, now: float) -> None:
        self._advanced_at = self._worked_at = now

    def observe(
        self, stage: str, progress: ProgressSnapshot | None, usage: Usage, now: float
    ) -> bool:
        """Whether the stage has stalled."""
        if progress != self._progress:
            self._progress, self._usage = progress, usage
            self.reset(now)
        elif usage.is_work_since(self._usage, self._limit):
            self._usage, self._worked_at = usage, now
        self._is_training |= stage == "train" and bool(progress and progress.unit == "steps")
        if self._is_training:
            return self.seconds_stalled(now) > self._limit
        is_counting = bool(progress and progress.total and progress.done < progress.total)
        is_stuck = is_counting and self.seconds_stalled(now) > _BUSY_FACTOR * self._limit
        return is_stuck or now - self._worked_at > self._limit

    def seconds_stalled(self, now: float) -> float:
        return now - self._advanced_at


def _await_stall(layout: Layout, limit: float, ended: threading.Event) -> float | None:
    """For how long the stage has shown no progress. None if it has ended by itself."""
    detector = StallDetector(limit, time.monotonic())
    while not ended.wait(min(5, limit / 10)):
        attempt, processes = last_attempt(layout), list(_stage_processes(layout))
        now = time.monotonic()
        if not (attempt and processes) or _is_queueing(layout, attempt.progress):
            detector.reset(now)
        elif detector.observe(attempt.stage, attempt.progress, Usage.of(processes), now):
            return detector.seconds_stalled(now)
    return None


def _is_queueing(layout: Layout, progress: ProgressSnapshot | None) -> bool:
    """For GPUs, another run or other machines; or for the last upload, which has its own limits."""
    is_uploading = any(map(is_locked, layout.checkpoints.glob(f"*/{LAST_UPLOAD}")))
    return is_uploading or bool(progress and progress.is_wait)


def _stage_processes(layout: Layout) -> Iterator[psutil.Process]:
    """Those of ours that have the stage's lock. Its ranks and its proxy die with them."""
    lock = str(layout.lock("stage").resolve())
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(file.path == lock for file in process.open_files()):
                yield process
