"""A run that an earlier release began keeps its edition, and no other training takes it."""

import json
import logging
import re
import shutil

import pytest
import yaml
from dvc.repo import Repo

from fournee.tasks.commands.history import result_lines
from fournee.tasks.stages.settings import prepare
from fournee.tasks.workspace.bookkeeping.marks import mark_of
from fournee.tasks.workspace.migrations import legacy_results
from fournee.tasks.workspace.migrations.known_faults import known_faults
from fournee.tasks.workspace.migrations.unrecorded_runs import _legacy_identities
from fournee.tasks.workspace.removal import plan_removal, remove, remove_from_storage
from fournee.tasks.workspace.request import read_request
from fournee.tasks.workspace.resolved import ParentExport, fingerprint
from fournee.tasks.workspace.results.dvc_repo import listings, object_path
from fournee.tasks.workspace.root import enter_workspace
from fournee.training.network import hub
from fournee.training.network.bucket import Bucket
from fournee.training.settings.editions import EDITION
from tests.in_process import run, steps_trained
from tests.release.test_stored import unpacked
from tests.tiny import write_pairs
from tests.workspaces import Workspace, make_workspace, merged


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A finished workspace as a release left it, which no command has opened yet."""

    def of(release="0.2"):
        monkeypatch.chdir(root := unpacked(release, "finished", tmp_path))
        return Workspace(root)

    return of


@pytest.fixture
def finished(stored):
    workspace = stored()
    enter_workspace()
    return workspace


def edit(workspace, change):
    path = workspace.root / "params.yaml"
    experiments = yaml.safe_load(path.read_bytes())["experiments"]
    path.write_text(yaml.safe_dump({"experiments": change(experiments)}))


def edition(workspace, name="tiny", *overrides):
    return prepare(workspace.layout(name), overrides).run.edition


def test_only_the_settings_that_were_trained_keep_their_edition(finished):
    edit(finished, lambda known: known | {"twin": {"extends": "tiny"}})
    (first,) = finished.layout().checkpoints.iterdir()
    assert edition(finished, "twin") == edition(finished, "tiny", "train.lr=0.5") == EDITION
    assert edition(finished) == 2
    assert fingerprint(finished.layout()) == first.name


def test_a_renamed_run_and_an_extension_keep_it_too(finished):
    after = json.dumps({"run": fingerprint(finished.layout()), "step": 8, "passes": 1})
    edit(finished, lambda known: {"small": known["tiny"], "longer": known["tiny"]})
    assert edition(finished, "small") == 2
    assert edition(finished, "longer", f"train.after={after}", "train.steps=12") == 2


@pytest.mark.slow
def test_history_marks_and_earlier_models_come_along(stored):
    workspace = stored("0.3.dev0")
    layout = workspace.layout()
    current = next(path.parent.name for path in layout.checkpoints.glob("*/step-8"))
    marks = {"format": 1, "experiments": {"tiny": {"mark": "stable", "run": f"{current}abcd"}}}
    (workspace.root / "marks.json").write_text(json.dumps(marks))
    shutil.rmtree(layout.checkpoints)
    enter_workspace()
    first, second = result_lines(workspace.root, "tiny")
    assert (first.steps, first.current, second.current) == (2, False, True)
    assert first.loss > 0 and second.changes == ["train.steps changed from 2 to 8"]
    assert mark_of(layout) == "stable"
    edit(workspace, lambda known: merged(known, {"tiny": {"train": {"steps": 2}}}))
    assert run(workspace, until="train") == ["dry_run"]
    assert workspace.read("outputs/tiny/train.json")["steps"] == 2
    assert not layout.aside.exists()


@pytest.mark.slow
def test_a_clone_that_is_opened_before_dvc_pull_trains_nothing(stored, tmp_path):
    workspace = stored()
    (workspace.root / ".dvc/cache").rename(tmp_path / "remote")
    for ignored in ("checkpoints", "outputs", "prepared", ".fournee/experiments/tiny/runs"):
        shutil.rmtree(workspace.root / ignored)
    enter_workspace()
    config = {"remote": {"old": {"url": str(tmp_path / "remote")}}}
    with Repo(str(workspace.root), config=config) as repo:
        repo.pull(["download@tiny", "tokenizer@tiny", "tokenize@tiny", "train@tiny"], remote="old")
    assert "train" not in run(workspace, until="train")


@pytest.mark.slow
def test_a_run_that_was_never_recorded_is_found_by_its_settings(stored, caplog):
    """As 0.1 left each run but the current one. New training never gets that edition's rows."""
    caplog.set_level(logging.INFO)
    workspace = stored("0.1")
    for folder in (".fournee", "checkpoints"):
        shutil.rmtree(workspace.root / folder)
    weights = workspace.weights()
    assert edition(workspace) == 2
    assert run(workspace, overrides=["train.lr=0.5"], until="download") == ["download"]
    assert "Reusing the data" not in caplog.text
    assert "train" not in run(workspace, until="train")
    assert (workspace.weights(), steps_trained(workspace)) == (weights, [])


@pytest.mark.slow
def test_a_finished_run_in_an_old_bucket_needs_no_checkpoints_and_can_be_removed(
    stored, tmp_path, s3
):
    old, storage = stored(), s3.new_bucket()
    bucket, cache = Bucket.at(storage), old.root / ".dvc/cache"
    entries, read = legacy_results.run_cache_entries(old.root, "tiny"), (bucket / "dvc").read
    s3.files().put(str(cache), f"{storage.removeprefix('s3://')}/dvc", recursive=True)
    stages = {e.stage: [*e.objects(read), str(path.relative_to(cache))] for path, e in entries}
    bucket.write("experiments/tiny.json", json.dumps({"format": 1, "stages": stages}).encode())

    edit(old, lambda known: {"tiny": known["tiny"] | {"storage": storage}})
    new = make_workspace(tmp_path / "new", old.root / "model", old.root / "chats.jsonl")
    for name in ("params.yaml", "pairs.jsonl", "watch.py"):
        shutil.copyfile(old.root / name, new.root / name)
    assert run(new, until="train") == ["dry_run"]
    assert new.weights() == old.weights()

    remove_from_storage("tiny", storage)
    left = [read(name) for name in (bucket / "dvc").names()]
    assert old.weights() not in left and old.weights("short") in left


def test_remove_frees_what_the_old_cache_held(finished):
    weights = finished.weights("rewarded")
    remove(plan_removal(finished.root, "rewarded"))
    cached = [path.read_bytes() for path in finished.root.glob(".dvc/cache/files/*/*/*")]
    assert weights not in cached and finished.weights() in cached
    assert edition(finished, "rewarded") == EDITION


@pytest.mark.slow
def test_a_model_that_was_cached_without_weights_is_exported_again(stored):
    """A .dvcignore could keep them out."""
    workspace = stored()
    weights, read = workspace.weights(), legacy_results.cache_reader(workspace.root)
    entries = legacy_results.locked_entries(workspace.root)
    train = next(entry for entry in entries if (entry.stage, entry.experiment) == ("train", "tiny"))
    files = {name: md5 for name, md5 in train.files(read).items() if "safetensors" not in name}
    ((digest, listing),) = listings(files).items()
    (path := workspace.root / ".dvc/cache" / object_path(digest)).parent.mkdir(exist_ok=True)
    path.write_bytes(listing)
    lock = workspace.root / "dvc.lock"
    lock.write_text(lock.read_text().replace(train.outs["outputs/tiny/model"], digest))
    for gone in (".dvc/cache/runs", ".fournee/experiments/tiny/runs", "outputs/tiny/model"):
        shutil.rmtree(workspace.root / gone)
    assert run(workspace, until="train") == ["train"]
    assert (workspace.weights(), steps_trained(workspace)) == (weights, [])


@pytest.fixture
def begun(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    """Gives a workspace in which edition 2 has saved a step of these settings."""
    workspace = make_workspace(tmp_path, tiny_model_folder, chats_file)
    (tmp_path / "mine.py").write_text("from rules import score\n")
    (tmp_path / "rules.py").write_text("def score(answer, row): return 1\n")
    monkeypatch.chdir(tmp_path)

    def with_settings(**settings):
        workspace.write_params(tiny=settings)
        written = dict(_legacy_identities(tmp_path, read_request(tmp_path, "tiny").resolution))[2]
        folder = legacy_results.legacy_fingerprint(written, ParentExport())
        (workspace.layout().checkpoints / folder / "step-2").mkdir(parents=True)
        return workspace

    return with_settings


def test_it_is_told_of_unwatched_imports_and_held_to_them_from_then_on(begun, caplog):
    workspace = begun(train={"rewards": ["mine.py:score"]})
    assert edition(workspace) == 2
    assert "An edit of rules.py would have gone unnoticed." in caplog.text
    name, anew = re.findall(r"`fournee run (\S+) --name (\S+)`", caplog.text)[0]
    assert read_request(workspace.root, name, [], anew).resolution.run.edition == EDITION

    rules = workspace.root / "rules.py"
    first = rules.read_text()
    rules.write_text(first.replace("1", "-1"))
    assert edition(workspace) == EDITION
    assert known_faults(workspace.layout()) == []
    rules.write_text(first)
    assert edition(workspace) == 2


@pytest.mark.slow
def test_its_own_objective_resumes_with_the_chosen_answers_and_is_told(begun, tmp_path):
    (tmp_path / "objective.py").write_text(
        "from fournee.training import Loss, Objective\n"
        "class Mine(Objective):\n"
        "    def loss(self, scores): return Loss(-scores.log_probs.sum())\n"
    )
    train = {"objective": "objective.py:Mine", "steps": 2}
    workspace = begun(data=write_pairs(tmp_path / "pairs.jsonl"), train=train)
    assert edition(workspace) == 2
    shutil.rmtree(workspace.layout().checkpoints)  # its step is an empty folder
    assert "train" in run(workspace, until="train")
    assert known_faults(workspace.layout()) == [
        "objective.py:Mine was given only the chosen or good answers."
    ]


def test_it_does_not_resume_with_another_commit_of_its_teacher(begun, monkeypatch):
    def with_commit(digit):
        monkeypatch.setattr(hub, "pin", lambda *_: digit * 40)
        (workspace.root / "launched.yaml").unlink()
        return edition(workspace)

    monkeypatch.setattr(hub, "pin", lambda *_: "a" * 40)
    workspace = begun(train={"teacher": "org/large"})
    assert [with_commit(digit) for digit in "aba"] == [2, EDITION, 2]


@pytest.mark.parametrize("spelt", [[], ["data.max_length=2048", "data.too_long=truncate"]])
def test_it_keeps_the_length_that_was_the_default(begun, spelt):
    workspace = begun(data={"max_length": None})
    assert edition(workspace, "tiny", *spelt) == 2
    data = workspace.job(overrides=spelt).settings.data
    assert (data.max_length, data.length_follows_data) == (2048, False)


def test_it_is_told_only_of_the_faults_that_affected_it(finished):
    def faults(name):
        return " ".join(known_faults(finished.job(name).layout))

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
    summary.write_text(json.dumps(fields | {"format": 1, "truncated": 300}))
    assert "pairs.jsonl was learnt as plain text, and is now read as" in faults("tiny")
    assert "rows were cut at 64 tokens" in faults("tiny")
