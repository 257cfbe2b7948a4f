"""One worker process of a distributed job, under our launcher or the user's torchrun."""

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
from ..stopping import stop_when_orphaned
from ..workspace.job import Job
from .exit_reports import ExitReport
from .spec import SPEC_VARIABLE, LaunchSpec

log = logging.getLogger(__name__)

LAUNCHER_VARIABLE = "FOURNEE_LAUNCHER_PID"

# gloo, NCCL and CUDA raise errors that only their text tells apart, and from a bug.
_WRONG_SETUP = re.compile(
    r"(?i)invalid ?(usage|argument)|Duplicate GPU|driver version|/dev/shm|out of memory"
)
_BROKEN_DEVICE = re.compile(r"ECC error|NVLink error|launch failure|busy or unavailable")
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Timed out waiting|Broken pipe")


def is_launched_rank() -> bool:
    """Whether one of our stages launched this process, and so has already run the checks."""
    return SPEC_VARIABLE in os.environ


def run_rank(job: Job, work: Callable[[Job], None]) -> None:
    """Run `work` on this rank, and write an exit report for the stage that launched it."""
    # torchrun gives each rank a session of its own, so a kill of its process group misses them.
    stop_when_orphaned(int(os.environ.get(LAUNCHER_VARIABLE, os.getppid())), signal.SIGKILL)
    if not is_launched_rank():
        work(job)
        return
    spec, rank = LaunchSpec.read(Path(os.environ[SPEC_VARIABLE])), os.environ["RANK"]
    report = spec.exit_reports / f"rank-{rank}.json"
    # A requeued job resumes from its own checkpoints, not from the one that it was started at.
    requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    threading.Thread(target=_heartbeat, args=(spec, report), daemon=True).start()
    try:
        work(replace(job, resume=None if requeued else spec.resume))
    except Stopped as stop:
        # Exit as a success, or torchrun would kill the first rank while it drains the mirror.
        ExitReport.of(stop).write(report)
    except FourneeError as error:
        ExitReport.of(error).write(report)
        raise SystemExit(1) from None
    except Exception as error:
        try:
            report_for(error, spec, rank).write(report)
        finally:
            os._exit(1)  # an orderly exit would wait for the other ranks once more
    else:
        ExitReport().write(report)


def report_for(error: Exception, spec: LaunchSpec, rank: str) -> ExitReport:
    """Keep the error's own message, and mark it retryable only where a retry can help."""
    from torch.distributed import DistError  # pyright: ignore[reportPrivateImportUsage]

    message = f"{type(error).__name__}: {' '.join(str(error).split())[:1000]}"
    if isinstance(error, RuntimeError) and not _WRONG_SETUP.search(message):
        if _BROKEN_DEVICE.search(message):
            return ExitReport.of(TransientError(f"The GPU of rank {rank} failed ({message})."))
        if isinstance(error, DistError) or _LOST_PEER.search(message):
            return ExitReport.secondary(
                f"Rank {rank} lost the others: one has died, or was silent for {spec.timeout}. "
                f"The error was {message}"
            )
    log.error("Rank %s failed.", rank, exc_info=error)
    return ExitReport.of(FourneeError(f"Rank {rank} failed with {message}"))


def _heartbeat(spec: LaunchSpec, report: Path) -> None:
    """End the job if the next rank freezes or its machine is cut off.

    A step's collectives time out by themselves, but those around a load, a save or an export need
    long timeouts. So each rank keeps touching a heartbeat file, and watches the next rank's.
    """
    rank = int(os.environ["RANK"])
    neighbour = (rank + 1) % (spec.nodes * spec.processes)
    ours, theirs = (report.with_name(f"heartbeat-{number}") for number in (rank, neighbour))
    last, changed_at = None, time.monotonic()  # our own clock: the machines' may differ
    while time.monotonic() - changed_at < spec.timeout_seconds:
        with suppress(OSError):
            ours.parent.mkdir(parents=True, exist_ok=True)
            ours.touch()
            beat = theirs.stat().st_mtime_ns
            if beat != last or report.with_name(f"rank-{neighbour}.json").exists():
                last, changed_at = beat, time.monotonic()
        time.sleep(spec.timeout_seconds / 20)
    silence = TransientError(f"Rank {neighbour} was silent for {spec.timeout}.")
    try:
        ExitReport.of(silence).write(report)
    finally:
        os._exit(1)
