"""The Prefect flow around `run_stages`: one task a stage, with its log and its progress."""

import json
import logging
from collections.abc import Callable
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled, Completed, Failed

from ..tasks.logs import log_to_console
from ..tasks.stopping import stopping_at_once
from ..tasks.warm import warm_process
from ..tasks.workspace.layout import Layout
from ..training.errors import FourneeError, Paused, Stopped
from ..training.network.retries import stage_waits
from .artifacts import publish_summary, relaying, relaying_own_log
from .deployments import is_overtaken
from .stages import Launch, launching, run_stages

log = logging.getLogger(__name__)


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
        resume: A checkpoint to resume from, in place of the newest.
        name: The name to record the changed experiment under.
    """
    log_to_console()
    if isinstance(overrides, dict):
        overrides = [
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items()
        ]
    if is_overtaken():
        state = Completed(name="Skipped", message="Skipped: a newer scheduled run is due.")
    else:
        try:
            asked = experiment, overrides or [], until, resume, name, stage_waits()
            with relaying_own_log(), launching(*asked) as launch, warm_process():
                experiment = launch.request.layout.name
                _run_as_tasks(launch)
            state = _up_to_date(experiment)
        except FourneeError as error:
            state = _state_after(error)
    log.info("%s: %s. %s", experiment, state.name, state.message)
    return state


def run_flow(launch: Launch) -> None:
    """The same flow for `fournee run`, which has checked the launch, and wants its error."""

    def work() -> bool:
        with stopping_at_once(), relaying_own_log():
            _run_as_tasks(launch)
        return True

    name = launch.request.layout.name
    as_flow = flow(name="fournee", flow_run_name=name, persist_result=False)
    _reporting_state(as_flow, work, lambda _: _up_to_date(name))


def _run_as_tasks(launch: Launch) -> None:
    try:
        run_stages(launch, supervise=_as_task)
    finally:
        publish_summary(launch.request.layout)


def _as_task(layout: Layout, stage: str, work: Callable[[], bool]) -> bool:
    def relayed() -> bool:
        with relaying(layout, stage):
            return work()

    title = f"{stage}@{layout.name}"
    as_task = task(name=stage, task_run_name=title, cache_policy=NO_CACHE, persist_result=False)
    return _reporting_state(as_task, relayed, lambda ran: Completed(name=None if ran else "Cached"))


def _reporting_state(
    decorator: Callable[..., Any], work: Callable[[], bool], success: Callable[[bool], State]
) -> bool:
    """Run `work` as a flow or a task. Its outcome does not pass through the server, which may be
    down when it ends."""
    outcomes: list[bool | FourneeError] = []

    def run() -> State:
        try:
            outcomes.append(ran := work())
        except FourneeError as error:
            outcomes.append(error)
            return _state_after(error)
        return success(ran)

    try:
        state = decorator(run)(return_state=True)
        if not outcomes:
            state.result()  # raises what was not expected
    except Exception as error:
        if not outcomes:
            raise
        log.warning("Prefect could not record how the run ended: %s", error)
    if isinstance(outcome := outcomes[-1], FourneeError):
        raise outcome
    return outcome


def _up_to_date(name: str) -> State:
    return Completed(message=f"{name} is up to date.")


def _state_after(error: FourneeError) -> State:
    # Prefect's own Paused would hold this run open. The next scheduled run is the one to resume.
    if isinstance(error, Paused):
        return Completed(name="Paused", message=str(error))
    if isinstance(error, Stopped):
        return Cancelled(message=str(error))
    return Failed(message=str(error))
