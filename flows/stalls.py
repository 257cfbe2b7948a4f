"""Notices training that stands still, and ends it, so that the flow's retry takes it up again."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ..tasks.workspace.attempt import last_attempt
from ..tasks.workspace.layout import Layout
from ..tasks.workspace.request import Request
from ..training.checkpoints.uploader import LAST_UPLOAD
from ..training.errors import FourneeError, TransientError
from ..training.locks import is_held
from ..training.planning.plan import Plan
from ..training.settings.experiment import Experiment
from ..training.units import duration
from .notices import send_notice

log = logging.getLogger(__name__)

_SHORTEST_SECONDS = 600
_TIMES_THE_FORECAST = 10
_SAVE_SECONDS = 120  # for a stage that can still hear the stop


@contextmanager
def watching_for_stall(request: Request, stage: str) -> Iterator[None]:
    """If training stalls, whatever its stage then ends with becomes TransientError."""
    layout, settings = request.layout, request.resolution.settings
    # A requeued Slurm job may wait for hours, and has a time limit anyway.
    if stage != "train" or settings.hardware.slurm:
        yield
        return
    ended, stalled, limit = threading.Event(), threading.Event(), _limit(layout, settings)
    message = f"The training of {layout.name} has stood still for {duration(limit)}."

    def watch() -> None:
        if not _await_stall(layout, limit, ended):
            return
        stalled.set()
        way_on = "It is being stopped, and goes on from its last checkpoint."
        log.warning("%s %s", message, way_on)
        send_notice(settings.finish.notify, f"{layout.name} has stalled", f"{message}\n{way_on}")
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
        if stalled.is_set():
            raise TransientError(message) from None
        raise
    finally:
        ended.set()
        watcher.join()  # or it might take the retry for the stage that stalled


def _limit(layout: Layout, settings: Experiment) -> float:
    if minutes := settings.finish.stall_minutes:
        return 60 * minutes
    plan = Plan.read(layout.plan)
    longest_pause = (
        plan.training_seconds / max(1, plan.steps)
        + plan.validation_seconds / max(1, plan.validations)
        + plan.saving_seconds / max(1, plan.saves)
        + plan.overhead_seconds
    )
    return max(_SHORTEST_SECONDS, _TIMES_THE_FORECAST * longest_pause)


def _await_stall(layout: Layout, limit: float, ended: threading.Event) -> bool:
    """Waits for GPUs, for other machines and for the bucket are no stalls."""
    stepping, seen, since = False, None, time.monotonic()
    while not ended.wait(min(5, limit / 10)):
        attempt = last_attempt(layout)
        progress = attempt.progress if attempt and attempt.ending is None else None
        stepping = bool(progress and (stepping or progress.unit == "steps"))
        uploading = any(map(is_held, layout.checkpoints.glob(f"*/{LAST_UPLOAD}")))
        if progress != seen or uploading or not stepping:
            seen, since = progress, time.monotonic()
        elif time.monotonic() - since > limit:
            return True
    return False


def _stage_processes(layout: Layout) -> Iterator[psutil.Process]:
    """Those of ours that have the stage's lock. Its ranks and its stand-in die with them."""
    lock = str(layout.lock("stage").resolve())
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(file.path == lock for file in process.open_files()):
                yield process
