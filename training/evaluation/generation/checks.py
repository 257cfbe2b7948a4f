"""The checks on an answer: the user's own, and the built-in ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from ...errors import UserError, did_you_mean
from ...records import Answer
from ...scoring.built_in import tool_call
from ...scoring.parsing import is_json
from ...scoring.response import Response
from ...settings.evaluation import ExpectedCall, GenerationTest
from .loops import ends_in_loop, repeats_itself
from .results import Check


def own_checks(test: GenerationTest, answer: str) -> Iterator[Check]:
    """The checks that `test` asks for. An accent matches however it is encoded."""
    text = _composed(answer).strip()
    for wanted in test.contains:
        yield _check("contains", _composed(wanted) in text, f"lacks “{wanted}”")
    for banned in test.not_contains:
        yield _check("not_contains", _composed(banned) not in text, f"holds “{banned}”")
    if test.exact is not None:
        yield _check("exact", text == _composed(test.exact).strip(), f"is not “{test.exact}”")
    if test.regex is not None:
        found = re.search(_composed(test.regex), text)
        yield _check("regex", found is not None, f"does not match {test.regex}")
    if test.valid_json:
        yield _check("valid_json", is_json(text), "is not JSON")
    if test.language:
        found = _languages().classify(text)[0] if text else "nothing"
        yield _check("language", found == test.language, f"reads as {found}, not {test.language}")


def call_check(test: GenerationTest, response: Response) -> Iterator[Check]:
    if (wanted := test.tool_calls) is None:
        return

    def is_made(call: ExpectedCall) -> bool:
        singles = (response.model_copy(update={"tool_calls": [one]}) for one in response.tool_calls)
        row = {"tool_calls": [call.model_dump()]}
        return call.arguments is None or any(tool_call(single, row) for single in singles)

    has_names = Counter(c.name for c in response.tool_calls) == Counter(c.name for c in wanted)
    passed = has_names and not response.has_broken_call and all(map(is_made, wanted))
    calls = (f"{c.name}({'' if c.arguments is None else c.arguments})" for c in wanted)
    problem = f"does not call just {', '.join(calls)}" if wanted else "calls a tool"
    yield _check("tool_calls", passed, problem)


def built_in_checks(
    answer: Answer, response: Response, must_stop: bool, may_repeat: bool, markers: list[str]
) -> Iterator[Check]:
    """With `may_repeat`, as where the data's own answers do, only a loop with no end counts."""
    yield _check("not empty", bool(response.body.strip() or response.tool_calls), "is empty")
    if must_stop:
        problem = f"has not ended after {len(answer.ids):,} tokens"
        yield _check("stops", answer.stopped, problem)
    # Calls, and the records of a JSON list, are meant to be alike.
    prose = f"{response.reasoning}\n{'' if is_json(response.text) else response.text}"
    repeats = ends_in_loop(answer.ids) or repeats_itself(prose)
    yield _check("no loop", not repeats or (may_repeat and answer.stopped), "repeats itself")
    leaked = [marker for marker in markers if marker in response.body]
    yield _check("no leak", not leaked, f"writes {', '.join(leaked)}")


def refuse_unknown_language(code: str) -> None:
    known = _languages().labels
    if code not in known:
        raise UserError(
            f"A generation test asks for the language {code}, which cannot be detected."
            f"{did_you_mean(code, known)} Use one of {', '.join(sorted(known))}."
        )


def _check(name: str, passed: bool, problem: str) -> Check:
    return Check(name=name, passed=passed, problem="" if passed else problem)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


@cache
def _languages() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)
