"""Each preference objective beside TRL's trainer: the same losses, and the same weights after them.

TRL takes each step in one padded batch. Ours is packed, and cut into micro-batches.
"""

import numpy as np
import pytest
import torch

from fournee.training import Trainer
from fournee.training.data.store import write_store
from fournee.training.sample import Sample
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.algorithms.trl_settings import PLAIN_SGD

trl = pytest.importorskip("trl")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

STEPS, RATE = 3, 0.05
PAIRS = [
    {
        "prompt": f"What is {n} plus {n * n}?\n",
        "chosen": f"It is {n + n * n}." + " Gladly." * (n % 3),
        "rejected": "No" + " no" * n,
    }
    for n in range(6)
]
LABELS = [
    {
        "prompt": pair["prompt"],
        "completion": pair["chosen" if n % 3 else "rejected"],
        "label": bool(n % 3),
    }
    for n, pair in enumerate(PAIRS)
]


def theirs(trainer, config, rows, folder, **settings):
    from datasets import Dataset

    arguments = config(
        output_dir=str(folder / "trl"),
        max_steps=STEPS,
        per_device_train_batch_size=len(rows),
        train_sampling_strategy="sequential",
        learning_rate=RATE,
        **PLAIN_SGD,
        max_length=128,
        **settings,
    )
    reference = {"ref_model": tiny_model()} if trainer in (trl.DPOTrainer, trl.KTOTrainer) else {}
    made = trainer(
        model=tiny_model(),
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
        **reference,
    )
    made.train()
    return made


def samples_of(row):
    """The very tokens that TRL trained on."""
    if "chosen_labels" in row:
        sides = [
            (row[f"{side}_input_ids"], row[f"{side}_labels"]) for side in ("chosen", "rejected")
        ]
        return [Sample(np.array(ids), np.array(labels) != -100) for ids, labels in sides]
    answers = [row[key] for key in ("chosen_ids", "rejected_ids", "completion_ids") if key in row]
    rows = [np.array(row["prompt_ids"] + answer) for answer in answers]
    return [Sample(ids, np.arange(len(ids)) >= len(row["prompt_ids"])) for ids in rows]


def assert_we_match(peer, folder, objective, figures=(), **settings):
    rows = list(peer.train_dataset)
    samples = [sample for row in rows for sample in samples_of(row)]
    kind = ("labels", [row["label"] for row in rows]) if objective == "kto" else ("pairs",)
    store, model = write_store(folder / "tokens", samples, "chat", 128, *kind), tiny_model()
    ours = Trainer(
        model,
        store,
        objective=objective,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        steps=STEPS,
        batch_size=len(rows),
        schedule="constant",
        warmup=0,
        clip=0,
        hardware={"device": "cpu", "micro_batch_size": 2},
        **settings,
    )
    ours.train()

    for step, logged in zip(ours.history.steps, peer.state.log_history, strict=False):
        assert step.loss == pytest.approx(logged["loss"], rel=1e-4)
        assert step.grad_norm > 0.01
        for own, name in figures:
            assert step.figures[own] == pytest.approx(logged[name], rel=1e-3, abs=1e-4)
    torch.testing.assert_close(model.state_dict(), peer.model.state_dict(), atol=2e-5, rtol=1e-4)
    return ours.history


FIGURES = [
    ("chosen_reward", "rewards/chosen"),
    ("rejected_reward", "rewards/rejected"),
    ("chosen_log_prob", "logps/chosen"),
    ("rejected_log_prob", "logps/rejected"),
]


def test_dpo(tmp_path):
    peer = theirs(trl.DPOTrainer, trl.DPOConfig, PAIRS, tmp_path)
    assert_we_match(peer, tmp_path, "dpo", [*FIGURES, ("margin", "rewards/margins")])


def test_dpo_with_an_sft_term(tmp_path):
    mix = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}
    peer = theirs(trl.DPOTrainer, trl.DPOConfig, PAIRS, tmp_path, beta=0.5, **mix)
    assert_we_match(peer, tmp_path, "dpo", beta=0.5, sft_weight=0.3)


def test_ipo(tmp_path):
    peer = theirs(trl.DPOTrainer, trl.DPOConfig, PAIRS, tmp_path, loss_type="ipo", beta=0.5)
    assert_we_match(peer, tmp_path, "ipo", beta=0.5)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_simpo(smoothing, tmp_path):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    paper = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.5, "simpo_gamma": 1.375}
    peer = theirs(CPOTrainer, CPOConfig, PAIRS, tmp_path, label_smoothing=smoothing, **paper)
    assert_we_match(peer, tmp_path, "simpo", label_smoothing=smoothing)


def test_orpo_once_trl_leaves_the_prompt_out_of_its_sft_term(tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    class OnAnswers(ORPOTrainer):
        def concatenated_forward(self, model, batch):
            means, *others, _ = super().concatenated_forward(model, batch)
            lengths = (batch["chosen_labels"] != -100).sum(1)
            return means, *others, -(means * lengths).sum() / lengths.sum()

    assert_we_match(theirs(OnAnswers, ORPOConfig, PAIRS, tmp_path), tmp_path, "orpo")


def test_kto_with_its_baseline_over_the_whole_step(tmp_path):
    peer = theirs(trl.KTOTrainer, trl.KTOConfig, LABELS, tmp_path, undesirable_weight=1.3)
    history = assert_we_match(peer, tmp_path, "kto", FIGURES, bad_weight=1.3)
    assert history.steps[-1].figures["baseline"] > 0
