import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from fournee.tasks.commands.importing.recipe import refuse_taken
from fournee.training.errors import UserError

AXOLOTL = """
    base_model: org/model
    datasets: [{path: org/chats, type: chat_template}]
    learning_rate: 2e-4
    micro_batch_size: 2
    gradient_accumulation_steps: 3
"""
FACTORY = "model_name_or_path: org/model\ndataset: mine\ntemplate: chatml"
TRL = "model_name_or_path: org/model\ndataset_name: org/chats"


def catalogue(**entries):
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps(entries))


def test_axolotls_defaults_are_written_out(imports):
    experiment, text, lost = imports(AXOLOTL)
    train, data = experiment.train, experiment.data
    assert (train.batch_size, train.passes, train.lr, train.weight_decay) == (6, 1, 2e-4, 0)
    assert (train.schedule, train.warmup, train.export) == ("cosine", 0.03, "last")
    assert (data.max_length, data.too_long, data.deduplicate) == (512, "drop", False)
    assert (data.validation_size, data.test_size) == (0, 0)
    assert "assuming 1 GPU" in text
    assert not lost


@pytest.mark.parametrize(
    ("lines", "gpus", "rows", "tokens"),
    [
        ("", 4, 24, None),
        ("context_parallel_size: 2", 4, 12, None),
        ("dp_shard_size: 4\ntensor_parallel_size: 2", None, 24, None),
        ("sample_packing: true\nsequence_len: 100", 2, None, 1200),
    ],
)
def test_the_batch_is_the_global_one(imports, lines, gpus, rows, tokens):
    train = imports(AXOLOTL, lines, gpus=gpus).experiment.train
    assert (train.batch_size, train.batch_tokens) == (rows, tokens)


def test_axolotls_adapter_schedule_and_data(imports):
    lines = """
        adapter: qlora
        lora_r: 32
        lora_alpha: 16
        lora_target_modules: [q_proj, o_proj]
        optimizer: paged_adamw_8bit
        max_steps: 55
        warmup_ratio: 0.1
        cosine_min_lr_ratio: 0.1
        datasets:
          - {path: json, data_files: [a.jsonl, b.jsonl], field_messages: turns, roles: {user: [me]}}
          - {path: org/more, name: fr, split: "extra[:500]"}
    """
    experiment, _, lost = imports(AXOLOTL, lines)
    lora, train, (first, second, third) = (
        experiment.model.lora,
        experiment.train,
        experiment.data.mix,
    )
    assert (lora.rank, lora.alpha, lora.quantize) == (32, 16, True)
    assert lora.targets == ["q_proj", "o_proj"]
    assert (train.optimizer, train.steps, train.warmup, train.final_lr) == (
        "adamw-8bit",
        55,
        5,
        2e-5,
    )
    assert (first.source, second.source) == ("a.jsonl", "b.jsonl")
    assert (second.columns.messages, second.roles) == ("turns", {"me": "user"})
    assert (third.subset, third.split, third.limit.rows) == ("fr", "extra", 500)
    assert not lost


@pytest.mark.parametrize(
    ("base", "lines", "expected"),
    [
        (AXOLOTL, "rl: orpo\norpo_alpha: 0.3", {"objective": "orpo", "beta": 0.3}),
        (AXOLOTL, "rl: simpo", {"beta": 0.1, "gamma": 0.5, "sft_weight": 1}),
        (AXOLOTL, "rl: kto\nkto_desirable_weight: 0.25", {"objective": "kto", "bad_weight": 4}),
        (FACTORY, "stage: dpo\npref_loss: simpo", {"beta": 0.1, "gamma": 0.5, "sft_weight": None}),
        (FACTORY, "stage: dpo\npref_loss: orpo\npref_ftx: 0.5", {"sft_weight": 1.5}),
        (FACTORY, "stage: dpo\ndpo_label_smoothing: 0.1", {"label_smoothing": 0.1, "lr": 5e-5}),
        (TRL, "beta: 0.2\nlabel_smoothing: 0.1", {"objective": "dpo", "label_smoothing": 0}),
        (TRL, "loss_type: [sigmoid, sft]\nloss_weights: [1, 0.2]", {"sft_weight": 0.2, "lr": 1e-6}),
        (TRL, "", {"objective": None, "lr": 2e-5}),  # the data on the Hub may hold pairs
        (TRL, "loss_type: ipo", {"objective": "ipo"}),
    ],
)
def test_objectives_keep_their_coefficients(imports, base, lines, expected):
    assert imports(base, lines).experiment.train.model_dump(include=set(expected)) == expected


def test_grpos_batch_counts_prompts_and_its_rewards_keep_their_weights(imports):
    Path("marks.py").touch()
    lines = """
        reward_funcs: [marks.brief, accuracy_reward]
        reward_weights: [0.5, 2]
        num_generations: 4
        gradient_accumulation_steps: 2
        beta: 0.04
        scale_rewards: false
    """
    experiment, _, lost = imports(TRL, lines)
    train = experiment.train
    assert (train.batch_size, train.sampling.group_size, train.grpo.kl_weight) == (4, 4, 0.04)
    assert train.rewards == {"marks.py:brief": 0.5, "trl.rewards:accuracy_reward": 2}
    assert lost == ["scale_rewards"]


def test_llama_factorys_catalogue_and_defaults(imports):
    columns = {"prompt": "q", "response": "a", "images": "pictures", "videos": "clips"}
    chat = {"formatting": "sharegpt", "columns": {"messages": "m"}, "tags": {"user_tag": "client"}}
    catalogue(mine={"file_name": "m.json", "columns": columns}, hub={"hf_hub_url": "o/d", **chat})
    experiment, _, lost = imports(FACTORY, "dataset: mine, hub\nlora_rank: 4\nmax_samples: 9")
    (local, hub), train = experiment.data.mix, experiment.train
    assert (local.source, local.columns.prompt, local.columns.completion) == (
        "data/m.json",
        "q",
        "a",
    )
    assert (hub.source, hub.roles, hub.limit.rows) == ("o/d", {"client": "user"}, 9)
    assert (experiment.model.lora.rank, experiment.model.lora.alpha) == (4, 8)
    assert (train.batch_size, train.passes, train.schedule, train.warmup) == (8, 3, "linear", 0)
    assert local.columns.image == "pictures"
    assert lost == ["dataset_info.json:mine.columns.videos"]


@pytest.mark.parametrize(
    ("row", "lines", "loss_on"),
    [
        ({"messages": []}, "", "all"),
        ({"messages": []}, "assistant_only_loss: true", "assistant"),
        ({"prompt": "a", "completion": "b"}, "", "assistant"),
        ({"prompt": "a", "completion": "b"}, "completion_only_loss: false", "all"),
    ],
)
def test_the_tokens_that_trl_learns_follow_from_the_data(imports, row, lines, loss_on):
    Path("rows.jsonl").write_text(json.dumps(row) + "\n")
    assert imports(TRL, "dataset_name: rows.jsonl", lines).experiment.data.loss_on == loss_on


def test_a_key_that_changes_training_is_lost_and_one_that_does_not_is_not(imports):
    lines = """
        optimizer: lion_8bit
        brand_new: 3
        shuffle_merged_datasets: false
        group_by_length: false
        flash_attention: true
        wandb_entity:
    """
    _, text, lost = imports(AXOLOTL, lines)
    assert set(lost) == {"optimizer", "brand_new", "shuffle_merged_datasets"}
    not_needed = text.partition("Not needed:")[2]
    assert all(key in not_needed for key in ("group_by_length", "flash_attention", "wandb_entity"))


def test_no_token_is_printed(imports):
    token = "hf_" + "a1" * 17
    lines = f"""
        hub_token: plain-secret
        odd: {{key: plain-secret}}
        {token}: 1
        default_system_message: Use {token}
        datasets: [{{path: "https://me:plain-secret@host/a.json?token=plain-secret"}}]
    """
    text = imports(AXOLOTL, lines).text
    assert token not in text
    assert "plain-secret" not in text


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["no", "1e3", "2025-01-01", "a\nb: #c", "\u2028x: 1", "\x85"]) | st.text())
def test_text_stays_text_in_values_and_in_keys(imports, text):
    quoted = "".join(f"\\U{ord(letter):08x}" for letter in text)
    experiment = imports(AXOLOTL, f'default_system_message: "{quoted}"\n? "x{quoted}"\n: 1')[0]
    as_dvc_reads = YAML(typ="safe").load(Path("params.yaml"))["experiments"]
    assert list(as_dvc_reads) == ["mine"]
    assert experiment.data.system_prompt == as_dvc_reads["mine"]["data"]["system_prompt"] == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same(imports, encoding):
    assert imports(AXOLOTL, encoding=encoding).text == imports(AXOLOTL).text


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["compute_environment: LOCAL_MACHINE"], "is not a training recipe"),
        (["base_model:\xa0org/model\nbf16: true"], "line 1 has a no-break space"),
        (["- a"], "must hold `key: value` pairs"),
        ([AXOLOTL, "num_epochs: 1,5"], "line 8: num_epochs should be a number"),
        ([AXOLOTL, "micro_batch_size: 0"], "micro_batch_size should be at least 1"),
        ([AXOLOTL, "learning_rate: -1"], "cannot be imported: train.lr"),
        ([AXOLOTL, "reward_model: true"], "does not train"),
        ([FACTORY, "stage: ppo"], "stage is not one that Fournée has"),
        ([TRL, "reward_funcs: a.b\nnum_generations: 16"], "--gpus"),
        (["model_name_or_path: org/model"], "dataset_name is missing"),
        ([AXOLOTL, "#" * (1 << 20)], "over 1 MiB"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_its_cause(imports, parts, message):
    with pytest.raises(UserError, match=message):
        imports(*parts)


def test_the_command_prints_utf_8_in_any_locale(imports):
    text = imports(AXOLOTL, "default_system_message: Réponds 你好").text
    Path("params.yaml").unlink()
    command = sys.executable, "-m", "fournee.cli", "import", "mine.yml"
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert printed.decode() == f"{text}\n"


def test_a_name_is_not_given_twice(imports):
    imports(AXOLOTL)
    with pytest.raises(UserError, match="--name"):
        refuse_taken("mine", Path())


def test_a_typo_is_not_taken_for_a_missing_feature(imports):
    assert "a typo for weight_decay?" in imports(AXOLOTL, "wieght_decay: 0.1").text
    with pytest.raises(UserError, match="learning_rte looks like a typo for learning_rate"):
        imports(AXOLOTL.replace("learning_rate", "learning_rte"))
