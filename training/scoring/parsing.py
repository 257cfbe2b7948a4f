"""Finds what an answer comes down to: its number, its choice, its JSON or its tool calls."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from typing import Any, NoReturn

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−])?[$€£]?"
    r"(?:(?P<grouped>[1-9]\d{0,2}(?:[,\u00a0\u202f]\d{3})+(?!\d)(?:\.\d{1,50})?)"
    r"|(?P<plain>\d{1,50}(?:[.,]\d{1,50}|/[1-9]\d{0,50})?))"
)
_LETTERS = r"\(?([A-J]\b(?:\)?(?:\s*[,;|&]\s*|\s+(?:and|et)\s+)\(?[A-J]\b)*)(?!['’])"
_NO_WORD = r"(?!(?<=[AI])\s+(?!is\b)[a-z])"  # "A cat" and "I think" choose nothing
_CHOICE = re.compile(rf"\b{_LETTERS}{_NO_WORD}")
_OPENING_CHOICE = re.compile(rf"^\W*{_LETTERS}{_NO_WORD}")
_STATED_CHOICE = re.compile(
    rf"(?i:answers?|réponses?)(?i:\s+(?:is|are|est|sont))?\W*{_LETTERS}{_NO_WORD}"
)
_SMALL_LETTERS = re.compile(r"\W*[a-j](?:\W+[a-j])*\W*")


def spoken(answer: str) -> str:
    """What follows the model's reasoning."""
    return answer.rpartition("</think>")[2].strip()


def last_number(text: str) -> Fraction | None:
    """The number after the last `####` or `\\boxed`, or else the last one."""
    *earlier, end = re.split(r"####|\\boxed", text)
    if not (found := list(_NUMBER.finditer(end))):
        return None
    number = found[0 if earlier else -1]
    digits = re.sub(r"[^\d.]", "", number["grouped"] or "") or number["plain"].replace(",", ".")
    return Fraction(digits) * (-1 if number["sign"] else 1)


def choices_in(text: str) -> set[str] | None:
    """The letters that are stated as the answer, or that open the text, or else its last ones."""
    if _SMALL_LETTERS.fullmatch(text):
        return set(re.findall("[A-J]", text.upper()))
    for pattern in (_STATED_CHOICE, _OPENING_CHOICE, _CHOICE):
        if found := pattern.findall(text):
            return set(re.findall("[A-J]", found[-1]))
    return None


def is_json(text: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is Python's, not JSON's")

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True


def json_values(text: str) -> list[Any]:
    """The objects and arrays in a text, whatever stands around them."""
    values, end = [], 0
    for opening in re.finditer(r"[{\[]", text):
        if opening.start() >= end:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(text, opening.start())
                values.append(value)
    return values


def leaves(value: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], Any]:
    """Each innermost value by its path. 1 equals 1.0 there, and does not equal true."""
    if not (isinstance(value, dict | list) and value):
        return {path: (repr(value),) if isinstance(value, bool | dict | list) else value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, part in parts for at, leaf in leaves(part, (*path, key)).items()}


def calls_in(values: Iterable[Any]) -> Counter[Any]:
    """The tool calls among JSON values, in the forms of OpenAI, Hermes, Llama and Mistral."""
    calls = Counter()
    for value in values:
        if isinstance(value, list):
            calls += calls_in(value)
        elif isinstance(value, dict) and isinstance(value.get("function"), dict):
            calls += calls_in([value["function"]])
        elif isinstance(value, dict) and "name" in value and {"arguments", "parameters"} & {*value}:
            arguments = value.get("arguments", value.get("parameters")) or {}
            if isinstance(arguments, str) and is_json(arguments):
                arguments = json.loads(arguments)
            calls[str(value["name"]), frozenset(leaves(arguments).items())] += 1
    return calls
