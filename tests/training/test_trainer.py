"""The Trainer on any module or objective, and what it says when it is misused."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fournee.training
from fournee.training import FourneeError, Trainer
from fournee.training.algorithms.base import Loss, Objective
from tests.engines import random_store, target_log_probs
from tests.tiny import tiny_model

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
        ({"seed": 2**70}, "seed: Input should be less than"),
        ({"hours": 1}, "dry run"),
        ({"schedule": "plateau"}, "validation_data"),
        ({"checkpoint": {"every": 2}}, "folder"),
        ({"hardware": {"devices": 2, "device": "cpu"}}, "torchrun"),
        ({"callbacks": ["nowhere:Nothing"]}, "No module named"),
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


class Unlikelihood(Objective):
    """A user's own objective: it pushes every target's probability down."""

    def loss(self, scores):
        probabilities = scores.log_probs.exp()
        return Loss(-(-probabilities).log1p().sum(), {"probability": probabilities})


def test_an_objective_from_outside_the_package_is_trained_and_its_figures_kept(tmp_path):
    store, model = random_store(tmp_path), tiny_model()
    chances = torch.cat([target_log_probs(model, sample) for sample in store]).exp()
    settings = {"steps": 5, "batch_size": 12, "lr": 1e-2, "hardware": {"micro_batch_size": 5}}
    trainer = Trainer(model, store, store, objective=Unlikelihood(), **settings)
    trainer.train()

    first, *_, last = trainer.history.steps
    assert first.loss == pytest.approx(-(1 - chances).log().mean().item(), rel=1e-4)
    assert first.figures["probability"] == pytest.approx(chances.mean().item(), rel=1e-4)
    assert last.figures["probability"] < 0.8 * first.figures["probability"]
    assert trainer.history.validations[0].figures == pytest.approx(first.figures)
