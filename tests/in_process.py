"""`fournee run` with the real DVC and the real stages, but no Prefect and no other process."""

import os
from contextlib import chdir
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

from fournee.flows.dvc import repro
from fournee.flows.freshness import is_up_to_date
from fournee.tasks import runner
from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.request import read_request, recorded
from fournee.tasks.workspace.table import FLOW_VARIABLE, stages_until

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


def run(workspace, name="tiny", until=None, before=lambda stage: None):
    """Returns the stages that really ran. `before` is called ahead of each of them."""
    ran = []

    def in_this_process(stage, **_):
        kind, _, experiment = stage.name.partition("@")
        before(kind)
        ran.append(kind)
        runner._run(kind, Layout(workspace.root, experiment))

    with (
        chdir(workspace.root),
        patch("dvc.stage.run.cmd_run", in_this_process),
        patch.object(runner, "_load", lambda kind: import_module(f"fournee.tasks.stages.{kind}")),
        patch("fournee.tasks.stages.dry_run.timing_seconds", lambda settings: 0),
        patch.dict(os.environ, {FLOW_VARIABLE: str(os.getpid())}),
    ):
        _build(workspace.root, name, stages_until(until))
    return [stage for stage in ran if stage not in ("settings", "origin")]


def _build(root, name, stages):
    request = read_request(root, name)
    with recorded(request):
        if is_up_to_date(request, stages):
            return
        if parent := request.resolution.parent:
            _build(root, parent, stages_until("train"))
        for stage in ["settings", *(["origin"] if parent else []), *stages]:
            repro._call_dvc(request.layout, stage, {}, False, SimpleNamespace(requested=False))


def steps_trained(workspace):
    """Since the last call."""
    path = workspace.root / "steps.txt"
    steps = [int(step) for step in path.read_text().split()] if path.exists() else []
    path.unlink(missing_ok=True)
    return steps
