import pickle

import pytest

from fournee.training import load_tokens
from fournee.training.data.tokens.tokenizer import prompt_ids
from fournee.training.errors import UserError
from fournee.training.settings.data import DataSettings
from tests.tiny import CHATML
from tests.training.data.known_templates import tokenizer_with
from tests.training.data.samples import WHOLE, assistant, faults, rows, system, user, write


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"messages": [user("Q")]}, None),
        ({"prompt": [user("Q")]}, None),
        ({"question": "Q"}, None),
        ({"text": "Q"}, None),
        ({"question": "Q", "answer": ""}, None),
        ({"question": "Q", "answer": {"tests": [1]}}, None),
        ({"problem": "Q", "solution": "long", "answer": "short"}, None),
        ({"prompt": "Q", "completion": "A", "label": False}, None),
        ({"question": "Q", "answer": 42}, "42"),
        ({"messages": [user("Q")], "solution": "A"}, "A"),
        ({"messages": [user("Q"), assistant("A")]}, "A"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "A"),
    ],
)
def test_a_prompt_needs_no_answer_and_keeps_its_other_columns(tmp_path, record, answer):
    path = write(tmp_path / "a.jsonl", [record | {"nums": [1, 2]}])
    (row,) = rows(path, learn_from="prompts")
    assert (row.messages[0], row.answer, row.columns["nums"]) == (user("Q"), answer, [1, 2])


def test_a_format_builds_the_prompt(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"nums": "1 2", "goal": 3}])
    (row,) = rows(path, learn_from="prompts", format="Make {goal} from {nums}")
    assert row.messages == [user("Make 3 from 1 2")]


def test_prompts_alone_are_otherwise_refused_with_the_way_out(tmp_path):
    assert "train.rewards" in faults(write(tmp_path / "a.jsonl", [{"messages": [user("Q")]}]))[0]
    for_a_reward = {"messages": [user("Make 7")], "target": 7}
    assert "train.rewards" in faults(write(tmp_path / "c.jsonl", [for_a_reward]))[0]
    with pytest.raises(UserError, match=r"train\.rewards"):
        rows(write(tmp_path / "b.jsonl", [{"question": "Q"}]))


def test_the_store_gives_each_prompt_as_a_model_is_given_it_beside_its_row(tmp_path):
    def load(goal):
        history = [system("S"), user("Q"), assistant("old"), user("é")]
        records = [
            {"messages": [user("too long " * 50)], "goal": 0},
            {"messages": history, "goal": goal},
            {"messages": history, "goal": 2},
            {"messages": [*history, assistant("\nA")], "goal": 3},
        ]
        tokenizer, path = tokenizer_with(CHATML), write(tmp_path / "a.jsonl", records)
        settings = {"learn_from": "prompts", "max_length": 99, **WHOLE}
        tokens = load_tokens(path, tokenizer, cache=tmp_path, **settings)
        return tokenizer, tokens, prompt_ids(tokenizer, history, DataSettings(source="a"), "chat")

    tokenizer, tokens, expected = load(1)
    store = pickle.loads(pickle.dumps(tokens.train))
    assert tokens.summary.dropped == {"no room for an answer within data.max_length": 1}
    assert [store.prompt(at).tolist() for at in range(len(store))] == [expected] * 3
    assert [tokenizer.decode(ids[mask]) for ids, mask in store] == ["", "", "\nA<|im_end|>"]
    assert [(row.where, row.columns, row.answer) for row in map(store.row, (0, 2))] == [
        ("a.jsonl line 2", {"goal": 1}, None),
        ("a.jsonl line 4", {"goal": 3}, "\nA"),
    ]
    assert load(9)[1].train.digest != store.digest


def test_verls_ground_truth_is_the_answer_and_its_other_columns_stay(tmp_path):
    more = {"data_source": "sums", "extra_info": {"index": 0}}
    record = {"prompt": [user("Q")], "reward_model": {"style": "rule", "ground_truth": "7"}}
    (row,) = rows(write(tmp_path / "a.jsonl", [record | more]), learn_from="prompts")
    assert (row.messages, row.columns) == ([user("Q"), assistant("7")], record | more)
