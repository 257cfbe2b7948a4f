"""Runs an experiment's stages in order. Prefect only wraps this, and tests call it as it is."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..tasks.runs.reuse import reuse_result
from ..tasks.runs.storage import try_upload
from ..tasks.stages import origin
from ..tasks.stages.settings import prepare, switch_to
from ..tasks.stopping import deferring_stop, stopping_at_once
from ..tasks.workspace.bookkeeping.attempt import last_attempt
from ..tasks.workspace.bookkeeping.spending import metering
from ..tasks.workspace.layout import Layout
from ..tasks.workspace.request import RunRequest, find_checkpoint, read_request, recorded
from ..tasks.workspace.results.outputs import Outputs, link_adapter
from ..tasks.workspace.root import enter_workspace
from ..tasks.workspace.table import FLOW_VARIABLE, RESUME_VARIABLE, stages_until
from ..training.errors import FourneeError, KilledError, Stopped
from ..training.network.retries import stage_waits, with_retries
from ..training.system.locks import file_lock
from .finish import finishing, is_interruption, register_run
from .stalls import watching_for_stall

log = logging.getLogger(__name__)

Execute = Callable[[Layout, str, Path | None], None]
"""Runs one stage, given the checkpoint to resume from, and raises what ended it early."""
Supervise = Callable[[Layout, str, Callable[[], bool]], bool]
"""Calls a stage's work and returns its answer, which is False if the result was reused."""


@dataclass(frozen=True)
class Launch:
    request: RunRequest
    stages: Sequence[str]
    """From the first stage or, with everything up to train done, from a later one."""
    resume: Path | None = None


@contextmanager
def launching(
    name: str,
    overrides: Sequence[str] = (),
    until: str | None = None,
    resume: str | None = None,
    as_name: str | None = None,
    waits: Sequence[float] = (),
) -> Iterator[Launch]:
    """Check and record what was asked for. When the block ends, so does the command."""
    with finishing(), stopping_at_once():
        root = enter_workspace()
        request = with_retries(partial(read_request, root, name, overrides, as_name), waits)
        stages = stages_until(until)
        checkpoint = find_checkpoint(request, resume, stages) if resume else None
        register_run(request, stages)
        if request.layout.name != name:
            log.info("This is the experiment %s.", request.layout.name)
        with recorded(request):
            yield Launch(request, stages, checkpoint)


def in_subprocess(layout: Layout, stage: str, resume: Path | None) -> None:
    """The command that dvc.yaml has for the stage. A signal to us tells it to save and stop."""
    command = [sys.executable, "-P", "-m", "fournee.tasks", stage, layout.name]
    variables = {FLOW_VARIABLE: str(os.getpid()), RESUME_VARIABLE: str(resume or "")}
    with deferring_stop() as stop:
        process, is_told = (
            subprocess.Popen(command, cwd=layout.root, env=os.environ | variables),
            False,
        )
        while process.returncode is None:
            if stop.requested and not is_told:
                process.terminate()
                is_told = True
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
    failure = _failure(layout, stage, process.returncode)
    if not isinstance(failure, Stopped):
        stop.raise_if_requested()
    if failure:
        raise failure


def run_stages(
    launch: Launch,
    execute: Execute = in_subprocess,
    supervise: Supervise = lambda layout, stage, work: work(),
) -> None:
    """Each stage links its result from the store, or runs. A transient error is retried."""
    request = launch.request
    layout, settings = request.layout, request.resolution.settings
    if request.resolution.parent and launch.stages[0] == "download":
        _train_parent(request, execute, supervise)

    def run(stage: str, work: Callable[[], bool]) -> bool:
        return supervise(layout, stage, partial(with_retries, work, stage_waits()))

    with experiment_lock(layout), _committing_to_dvc(layout):
        run("settings", partial(_prepare, request))
        for stage in launch.stages:
            resumes = [launch.resume] if launch.resume and stage == "train" else []
            with metering(layout, stage, settings):
                ran = run(
                    stage, partial(_run_stage, request, stage, execute, resumes, bool(resumes))
                )
                if ran and settings.storage:
                    try_upload(layout, settings.storage)


def is_up_to_date(request: RunRequest, stages: Sequence[str]) -> bool:
    """Whether `stages` are done, and so is the training of every ancestor."""
    layout, resolution = request.layout, request.resolution
    if resolution.parent:
        parent = read_request(layout.root, resolution.parent)
        if not is_up_to_date(parent, stages_until("train")):
            return False
    with experiment_lock(layout):
        outputs = Outputs(layout)
        if resolution.changed_stages(layout) or resolution.has_new_parent_export(layout):
            return False
        if not all(map(outputs.is_intact, stages)):
            return False
        switch_to(layout, resolution)  # settings that change no result may still differ
        link_adapter(layout)
        outputs.commit_to_dvc()
    return True


def experiment_lock(layout: Layout) -> AbstractContextManager[object]:
    return file_lock(layout.lock("run"), f"Waiting for another run of {layout.name} to end.")


def _train_parent(child: RunRequest, execute: Execute, supervise: Supervise) -> None:
    parent = read_request(child.layout.root, str(child.resolution.parent))
    if not is_up_to_date(parent, stages := stages_until("train")):
        log.info("First %s, which %s starts from.", parent.layout.name, child.layout.name)
        run_stages(Launch(parent, stages), execute, supervise)
        log.info("Now %s.", child.layout.name)


@contextmanager
def _committing_to_dvc(layout: Layout) -> Iterator[None]:
    """After a signal there is no time for it, and the next launch catches up."""
    try:
        yield
    except FourneeError as error:
        if layout.settings.exists() and not is_interruption(error):
            Outputs(layout).commit_to_dvc()
        raise
    Outputs(layout).commit_to_dvc()


@contextmanager
def _between_stages(layout: Layout) -> Iterator[None]:
    """The stage of a flow that was killed may still be saving."""
    with file_lock(layout.lock("stage"), f"Waiting for an earlier stage of {layout.name} to end."):
        layout.attempt.unlink(missing_ok=True)
        yield


def _prepare(request: RunRequest) -> bool:
    with _between_stages(request.layout):
        if prepare(request.layout, request.overrides).parent:
            origin.run(request.layout)
    return True


def _run_stage(
    request: RunRequest, stage: str, execute: Execute, resumes: list[Path], force: bool
) -> bool:
    with _between_stages(request.layout):
        if reuse_result(request.layout, stage, force):
            log.info("%s: cached", stage)
            return False
    with watching_for_stall(request, stage):
        # A retry resumes from the newest checkpoint, not from the named one again.
        execute(request.layout, stage, resumes.pop() if resumes else None)
    return True


def _failure(layout: Layout, stage: str, status: int) -> FourneeError | None:
    if status == 0:
        return None
    if (attempt := last_attempt(layout)) and (error := attempt.error()):
        return error
    if status < 0:  # a signal, before its first record or after its last
        return KilledError(f"The {stage} stage was killed.")
    return FourneeError(f"The {stage} stage failed: see its message above.")
