"""Learning from rewards and from a teacher: exactness, failures, and what is recorded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fournee.training import FourneeError, Trainer, load_tokens
from fournee.training.checkpoints.folder import list_checkpoints
from fournee.training.errors import Stopped
from fournee.training.models.lora import add_adapter
from fournee.training.records import History
from fournee.training.scoring import rewards
from fournee.training.scoring.metric import load_metric
from fournee.training.scoring.reader import read_response
from fournee.training.settings.model import LoraSettings
from fournee.training.settings.train import TrainSettings
from tests.engines import Crash, same_weights
from tests.rewarded import lively, prepare, train
from tests.tiny import tiny_tokenizer
from tests.training.algorithms import sampling_on_ranks

pytestmark = pytest.mark.slow


LETTERS = ["rewards.py:letters"]
BOTH = {
    "grpo": {"rewards": LETTERS, "grpo": {"kl_weight": 0.1}},
    "distill": {"teacher": "teacher"},
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewarded")
    return folder, prepare(folder)


@pytest.fixture
def prompts(prepared, monkeypatch):
    """Rewards run in this process, which saves starting one for each."""
    monkeypatch.chdir(prepared[0])
    monkeypatch.setattr(rewards, "load_metric", lambda name, key, _: load_metric(name, key))
    return prepared[1]


def losses(history):
    return [record.loss for record in (*history.steps, *history.validations)]


def test_rewards_rise_and_history_shows_each_with_the_answers(prompts):
    weights = {"rewards.py:letters": 2, "rewards.py:sometimes": 0}
    run = train(prompts, held_out=prompts, rewards=weights, steps=20, sampling={"group_size": 8})
    first, *_, last = run.history.steps
    assert last.figures["reward"] > first.figures["reward"] + 0.3
    assert last.figures["reward"] == pytest.approx(2 * last.figures["reward rewards.py:letters"])
    assert 0 < last.figures["entropy"] < first.figures["entropy"] < 5.77  # ln 320
    assert first.samples == 3 and 1 < first.figures["answer_tokens"] < 8
    assert [step.step for step in run.history.steps if step.answers] == [1, *range(2, 21, 2)]
    assert "Répète" in first.answers[0].prompt
    assert first.answers[0].reward > first.answers[1].reward
    best = min(run.history.validations, key=lambda record: record.loss)
    assert best.loss == -best.figures["reward"] and run.summary.exported_step == best.step > 0


def test_a_student_with_an_adapter_comes_nearer_its_teacher(prompts):
    student = add_adapter(lively(), LoraSettings(rank=8))
    history = train(prompts, student, prompts, teacher="teacher", steps=10).history
    assert history.validations[-1].loss < 0.98 * history.validations[0].loss


def test_a_student_can_learn_on_the_data_s_answers(prompts, chats_file, tmp_path):
    data = load_tokens(chats_file, tiny_tokenizer(), cache=tmp_path).train
    settings = {"teacher": "teacher", "distill": {"answers": "data", "reverse": 0}}
    trainer = Trainer(lively(), data, steps=6, batch_size=4, lr=1e-2, **settings)
    trainer.train()
    assert trainer.history.steps[-1].loss < 0.9 * trainer.history.steps[0].loss


@pytest.mark.parametrize("name", BOTH)
def test_a_step_is_the_same_however_it_is_cut_and_on_the_padded_path(name, prompts):
    whole, *others = (
        train(prompts, hardware=hardware, steps=3, **BOTH[name]).history
        for hardware in ({}, {"micro_batch_tokens": 32}, {"fast_path": False})
    )
    for other in others:
        assert losses(other) == pytest.approx(losses(whole), abs=1e-4)
        assert other.steps[-1].figures == pytest.approx(whole.steps[-1].figures, abs=1e-3)


@pytest.mark.parametrize("name", BOTH)
def test_a_run_killed_half_way_ends_as_an_unbroken_one(name, prompts, tmp_path):
    saving = {"folder": tmp_path, "checkpoint": {"every": 2}, **BOTH[name]}
    with pytest.raises(KeyboardInterrupt):
        train(prompts, callbacks=[Crash(4)], **saving)
    assert same_weights(train(prompts, **saving).model, train(prompts, **BOTH[name]).model)


def test_the_reference_of_an_adapter_shares_its_frozen_weights_and_stays_put(prompts):
    run = train(prompts, add_adapter(lively(), LoraSettings(rank=2)), **BOTH["grpo"])
    assert run.history.steps[0].figures["kl"] == pytest.approx(0, abs=1e-9)
    assert run.history.steps[-1].figures["kl"] > 1e-4
    heads = [m.get_output_embeddings() for m in (run.model, run.engine.module.reference.model)]
    assert heads[0].weight is heads[1].weight


def test_groups_with_equal_rewards_cost_no_backward_pass(prompts):
    steps = train(prompts, rewards=["rewards.py:sometimes"], batch_size=1, steps=6).history.steps
    flat = [step for step in steps if step.figures["flat_group_share"]]
    taught = [step for step in steps if not step.figures["flat_group_share"]]
    assert flat and all(step.applied and step.grad_norm == step.loss == 0 for step in flat)
    assert max(step.flops for step in flat) < min(step.flops for step in taught) / 20


def test_a_reward_that_raises_hangs_or_gives_nan_is_named_with_its_row(prepared, monkeypatch):
    monkeypatch.chdir(prepared[0])
    settings = {"rewards": ["rewards.py:fragile"], "reward_seconds": 0.5, "batch_size": 12}
    engine = train(prepared[1], steps=1, sampling={"group_size": 2}, **settings)
    (step,), (event,) = engine.history.steps, engine.history.events
    assert step.applied and step.figures["failed_reward_share"] == pytest.approx(3 / 12)
    assert "6 of the 24 answers" in event.message
    for number, cause in ((1, "no such key"), (2, "train.reward_seconds"), (3, "no finite")):
        row = {"number": number}, "prompts.jsonl line 9"
        failure = engine.engine.sampler.rewards.score([read_response("pain")], *row)[0].failure
        assert cause in failure and "line 9" in failure and "rewards.py:fragile" in failure


def test_a_run_whose_reward_fails_on_a_whole_step_saves_and_stops(prompts, tmp_path):
    (tmp_path / "judge.py").write_text(
        "import itertools\ncalls = itertools.count()\n"
        "def score(answer, row):\n    return len(answer) / (next(calls) < 24)\n"
    )
    settings = {"rewards": [f"{tmp_path}/judge.py:score"], "folder": tmp_path / "run"}
    with pytest.raises(Stopped, match=r"12 of the 12 answers of step 3.*prompts.jsonl line \d"):
        train(prompts, **settings)
    assert list_checkpoints(tmp_path / "run")[-1].name == "step-3"
    with pytest.raises(FourneeError, match=r"step 1.*needs the row's expected answer"):
        train(prompts, rewards=["final_number"])


def test_a_teacher_with_other_tokens_of_the_same_number_is_refused(prompts, tmp_path):
    lively().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    for file in tmp_path.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|im_start|>", "<|opening|>"))
    with pytest.raises(FourneeError, match=r"id 1 is '<\|opening\|>' for the teacher"):
        train(prompts, teacher=str(tmp_path))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"objective": "grpo"}, "rewards is empty"),
        ({"objective": "distill"}, "teacher is not set"),
        ({"rewards": LETTERS, "teacher": "big"}, "teacher does nothing for grpo"),
        ({"rewards": LETTERS, "sampling": {"group_size": 1}}, "group_size is 1"),
        ({"rewards": LETTERS, "tokens": 1000}, "count prompts"),
        ({"objective": "dpo", "sampling": {"temperature": 2}}, "sampling does nothing"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        TrainSettings(**settings)


def test_two_devices_train_as_one_does(prompts, prepared):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, "-m", sampling_on_ranks.__name__, prepared[0]],
        check=True,
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=600,
    )
    for name, (_, settings) in sampling_on_ranks.CASES.items():
        alone = train(prompts, held_out=prompts, **settings)
        weights = load_file(f"{name}/model.safetensors")
        torch.testing.assert_close(weights, alone.model.state_dict(), atol=1e-4, rtol=0)
        found = History.read(Path(name, "history.json"))
        assert losses(found) == pytest.approx(losses(alone.history), abs=1e-4)
