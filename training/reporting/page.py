"""Fills the templates of this folder. Whatever is not `Markup` is escaped."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..units import change, count, duration, money, number, percent, size

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_UNITS = (number, count, percent, change, duration, size)
_TEMPLATES.filters.update({write.__name__: write for write in _UNITS}, dollars=money)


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
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"{text[: longest - 1]}…" if longest and len(text) > longest else text
