import pytest

from fournee.training import load_tokens
from fournee.training.errors import UserError
from fournee.training.settings.data import DataSettings
from tests.tiny import CHATML
from tests.training.data.known_templates import tokenizer_with
from tests.training.data.samples import WHOLE, advice_in, numbered, write

LONG = [{"prompt": f"Q{n}", "completion": "~" * (2500 + n)} for n in range(3)]


@pytest.fixture
def load(tmp_path):
    def load(records, context=8192, **settings):
        tokenizer, path = tokenizer_with(CHATML), write(tmp_path / "a.jsonl", records)
        tokenizer.model_max_length = context
        return load_tokens(path, tokenizer, cache=tmp_path / "cache", **WHOLE, **settings)

    return load


def test_by_default_no_answer_is_cut(load):
    tokens = load(LONG)
    assert (tokens.summary.truncated, tokens.summary.dropped) == (0, {})
    assert tokens.summary.max_length == tokens.train.max_length == tokens.train.lengths.max() > 2500


def test_short_chats_and_plain_text_keep_the_usual_length_within_the_context(load):
    assert load(numbered(2)).train.digest == load(numbered(2), max_length=2048).train.digest
    assert load([{"text": "~" * 5000}]).train.max_length == 2048
    assert load([{"text": "~" * 5000}], context=1024).train.max_length == 1024


def test_a_long_prompt_is_left_room_for_an_answer(load):
    store = load([{"prompt": "~" * 2500}], learn_from="prompts").train
    assert store.max_length == len(store.prompt(0)) + 1024


@pytest.mark.parametrize("length", [64, 2048])
def test_a_limit_that_would_cut_most_answers_is_refused_with_the_length_that_fits(load, length):
    fitting = load(LONG).train.max_length  # the default's tokens must not be taken for these
    with pytest.raises(UserError, match="cut the answers of 3 of 4 rows") as refusal:
        load([*LONG, *numbered(1)], max_length=length)
    with pytest.raises(UserError):
        load(LONG, max_length=length)
    assert advice_in(refusal.value) == [{"max_length": fitting}]
    assert load(LONG, max_length=fitting).summary.truncated == 0


def test_a_context_that_would_cut_most_answers_is_refused_too(load):
    with pytest.raises(UserError, match=r"model takes 512 .* longest needs 25\d\d") as refusal:
        load(records := [*LONG, *numbered(1)], context=512)
    (advice,) = advice_in(refusal.value)
    assert len(load(records, context=512, **advice).train) == 1


def test_a_few_cut_answers_or_a_cut_that_was_asked_for_do_not_stop_the_run(load):
    assert load([*LONG, *numbered(3)], max_length=64).summary.truncated == 3
    assert load(LONG, max_length=64, too_long="truncate").summary.truncated == 3
    with pytest.raises(UserError):  # those tokens are in the cache now
        load(LONG, max_length=64)


def test_the_length_that_was_found_is_in_no_identity_and_replaces_none_that_was_given():
    default, given = DataSettings(source="a"), DataSettings(source="a", max_length=2048)
    assert default.with_max_length(3000).identity("tokenize") == default.identity("tokenize") == {}
    assert given.with_max_length(3000).identity("tokenize") == {"max_length": 2048}
