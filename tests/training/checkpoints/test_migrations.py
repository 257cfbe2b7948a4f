"""A resumed run trains the weights that it began with, whichever release began it."""

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from fournee.training.checkpoints import origin
from fournee.training.checkpoints.state import STATE_FILE, RunState
from fournee.training.checkpoints.tensors import take_parts, weights_of
from fournee.training.models.loading import trainable_of
from fournee.training.settings.model import ModelSettings
from tests.training.models.bases import publish, tiny, trainable, trained_names
from tests.training.models.test_lora import grown_tokenizer


def checkpoint_of(model, folder, **state):
    folder.mkdir()
    RunState(**state).write(folder / STATE_FILE)
    (part,) = take_parts(weights_of(model), 0, gather=False, copy=True)
    part.write(folder / "weights-0.safetensors")
    return folder


def resumed_from(checkpoint, base, **model):
    recorded = origin.recorded_trainable([checkpoint], ModelSettings(name=base, **model))
    return trainable(base, grown_tokenizer(), recorded, **model)[0]


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", None), ("gpt_oss", None), ("mixtral", None), ("phi3", ["q_proj", "o_proj"])],
)
def test_the_first_releases_adapter_is_inferred_once(family, targets, tmp_path, monkeypatch):
    base, lora = publish(tmp_path, family), {"targets": targets}
    as_released = LoraConfig(task_type="CAUSAL_LM", target_modules=targets or "all-linear")
    old = get_peft_model(AutoModelForCausalLM.from_pretrained(base), as_released)
    model = resumed_from(checkpoint_of(old, tmp_path / "old"), base, lora=lora)
    assert trained_names(model) == trained_names(old)

    later = checkpoint_of(model, tmp_path / "later", trainable=trainable_of(model))
    monkeypatch.delattr(origin, "infer_trainable")
    assert trained_names(resumed_from(later, base, lora=lora)) == trained_names(old)


@pytest.mark.parametrize("recorded", [False, True], ids=["release 0.2", "today"])
def test_a_later_releases_adapter_keeps_its_experts_and_tokens(recorded, tmp_path):
    base = publish(tmp_path, "mixtral")
    model = trainable(base, grown_tokenizer(), lora={})[0]
    assert trainable_of(model).adapter.experts and trainable_of(model).adapter.tokens
    saved = checkpoint_of(
        model, tmp_path / "a", trainable=trainable_of(model) if recorded else None
    )
    assert trainable_of(resumed_from(saved, base, lora={})) == trainable_of(model)


def test_towers_stay_trained_only_where_the_first_release_trained_them(tmp_path):
    base = publish(tmp_path, old := tiny("gemma3"))
    new = trainable(base, grown_tokenizer())[0]
    assert trained_names(new) < trained_names(old)
    for name, model in (("old", old), ("new", new)):
        resumed = resumed_from(checkpoint_of(model, tmp_path / name), base)
        assert trained_names(resumed) == trained_names(model)
