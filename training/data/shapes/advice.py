"""How a message names a file's columns, and spells a setting that can be pasted as it stands."""

import json
import re
from collections.abc import Iterable
from typing import Any

from ...settings.data import Source

_MAX_LISTED = 30
_YAML_WORDS = ("true", "false", "yes", "no", "on", "off", "null", "y", "n")


def listed(names: Iterable[Any]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:_MAX_LISTED]) + (", ..." if len(shown) > _MAX_LISTED else "")


def setting(key: str, value: Any) -> str:
    return f"data.{key}: {_yaml(value)}"


def naming(source: Source, **columns: str) -> str:
    """`data.columns` with these columns, and with those that it has already."""
    return setting("columns", source.columns.model_dump(exclude_none=True) | columns)


def ignoring(source: Source, *columns: str) -> str:
    return setting("ignore_columns", [*source.ignore_columns, *columns])


def _yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(k)}: {_yaml(item)}" for k, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    is_bare = re.fullmatch(r"[A-Za-z_]\w*", value) and value.lower() not in _YAML_WORDS
    return value if is_bare else json.dumps(value, ensure_ascii=False)
