import pytest

from fournee.training.errors import UserError
from fournee.training.evaluation.generation import checks
from fournee.training.evaluation.generation.cases import own_tests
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
