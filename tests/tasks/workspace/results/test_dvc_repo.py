"""What `fournee run` leaves for DVC's own commands."""

import subprocess
import sys

import pytest
import yaml
from dvc.repo import Repo

from fournee.tasks.workspace.root import create_workspace
from tests.in_process import run

pytestmark = pytest.mark.slow


def stale_for_dvc(workspace):
    with Repo(str(workspace.root)) as repo:
        return set(repo.status())


@pytest.mark.parametrize("lock", [None, "schema: '2.0'\nstages:\n  train@tiny:\n    cm"])
def test_a_lost_or_damaged_lock_file_is_rebuilt_with_no_work(trained, lock):
    assert stale_for_dvc(trained) == {"settings@tiny"}
    path, intact = trained.root / "dvc.lock", (trained.root / "dvc.lock").read_text()
    if lock:
        path.write_text(lock)
        trained.layout().committed.unlink()  # as after a kill in the commit
    else:
        path.unlink()
    assert run(trained) == []
    assert path.read_text() == intact


def test_a_fault_of_dvc_costs_only_a_warning_and_is_caught_up(trained, caplog):
    pipeline = trained.root / "dvc.yaml"
    intact = pipeline.read_text()
    pipeline.write_text(intact + "misspelt: 1\n")
    assert run(trained, overrides=["push.private=false"], until="train") == ["dry_run"]
    assert "DVC could not record the results of tiny" in caplog.text
    pipeline.write_text(intact)
    assert run(trained) == []
    assert stale_for_dvc(trained) == {"settings@tiny"}


def test_a_name_reaches_no_shell_under_plain_dvc_repro(tmp_path):
    create_workspace(tmp_path)
    names = ["a'; touch hit; '", "b$(touch hit)", 'c"; touch hit; "']
    (tmp_path / "params.yaml").write_text(yaml.safe_dump({"experiments": {n: {} for n in names}}))
    command = [sys.executable, "-m", "dvc", "repro", "--keep-going"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.count("cannot name an experiment") == len(names)
    assert not (tmp_path / "hit").exists()
