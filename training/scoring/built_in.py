"""The built-in metrics. Each gives an answer a score from 0 to 1."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from statistics import median
from typing import Any

from ..errors import UserError
from .calls import as_arguments
from .literals import guess_types
from .mathematics import expected_result, final_result, same_result
from .numbers import whole_number
from .parsing import (
    ALPHABETS,
    UNSPACED,
    choices_in,
    first_json,
    is_json,
    leaves,
    normalize,
    plain_label,
    words,
)
from .reader import read_response
from .response import Response, ToolCall, spell

Fields = dict[str, Any]

_EXPECTED = ("completion", "answer", "target", "solution", "reference")
_ONLY_CHOICES = re.compile(r"\(?[A-J](?:[).:]\s.*|[).]?(?:\s*[,、]\s*[A-J])*)", re.DOTALL)
_MARKED_RESULT = re.compile(r"\\boxed|####[^\n]*\d[^\n\w]*\Z|\A\W*\\(?:[dt]?frac|sqrt)\S*\Z")


def exact_match(answer: Response, row: Fields) -> float:
    given, wanted = _texts(answer, row)
    return normalize(given) == normalize(wanted)


def accuracy(answer: Response, row: Fields) -> float:
    """Whether the answer is the row's label, in quotes, in bold or as it is."""
    given, wanted = map(plain_label, _texts(answer, row))
    return given == wanted


def token_f1(answer: Response, row: Fields) -> float:
    given, wanted = (Counter(words(text)) for text in _texts(answer, row))
    total = given.total() + wanted.total()
    return 2 * (given & wanted).total() / total if total else exact_match(answer, row)


def final_number(answer: Response, row: Fields) -> float:
    wanted, given = _read_expected(row, expected_result, "a number"), final_result(answer.text)
    if normalize(answer.text) == normalize(_expected(row)):
        return True
    return given is not None and same_result(wanted, given)


def multiple_choice(answer: Response, row: Fields) -> float:
    alphabet = next((each for each in ALPHABETS if choices_in(_expected(row), each)), ALPHABETS[0])
    wanted = _read_expected(row, lambda text: choices_in(text, alphabet), "an option's letter")
    return choices_in(answer.text, alphabet) == wanted


def valid_json(answer: Response, row: Fields) -> float:
    return is_json(answer.body)


def json_fields(answer: Response, row: Fields) -> float:
    """The share of fields that agree, among those of either side."""
    wanted = leaves(_read_expected(row, first_json, "JSON"))
    given = leaves(first_json(answer.body))
    agreeing = sum(path in given and given[path] == value for path, value in wanted.items())
    return agreeing / len(wanted | given)


def tool_call(answer: Response, row: Fields) -> float:
    """The same calls in any order, or none where the row makes none."""
    wanted = expected_calls(row)
    if not wanted and ("tool_calls" not in row or expected(row)):
        wanted = read_response(_expected(row)).tool_calls
    typed = all(call.typed for call in (*wanted, *answer.tool_calls))
    is_valid = bool(answer.body or answer.tool_calls) and not answer.has_broken_call
    return is_valid and _counted(answer.tool_calls, typed) == _counted(wanted, typed)


def chrf(answer: Response, row: Fields) -> float:
    given, wanted = _texts(answer, row)
    return _chrf().sentence_score(given, [wanted]).score / 100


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
        accuracy,
    )
}


def suited_metric(rows: list[Fields]) -> str:
    """The strictest built-in metric that every row's expected answer allows."""
    if any(expected_calls(row) for row in rows):
        return "tool_call"
    answers = [_expected(row) for row in rows]
    if all(text.startswith(("{", "[")) and is_json(text) for text in answers):
        return "json_fields"
    if all(_ONLY_CHOICES.fullmatch(text) and choices_in(text) for text in answers):
        return "multiple_choice"
    if all(_is_result(text) for text in answers):
        return "final_number"
    length = median(len(words(text)) for text in answers)
    if length > 3 and median(bool(UNSPACED.search(text)) for text in answers):
        return "chrf"
    return "exact_match" if length <= 3 else "token_f1" if length <= 30 else "chrf"


def expected(row: Fields) -> str | None:
    """The text of the row's answer, without its reasoning."""
    if (found := expected_answer(row)) is None:
        return None
    response = read_response(str(found))
    return response.body if response.is_answer else response.raw.strip()


def expected_answer(row: Fields) -> Any:
    """The row's expected answer, unparsed, or None."""
    verl = row.get("reward_model")
    found = [row.get(key) for key in _EXPECTED]
    found.insert(1, verl.get("ground_truth") if isinstance(verl, dict) else None)
    found.append(_text_of(_final_assistant_turn(row).get("content")))
    return next((value for value in found if value is not None), None)


def expected_calls(row: Fields) -> list[ToolCall]:
    calls = row.get("tool_calls") or _final_assistant_turn(row).get("tool_calls") or []
    functions = (call.get("function", call) for call in calls)
    return [
        ToolCall(
            name=each["name"], arguments=as_arguments(each.get("arguments", each.get("parameters")))
        )
        for each in functions
    ]


def _final_assistant_turn(row: Fields) -> Fields:
    """The assistant's turn that ends the row's chat. An earlier one is part of the prompt."""
    messages = row.get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    answers = isinstance(last, dict) and last.get("role") == "assistant"
    return last if last and answers and row.get("completion") is None else {}


def _text_of(content: Any) -> Any:
    """The text of a message's content, which in OpenAI's format may be a list of parts."""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content


def _is_result(text: str) -> bool:
    is_marked = _MARKED_RESULT.search(text) or whole_number(text.strip("*.")) is not None
    return bool(is_marked and expected_result(text))


def _texts(answer: Response, row: Fields) -> tuple[str, str]:
    """The predicted and the expected text. Where the row makes tool calls, those are its answer,
    since some templates drop the text beside them."""

    def spelled(calls: list[ToolCall]) -> str:
        return spell("", [{call.name: guess_types(call.arguments)} for call in calls])

    if calls := expected_calls(row):
        return spelled(answer.tool_calls), spelled(calls)
    return answer.body, _expected(row)


def _expected(row: Fields) -> str:
    if (found := expected(row)) is None:
        raise UserError(
            f"A built-in metric needs the row's expected answer, under {' or '.join(_EXPECTED)}, "
            f"or as an assistant's turn that ends its messages. This row has {', '.join(row)}. "
            "Add one, or name a function of your own."
        )
    return found


def _read_expected(row: Fields, read: Callable[[str], Any], what: str) -> Any:
    text = _expected(row)
    if (found := read(text)) is None:
        raise UserError(
            f"The expected answer {text[:80]!r} does not hold {what}. Fix the row, or name another "
            "metric."
        )
    return found


def _counted(calls: list[ToolCall], typed: bool) -> Counter[Any]:
    named = (
        (call.name, call.arguments if typed else guess_types(call.arguments)) for call in calls
    )
    return Counter((name, frozenset(leaves(arguments).items())) for name, arguments in named)


@cache
def _chrf() -> Any:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF()
