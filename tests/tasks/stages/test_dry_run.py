"""The dry run refuses what a later stage could not do, and its steps are the run's first."""

import json

import pytest
import torch

from fournee.tasks.preflight import later_stages
from fournee.tasks.runs.past_runs import run_folder
from fournee.tasks.stages import download, dry_run, tokenize, tokenizer, train
from fournee.training.checkpoints.folder import list_checkpoints
from fournee.training.errors import UserError
from fournee.training.loop.engine import Engine
from fournee.training.records import History, Profile
from tests.workspaces import make_workspace

pytestmark = pytest.mark.slow

LONG = "pain " * 400


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny = {"train": {"steps": 8}, "checkpoint": {"every": 100}, "validation": {"every": "never"}}
    workspace = make_workspace(tmp_path, tiny_model_folder, chats_file, tiny=tiny)
    for stage in (download, tokenizer, tokenize):
        stage.run(workspace.job())
    return workspace


@pytest.mark.parametrize("work", ["exported_model", "held_out_losses", "generate"])
def test_a_later_stage_that_runs_out_of_memory_fails_the_dry_run(workspace, monkeypatch, work):
    def too_large(*_):
        raise torch.OutOfMemoryError

    job = workspace.job("tiny", ["generate.tests=[Salut]"])
    monkeypatch.setattr(later_stages, work, too_large)
    with pytest.raises(UserError, match=r"Evaluation could not run.*larger GPU"):
        dry_run.run(job)
    assert not job.layout.plan.exists()


def test_a_host_that_cannot_hold_training_is_refused_before_any_step(workspace, monkeypatch):
    monkeypatch.setattr(later_stages, "machine_memory", lambda: 2**30)
    with pytest.raises(UserError, match=r"host's memory, and this machine has 1\.0 GiB"):
        dry_run.run(job := workspace.job())
    assert not list_checkpoints(run_folder(job.layout))


@pytest.mark.parametrize(
    ("setting", "row", "said"),
    [
        ("generate.file=own.jsonl", {"prompt": LONG}, r"own\.jsonl: the prompt 'pain.*Shorten"),
        (
            "evaluate.benchmarks=[{file: own.jsonl}]",
            {"question": "?", "choices": ["a", LONG], "gold": 0},
            "A benchmark answer of",
        ),
    ],
)
def test_an_input_that_the_model_cannot_read_fails_the_dry_run(workspace, setting, row, said):
    (workspace.root / "own.jsonl").write_text(json.dumps(row))
    with pytest.raises(UserError, match=said):
        dry_run.run(workspace.job("tiny", [setting]))


def test_a_damaged_profile_is_measured_again(workspace):
    profile = run_folder((job := workspace.job()).layout) / "rehearsal.json"
    profile.parent.mkdir(parents=True)
    profile.write_text('{"method"')
    dry_run.run(job)
    assert Profile.read(profile).inference


@pytest.mark.parametrize("killed", [False, True])
def test_only_a_broken_run_is_said_to_have_resumed(workspace, monkeypatch, killed):
    dry_run.run(job := workspace.job())
    if killed:  # after a step, and before any checkpoint but the dry run's
        updates = iter([Engine.update])
        with monkeypatch.context() as patched, pytest.raises(StopIteration):
            patched.setattr(Engine, "update", lambda *given: next(updates)(*given))
            train.run(job)
    train.run(job)
    assert [event.kind for event in History.read(job.layout.history).events] == ["resumed"] * killed
