"""A `Trainer` resumes from its folder only with the model, code and teacher that it began with."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from fournee.training import FourneeError
from fournee.training.checkpoints.origin import starting_weights
from fournee.training.models.lora import add_adapter
from fournee.training.settings.model import LoraSettings
from tests import rewarded
from tests.engines import Crash, random_store
from tests.tiny import tiny_model
from tests.training.loop.test_resume import crash, train


def events(trainer):
    return [event.kind for event in trainer.history.events]


@pytest.mark.parametrize("in_training_mode", [False, True])
def test_another_base_with_the_same_frozen_weights_is_refused(tmp_path, in_training_mode):
    def loaded(name):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        model.get_input_embeddings().requires_grad_(False)
        return model.train(in_training_mode)

    store, model = random_store(tmp_path / "store"), tiny_model()
    model.save_pretrained(tmp_path / "base")
    model.model.layers[0].mlp.up_proj.weight.data += 0.1
    model.save_pretrained(tmp_path / "other")
    crash(store, tmp_path / "run", 5, model=loaded("base"))
    with pytest.raises(FourneeError, match="another base model"):
        train(store, tmp_path / "run", model=loaded("other"))
    assert events(train(store, tmp_path / "run", model=loaded("base"))) == ["resumed"]


def test_a_new_head_on_a_frozen_body_may_start_at_random(tmp_path):
    def built(body_seed, head_seed):
        torch.manual_seed(body_seed)
        body = torch.nn.Linear(2, 2).requires_grad_(False)
        torch.manual_seed(head_seed)
        return torch.nn.Sequential(body, torch.nn.Linear(2, 1))

    data, own = list(torch.randn(8, 2)), {"loss": lambda model, batch: model(batch).square().mean()}
    crash(data, tmp_path, 5, model=built(0, 0), **own)
    with pytest.raises(FourneeError, match="another base model"):
        train(data, tmp_path, model=built(1, 0), **own)
    assert "other_weights" in events(train(data, tmp_path, model=built(0, 1), **own))


def test_an_adapters_random_start_does_not_count_and_its_training_does(tmp_path):
    first, second = (add_adapter(tiny_model(), LoraSettings(rank=2)) for _ in range(2))
    weights = {name.split(".")[-3]: weight for name, weight in second.named_parameters()}
    weights["lora_A"].data += 1
    assert starting_weights(first, tmp_path)[:2] == starting_weights(second, tmp_path)[:2]
    weights["lora_B"].data += 1
    assert not starting_weights(second, tmp_path).unchanged


def test_an_edited_loss_function_is_refused(tmp_path):
    def loss(model, batch):
        return model(batch).square().mean()

    def edited(model, batch):
        return model(batch).abs().mean()

    data = list(torch.randn(8, 2))
    crash(data, tmp_path, 5, model=torch.nn.Linear(2, 1), loss=loss)
    with pytest.raises(FourneeError, match="the digest of your code was"):
        train(data, tmp_path, model=torch.nn.Linear(2, 1), loss=edited)


def test_an_edit_of_what_an_objective_imports_is_refused(tmp_path):
    store = random_store(tmp_path / "store")
    (tmp_path / "mine.py").write_text(
        "from fournee.training import Loss, Objective\nfrom sign_of_mine import SIGN\n"
        "class Mine(Objective):\n"
        "    def loss(self, scores): return Loss(SIGN * scores.log_probs.sum())\n"
    )
    sign, named = tmp_path / "sign_of_mine.py", {"objective": f"{tmp_path}/mine.py:Mine"}
    sign.write_text("SIGN = -1")
    crash(store, tmp_path / "run", 5, **named)
    sign.write_text("SIGN = +1")
    with pytest.raises(FourneeError, match="the digest of your code was"):
        train(store, tmp_path / "run", **named)
    sign.write_text("SIGN = -1")
    assert events(train(store, tmp_path / "run", **named)) == ["resumed"]


def test_another_teacher_under_the_same_name_is_refused(tmp_path):
    prompts = rewarded.prepare(tmp_path)
    settings = {"teacher": str(tmp_path / "teacher"), "folder": tmp_path / "run"}
    settings |= {"checkpoint": {"every": 1}, "steps": 3}
    with pytest.raises(KeyboardInterrupt):
        rewarded.train(prompts, callbacks=[Crash(3)], **settings)
    shutil.copytree(tmp_path / "teacher", tmp_path / "first")
    rewarded.lively(0.2, hidden_size=48).save_pretrained(tmp_path / "teacher")
    with pytest.raises(FourneeError, match="the teacher's commit or digest was"):
        rewarded.train(prompts, **settings)
    shutil.copytree(tmp_path / "first", tmp_path / "teacher", dirs_exist_ok=True)
    assert events(rewarded.train(prompts, **settings)) == ["resumed"]
