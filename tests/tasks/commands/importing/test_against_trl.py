"""One file, read by TRL's own parser and by the importer: the same steps, at the same rates."""

import json
from pathlib import Path

import pytest

from fournee.training import Trainer, load_tokens
from tests.tiny import chats, tiny_model, tiny_tokenizer

trl = pytest.importorskip("trl")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

COMMON = """
    model_name_or_path: org/model
    dataset_name: rows.jsonl
    use_cpu: true
    bf16: false
    gradient_checkpointing: false
    logging_steps: 1
    save_strategy: "no"
"""
RECIPES = {
    "defaults": "",
    "a short last batch, and a share of an epoch": """
        per_device_train_batch_size: 2
        gradient_accumulation_steps: 3
        num_train_epochs: 2.4
        warmup_steps: 0.26
        lr_scheduler_type: cosine
    """,
    "steps": "max_steps: 7\nwarmup_steps: 2\nlr_scheduler_type: polynomial",
    "a floor": """
        warmup_steps: 1
        lr_scheduler_type: cosine_with_min_lr
        lr_scheduler_kwargs: {min_lr_rate: 0.1}
    """,
    "constant ignores its warm-up": "max_steps: 3\nwarmup_steps: 2\nlr_scheduler_type: constant",
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_imported_recipe_takes_trls_steps_at_trls_rates(imports, recipe):
    from datasets import Dataset

    rows = [{"messages": chat} for chat in chats(18)]
    rows.append(rows[0])  # TRL keeps a repeated row
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    experiment = imports(COMMON, RECIPES[recipe]).experiment

    parser = trl.TrlParser((trl.ScriptArguments, trl.SFTConfig, trl.ModelConfig))
    _, arguments, _ = parser.parse_args_and_config(["--config", "mine.yml"])
    batches = []

    class Counting(trl.SFTTrainer):
        def get_batch_samples(self, *given):
            parts, items = super().get_batch_samples(*given)
            batches.append(sum(len(part["input_ids"]) for part in parts))
            return parts, items

    theirs = Counting(
        tiny_model(), arguments, None, Dataset.from_list(rows), processing_class=tiny_tokenizer()
    )
    theirs.train()
    logged = [entry for entry in theirs.state.log_history if "learning_rate" in entry]

    data = experiment.data.model_dump(exclude_unset=True)
    tokens = load_tokens(data.pop("source"), tiny_tokenizer(), cache="cache", **data)
    train = experiment.train.model_dump(exclude_unset=True)
    ours = Trainer(tiny_model(), tokens.train, hardware={"device": "cpu"}, **train)
    ours.train()

    steps = ours.history.steps
    assert len(steps) == theirs.state.global_step
    assert [step.lr for step in steps] == pytest.approx([e["learning_rate"] for e in logged])
    assert [step.samples for step in steps] == batches
