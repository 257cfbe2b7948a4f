"""A stage runs one snapshot of the user's code, which its identity names."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest

from fournee.tasks import runner
from fournee.tasks.config.params import Params
from fournee.tasks.workspace.identity.resolution import resolve
from fournee.training.errors import UserError
from fournee.training.network import hub
from fournee.training.user_code import load_user_code
from tests.workspaces import make_workspace


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    (tmp_path / "mine.py").write_text("from rules import SIGN\ndef score(*_): return SIGN\n")
    (tmp_path / "rules.py").write_text("SIGN = 1\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return make_workspace(tmp_path, tiny_model_folder, chats_file)


def stale(workspace):
    resolution = resolve(workspace.root, Params.read(workspace.root), "tiny", [])
    return set(resolution.changed_stages(workspace.layout()))


@pytest.mark.parametrize(
    ("setting", "name", "stages"),
    [
        ("train.rewards", "mine.py:score", {"train", "evaluate"}),
        ("train.rewards", "mine:score", {"train", "evaluate"}),
        ("train.objective", "mine:score", {"train"}),
        ("train.best_by", "mine.py:score", {"train"}),
        ("evaluate.metrics", "mine.py:score", {"evaluate"}),
        ("rounds.scorer", "mine.py:score", {"generate"}),
        ("train.callbacks", "mine.py:score", set()),
    ],
)
def test_an_edit_of_an_import_reaches_the_stages_that_run_it(workspace, name, setting, stages):
    section, key = setting.split(".")
    workspace.write_params(tiny={section: {key: [name] if key.endswith("s") else name}})
    workspace.job()
    (workspace.root / "unrelated.py").write_text("SIGN = 0\n")
    assert stale(workspace) == set()
    (workspace.root / "rules.py").write_text("SIGN = -1\n")
    assert stale(workspace) == stages


def test_a_stage_runs_the_code_of_its_launch_despite_edits(workspace, monkeypatch):
    def train(job):
        (workspace.root / "mine.py").write_text("half an edit (")
        scores.append(load_user_code("mine.py:score", "train.rewards")())

    scores = []
    stage = partial(runner.run_stage, "train", load=lambda _: SimpleNamespace(run=train))
    workspace.write_params(tiny={"train": {"rewards": ["mine.py:score"]}})
    layout = workspace.job().layout
    (workspace.root / "rules.py").write_text("SIGN = -1\n")
    stage(layout)
    assert scores == [1]
    (layout.state / "code.json").write_text("{}")
    with pytest.raises(UserError, match=r"mine\.py, or a module that it imports, changed"):
        stage(layout)


def test_a_teacher_at_another_commit_makes_another_run(workspace, monkeypatch):
    workspace.write_params(tiny={"train": {"teacher": "org/large"}})
    monkeypatch.setattr(hub, "pin", lambda *_: "a" * 40)
    workspace.job()
    assert stale(workspace) == set()
    monkeypatch.setattr(hub, "pin", lambda *_: "b" * 40)
    assert stale(workspace) == {"train"}
