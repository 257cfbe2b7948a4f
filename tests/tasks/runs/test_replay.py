from dataclasses import replace

import pytest

from fournee.tasks.runs.replay import with_replay
from fournee.training.batching.examples import examples_of
from fournee.training.data.store import TokenStore
from fournee.training.errors import UserError
from tests.finished import SETTINGS, TRAINING, finished_workspace, run_stages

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
    own = examples_of(TokenStore(job.layout.tokens / "train"))
    mixed = with_replay(job, own)
    assert len(mixed) == 2 * len(own)
    assert [len(mixed.get(n).ids) for n in range(len(mixed))] == list(mixed.sizes)

    new = job.settings.model.model_copy(update={"name": None, "depth": 2})
    with pytest.raises(UserError, match="a base model that can chat"):
        with_replay(replace(job, settings=job.settings.model_copy(update={"model": new})), own)
