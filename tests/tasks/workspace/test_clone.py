"""A colleague takes a workspace over with `git clone` and `dvc pull`."""

import subprocess

import pytest
from dvc.repo import Repo

from fournee.flows.status import survey
from fournee.tasks.commands.chat import open_conversation
from fournee.tasks.commands.history import result_lines
from fournee.tasks.runs.past_runs import read_run
from fournee.tasks.workspace.resolved import load_job
from fournee.tasks.workspace.root import create_workspace
from tests.in_process import run
from tests.workspaces import Workspace


def git(root, *arguments):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    return subprocess.check_output(["git", *author, *arguments], cwd=root, text=True)


@pytest.mark.slow
def test_a_clone_has_the_results_and_nothing_to_do(trained, tmp_path, monkeypatch):
    (trained.root / "model/README.md").write_text("Edited after training.")
    create_workspace(trained.root, with_git=True)
    with Repo(str(trained.root)) as repo, repo.config.edit() as config:
        config["remote"]["storage"] = {"url": str(tmp_path / "remote")}
        config["core"]["remote"] = "storage"
    with Repo(str(trained.root)) as repo:
        repo.push()
    git(trained.root, "add", ".")
    git(trained.root, "commit", "-m", "Train tiny")
    tracked = git(trained.root, "ls-files", "outputs", "prepared", "checkpoints").split()
    assert tracked == ["outputs/tiny/push.json"]

    git(tmp_path, "clone", "--quiet", trained.root, "clone")
    clone = Workspace(tmp_path.resolve() / "clone")
    monkeypatch.chdir(clone.root)
    with Repo(str(clone.root)) as repo:
        repo.pull()
    assert [status.state for status in survey(clone.root, [])] == ["up to date"]
    assert read_run(clone.root, "tiny").results()["steps"] == 3
    assert [line.name for line in result_lines(clone.root, "tiny")] == ["tiny@1"]
    assert open_conversation(load_job(clone.root, "tiny"), None, 2, 0.0, 0).kind == "chat"
    assert run(clone) == []
    assert clone.weights() == trained.weights()
    assert git(clone.root, "status", "--short") == ""
