import pytest

from fournee.tasks.config.params import from_overrides, load_experiment
from fournee.training.errors import UserError

FOREIGN = {
    "base_model": "org/model",
    "sequence_len": 2048,
    "sample_packing": True,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "eval_batch_size": 64,
}


def refusal(*overrides):
    with pytest.raises(UserError) as error:
        from_overrides(["model.name=org/model", "data.source=chats.jsonl", *overrides])
    return str(error.value)


@pytest.mark.parametrize("above", ["", "experiments:\n  mine:\n"])
def test_a_pasted_recipe_has_all_its_keys_named_and_is_sent_to_import(tmp_path, above):
    indent = "    " * bool(above)
    lines = "".join(f"{indent}{key}: {value}\n" for key, value in FOREIGN.items())
    (tmp_path / "params.yaml").write_text(above + lines)
    with pytest.raises(UserError, match="fournee import FILE") as error:
        load_experiment(tmp_path, "mine")
    assert all(key in str(error.value) for key in FOREIGN)


def test_unknown_keys_of_several_sections_are_reported_together():
    message = refusal("train.lrr=1", "data.sorce=a")
    assert "Did you mean lr?" in message
    assert "Did you mean source?" in message


@pytest.mark.parametrize("section", ["", "train."])
@pytest.mark.parametrize(
    "key",
    [
        "micro_batch_size",
        "per_device_train_batch_size",
        "gradient_accumulation_steps",
        "accumulation",
    ],
)
def test_a_factor_of_the_batch_is_not_sent_to_a_setting_that_leaves_the_batch_alone(section, key):
    message = refusal(f"{section}{key}=2")
    assert "train.batch_size to the whole batch" in message
    assert "Did you mean" not in message


@pytest.mark.parametrize("key", ["eval_batch_size", "label_smoothing_factor", "warmup_steps_ratio"])
def test_a_longer_name_is_not_taken_for_a_typo(key):
    assert "Did you mean" not in refusal(f"train.{key}=2")
