import pytest

from fournee.training.data.templates.adapting import with_adapter
from fournee.training.data.tokens.tokenizer import fit_tokenizer, prompt_ids
from tests.tiny import CHATML
from tests.training.data.known_templates import TEMPLATES
from tests.training.data.samples import assistant, system, user
from tests.training.data.tokens.test_encoding import CALL, CALLING, TOOLS, Fitted

REASONED = assistant("A", reasoning_content="Hmm")
CHATS = [CALLING, [system("S"), *CALLING, REASONED, system("Later"), user("Q")]]


def served(fitted, chat, tools=TOOLS):
    return fitted.official_ids(chat, tools=tools, add_generation_prompt=True)


@pytest.mark.parametrize("prompt", [None, "Boulangerie"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_template_alone_writes_tools_calls_results_and_reasoning_as_training_did(name, prompt):
    fitted = Fitted(TEMPLATES[name][0], system_prompt=prompt)
    for chat in CHATS:
        ids, mask = fitted.encode([*chat, assistant("Z")], tools=TOOLS).samples[-1]
        context = served(fitted, chat)
        assert ids[: len(context)].tolist() == context and mask[len(context)]
        assert all(part in fitted.tokenizer.decode(context) for part in ("In euros", "rye", "3.20"))
    assert not prompt or prompt in fitted.tokenizer.decode(served(fitted, CALLING))


@pytest.mark.parametrize("name", ["chatml", "calls and thoughts"])
def test_each_clients_spelling_of_a_chat_gives_the_same_prompt(name):
    fitted = Fitted(TEMPLATES[name][0])
    function = {"strict": True, "description": "In euros", "name": "price"}
    respelt = [
        {"role": "user", "content": [{"type": "text", "text": "Q"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        CALLING[-1],
        {"role": "assistant", "content": "A", "reasoning": "Hmm", "tool_calls": None},
    ]
    expected = served(fitted, [*CALLING, REASONED])
    assert served(fitted, respelt, [{"function": function, "type": "function"}]) == expected


@pytest.mark.parametrize("name", ["chatml", "alternating", "brackets"])
def test_transformers_parses_what_training_taught(name):
    fitted, turn = Fitted(TEMPLATES[name][0]), REASONED | {"tool_calls": [CALL, CALL]}
    ids, mask = fitted.encode([user("Q"), turn], tools=TOOLS).samples[0]
    assert fitted.tokenizer.parse_response(ids[mask].tolist(), prefix=ids[~mask].tolist()) == turn


def test_a_model_that_is_trained_again_keeps_one_adapter():
    fitted = Fitted(CHATML, system_prompt="Boulangerie")
    once = fitted.tokenizer.chat_template
    fit_tokenizer(fitted.tokenizer, Fitted(CHATML).settings, "chat")
    assert fitted.tokenizer.chat_template == once


def test_a_tokenizer_of_an_earlier_release_gets_an_adapter_for_what_it_was_trained_on():
    fitted, tools = Fitted(CHATML), [{"function": {"description": "In euros", "name": "price"}}]
    fit_tokenizer(fitted.tokenizer, fitted.settings.under(3), "chat")
    trained = prompt_ids(fitted.tokenizer, CALLING, fitted.settings, "chat", tools)
    assert '<tools>\n{"function": {"description"' in fitted.tokenizer.decode(trained)
    fitted.tokenizer.chat_template = with_adapter(fitted.tokenizer, standard_tools=False)
    assert served(fitted, CALLING, tools) == trained
