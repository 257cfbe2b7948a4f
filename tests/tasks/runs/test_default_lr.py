"""A run with no lr, length or batch, through the real stages."""

import signal
from contextlib import chdir

import pytest

from fournee.tasks.commands.extension import extension_of
from fournee.tasks.runs.past_runs import read_run, run_folder
from fournee.tasks.runs.training import Length
from fournee.tasks.stages import download, dry_run, tokenize, tokenizer, train
from fournee.training.errors import Paused, Stopped, UserError
from fournee.training.loop.lr_trials import LrTrials
from fournee.training.planning.formatting import describe
from fournee.training.planning.plan import Plan
from fournee.training.records import History, Profile
from tests.tiny import write_chats
from tests.workspaces import make_workspace

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("default_lr")]

DEFAULTS = {
    "train": {"steps": None, "batch_size": None, "lr": None},
    "checkpoint": {"every": "10 minutes"},
}


def run(job, *stages):
    for stage in (download, tokenizer, tokenize, *stages):
        stage.run(job)
    return job


def rates_and_losses(job):
    return [(step.lr, step.loss) for step in History.read(job.layout.history).steps]


@pytest.fixture(scope="module")
def searched(tmp_path_factory, tiny_model_folder, chats_file):
    root = tmp_path_factory.mktemp("default_lr")
    others = {name: {} for name in ("given", "moved", "capped", "longer", "twenty")}
    workspace = make_workspace(root, tiny_model_folder, chats_file, tiny=DEFAULTS, **others)
    with chdir(root):
        job = run(workspace.job(), dry_run, train)
        yield workspace, job, Plan.read(job.layout.plan)


@pytest.fixture
def tried(monkeypatch):
    """The rates of the trials that run."""
    rates, real = [], LrTrials.run
    monkeypatch.setattr(LrTrials, "run", lambda s, lr, f: rates.append(lr) or real(s, lr, f))
    return rates


def test_the_plan_shows_the_choice_and_training_and_the_doctor_take_it(searched):
    workspace, job, plan = searched
    lr, trials = plan.method.lr, plan.lr_trials
    assert (plan.steps, plan.method.batch_size, plan.passes) == (105, 4, 5)
    assert len(trials) >= 3
    assert f"{lr:g}, from {len(trials)} trials of 16 steps" in describe(plan)
    assert plan.lr_search_seconds == sum(trial.seconds for trial in trials) > 0
    assert not [warning for warning in plan.warnings if "repeats" in warning or "lr" in warning]
    assert max(rates_and_losses(job))[0] == lr
    recipe = read_run(workspace.root, "tiny").train
    assert (recipe.lr, recipe.batch_size, recipe.passes) == (lr, 4, 5)


def test_trials_leave_no_trace_and_a_given_lr_is_left_alone(searched, tried):
    workspace, job, plan = searched
    given = run(workspace.job("given", [f"train.lr={plan.method.lr}"]), dry_run, train)
    assert not tried
    assert rates_and_losses(given) == rates_and_losses(job)
    assert workspace.weights("given") == workspace.weights()
    assert "lr" not in given.layout.length.read_text()


def test_a_stopped_search_resumes_and_a_checkpoint_alone_pins_its_lr(searched, tried, monkeypatch):
    workspace, _, plan = searched
    job, real = run(workspace.job("moved", ["window.passes=3"])), LrTrials.run

    def stopped_in_the_second(self, lr, after_step):
        if len(tried) == 1:
            signal.raise_signal(signal.SIGTERM)
        return real(self, lr, after_step)

    with monkeypatch.context() as patched, pytest.raises(Stopped, match="search was stopped"):
        patched.setattr(LrTrials, "run", stopped_in_the_second)
        dry_run.run(job)
    dry_run.run(job)
    rates = [trial.lr for trial in plan.lr_trials]
    assert tried == [*rates[:2], *rates[1:]]

    with pytest.raises(Paused):
        train.run(job)
    for record in workspace.root.glob("**/moved/**/length*.json"):
        record.unlink()
    (run_folder(job.layout) / "rehearsal.json").unlink()
    dry_run.run(job)
    train.run(job)
    assert len(tried) == len(rates) + 1
    assert workspace.weights("moved") == workspace.weights()


def test_the_cap_counts_the_trials_before_any_runs(searched, tried):
    workspace, *_ = searched
    capped = run(workspace.job("capped", ["cost.per_hour=3600"]), dry_run)
    bill = Plan.read(capped.layout.plan).total_dollars
    profile = run_folder(capped.layout) / "rehearsal.json"
    known = Profile.read(profile)
    known.model_copy(update={"lr_trials": []}).write(profile)
    tried.clear()
    with pytest.raises(UserError, match=r"cost\.cap"):
        dry_run.run(workspace.job("capped", ["cost.per_hour=3600", f"cost.cap={bill + 1e-3}"]))
    assert not tried


def test_an_extension_keeps_the_lr_and_the_batch(searched, tried):
    workspace, job, plan = searched
    longer = run(workspace.job("longer", extension_of(job, ["train.steps=110"])), dry_run, train)
    added = History.read(longer.layout.history).steps[105:]
    assert not tried
    assert Length.read(longer.layout.length) == Length(steps=110, lr=plan.method.lr)
    assert (added[0].lr, {step.samples for step in added}) == (plan.method.lr, {4})


def test_twenty_examples_get_enough_steps_and_are_told_what_they_lack(searched, tried):
    workspace, *_ = searched
    write_chats(workspace.root / "twenty.jsonl", rows=20)
    job = run(workspace.job("twenty", ["data.source=twenty.jsonl"]), dry_run)
    text = " ".join(describe(plan := Plan.read(job.layout.plan)).split())
    assert not tried
    assert plan.steps >= 100
    assert "trials need 8 validation rows" in text
    assert "The data repeats" not in text
