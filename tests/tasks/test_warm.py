"""A stage that forks from the warm process ends, and is ended, like one that runs by itself."""

import signal

import psutil
import pytest

from fournee.tasks.warm import warm_process
from tests.workspaces import ending, make_workspace, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("warm")]

WAITER = """\
import os, time
from pathlib import Path
from fournee.training import Callback

class Waiter(Callback):
    def on_step_start(self, step):
        Path("pid.draft").write_text(str(os.getpid()))
        Path("pid.draft").rename("pid")
        time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, tiny_model_folder, chats_file):
    tiny = {"train": {"steps": 400, "callbacks": ["waiter.py:Waiter"]}}
    made = make_workspace(tmp_path_factory.mktemp("warm"), tiny_model_folder, chats_file, tiny=tiny)
    (made.root / "waiter.py").write_text(WAITER)
    with warm_process():
        for stage in ("settings", "download", "tokenizer", "tokenize", "dry_run"):
            made.run("python", "-m", "fournee.tasks", stage, "tiny")
        yield made


@pytest.fixture
def training(workspace):
    """The process that the flow would start, and the fork that trains for it."""
    note = workspace.root / "pid"
    note.unlink(missing_ok=True)
    with ending(workspace.start("python", "-m", "fournee.tasks", "train", "tiny")) as proxy:
        wait_until(note.exists)
        fork = psutil.Process(int(note.read_text()))
        assert fork.pid != proxy.pid
        yield proxy, fork


def test_a_stop_reaches_the_fork_and_its_words_and_status_come_back(training):
    proxy, _ = training
    proxy.terminate()
    assert "Stopped by SIGTERM at step" in proxy.communicate(timeout=120)[1]
    assert proxy.returncode == 1


def test_a_killed_fork_shows_as_a_killed_stage(training):
    proxy, fork = training
    fork.kill()
    assert proxy.wait(60) == -signal.SIGKILL


def test_killing_the_stage_kills_its_fork_with_no_save(workspace, training):
    proxy, fork = training
    proxy.kill()
    fork.wait(60)
    assert workspace.is_at("train")
