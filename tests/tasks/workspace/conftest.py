import logging
import subprocess

import pytest

from tests.in_process import QUICK, WITNESS, run, steps_trained
from tests.workspaces import Workspace, make_workspace


@pytest.fixture(scope="session")
def _trained_once(tmp_path_factory, tiny_model_folder, chats_file):
    root = tmp_path_factory.mktemp("trained")
    workspace = make_workspace(root, tiny_model_folder, chats_file, tiny=QUICK)
    (root / "witness.py").write_text(WITNESS)
    (root / "model/README.md").write_text("A tiny model.")
    run(workspace)
    assert steps_trained(workspace) == [1, 2, 3]
    return workspace


@pytest.fixture
def trained(_trained_once, tmp_path, caplog, monkeypatch):
    """A workspace in which every stage of `tiny` has run. The copy keeps its hard links."""
    subprocess.run(["cp", "-a", _trained_once.root, tmp_path / "copy"], check=True)
    monkeypatch.chdir(tmp_path / "copy")
    caplog.set_level(logging.INFO)
    return Workspace((tmp_path / "copy").resolve())
