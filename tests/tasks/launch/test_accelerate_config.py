import os
from pathlib import Path

import pytest
import yaml

from fournee.tasks.launch.accelerate_config import with_accelerate
from fournee.training.errors import UserError
from fournee.training.settings.experiment import Experiment

EXAMPLES = Path(__file__).parents[3] / "infra" / "accelerate"


def experiment(**hardware):
    given = {"model": {"name": "m"}, "data": {"source": "d.jsonl"}, "hardware": hardware}
    return Experiment.model_validate(given)


def hardware_from(path, **own):
    hardware = with_accelerate(experiment(accelerate_config=str(path), **own)).hardware
    return hardware.model_dump(exclude_defaults=True, exclude={"accelerate_config"})


@pytest.fixture
def written(tmp_path):
    def write(config):
        path = tmp_path / "accelerate.yaml"
        path.write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        return path

    return write


def fsdp(**options):
    return {"distributed_type": "FSDP", "fsdp_config": {f"fsdp_{k}": v for k, v in options.items()}}


def deepspeed(**options):
    return {"distributed_type": "DEEPSPEED", "deepspeed_config": options}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("distributed_type: NO", {"strategy": "single"}),
        (
            {"distributed_type": "MULTI_CPU", "num_processes": 2},
            {"strategy": "ddp", "devices": 2, "device": "cpu"},
        ),
        (fsdp(version=2, reshard_after_forward=False), {"strategy": "full", "zero": 2}),
        (fsdp(sharding_strategy=2), {"strategy": "full", "zero": 2}),
        (fsdp(reshard_after_forward="HYBRID_SHARD"), {"strategy": "hybrid"}),
        (
            fsdp(offload_params=True, auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=2000),
            {"strategy": "full", "offload": True, "wrap_size": 2000},
        ),
        (
            fsdp(state_dict_type="FULL_STATE_DICT", activation_checkpointing=True),
            {"strategy": "full", "checkpoint_layout": "full", "activation_checkpointing": "on"},
        ),
        (deepspeed(zero_stage=2), {"strategy": "full", "zero": 2}),
        (
            deepspeed(zero_stage=3, offload_optimizer_device="cpu"),
            {"strategy": "full", "offload": True},
        ),
    ],
)
def test_a_config_file_becomes_hardware_settings(written, config, expected):
    assert hardware_from(written(config)) == expected


def test_the_examples_are_valid_to_accelerate_and_to_us():
    from accelerate.commands.config.config_args import load_config_from_file

    for path in EXAMPLES.iterdir():
        theirs, ours = load_config_from_file(str(path)), hardware_from(path)
        assert theirs.num_processes == ours["devices"] * ours.get("nodes", 1)
    assert hardware_from(EXAMPLES / "two-machines.yaml") == {
        "strategy": "hybrid",
        "devices": 8,
        "nodes": 2,
        "rendezvous": "192.0.2.1:29400",
    }


def test_our_own_settings_win():
    assert hardware_from(EXAMPLES / "ddp.yaml", devices=2) == {"strategy": "ddp", "devices": 2}


def test_gpu_ids_choose_the_gpus(written, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hardware_from(written({"distributed_type": "MULTI_GPU", "gpu_ids": "2,3"}))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_mixed_precision_is_not_dropped_in_silence(written, caplog):
    hardware_from(written({"distributed_type": "MULTI_GPU", "mixed_precision": "fp16"}))
    assert "train.precision (auto) decides" in caplog.text


def test_the_flags_of_accelerate_launch_become_hardware_settings(monkeypatch):
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils.launch import prepare_multi_gpu_env

    flags = "--use_fsdp --fsdp_version 2 --fsdp_reshard_after_forward false --num_processes 2"
    others = "--num_machines 1 --mixed_precision no --dynamo_backend no --main_process_port 0 x.py"
    arguments = launch_command_parser().parse_args(f"{flags} {others}".split())
    for name, value in prepare_multi_gpu_env(arguments).items():
        monkeypatch.setenv(name, value)
    hardware = with_accelerate(experiment()).hardware
    assert hardware.model_dump(exclude_defaults=True) == {"strategy": "full", "zero": 2}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "has no distributed_type"),
        ("a: [", "neither YAML nor JSON"),
        ({"distributed_type": "XLA"}, "distributed_type is XLA"),
        ({"distributed_type": "MULTI_GPU", "num_processes": "four"}, "not a count"),
        ({"distributed_type": "FSDP", "num_processes": 3, "num_machines": 2}, "do not divide"),
        ({"distributed_type": "FSDP", "fsdp_config": ["x"]}, "fsdp_config must hold keys"),
        (fsdp(sharding_strategy="SOME"), "SOME is not a sharding strategy"),
        (deepspeed(zero_stage=7), "wrong zero"),
        (deepspeed(deepspeed_config_file="ds.json"), "give zero_stage"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_reason(written, config, message):
    with pytest.raises(UserError, match=rf"accelerate\.yaml.*{message}"):
        hardware_from(written(config))
