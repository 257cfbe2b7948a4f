import subprocess
import sys
import threading
import time

import pytest

from fournee.tasks.launch import gpu_locks
from fournee.tasks.launch.gpu_locks import claim, one_device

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


@pytest.mark.cuda
def test_a_real_gpu_is_locked_by_its_uuid(tmp_path):
    with one_device("auto") as device:
        assert device == "cuda:0"
        assert [path.name[:4] for path in tmp_path.iterdir()] == ["GPU-"]
