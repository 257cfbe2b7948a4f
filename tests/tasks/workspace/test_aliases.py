"""Only what can change the weights is part of a run's identity."""

import shutil

import pytest

from fournee.tasks.config.params import Params
from fournee.tasks.workspace.resolution import resolve
from fournee.tasks.workspace.resolved import fingerprint
from tests.in_process import QUICK
from tests.workspaces import merged

pytestmark = pytest.mark.slow


def changed(workspace, *overrides):
    resolution = resolve(workspace.root, Params.read(workspace.root), "tiny", list(overrides))
    return resolution.changed_stages(workspace.layout())


def test_a_readme_in_a_model_or_data_folder_changes_nothing(trained):
    data = trained.root / "data"
    data.mkdir()
    shutil.copy(trained.root / "chats.jsonl", data)
    trained.write_params(tiny=merged(QUICK, {"data": {"source": "data"}}))
    trained.job()
    (data / "README.md").write_text("About the data.")
    (trained.root / "model/README.md").write_text("Another text.")
    (trained.root / "model/LICENSE").write_text("MIT")
    assert changed(trained) == []
    (data / "more.txt").write_text("A document.")
    (trained.root / "model/merges.txt").write_text("a b")
    assert changed(trained) == ["download", "tokenize", "train"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.optimizer=adamw", "train.schedule=cosine"],
        ["train.betas=[0.9, 0.999]"],
        ["train.objective=sft"],
    ],
)
def test_spelling_out_a_default_changes_nothing(trained, overrides):
    assert changed(trained, *overrides) == []
    trained.layout().aliases.unlink()  # as the first release left it
    (trained.root / "model/README.md").rename(trained.root / "model/.README.md")
    assert "download" not in changed(trained, *overrides)


@pytest.mark.parametrize(
    "override", ["train.schedule=linear", "train.batch_tokens=4", "train.objective=dpo"]
)
def test_another_value_is_no_alias(trained, override):
    assert "train" in changed(trained, override)


def test_a_rate_that_is_the_default_of_only_some_data_is_no_alias_before_it_is_read(trained):
    unread = merged(QUICK, {"data": {"split_seed": 1}})
    trained.write_params(tiny=merged(unread, {"train": {"lr": None}}))
    trained.job()
    assert changed(trained, "train.lr=2e-5") == ["train"]  # pairs would have another


def test_going_back_finds_the_same_run_under_its_other_spelling(trained):
    first = fingerprint(trained.layout())
    trained.job(overrides=["train.objective=sft"])
    trained.job(overrides=["data.split_seed=1"])
    assert fingerprint(trained.layout()) != first
    trained.job(overrides=["train.objective=sft"])
    assert fingerprint(trained.layout()) == first
