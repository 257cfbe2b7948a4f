import pytest

from fournee.training.errors import UserError
from tests.training.data.samples import (
    WHOLE,
    advice_in,
    assistant,
    gather,
    pairs,
    rows,
    user,
    write,
)

EXCHANGE = {"question": "Q", "answer": "A"}


def asked(path, **fillings):
    with pytest.raises(UserError) as refusal:
        rows(path)
    return advice_in(refusal.value, **fillings)


def all_text(row):
    return " ".join(str(value) for turn in row.messages for value in turn.values())


@pytest.mark.parametrize(
    "record",
    [
        EXCHANGE | {"schema": "NEEDED"},
        EXCHANGE | {"text": "NEEDED"},
        EXCHANGE | {"context": "C", "the table": "x", "Story": "NEEDED"},
        EXCHANGE | {"documents": ["NEEDED", "too"]},
        EXCHANGE | {"answers": {"a": "NEEDED", "b": "or not"}},
        EXCHANGE | {"rationale": "NEEDED"},
        EXCHANGE | {"reasoning": ["NEEDED", "then"]},
        {"question": "Q", "sentence": "NEEDED", "label": "A"},
        {"title": "NEEDED", "text": "Q", "label": "A"},
    ],
)
def test_text_that_the_task_may_need_is_asked_about_and_either_answer_works(tmp_path, record):
    using, ignoring = asked(path := write(tmp_path / "a.jsonl", [record]))
    assert "NEEDED" in all_text(rows(path, **using)[0])
    assert "NEEDED" not in all_text(rows(path, **ignoring)[0])


@pytest.mark.parametrize("late", [{"audio": "1.wav"}, {"feedback": "down"}, {"schema": "t(a)"}])
def test_a_column_that_is_first_filled_far_down_is_asked_about_there(tmp_path, late):
    path = write(tmp_path / "a.jsonl", [EXCHANGE] * 70 + [EXCHANGE | late])
    with pytest.raises(UserError, match="line 71: the column") as refusal:
        rows(path)
    assert len(rows(path, **advice_in(refusal.value)[-1])) == 71


def test_recordings_are_not_dropped_unasked(tmp_path):
    (ignoring,) = asked(path := write(tmp_path / "a.jsonl", [EXCHANGE | {"audio": "1.wav"}]))
    assert pairs(path, **ignoring) == [("Q", "A")]


@pytest.mark.parametrize(("column", "count"), [("summary", 4), ("queue", 2)])
def test_what_looks_like_the_answer_to_a_text_is_asked_about(tmp_path, column, count):
    path = write(tmp_path / "a.jsonl", [{"text": f"T{n}", column: f"A{n}"} for n in range(count)])
    as_answer, as_text = asked(path)
    assert pairs(path, **as_answer)[1] == ("T1", "A1")
    assert rows(path, **as_text)[1].text == "T1"


@pytest.mark.parametrize(
    "record",
    [
        EXCHANGE | {"id": 7, "source": "web", "images": [], "thinking": False},
        {"messages": [user("Read NOTES. Q"), assistant("A")], "context": "NOTES"},
        {"prompt": "Q", "completion": "A", "text": "### Q\n### A"},
        {"text": "T", "url": "u", "language": "fr", "score": 3.5, "token_count": 1},
    ],
)
def test_what_only_describes_or_repeats_a_row_is_not_asked_about(tmp_path, record):
    assert len(rows(write(tmp_path / "a.jsonl", [record]))) == 1


def test_a_passage_is_the_context_and_a_history_in_a_table_is_read(tmp_path):
    record = EXCHANGE | {"passage": "P", "history": '[["h", "i"]]'}
    assert pairs(write(tmp_path / "a.jsonl", [record])) == [("h", "i", "Q\n\nP", "A")]


def test_every_column_that_is_left_out_is_named_however_late_it_comes(tmp_path):
    records = [{"id": n, "question": f"Q{n}", "answer": "A", "lang": "fr"} for n in range(300)]
    records[-1] |= {"notes": "late", "system": "S"}
    path = write(tmp_path / "a.jsonl", records)
    summary = gather(tmp_path / "rows", path, keep_if={"lang": "fr"}, **WHOLE)
    assert summary.left_out == [["id", "notes"]]


@pytest.mark.parametrize(
    ("record", "settings", "fillings", "learnt"),
    [
        ({"Question": "Q", "Wrong Answer": "B", "Best Answer": "A"}, {}, [], ("Q", "A")),
        ({"ask": "Q", "say": "A"}, {}, ["ask", "say"], ("Q", "A")),
        ({"prompt": "Q", "input": "I", "context": "I", "output": "A"}, {}, [], ("Q\n\nI", "A")),
        (EXCHANGE | {"fine": True}, {"learn_from": "labels"}, ["fine"], ("Q", "A")),
        (EXCHANGE | {"no": "B"}, {"learn_from": "pairs"}, ["answer", "no"], ("Q", "A")),
        ({"ask": "Q"}, {"learn_from": "prompts"}, ["ask"], ("Q",)),
    ],
)
def test_advice_about_columns_works_when_followed(tmp_path, record, settings, fillings, learnt):
    path = write(tmp_path / "a.jsonl", [record])
    with pytest.raises(UserError) as refusal:
        rows(path, **settings)
    advice = advice_in(refusal.value, COLUMN=fillings)[0]
    assert pairs(path, **settings, **advice) == [learnt]
