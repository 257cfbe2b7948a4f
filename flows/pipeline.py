"""Running an experiment. Prefect is imported, and its server started, only if there is work."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..tasks.stopping import deferring_stop, stopping_at_once
from ..tasks.warm import warm_process
from ..tasks.workspace.layout import Layout
from ..tasks.workspace.request import Request, read_request, recorded
from ..tasks.workspace.root import enter_workspace
from ..tasks.workspace.table import STAGES
from ..training.errors import UserError, did_you_mean
from ..training.locks import holding
from .dvc import remote
from .dvc.repro import Staleness
from .server import prefect_server

log = logging.getLogger(__name__)


def run_experiment(
    name: str,
    overrides: Sequence[str] = (),
    until: str | None = None,
    resume: Path | str | None = None,
    as_name: str | None = None,
) -> str:
    """Bring an experiment up to date, and return the name that it is recorded under."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError(
            "`fournee run` starts its own processes: set hardware.devices. To use torchrun or "
            f"accelerate launch yourself, run `fournee run {name} --until dry_run` first, and "
            f"then launch `-m fournee.tasks train {name}`."
        )
    if resume and Path(resume).exists():
        resume = Path(resume).resolve()
    with stopping_at_once():
        request = read_request(enter_workspace(), name, overrides, as_name)
        target = request.layout.name
        stages = stages_until(until)
        checkpoint = find_checkpoint(request, str(resume), stages) if resume else None
        if target != name:
            log.info("This is the experiment %s.", target)
        with recorded(request):
            if not checkpoint and is_up_to_date(request, stages):
                remote.push(request.layout.root, target, request.resolution.settings.storage)
                log.info("%s is up to date.", target)
                return target
            # Prefect's start must not be cut short.
            with warm_process(), prefect_server(), deferring_stop() as stop:
                from .experiment import run_flow

                run_flow(target, request.overrides, until, checkpoint)
            stop.raise_if_requested()
    return target


def stages_until(until: str | None) -> list[str]:
    stages = list(STAGES)
    if until is None:
        return stages
    if (stage := until.replace("-", "_")) not in stages:
        advice = did_you_mean(stage, stages) or f" The stages are {', '.join(stages)}."
        raise UserError(f"--until {until}: there is no such stage.{advice}")
    return stages[: stages.index(stage) + 1]


def find_checkpoint(request: Request, named: str, stages: Sequence[str]) -> Path:
    """A checkpoint by its path, or by its step: `step-20` or `20`."""
    if "train" not in stages:
        raise UserError("--resume is for the train stage, and --until stops before it.")
    if (Path(named) / "checkpoint.json").is_file():
        return Path(named).resolve()
    # A name stands for the last of these: the one of the present settings, or else the newest.
    layout = request.layout
    own = request.resolution.fingerprint(layout)
    saved = sorted(
        layout.checkpoints.glob("*/step-*"),
        key=lambda path: (own.startswith(path.parent.name), path.stat().st_mtime),
    )
    by_name = {path.name: path for path in saved}
    if found := by_name.get(named) or by_name.get(f"step-{named}"):
        return found
    raise UserError(
        f"--resume {named}: there is no such checkpoint. "
        f"{layout.name} has {', '.join(by_name) or 'none'}."
    )


@contextmanager
def taking_turns(layout: Layout) -> Iterator[None]:
    with holding(layout.lock("run"), f"Waiting for another run of {layout.name} to end."):
        yield


def is_up_to_date(request: Request, stages: Sequence[str]) -> bool:
    """Whether DVC would run none of `stages`, and none that an ancestor's export needs."""
    with Staleness(request.layout.root) as staleness:
        return _is_fresh(request, stages, staleness)


def _is_fresh(request: Request, stages: Sequence[str], staleness: Staleness) -> bool:
    layout, resolution = request.layout, request.resolution
    with taking_turns(layout):
        origin = ["origin"] if resolution.parent else []
        if resolution.changed_stages(layout) or staleness.of(layout.name, [*origin, *stages]):
            return False
        resolution.write(layout)  # settings that change no result may still differ
    if not resolution.parent:
        return True
    parent = read_request(layout.root, resolution.parent)
    return _is_fresh(parent, stages_until("train"), staleness)
