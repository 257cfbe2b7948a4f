import json

import pytest
from transformers import LlamaConfig

from fournee.tasks.commands.paper_plan import paper_plans
from fournee.training.planning.devices import find_gpu
from fournee.training.planning.paper import Rental
from tests.tiny import CHATML, tiny_tokenizer

UNREAD = ["data.source=some/set", "data.size={rows: 999, tokens_per_row: 30}"]


@pytest.mark.parametrize(
    ("overrides", "assumed"),
    [
        ([], "at 4 characters each"),
        (["data.size={rows: 900, tokens_per_row: 50}"], "as data.size states"),
    ],
)
def test_a_config_alone_is_enough(tmp_path, monkeypatch, overrides, assumed):
    monkeypatch.chdir(tmp_path)
    LlamaConfig(num_hidden_layers=1).save_pretrained("llama")
    rows = (json.dumps({"prompt": f"Add {n} and 1.", "response": f"{n + 1}."}) for n in range(99))
    (tmp_path / "sums.jsonl").write_text("\n".join(rows))
    (tmp_path / "params.yaml").write_text(
        "experiments:\n  mine: {model: {name: llama}, data: {source: sums.jsonl}}\n"
    )
    (plan,) = paper_plans(tmp_path, "mine", overrides, [Rental(find_gpu("h100"))])
    assert assumed in plan.assumptions[0]


@pytest.mark.parametrize(
    ("answer", "template", "overrides", "replay"),
    [
        ("You get {n} and one more, of course.", CHATML, [], 0.25),
        ("You get {n} and one more, of course.", CHATML, ["train.lr=1e-5"], 0),
        ("You get {n} and one more, of course.", None, [], 0),
        ('{{"sum": {n}}}', CHATML, [], 0),
        ('{{"sum": {n}}}', CHATML, ["train.replay=0.5"], 0.5),
        ("", CHATML, UNREAD, 0.25),
        ("", None, UNREAD, 0),
        ("", CHATML, [*UNREAD, "data.classification=true"], 0),
    ],
)
def test_replay_is_planned_where_the_run_would_get_it(
    tmp_path, monkeypatch, answer, template, overrides, replay
):
    monkeypatch.chdir(tmp_path)
    LlamaConfig(num_hidden_layers=1).save_pretrained("llama")
    tiny_tokenizer(template).save_pretrained("llama")
    rows = ({"prompt": f"Add {n} and 1.", "response": answer.format(n=n)} for n in range(999))
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "params.yaml").write_text(
        "experiments:\n  mine: {model: {name: llama}, data: {source: sums.jsonl}}\n"
    )
    (plan,), (plain,) = (
        paper_plans(tmp_path, "mine", given, [Rental(find_gpu("h100"))])
        for given in (overrides, [*overrides, "train.replay=0"])
    )
    assert plan.method.replay == replay
    assert plan.steps == pytest.approx(plain.steps / (1 - replay), abs=1)
    assert (plan.stages["dry_run"] > plain.stages["dry_run"] + 10) == bool(replay)
