"""The settings that a model is served with: its generation_config.json."""

from copy import copy
from typing import Any

from transformers import GenerationConfig

GENERATION_CONFIG = "generation_config.json"
_NOT_DECODING = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version"),
    *("max_length", "max_new_tokens", "use_cache", "cache_implementation"),
)
# vLLM ignores do_sample and would sample at 1, and transformers refuses to save a temperature of 0.
_GREEDY = 1e-5
_MODES = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")


def without_contradictions(shipped: Any) -> Any:
    """transformers loads settings that have no effect, such as a temperature for greedy decoding,
    and then refuses to save them. These are dropped, so the model decodes as it did."""
    if _can_be_saved(shipped):
        return shipped
    kept = GenerationConfig()
    for key in sorted(shipped.to_diff_dict(), key=lambda key: key not in _MODES):
        trial = copy(kept)
        setattr(trial, key, getattr(shipped, key))
        kept = trial if _can_be_saved(trial) else kept
    return kept


def with_decoding(config: dict[str, Any], temperature: float) -> dict[str, Any]:
    """The file's content with the decoding of the generation tests, and none of the base's."""
    kept = {key: value for key, value in config.items() if key in _NOT_DECODING}
    return kept | {"do_sample": True, "temperature": temperature or _GREEDY, "top_k": 0}


def agree_with_tokenizer(model: Any, tokenizer: Any) -> None:
    """Generation must stop on the token that ended every answer in training."""
    generation = without_contradictions(model.generation_config or GenerationConfig())
    earlier = generation.eos_token_id
    earlier = earlier if isinstance(earlier, list) else [earlier]
    stops = [stop for stop in dict.fromkeys([tokenizer.eos_token_id, *earlier]) if stop is not None]
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    generation.pad_token_id = tokenizer.pad_token_id
    model.generation_config = generation
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    if getattr(model.config, "eos_token_id", None) not in (None, tokenizer.eos_token_id):
        model.config.eos_token_id = generation.eos_token_id  # beside a nested text config


def _can_be_saved(settings: Any) -> bool:
    try:
        settings.validate(strict=True)
    except ValueError:
        return False
    return True
