"""A user's own objective on pairs and labels, and a reference file that is damaged."""

import math

import pytest
import torch

from fournee.training import FourneeError, Loss, Objective
from fournee.training.data.store import write_store
from fournee.training.loop import reference_cache
from tests.engines import random_pairs, reference_loss
from tests.tiny import tiny_model
from tests.training.algorithms.test_preferences import losses, train


class Likelihood(Objective):
    def loss(self, scores):
        return Loss(-scores.log_probs.sum())


class OwnDPO(Objective):
    learns_from = "pairs"
    needs_reference = True

    def loss(self, scores):
        reference = torch.stack([torch.from_numpy(pair.reference) for pair in scores.examples])
        chosen, rejected = (scores.sums().view(-1, 2) - reference.to(scores.log_probs)).T
        return Loss(-torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).sum())


@pytest.fixture
def pairs(tmp_path):
    return write_store(tmp_path / "pairs", random_pairs(12), "chat", 64, "pairs")


def test_an_objective_that_does_not_say_what_it_learns_from_is_refused(pairs):
    with pytest.raises(FourneeError, match='set learns_from = "pairs" to be given all'):
        train(pairs, objective=Likelihood())


def test_an_objective_of_answers_gets_the_chosen_ones(pairs):
    chosen = type("Chosen", (Likelihood,), {"learns_from": "answers"})
    step = train(pairs, objective=chosen(), steps=1, batch_size=12).history.steps[0]
    assert step.loss == pytest.approx(reference_loss(tiny_model(), list(pairs)[::2]).item())


@pytest.mark.parametrize("objective", [OwnDPO(), f"{__file__}:OwnDPO"])
def test_an_objective_of_pairs_gets_both_sides_and_the_reference(pairs, objective):
    own, built_in = (train(pairs, held_out=pairs, objective=o).history for o in (objective, "dpo"))
    assert losses(own) == pytest.approx(losses(built_in), rel=1e-4)


def test_an_objective_of_labels_gets_each_answer_with_its_label(pairs, tmp_path):
    class Signed(Objective):
        learns_from = "labels"

        def loss(self, scores):
            signs = torch.tensor([-1.0 if answer.good else 1.0 for answer in scores.examples])
            return Loss((signs * scores.sums()).sum())

    labels = write_store(tmp_path / "labels", pairs, "chat", 64, "labels", pairs.labels)
    step = train(labels, objective=Signed(), steps=1, batch_size=24).history.steps[0]
    sums = [reference_loss(tiny_model(), [one]).item() * one.mask[1:].sum() for one in pairs]
    assert step.loss == pytest.approx((sum(sums[::2]) - sum(sums[1::2])) / 24, abs=1e-3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:40] + bytes(16) + content[56:],
        lambda content: bytes(len(content)),
        lambda content: content[36:72] + content[:36] + content[72:],
    ],
    ids=["a hole", "all zeros", "chunks swapped"],
)
def test_a_damaged_reference_is_scored_again(pairs, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(reference_cache, "_CHUNK", 4)
    settings = {"folder": tmp_path / "run", "checkpoint": {"every": "never"}, "batch_size": 12}
    train(pairs, steps=1, **settings)
    (file,) = tmp_path.glob("run/reference/*.f32")
    intact = file.read_bytes()
    (tmp_path / "again/reference").mkdir(parents=True)
    (copy := tmp_path / "again/reference" / file.name).write_bytes(damage(intact))
    again = train(pairs, steps=1, **settings | {"folder": tmp_path / "again"})
    assert again.history.steps[0].loss == pytest.approx(math.log(2), abs=1e-5)
    assert copy.read_bytes() == intact
