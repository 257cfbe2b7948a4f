import json

import pytest

from fournee.training.errors import UserError
from fournee.training.evaluation.generation import checks
from fournee.training.evaluation.generation.cases import Case, own_tests
from fournee.training.scoring.reader import read_response
from fournee.training.settings.evaluation import GenerateSettings, GenerationTest


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        ({"contains": ["pain", "sel"]}, "du sel, du pain", "du pain"),
        ({"contains": "blé"}, "ble\u0301", "ble"),
        ({"not_contains": ["sorry", "blé"]}, "du pain", "du ble\u0301"),
        ({"exact": "no"}, " no\n", "no."),
        ({"exact": 42}, "42", "420"),
        ({"regex": r"^\d+ €$"}, "12 €", "12 €."),
        ({"valid_json": True}, '{"a": [1]}', '{"a": NaN}'),
        ({"valid_json": True}, "[]", "[" * 100_000),
        ({"language": "fr"}, "Vos croissants seront là demain.", "They will be here tomorrow."),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_check_tells_a_good_answer_from_a_bad_one(check, good, bad):
    test = GenerationTest(prompt="?", **check)
    assert {found.passed for found in checks.own_checks(test, good)} == {True}
    assert any(found.problem and not found.passed for found in checks.own_checks(test, bad))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "contain": "b"}', "line 2: contain is not a key.*Did you mean contains"),
        ('{"prompt": "a", "regex": "("}', "line 2: regex: not a regular expression"),
        ('{"exact": "a"}', "line 2: prompt"),
        ('{"prompt": "a"', "line 2"),
        ('{"prompt": "a", "language": "fra"}', "fra, which cannot be detected"),
    ],
)
def test_a_bad_test_file_is_refused_with_the_place_and_the_cause(tmp_path, line, message):
    (tmp_path / "tests.jsonl").write_text('{"prompt": "fine"}\n' + line + "\n")
    with pytest.raises(UserError, match=message):
        own_tests(GenerateSettings(file=str(tmp_path / "tests.jsonl")))


WEATHER = {"name": "weather", "arguments": {"city": "Lyon"}}


@pytest.mark.parametrize(
    ("expected", "made", "passes"),
    [
        (WEATHER, [WEATHER], True),
        ({"name": "weather"}, [WEATHER], True),
        (WEATHER, [WEATHER | {"arguments": {"city": "Nice"}}], False),
        (WEATHER, [WEATHER, WEATHER], False),
        (WEATHER, [], False),
        ([], [], True),
        ([], [WEATHER], False),
    ],
)
def test_an_answer_must_make_just_the_expected_calls(expected, made, passes):
    test = GenerationTest(prompt="?", tools={"name": "weather"}, tool_calls=expected)
    answer = "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in made) or "Sunny."
    (check,) = checks.call_check(test, read_response(answer))
    assert check.passed is passes


def test_a_test_may_end_with_a_tools_result():
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [WEATHER]}]
    test = GenerationTest(
        prompt=[*turns, {"role": "tool", "content": "12"}], tools={"name": "weather"}
    )
    assert Case(test).prompt[1]["tool_calls"] == [{"type": "function", "function": WEATHER}]
    assert Case(test).tools == [{"type": "function", "function": {"name": "weather"}}]
