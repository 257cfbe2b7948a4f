"""The transformers config that an experiment's model settings describe."""

import math
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from ..errors import UserError, did_you_mean
from ..hub import hub_errors
from ..settings.model import ModelSettings
from .families import refuse_unknown_family

_HEAD_WIDTH = 128
_DEPTH_VOCABULARY = 32768


def config_of(settings: ModelSettings, vocab_size: int | None, max_length: int | None) -> Any:
    """A new model is sized to the tokenizer and the data, unless `settings.config` says more."""
    changes = dict(settings.config)
    if settings.name:
        config = _published(settings)
        _refuse_unknown(changes, config)
        config.update(changes)
    else:
        family = settings.family or "nanochat"
        refuse_unknown_family(family, list(CONFIG_MAPPING.keys()))
        _refuse_unknown(changes, AutoConfig.for_model(family))
        fitted = {"vocab_size": vocab_size, "max_position_embeddings": max_length}
        values = _by_depth(settings) | {key: value for key, value in fitted.items() if value}
        config = _new(family, values | changes)

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{config.model_type} is not a causal language model. Choose another.")
    positions = getattr(config, "max_position_embeddings", None)
    rotary = getattr(config, "rope_parameters", None)
    if positions and max_length and max_length > positions and not rotary:
        raise UserError(
            f"The model has {positions} positions, and data.max_length is {max_length}. Lower it."
        )
    if settings.dropout is not None:
        _set_dropout(config, settings.dropout)
    return config


def _published(settings: ModelSettings) -> Any:
    try:
        with hub_errors(f"the model {settings.name}"):
            return AutoConfig.from_pretrained(settings.name or "", revision=settings.revision)
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.name: {settings.name} is not a model that transformers can read ({error}). "
            "Name a Hub id, or a folder with config.json and weights."
        ) from error


def _new(family: str, values: dict[str, Any]) -> Any:
    try:
        return AutoConfig.for_model(family, **values)
    except Exception as error:  # configs validate themselves with exceptions of their own
        raise UserError(f"model.config does not make a valid {family} model: {error}") from error


def _by_depth(settings: ModelSettings) -> dict[str, int]:
    if not settings.depth:
        return {}
    heads = math.ceil(settings.depth * settings.aspect_ratio / _HEAD_WIDTH)
    return {
        "num_hidden_layers": settings.depth,
        "num_attention_heads": heads,
        "hidden_size": heads * _HEAD_WIDTH,
        "intermediate_size": 4 * heads * _HEAD_WIDTH,
        "vocab_size": _DEPTH_VOCABULARY,
    }


def _refuse_unknown(changes: dict[str, Any], config: Any) -> None:
    for key in changes:
        if not hasattr(config, key):
            hint = did_you_mean(key, config.to_dict())
            raise UserError(f"model.config: {config.model_type} has no {key!r}.{hint}")


def _set_dropout(config: Any, rate: float) -> None:
    keys = [key for key in config.to_dict() if key.endswith(("dropout", "pdrop"))]
    if not keys:
        raise UserError(f"{config.model_type} models have no dropout. Remove model.dropout.")
    config.update(dict.fromkeys(keys, rate))
