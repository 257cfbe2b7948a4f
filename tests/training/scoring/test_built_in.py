import pytest

from fournee.training.errors import UserError
from fournee.training.scoring.built_in import BUILT_IN, suited_metric
from fournee.training.scoring.metric import load_metric
from fournee.training.settings.evaluation import METRICS

CALL = [{"type": "function", "function": {"name": "price", "arguments": {"of": "pain", "n": 2}}}]


def score(name, answer, **row):
    return load_metric(name, "evaluate.metrics").score(answer, row, "row 1")


@pytest.mark.parametrize(
    ("name", "expected", "answer", "wanted"),
    [
        ("exact_match", "Le blé.", " le  ble\u0301\n", 1),
        ("exact_match", "no", "not", 0),
        ("exact_match", "-5", "5", 0),
        ("exact_match", "oui", "<think>non ?</think>\nOui", 1),
        ("token_f1", "du pain frais", "Du pain, du sel", 4 / 7),
        ("token_f1", "北京市", "北京", 0.8),
        ("token_f1", "pain", "", 0),
        ("final_number", "3 + 4 = 7\n#### 1,250", "So 5 loaves cost $1250.00.", 1),
        ("final_number", "-3", "7-10 = −3", 1),
        ("final_number", "3", "10-3", 1),
        ("final_number", "2.5", "Il en reste 2,5 kg", 1),
        ("final_number", "0.125", "0,125", 1),
        ("final_number", "0.75", r"\boxed{3/4}, in 2 steps", 1),
        ("final_number", "12", "12 at first, then 13", 0),
        ("final_number", "12", "twelve", 0),
        ("multiple_choice", "B", "A cat is no fish, so the answer is (B).", 1),
        ("multiple_choice", "B) 12", "B. It is 12, unlike C", 1),
        ("multiple_choice", "C", "I think it is C", 1),
        ("multiple_choice", "A", "A loaf needs flour", 0),
        ("multiple_choice", "A", "A is right", 1),
        ("multiple_choice", "a, c", "Réponses : A et C", 1),
        ("multiple_choice", "A", "A, B, C", 0),
        ("valid_json", "", '{"a": [1]}', 1),
        ("valid_json", "", "Here: {}", 0),
        (
            "json_fields",
            '{"a": 1, "b": {"c": [2, 3]}}',
            '```json\n{"b": {"c": [2, 4]}, "a": 1.0}```',
            2 / 3,
        ),
        ("json_fields", '{"a": 1}', '{"a": true}', 0),
        ("json_fields", '{"a": 1}', '{"a": 1, "more": 2}', 0.5),
        ("json_fields", '{"a": null}', "none", 0),
        ("chrf", "le pain", "le pain", 1),
        ("chrf", "le pain", "xyz", 0),
    ],
)
def test_each_metric_reads_an_answer_as_a_person_would(name, expected, answer, wanted):
    assert score(name, answer, completion=expected) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("answer", "calls", "wanted"),
    [
        (
            '<tool_call>\n{"name": "price", "arguments": {"n": 2, "of": "pain"}}</tool_call>',
            CALL,
            1,
        ),
        ('[TOOL_CALLS][{"name": "price", "parameters": {"n": 2, "of": "pain"}}]', CALL, 1),
        ('{"name": "price", "arguments": "{\\"n\\": 2, \\"of\\": \\"pain\\"}"}', CALL, 1),
        ('{"name": "price", "arguments": {"n": 3, "of": "pain"}}', CALL, 0),
        ('{"name": "price", "arguments": {"n": 2, "of": "pain"}}' * 2, CALL, 0),
        ("I cannot say.", CALL, 0),
        ('It is {"name": "Ada"}.', None, 1),
        ('{"name": "price", "arguments": {}}', None, 0),
    ],
)
def test_a_tool_call_matches_by_its_name_and_arguments(answer, calls, wanted):
    assert score("tool_call", answer, tool_calls=calls) == wanted


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("json_fields", ['{"a": 1}', "[2]"]),
        ("multiple_choice", ["A", "C) twelve", "B, D"]),
        ("final_number", ["She has 3.\n#### 3", "1,200"]),
        ("exact_match", ["positive", "A cat"]),
        ("token_f1", ["The loaf was baked in 1999", "It is a kind of bread"]),
        ("chrf", ["word " * 50]),
    ],
)
def test_a_metric_is_chosen_to_suit_the_answers(name, expected):
    assert suited_metric([{"completion": text} for text in expected]) == name


def test_a_metric_that_cannot_work_says_why():
    with pytest.raises(UserError, match="row 1: The expected answer 'many' does not hold a number"):
        score("final_number", "3", completion="many")
    with pytest.raises(UserError, match="This row has prompt"):
        score("exact_match", "3", prompt="?")
    with pytest.raises(UserError, match="Did you mean exact_match"):
        score("exactmatch", "3")


def test_the_settings_name_every_built_in_metric():
    assert tuple(BUILT_IN) == METRICS
