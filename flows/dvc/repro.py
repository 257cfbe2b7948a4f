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
from typing import TYPE_CHECKING, Any, Self

import psutil

from fournee.training.network.telemetry import turn_telemetry_off
from fournee.training.system.locks import file_lock

from ...tasks.stopping import StopRequest, deferring_stop
from ...tasks.workspace.attempt import last_attempt
from ...tasks.workspace.layout import Layout
from ...tasks.workspace.outputs import link_adapter
from ...tasks.workspace.table import (
    FLOW_VARIABLE,
    OVERRIDES_VARIABLE,
    PREPARATIONS,
    RESUME_VARIABLE,
)
from ...training.errors import FourneeError, KilledError, Stopped, UserError
from .debris import clear_debris
from .project import record, stages_of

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._repo.close()

    def of(self, name: str, stages: Sequence[str]) -> list[str]:
        from dvc.exceptions import DvcException

        try:
            known = stages_of(self._repo, name)
        except (DvcException, OSError, ValueError):
            return list(stages)  # running them mends the fault, or explains it
        return [stage for stage in stages if _is_stale(known, f"{stage}@{name}")]


def _is_stale(known: Any, address: str) -> bool:
    from dvc.exceptions import DvcException

    try:
        stage = known[address]
        return stage.changed_stage() or any(file.status() for file in stage.deps + stage.outs)
    except (DvcException, KeyError, OSError, ValueError):
        return True


def reproduce(
    layout: Layout,
    stage: str,
    overrides: Sequence[str] = (),
    resume: Path | None = None,
    force: bool = False,
) -> bool:
    """Bring one stage up to date. Returns whether it had to run, and was not simply cached."""
    with file_lock(layout.lock("stage"), f"Waiting for an earlier stage of {layout.name} to end."):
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
    from dvc.repo import lock_repo
    from dvc.stage.exceptions import StageCmdFailedError

    waiting = False
    while not stop.requested:
        try:
            with open_repo(layout.root) as repo, lock_repo(repo):
                known = stages_of(repo, layout.name, as_before=stage not in PREPARATIONS)
                ran = known[f"{stage}@{layout.name}"].reproduce(force=force, run_env=variables)
                if ran:
                    record(ran)
            link_adapter(layout)  # the model may have come from the cache
            return
        except StageCmdFailedError:  # the stage's own ending
            raise
        except DvcException as error:
            if clear_debris(layout.root):
                continue
            if not isinstance(error, LockError):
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


def _explain(cause: BaseException | None, layout: Layout, stage: str) -> FourneeError:
    from dvc.stage.exceptions import StageCmdFailedError

    if not isinstance(cause, StageCmdFailedError):
        return UserError(f"DVC failed at the {stage} stage: {str(cause).strip().rstrip('.')}.")
    attempt = last_attempt(layout)
    if attempt and (failure := attempt.error()):
        return failure
    if "exited with -" in str(cause):  # a signal, before it could write a word or after its last
        return KilledError(f"The {stage} stage was killed.")
    return FourneeError(f"The {stage} stage failed: see its message above.")
