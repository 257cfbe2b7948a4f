"""Sweeps of real tiny runs."""

import os
import signal
from contextlib import chdir

import pytest

from fournee.flows.sweep import Sweep, run_sweep
from fournee.tasks.commands.sweep_design import design_sweep
from fournee.training.errors import UserError
from tests import in_process
from tests.workspaces import ending, make_workspace, wait_until

pytestmark = pytest.mark.slow


TINY = {"train": {"steps": 20}, "checkpoint": {"every": 4}}


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file):
    return make_workspace(tmp_path, tiny_model_folder, chats_file, tiny=TINY)


@pytest.mark.drill
def test_a_killed_sweep_resumes_and_gives_up_a_hopeless_trial(workspace, prefect_server):
    command = ("sweep", "tiny", "--vary", "train.lr=1e-2,3e-3,1e-7", "--name", "rates")
    with ending(workspace.start("fournee", *command)) as killed:
        wait_until(lambda: workspace.is_at("dry_run", "rates-2") or killed.poll(), seconds=900)
        os.killpg(killed.pid, signal.SIGKILL)
    with workspace.counting_stages("rates-1") as repeated:
        table = workspace.fournee(*command, timeout=1200).stdout

    assert repeated == []
    results = workspace.read("sweeps/rates/sweep.json")
    assert [(t["experiment"], t["state"], t["steps"]) for t in results["trials"]] == [
        ("rates-1", "finished", 20),
        ("rates-2", "finished", 20),
        ("rates-3", "stopped early", 8),
    ]
    assert "stopped early" in table
    first, last = (workspace.layout(f"rates-{n}").tokens / "summary.json" for n in (1, 3))
    assert first.samefile(last)


@pytest.fixture
def sweep(workspace, monkeypatch):
    """Runs a sweep's stages in this process, with no Prefect."""

    def run_experiment(name, overrides, until, as_name):
        in_process.run(workspace, name, until, overrides=overrides, as_name=as_name)

    monkeypatch.setattr("fournee.flows.sweep.run_experiment", run_experiment)
    monkeypatch.setattr("fournee.flows.sweep._as_flow", lambda name, work: work())

    def run(*vary, overrides=(), stop_early=False):
        design = design_sweep(workspace.root, "tiny", vary, overrides, None)
        with chdir(workspace.root):
            return run_sweep(Sweep(workspace.root, "s", design, design.grid_size, stop_early))

    return run


def test_a_hopeless_trial_is_given_up(sweep):
    trials = sweep("train.lr=1e-2,3e-3,1e-7", stop_early=True).trials
    assert [(trial.state, trial.steps) for trial in trials][1:] == [
        ("finished", 20),
        ("stopped early", 8),
    ]


def test_a_trial_that_diverges_or_is_refused_does_not_end_the_sweep(sweep):
    brief = ["train.steps=8", "repair.rollbacks=0"]
    results = sweep("train.lr=1e-2,1e30,1e-4", "train.final_lr=0,1e-3", overrides=brief)
    states = [trial.state for trial in results.trials]
    assert states == [*3 * ["finished"], *2 * ["diverged"], "failed"]
    assert "final_lr" in results.trials[-1].reason


def test_a_sweep_names_no_winner_inside_the_noise(sweep):
    results = sweep("train.lr=1e-2,1e-6", "train.precision=auto,fp32", overrides=["train.steps=6"])
    assert [results.best, *results.tied] == ["s-1", "s-2"]  # the same run, twice
    assert results.conclusion.startswith("No clear winner")


def test_a_sweep_over_depth_fits_quality_to_compute(sweep, workspace):
    new = ["tokenizer.vocab_size=300", "train.lr=null", "train.steps=8"]
    results = sweep("model.depth=1,2", overrides=new)
    assert results.objective == "bits_per_byte"
    for trial in results.trials:
        assert (
            trial.score
            == workspace.read(f"outputs/{trial.experiment}/metrics.json")["bits_per_byte"]
        )
        assert results.law.at(trial.flops) == pytest.approx(trial.score)
    assert "against compute" in (workspace.root / "sweeps/s/sweep.html").read_text()


def test_a_refusal_before_any_trial_has_finished_costs_no_trial(sweep, workspace):
    (workspace.root / "chats.jsonl").rename(workspace.root / "away")
    with pytest.raises(UserError, match=r"chats\.jsonl"):
        sweep("train.steps=2,3")
    (workspace.root / "away").rename(workspace.root / "chats.jsonl")
    assert [trial.state for trial in sweep("train.steps=2,3").trials] == 2 * ["finished"]
