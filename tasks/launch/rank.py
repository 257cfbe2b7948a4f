"""The life of one process of a job, under our own launch or the user's torchrun."""

import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...training.errors import FourneeError, Stopped, TransientError
from ..workspace.job import Job
from .endings import Ending
from .spec import SPEC_VARIABLE, LaunchSpec

log = logging.getLogger(__name__)

LAUNCHER_VARIABLE = "FOURNEE_LAUNCHER_PID"

# gloo, NCCL and CUDA raise errors that only their text tells apart, and from a bug.
_WRONG_SETUP = re.compile(
    r"(?i)invalid ?(usage|argument)|Duplicate GPU|driver version|/dev/shm|out of memory"
)
_BROKEN_DEVICE = re.compile(r"ECC error|NVLink error|launch failure|busy or unavailable")
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Timed out waiting|Broken pipe")


def is_rank() -> bool:
    """Whether a stage of ours started this process. That stage has made the checks already."""
    return SPEC_VARIABLE in os.environ


def run_rank(job: Job, work: Callable[[Job], None]) -> None:
    """Do this rank's share, and tell the stage that launched it how that ended."""
    _die_with(int(os.environ.get(LAUNCHER_VARIABLE, os.getppid())))
    if not is_rank():
        work(job)
        return
    spec, rank = LaunchSpec.read(Path(os.environ[SPEC_VARIABLE])), os.environ["RANK"]
    report = spec.endings / f"rank-{rank}.json"
    # A requeued job goes on from its own checkpoints, not from the one that it was started at.
    requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    threading.Thread(target=_watch_neighbour, args=(spec, report), daemon=True).start()
    try:
        work(replace(job, resume=None if requeued else spec.resume))
    except Stopped as stop:
        # Exit as a success, or torchrun would kill the first rank while it drains the mirror.
        Ending.of(stop).write(report)
    except FourneeError as error:
        Ending.of(error).write(report)
        raise SystemExit(1) from None
    except Exception as error:
        try:
            ending_after(error, spec, rank).write(report)
        finally:
            os._exit(1)  # an orderly exit would wait for the other ranks once more
    else:
        Ending().write(report)


def ending_after(error: Exception, spec: LaunchSpec, rank: str) -> Ending:
    """Keeps the error's own words, and asks for a retry only where one can help."""
    from torch.distributed import DistError  # pyright: ignore[reportPrivateImportUsage]

    said = f"{type(error).__name__}: {' '.join(str(error).split())[:1000]}"
    if isinstance(error, RuntimeError) and not _WRONG_SETUP.search(said):
        if _BROKEN_DEVICE.search(said):
            return Ending.of(TransientError(f"The GPU of rank {rank} failed ({said})."))
        if isinstance(error, DistError) or _LOST_PEER.search(said):
            return Ending.knock_on(
                f"Rank {rank} lost the others: one has died, or was silent for {spec.timeout}. "
                f"It met {said}"
            )
    log.error("Rank %s failed.", rank, exc_info=error)
    return Ending.of(FourneeError(f"Rank {rank} failed with {said}"))


def _watch_neighbour(spec: LaunchSpec, report: Path) -> None:
    """End the job if the next rank freezes or its machine is cut off.

    A step's collectives time out by themselves, but those around a load, a save or an export have
    to be patient. So each rank keeps touching a file, and watches that of the next.
    """
    rank = int(os.environ["RANK"])
    neighbour = (rank + 1) % (spec.nodes * spec.processes)
    ours, theirs = (report.with_name(f"pulse-{number}") for number in (rank, neighbour))
    last, changed_at = None, time.monotonic()  # our own clock: the machines' may differ
    while time.monotonic() - changed_at < spec.timeout_seconds:
        with suppress(OSError):
            ours.parent.mkdir(parents=True, exist_ok=True)
            ours.touch()
            pulse = theirs.stat().st_mtime_ns
            if pulse != last or report.with_name(f"rank-{neighbour}.json").exists():
                last, changed_at = pulse, time.monotonic()
        time.sleep(spec.timeout_seconds / 20)
    try:
        Ending.of(TransientError(f"Rank {neighbour} was silent for {spec.timeout}.")).write(report)
    finally:
        os._exit(1)


def _die_with(launcher: int) -> None:
    """torchrun gives each rank a session of its own, so a kill of its group misses them."""

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="launcher-watch", daemon=True).start()
