"""Learning from rewards or from a teacher keeps a model's experts in balance."""

import pytest

from fournee.training.scoring import rewards
from fournee.training.scoring.metric import load_metric
from tests.rewarded import prepare, train
from tests.tiny import tiny_model


@pytest.fixture
def first_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rewards, "load_metric", lambda name, key, *_: load_metric(name, key))
    prompts = prepare(tmp_path)

    def with_weight(weight, **settings):
        experts = {"num_local_experts": 4, "output_router_logits": True}
        model = tiny_model("mixtral", router_aux_loss_coef=weight, **experts)
        return train(prompts, model, steps=1, **settings).history.steps[0]

    return with_weight


@pytest.mark.parametrize("guide", [{"rewards": ["rewards.py:letters"]}, {"teacher": "teacher"}])
def test_the_routers_loss_is_added_with_its_weight(first_step, guide):
    without, weighted = first_step(0.0, **guide), first_step(10.0, **guide)
    # The balance of two experts a token is about 2, and no less.
    assert weighted.loss - without.loss == pytest.approx(10 * 2, rel=0.2)
    assert weighted.grad_norm > 1.1 * without.grad_norm


def test_a_step_whose_rewards_are_all_equal_stays_finite(first_step, tmp_path):
    (tmp_path / "flat.py").write_text("def flat(answer, row): return 1")
    step = first_step(10.0, rewards=["flat.py:flat"])
    assert (step.loss, step.grad_norm, step.applied) == (0, 0, True)
