"""The time that a run has been paid for, and the cap on it.

A checkpoint knows only the time of the steps that it holds. This record also has the steps that a
kill lost, the other stages, and the waits between them.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ....training.disk.stored import StoredRecord
from ....training.display.units import money
from ....training.errors import CapReached, Stopped
from ....training.planning.plan import Plan
from ....training.settings.experiment import Experiment
from ..job import Job
from ..layout import Layout
from ..resolved import fingerprint
from ..table import FLOW_VARIABLE, STAGES, stages_until

_TICK_SECONDS = 5.0


class Spending(StoredRecord):
    seconds: dict[str, float] = {}  # by stage, over all its attempts

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def read_spending(layout: Layout) -> Spending:
    """That of the present settings: a change that gives other weights starts a new run."""
    try:
        return Spending.read(_record(layout))
    except FileNotFoundError:
        return Spending()


@contextmanager
def metering(layout: Layout, stage: str, settings: Experiment) -> Iterator[None]:
    """Add the block's time to the record as it passes, so that a kill hides none of it."""
    if stage not in STAGES or settings.hardware.slurm:  # nobody pays for a wait in Slurm's queue
        yield
        return
    path, earlier, started = _record(layout), read_spending(layout).seconds, time.monotonic()
    ended = threading.Event()

    def tick() -> None:
        seconds = earlier.get(stage, 0.0) + time.monotonic() - started
        with suppress(OSError):  # a full disk is for the stage itself to report
            Spending(seconds=earlier | {stage: seconds}).write(path)

    def keep_ticking() -> None:
        while not ended.wait(_TICK_SECONDS):
            tick()

    meter = threading.Thread(target=keep_ticking, daemon=True)
    meter.start()
    try:
        yield
    finally:
        ended.set()
        meter.join()
        tick()


@contextmanager
def billing(job: Job, stage: str) -> Iterator[None]:
    """For a stage's own process. A flow keeps the meter itself, as it also sees the waits."""
    with ExitStack() as stack:
        if "RANK" not in os.environ:
            # The meter starts first, so that a run which the cap stops is recorded as at the cap.
            if FLOW_VARIABLE not in os.environ:
                stack.enter_context(metering(job.layout, stage, job.settings))
            stack.enter_context(_within_cap(job.layout, stage, job.settings))
        yield


@contextmanager
def _within_cap(layout: Layout, stage: str, settings: Experiment) -> Iterator[None]:
    """Stop this process as a signal would, once the run has cost `cost.cap`.

    The stages before training are let through: the dry run refuses with the whole bill in hand.
    """
    cost = settings.cost
    if not cost.cap or stage in stages_until("dry_run") or settings.hardware.slurm:
        yield
        return
    left = cost.cap / cost.dollars(1) - read_spending(layout).total
    if stage == "train":  # it ends its step, and saves
        plan = Plan.read(layout.plan)
        left -= plan.training_seconds / plan.steps + plan.saving_seconds / max(1, plan.saves)
    reached = CapReached(
        f"The run reached cost.cap ({money(cost.cap)}) in the {stage} stage. Its checkpoints and "
        "finished stages are kept. Raise it to resume."
    )
    if left <= 0:
        raise reached
    deadline = time.monotonic() + left
    timer = threading.Timer(
        min(left, threading.TIMEOUT_MAX), os.kill, (os.getpid(), signal.SIGTERM)
    )
    try:
        timer.start()
        yield
    except Stopped:
        if time.monotonic() >= deadline:
            raise reached from None
        raise
    finally:
        timer.cancel()


def _record(layout: Layout) -> Path:
    return layout.runs / fingerprint(layout) / "spent.json"
