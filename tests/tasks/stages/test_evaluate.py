import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.tasks.stages.evaluate import choose_checkpoint
from fournee.training.data.store import TokenStore, write_store
from fournee.training.errors import UserError
from tests.finished import ANSWER, finished_workspace, run_stages

METRICS = "outputs/tiny/metrics.json"


@pytest.fixture
def workspace(tmp_path_factory, monkeypatch):
    workspace = finished_workspace(tmp_path_factory)
    monkeypatch.chdir(workspace.root)
    return workspace


def plain_nats(folder, store):
    model, nats = AutoModelForCausalLM.from_pretrained(folder), 0.0
    for sample, targets in zip(store, store.supervised, strict=True):
        ids = torch.tensor(sample.ids)[None]
        labels = ids.where(torch.tensor(sample.mask), -100)
        nats += model(ids, labels=labels).loss.item() * targets
    return nats


def test_the_metrics_are_plain_transformers_losses_on_the_test_split(workspace):
    metrics, layout = workspace.read(METRICS), workspace.layout()
    store = TokenStore(layout.tokens / "test")
    nats, tokens = plain_nats(layout.model, store), store.supervised.sum()
    assert metrics["split"] == "test"
    assert metrics["loss"] == pytest.approx(nats / tokens, rel=1e-3)
    assert metrics["base_loss"] == pytest.approx(plain_nats("model", store) / tokens, rel=1e-4)
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))
    bits = nats / math.log(2) / (len(store) * len(ANSWER.encode()))
    assert metrics["bits_per_byte"] == pytest.approx(bits, rel=1e-3)
    assert metrics["loss"] < metrics["base_loss"] / 4


def test_without_a_test_split_validation_serves_and_without_either_no_loss_is_given(workspace):
    for emptied, used in (("test", "validation"), ("validation", None)):
        write_store(workspace.layout().tokens / emptied, [], "chat", 64)
        run_stages(workspace, ["evaluate", "report"])
        metrics = workspace.read(METRICS)
        assert (metrics["split"], metrics["loss"] is None) == (used, used is None)


def test_benchmarks_score_both_models_and_the_token_cap_holds(workspace):
    row = {"context": "Voici:", "continuation": "pain."}
    (workspace.root / "echo.jsonl").write_text(json.dumps(row))
    whole = workspace.read(METRICS)["tokens"]
    run_stages(workspace, ["evaluate"], ["evaluate={benchmarks: [echo.jsonl], tokens: 70}"])
    metrics = workspace.read(METRICS)
    assert (metrics["scores"]["echo"]["value"], metrics["core"]) == (1, 1)
    assert (metrics["base_scores"]["echo"]["value"], metrics["base_core"]) == (0, 0)
    assert 0 < metrics["tokens"] < whole


def test_any_checkpoint_can_be_evaluated_alone(workspace):
    def loss(*arguments):
        result = CliRunner().invoke(app, ["evaluate", "tiny", "--json", *arguments])
        assert result.exit_code == 0, result.exception
        return json.loads(result.stdout)["loss"]

    before = workspace.read(METRICS)
    assert loss() == pytest.approx(before["loss"])
    assert loss("--checkpoint", "20") > before["loss"]
    assert workspace.read("outputs/tiny/evaluations/step-20.json")["loss"] > before["loss"]
    assert workspace.read(METRICS) == before
    with pytest.raises(UserError, match=r"no checkpoint step-7\. tiny has .*step-20, .*step-40"):
        choose_checkpoint(workspace.job(), "step-7")
