"""The whole pipeline on a tiny model: real DVC, a real Prefect server, real signals."""

import os
import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest

from fournee.tasks.config.launched import read_launched
from fournee.tasks.workspace.bookkeeping.attempt import is_running, last_attempt
from fournee.tasks.workspace.table import STAGES
from tests import in_process
from tests.workspaces import Workspace, ask, ending, make_workspace, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pipeline")]

STEPS = 60
TINY = {
    "train": {"steps": STEPS},
    "data": {"system_prompt": "${unset} ${a b"},  # DVC must not take it for its own
    "checkpoint": {"every": 3},
}
DAWDLE = """\
import time
from fournee.training import Callback

class Dawdle(Callback):
    def on_step_end(self, record):
        time.sleep(1)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_model_folder, chats_file):
    root = tmp_path_factory.mktemp("built")
    workspace = make_workspace(root, tiny_model_folder, chats_file, tiny=TINY)
    assert in_process.run(workspace) == list(STAGES)
    workspace.layout().log.touch()
    return workspace


@pytest.fixture
def workspace(built, tmp_path, prefect_server):
    """The finished workspace, moved to another folder."""
    return Workspace(shutil.copytree(built.root, tmp_path / "a space"))


def last_run(login, name):
    query = {"flow_runs": {"name": {"any_": [name]}}, "sort": "START_TIME_DESC"}
    return ask(login, "flow_runs/filter", **query)[0]


def task_states(login, run, count):
    def finished():
        tasks = ask(login, "task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})
        done = [task for task in tasks if task["end_time"]]
        return len(done) == count and {task["name"]: task["state_name"] for task in done}

    return wait_until(finished, 60)


def test_after_one_launcher_the_others_do_no_work(workspace):
    lock = (workspace.root / "dvc.lock").read_bytes()
    script = (
        "import sys; from fournee.flows.pipeline import run_experiment; run_experiment('tiny');"
        "print(*{'prefect', 'torch', 'transformers'} & set(sys.modules))"
    )
    with workspace.counting_stages() as ran:
        workspace.dvc("repro", env={"PATH": "/usr/bin:/bin"})  # as with no active environment
        assert workspace.run("python", "-c", script).stdout.strip() == ""
        assert "up to date" in workspace.fournee("run", "tiny", "--tracking.every=1").stderr
    assert ran == []
    assert (workspace.root / "dvc.lock").read_bytes() == lock
    assert "base_loss" in workspace.dvc("metrics", "show", "--json").stdout


def test_a_new_rate_only_retrains_and_going_back_restores_from_the_cache(workspace, built):
    workspace.write_params(tiny=TINY | {"train": {"steps": STEPS, "lr": 3e-3}})
    with workspace.counting_stages() as ran:
        workspace.dvc("repro", "train@tiny")
    assert ran == ["dry_run", "train"]
    assert workspace.weights() != built.weights()

    workspace.write_params(tiny=TINY)
    workspace.layout().report.unlink()
    assert in_process.run(workspace) == []
    assert workspace.weights() == built.weights()
    assert workspace.layout().report.read_bytes() == built.layout().report.read_bytes()


def test_a_new_prompt_does_not_retrain_and_its_failed_gate_leaves_the_report(
    workspace, prefect_server
):
    failing = {
        "generate": {"tests": [{"prompt": "Salut", "exact": "no"}]},
        "gates": {"min_tests": 1},
    }
    workspace.write_params(tiny=TINY | failing)
    shutil.rmtree(workspace.layout().tokens)
    with workspace.counting_stages() as ran:
        result = workspace.fournee("run", "tiny", check=False)
    assert ran == ["generate", "export", "report", "push"]  # once: a gate is not tried again
    assert result.returncode == 3
    assert result.stderr.count("min_tests") == 1
    assert "Traceback" not in result.stderr
    assert workspace.layout().report.exists()
    assert (workspace.layout().tokens / "summary.json").exists()
    assert "min_tests" in workspace.fournee("status").stdout

    run = last_run(prefect_server, "tiny")
    states = task_states(prefect_server, run, 1 + len(STAGES))
    assert run["state_name"] == states["push@tiny"] == "Failed"
    assert (states["train@tiny"], states["generate@tiny"]) == ("Cached", "Completed")
    logs = ask(prefect_server, "logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
    assert {"train: cached", "generate: running"} <= {line["message"] for line in logs}
    artifacts = ask(
        prefect_server, "artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}}
    )
    assert "summary-tiny" in [artifact["key"] for artifact in artifacts]


@contextmanager
def training(workspace, *command):
    """A launcher whose train stage has just taken a few more steps."""

    def step():
        attempt = last_attempt(workspace.layout("again"))
        return attempt.progress.done if attempt and attempt.progress else None

    with ending(workspace.start(*command)) as launcher:
        stage = wait_until(
            lambda: launcher.poll() is not None or workspace.stage_process("train", "again")
        )
        assert launcher.poll() is None, launcher.stderr.read()
        first = wait_until(lambda: workspace.is_at("train", "again") and step())
        wait_until(lambda: (step() or 0) > first)
        yield launcher, stage


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def again(workspace):
    """The layout of a slow twin of `tiny`, and the command that runs it."""
    (workspace.root / "dawdle.py").write_text(DAWDLE)
    workspace.write_params(tiny=TINY, again={"train": {"callbacks": ["dawdle.py:Dawdle"]}})
    in_process.run(workspace, "again", "dry_run")
    return workspace.layout("again"), ("fournee", "run", "again")


def assert_ends_with_the_same_weights(workspace):
    ran = in_process.run(workspace, "again", "train", overrides=["train.callbacks=[]"])
    assert (ran, workspace.weights("again")) == (["train"], workspace.weights("tiny"))


def test_a_pause_a_killed_stage_and_a_stop_lose_nothing(workspace, again, prefect_server):
    layout, run = again
    paused = workspace.run(*run, "--set", "window.hours=1e-4")
    assert "The window ended" in paused.stderr
    ended = last_run(prefect_server, "again")
    assert (ended["state_name"], ended["state_type"]) == ("Paused", "COMPLETED")

    with training(workspace, *run) as (flow, stage):  # the stage is killed, and tried again
        assert "again: running" in workspace.fournee("status", "again").stdout
        stage.kill()
        retry = wait_until(
            lambda: (now := workspace.stage_process("train", "again")) != stage and now
        )
        wait_until(lambda: (attempt := last_attempt(layout)) and attempt.progress)
        flow.send_signal(signal.SIGTERM)
        assert flow.wait() == 130
        assert has_ended(retry)
        said = flow.stderr.read()
    assert "The train stage was killed" in said
    assert "which is saved" in said
    assert last_run(prefect_server, "again")["state_name"] == "Cancelled"
    assert_ends_with_the_same_weights(workspace)


@pytest.mark.drill
def test_a_killed_launcher_loses_nothing(workspace, again):
    layout, run = again
    for command in (run, ("dvc", "repro", "train@again")):  # only the launcher is killed
        with training(workspace, *command) as (launcher, stage):
            launcher.kill()
            wait_until(lambda: has_ended(stage))
        assert last_attempt(layout).ending == "stopped"

    with training(workspace, *run) as (flow, _):  # everything is killed, in the midst of writing
        os.killpg(flow.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(layout))
        (workspace.root / "dvc.lock").write_text("schema: '2.0'\nstages:\n  train@again:\n    cm")
    assert_ends_with_the_same_weights(workspace)


def test_a_model_that_is_written_over_in_place_is_not_restored_from_its_damaged_copy(
    workspace, built
):
    weights = workspace.layout().model / "model.safetensors"
    assert (built.layout().model / weights.name).stat().st_nlink > 1  # it is stored once
    shutil.rmtree(workspace.layout().model)
    workspace.dvc("checkout", "train@tiny")
    weights.chmod(0o644)
    with weights.open("r+b", buffering=0) as file:
        weights.chmod(0o444)  # as root finds it, and leaves it
        file.write(b"damage")
    workspace.dvc("repro", "train@tiny")
    assert workspace.weights() == built.weights()


def test_dvc_builds_a_hand_added_child_after_its_parent(workspace):
    child = {"model": {"experiment": "tiny"}, "train": {"steps": 2}}
    workspace.write_params(tiny=TINY, child=child)
    shutil.rmtree(workspace.layout().model)
    workspace.dvc("repro", "train@child")
    assert workspace.weights("child") != workspace.weights("tiny")
    assert '"train@tiny" -> "origin@child"' in workspace.dvc("dag", "--dot").stdout
    assert in_process.run(workspace, "child", "train") == []


def test_two_runs_at_once_both_finish_and_remove_frees_only_one(workspace):
    command = ("fournee", "run", "tiny", "--until", "download")
    with (
        ending(workspace.start(*command, "--set", "data.split_seed=1", "--name", "a")) as first,
        ending(workspace.start(*command, "--set", "data.split_seed=2", "--name", "b")) as second,
    ):
        said = first.communicate()[1] + second.communicate()[1]
    assert (first.returncode, second.returncode) == (0, 0), said
    assert "Traceback" not in said
    assert set(read_launched(workspace.root).launched) == {"a", "b"}
    assert workspace.fournee("remove", "a", check=False).returncode == 1  # it asks, and gets no yes
    assert workspace.layout("a").rows.exists()
    workspace.fournee("remove", "a", "--yes")
    assert not workspace.layout("a").prepared.exists()
    assert in_process.run(workspace, "b", "download") == []
