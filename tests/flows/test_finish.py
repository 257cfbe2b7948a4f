"""Notices and the last command: when they come, and when they must not."""

import json
import logging
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fournee.flows.finish import finishing, register_run, reserve_for_hosts
from fournee.tasks.launch.gpu_locks import machine_in_use
from fournee.tasks.workspace.bookkeeping.attempt import Attempt
from fournee.tasks.workspace.bookkeeping.spending import read_spending
from fournee.tasks.workspace.request import read_request
from fournee.tasks.workspace.table import stages_until
from fournee.training.errors import (
    CapReached,
    GateError,
    NotStoredError,
    Paused,
    Stopped,
    TransientError,
    UserError,
)
from fournee.training.network.bucket import Bucket
from fournee.training.publishing.upload import Receipt
from tests.loopback import serving
from tests.training.checkpoints.test_mirror import save
from tests.workspaces import make_workspace

SECRET = "s3cr3t-path"
FINISH = {
    "notify": [f"json://$RECEIVER/{SECRET}"],
    "command": f"echo ran >> command.log # {SECRET}",
    "disk_survives": True,
}
DISK_IS_LOST, TO_THE_HUB = "finish.disk_survives=false", "push.repo=baker/tiny"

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
        register_run(read_request(workspace.root, "tiny", overrides), stages_until(until))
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


def test_a_command_that_went_to_a_host_never_runs_at_home(workspace, monkeypatch):
    reserve_for_hosts(workspace.root, FINISH["command"])
    end(workspace)
    end(workspace, overrides=[DISK_IS_LOST])
    monkeypatch.setattr("fournee.flows.finish.node", lambda: "on-another-network")
    end(workspace)
    assert commands_run(workspace) == 0
    end(workspace, overrides=["finish.command=echo ran >> command.log"])
    assert commands_run(workspace) == 1


def test_the_machine_stays_on_for_another_run(workspace, receiver):
    with machine_in_use():
        end(workspace)
    assert not commands_run(workspace)
    assert "another run is at work" in receiver.notices[0]["message"]


def test_a_command_that_fails_is_told_too(workspace, receiver):
    end(workspace, overrides=["finish.command=exit 7"])
    assert receiver.notices[-1]["title"] == "tiny: the machine is still on"
    assert "status 7" in receiver.notices[-1]["message"]


@pytest.mark.parametrize(("until", "overrides"), [(None, []), ("evaluate", [TO_THE_HUB])])
def test_a_command_that_would_take_the_only_copy_is_refused(workspace, until, overrides):
    with pytest.raises(UserError, match=r"only copy.*finish\.disk_survives: true"):
        end(workspace, RuntimeError("It began."), until, [DISK_IS_LOST, *overrides])
    assert not commands_run(workspace)
    end(workspace, until="dry_run", overrides=[DISK_IS_LOST])
    end(workspace, until=until, overrides=["finish.disk_survives=true", *overrides])
    assert commands_run(workspace) == 1


@pytest.mark.parametrize(
    ("stage", "error", "pushed", "survives", "obstacle"),
    [
        ("push", None, True, False, None),
        ("push", TransientError("503."), False, False, "not yet in baker/tiny"),
        ("push", UserError("403."), False, True, "not yet in baker/tiny"),
        ("push", GateError("Held back."), False, False, "the only copy"),
        ("push", GateError("Held back."), True, False, "the only copy"),  # an earlier model was
        ("push", GateError("Held back."), False, True, None),
        ("push", None, False, False, "the only copy"),  # as when rounds are left
        ("train", CapReached("At the cap."), False, False, "the only copy"),
        ("evaluate", UserError("No judge."), False, False, "the only copy"),
        ("evaluate", UserError("No judge."), False, True, None),
        ("download", UserError("No rows."), False, False, None),
    ],
)
def test_the_command_waits_for_the_hub_and_never_takes_the_only_copy(
    workspace, receiver, stage, error, pushed, survives, obstacle
):
    layout = workspace.layout()
    Attempt(stage=stage).write(layout.attempt)
    Receipt(pushed=pushed).write(layout.receipt)
    if stage != "download":
        save(layout.checkpoints / "abc", 3)
    with pytest.raises(type(error)) if error else nullcontext():
        end(workspace, error, None, [TO_THE_HUB, f"finish.disk_survives={survives}"])
    (notice,) = receiver.notices
    assert commands_run(workspace) == (obstacle is None)
    assert ("The machine is still on" in notice["message"]) == (obstacle is not None)
    assert (obstacle or "") in notice["message"]


@pytest.fixture
def proxy(s3_proxy, monkeypatch):
    monkeypatch.setenv("FOURNEE_RETRY_SECONDS", "0")
    return s3_proxy


@pytest.mark.slow
@pytest.mark.parametrize(
    "error", [None, GateError("Held back."), Paused("Dawn."), Stopped("Ctrl-C.")]
)
def test_however_a_run_ends_it_is_not_over_until_its_work_is_stored(
    workspace, receiver, s3, proxy, error
):
    storage = s3.new_bucket()
    overrides = [DISK_IS_LOST, f"storage={storage}"]
    save(workspace.layout().checkpoints / "abc", 3)
    proxy.refuse_writes()
    with pytest.raises(NotStoredError, match=f"(?s){error or ''}.*AccessDenied.*keep this machine"):
        end(workspace, error, overrides=overrides)
    assert not commands_run(workspace)
    assert "The machine is still on" in receiver.notices[0]["message"]
    proxy.fails = lambda *_: False
    end(workspace, overrides=overrides)
    assert "checkpoints/tiny/abc/step-3/checkpoint.json" in Bucket.at(storage).names()
    assert commands_run(workspace) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_writable", [True, False])
def test_a_failure_before_training_keeps_its_error_and_a_bad_key_keeps_the_machine(
    workspace, s3, proxy, is_writable
):
    if not is_writable:
        proxy.refuse_writes()
    with pytest.raises(UserError, match="A mistake"):
        end(workspace, UserError("A mistake."), overrides=[f"storage={s3.new_bucket()}"])
    assert commands_run(workspace) == is_writable


@pytest.mark.slow
def test_the_last_upload_outlasts_an_outage_and_takes_in_the_parent(
    workspace, s3, proxy, monkeypatch
):
    monkeypatch.setattr("fournee.training.network.bucket.ATTEMPTS", 1)
    storage = s3.new_bucket()
    child = {"model": {"experiment": "tiny"}, "storage": None}
    workspace.write_params(tiny={"storage": storage}, child=child)
    save(workspace.layout().checkpoints / "abc", 3)
    proxy.fails = lambda method, _: method == "PUT" and not proxy.failed
    with finishing():
        register_run(read_request(workspace.root, "child"), stages_until("train"))
    assert proxy.failed
    assert "checkpoints/tiny/abc/step-3/checkpoint.json" in Bucket.at(storage).names()


def test_a_notice_that_fails_costs_a_warning_which_keeps_the_url_secret(
    workspace, receiver, caplog
):
    receiver.status = 500
    with caplog.at_level(logging.INFO):
        end(
            workspace, overrides=[f'finish.notify=["nonsense://{SECRET}", "{FINISH["notify"][0]}"]']
        )
    assert "entry 1 is not a URL" in caplog.text and "entry 2 could not be sent" in caplog.text
    assert SECRET not in caplog.text and commands_run(workspace) == 1


@pytest.mark.slow
def test_a_run_that_is_killed_and_then_stalls_ends_with_one_command(workspace, receiver):
    (workspace.root / "mishaps.py").write_text(MISHAPS)
    train, finish = {"callbacks": ["mishaps.py:Mishaps"]}, FINISH | {"stall_minutes": 0.1}
    workspace.write_params(tiny={"train": train, "finish": finish})
    workspace.fournee("run", "tiny", env={"FOURNEE_RETRY_SECONDS": "0,0,0,0"})
    assert {n["title"] for n in receiver.notices[:-1]} == {"tiny has stalled"}
    assert receiver.notices[-1]["title"] == "tiny has finished"
    assert (
        workspace.read("outputs/tiny/verdict.json")["headline"] in receiver.notices[-1]["message"]
    )
    assert commands_run(workspace) == 1
    summary = workspace.read("outputs/tiny/train.json")
    assert summary["steps"] == 6
    assert read_spending(workspace.layout()).seconds["train"] > summary["seconds"]
    files = (path for path in workspace.root.rglob("*") if path.is_file())
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == ["params.yaml"]
