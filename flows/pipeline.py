"""Running an experiment. Prefect is imported, and its server started, only if there is work."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ..tasks.stopping import deferring_stop
from ..tasks.warm import warm_process
from ..training.errors import UserError
from .server import prefect_server
from .ssh.whereabouts import refuse_second_job
from .stages import is_up_to_date, launching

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
    with launching(name, overrides, until, str(resume or ""), as_name) as launch:
        target = launch.request.layout.name
        if not launch.resume and is_up_to_date(launch.request, launch.stages):
            log.info("%s is up to date%s.", target, f" through {until}" if until else "")
            return target
        if "train" in launch.stages:
            refuse_second_job(launch.request.layout)
        # Prefect's start must not be cut short.
        with warm_process(), prefect_server(), deferring_stop() as stop:
            from .experiment import run_flow

            run_flow(launch)
        stop.raise_if_requested()
    return target
