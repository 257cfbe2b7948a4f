import pytest

from fournee.training.errors import UserError
from tests.training.data.samples import advice_in, faults, pairs, write

LETTERED = "Q\nA. salt\nB. yeast"


@pytest.mark.parametrize(
    "options",
    [
        {"A": "salt", "B": "yeast", "C": ""},
        {"Option A": "salt", "Option B": "yeast"},
        {"choice_1": "salt", "choice_2": "yeast"},
        {"answer_a": "salt", "answer_b": "yeast"},
        {"options": ["salt", "yeast"]},
        {"options": ["A. salt", "B. yeast"]},
        {"options": '["salt", "yeast"]'},
        {"options": {"A": "salt", "B": "yeast"}},
        {"choices": {"text": ["salt", "yeast"], "label": ["A", "B"]}},
    ],
)
@pytest.mark.parametrize("key", ["Answer", "correct", "label"])
def test_the_options_are_shown_and_the_answer_is_learnt(tmp_path, options, key):
    path = write(tmp_path / "a.jsonl", [{"Question": "Q", **options, key: "B"}])
    assert pairs(path) == pairs(path, learn_from="prompts") == [(LETTERED, "B")]
    assert pairs(path, columns={"prompt": "Question", "completion": key}) == [(LETTERED, "B")]


@pytest.fixture
def quiz(tmp_path):
    def quiz(*answers, options="salt,yeast,ice"):
        lines = "".join(f"Q,{options},{answer}\n" for answer in answers)
        return write(tmp_path / "a.csv", f"Question,A,B,C,Answer\n{lines}")

    return quiz


def test_options_are_numbered_as_the_answers_count_them(quiz):
    assert pairs(quiz(2, 0))[0] == ("Q\n0. salt\n1. yeast\n2. ice", "2")
    assert pairs(quiz(2, 3))[0] == ("Q\n1. salt\n2. yeast\n3. ice", "2")
    assert pairs(quiz(2, 0, options="0,2,4"))[0] == ("Q\nA. 0\nB. 2\nC. 4", "2")


def test_numbers_that_could_count_from_0_or_1_are_asked_about(quiz):
    with pytest.raises(UserError, match="may be 0 or 1") as refusal:
        pairs(path := quiz(2, 1))
    from_0, from_1 = advice_in(refusal.value)
    assert pairs(path, **from_0)[0] == ("Q\n0. salt\n1. yeast\n2. ice", "2")
    assert pairs(path, **from_1)[0] == ("Q\n1. salt\n2. yeast\n3. ice", "2")


def test_one_stray_number_does_not_shift_every_answer(quiz):
    assert faults(quiz(0, *[1, 2, 3] * 5)) == [
        "a.csv line 2: the answer '0' is none of the options (1, 2, 3)"
    ]
    with pytest.raises(UserError, match="may be 0 or 1"):
        pairs(quiz(0, 1, 2, 3))


def test_an_answer_that_is_no_option_is_a_bad_row(quiz):
    assert faults(quiz("B", "yeast", "D")) == [
        "a.csv line 4: the answer 'D' is none of the options (A, B, C)"
    ]


def test_the_operands_of_a_sum_are_not_taken_for_options(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": "3 + 4", "a": 3, "b": 4, "answer": 7}])
    with pytest.raises(UserError) as refusal:
        pairs(path, learn_from="prompts")
    assert pairs(path, learn_from="prompts", **advice_in(refusal.value)[0]) == [("3 + 4", "7")]


def test_a_lone_column_a_is_still_the_answer(tmp_path):
    assert pairs(write(tmp_path / "a.csv", "Q,A\nwhy,because\n")) == [("why", "because")]


@pytest.mark.parametrize("header", ["Question,A,B,Sol", "prompt,response_a,response_b,winner"])
def test_advice_never_takes_one_of_the_options_for_the_answer(tmp_path, header):
    with pytest.raises(UserError, match="completion: COLUMN"):
        pairs(write(tmp_path / "a.csv", f"{header}\nQ,salt,yeast,B\n"))
