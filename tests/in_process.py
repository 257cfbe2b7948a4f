"""`fournee run` with the real flow, stages and DVC, but no Prefect and no other process."""

import os
from contextlib import chdir, contextmanager
from importlib import import_module
from unittest.mock import patch

from fournee.flows.stages import is_up_to_date, launching, run_stages
from fournee.tasks.runner import run_stage
from fournee.tasks.workspace.table import FLOW_VARIABLE, RESUME_VARIABLE

WITNESS = """\
from fournee.training.callbacks import Callback

class Witness(Callback):
    def on_step_end(self, record):
        with open("steps.txt", "a") as file:
            print(record.step, file=file)
"""
QUICK = {
    "train": {"steps": 3, "callbacks": ["witness.py:Witness"]},
    "validation": {"every": "never"},
    "checkpoint": {"every": 1, "background": "off"},
    "generate": {"max_new_tokens": 2, "tests": ["Salut"]},
}


def run(workspace, name="tiny", until=None, before=lambda stage: None, **asked):
    """Returns the stages that really ran. `before` is called ahead of each of them."""
    with (
        executor(workspace, before) as (execute, ran),
        launching(name, until=until, **asked) as launch,
    ):
        if launch.resume or not is_up_to_date(launch.request, launch.stages):
            run_stages(launch, execute)
    return ran


@contextmanager
def executor(workspace, before=lambda stage: None):
    """Yields what runs a stage in this process, and the list of those that it has run."""
    ran = []

    def execute(layout, stage, resume):
        before(stage)
        ran.append(stage)
        variables = {FLOW_VARIABLE: str(os.getpid()), RESUME_VARIABLE: str(resume or "")}
        with patch.dict(os.environ, variables):
            run_stage(stage, layout, lambda stage: import_module(f"fournee.tasks.stages.{stage}"))

    with (
        chdir(workspace.root),
        patch("fournee.tasks.stages.dry_run.timing_seconds", lambda settings: 0),
        patch.dict(os.environ, {"FOURNEE_RETRY_SECONDS": ""} | workspace.env),
    ):
        yield execute, ran


def steps_trained(workspace):
    """Since the last call."""
    path = workspace.root / "steps.txt"
    steps = [int(step) for step in path.read_text().split()] if path.exists() else []
    path.unlink(missing_ok=True)
    return steps
