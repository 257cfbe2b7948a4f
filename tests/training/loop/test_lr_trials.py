"""Trials on one device. test_ranks.py has them on two."""

import math

import pytest

from fournee.training import Trainer
from fournee.training.loop.lr_trials import LrTrials
from fournee.training.models.lora import add_adapter
from fournee.training.settings.model import LoraSettings
from tests.tiny import tiny_model


@pytest.mark.parametrize("kind", ["adamw", "muon", "lora"])
def test_a_trial_depends_on_its_lr_alone_even_after_one_diverged(store, held_out, tmp_path, kind):
    model = add_adapter(tiny_model(), LoraSettings(rank=2)) if kind == "lora" else tiny_model()
    optimizer = "muon" if kind == "muon" else "adamw"
    engine = Trainer(model, store, held_out, batch_size=2, optimizer=optimizer).engine
    trials = LrTrials(engine, 3, tmp_path / "trials")
    first, other, wrecked, again = (trials.run(lr).loss for lr in (1e-3, 1e-2, 1e30, 1e-3))
    assert first == again != other
    assert math.isfinite(first)
    assert not wrecked < first
