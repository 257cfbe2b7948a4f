"""The life of one process of a job, under our own launch or the user's torchrun."""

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

LAUNCHER_VARIABLE = "FOURNEE_LAUNCHER_PID"

# gloo raises plain RuntimeErrors, which only their text tells from a bug.
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Timed out waiting|Broken pipe")


def run_rank(job: Job, work: Callable[[Job], None]) -> None:
    """Do this rank's share, and tell the stage that launched it how that ended."""
    _die_with(int(os.environ.get(LAUNCHER_VARIABLE, os.getppid())))
    if SPEC_VARIABLE not in os.environ:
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
    except RuntimeError as error:
        if not _is_lost_peer(error):
            raise
        message = f"Rank {rank} lost the others: one has died, or was silent for {spec.timeout}."
        Ending.knock_on(message).write(report)
        os._exit(1)  # an orderly exit would wait for the lost rank once more
    else:
        Ending().write(report)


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


def _is_lost_peer(error: RuntimeError) -> bool:
    import torch.distributed as dist

    return isinstance(error, dist.DistError) or bool(_LOST_PEER.search(str(error)))


def _die_with(launcher: int) -> None:
    """torchrun gives each rank a session of its own, so a kill of its group misses them."""

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="launcher-watch", daemon=True).start()
