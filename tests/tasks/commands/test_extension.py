"""Training a finished run for longer, with the stages called in this process."""

import logging
import shutil

import pytest

from fournee.tasks.commands.extension import extension_of
from fournee.tasks.stages import download, dry_run, tokenize, tokenizer, train
from fournee.tasks.workspace.request import read_request, recorded
from fournee.training import FourneeError
from fournee.training.batching.order import SampleOrder
from fournee.training.records import History
from tests.workspaces import make_workspace

pytestmark = pytest.mark.slow


STEADY = {"schedule": "constant", "warmup": 2, "export": "last"}


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_workspace(tmp_path, tiny_model_folder, chats_file)


def trained(workspace, name):
    job = workspace.job(name)
    for stage in (download, tokenizer, tokenize, dry_run, train):
        stage.run(job)
    return job


def extended(workspace, job, name, *overrides):
    request = read_request(workspace.root, job.layout.name, extension_of(job, overrides), name)
    with recorded(request):
        return trained(workspace, name)


def files_of(*folders):
    return {path: path.read_bytes() for f in folders for path in f.rglob("*") if path.is_file()}


def test_at_a_steady_rate_two_extensions_give_the_weights_of_one_long_run(workspace):
    workspace.write_params(tiny={"train": STEADY}, long={"train": {"steps": 11}})
    longer = extended(workspace, trained(workspace, "tiny"), "longer", "train.steps=8")
    shutil.rmtree(workspace.layout().checkpoints)
    extended(workspace, longer, "longest", "train.steps=11")
    trained(workspace, "long")
    assert workspace.weights("longest") == workspace.weights("long")


def test_an_annealed_run_gets_a_new_schedule_and_is_left_as_it_is(workspace, caplog):
    job = trained(workspace, "tiny")
    before = files_of(job.layout.outputs, job.layout.checkpoints)
    with caplog.at_level(logging.INFO):
        longer = extended(workspace, job, "longer", "train.steps=16", "train.warmup=0.2")

    assert "Steps 7 to 16 are added" in caplog.text
    assert "a new cosine schedule: it rises to 0.01 in 2 steps, and ends at 0." in caplog.text
    old, new = (History.read(each.layout.history) for each in (job, longer))
    assert new.steps[:6] == old.steps
    assert [step.lr for step in new.steps[6:8]] == pytest.approx([0.005, 0.01])
    assert new.steps[-1].lr < 0.001
    assert len({validation.tokens for validation in new.validations}) == 1
    assert files_of(job.layout.outputs, job.layout.checkpoints) == before

    for overrides, message in [
        ((), "Give the new length"),
        (("train.steps=5",), "has 6 steps, and the new length comes to 5"),
        (("train.steps=9", "train.batch_size=2"), "but not train.batch_size"),
    ]:
        with pytest.raises(FourneeError, match=message):
            extended(workspace, job, "wrong", *overrides)
    workspace.write_params(tiny={"push": {"repo": "me/model"}})
    overrides = extension_of(workspace.job(), ["train.steps=9"])
    assert read_request(workspace.root, "tiny", overrides).resolution.settings.push.repo is None

    shutil.rmtree(job.layout.checkpoints)
    with pytest.raises(FourneeError, match=r"deleted or never saved.*model.experiment: tiny"):
        extension_of(job, ["train.steps=9"])


def test_no_sample_is_skipped_after_a_short_last_step():
    first = SampleOrder(10, 4, seed=0, limit=10)
    longer = SampleOrder(10, 4, seed=0, limit=20, inherited=(3, 10))
    second_pass = [index for step in (4, 5, 6) for index in longer.draws(step)[1]]
    assert sorted(second_pass) == list(range(10))
    assert longer.steps_for(20) == 6
    assert longer.draws(3)[1].tolist() == first.draws(3)[1].tolist()
