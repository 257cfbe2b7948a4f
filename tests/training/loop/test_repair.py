"""Out of memory, NaN and spikes."""

import math

import pytest
import torch

from fournee.training import Callback, FourneeError, Trainer
from fournee.training.checkpoints.folder import find_damage, list_checkpoints
from fournee.training.errors import DivergedError
from tests.engines import cramped, same_weights
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow


class Poison(Callback):
    """Multiplies the model's last hidden states in the given steps."""

    def __init__(self, steps, factor=math.nan):
        self.steps, self.factor, self.step = steps, factor, 0

    def on_train_start(self, run):
        run.model.model.norm.register_forward_hook(self.spoil)

    def on_step_start(self, step):
        self.step = step

    def spoil(self, module, inputs, hidden):
        return hidden * self.factor if self.step in self.steps else hidden


def trainer(model, store, **settings):
    usual = {"steps": 3, "batch_size": 12, "optimizer": "sgd", "lr": 0.1}
    return Trainer(model, store, **usual | {"hardware": {"device": "cpu"}} | settings)


@pytest.mark.parametrize(("room", "remedy"), [(100, "now cut"), (30, "activation checkpointing")])
def test_running_out_of_memory_cuts_the_same_step_finer(room, remedy, store):
    roomy, tight = tiny_model(), cramped(tiny_model(), room)
    trainer(roomy, store).train()
    repaired = trainer(tight, store)
    repaired.train()
    assert remedy in " ".join(
        e.message for e in repaired.history.events if e.kind == "out_of_memory"
    )
    assert [step.samples for step in repaired.history.steps] == [12] * 3
    torch.testing.assert_close(tight.state_dict(), roomy.state_dict(), atol=1e-6, rtol=0)


def test_when_nothing_fits_the_error_says_what_would(store):
    with pytest.raises(FourneeError, match=r"one sample of \d+ tokens.*model\.lora"):
        trainer(cramped(tiny_model(), 1), store).train()


def test_a_step_that_is_not_finite_is_shown_and_not_applied(store):
    poisoned, shorter = tiny_model(), tiny_model()
    run = trainer(poisoned, store, schedule="constant", callbacks=[Poison({3})])
    run.train()
    trainer(shorter, store, schedule="constant", steps=2).train()
    assert math.isnan(run.history.steps[2].loss)
    assert [event.kind for event in run.history.events] == ["non_finite"]
    assert same_weights(poisoned, shorter)


@pytest.mark.parametrize("factor", [math.nan, 300])
def test_lasting_trouble_rolls_back_to_one_result_from_any_checkpoint(factor, store, tmp_path):
    models = []
    for every in (2, 5):
        models.append(tiny_model())
        saving = {"folder": tmp_path / str(every), "checkpoint": {"every": every}}
        poison = Poison(range(9, 14), factor)
        run = trainer(models[-1], store, steps=16, callbacks=[poison], **saving)
        run.train()
        assert [step.step for step in run.history.steps] == list(range(1, 17))
        assert [step.step for step in run.history.steps if not step.applied] == list(range(8, 14))
        assert run.history.events[-1].kind == "rollback"
    assert same_weights(*models)


def test_trouble_that_rollbacks_do_not_cure_stops_with_the_cause(store, tmp_path):
    settings = {"folder": tmp_path / "run", "checkpoint": {"every": 2}, "repair": {"rollbacks": 1}}
    run = trainer(tiny_model(), store, steps=60, callbacks=[Poison(range(6, 60))], **settings)
    with pytest.raises(DivergedError, match=r"step 15.*not finite.*train\.lr"):
        run.train()
    assert find_damage(list_checkpoints(tmp_path / "run")[-1]) is None


def test_a_run_with_no_finite_step_fails(store):
    with pytest.raises(DivergedError, match="no step at all"):
        trainer(tiny_model(), store, callbacks=[Poison(range(9))]).train()
