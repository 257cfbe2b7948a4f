"""The train stage under a budget, by a clock that only its steps move."""

import shutil
import time

import pytest

from fournee.tasks.runs.past_runs import run_folder
from fournee.tasks.runs.training import Length
from fournee.tasks.stages import download, dry_run, tokenize, tokenizer, train
from fournee.training.display import progress
from fournee.training.loop import checkpointer, recorder, validator
from fournee.training.loop import run as loop
from fournee.training.loop.engine import Engine
from fournee.training.planning.plan import Plan
from fournee.training.records import History, RunSummary
from tests.workspaces import make_workspace

pytestmark = pytest.mark.slow


PLANNED, MINUTE = 36, 60.0  # steps of a minute, in a budget of 38


class Clock:
    def __init__(self):
        self.now, self.minutes_of, self.kill_at = time.monotonic(), lambda step: 1, None

    def monotonic(self):
        return self.now

    perf_counter = monotonic


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    def draw(engine, step, *others, real=Engine.draw):
        if step == clock.kill_at:
            clock.kill_at = None
            raise KeyboardInterrupt
        clock.now += MINUTE * clock.minutes_of(step)
        return real(engine, step, *others)

    for module in (loop, checkpointer, recorder, validator, progress, train):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(Engine, "draw", draw)
    return clock


@pytest.fixture(scope="module")
def planned(tmp_path_factory, tiny_model_folder, chats_file):
    settings = {
        "train": {"steps": None, "dollars": 38, "batch_size": 1, "export": "last"},
        "validation": {"every": "never"},
        "checkpoint": {"every": 12},
        "cost": {"per_hour": 60},
    }
    root = tmp_path_factory.mktemp("budget")
    workspace = make_workspace(root, tiny_model_folder, chats_file, tiny=settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(dry_run, "timing_seconds", lambda settings: 0)
        patch.setattr(dry_run, "steps_within_budget", lambda *_: PLANNED)
        for stage in (download, tokenizer, tokenize, dry_run):
            stage.run(job := workspace.job())
    # Nothing that the dry run timed on the real clock may stay in the forecast.
    (run_folder(job.layout) / "rehearsal.json").unlink()
    slow = dict.fromkeys(("validation_seconds", "saving_seconds"), 0.0)
    slow |= {"training_seconds": PLANNED * MINUTE, "stages": {}}
    Plan.read(job.layout.plan).model_copy(update=slow).write(job.layout.plan)
    return workspace


@pytest.fixture
def run(planned, clock, monkeypatch):
    """Runs the stage, and gives its summary and history. `anew` forgets what was trained."""
    monkeypatch.chdir(planned.root)

    def run(*overrides, anew=False):
        job = planned.job("tiny", overrides)
        if anew:
            shutil.rmtree(run_folder(job.layout))
        clock.now = job.started
        train.run(job)
        return RunSummary.read(job.layout.summary), History.read(job.layout.history)

    return run


def test_a_run_slowed_to_half_speed_ends_annealed_in_its_budget_and_resumes_exactly(
    run, clock, planned, monkeypatch
):
    shown = []
    monkeypatch.setattr(progress, "listeners", [shown.append])
    clock.minutes_of = lambda step: 1 if step <= 16 else 2
    summary, history = run(anew=True)
    weights = planned.weights()
    assert 34 <= summary.dollars <= 38
    assert 24 < summary.steps == len(history.steps) < PLANNED
    assert history.steps[-1].lr < 0.03 * max(step.lr for step in history.steps)
    assert (
        "the run now ends at step" in next(e for e in history.events if e.kind == "resized").message
    )
    left = {seen.done: seen.seconds_left for seen in shown if seen.label == "Training"}
    assert left[10] == pytest.approx(26 * MINUTE)
    assert left[24] == pytest.approx((summary.steps - 24) * 2 * MINUTE)
    assert Length.read(planned.layout().length).steps == PLANNED

    clock.kill_at = 25
    with pytest.raises(KeyboardInterrupt):
        run(anew=True)
    _, resumed = run()
    assert [step.lr for step in resumed.steps] == [step.lr for step in history.steps]
    assert planned.weights() == weights


def test_steps_lost_to_a_kill_and_a_dearer_machine_both_count(run, clock):
    clock.kill_at = 19
    with pytest.raises(KeyboardInterrupt):
        run(anew=True)
    summary, _ = run("cost.per_hour=120")
    dollars = 18 + 2 * (summary.steps - 12)
    assert summary.seconds == pytest.approx((18 + summary.steps - 12) * MINUTE, abs=1)
    assert 34 <= dollars <= 38
    assert summary.dollars == pytest.approx(dollars, abs=0.1)
