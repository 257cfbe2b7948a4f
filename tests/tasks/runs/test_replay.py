from dataclasses import replace

import pytest

from fournee.tasks.commands.extension import extension_of
from fournee.tasks.runs.replay import WithReplay, with_default_replay, with_replay
from fournee.tasks.runs.training import setup_of
from fournee.training.batching.examples import Items, answered
from fournee.training.errors import UserError
from tests.finished import SETTINGS, TRAINING, finished_workspace, run_stages
from tests.in_process import run
from tests.workspaces import make_workspace

pytestmark = pytest.mark.slow


def test_replay_is_its_share_of_the_samples_and_holds_drift_down(tmp_path_factory, monkeypatch):
    workspace = finished_workspace(tmp_path_factory)
    monkeypatch.chdir(workspace.root)
    held = {"data": {"max_length": 128}, "train": {"replay": 0.5}}
    workspace.write_params(tiny=SETTINGS, held=held)
    job = run_stages(workspace, (*TRAINING, "evaluate"), name="held")
    plain, replayed = (workspace.read(f"outputs/{name}/metrics.json") for name in ("tiny", "held"))
    assert replayed["drift"] < plain["drift"] / 2

    monkeypatch.setattr("fournee.tasks.evaluation.cached_models.base_model", pytest.fail)
    own = setup_of(job)
    mixed = with_replay(job, own)
    assert len(mixed) == 2 * len(own.examples)
    assert [len(mixed.get(n).ids) for n in range(len(mixed))] == list(mixed.sizes)

    new = job.settings.model.model_copy(update={"name": None, "depth": 2})
    with pytest.raises(UserError, match="a base model that can chat"):
        with_replay(replace(job, settings=job.settings.model_copy(update={"model": new})), own)


def test_only_an_assistant_with_no_rate_gets_replay_by_default_and_keeps_it(
    tmp_path, tiny_model_folder, chats_file, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fournee.tasks.runs.replay.count_parameters", lambda model: 10**8)
    tiny = {"data": {"max_length": 128}, "train": {"lr": None, "steps": 2}}
    others = {
        "rate": {"train": {"lr": 1e-3}},
        "off": {"train": {"replay": 0}},
        "labels": {"data": {"source": "labels.csv"}},
    }
    workspace = make_workspace(tmp_path, tiny_model_folder, chats_file, tiny=tiny, **others)
    labelled = (f"order {number},{'ab'[number % 2]}" for number in range(40))
    (tmp_path / "labels.csv").write_text("\n".join(["text,label", *labelled]))
    for name in others:
        job = run_stages(workspace, ["download", "tokenizer", "tokenize"], name=name)
        assert with_default_replay(job, setup_of(job)).recipe.replay == 0

    run(workspace, until="train")
    longer = extension_of(workspace.job(), ["train.steps=3", "train.lr=0.001"])
    run(workspace, until="train", overrides=longer)
    shares = [
        workspace.read(path)["method"]["replay"] for path in tmp_path.glob("outputs/*/train.json")
    ]
    assert shares == [0.25, 0.25]
    assert "train" in run(workspace, "off", "train")


def test_each_epoch_replays_other_answers():
    mixed = WithReplay(Items(["own"]), [answered([0], [n]) for n in range(4)], count=2, stride=2)
    assert [mixed.get(index, epoch).ids[1] for epoch in (0, 1) for index in (1, 2)] == [0, 1, 2, 3]
