import pytest

from fournee.training.errors import UserError
from tests.training.data.samples import advice_in, assistant, faults, pairs, rows, user, write


@pytest.fixture
def judged(tmp_path):
    def judged(*labels, column="label"):
        lines = (f"Q{number},A{number},{label}\n" for number, label in enumerate(labels))
        return write(tmp_path / "a.csv", f"prompt,completion,{column}\n" + "".join(lines))

    return judged


def labels_of(path, **settings):
    return [row.label for row in rows(path, **settings)]


def refusal(path, **settings):
    with pytest.raises(UserError) as caught:
        rows(path, **settings)
    return caught.value


@pytest.mark.parametrize(
    "words",
    ["1/-1", "+1/-1", "up/down", "Accepted/REJECTED", "thumbs_up/Thumbs down", "👍/👎", "yes/no"],
)
def test_the_usual_pairs_of_words_are_read(judged, words):
    assert labels_of(judged(*words.split("/"))) == [True, False]


@pytest.mark.parametrize("before", [2, 80])
@pytest.mark.parametrize(("label", "reason"), [("flase", "'flase' is neither"), ("", "no label")])
def test_a_mistyped_or_missing_label_is_a_bad_row_wherever_it_is(judged, before, label, reason):
    (fault,) = faults(judged(*["true"] * before, label, "false"))
    assert fault.startswith(f"a.csv line {before + 2}: ")
    assert reason in fault


def test_a_record_without_the_label_of_its_neighbours_is_not_taken_for_good(tmp_path):
    record = {"prompt": "Q", "completion": "A"}
    path = write(tmp_path / "a.jsonl", [record | {"label": False}] * 2 + [record])
    assert "line 3: no label" in faults(path)[0]


@pytest.mark.parametrize(
    "labels", [("keep", "toss", "toss"), ("positive", "negative", "negative"), ("1", "0", "-1")]
)
def test_other_words_are_asked_about_and_either_answer_works(judged, labels):
    path = judged(*labels)
    error = refusal(path)
    assert all(repr(label) in str(error) for label in labels)
    words, ignoring = advice_in(error, VALUE=labels[:2])
    words["label_values"]["bad"].append(labels[2])
    assert labels_of(path, **words) == [True, False, False]
    assert labels_of(path, **ignoring) == [None] * 3


@pytest.mark.parametrize(
    ("column", "values", "kept"),
    [
        ("feedback", ("up", "down"), [("A0", True), ("A1", False)]),
        ("what_ana_said", ("good", "bad"), [("A0", True), ("A1", False)]),
        ("is_correct", ("true", "false"), [("A0", True), ("A1", False)]),
        ("lable", ("1", "0"), [("A0", True), ("A1", False)]),
        ("rejected", ("false", "true"), [("A0", None)]),
        ("rating", ("5", "2"), [("A0", None)]),
    ],
)
def test_a_judgement_under_another_name_is_asked_about(judged, column, values, kept):
    path = judged(*values, column=column)
    using, ignoring = advice_in(refusal(path), VALUE=values[:1])
    assert [(row.answer, row.label) for row in rows(path, **using)] == kept
    assert labels_of(path, **ignoring) == [None, None]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "Q", "label": "spam"},
        {"id": 1, "Text": "Q", "Category": "spam"},
        {"sentence": "Q", "label": "spam", "idx": 0},
        {"question": "Q", "label": "spam"},
        {"text": "Q", "label": 3, "label_text": "spam"},
        {"messages": [user("Q")], "label": "spam"},
    ],
)
def test_a_text_is_the_prompt_and_its_label_the_answer(tmp_path, record):
    (row,) = rows(write(tmp_path / "a.jsonl", [record]))
    assert (row.messages, row.label) == ([user("Q"), assistant("spam")], None)


def test_a_label_that_rows_are_filtered_by_is_not_asked_about(judged):
    assert pairs(judged("math", "art"), keep_if={"label": "art"}) == [("Q1", "A1")]


def test_classes_that_spell_good_and_bad_are_still_answers(tmp_path):
    path = write(tmp_path / "a.csv", "text,label\nlovely,1\nstale,0\n")
    both = [("lovely", "1"), ("stale", "0")]
    assert pairs(path) == pairs(path, learn_from="answers") == both
    assert pairs(path, learn_from="prompts") == both
    assert [row.text for row in rows(path, columns={"text": "text"})] == ["lovely", "stale"]


def test_a_label_beside_a_chat_with_its_template_applied_judges_it(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "<s>[INST] Q [/INST] A </s>", "label": False}])
    assert [(row.answer, row.label) for row in rows(path)] == [("A", False)]
