"""The built-in metrics. Each gives an answer a score from 0 to 1."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache
from statistics import median
from typing import Any

from ..errors import UserError
from .parsing import calls_in, choices_in, is_json, json_values, last_number, leaves, spoken

Fields = dict[str, Any]

_EXPECTED = ("completion", "answer", "target", "solution", "reference")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_ONLY_CHOICES = re.compile(r"\(?[A-J](?:[).:]\s.*|[).]?(?:\s*,\s*[A-J])*)", re.DOTALL)
_MARKED_NUMBER = re.compile(r"####|\\boxed|^\W*[\d.,]+\W*$")


def exact_match(answer: str, row: Fields) -> float:
    return _plain(spoken(answer)) == _plain(_expected(row))


def token_f1(answer: str, row: Fields) -> float:
    given, wanted = (Counter(_WORD.findall(_plain(t))) for t in (spoken(answer), _expected(row)))
    total = given.total() + wanted.total()
    return 2 * (given & wanted).total() / total if total else exact_match(answer, row)


def final_number(answer: str, row: Fields) -> float:
    return last_number(spoken(answer)) == _read_expected(row, last_number, "a number")


def multiple_choice(answer: str, row: Fields) -> float:
    return choices_in(spoken(answer)) == _read_expected(row, choices_in, "an option's letter")


def valid_json(answer: str, row: Fields) -> float:
    return is_json(spoken(answer))


def json_fields(answer: str, row: Fields) -> float:
    """The share of fields that agree, among those of either side."""
    wanted = leaves(_read_expected(row, _first_json, "JSON"))
    given = leaves(_first_json(spoken(answer)))
    agreeing = sum(path in given and given[path] == value for path, value in wanted.items())
    return agreeing / len(wanted | given)


def tool_call(answer: str, row: Fields) -> float:
    """The same calls in any order, or none where the row makes none."""
    return calls_in(json_values(spoken(answer))) == calls_in(row.get("tool_calls") or [])


def chrf(answer: str, row: Fields) -> float:
    return _chrf().sentence_score(spoken(answer), [_expected(row)]).score / 100


BUILT_IN = {
    metric.__name__: metric
    for metric in (
        exact_match,
        token_f1,
        final_number,
        multiple_choice,
        valid_json,
        json_fields,
        tool_call,
        chrf,
    )
}


def suited_metric(rows: list[Fields]) -> str:
    """The strictest built-in metric that every row's expected answer allows."""
    if any(row.get("tool_calls") for row in rows):
        return "tool_call"
    expected = [_expected(row) for row in rows]
    if all(text.startswith(("{", "[")) and is_json(text) for text in expected):
        return "json_fields"
    if all(_ONLY_CHOICES.fullmatch(text) for text in expected):
        return "multiple_choice"
    if all(_MARKED_NUMBER.search(text) and last_number(text) is not None for text in expected):
        return "final_number"
    words = median(len(_WORD.findall(text)) for text in expected)
    return "exact_match" if words <= 3 else "token_f1" if words <= 30 else "chrf"


def _expected(row: Fields) -> str:
    for key in _EXPECTED:
        if row.get(key) is not None:
            return spoken(str(row[key]))
    raise UserError(
        f"A built-in metric needs the row's expected answer, under {' or '.join(_EXPECTED)}. "
        f"This row has {', '.join(row)}. Add one, or name a function of your own."
    )


def _read_expected(row: Fields, read: Callable[[str], Any], what: str) -> Any:
    text = _expected(row)
    if (found := read(text)) is None:
        raise UserError(
            f"The expected answer {text[:80]!r} does not hold {what}. Fix the row, or name another "
            "metric."
        )
    return found


def _first_json(text: str) -> Any:
    return next(iter(json_values(text)), None)


def _plain(text: str) -> str:
    """Without what a reader would overlook: letter case, spacing and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".。")


@cache
def _chrf() -> Any:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF()
