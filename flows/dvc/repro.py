"""DVC, in this process: a subprocess for each stage would cost seconds of imports each time."""

import json
import logging
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil

from ...tasks.stopping import StopRequest, deferring_stop
from ...tasks.workspace.attempt import last_attempt
from ...tasks.workspace.layout import Layout
from ...tasks.workspace.table import FLOW_VARIABLE, OVERRIDES_VARIABLE, RESUME_VARIABLE
from ...training.errors import FourneeError, Stopped, TransientError, UserError
from ...training.locks import holding
from ...training.telemetry import turn_telemetry_off
from .debris import clear_debris

if TYPE_CHECKING:
    from dvc.repo import Repo

log = logging.getLogger(__name__)


def open_repo(root: Path) -> "Repo":
    turn_telemetry_off()
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    try:
        # Git has no part in running a stage, and a workspace may have been copied out of it.
        return Repo(str(root), config={"core": {"no_scm": True}}, _wait_for_lock=True)
    except DvcException as error:
        raise UserError(f"DVC cannot open this workspace: {error}") from None


class Staleness:
    """Asks DVC what it would run. It takes no lock, so it answers during a run too."""

    def __init__(self, root: Path) -> None:
        self._repo = open_repo(root)
        from dvc.dvcfile import ProjectFile

        self._pipeline = ProjectFile(self._repo, str(root / "dvc.yaml"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._repo.close()

    def of(self, name: str, stages: Sequence[str]) -> list[str]:
        return [stage for stage in stages if self._is_stale(f"{stage}@{name}")]

    def _is_stale(self, address: str) -> bool:
        from dvc.exceptions import DvcException

        try:
            stage = self._pipeline.stages[address]
            return stage.changed_stage() or any(file.status() for file in stage.deps + stage.outs)
        except (DvcException, KeyError, OSError, ValueError):
            return True  # running it mends the fault, or explains it


def reproduce(
    layout: Layout,
    stage: str,
    overrides: Sequence[str] = (),
    resume: Path | None = None,
    force: bool = False,
) -> bool:
    """Bring one stage up to date. Returns whether it had to run, and was not simply cached."""
    with holding(layout.lock("stage"), f"Waiting for an earlier stage of {layout.name} to end."):
        layout.attempt.unlink(missing_ok=True)
    variables = {
        "FOURNEE_PYTHON": sys.executable,
        FLOW_VARIABLE: str(os.getpid()),
        OVERRIDES_VARIABLE: json.dumps(list(overrides)),
        RESUME_VARIABLE: str(resume or ""),
    }
    # DVC waits for the stage in a thread, which leaves this one free to pass signals on.
    with deferring_stop() as stop, ThreadPoolExecutor(1) as thread:
        call = thread.submit(_call_dvc, layout, stage, variables, force, stop)
        told = False
        while not wait([call], timeout=0.1).done:
            told = told or (stop.requested and _tell_stage(stage, layout.name))
    if call.exception() is None:
        stop.raise_if_requested()
        return layout.attempt.exists()
    failure = _explain(call.exception(), layout, stage)
    if not isinstance(failure, Stopped):
        stop.raise_if_requested()
    raise failure from None


def _call_dvc(
    layout: Layout, stage: str, variables: dict[str, str], force: bool, stop: StopRequest
) -> None:
    from dvc.exceptions import DvcException
    from dvc.lock import LockError
    from dvc.repo.reproduce import reproduce as dvc_reproduce
    from dvc.stage.exceptions import StageCmdFailedError

    waiting = False
    while not stop.requested:
        try:
            with open_repo(layout.root) as repo:
                target = f"{layout.root / 'dvc.yaml'}:{stage}@{layout.name}"
                dvc_reproduce(repo, target, single_item=True, force=force, run_env=variables)
            return
        except DvcException as error:
            if isinstance(error.__cause__, StageCmdFailedError):  # the stage's own ending
                raise
            if clear_debris(layout.root):
                continue
            if not isinstance(error.__cause__ or error, LockError):
                raise
        if not waiting:
            log.info("Waiting for another DVC command that uses the files of %s.", layout.name)
        waiting = True
        time.sleep(1)


def _tell_stage(stage: str, name: str) -> bool:
    """Ask the stage to save and stop. Returns whether it was there to be asked."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.cmdline()[-2:] == [stage, name]:
                child.terminate()
                return True
    return False


def _explain(error: BaseException | None, layout: Layout, stage: str) -> FourneeError:
    from dvc.exceptions import ReproductionError
    from dvc.stage.exceptions import StageCmdFailedError

    cause = error.__cause__ if isinstance(error, ReproductionError) else error
    if not isinstance(cause, StageCmdFailedError):
        return UserError(f"DVC failed at the {stage} stage: {str(cause).strip().rstrip('.')}.")
    attempt = last_attempt(layout)
    if attempt and (failure := attempt.error()):
        return failure
    if "exited with -" in str(cause):  # a signal, before it could write a word or after its last
        return TransientError(f"The {stage} stage was killed.")
    return FourneeError(f"The {stage} stage failed: see its message above.")
