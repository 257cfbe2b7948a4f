"""Notices and the last command: when they come, and when they must not."""

import json
import logging
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fournee.flows.dvc import remote
from fournee.flows.finish import finishing, take_part
from fournee.tasks.launch.gpu_locks import machine_in_use
from fournee.tasks.workspace.request import read_request
from fournee.tasks.workspace.spending import read_spending
from fournee.tasks.workspace.table import stages_until
from fournee.training.errors import CapReached, GateError, Paused, Stopped, TransientError
from tests.loopback import serving
from tests.workspaces import make_workspace

SECRET = "s3cr3t-path"
FINISH = {"notify": [f"json://$RECEIVER/{SECRET}"], "command": "echo ran >> command.log"}

# The first attempt is killed, the second hangs, and the third goes to the end.
MISHAPS = """\
import os, time
from pathlib import Path
from fournee.training import Callback

class Mishaps(Callback):
    def on_step_start(self, step):
        assert not Path("command.log").exists()
        if step in (3, 5) and not (mark := Path(f"mishap-{step}")).exists():
            mark.touch()
            os.kill(os.getpid(), 9) if step == 3 else time.sleep(600)
"""


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.notices.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch, tmp_path):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Receiver)) as server:
        server.notices, server.status = [], 200
        monkeypatch.setenv("RECEIVER", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("FOURNEE_GPU_LOCKS", str(tmp_path / "locks"))
        yield server


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, receiver, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny = {"finish": FINISH, "cost": {"per_hour": 2}}
    return make_workspace(tmp_path, tiny_model_folder, chats_file, tiny=tiny)


def end(workspace, error=None, until="train", overrides=()):
    with finishing():
        take_part(read_request(workspace.root, "tiny", overrides), stages_until(until))
        if error:
            raise error


def commands_run(workspace):
    log = workspace.root / "command.log"
    return log.read_text().count("ran") if log.exists() else 0


@pytest.mark.parametrize(
    ("error", "event", "runs"),
    [
        (GateError("A gate failed."), "failed", 1),
        (TransientError("The last retry failed."), "failed", 1),
        (RuntimeError("A bug."), "failed", 1),
        (CapReached("At the cap."), "stopped", 1),
        (Paused("The window ended."), "paused", 0),
        (Stopped("Stopped by SIGINT."), "stopped", 0),
        (KeyboardInterrupt("Ctrl-C"), "stopped", 0),
    ],
)
def test_each_ending_is_told_and_only_a_final_one_runs_the_command(
    workspace, receiver, error, event, runs
):
    with pytest.raises(type(error)):
        end(workspace, error)
    (notice,) = receiver.notices
    assert notice["title"] == f"tiny has {event}"
    assert all(part in notice["message"] for part in (str(error), "$", "`fournee run tiny`"))
    assert commands_run(workspace) == runs


def test_a_plan_tells_nobody_and_a_sweep_ends_once(workspace, receiver):
    end(workspace, until="dry_run")
    with finishing():
        end(workspace)
        end(workspace)
        assert not receiver.notices and not commands_run(workspace)
    assert len(receiver.notices) == commands_run(workspace) == 1


def test_the_machine_stays_on_for_another_run_and_for_work_outside_the_bucket(
    workspace, receiver, monkeypatch
):
    with machine_in_use():
        end(workspace)
    monkeypatch.setattr(remote, "with_retries", lambda work: work())
    end(workspace, overrides=["storage=s3://unreachable/lab"])
    assert not commands_run(workspace)
    assert "another run is at work" in receiver.notices[0]["message"]
    assert "not all in s3://unreachable/lab" in receiver.notices[1]["message"]


def test_a_notice_that_fails_costs_a_warning_which_keeps_the_url_secret(
    workspace, receiver, caplog
):
    receiver.status = 500
    with caplog.at_level(logging.INFO):
        end(
            workspace, overrides=[f'finish.notify=["nonsense://{SECRET}", "{FINISH["notify"][0]}"]']
        )
    assert "entry 1 is no URL" in caplog.text and "entry 2 could not be sent" in caplog.text
    assert SECRET not in caplog.text and commands_run(workspace) == 1


@pytest.mark.slow
def test_a_run_that_is_killed_and_then_stalls_ends_with_one_command(workspace, receiver):
    (workspace.root / "mishaps.py").write_text(MISHAPS)
    train, finish = {"callbacks": ["mishaps.py:Mishaps"]}, FINISH | {"stall_minutes": 0.1}
    workspace.write_params(tiny={"train": train, "finish": finish})
    workspace.fournee("run", "tiny", env={"FOURNEE_RETRY_SECONDS": "0,0,0,0"})
    assert {n["title"] for n in receiver.notices[:-1]} == {"tiny has stalled"}
    assert receiver.notices[-1]["title"] == "tiny has finished"
    assert "gates" in receiver.notices[-1]["message"]
    assert commands_run(workspace) == 1
    summary = workspace.read("outputs/tiny/train.json")
    assert summary["steps"] == 6
    assert read_spending(workspace.layout()).seconds["train"] > summary["seconds"]
    files = (path for path in workspace.root.rglob("*") if path.is_file())
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == ["params.yaml"]
