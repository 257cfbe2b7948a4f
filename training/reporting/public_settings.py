"""The settings that others may see, in a report or on a card.

Numbers, switches and choices among fixed words tell nothing private. Free text may hold anything,
so it is shown only where a list here says that it is a name. A new setting starts out hidden.
"""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

from ..settings.data import Reading, Source
from ..settings.section import Section

NOT_SHOWN = "(not shown)"

_NAMES = {
    # Each was found to exist before training began. Only the last part of a path is shown.
    "model.name",
    "model.revision",
    "model.experiment",
    "model.family",
    "model.lora.targets",
    "tokenizer.name",
    "tokenizer.revision",
    "data.source",
    "data.revision",
    "data.template",
    "train.objective",
    "train.rewards",
    "train.teacher",
    "train.teacher_revision",
    "train.best_by",
    "evaluate.metrics",
    "evaluate.benchmarks.file",
    "evaluate.harness",
    "rounds.scorer",
    # Each has a form that leaves no room for more.
    "data.date",
    "train.after.run",
    "validation.every",
    "checkpoint.every",
    "hardware.device",
    "push.license",
}
_NAMED_BY_KEY = {
    "model.config",
    "data.template_options",
    "train.rewards",
    "gates.min_scores",
    "gates.max_scores",
    "gates.min_gains",
}
_PINNED_BY = {"name": "revision", "teacher": "teacher_revision", "source": "revision"}


def public_settings(section: Section, defaults: bool = False, path: str = "") -> dict[str, Any]:
    """Nested as the settings are. Those at their default are left out, unless `defaults`."""
    given = section.model_dump(mode="json", exclude_defaults=not defaults)
    return {key: _public(section, key, value, defaults, path) for key, value in given.items()}


def public_override(section: Section, key: str, text: str) -> str:
    """What may be shown of `--set key=text`, given the settings that it resulted in."""
    public: Any = public_settings(section, defaults=True)
    whole: Any = section.model_dump(mode="json")
    try:
        for part in key.split("."):
            index: Any = int(part) if isinstance(whole, list) else part
            public, whole = public[index], whole[index]
    except (LookupError, TypeError, ValueError):
        return NOT_SHOWN
    if public == whole:
        return text
    return public if isinstance(public, str) else json.dumps(public, ensure_ascii=False)


def file_name(path: str) -> str:
    """Folders and buckets tell of the machine and its users."""
    name = PurePath(path).name
    return name if re.fullmatch(r"[^?#=@]{1,100}", name) else NOT_SHOWN


def _public(section: Section, key: str, value: Any, defaults: bool, path: str) -> Any:
    # A source of a mix has the same keys as `data`.
    path = f"data.{key}" if isinstance(section, Source) else f"{path}.{key}".lstrip(".")
    own = getattr(section, key)
    if isinstance(own, Section):
        return public_settings(own, defaults, path)
    if isinstance(own, list) and own and all(isinstance(item, Section) for item in own):
        return [public_settings(item, defaults, path) for item in own]
    words = set(_fixed_words(type(section).model_fields[key].annotation))
    if set(_texts(value)) <= words or _is_on_hub(section, key):
        return value
    if isinstance(value, dict) and path in _NAMED_BY_KEY:
        return {file_name(k): NOT_SHOWN if any(_texts(v)) else v for k, v in value.items()}
    if path not in _NAMES:
        return NOT_SHOWN
    return list(map(file_name, value)) if isinstance(value, list) else file_name(str(value))


def _is_on_hub(section: Section, key: str) -> bool:
    """Resolving the settings gives each Hub name its commit, and nothing else gets one."""
    if key not in _PINNED_BY or (isinstance(section, Reading) and key != "source"):
        return False
    name, commit = getattr(section, key), getattr(section, _PINNED_BY[key], None)
    return bool(commit and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


def _fixed_words(annotation: Any) -> Iterator[Any]:
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else _fixed_words(argument)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
