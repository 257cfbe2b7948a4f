"""Fills the templates of this folder. Whatever is not `Markup` is escaped."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ..display.units import change, count, duration, money, number, percent, size
from .secrets import without_folders, without_secrets
from .thumbnails import with_thumbnails


def _hidden(value: Any) -> Any:
    """Jinja calls this on each value before it escapes it. `Markup` has been through already."""
    return (
        without_secrets(value)
        if isinstance(value, str) and not isinstance(value, Markup)
        else value
    )


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    finalize=_hidden,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_UNITS = (number, count, percent, change, duration, size)
_TEMPLATES.filters.update({write.__name__: write for write in _UNITS}, dollars=money)
_TEMPLATES.filters.update(without_folders=without_folders, with_thumbnails=with_thumbnails)


def render(template: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat = {}
    for key, value in values.items():
        is_group = isinstance(value, dict) and value
        flat |= dotted(value, f"{prefix}{key}.") if is_group else {prefix + key: value}
    return flat


def spelled(value: Any, longest: int | None = None) -> str:
    if value is None:
        return "–"
    text = _all_hidden(value)
    text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
    return f"{text[: longest - 1]}…" if longest and len(text) > longest else text


_TEMPLATES.filters["spelled"] = spelled


def _all_hidden(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _all_hidden(inner) for key, inner in value.items()}
    return list(map(_all_hidden, value)) if isinstance(value, list) else _hidden(value)
