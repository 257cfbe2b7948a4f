import json

import pytest

from fournee.training.evaluation.generation.checks import built_in_checks
from fournee.training.evaluation.generation.loops import ends_in_loop, repeats_itself
from fournee.training.records import Answer
from fournee.training.scoring.reader import read_response

OPENING = "Knead the dough for ten minutes, then let it rest under a damp cloth until it doubles. "
CLOSING = (
    " Bake it in a hot oven, with a dish of water below, and cool it on a rack before slicing."
)


@pytest.mark.parametrize(
    ("ids", "loops"),
    [
        ([1, 2, *[7] * 16], True),
        ([9, *[1, 2, 3, 4, 5] * 4, 1, 2], True),
        ([1, 2, 3, 4, 5, 6] * 3, True),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9] * 2, False),
        ([*[7] * 20, 1, 2, 3], False),
        ([7] * 6, False),
        ([], False),
    ],
)
def test_tokens_loop_when_they_end_on_one_run_three_times(ids, loops):
    assert ends_in_loop(ids) is loops


@pytest.mark.parametrize(
    "text",
    [
        "I am sorry about that. " * 3,
        OPENING + "Then you add the salt. " * 3 + CLOSING,
        "".join(f"{n}. Check the oven and wait.\n" for n in range(1, 4)),
        "".join(f"Item {n} is good. " for n in range(8)),
        "I can help you with that. I can also help you with that. I can help you with that too.",
        OPENING + "".join(f"It is a very {w} loaf of bread. " for w in ("good", "fine", "nice")),
        "It needs salt. It needs water too. " * 3,
        "no no no no no no no no no no no no",
        "对不起，我不知道答案。对不起，我不知道这个答案。对不起，我不知道答案。",
        "Мне очень жаль это слышать. МНЕ ОЧЕНЬ ЖАЛЬ ЭТО СЛЫШАТЬ! Мне очень жаль это слышать",
    ],
)
def test_a_phrase_that_comes_three_times_is_a_loop_though_it_varies(text):
    assert repeats_itself(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        OPENING + CLOSING,
        "I am sorry about that. " * 2,
        "The capital of Peru is Lima. The capital of Mali is Bamako. The capital of Fiji is Suva.",
        "\n".join(f"7 x {n} = {7 * n}" for n in range(1, 11)),
        "| a | b |\n|" + "-" * 40 + "|" + "-" * 40 + "|\n| 1 | 2 |",
        json.dumps([{"name": name, "grams": 90 + len(name)} for name in ("rye", "salt", "water")]),
        OPENING + "".join(f"public string {w} get set; " for w in ("a", "b", "c")) + CLOSING,
    ],
)
def test_lists_tables_and_code_are_no_loops(text):
    assert not repeats_itself(text)


@pytest.mark.parametrize(
    ("may_repeat", "stopped", "passes"),
    [(False, True, False), (True, True, True), (True, False, False)],
)
def test_where_the_data_repeats_itself_only_a_loop_with_no_end_counts(may_repeat, stopped, passes):
    assert has_no_loop("Row, row, row your boat. " * 3, stopped, may_repeat) is passes


def test_calls_and_json_records_may_be_alike():
    calls = [{"name": "get_weather", "arguments": {"city name": c}} for c in "ABC"]
    assert repeats_itself(json.dumps(calls)) and has_no_loop(json.dumps(calls))
    assert has_no_loop("".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls))


def has_no_loop(text, stopped=True, may_repeat=False):
    answer = Answer(text=text, ids=[], stopped=stopped)
    checks = built_in_checks(answer, read_response(text), True, may_repeat, [])
    return next(check.passed for check in checks if check.name == "no loop")
