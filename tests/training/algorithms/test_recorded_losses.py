"""A few steps of every objective give the losses that are recorded in recorded_losses.json.

After a change that is meant to alter results, record them again:

    python -m tests.training.algorithms.test_recorded_losses
"""

import json
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

from fournee.training import Trainer
from fournee.training.data.store import write_store
from fournee.training.models.lora import add_adapter
from fournee.training.scoring import rewards
from fournee.training.scoring.metric import load_metric
from fournee.training.settings.model import LoraSettings
from tests import rewarded
from tests.engines import random_pairs, random_samples

RECORDED = Path(__file__).with_name("recorded_losses.json")

_GRPO = {"rewards": ["rewards.py:letters"], "sampling": {"group_size": 4, "max_new_tokens": 8}}
_DISTILL = {"teacher": "teacher", "sampling": {"max_new_tokens": 8}}
CASES = {
    "sft": ("chats", {}),
    "sft, padded": ("chats", {"hardware": {"fast_path": False}}),
    "sft on text": ("text", {}),
    "lora": ("chats", {"lora": True}),
    "dpo": ("pairs", {"sft_weight": 0.2, "label_smoothing": 0.1}),
    "ipo": ("pairs", {"objective": "ipo"}),
    "simpo": ("pairs", {"objective": "simpo"}),
    "orpo": ("pairs", {"objective": "orpo"}),
    "kto": ("labels", {"bad_weight": 1.3}),
    "grpo": ("prompts", _GRPO),
    "grpo with kl": ("prompts", _GRPO | {"grpo": {"kl_weight": 0.5}, "lora": True}),
    "dr_grpo at a temperature": (
        "prompts",
        _GRPO | {"grpo": {"loss": "dr_grpo"}, "sampling": _GRPO["sampling"] | {"temperature": 0.7}},
    ),
    "distill": ("prompts", _DISTILL),
    "distill on data": (
        "chats",
        {"teacher": "teacher", "distill": {"answers": "data", "reverse": 0.3}},
    ),
    "any module": ("points", {"loss": lambda net, batch: (net(batch[0]) - batch[1]).pow(2).mean()}),
}


def write_data(folder):
    prompts, pairs = rewarded.prepare(folder), random_pairs(12)
    beside_tokenizer = prompts.folder.parent
    pairs = write_store(folder / "pairs", pairs, "chat", 64, "pairs")
    points = torch.tensor(np.random.RandomState(0).randn(24, 4), dtype=torch.float32)
    return {
        "prompts": prompts,
        "chats": write_store(beside_tokenizer / "chats", random_samples(12), "chat", 64),
        "text": write_store(folder / "text", random_samples(12), "text", 16),
        "pairs": pairs,
        "labels": write_store(folder / "labels", pairs, "chat", 64, "labels", pairs.labels),
        "points": [(point[:3], point[3:]) for point in points],
    }


def measure(name, data):
    """Rewards run in this process, which saves starting one for each."""
    kind, settings = CASES[name]
    settings, model = dict(settings), rewarded.lively()
    if settings.pop("lora", False):
        model = add_adapter(model, LoraSettings(rank=4))
    if kind == "points":
        model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    hardware = {"device": "cpu", "micro_batch_tokens": 96} | settings.pop("hardware", {})
    # With so large an epsilon, Adam does not magnify the rounding of a gradient near zero.
    usual = {"steps": 3, "batch_size": 4, "lr": 1e-2, "eps": 1e-3, "validation": {"every": 3}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewards, "load_metric", lambda name, key, *_: load_metric(name, key))
        trainer = Trainer(model, data[kind], data[kind], hardware=hardware, **usual | settings)
        trainer.train()
    steps, validations = trainer.history.steps, trainer.history.validations
    return {
        "losses": [step.loss for step in steps],
        "gradient norms": [step.grad_norm for step in steps],
        "tokens": [record.tokens for record in (*steps, *validations)],
        "validation losses": [record.loss for record in validations],
        "last figures": steps[-1].figures,
        "last validation figures": validations[-1].figures,
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("recorded")):
        yield write_data(Path.cwd())


@pytest.mark.parametrize("name", CASES)
def test_the_losses_are_the_recorded_ones(name, data):
    found = measure(name, data)
    for key, recorded in json.loads(RECORDED.read_text())[name].items():
        assert found[key] == pytest.approx(recorded, rel=5e-4, abs=5e-5), key


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, chdir(scratch):
        stores = write_data(Path.cwd())
        measured = {name: measure(name, stores) for name in CASES}
    rounded = json.loads(json.dumps(measured), parse_float=lambda text: float(f"{float(text):.7g}"))
    lines = (f"  {json.dumps(name)}: {json.dumps(case)}" for name, case in rounded.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
