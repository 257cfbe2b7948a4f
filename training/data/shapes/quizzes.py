"""Multiple choice: finding the options, and showing them so that the answer names one."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from ..sources.json_files import parse
from ..sources.records import RowError
from .fields import as_text, plain_name

_ONE_OPTION = re.compile(r"(option|opt|op|choice|answer|ans|alternative|ending|)([a-z]|\d\d?)")
_ALL_OPTIONS = ("options", "choices", "answerchoices", "alternatives")


def option_columns(names: Sequence[str]) -> tuple[str, ...]:
    """A column an option, as `A`, `B` or `option_1`, `option_2`; or else one that lists them."""
    families: dict[str, dict[str, str]] = {}
    for name in names:
        match = _ONE_OPTION.fullmatch(plain_name(name))
        if match and (match[1] or match[2].isalpha()):  # bare numbers are a table's positions
            families.setdefault(match[1], {})[match[2].upper()] = name
    for family in families.values():
        for marks in (ascii_uppercase, *(_numbers(first, len(family)) for first in (0, 1))):
            count = next((n for n, mark in enumerate(marks) if mark not in family), len(marks))
            if count > 1:
                return tuple(family[mark] for mark in marks[:count])
    return tuple(name for name in names if plain_name(name) in _ALL_OPTIONS)[:1]


def options_of(fields: dict[str, Any], columns: Sequence[str], first: int | None) -> dict[str, str]:
    """Each option's text by its mark: a letter, or a number from `first` on. Blanks are skipped."""
    listed: Any = [fields.get(column) for column in columns]
    if len(columns) == 1:
        listed = _listed(listed[0])
    if isinstance(listed, dict):
        marks, listed = list(listed), list(listed.values())
    elif first is None and len(listed) > len(ascii_uppercase):
        raise RowError(f"{len(listed)} options are more than there are letters")
    else:
        marks = ascii_uppercase if first is None else _numbers(first, len(listed))
    texts = (as_text(option, "an option") for option in listed)
    return {str(mark): text for mark, text in zip(marks, texts, strict=False) if text.strip()}


def with_options(question: str, options: dict[str, str], answer: Any) -> str:
    """The question and then a line an option, unless it has those lines already."""
    if not options:
        raise RowError("no options")
    said = str(answer).strip()
    known = {word.strip().casefold() for word in (*options, *options.values())}
    if re.fullmatch(r"[A-Za-z]|\d+", said) and said.casefold() not in known:
        raise RowError(f"the answer {said!r} is none of the options ({', '.join(options)})")
    below = question.partition("\n")[2]
    if all(text.strip() in below for text in options.values()):
        return question
    has_marks = all(re.match(rf"\(?{re.escape(m)}\s*[).:]", t, re.I) for m, t in options.items())
    lines = (text if has_marks else f"{mark}. {text}" for mark, text in options.items())
    return "\n".join([question, *lines])


def _listed(value: Any) -> list[Any] | dict[Any, Any]:
    if isinstance(value, str):  # as a table holds it
        value = parse(value) if value.lstrip().startswith(("[", "{")) else value.splitlines()
    if isinstance(value, dict) and all(isinstance(value.get(k), list) for k in ("label", "text")):
        return dict(zip(value["label"], value["text"], strict=False))  # ARC's
    if not isinstance(value, list | dict) or len(value) < 2:
        raise RowError("the options are not a list (data.format can show them as they are)")
    return value


def _numbers(first: int, count: int) -> list[str]:
    return [str(number) for number in range(first, first + count)]
