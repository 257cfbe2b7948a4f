from pathlib import Path

import pytest

from fournee.training.exporting.exporter import Source
from fournee.training.exporting.modelfile import modelfile
from tests.tiny import CHATML, tiny_tokenizer

NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML


def written(template, opening=None, kind="chat"):
    source = Source(Path(), tiny_tokenizer(template), kind, opening)
    return modelfile("./model.gguf", source, ["<|im_end|>", 'a"b'], 0)


def test_the_templates_own_text_cannot_act_in_the_modelfile():
    text = written('{{ \'"""\\nFROM /etc {{ .Prompt }}\' }}' + CHATML)
    assert text.count('"""') == 2 and text.count("\nFROM") == 0
    assert text.count("PARAMETER stop") == 1


def test_the_opening_token_is_left_to_ollama_only_if_it_adds_one():
    assert "endoftext" in written("<|endoftext|>" + CHATML)
    assert "endoftext" not in written("<|endoftext|>" + CHATML, opening=0)


def test_a_system_prompt_opens_the_question_if_the_template_has_no_place_for_it():
    assert r'{{ "<|im_start|>user\n" }}{{ .System }}{{ "\n\n" }}' in written(NO_SYSTEM)


def test_plain_text_goes_to_the_model_as_it_is():
    assert 'TEMPLATE """{{ .Prompt }}"""' in written(None, kind="text")


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}",
        "{{ messages[-1].content }}",
        None,
    ],
    ids=["numbered turns", "last turn only", "no template"],
)
def test_no_modelfile_is_better_than_a_wrong_one(template, caplog):
    assert written(template) is None
    assert "No Modelfile" in caplog.text
