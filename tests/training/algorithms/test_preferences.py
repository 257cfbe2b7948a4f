"""Learning from pairs and labels: the choice of objective, the reference, and exactness."""

import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fournee.training import FourneeError, Trainer
from fournee.training.batching.examples import Preferences
from fournee.training.data.store import write_store
from fournee.training.evaluation.preference_accuracy import answer_log_probs, preference_scores
from fournee.training.loop import reference_cache
from fournee.training.loop.forward_only import ForwardOnly
from fournee.training.models.lora import add_adapter
from fournee.training.records import History
from fournee.training.settings.model import LoraSettings
from fournee.training.settings.train import TrainSettings
from tests.engines import Crash, random_pairs, random_store, reference_loss, same_weights
from tests.tiny import tiny_model
from tests.training.algorithms import on_two_ranks

pytestmark = pytest.mark.slow


OBJECTIVES = ["dpo", "ipo", "simpo", "orpo", "kto"]


@pytest.fixture
def pairs(tmp_path):
    return write_store(tmp_path / "pairs", random_pairs(12), "chat", 64, "pairs")


def train(data, model=None, held_out=None, hardware=None, **settings):
    usual = {
        "steps": 4,
        "batch_size": 6,
        "lr": 1e-2,
        "hardware": {"device": "cpu", **(hardware or {})},
    }
    model = model or tiny_model()
    trainer = Trainer(model, data, held_out, **usual | settings)
    trainer.summary, trainer.model = trainer.train(), model
    return trainer


def losses(history):
    return [record.loss for record in (*history.steps, *history.validations)]


@pytest.fixture
def scored(monkeypatch):
    """How many examples each chunk of the reference had, of at most four."""
    counts = []

    def counting(module, examples, indices, *others, real=ForwardOnly.summed_log_probs):
        if counts == ["kill at", 4]:
            raise KeyboardInterrupt
        counts.append(len(indices))
        return real(module, examples, indices, *others)

    monkeypatch.setattr(reference_cache, "_CHUNK", 4)
    monkeypatch.setattr(ForwardOnly, "summed_log_probs", counting)
    return counts


def test_pairs_give_dpo_and_labels_kto_and_the_run_says_so(pairs, tmp_path, caplog):
    labels = write_store(tmp_path / "labels", pairs, "chat", 64, "labels", pairs.labels)
    with caplog.at_level(logging.INFO):
        first = [train(data, steps=1).history.steps[0] for data in (pairs, labels)]
    assert "has pairs, so the objective is dpo" in caplog.text
    assert "has labels, so the objective is kto" in caplog.text
    assert [step.loss for step in first] == pytest.approx([math.log(2), 0.5], abs=1e-5)


def test_sft_on_pairs_learns_the_chosen_answers_alone(pairs):
    step = train(pairs, objective="sft", steps=1, batch_size=12).history.steps[0]
    assert step.loss == pytest.approx(reference_loss(tiny_model(), list(pairs)[::2]).item())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_first_loss_is_ln_2_in_a_model_with_dropout_and_an_adapter(family, pairs):
    dropout = {"attention_dropout": 0.3} if family == "llama" else {"resid_pdrop": 0.3}
    model = add_adapter(tiny_model(family, **dropout), LoraSettings(rank=2))
    steps = train(pairs, model, batch_size=12).history.steps
    assert steps[0].loss == pytest.approx(math.log(2), abs=1e-5)
    assert steps[-1].loss < steps[0].loss


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_step_is_the_same_however_it_is_cut_and_on_the_padded_path(objective, pairs):
    settings = {"objective": objective, "sft_weight": 0.5, "label_smoothing": 0.1, "eps": 1e-4}
    whole, *others = (
        train(pairs, held_out=pairs, hardware=hardware, validation={"every": 4}, **settings).history
        for hardware in ({}, {"micro_batch_size": 1}, {"micro_batch_size": 4, "fast_path": False})
    )
    for other in others:
        assert losses(other) == pytest.approx(losses(whole), rel=1e-4)
        assert other.steps[-1].figures == pytest.approx(whole.steps[-1].figures, abs=1e-3)
    assert whole.validations[-1].loss < whole.validations[0].loss


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_run_killed_in_its_reference_and_half_way_ends_as_an_unbroken_one(
    objective, pairs, tmp_path, scored
):
    unbroken, once = train(pairs, objective=objective), sum(scored)
    saving = {"objective": objective, "folder": tmp_path / "run", "checkpoint": {"every": 2}}
    scored[:] = ["kill at"]
    with pytest.raises(KeyboardInterrupt):
        train(pairs, **saving)
    with next((tmp_path / "run/reference").glob("*.f32")).open("ab") as file:
        file.write(b"half a chunk")
    scored.pop(0)
    with pytest.raises(KeyboardInterrupt):
        train(pairs, callbacks=[Crash(4)], **saving)

    assert same_weights(train(pairs, **saving).model, unbroken.model)
    assert sum(scored) == once


def test_scores_that_are_deleted_during_their_pass_are_written_again(
    pairs, tmp_path, scored, monkeypatch
):
    def deleting(*given, real=ForwardOnly.summed_log_probs):
        if len(scored) == 2:
            next(tmp_path.glob("run/reference/*.f32")).unlink()
        return real(*given)

    monkeypatch.setattr(ForwardOnly, "summed_log_probs", deleting)
    for folder in ("run", "undisturbed"):
        train(pairs, folder=tmp_path / folder)
    first, second = (path.read_bytes() for path in tmp_path.glob("*/reference/*.f32"))
    assert first == second


def test_only_the_pairs_that_a_run_meets_are_scored_and_none_without_a_reference(pairs, scored):
    train(pairs, objective="simpo")
    assert scored == []
    train(pairs, steps=1, batch_size=3)
    assert scored == [4]


def test_a_half_trained_model_is_never_taken_for_the_reference(pairs, tmp_path):
    model, saving = tiny_model(), {"folder": tmp_path / "run", "checkpoint": {"every": 2}}
    with pytest.raises(KeyboardInterrupt):
        train(pairs, model, callbacks=[Crash(4)], **saving)
    assert same_weights(train(pairs, model, **saving).model, train(pairs).model)
    next((tmp_path / "run/reference").glob("*.f32")).unlink()
    with pytest.raises(FourneeError, match="Load it again"):
        train(pairs, model, **saving)


def test_a_mismatched_answer_belongs_to_another_prompt(pairs):
    examples = Preferences(pairs, "labels")
    for index in (0, 5):
        own, mismatched = examples.get(index).samples
        other = pairs[(index - 1 - index % 2) % len(pairs)]
        assert np.array_equal(mismatched.ids[~mismatched.mask], own.ids[~own.mask])
        assert np.array_equal(mismatched.ids[mismatched.mask], other.ids[other.mask])


@pytest.mark.parametrize("objective", ["dpo", "simpo", "kto"])
def test_held_out_accuracy_is_that_of_the_last_validation(objective, pairs, tmp_path):
    if objective == "kto":
        pairs = write_store(tmp_path / "labels", pairs, "chat", 64, "labels", pairs.labels)
    settings = {"validation": {"tokens": 10**6}, "export": "last", "steps": 1, "batch_size": 1}
    trained = train(pairs, held_out=pairs, objective=objective, **settings)
    tuned, base = (answer_log_probs(model, pairs) for model in (trained.model, tiny_model()))
    wins, shorter = preference_scores(pairs, TrainSettings(objective=objective), tuned, base)
    figures = trained.history.validations[-1].figures
    assert (wins.mean(), shorter) == pytest.approx(
        (figures["accuracy"], figures.get("shorter_wins"))
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "DPO"}, "Did you mean dpo"),
        ({"objective": "dpo"}, "learns from pairs, and the data has answers"),
        ({"beta": 0.2}, "beta does nothing for sft"),
        ({"objective": "dpo", "gamma": 1}, "gamma does nothing for dpo"),
        ({"objective": "kto", "neftune": 5}, "neftune would add noise"),
        ({"objective": "json:JSONDecoder"}, "must subclass fournee.training.Objective"),
    ],
)
def test_what_cannot_apply_is_refused(settings, message, tmp_path):
    with pytest.raises(FourneeError, match=message):
        train(random_store(tmp_path), **settings)


def test_two_processes_give_the_losses_of_one(pairs, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, "-m", on_two_ranks.__name__, tmp_path],
        check=True,
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=600,
    )
    for objective in on_two_ranks.CASES:
        alone = on_two_ranks.train(tmp_path, objective, f"{objective}-alone")
        together = History.read(tmp_path / objective / "history.json")
        assert losses(together) == pytest.approx(losses(alone), rel=1e-4)
        torch.testing.assert_close(
            together.steps[-1].figures, alone.steps[-1].figures, atol=1e-3, rtol=0
        )
