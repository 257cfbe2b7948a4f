import re

import pytest

from benchmarks.chat_templates import byte_tokenizer, templates
from fournee.training.data.row import Row
from fournee.training.data.tokens.tokenizer import fit_tokenizer
from fournee.training.errors import UserError
from fournee.training.evaluation.held_out.examples import answer_length, example_of
from fournee.training.evaluation.held_out.metric_check import TokenLimit, check_metric
from fournee.training.evaluation.held_out.task_scores import task_scores
from fournee.training.scoring.metric import Metric, load_metric
from fournee.training.settings.data import DataSettings

CALL = [{"type": "function", "function": {"name": "stock", "arguments": {"item": "rye"}}}]


def fitted(template):
    tokenizer = byte_tokenizer(template)
    fit_tokenizer(tokenizer, DataSettings(source="rows.jsonl"), "chat")
    return tokenizer


@pytest.fixture(scope="module")
def qwen():
    return fitted(templates()["qwen3"])


def rows(*answers):
    turns = ({"role": "assistant", "content": ""} | answer for answer in answers)
    chats = ([{"role": "user", "content": f"Order {n}?"}, turn] for n, turn in enumerate(turns))
    return [example_of(Row(f"line {n + 1}", chat)) for n, chat in enumerate(chats)]


def check(name, examples, tokenizer, limit=None):
    metric = load_metric(name, "evaluate.metrics") if isinstance(name, str) else name
    check_metric(
        metric, "evaluate.metrics", examples, tokenizer, limit and TokenLimit(limit, "limit")
    )


def test_the_default_limit_has_room_for_the_template_s_tags_and_the_longest_answer(qwen):
    examples = rows(*[{"content": "rye"}] * 3, {"content": "rye", "reasoning_content": "x" * 300})
    for some in (examples[:3], examples):
        check("exact_match", some, qwen, answer_length(some, qwen, most=192))


def test_a_limit_that_cuts_off_the_data_s_answers_is_refused_with_one_that_works(qwen):
    examples = rows({"content": "rye", "reasoning_content": "They like it dark."})
    with pytest.raises(UserError, match=r"limit is 16, which cuts off 1 of") as refusal:
        check("exact_match", examples, qwen, 16)
    check("exact_match", examples, qwen, int(re.findall(r"Set it to (\d+)", str(refusal.value))[0]))


def test_a_template_whose_calls_cannot_be_read_back_is_refused():
    template = templates()["smollm2"].replace(
        "message['content'] + '<|im_end|>'",
        "message['content'] + (message.tool_calls[0].function.arguments.values() | join ~ ' ' ~ "
        "message.tool_calls[0].function.name if message.tool_calls else '') + '<|im_end|>'",
    )
    examples = rows({"tool_calls": CALL}, {"content": "Hello!"})
    with pytest.raises(UserError, match=r"line 1: tool_call gives 0 .*'rye stock'.*chatml"):
        check("tool_call", examples, fitted(template))
    tokenizer = byte_tokenizer(template)
    fit_tokenizer(tokenizer, DataSettings(source="rows.jsonl", template="chatml"), "chat")
    for name in ("tool_call", "exact_match", "token_f1", "chrf"):
        check(name, examples, tokenizer)


def test_a_metric_that_gives_everything_full_marks_or_the_data_none_is_refused(qwen):
    with pytest.raises(UserError, match="full marks to the wrong answer"):
        check(Metric("exact_match", lambda answer, row: 1), rows({"content": "rye"}), qwen)
    with pytest.raises(UserError, match="valid_json gives 0 to the data's own answer"):
        check("valid_json", rows({"content": "rye"}), qwen)


def test_one_odd_row_among_many_is_named_and_stops_nothing(qwen, caplog):
    check("exact_match", rows({"content": "Write <think>"}, *[{"content": "rye"}] * 20), qwen)
    assert "line 1: exact_match gives 0" in caplog.text


def test_a_user_s_metric_that_trips_on_the_template_s_tags_is_told_what_to_use(qwen, caplog):
    examples = rows({"content": "rye"})
    check(Metric("m.py:f", lambda answer, row: answer.text == row["completion"]), examples, qwen)
    assert not caplog.records
    check(Metric("m.py:f", lambda answer, row: answer == row["completion"]), examples, qwen)
    assert "`answer.text` is the text alone" in caplog.text


def test_rows_that_a_metric_is_not_meant_for_are_left_out_for_every_model():
    asked = [example.row for example in rows({"content": "rye"}, {"content": "7"})]
    sums = Metric("m.py:f", lambda text, row: text == "7" if row["completion"] == "7" else None)
    key = asked[1].key
    assert task_scores(sums, asked, ["a", "7"], ["b", "8"]) == [{key: 1}, {key: 0}]
    with pytest.raises(UserError, match=r"line 1: .*no finite number"):
        task_scores(sums, asked[:1], ["a"], ["b"])
