"""The transformers config that an experiment's model settings describe."""

import math
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from ..errors import UserError, did_you_mean
from ..network.hub import hub_errors
from ..settings.model import ModelSettings
from .classes import refuse_unfit_family, refuse_unless_causal
from .families import refuse_unknown_family

_HEAD_WIDTH = 128
_DEPTH_VOCABULARY = 32768


def config_of(settings: ModelSettings, vocab_size: int | None, max_length: int | None) -> Any:
    """A new model is sized to the tokenizer and the data, unless `settings.config` says more."""
    if settings.name:
        config = _pretrained_config(settings)
        own, of_text = _split_overrides(settings.config, config)
        config.update(own)
        config.get_text_config().update(of_text)
    else:
        fitted = {"vocab_size": vocab_size, "max_position_embeddings": max_length}
        config = _new_config(settings, {key: value for key, value in fitted.items() if value})
    refuse_unless_causal(config)

    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    rotary = getattr(text, "rope_parameters", None)
    if positions and max_length and max_length > positions and not rotary:
        raise UserError(
            f"The model has {positions} positions, and data.max_length is {max_length}. Lower it."
        )
    if settings.dropout is not None:
        _set_dropout(text, settings.dropout)
    return config


def _pretrained_config(settings: ModelSettings) -> Any:
    try:
        with hub_errors(f"the model {settings.name}"):
            return AutoConfig.from_pretrained(
                settings.name or "", revision=settings.revision, trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.name: {settings.name} is not a model that transformers can read ({error}). "
            "Name a Hub id, or a folder with config.json and weights."
        ) from error


def _new_config(settings: ModelSettings, fitted: dict[str, int]) -> Any:
    family = settings.family or "nanochat"
    refuse_unknown_family(family, list(CONFIG_MAPPING.keys()))
    refuse_unfit_family(family)
    default = _build_config(family, {})
    own, of_text = _split_overrides(settings.config, default)
    if default.get_text_config() is default:
        return _build_config(family, _depth_config(settings) | fitted | own)
    return _build_config(
        family, own | {"text_config": fitted | own.get("text_config", {}) | of_text}
    )


def _build_config(family: str, values: dict[str, Any]) -> Any:
    try:
        return AutoConfig.for_model(family, **values)
    except Exception as error:  # configs validate themselves with exceptions of their own
        raise UserError(f"model.config does not make a valid {family} model: {error}") from error


def _depth_config(settings: ModelSettings) -> dict[str, int]:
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


def _split_overrides(changes: dict[str, Any], config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The changes that go to `config` itself, and those for a text config nested in it."""
    text = config.get_text_config()
    for key in changes:
        if not (_has(config, key) or _has(text, key)):
            hint = did_you_mean(key, config.to_dict() | text.to_dict())
            raise UserError(f"model.config: {config.model_type} has no {key!r}.{hint}")
    own = {key: value for key, value in changes.items() if _has(config, key)}
    nested = {key: value for key, value in changes.items() if _has(text, key)}
    return own, {} if text is config else nested


def _has(config: Any, key: str) -> bool:
    return key in vars(config) or hasattr(config, key)  # to read a per-layer value would raise


def _set_dropout(config: Any, rate: float) -> None:
    keys = [key for key in config.to_dict() if key.endswith(("dropout", "pdrop"))]
    if not keys:
        raise UserError(f"{config.model_type} models have no dropout. Remove model.dropout.")
    config.update(dict.fromkeys(keys, rate))
