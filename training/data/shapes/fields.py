"""A record's values: fuzzy column lookup, conversion to text, and format strings."""

import datetime
import decimal
import json
import math
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..sources.json_files import Decimal
from ..sources.records import MAX_COLUMNS, RowError

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}\"]+)\}")
_TRUE = ("true", "t", "yes", "y", "1", "1.0", "vrai", "oui")


@lru_cache(maxsize=2 * MAX_COLUMNS)
def plain_name(name: str) -> str:
    """`Best Answer`, `best_answer` and `bestAnswer` are one name, as is a repeated header's."""
    return re.sub(r"#\d+$|[\W_]", "", unicodedata.normalize("NFKD", name).casefold())


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """The column that `wanted` stands for: by its name, loosely spelt, or by its position."""
    names = list(names)
    if wanted in names:
        return wanted
    if wanted.isdecimal():
        return names[int(wanted) - 1] if 0 < int(wanted) <= len(names) else None
    return next((name for name in names if plain_name(name) == plain_name(wanted)), None)


def value_at(fields: dict[str, Any], path: str) -> Any:
    """The value in a column, or deeper for `answers.a` and `options.0`, or else None."""
    if path in fields:
        return fields[path]
    column, inner = split_path(fields, path)
    value = fields[column] if column is not None else None
    for step in inner:
        if isinstance(value, list) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def split_path(names: Iterable[str], path: str) -> tuple[str | None, list[str]]:
    """The column that `path` starts in, and the steps from there."""
    names = list(names)
    if (whole := find_column(names, path)) is not None:
        return whole, []
    first, *inner = path.split(".")
    return find_column(names, first), inner


def as_text(value: Any, what: str) -> str:
    """A single value as it was typed. A missing one is empty."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Decimal):
        return value.typed
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    kind = {list: "a list", dict: "an object"}.get(type(value), "a value of another type")
    as_json = (what, kind) == ("the answer", "an object")
    raise RowError(
        f"{what} is {kind}, not text ("
        + "naming its column in data.columns.completion teaches it as JSON, " * as_json
        + "a path such as COLUMN.0 or COLUMN.KEY takes a part, and data.format can build text)"
    )


def is_true(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().casefold() in _TRUE
    return bool(value) and value == value  # NaN is how some programs write "missing"


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value in ([], {})


def placeholders(template: str) -> list[str]:
    """The paths that a format string names."""
    return [match[1] for match in _PLACEHOLDER.finditer(template) if match[1]]


def fill(template: str, fields: dict[str, Any]) -> str:
    """Unlike `str.format`, this reaches no attribute, and leaves the braces of JSON alone."""

    def replacement(match: re.Match[str]) -> str:
        path = match[1]
        if path is None:
            return match[0][0]
        if split_path(fields, path)[0] is None:
            raise RowError(f"no column {path!r}")
        return _as_lines(value_at(fields, path), path)

    return _PLACEHOLDER.sub(replacement, template)


def _as_lines(value: Any, what: str) -> str:
    if isinstance(value, list):
        return "\n".join(_as_lines(item, what) for item in value)
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_as_lines(item, what)}" for key, item in value.items())
    return as_text(value, what)
