import pytest

from fournee.training import load_tokens
from fournee.training.errors import UserError
from tests.tiny import CHATML
from tests.training.data.known_templates import tokenizer_with
from tests.training.data.samples import WHOLE, advice_in, assistant, faults, rows, user, write

SIDES = {"chosen": "good", "rejected": "bad"}
EARLIER = [user("Q"), assistant("old"), user("Q2")]


def spoken(who, text):
    return {"from": who, "value": text}


@pytest.fixture
def learnt(tmp_path):
    """What the store learns from, each sample's target with its label, and the drops."""

    def learnt(*records, **settings):
        tokenizer, path = tokenizer_with(CHATML), write(tmp_path / "a.jsonl", list(records))
        tokens = load_tokens(path, tokenizer, cache=tmp_path, **WHOLE, **settings)
        store = tokens.train
        targets = [tokenizer.decode(ids[mask]).removesuffix("<|im_end|>") for ids, mask in store]
        labelled = list(zip(targets, store.labels.tolist(), strict=True))
        return store.learn_from, labelled, tokens.summary.dropped

    return learnt


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", **SIDES},
        {"instruction": "Q", "input": "", **SIDES},
        {"prompt": [user("Q")], **{key: [assistant(text)] for key, text in SIDES.items()}},
        {key: [user("Q"), assistant(text)] for key, text in SIDES.items()},
        {"prompt": "Q", **{key: [user("Q"), assistant(text)] for key, text in SIDES.items()}},
        {key: f"\n\nHuman: Q\n\nAssistant: {text}" for key, text in SIDES.items()},
        {
            "conversations": [spoken("human", "Q")],
            **{key: spoken("gpt", text) for key, text in SIDES.items()},
        },
        {
            "input": {"messages": [user("Q")]},
            "preferred_output": [assistant("good")],
            "non_preferred_output": [assistant("bad")],
        },
        # ms-swift
        {"messages": [user("Q"), assistant("good")], "rejected_response": "bad"},
        {"messages": [user("Q"), assistant("good")], "rejected_response": [assistant("bad")]},
        {
            "messages": [user("Q"), assistant("good")],
            "rejected_messages": [user("Q"), assistant("bad")],
        },
        {"query": "Q", "response": "good", "rejected_response": "bad"},
        {"conversation": [{"human": "Q", "assistant": "good"}], "rejected_response": "bad"},
        {"messages": [user("Q")], "response": "good", "rejected_response": "bad"},
        # LLaMA-Factory
        {"instruction": "Q", "input": "", "output": ["good", "bad"]},
        {
            f"{key}_messages": [
                user([{"type": "text", "value": "Q"}]) | {"loss_weight": 0.0},
                assistant([{"type": "text", "value": text}], loss_weight=1.0),
            ]
            for key, text in SIDES.items()
        },
    ],
)
def test_the_usual_pairs_need_no_settings(tmp_path, record):
    (row,) = rows(write(tmp_path / "a.jsonl", [record]))
    assert [row.messages, row.rejected] == [[user("Q"), assistant(text)] for text in SIDES.values()]


def test_whole_chats_part_at_a_turn_and_what_they_share_is_context(learnt):
    pair = {key: [*EARLIER, assistant(f"It is {text}")] for key, text in SIDES.items()}
    assert learnt(pair) == ("pairs", [("It is good", True), ("It is bad", False)], {})


def test_sides_that_answer_different_prompts_are_a_bad_row(tmp_path):
    pair = {key: [user(text), assistant("A")] for key, text in SIDES.items()}
    assert "the same prompt" in faults(write(tmp_path / "a.jsonl", [pair]))[0]


def test_pairs_that_are_the_same_or_that_a_cut_makes_so_are_dropped_and_counted(learnt):
    same = {"prompt": "Q", "chosen": "A", "rejected": "A"}
    late = {"prompt": "Q", **{key: "pain " * 99 + text for key, text in SIDES.items()}}
    _, targets, dropped = learnt({"prompt": "Q", **SIDES}, same, late, max_length=64)
    assert len(targets) == 2
    assert dropped == {
        "both sides of the pair are the same": 1,
        "both sides of the pair are the same within data.max_length": 1,
    }


def test_an_output_beside_a_pair_is_asked_about(learnt):
    record = {"instruction": "Q", "output": "plain", **SIDES}
    with pytest.raises(UserError) as refusal:
        learnt(record)
    as_pairs, as_answers = advice_in(refusal.value)
    assert learnt(record, **as_pairs) == ("pairs", [("good", True), ("bad", False)], {})
    assert learnt(record, **as_answers) == ("answers", [("plain", True)], {})


def test_a_rejected_response_answers_the_last_question_of_the_chat(learnt):
    record = {"messages": [*EARLIER, assistant("good")], "rejected_response": "bad"}
    pairs = ("pairs", [("good", True), ("bad", False)], {})
    assert learnt(record) == learnt(record, learn_from="pairs") == pairs


@pytest.mark.parametrize("labels", [(True, False), (1, 0), ("good", "bad"), ("TRUE", "false")])
def test_a_label_judges_the_last_answer_alone(learnt, labels):
    answers = zip(SIDES.values(), labels, strict=True)
    records = [{"messages": [*EARLIER, assistant(text)], "label": label} for text, label in answers]
    assert learnt(*records) == ("labels", [("good", True), ("bad", False)], {})


def test_nothing_bad_is_learnt_as_an_answer(learnt):
    labelled = [{"prompt": "Q", "completion": text, "label": text} for text in SIDES.values()]
    only_good = ("answers", [("good", True)])
    assert learnt(*labelled, learn_from="answers") == (*only_good, {"labelled bad": 1})
    assert learnt({"prompt": "Q", **SIDES}, learn_from="answers") == (*only_good, {})


def test_data_that_lacks_what_is_asked_for_or_mixes_forms_is_refused(learnt):
    single = {"prompt": "Q", "completion": "A"}
    with pytest.raises(UserError, match=r"needs pairs.*chosen: COLUMN"):
        learnt(single, learn_from="pairs")
    with pytest.raises(UserError, match="pairs and single answers"):
        learnt({"prompt": "Q", **SIDES}, single)
