import json
from collections import Counter

import pytest

from fournee.training import load_tokens
from fournee.training.errors import UserError
from tests.tiny import CHATML
from tests.training.data.known_templates import TEMPLATES, tokenizer_with
from tests.training.data.samples import WHOLE, assistant, numbered, user, write

LONG = [
    {"prompt": "short", "completion": "answer"},
    {"prompt": "short too", "completion": "answer " * 99},
    {"prompt": "question " * 99, "completion": "answer"},
]


@pytest.fixture
def load(tmp_path):
    def load(records, chat_template=CHATML, **settings):
        source = records and write(tmp_path / "a.jsonl", records)
        return load_tokens(source, tokenizer_with(chat_template), cache=tmp_path / "c", **settings)

    return load


def test_long_rows_are_cut_unless_nothing_would_be_left_to_learn(load):
    tokens = load(LONG, max_length=64, too_long="truncate", **WHOLE)
    assert tokens.train.lengths[1] == 64
    assert (len(tokens.train), tokens.summary.truncated) == (2, 1)
    assert tokens.summary.dropped == {"no answer within data.max_length": 1}
    skipped = json.loads((tokens.train.folder.parent / "skipped.jsonl").read_text())
    assert skipped["where"] == "a.jsonl line 3"


def test_long_rows_can_be_dropped_or_stop_the_run(load):
    summary = load(LONG, max_length=64, too_long="drop", **WHOLE).summary
    assert summary.dropped == {"longer than data.max_length": 2}
    with pytest.raises(UserError, match=r"a\.jsonl line 2: \d+ tokens"):
        load(LONG, max_length=64, too_long="stop", **WHOLE)


def test_a_template_that_fills_every_row_is_refused_with_its_overhead(load):
    with pytest.raises(
        UserError, match=r"max_length is 64, and the chat template alone takes 1\d\d"
    ):
        load(numbered(5), "x" * 99 + CHATML, max_length=64)


def test_the_cache_follows_content_template_and_settings_but_not_the_clock(load):
    dated = TEMPLATES["dated headers"][0]
    first = load(numbered(9), dated)
    assert first.summary.date == "2025-01-01"
    written = (first.train.folder / "ids.bin").stat().st_mtime_ns
    assert (load(numbered(9), dated).train.folder / "ids.bin").stat().st_mtime_ns == written
    others = [
        load(numbered(9)),
        load(numbered(9, "other"), dated),
        load(numbered(9), loss_on="all"),
    ]
    assert len({tokens.train.digest for tokens in [first, *others]}) == 4


def test_a_cached_file_that_was_changed_is_made_again(load):
    ids = load(numbered(9)).train.folder / "ids.bin"
    whole = ids.read_bytes()
    ids.write_bytes(whole[:-8])
    load(numbered(9))
    assert ids.read_bytes() == whole


def test_a_mix_meets_its_weights_and_loses_no_row(load, tmp_path):
    mix = [
        {"source": str(write(tmp_path / "big.jsonl", numbered(90, "big"))), "weight": 3},
        {"source": str(write(tmp_path / "small.jsonl", numbered(12, "small"))), "weight": 1},
    ]
    texts = [tokenizer_with(None).decode(ids) for ids, _ in load(None, mix=mix, **WHOLE).train]
    assert Counter("small" in text for text in texts) == {False: 90, True: 30}
    assert len(set(texts)) == 102


def test_weights_hold_for_what_a_token_limit_leaves(load, tmp_path):
    big = {"source": str(write(tmp_path / "big.jsonl", numbered(90, "big"))), "weight": 1}
    small = {"source": str(write(tmp_path / "small.jsonl", numbered(30, "small"))), "weight": 1}
    store = load(None, mix=[big | {"limit": {"tokens": 300}}, small], **WHOLE).train
    decode = tokenizer_with(None).decode
    counts = Counter("small" in decode(ids) for ids, _ in store)
    assert counts[True] == 30
    assert counts[False] in (29, 30)


def test_a_few_bad_rows_can_be_allowed_and_are_counted(load):
    records = [*numbered(199), {"prompt": "alone"}]
    assert load(records, max_bad_rows=0.01).summary.dropped == {"bad row": 1}
    with pytest.raises(UserError, match=r"3 of 202 rows are bad.*skipped\.jsonl"):
        load(records + records[-1:] * 2, max_bad_rows=0.01)


def test_the_samples_of_one_chat_are_one_row_of_one_split(load):
    thinking = assistant("A", reasoning_content="R")
    chats = [{"messages": [user(str(n)), thinking, user("Q"), thinking]} for n in range(20)]
    tokens = load(chats, TEMPLATES["calls and thoughts"][0])
    assert tokens.train.rows.tolist() == [n // 2 for n in range(36)]
    assert [tokens.validation.rows.tolist(), tokens.test.rows.tolist()] == [[0, 0]] * 2


def test_the_summary_of_plain_answers_gains_no_field_that_would_make_training_stale(load):
    assert "learn_from" not in (load(numbered(3)).train.folder.parent / "summary.json").read_text()


def test_a_token_limit_is_met_within_one_document(load):
    documents = [{"text": f"{n} " + "pain " * 20} for n in range(500)]
    tokens = load(documents, limit={"tokens": 1000})
    assert tokens.train.lengths[:-1].sum() < 1000 <= tokens.train.lengths.sum()
    assert tokens.summary.records < 100


def test_a_held_out_prompt_that_training_gives_away_is_counted_and_an_answer_is_not(load, tmp_path):
    asked = "how long does the rye bread have to rise before it is baked"
    answer = "the same long answer under quite another question"
    held_out = [{"q": "x", "a": answer}, {"q": "y", "a": answer}, {"q": f"{asked} today", "a": "b"}]
    own = str(write(tmp_path / "v.jsonl", held_out))
    summary = load([{"q": asked, "a": answer}], validation_source=own, test_size=0).summary
    assert summary.overlap["validation"].near_copies == 1


def test_a_misspelt_keyword_is_refused(load):
    with pytest.raises(UserError, match="Did you mean max_length"):
        load(numbered(3), max_lenght=8)
