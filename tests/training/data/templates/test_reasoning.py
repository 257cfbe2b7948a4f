import pytest

from fournee.training import load_tokens
from fournee.training.errors import UserError
from tests.training.data.known_templates import tokenizer_with
from tests.training.data.samples import WHOLE, advice_in, assistant, user, write

MUSING = "{% if m.FIELD %}<muse>{{ m.FIELD }}</muse>{% endif %}<tell>{{ m.content }}</tell>"
WRITTEN = MUSING.replace("FIELD", "reasoning_content")


def template(answer, prompt):
    return (
        "{% for m in messages %}<|head|>{{ m.role }}:{% if m.role == 'assistant' %}"
        + answer
        + "{% else %}{{ m.content }}{% endif %}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant:" + prompt + "{% endif %}"
    )


@pytest.fixture
def learnt(tmp_path):
    """The target of an answer without reasoning, and that of one with it."""

    def learnt(source, **settings):
        answers = assistant("3"), assistant("3", reasoning_content="hm")
        path = write(tmp_path / "a.jsonl", [{"messages": [user("Q"), turn]} for turn in answers])
        tokenizer = tokenizer_with(source)
        store = load_tokens(path, tokenizer, cache=tmp_path, **WHOLE, **settings).train
        return [tokenizer.decode(ids[mask]).removesuffix("<|eot|>") for ids, mask in store]

    return learnt


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thought"])
def test_a_block_that_the_prompt_opens_with_unknown_tags_is_closed(learnt, field):
    source = template(MUSING.replace("FIELD", field), "<muse>")
    assert learnt(source) == ["</muse><tell>3</tell>", "hm</muse><tell>3</tell>"]


def test_a_block_that_the_prompt_closes_with_unknown_tags_is_not_opened_again(learnt):
    assert learnt(template(WRITTEN, "<muse></muse>")) == ["<tell>3</tell>"] * 2


def test_a_block_that_is_left_to_the_model_is_learnt_in_the_templates_tags(learnt):
    assert learnt(template(WRITTEN, "")) == ["<tell>3</tell>", "<muse>hm</muse><tell>3</tell>"]


def test_tags_that_the_template_only_strips_are_learnt_too(learnt):
    source = template("{{ m.content.split('[/MUSE]')[-1] }}", "[MUSE]")
    assert learnt(source) == ["[/MUSE]\n\n3", "\nhm\n[/MUSE]\n\n3"]


@pytest.mark.parametrize("prompt", ["<muse>", "Let me think step by step."])
def test_a_prompt_that_opens_what_nothing_closes_is_refused(learnt, prompt):
    source = template("{{ m.content }}", prompt)
    with pytest.raises(UserError, match="generation prompt ends in") as refusal:
        learnt(source)
    (advice,) = advice_in(refusal.value)
    assert learnt(source, **advice)[0] == "3<|im_end|>"
