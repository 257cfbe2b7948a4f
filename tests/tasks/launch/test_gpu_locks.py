import os
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from fournee.tasks.launch import gpu_locks
from fournee.tasks.launch.gpu_locks import claim, one_device
from fournee.training.errors import UserError
from fournee.training.system.locks import is_locked

GPUS = ["GPU-a", "GPU-b", "GPU-c"]


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURNEE_GPU_LOCKS", str(tmp_path))
    monkeypatch.setattr(gpu_locks, "POLL_SECONDS", 0.02)


def start_waiting(count, caplog):
    taken = []

    def run():
        with claim(GPUS, count) as gpus:
            taken.extend(gpus)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while "Waiting for" not in caplog.text and thread.is_alive():
        time.sleep(0.01)
    return thread, taken


def test_two_runs_get_different_gpus():
    with claim(GPUS, 2) as first, claim(GPUS, 1) as second:
        assert (first, second) == (["GPU-a", "GPU-b"], ["GPU-c"])


def test_a_run_waits_says_so_once_and_holds_nothing_meanwhile(caplog):
    with claim(GPUS, 2):
        thread, taken = start_waiting(3, caplog)
        assert caplog.text.count("Waiting for 3 free GPU(s)") == 1
        with claim(GPUS, 1) as spare:
            assert spare == ["GPU-c"]
        assert not taken
    thread.join(30)
    assert taken == GPUS


@pytest.mark.slow
def test_a_killed_run_frees_its_gpus(caplog):
    code = (
        "from fournee.tasks.launch.gpu_locks import claim\n"
        f"with claim({GPUS}, 3): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as holder:
        holder.stdout.readline()
        thread, taken = start_waiting(1, caplog)
        assert not taken
        holder.kill()
    thread.join(30)
    assert len(taken) == 1


def test_a_stage_on_one_device_takes_a_free_gpu_or_the_one_that_is_named(monkeypatch):
    import torch

    from fournee.tasks.launch.dispatch import launch_on_one_device
    from fournee.tasks.workspace.job import Job
    from tests.training.planning.profiles import experiment

    cards = [SimpleNamespace(name="A100", uuid=letter) for letter in "abc"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    seen = []

    def work(job):
        held = [
            gpu for gpu in GPUS if is_locked(Path(os.environ["FOURNEE_GPU_LOCKS"], f"{gpu}.lock"))
        ]
        seen.append((job.settings.hardware.device, held))

    with claim(GPUS, 1):
        for device in ("auto", "cuda:2", "cpu"):
            launch_on_one_device(
                Job(None, experiment(hardware={"device": device})), "evaluate", work
            )
    assert seen == [("cuda:1", GPUS[:2]), ("cuda:2", GPUS[::2]), ("cpu", GPUS[:1])]
    with pytest.raises(UserError, match="has 3 GPU"), one_device("cuda:3"):
        pass


@pytest.mark.cuda
def test_a_real_gpu_is_locked_by_its_uuid(tmp_path):
    with one_device("auto") as device:
        assert device == "cuda:0"
        assert [path.name[:4] for path in tmp_path.iterdir()] == ["GPU-"]
