"""GRPO and distillation beside TRL's trainers, which are handed the answers that we sampled."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.rewarded import lively, prepare, trainer_of
from tests.tiny import tiny_tokenizer
from tests.training.algorithms.trl_settings import PLAIN_SGD

trl = pytest.importorskip("trl")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

STEPS, PROMPTS, LONGEST, RATE = 3, 3, 8, 0.05


def ours(folder, **settings):
    """The trainer, and each step's answers."""
    data, model, sampled = prepare(folder), lively(), []
    trainer = trainer_of(
        data,
        model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        steps=STEPS,
        batch_size=PROMPTS,
        schedule="constant",
        warmup=0,
        clip=0,
        hardware={"micro_batch_tokens": 64},
        **settings,
    )
    answer = trainer.engine.sampler.sample

    def noting(*arguments):
        groups = answer(*arguments)
        sampled.append([each for group in groups for each in group])
        return groups

    trainer.engine.sampler.sample = noting
    trainer.train()
    return trainer, sampled


def tokens(rollout, of_answer):
    return rollout.sample.ids[rollout.sample.mask == of_answer].tolist()


def theirs(trainer, config, folder, sampled, parts, **settings):
    from datasets import Dataset

    class OnOurAnswers(trainer):
        def _tokenize_prompts(self, prompts):
            return [tokens(each, False) for each in sampled[self.state.global_step]], None, {}

        def _generate_single_turn(self, *_, **__):
            answers = [tokens(each, True) for each in sampled[self.state.global_step]]
            return (answers, None, None) if trainer is trl.GRPOTrainer else answers

    arguments = config(
        output_dir=str(folder / "trl"),
        max_steps=STEPS,
        per_device_train_batch_size=len(sampled[0]),
        max_completion_length=LONGEST,
        learning_rate=RATE,
        **PLAIN_SGD,
        **settings,
    )
    lively().save_pretrained(folder / "start")  # TRL loads its reference from the model's folder
    made = OnOurAnswers(
        AutoModelForCausalLM.from_pretrained(folder / "start"),
        args=arguments,
        train_dataset=Dataset.from_list([{"prompt": "-"}] * PROMPTS * STEPS),
        processing_class=tiny_tokenizer(),
        **parts,
    )
    made.train()
    return made


def assert_alike(own, peer):
    assert len(own.history.steps) == STEPS
    for step, logged in zip(own.history.steps, peer.state.log_history, strict=False):
        assert step.loss == pytest.approx(logged["loss"], rel=1e-3, abs=1e-5)
        assert step.grad_norm == pytest.approx(logged["grad_norm"], rel=1e-3)
        assert step.grad_norm > 0.01
    weights = own.engine.model.state_dict()
    torch.testing.assert_close(weights, peer.model.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("reward", "grpo", "in_trl"),
    [
        ("letters", {}, {}),
        ("sometimes", {}, {}),  # we leave out the groups with equal rewards, and TRL does not
        ("letters", {"loss": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ("sometimes", {"kl_weight": 0.5}, {"beta": 0.5}),
        ("letters", {"cut_off": "ignore"}, {"mask_truncated_completions": True}),
    ],
)
def test_grpo(reward, grpo, in_trl, tmp_path):
    own, sampled = ours(tmp_path, rewards=[f"{tmp_path}/rewards.py:{reward}"], grpo=grpo)
    assert {each.stopped for answers in sampled for each in answers} == {True, False}

    def our_rewards(trainer_state, **_):
        return [each.reward for each in sampled[trainer_state.global_step]]

    parts = {"reward_funcs": our_rewards}
    peer = theirs(
        trl.GRPOTrainer, trl.GRPOConfig, tmp_path, sampled, parts, num_generations=4, **in_trl
    )
    assert_alike(own, peer)


@pytest.mark.parametrize("reverse", [1, 0, 0.3])
def test_distillation(reverse, tmp_path):
    own, sampled = ours(
        tmp_path,
        teacher=str(tmp_path / "teacher"),
        distill={"reverse": reverse},
        sampling={"group_size": 1},
    )
    parts = {"teacher_model": AutoModelForCausalLM.from_pretrained(tmp_path / "teacher")}
    peer = theirs(
        trl.DistillationTrainer, trl.DistillationConfig, tmp_path, sampled, parts, beta=reverse
    )
    assert_alike(own, peer)
