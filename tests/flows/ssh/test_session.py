"""A run through every mishap of a rented machine, by the real commands."""

import json
import os
import signal
import sys

import pytest

from tests.in_process import run
from tests.ssh_server import needs_sshd, running_sshd
from tests.workspaces import ending, make_workspace, wait_until

pytestmark = [needs_sshd, pytest.mark.slow, pytest.mark.drill]

SECRET = "correct-horse-battery"
GATE = """\
import os, signal, time
from fournee.training.callbacks import Callback

class Gate(Callback):
    def on_step_end(self, record):
        with open("steps.txt", "a") as file:
            print(record.step, file=file)
        gate = os.environ.get("GATE")
        while gate == "files" and record.step in (3, 5) and not os.path.exists(f"go-{record.step}"):
            time.sleep(0.1)
        if gate == "signal" and record.step == 7:
            signal.pause()
"""
TINY = {
    "train": {"steps": 10, "callbacks": ["gate.py:Gate"]},
    "validation": {"every": "never"},
    "checkpoint": {"background": "off"},
    "generate": {"max_new_tokens": 2, "tests": ["Salut"]},
    "finish": {"command": 'printf %s "$TOKEN" | wc -c > finished'},
}


def test_a_run_outlives_its_connection_and_its_machine(
    tmp_path, client, gpu, tiny_model_folder, chats_file
):
    home, local = (
        make_workspace(tmp_path / name, tiny_model_folder, chats_file, tiny=TINY)
        for name in ("laptop", "local")
    )
    for workspace in (home, local):
        (workspace.root / "gate.py").write_text(GATE)
    home.env |= {"TOKEN": SECRET, "FOURNEE_RETRY_SECONDS": "0.2,1,5"}
    run(home, until="tokenize")
    options = ("--python", sys.executable, "--skip-selftest")

    def attached(host, gate):
        arguments = ("run", "tiny", "--on", host, *options, "--env", "GATE")
        return ending(home.start("fournee", *arguments, env={"GATE": gate}))

    def wait_for(condition, process):
        wait_until(lambda: condition() or process.poll() is not None)
        assert condition(), process.communicate()[1]

    def is_home(step):
        return any(home.layout().checkpoints.glob(f"*/step-{step}"))

    def status():
        found = json.loads(home.fournee("status", "tiny", "--json").stdout)
        return found["state"], found["host"]

    with attached("gpu", "files") as process:
        wait_for(lambda: is_home(2), process)
        assert not any(SECRET in " ".join(one.cmdline()) for one in gpu.processes())
        gpu.cut_connections()
        (gpu.home / "fournee/laptop/go-3").touch()
        wait_for(lambda: is_home(4), process)
        assert status() == ("running", "gpu")
        assert "has a run of tiny" in home.fournee("run", "tiny", check=False).stderr
        gpu.lose()
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, "gpu no longer runs tiny" in said) == (6, True), said

    with running_sshd(tmp_path / "other", client, "other") as other:
        there = other.home / "runs"
        trained = there / "steps.txt"
        with attached("other:runs", "signal") as process:
            wait_for(lambda: trained.exists() and "7" in trained.read_text(), process)
            os.killpg(process.pid, signal.SIGINT)
            said = process.communicate(timeout=120)[1]
        assert (process.returncode, is_home(7)) == (130, True), said

        home.fournee("run", "tiny", "--on", "other:runs", *options, "--detach")
        job = there / ".fournee/experiments/tiny/job.json"
        wait_until(lambda: json.loads(job.read_text())["exit"])
        assert status() == ("not fetched", "other")
        assert not (there / "finished").exists()  # it has the only copy
        said = home.fournee("run", "tiny", "--on", "other").stderr
        assert "The model is in outputs/tiny/model" in said
        assert int((there / "finished").read_text()) == len(SECRET)
        assert trained.read_text().split() == list(map(str, range(5, 11)))
        files = (path for top in (other.home, home.root) for path in top.rglob("*"))
        assert not any(SECRET.encode() in path.read_bytes() for path in files if path.is_file())

    assert status() == ("up to date", None)
    assert run(home) == [] and not (home.root / "finished").exists()
    run(local, until="train", overrides=["finish.disk_survives=true"])
    assert home.weights() == local.weights()


def test_a_finished_run_is_extended_on_a_host(tmp_path, gpu, tiny_model_folder, chats_file):
    settings = {key: value for key, value in TINY.items() if key != "finish"}
    home = make_workspace(tmp_path / "laptop", tiny_model_folder, chats_file, tiny=settings)
    (home.root / "gate.py").write_text(GATE)
    run(home, until="train")
    longer = ("--set", "train.steps=13", "--name", "longer")
    home.fournee("extend", "tiny", *longer, "--until", "tokenize")
    options = ("--python", sys.executable, "--skip-selftest", "--until", "train")
    home.fournee("run", "longer", "--on", "gpu", *options)
    assert (gpu.home / "fournee/laptop/steps.txt").read_text().split() == ["11", "12", "13"]
    assert json.loads(home.layout("longer").summary.read_text())["steps"] == 13
