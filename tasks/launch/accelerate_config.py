"""Translate an accelerate config into hardware settings."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ...training.errors import UserError
from ...training.settings.experiment import Experiment
from ...training.settings.hardware import HardwareSettings

log = logging.getLogger(__name__)

_FSDP_MODES: dict[str, dict[str, Any]] = {
    "FULL_SHARD": {"strategy": "full", "zero": 3},
    "SHARD_GRAD_OP": {"strategy": "full", "zero": 2},
    "NO_SHARD": {"strategy": "ddp"},
    "HYBRID_SHARD": {"strategy": "hybrid", "zero": 3},
    "HYBRID_SHARD_ZERO2": {"strategy": "hybrid", "zero": 2},
}
# FSDP1 also numbers its modes, and FSDP2 has a switch in their place.
_FSDP_MODES |= {str(number): mode for number, mode in enumerate(_FSDP_MODES.values(), start=1)}
_FSDP_MODES |= {"TRUE": _FSDP_MODES["FULL_SHARD"], "FALSE": _FSDP_MODES["SHARD_GRAD_OP"]}


def with_accelerate(settings: Experiment) -> Experiment:
    """Fill the hardware settings that are at their default from accelerate.

    The source is the file that `hardware.accelerate_config` names, or else `accelerate launch`.
    """
    source = settings.hardware.accelerate_config
    config = _read(Path(source)) if source else _from_launcher(os.environ)
    if not config:
        return settings
    where = source or "accelerate launch"
    try:
        given = settings.hardware.model_dump(exclude_defaults=True)
        hardware = HardwareSettings.model_validate(_translate(config) | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{where} gives a wrong {first['loc'][0]}: {first['msg']}.") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{where} cannot be used: {error}. Correct it.") from None
    _warn_of_precision(config, settings, where)
    if "RANK" not in os.environ and (gpus := config.get("gpu_ids")) not in (None, "all"):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(gpus).strip("[]").replace(" ", "")
    return settings.model_copy(update={"hardware": hardware})


def _read(path: Path) -> dict[str, Any]:
    remedy = "Correct hardware.accelerate_config, or write the file with `accelerate config`."
    try:
        config = yaml.safe_load(path.expanduser().read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. {remedy}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise UserError(f"{path} is neither YAML nor JSON. {remedy}") from None
    if not isinstance(config, dict) or "distributed_type" not in config:
        raise UserError(f"{path} has no distributed_type. {remedy}")
    return config


def _from_launcher(environment: Mapping[str, str]) -> dict[str, Any]:
    """What `accelerate launch` tells its processes, in the form of its config file."""
    if "ACCELERATE_MIXED_PRECISION" not in environment:
        return {}
    config: dict[str, Any] = {
        "mixed_precision": environment["ACCELERATE_MIXED_PRECISION"],
        "use_cpu": environment.get("ACCELERATE_USE_CPU"),
        "dynamo_config": {"dynamo_backend": environment.get("ACCELERATE_DYNAMO_BACKEND")},
    }
    for kind, prefix in (("FSDP", ""), ("DEEPSPEED", "ACCELERATE_DEEPSPEED_")):
        if _is_on(environment.get(f"ACCELERATE_USE_{kind}")):
            options = {key.removeprefix(prefix).lower(): text for key, text in environment.items()}
            config |= {"distributed_type": kind, f"{kind.lower()}_config": options}
    return config


def _translate(config: dict[str, Any]) -> dict[str, Any]:
    values = _strategy(config)
    machines = _count(config, "num_machines") or 1
    if processes := _count(config, "num_processes"):
        if processes % machines:
            raise ValueError(f"{processes} processes do not divide among {machines} machines")
        values["devices"] = processes // machines
    if machines > 1:
        values["nodes"] = machines
        if host := config.get("main_process_ip"):
            values["rendezvous"] = f"{host}:{config.get('main_process_port') or 29500}"
    if _is_on(config.get("use_cpu")):
        values["device"] = "cpu"
    if str(_group(config, "dynamo_config").get("dynamo_backend")).upper() == "INDUCTOR":
        values["compile"] = "on"
    return values


def _strategy(config: dict[str, Any]) -> dict[str, Any]:
    if "distributed_type" not in config:
        return {}
    match kind := str(config["distributed_type"]).upper():
        case "NO" | "FALSE":  # YAML reads a bare NO as false
            return {"strategy": "single"}
        case "MULTI_GPU":
            return {"strategy": "ddp"}
        case "MULTI_CPU":
            return {"strategy": "ddp", "device": "cpu"}
        case "FSDP":
            return _fsdp(_group(config, "fsdp_config"))
        case "DEEPSPEED":
            return _zero(_group(config, "deepspeed_config"))
    raise ValueError(f"distributed_type is {kind}, not NO, MULTI_GPU, MULTI_CPU, FSDP or DEEPSPEED")


def _fsdp(options: dict[str, Any]) -> dict[str, Any]:
    # `accelerate launch` sets both, to their defaults where the user gave neither.
    keys = ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")
    named = [str(options[key]).upper() for key in keys if options.get(key) is not None]
    mode = next((name for name in named if name not in ("FULL_SHARD", "TRUE", "NONE")), "TRUE")
    if mode not in _FSDP_MODES:
        raise ValueError(f"{mode} is not a sharding strategy")
    values = dict(_FSDP_MODES[mode])
    if _is_on(options.get("fsdp_offload_params")):
        values["offload"] = True
    if _is_on(options.get("fsdp_activation_checkpointing")):
        values["activation_checkpointing"] = "on"
    if options.get("fsdp_auto_wrap_policy") == "SIZE_BASED_WRAP":
        values["wrap_size"] = int(float(options.get("fsdp_min_num_params") or 1e8))
    if options.get("fsdp_state_dict_type") == "FULL_STATE_DICT":
        values["checkpoint_layout"] = "full"
    return values


def _zero(options: dict[str, Any]) -> dict[str, Any]:
    """Map DeepSpeed's ZeRO stages to FSDP2's two modes. Stage 1 becomes stage 2."""
    if options.get("deepspeed_config_file"):
        raise ValueError("a deepspeed_config_file is not read; give zero_stage in its place")
    stage = int(options.get("zero_stage", 2))
    if stage == 0:
        return {"strategy": "ddp"}
    targets = (options.get("offload_optimizer_device"), options.get("offload_param_device"))
    return {"strategy": "full", "zero": max(stage, 2), "offload": "cpu" in targets or None}


def _warn_of_precision(config: dict[str, Any], settings: Experiment, where: str) -> None:
    """Precision changes the weights, so it cannot come from a file outside a run's identity."""
    asked = str(config.get("mixed_precision")).lower()
    if asked in ("bf16", "fp16", "fp8") and asked != settings.train.precision:
        log.warning(
            "%s has mixed_precision %s, but train.precision (%s) decides that.",
            *(where, asked, settings.train.precision),
        )


def _group(config: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(group := config.get(key) or {}, dict):
        raise ValueError(f"{key} must hold keys and values")
    return group


def _count(config: dict[str, Any], key: str) -> int | None:
    value = config.get(key)
    if value in (None, -1):  # accelerate's "not given"
        return None
    if isinstance(value, bool) or not str(value).isdigit() or int(value) < 1:
        raise ValueError(f"{key} is {value!r}, not a count")
    return int(value)


def _is_on(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes")
