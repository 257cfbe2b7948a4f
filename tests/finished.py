"""A tiny run that is trained once, and copied for each test of what comes after training."""

import importlib
import json
import shutil
import tempfile
from contextlib import chdir
from functools import cache
from pathlib import Path

from fournee.tasks.stages import origin
from tests.tiny import chats, save_tiny_model
from tests.workspaces import Workspace, make_workspace, merged

ANSWER = "Voici: pain."
SETTINGS = {
    "train": {"steps": 40, "batch_size": 4, "lr": 1e-2},
    "checkpoint": {"every": 20, "keep": 9},
    "generate": {"max_new_tokens": 24},
}
TRAINING = ("download", "tokenizer", "tokenize", "dry_run", "train")
RESULTS = ("evaluate", "generate", "report")


def run_stages(workspace, stages, overrides=(), name="tiny"):
    with chdir(workspace.root):
        job = workspace.job(name, overrides)
        origin.run(job.layout)
        for stage in stages:
            importlib.import_module(f"fournee.tasks.stages.{stage}").run(job)
    return job


def finished_workspace(tmp_path_factory, **settings):
    """`tiny` has learnt to say `ANSWER` to anything, and has its report."""
    root = tmp_path_factory.mktemp("finished").resolve()
    shutil.copytree(_original(tmp_path_factory.getbasetemp()), root, dirs_exist_ok=True)
    workspace = Workspace(root)
    workspace.write_params(tiny=merged(SETTINGS, settings))
    return workspace


@cache
def _original(base):
    inputs = Path(tempfile.mkdtemp(dir=base))
    rows = ({"prompt": question["content"], "completion": ANSWER} for question, _ in chats())
    (inputs / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = save_tiny_model(inputs / "model")
    workspace = make_workspace(inputs / "workspace", model, inputs / "chats.jsonl", tiny=SETTINGS)
    run_stages(workspace, TRAINING + RESULTS)
    return workspace.root
