"""The Prefect flow: one task a stage. DVC decides what is stale; Prefect retries and shows it."""

import json
import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled, Completed, Failed

from fournee.training.network.retries import stage_waits

from ..tasks.logs import log_to_console
from ..tasks.stopping import stopping_at_once
from ..tasks.warm import warm_process
from ..tasks.workspace.request import Request, find_checkpoint, read_request, recorded
from ..tasks.workspace.root import enter_workspace
from ..tasks.workspace.spending import metering
from ..tasks.workspace.table import stages_until
from ..training.errors import FourneeError, Paused, Stopped, TransientError
from .artifacts import publish_summary, relaying, showing_own_log
from .deployments import is_overtaken
from .dvc import remote
from .dvc.repro import reproduce
from .finish import finishing, take_part
from .freshness import is_up_to_date, taking_turns
from .stalls import watching_for_stall

log = logging.getLogger(__name__)

T = TypeVar("T")
# The server may be away when a run ends, so the caller does not ask it how the run went.
_endings: ContextVar[list[FourneeError | None]] = ContextVar("endings")


@flow(name="fournee", flow_run_name="{experiment}", persist_result=False)
def fournee(
    experiment: str,
    overrides: list[str] | dict[str, Any] | None = None,
    until: str | None = None,
    resume: str | None = None,
    name: str | None = None,
) -> State:
    """Take an experiment or preset of params.yaml from its data to a published model.

    Args:
        experiment: Its name in params.yaml.
        overrides: Changed settings, as ["train.lr=1e-4"] or {"train.lr": 1e-4}.
        until: The last stage to run.
        resume: A checkpoint to go on from, in place of the newest.
        name: The name to record the changed experiment under.
    """
    log_to_console()
    if is_overtaken():
        message = "It was missed, and a later run of its schedule is due."
        return _end(experiment, Completed(name="Skipped", message=message), None)
    if isinstance(overrides, dict):
        overrides = [
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items()
        ]
    try:
        with finishing(), stopping_at_once(), showing_own_log(), warm_process():
            request = _run_task(
                "check", lambda: read_request(enter_workspace(), experiment, overrides or [], name)
            )
            if request.layout.name != experiment:
                experiment = request.layout.name
                log.info("This is the experiment %s.", experiment)
            stages = stages_until(until)
            checkpoint = find_checkpoint(request, resume, stages) if resume else None
            take_part(request, stages)
            with recorded(request):
                _build(request, stages, checkpoint)
    except FourneeError as error:
        return _end(experiment, _state_after(error), error)
    return _end(experiment, Completed(message=f"{experiment} is up to date."), None)


def _end(experiment: str, state: State, error: FourneeError | None) -> State:
    """Hand the ending to `run_flow`. Under a worker there is no such caller, so say it here."""
    if (endings := _endings.get(None)) is None:
        log.info("%s: %s. %s", experiment, state.name, state.message)
    else:
        endings.append(error)
    return state


def run_flow(name: str, overrides: list[str], until: str | None, resume: Path | None) -> None:
    """Run the flow from Python, and raise what ended it early."""
    endings: list[FourneeError | None] = []
    _endings.set(endings)
    try:
        state = fournee(name, overrides, until, resume and str(resume), return_state=True)
        if not endings:
            state.result()
    except Exception as error:
        if not endings:
            raise
        log.warning("Prefect could not record how the run ended: %s", error)
    if endings and endings[0]:
        raise endings[0]


def _build(request: Request, stages: list[str], resume: Path | None = None) -> None:
    layout, parent = request.layout, request.resolution.parent
    storage = request.resolution.settings.storage
    if parent:
        _build_parent(read_request(layout.root, parent), layout.name)
    with taking_turns(layout):
        _run_task(f"settings@{layout.name}", partial(_prepare, request))
        try:
            for stage in ["origin", *stages] if parent else stages:
                resumes = [resume] if resume and stage == "train" else []
                work = partial(_run_stage, request, stage, resumes, force=bool(resumes))
                with metering(layout, stage, request.resolution.settings):
                    if _run_task(f"{stage}@{layout.name}", work):
                        remote.push(layout.root, layout.name, storage)
        finally:
            publish_summary(layout)


def _prepare(request: Request) -> bool:
    ran = _run_stage(request, "settings", [])
    remote.pull(request.layout.root, request.layout.name, request.resolution.settings.storage)
    return ran


def _build_parent(parent: Request, child: str) -> None:
    stages = stages_until("train")
    if not is_up_to_date(parent, stages):
        log.info("First %s, which %s starts from.", parent.layout.name, child)
        _build(parent, stages)
        log.info("Now %s.", child)


def _run_stage(request: Request, stage: str, resumes: list[Path], force: bool = False) -> bool:
    # A retry goes on from the newest checkpoint, not from the named one again.
    resume = resumes.pop() if resumes else None
    with relaying(request.layout, stage), watching_for_stall(request, stage):
        ran = reproduce(request.layout, stage, request.overrides, resume, force)
    if not ran and stage != "origin":
        log.info("%s: cached", stage)
    return ran


def _run_task(title: str, work: Callable[[], T]) -> T:
    """Run `work` as a task, retrying a transient fault. If it returns False, it shows as cached."""
    delays = stage_waits()
    outcomes: list[Any] = []

    def is_retryable(*_: object) -> bool:
        if not (outcomes and isinstance(outcomes[-1], TransientError)):
            return False
        log.warning("%s Trying again in %g s.", outcomes[-1], delays[len(outcomes) - 1])
        return True

    @task(
        name=title.partition("@")[0],
        task_run_name=title,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(delays),
        retry_delay_seconds=delays,
        retry_condition_fn=is_retryable,
    )
    def attempt() -> State:
        try:
            outcomes.append(work())
        except FourneeError as error:
            outcomes.append(error)
            return _state_after(error)
        return Completed() if outcomes[-1] else Completed(name="Cached")

    state = attempt(return_state=True)
    if outcomes and isinstance(outcomes[-1], FourneeError):
        raise outcomes[-1]
    state.result()  # raises what was not expected
    return outcomes[-1]


def _state_after(error: FourneeError) -> State:
    # Prefect's own Paused would hold this run open. The next scheduled run is the one to go on.
    if isinstance(error, Paused):
        return Completed(name="Paused", message=str(error))
    if isinstance(error, Stopped):
        return Cancelled(message=str(error))
    return Failed(message=str(error))
