"""An algorithm with its own examples, divisor and prepass, against the plain computation."""

import numpy as np
import pytest
import torch

from fournee.training.algorithms.base import Loss, Objective
from fournee.training.batching.examples import Items
from fournee.training.distributed.world import World
from fournee.training.forward.language_model import LanguageModelWithLoss
from fournee.training.loop.engine import Engine
from fournee.training.loop.setup import RunSettings, Setup
from fournee.training.records import Placement
from fournee.training.settings.hardware import HardwareSettings
from fournee.training.settings.train import TrainSettings
from tests.engines import random_samples, reference_loss
from tests.tiny import tiny_model

SAMPLES = list(random_samples(10))
PAIRS = [(SAMPLES[n], SAMPLES[n + 5], n / 4) for n in range(5)]


class Listed(Items):
    def samples(self, index):
        return self.get(index)[:2]


class MeanOfLosers(Objective):
    def sequences(self, example):
        return example[1:2]

    def loss(self, scores):
        return Loss(scores.log_probs.sum(), {"baseline": scores.sums()})


class Pairs(Objective):
    """Two sequences and a number an example, a divisor of its own, and a baseline of the step."""

    prepass = MeanOfLosers()

    def sequences(self, example):
        return example[:2]

    def weight(self, example):
        return 1

    def loss(self, scores):
        winners, losers = scores.sums().view(-1, 2).T
        offsets = torch.tensor([example[2] for example in scores.examples])
        losses = pair_losses(winners, losers, offsets, scores.prepass["baseline"])
        return Loss(losses.sum(), {"margin": winners - losers})


def pair_losses(winners, losers, offsets, baseline):
    return torch.sigmoid((winners - 2 * losers + baseline) / 100 + offsets)


@pytest.mark.parametrize("hardware", [{}, {"micro_batch_size": 2}, {"fast_path": False}])
def test_an_objective_of_pairs_matches_the_plain_computation_however_it_is_cut(hardware):
    model = tiny_model("gemma2", attn_logit_softcapping=None).eval()
    sums = [-reference_loss(model, [sample]) * sample.mask[1:].sum() for sample in SAMPLES]
    winners, losers = torch.stack(sums).view(2, 5)
    expected = pair_losses(winners, losers, torch.arange(5) / 4, losers.mean().item()).mean()
    wanted = torch.autograd.grad(expected, list(model.parameters()))

    settings = RunSettings(
        TrainSettings(objective="test:Pairs"), hardware=HardwareSettings(**hardware)
    )
    setup = Setup.of(settings, Listed(PAIRS), algorithm=Pairs())
    module, world = LanguageModelWithLoss(model, setup.algorithm), World(torch.device("cpu"))
    engine = Engine(module, setup, 1, Placement(), world)
    found = engine.gradients(1, lambda cut: engine.loader.prepare(np.arange(5), cut), print)
    with engine.forward_only() as forward:
        validated = forward.mean_loss(setup.examples, np.arange(5))

    assert engine.method.fast_path == hardware.get("fast_path", True)
    torch.testing.assert_close(
        [p.grad for p in model.parameters()], list(wanted), atol=2e-6, rtol=0
    )
    for means in (found, validated):
        assert means.loss == pytest.approx(expected.item(), rel=1e-5)
        assert means.figures == pytest.approx(
            {"margin": (winners - losers).mean().item()}, abs=1e-4
        )
