import json

import pytest
from transformers import LlamaConfig

from fournee.tasks.commands.paper_plan import paper_plans
from fournee.training.planning.devices import find_gpu
from fournee.training.planning.paper import Rental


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
