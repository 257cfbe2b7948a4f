"""A run that an earlier release began keeps its identities, and no other training takes them."""

import json
import logging
import re
import shutil
import tarfile

import pytest
import yaml

from fournee.flows.dvc import remote
from fournee.tasks.stages import settings as settings_stage
from fournee.tasks.workspace.mends import mended_faults
from fournee.tasks.workspace.request import read_request
from fournee.tasks.workspace.resolved import Identity, fingerprint, is_of_earlier_edition
from fournee.tasks.workspace.table import SHAPE_THE_MODEL
from fournee.training.network import hub
from tests.in_process import run
from tests.release.test_stored import STORED, steps_trained
from tests.s3_server import running_s3
from tests.tiny import write_pairs
from tests.workspaces import Workspace, make_workspace, merged


@pytest.fixture
def finished(tmp_path, monkeypatch):
    """As release 0.2 left it."""
    with tarfile.open(STORED / "0.2/finished.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="tar")
    (tmp_path / "old/steps.txt").unlink()
    monkeypatch.chdir(tmp_path / "old")
    return Workspace((tmp_path / "old").resolve())


def edit(workspace, change):
    path = workspace.root / "params.yaml"
    experiments = yaml.safe_load(path.read_bytes())["experiments"]
    path.write_text(yaml.safe_dump({"experiments": change(experiments)}))


def stays(workspace, name="tiny", *overrides):
    return is_of_earlier_edition(workspace.job(name, overrides).layout)


def test_only_the_settings_that_were_trained_stay_with_the_earlier_edition(finished):
    edit(finished, lambda known: known | {"twin": {"extends": "tiny"}})
    first = fingerprint(finished.layout())
    assert not stays(finished, "twin")
    assert not stays(finished, "tiny", "train.lr=0.5")
    assert stays(finished)
    assert fingerprint(finished.layout()) == first


def test_a_renamed_run_and_an_extension_stay_too(finished):
    after = json.dumps({"run": fingerprint(finished.layout()), "step": 8, "passes": 1})
    edit(finished, lambda known: {"small": known["tiny"], "longer": known["tiny"]})
    assert stays(finished, "small")
    assert stays(finished, "longer", f"train.after={after}", "train.steps=12")


def test_a_clone_knows_the_run_by_its_lock_file(finished):
    for ignored in ("checkpoints", ".dvc/cache", ".fournee/experiments/tiny/runs"):
        shutil.rmtree(finished.root / ignored)
    assert stays(finished)


@pytest.mark.slow
def test_new_training_is_never_served_the_rows_of_the_earlier_edition(finished, caplog):
    caplog.set_level(logging.INFO)
    edit(finished, lambda known: merged(known, {"tiny": {"train": {"lr": 0.5}}}))
    assert run(finished, until="download") == ["download"]
    assert "Reusing the data" not in caplog.text
    edit(finished, lambda known: merged(known, {"tiny": {"train": {"lr": 1e-2}}}))
    assert "train" not in run(finished, until="train")
    assert steps_trained(finished.root) == []


@pytest.mark.slow
def test_a_new_machine_finds_a_finished_run_in_a_bucket_with_no_checkpoints(finished, tmp_path):
    shutil.rmtree(finished.root / "checkpoints")
    edit(finished, lambda known: {"tiny": known["tiny"] | {"storage": "s3://release/lab"}})
    new = make_workspace(tmp_path / "new", finished.root / "model", finished.root / "chats.jsonl")
    for name in ("params.yaml", "pairs.jsonl"):
        shutil.copyfile(finished.root / name, new.root / name)
    with running_s3(tmp_path / "s3") as server:
        server.files().mkdir("release")
        settings_stage.run(new.layout())
        assert not is_of_earlier_edition(new.layout())
        remote.push(finished.root, "tiny", "s3://release/lab")
        settings_stage.run(new.layout())
    assert fingerprint(new.layout()) == fingerprint(finished.layout())


@pytest.fixture
def begun(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    """Gives a workspace in which the earlier edition has saved a step of these settings."""
    workspace = make_workspace(tmp_path, tiny_model_folder, chats_file)
    (tmp_path / "mine.py").write_text("from rules import score\n")
    (tmp_path / "rules.py").write_text("def score(answer, row): return 1\n")
    monkeypatch.chdir(tmp_path)

    def with_settings(**settings):
        workspace.write_params(tiny=settings)
        layout = workspace.job().layout
        for path in map(layout.identity, SHAPE_THE_MODEL):
            Identity.read(path).bare().write(path)
        layout.aliases.unlink()
        (layout.checkpoints / fingerprint(layout) / "step-2").mkdir(parents=True)
        return workspace

    return with_settings


def test_it_is_told_of_unwatched_imports_and_held_to_them_from_then_on(begun, caplog):
    workspace = begun(train={"rewards": ["mine.py:score"]})
    assert stays(workspace)
    assert "An edit of rules.py would have gone unnoticed." in caplog.text
    name, anew = re.findall(r"`fournee run (\S+) --name (\S+)`", caplog.text)[0]
    advised = read_request(workspace.root, name, [], anew)
    advised.resolution.write(advised.layout)
    assert not is_of_earlier_edition(advised.layout)
    assert mended_faults(advised.layout) == []

    rules = workspace.root / "rules.py"
    first = rules.read_text()
    rules.write_text(first.replace("1", "-1"))
    assert not stays(workspace)
    rules.write_text(first)
    assert stays(workspace)


@pytest.mark.slow
def test_its_own_objective_goes_on_with_the_chosen_answers_and_is_told(begun, tmp_path):
    (tmp_path / "objective.py").write_text(
        "from fournee.training import Loss, Objective\n"
        "class Mine(Objective):\n"
        "    def loss(self, scores): return Loss(-scores.log_probs.sum())\n"
    )
    train = {"objective": "objective.py:Mine", "steps": 2}
    workspace = begun(data=write_pairs(tmp_path / "pairs.jsonl"), train=train)
    assert stays(workspace)
    shutil.rmtree(workspace.layout().checkpoints)  # its step is an empty folder
    assert "train" in run(workspace, until="train")
    assert mended_faults(workspace.layout()) == [
        "objective.py:Mine was given only the chosen or good answers."
    ]


def test_it_does_not_go_on_with_another_commit_of_its_teacher(begun, monkeypatch):
    monkeypatch.setattr(hub, "pin", lambda *_: "a" * 40)
    workspace = begun(train={"teacher": "org/large"})
    monkeypatch.setattr(hub, "pin", lambda *_: "b" * 40)
    assert not stays(workspace)
    monkeypatch.setattr(hub, "pin", lambda *_: "a" * 40)
    assert stays(workspace)


@pytest.mark.parametrize("spelt", [[], ["data.max_length=2048", "data.too_long=truncate"]])
def test_it_keeps_the_length_that_was_the_default(begun, spelt):
    job = begun(data={"max_length": None}).job(overrides=spelt)
    assert is_of_earlier_edition(job.layout)
    assert job.settings.data.model_dump(exclude_unset=True)["max_length"] == 2048


def test_it_is_told_only_of_the_faults_that_touched_it(finished):
    def faults(name, *overrides):
        return " ".join(mended_faults(finished.job(name, overrides).layout))

    assert faults("tiny") == faults("taught") == ""
    plan = finished.layout("taught").plan
    fields = json.loads(plan.read_bytes())
    plan.unlink()
    plan.write_text(json.dumps(fields | {"padded_because": "it adds an auxiliary router loss"}))
    assert faults("taught") == "The router's auxiliary loss was left out."

    summary = finished.layout().tokens / "summary.json"
    fields = json.loads(summary.read_bytes())
    fields["sources"][0]["shape"] = "plain text"
    summary.unlink()
    summary.write_text(json.dumps(fields | {"truncated": 300}))
    assert "pairs.jsonl was learnt as plain text, and is now read as" in faults("tiny")
    assert "rows were cut at 64 tokens" in faults("tiny")
