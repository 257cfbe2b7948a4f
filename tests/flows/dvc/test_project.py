"""One experiment's stages, read and recorded without the others'."""

import subprocess
import sys

import pytest
import yaml
from dvc.repo import Repo

from fournee.flows.dvc.project import record, stages_of
from fournee.flows.dvc.repro import open_repo
from fournee.tasks.workspace.root import create_workspace

PIPELINE = """\
stages:
  train:
    foreach: ${experiments}
    do: {cmd: "echo ${key} > ${key}.txt", outs: ["${key}.txt"]}
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    create_workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def reproduce(root, name, as_before=False):
    with open_repo(root) as repo, repo.lock:
        if ran := stages_of(repo, name, as_before)[f"train@{name}"].reproduce():
            record(ran)
    return bool(ran)


def test_the_lock_file_is_what_dvc_writes_and_the_others_entries_are_not_parsed(root):
    (root / "dvc.yaml").write_text(PIPELINE)
    (root / "params.yaml").write_text("experiments: {a: {}, a.b: {}, é: {}}", "utf-8")
    assert [reproduce(root, name) for name in ("a", "a.b", "é", "a")] == [True, True, True, False]
    (root / "a.b.txt").unlink()
    assert reproduce(root, "a.b")
    lock = root / "dvc.lock"
    ours = lock.read_text("utf-8")
    lock.unlink()
    with Repo(str(root)) as repo:
        repo.reproduce()
    assert lock.read_text("utf-8") == ours

    lock.write_text(ours + "  train@other:\n    cmd: [\n", "utf-8")
    (root / "params.yaml").write_text("experiments: [half saved")
    assert not reproduce(root, "a", as_before=True)


@pytest.mark.slow
def test_a_name_reaches_no_shell_under_plain_dvc_repro(root):
    names = ["a'; touch hit; '", "b$(touch hit)", 'c"; touch hit; "']
    (root / "params.yaml").write_text(yaml.safe_dump({"experiments": {n: {} for n in names}}))
    command = [sys.executable, "-m", "dvc", "repro", "--keep-going"]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.stderr.count("cannot name an experiment") == len(names)
    assert not (root / "hit").exists()
