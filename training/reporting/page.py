"""Fills the templates of this folder. Whatever is not `Markup` is escaped."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..units import change, count, duration, money, number, percent, size


def render(template: str, /, **values: Any) -> str:
    """The functions of `units` are a template's filters."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    filters = (number, count, percent, change, duration, size)
    environment.filters.update({write.__name__: write for write in filters}, dollars=money)
    return environment
