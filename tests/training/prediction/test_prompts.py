"""A new record's prompt is the one that training would have made of it."""

import io
import json

import pytest
from PIL import Image

from fournee.training.data.splits.download import gather_rows
from fournee.training.data.splits.rows import read_rows, read_summary
from fournee.training.errors import UserError
from fournee.training.images.markers import MARKER
from fournee.training.prediction.inputs import read_inputs
from fournee.training.prediction.prompts import PromptBuilder, prompt_formats
from fournee.training.settings.data import DataSettings, Source

ASKS, SAYS = {"role": "user", "content": "Q#"}, {"role": "assistant", "content": "A#"}
TOOLS = [{"type": "function", "function": {"name": "bake"}}]
QUIZ = {"question": "Q#", "choices": ["rye", "spelt"]}
SHAPES = {  # the columns of the prompt, those of the answer, and the settings
    "exchange": ({"id": 7, "question": "Q#", "system": "Be brief"}, {"answer": "A#"}, {}),
    "alpaca": ({"instruction": "Q#", "input": "C#", "history": [["a", "b"]]}, {"output": "A"}, {}),
    "labels": ({"review": "Q#"}, {"label": "fresh"}, {}),
    "reasoning": ({"prompt": "Q#"}, {"reasoning": "So", "completion": "A#"}, {}),
    "tools": ({"prompt": "Q#", "tools": TOOLS}, {"completion": "A#"}, {}),
    "lettered quiz": (QUIZ, {"answer": "B"}, {}),
    "numbered quiz": (QUIZ, {"answer": 2}, {}),
    "pairs": ({"prompt": "Q#"}, {"chosen": "A#", "rejected": "No"}, {}),
    "transcript": ({"prompt": "Human: Q#\n\nAssistant:"}, {"chosen": "A", "rejected": "N"}, {}),
    "pairs of chats": (
        {"chosen": [ASKS, SAYS], "rejected": [ASKS, SAYS | {"content": "N"}]},
        {},
        {},
    ),
    "judged": ({"prompt": "Q#"}, {"completion": "A#", "label": True}, {}),
    "rewards": ({"problem": "Q#"}, {"solution": "4"}, {"learn_from": "prompts"}),
    "chats": ({"messages": [ASKS, SAYS, ASKS, SAYS], "tools": TOOLS, "prompt": "x"}, {}, {}),
    "named": (
        {"Why, then?": "Q#", "user": "ann"},
        {"b": "A#"},
        {"columns": {"prompt": "Why, then?", "completion": "b"}},
    ),
    "odd names": (
        {"Size (cm), or weight": "Q#"},
        {"Price (EUR)": "A#"},
        {"columns": {"prompt": "Size (cm), or weight", "completion": "Price (EUR)"}},
    ),
    "by position": ({"x": "Q#"}, {"y": "A#"}, {"columns": {"prompt": 2, "completion": 1}}),
    "nested": ({"a": {"q": "Q#"}}, {"b": "A"}, {"columns": {"prompt": "a.q", "completion": "b"}}),
    "format": (
        {"a": "Q#", "b": "C#"},
        {"c": "A#"},
        {"format": {"prompt": "{a} of {b}", "completion": "{c}", "system": "For {b}"}},
    ),
}


def write(path, *records, rows=3):
    lines = (json.dumps(one).replace("#", str(n)) for n in range(rows) for one in records)
    path.write_text("\n".join(lines))
    return path


def trained(tmp_path, file, **settings):
    data = DataSettings(source=str(file), validation_size=0, test_size=0, **settings)
    (tmp_path / "rows").mkdir()
    gather_rows(data, tmp_path / "rows")
    return prompt_formats(tmp_path / "rows", data)


def read(formats, file, **settings):
    source = Source(source=str(file), documents="line", **settings)
    return list(read_inputs(source, PromptBuilder(formats, source.columns), io.BytesIO()))


def contents(rows):
    return [row.error or row.prompt.content[-1]["content"] for row in rows]


def spoken(turns):
    return [(turn["role"], turn["content"]) for turn in turns]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_prompt_is_trainings_with_or_without_the_answer(tmp_path, shape):
    asking, answer, settings = SHAPES[shape]
    labelled = write(tmp_path / "train.jsonl", answer | asking)
    formats = trained(tmp_path, labelled, **settings)
    wanted = [
        (spoken(row.messages[:-1]), row.tools) for row in read_rows(tmp_path / "rows", "train")
    ]
    for file in (labelled, write(tmp_path / "new.jsonl", {"note": "unrelated"} | asking)):
        assert [(spoken(r.prompt.content), r.prompt.tools) for r in read(formats, file)] == wanted


@pytest.mark.parametrize("shape", ["alpaca", "lettered quiz", "pairs of chats", "chats"])
def test_an_earlier_releases_summary_gives_the_same_prompts(tmp_path, shape):
    asking, answer, _ = SHAPES[shape]
    file, rows = write(tmp_path / "train.jsonl", answer | asking), tmp_path / "rows"
    formats = trained(tmp_path, file)
    fields = json.loads((rows / "summary.json").read_text())
    fields["sources"][0]["shape"] = str(read_summary(rows).sources[0].shape)
    (rows / "summary.json").write_text(json.dumps(fields | {"format": 1}))
    assert prompt_formats(rows, DataSettings(source=str(file))) == formats


@pytest.mark.parametrize(
    ("template", "prompt"),
    [(None, "Q0"), ("[{text}]", "[Q0"), ("Q: {text}\nA: {more}.", "Q: Q0\nA:")],
)
def test_a_document_is_continued_from_before_its_answer(tmp_path, template, prompt):
    file = write(tmp_path / "train.jsonl", {"text": "Q#", "more": "A#"})
    formats = trained(
        tmp_path, file, **{"format": template} if template else {"columns": {"text": "text"}}
    )
    (tmp_path / "new.txt").write_text("Q0\n")
    assert [read(formats, f)[0].prompt.content for f in (file, tmp_path / "new.txt")] == [
        prompt
    ] * 2


@pytest.fixture
def tickets(tmp_path):
    return trained(tmp_path, write(tmp_path / "t.jsonl", {"text": "Q#", "label": "a", "review": 4}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,Text\n1,"late, again"\n2,ok\n'),
        ("a.csv", "message\nlate, again\nok\n"),  # one column, from a spreadsheet that uses `;`
        ("a.csv", "Export of May\n\nid;text\n1;late, again\n2;ok\n"),
        ("a.txt", "late, again\nok\n"),
        ("a.json", '["late, again", "ok"]'),
        ("a.jsonl", '{"text": "late, again"}\n{"messages": [{"role": "user", "content": "ok"}]}'),
    ],
)
def test_any_file_of_texts_will_do(tickets, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert contents(read(tickets, tmp_path / name)) == ["late, again", "ok"]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("id,review\n1,late\n2,ok\n", "review"),
        ("id,email\n1,late\n2,ok\n", "email"),
        ("late\nok\n", "1"),
    ],
)
def test_an_unknown_column_is_asked_about_and_the_advice_works(tickets, tmp_path, text, column):
    (file := tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=r"made from 'text'.*data\.columns\.prompt=COLUMN"):
        read(tickets, file)
    assert contents(read(tickets, file, columns={"prompt": column})) == ["late", "ok"]


@pytest.mark.parametrize("new", ["new.csv", "asked.csv", "photos"])
def test_the_only_question_of_training_is_asked_of_new_images_in_any_column(tmp_path, new):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "photos/a.png")
    record = {"image": "photos/a.png", "question": "Which shop?", "answer": "Shop #"}
    formats = trained(tmp_path, write(tmp_path / "a.jsonl", record))
    (tmp_path / "new.csv").write_text("filename\nphotos/a.png\n")
    (tmp_path / "asked.csv").write_text("Photo,Question\nphotos/a.png,Which shop?\n")
    builder = PromptBuilder(formats, Source(source="-").columns, takes_images=True)
    (found,) = contents(read_inputs(Source(source=str(tmp_path / new)), builder, io.BytesIO()))
    assert MARKER.sub("<image>", found) == "<image>Which shop?"


def test_a_table_needs_no_header_if_trainings_had_none(tmp_path):
    (tmp_path / "train.csv").write_text("one,a\ntwo,b\n")
    formats = trained(tmp_path, tmp_path / "train.csv", columns={"prompt": 1, "completion": 2})
    for text in ("late\nok\n", "id,text\n1,late\n2,ok\n"):
        (tmp_path / "new.csv").write_text(text)
        assert contents(read(formats, tmp_path / "new.csv")) == ["late", "ok"]


def test_a_context_that_every_training_row_had_cannot_be_left_out(tmp_path):
    file = write(tmp_path / "train.jsonl", {"question": "Q#", "context": "C#", "answer": "A"})
    with pytest.raises(UserError, match="made from 'question', 'context'"):
        read(trained(tmp_path, file), write(tmp_path / "new.jsonl", {"question": "Q#"}))
