"""Only what can change the weights is part of a run's identity."""

import json
import shutil

import pytest

from fournee.tasks.config.params import Params
from fournee.tasks.workspace.identity.resolution import resolve
from fournee.tasks.workspace.resolved import fingerprint
from fournee.training.data.splits.rows import read_rows
from tests.in_process import QUICK, run, steps_trained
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


@pytest.mark.parametrize(
    "override", ["train.schedule=linear", "train.batch_tokens=4", "train.objective=dpo"]
)
def test_another_value_is_another_run(trained, override):
    assert "train" in changed(trained, override)


def test_going_back_finds_the_same_run_under_its_other_spelling(trained):
    first = fingerprint(trained.layout())
    trained.job(overrides=["train.objective=sft"])
    trained.job(overrides=["data.split_seed=1"])
    assert fingerprint(trained.layout()) != first
    trained.job(overrides=["train.objective=sft"])
    assert fingerprint(trained.layout()) == first


def test_a_new_test_source_retrains_only_if_it_changes_the_training_rows(trained):
    def test_on(name, *prompts):
        rows = ({"prompt": prompt, "completion": "Voici."} for prompt in prompts)
        (trained.root / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        trained.write_params(tiny=merged(QUICK, {"data": {"test_source": name}}))
        ran = run(trained, until="evaluate")
        return ran, steps_trained(trained), trained.read("outputs/tiny/metrics.json")["loss"]

    _, steps, first = test_on("first.jsonl", "Un", "Deux")
    assert steps == [1, 2, 3]  # the rows that were held out are now trained on
    weights = trained.weights()
    ran, steps, second = test_on("second.jsonl", "Trois", "Quatre", "Cinq")
    assert (ran[-1], "train" in ran, steps, trained.weights()) == ("evaluate", False, [], weights)
    assert second != first
    assert test_on("first.jsonl", "Un", "Deux") == ([], [], first)

    taken = next(read_rows(trained.layout().rows, "train")).prompt
    assert test_on("third.jsonl", "Un", taken)[1] == [1, 2, 3]
