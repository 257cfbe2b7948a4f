import json

import pytest

from fournee.training.data.shapes.turns import UNLEARNT
from fournee.training.errors import UserError
from tests.training.data.samples import assistant, faults, pairs, rows, system, user, write

CALL = {"type": "function", "function": {"name": "price", "arguments": {"of": "rye"}}}
TOOL = {"type": "function", "function": {"name": "price"}}


@pytest.fixture
def file(tmp_path):
    return lambda *records: write(tmp_path / "a.jsonl", list(records))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("Q"), assistant("A")], "id": 7},
        {"messages": json.dumps([user("Q"), assistant("A")])},
        {"messages": [user([{"type": "text", "text": "Q"}]), assistant(["A"])]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        [user("Q"), assistant("A")],
        {"instruction": "Q", "input": "", "output": "A", "text": "both again"},
        {"prompt": [user("Q")], "completion": [assistant("A")]},
        {"QUESTION": "Q", "Answer": "A"},
        {"Question": "Q", "Réponse": "A"},
        {"input": "Q", "output": "A"},
        {"prompt": "Q", "accepted_completion": "A", "bad_entry": False},
        {"text": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"},
        {"text": "<s>[INST] Q [/INST] A </s>"},
        {"text": "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>"},
    ],
)
def test_the_usual_shapes_need_no_settings(file, record):
    assert [row.messages for row in rows(file(record, record))] == [[user("Q"), assistant("A")]] * 2


def test_alpaca_keeps_its_input_system_prompt_and_history(file):
    record = {
        "instruction": "Q",
        "input": "I",
        "output": "A",
        "system": "S",
        "history": [["h", "i"]],
    }
    assert pairs(file(record)) == [("S", "h", "i", "Q\n\nI", "A")]


def test_openhermes_rows_that_are_flagged_are_left_out(file):
    row = {"prompt": "Q", "accepted_completion": "A", "bad_response_detected": False}
    path = file(row, row | {"bad_response_detected": True})
    assert len(rows(path)) == 1
    assert len(rows(path, drop_if=[])) == 2


def test_tool_calls_of_openai_and_sharegpt_take_one_form(file):
    text_call = CALL | {"function": {"name": "price", "arguments": '{"of": "rye"}'}}
    result = {"role": "tool", "content": "3"}
    openai = {"messages": [user("Q"), assistant(None, tool_calls=[text_call]), result]}
    speakers = {"human": "Q", "function_call": json.dumps(CALL["function"]), "observation": "3"}
    sharegpt = {"conversations": [{"from": who, "value": v} for who, v in speakers.items()]}
    found = rows(file(openai | {"tools": [TOOL]}, sharegpt | {"tools": '[{"name": "price"}]'}))
    expected = [user("Q"), assistant("", tool_calls=[CALL]), result]
    assert [(row.messages, row.tools) for row in found] == [(expected, [TOOL])] * 2


def test_reasoning_is_kept_apart_from_the_answer(file):
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]
    chats = ([user("Q"), answer] for answer in (assistant("A", reasoning="R"), assistant(parts)))
    found = rows(file(*({"messages": chat} for chat in chats)))
    found += rows(file({"question": "Q", "reasoning": "R", "answer": "A"}))
    assert [row.messages[1] for row in found] == [assistant("A", reasoning_content="R")] * 3


@pytest.mark.parametrize(
    "turns",
    [
        [  # Anthropic
            assistant(
                [
                    {"type": "thinking", "thinking": "R"},
                    {"type": "tool_use", "name": "price", "input": {"of": "rye"}},
                ]
            ),
            user([{"type": "tool_result", "content": [{"type": "text", "text": "3"}]}]),
        ],
        [  # LLaMA-Factory
            assistant(
                [
                    {"type": "reasoning", "value": "R"},
                    {"type": "tool_call", "value": json.dumps(CALL["function"])},
                ]
            ),
            {"role": "tool", "content": [{"type": "text", "value": "3"}]},
        ],
        [  # OpenAI's Responses
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
            {"type": "function_call", "name": "price", "arguments": '{"of": "rye"}'},
            {"type": "function_call_output", "output": "3"},
        ],
    ],
)
def test_typed_parts_take_one_form(file, turns):
    (row,) = rows(file({"messages": [user("Q"), *turns]}))
    call = assistant("", reasoning_content="R", tool_calls=[CALL])
    assert row.messages == [user("Q"), call, {"role": "tool", "content": "3"}]


def test_flagged_turns_and_those_of_a_prompt_are_context_only(file):
    flags = [{"weight": 0}, {"train": False}, {"training": "false"}, {"masked": True}]
    chats = [[user("Q"), assistant("old", **flag), user("Q"), assistant("A")] for flag in flags]
    in_prompt = {"prompt": [user("Q"), assistant("old"), user("Q")], "completion": "A"}
    found = rows(file(*({"messages": chat} for chat in chats), in_prompt))
    expected = [user("Q"), assistant("old", **{UNLEARNT: True}), user("Q"), assistant("A")]
    assert [row.messages for row in found] == [expected] * 5


def test_a_text_with_a_template_applied_can_still_be_plain_text(file, caplog):
    path = file({"text": "<s>[INST] Q [/INST] A </s>"})
    assert pairs(path) == [("Q", "A")]
    assert "data.columns: {text: text}" in caplog.text
    assert rows(path, columns={"text": "text"})[0].text.startswith("<s>[INST]")


@pytest.mark.parametrize(
    "columns",
    [
        "Question,Best Answer,Incorrect Answers",
        "problem,solution,answer",
        "question,A,B,C",
        "prompt,text",
        "instruction,input,context,output",
        "mol_id,smiles",
    ],
)
def test_doubt_lists_the_columns_and_the_setting_to_write(file, columns):
    with pytest.raises(UserError, match=r"data\.columns: \{prompt") as refusal:
        rows(file(dict.fromkeys(columns.split(","), "x")))
    assert all(repr(name) in str(refusal.value) for name in columns.split(","))


def test_columns_and_roles_can_be_mapped(file):
    path = file({"Question": "Q", "Best Answer": "A", "more": {"answers": ["B"]}})
    assert pairs(path, columns={"completion": "best_answer"}) == [("Q", "A")]
    assert pairs(path, columns={"completion": "more.answers.0"}) == [("Q", "B")]
    with pytest.raises(UserError, match="Did you mean Best Answer"):
        rows(path, columns={"completion": "Best Anser"})

    path = file({"messages": [{"role": "client", "content": "Q"}, assistant("A")]})
    assert "data.roles" in faults(path)[0]
    assert rows(path, roles={"client": "user"})[0].messages[0] == user("Q")


def test_a_format_builds_text_or_a_chat_from_any_record(file):
    path = file({"smiles": "C{x}O", "options": ["A) 1", "B) 2"], "qed": 0.5})
    assert rows(path, format='[S]{smiles} {"q": {qed}}')[0].text == '[S]C{x}O {"q": 0.5}'
    chat = {"prompt": "{smiles}\n{options}", "completion": "{qed}"}
    assert pairs(path, format=chat) == [("C{x}O\nA) 1\nB) 2", "0.5")]
    assert faults(path, format="{smiles.__class__}")


def test_filters_by_column_and_by_length(file):
    path = file(
        *({"text": "x" * size, "lang": "fr", "spam": "no"} for size in (1, 5, 9)),
        {"text": "other", "lang": "en", "spam": False},
        {"text": "spams", "lang": "fr", "spam": "TRUE"},
    )
    filters = {"keep_if": {"lang": "fr"}, "drop_if": ["spam"]}
    found = rows(path, **filters, min_characters=2, max_characters=8)
    assert [row.text for row in found] == ["xxxxx"]
    with pytest.raises(UserError, match=r"data\.drop_if names 'span'"):
        rows(path, drop_if=["span"])


@pytest.mark.parametrize(
    ("turns", "reason"),
    [
        ([system("S"), user("Q")], "no assistant turn"),
        ([user("Q"), assistant(" ")], "an empty answer"),
        ([user("Q"), assistant("A", weight=0)], "no assistant turn"),
        ([user([{"type": "video"}]), assistant("A")], "not text (video)"),
        ([user("Q"), assistant("", tool_calls=[{"function": {}}])], "has no name"),
        ("hello", "not valid JSON"),
    ],
)
def test_a_chat_that_would_teach_nothing_or_lose_a_part_is_a_bad_row(file, turns, reason):
    assert reason in faults(file({"messages": turns}))[0]


@pytest.mark.parametrize(
    ("answer", "learnt"),
    [
        ({"from": "Paris", "to": "Lyon"}, '{"from": "Paris", "to": "Lyon"}'),
        ({"role": "assistant", "name": "Zoé"}, '{"role": "assistant", "name": "Zoé"}'),
        ({"role": "assistant", "content": "Lyon"}, "Lyon"),
        ({"from": "gpt", "value": "Lyon"}, "Lyon"),
    ],
)
def test_an_object_is_a_turn_only_if_it_says_something(tmp_path, answer, learnt):
    path = write(tmp_path / "a.jsonl", [{"prompt": "Paris to Lyon", "fields": answer}])
    assert pairs(path, columns={"completion": "fields"}) == [("Paris to Lyon", learnt)]
