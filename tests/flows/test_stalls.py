"""What counts as standing still, on a clock that the test turns, and then with real processes."""

import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from fournee.flows.stalls import StallDetector, Usage, watching_for_stall
from fournee.tasks.launch import gpu_locks
from fournee.tasks.workspace.layout import Layout
from fournee.training.display import progress
from fournee.training.display.progress import ProgressSnapshot
from fournee.training.errors import FourneeError, KilledError
from fournee.training.settings.finish import FinishSettings

IDLE, COMPUTING, DOWNLOADING = (0.002, 100), (1, 0), (0.01, 200_000)  # cores, bytes a second

STAGE = """\
import sys, time
from pathlib import Path
from fournee.tasks.workspace.bookkeeping.attempt import Attempt
from fournee.tasks.workspace.layout import Layout
from fournee.training.system.locks import file_lock
from fournee.training.display.progress import ProgressSnapshot

layout = Layout(Path.cwd(), "tiny")
wait = ProgressSnapshot(label="", done=0, total=None, unit="", is_wait=True)
with file_lock(layout.lock("stage")):
    Attempt(stage=sys.argv[1], progress=wait).write(layout.attempt)
    time.sleep(1.5)
    Path("waited").touch()
    Attempt(stage=sys.argv[1]).write(layout.attempt)
    time.sleep(600)
"""


def counted(done, unit="rows"):
    return ProgressSnapshot(label="Working", done=done, total=1000, unit=unit)


@pytest.mark.parametrize(
    ("stage", "progress_at", "rates", "stalls_at"),
    [
        ("push", lambda minute: None, IDLE, 11),
        ("download", lambda minute: None, DOWNLOADING, None),
        ("export", lambda minute: None, COMPUTING, None),
        ("export", lambda minute: counted(1000), COMPUTING, None),
        ("evaluate", counted, IDLE, None),  # a slow judge
        ("evaluate", lambda minute: counted(3), IDLE, 11),
        ("evaluate", lambda minute: counted(3), COMPUTING, 61),  # a hung GPU
        ("train", lambda minute: None, IDLE, 11),  # before its first step
        ("train", lambda minute: counted(3, "steps"), COMPUTING, 11),
        ("train", lambda minute: counted(minute // 9, "steps"), COMPUTING, None),
    ],
)
def test_the_minute_at_which_a_stage_has_stalled(stage, progress_at, rates, stalls_at):
    detector, (cores, io) = StallDetector(limit=600, now=0), rates

    def has_stalled(minute):
        now = 60 * minute
        return detector.observe(stage, progress_at(minute), Usage(cores * now, io * now), now)

    assert next(filter(has_stalled, range(600)), None) == stalls_at


@pytest.mark.slow
def test_a_stage_other_than_training_is_ended_when_it_hangs_and_not_while_it_queues(tmp_path):
    settings = SimpleNamespace(
        hardware=SimpleNamespace(slurm=None), finish=FinishSettings(stall_minutes=0.01)
    )
    resolution = SimpleNamespace(settings=settings)
    request = SimpleNamespace(layout=Layout(tmp_path, "tiny"), resolution=resolution)
    stalled = pytest.raises(KilledError, match="The push stage of tiny made no progress")
    with stalled, watching_for_stall(request, "push"):
        subprocess.run([sys.executable, "-c", STAGE, "push"], cwd=tmp_path, timeout=120)
        raise FourneeError("It was killed.")
    assert (tmp_path / "waited").exists()


def test_a_wait_for_a_gpu_is_marked_as_queueing(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURNEE_GPU_LOCKS", str(tmp_path))
    with ExitStack() as other_run:
        other_run.enter_context(gpu_locks.claim(["GPU-a"], 1))
        shown = []
        monkeypatch.setattr(progress, "listeners", [shown.append, lambda _: other_run.close()])
        with gpu_locks.claim(["GPU-a"], 1):
            waiting, afterwards = shown
    assert waiting.is_wait and str(waiting).startswith("Waiting for 1 free GPU")
    assert afterwards is None
