"""The dry run and the train stage, called in this process."""

import math
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from fournee.tasks.runs.past_runs import run_folder
from fournee.tasks.runs.training import Length, OpenRun
from fournee.tasks.stages import download, dry_run, tokenize, tokenizer, train
from fournee.training import FourneeError
from fournee.training.checkpoints.folder import list_checkpoints, step_of
from fournee.training.errors import Paused, Stopped
from fournee.training.loop.forward_only import ForwardOnly
from fournee.training.loop.journal import read_journal
from fournee.training.models import merging
from fournee.training.records import History, Profile
from tests.s3_server import running_s3
from tests.tiny import write_pairs
from tests.workspaces import make_workspace

pytestmark = pytest.mark.slow


LONGER = {"train": {"steps": 12, "batch_size": 36}, "checkpoint": {"every": 100}}
SIGNALLER = """
import os
from fournee.training import Callback

class Signaller(Callback):
    def on_step_start(self, step):
        if step == 3 and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
"""
SCALED = """
from fournee.training import Loss, Objective

class Scaled(Objective):
    def loss(self, scores):
        return Loss(-FACTOR * scores.log_probs.sum())
"""


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_workspace(tmp_path, tiny_model_folder, chats_file, tiny=LONGER)


def after_dry_run(workspace, name="tiny", **experiment):
    if experiment:
        workspace.write_params(tiny=LONGER, **{name: experiment})
    job = workspace.job(name)
    for stage in (download, tokenizer, tokenize, dry_run):
        stage.run(job)
    return job


def unbroken(workspace):
    train.run(after_dry_run(workspace))
    return workspace.weights()


def saved(job):
    return [step_of(path) for path in list_checkpoints(run_folder(job.layout))]


def test_the_forecast_of_memory_counts_the_export(workspace, monkeypatch):
    exports = []
    real = OpenRun.export
    monkeypatch.setattr(OpenRun, "export", lambda *given: exports.append(real(*given)))
    monkeypatch.setattr(dry_run, "peak_memory", lambda device: len(exports) * 2**40)
    after_dry_run(workspace)
    assert workspace.read("outputs/tiny/plan.json")["peak_memory_bytes"] == 2**40


def test_training_goes_on_from_the_dry_run_and_is_measured_as_it_was_forecast(workspace):
    job = after_dry_run(workspace, "priced", cost={"per_hour": 3600})
    assert saved(job)[-1] == 4
    train.run(job)

    plan, measured = (workspace.read(f"outputs/priced/{name}.json") for name in ("plan", "train"))
    for figures in (plan, measured):
        assert min(figures[key] for key in ("seconds", "peak_memory_bytes", "disk_bytes")) > 0
        assert figures["dollars"] == pytest.approx(figures["seconds"], rel=0.01)
    assert measured["steps"] == 12
    assert [step.step for step in History.read(job.layout.history).steps] == list(range(1, 13))


def test_windows_pause_validate_and_end_with_the_weights_of_an_unbroken_run(workspace):
    job = after_dry_run(workspace, "nightly", window={"hours": 1e-9})
    for step in range(5, 12):
        with pytest.raises(Paused, match=f"step {step} of 12"):
            train.run(job)
    train.run(job)

    paused = [e.message for e in History.read(job.layout.history).events if e.kind == "paused"]
    assert paused[0].startswith("Step 5: validation loss")
    assert workspace.weights("nightly") == unbroken(workspace)


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_and_stops(sent, workspace, monkeypatch):
    (workspace.root / "watch.py").write_text(SIGNALLER)
    job = after_dry_run(workspace, "signalled", train={"callbacks": ["watch.py:Signaller"]})
    monkeypatch.setitem(os.environ, "SIGNAL", str(int(sent)))
    with pytest.raises(Stopped, match=f"{sent.name} at step 3"):
        train.run(job)
    assert saved(job)[-1] == 3


def test_a_cap_refuses_a_dear_run_and_stops_one_that_reaches_it(workspace):
    job = after_dry_run(workspace)
    workspace.write_params(tiny=LONGER | {"cost": {"per_hour": 1e9, "cap": 1}})
    with pytest.raises(FourneeError, match=r"cost\.cap"):
        dry_run.run(workspace.job())
    with pytest.raises(Stopped, match=r"cost\.cap.*step 5"):
        train.run(workspace.job())
    assert saved(job)[-1] == 5


def test_with_saves_turned_off_no_checkpoint_is_left(workspace):
    job = after_dry_run(workspace, "unsaved", checkpoint={"every": "never"})
    train.run(job)
    assert saved(job) == []
    assert workspace.weights("unsaved") == unbroken(workspace)


def test_a_budgeted_run_keeps_its_length_through_new_prices(workspace, monkeypatch):
    def priced(per_hour):
        budget = {"train": {"steps": None, "dollars": 1}, "cost": {"per_hour": per_hour}}
        return after_dry_run(workspace, "budget", **budget)

    monkeypatch.setattr(dry_run, "timing_seconds", lambda settings: 0)
    monkeypatch.setattr(dry_run, "steps_within_budget", lambda s, _: int(12 / s.cost.per_hour))
    older = priced(1).layout.length.read_bytes()
    job = priced(2)
    train.run(job)
    job.layout.length.write_bytes(older)  # DVC restores the dry run of the first price
    train.run(job)
    assert workspace.read("outputs/budget/train.json")["steps"] == 6

    shutil.rmtree(job.layout.checkpoints)
    assert Length.read(priced(3).layout.length).steps == 6


def test_a_file_of_pairs_gives_dpo_and_other_betas_share_its_reference(workspace, monkeypatch):
    pairs = write_pairs(workspace.root / "pairs.jsonl")
    job = after_dry_run(workspace, "polite", data=pairs, train={"batch_size": 8})
    assert Profile.read(run_folder(job.layout) / "rehearsal.json").method.objective == "dpo"
    train.run(job)
    history = History.read(job.layout.history)
    assert history.steps[0].loss == pytest.approx(math.log(2), abs=1e-5)
    assert history.validations[-1].figures["accuracy"] == 1

    monkeypatch.setattr(ForwardOnly, "summed_log_probs", lambda *_: pytest.fail("Scored again."))
    train.run(after_dry_run(workspace, "firm", data=pairs, train={"batch_size": 8, "beta": 1}))
    assert workspace.weights("firm") != workspace.weights("polite")


def test_a_new_machine_takes_the_reference_from_the_bucket(
    workspace, tmp_path_factory, monkeypatch
):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        pairs = write_pairs(workspace.root / "pairs.jsonl")
        polite = {"data": pairs, "train": {"batch_size": 8}, "storage": server.new_bucket()}
        job = after_dry_run(workspace, "polite", **polite)
        elsewhere = tmp_path_factory.mktemp("new")
        new = make_workspace(elsewhere, workspace.root / "model", workspace.root / "chats.jsonl")
        write_pairs(new.root / "pairs.jsonl")
        monkeypatch.chdir(new.root)
        monkeypatch.setattr(
            ForwardOnly, "summed_log_probs", lambda *_: pytest.fail("Scored again.")
        )
        train.run(after_dry_run(new, "polite", **polite))
    monkeypatch.chdir(workspace.root)
    train.run(workspace.job(job.layout.name, ["storage=null"]))
    assert new.weights("polite") == workspace.weights("polite")


def test_an_objective_in_a_users_file_is_trained_and_an_edit_makes_a_new_run(workspace):
    def run_with(factor):
        (workspace.root / "mine.py").write_text(SCALED.replace("FACTOR", factor))
        job = after_dry_run(workspace, "scaled", train={"objective": "mine.py:Scaled"})
        return run_folder(job.layout), read_journal(run_folder(job.layout)).steps[0].loss

    (folder, loss), (other_folder, tenfold) = run_with("1"), run_with("10")
    assert folder != other_folder
    assert tenfold == pytest.approx(10 * loss)


def test_lora_keeps_its_adapter_and_a_wrong_merge_fails_the_stage(workspace, monkeypatch):
    tied = {"config": {"tie_word_embeddings": True}, "lora": {"targets": ["embed_tokens"]}}
    weights = workspace.root / "model/model.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if k != "lm_head.weight"}, weights)
    job = after_dry_run(workspace, "adapted", model=tied)
    with monkeypatch.context() as broken:
        broken.setattr(merging, "_untie_adapted_embeddings", lambda model: None)
        with pytest.raises(FourneeError, match="Loaded again, the export has a loss of"):
            train.run(job)
    assert not job.layout.model.exists()

    train.run(job)
    assert (job.layout.model / "adapter/adapter_model.safetensors").exists()
