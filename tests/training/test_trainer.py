"""The Trainer on any module, and what it says when it is misused."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fournee.training
from fournee.training import FourneeError, Trainer

POINTS = [(torch.tensor([x / 10]), torch.tensor([3 * x / 10 + 1])) for x in range(-10, 10)]


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize("kind", ["name", "class", "instance"])
def test_an_optimizer_is_given_by_name_class_or_instance(kind, tmp_path):
    model = nn.Linear(1, 1)
    optimizer = {
        "name": {"optimizer": "sgd", "lr": 0.2},
        "class": {"optimizer": torch.optim.Adam, "lr": 0.2},
        "instance": {"optimizer": torch.optim.SGD(model.parameters(), 0.4)},
    }[kind]
    trainer = Trainer(model, POINTS, loss=squared_error, steps=90, batch_size=20, **optimizer)
    trainer.train()
    trainer.save(tmp_path)
    line = load_file(tmp_path / "model.safetensors")
    assert (line["weight"].item(), line["bias"].item()) == pytest.approx((3, 1), abs=0.1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"setps": 3}, "Did you mean steps"),
        ({"steps": 3, "passes": 1}, "one length"),
        ({"loss": None}, "Pass loss="),
        ({"hours": 1}, "dry run"),
        ({"schedule": "plateau"}, "validation_data"),
        ({"checkpoint": {"every": 2}}, "folder"),
        ({"hardware": {"devices": 2, "device": "cpu"}}, "torchrun"),
        ({"callbacks": ["nowhere:Nothing"]}, "module:Class"),
    ],
)
def test_misuse_names_the_way_out(given, message):
    with pytest.raises(FourneeError, match=message):
        Trainer(nn.Linear(1, 1), POINTS, **{"loss": squared_error} | given)


def test_the_docs_list_exactly_the_public_names():
    page = (Path(__file__).parents[2] / "docs/library.md").read_text()
    listed = re.findall(r"^\| `(\w+)", page.partition("## Public names")[2], re.MULTILINE)
    assert sorted(listed) == sorted(fournee.training.__all__)
    assert all(getattr(fournee.training, name) for name in listed)
