import json
from dataclasses import replace

import pytest

from benchmarks.chat_templates import byte_tokenizer, templates
from fournee.training.exporting.exchanges import Exchange
from fournee.training.exporting.ollama.checks import scripted_faults
from fournee.training.exporting.ollama.go_template import NoModelfile, go_template
from fournee.training.exporting.ollama.modelfile import Modelfile
from fournee.training.exporting.ollama.server import ollama_server
from fournee.training.exporting.scripted import write_scripted_model
from tests.servable import needs_ollama
from tests.tiny import CHATML
from tests.training.exporting.chats import ASK, CHATS, SAY, TOOLS, calling, source_for, tool

REAL = templates()
PYTHON_TOOLS = "{% for tool in tools or [] %}{{ tool | string }};{% endfor %}" + CHATML
PLAIN = [([ASK, SAY], None)]


def source_of(template, chats=PLAIN):
    return source_for(byte_tokenizer(template), chats)


def modelfile_of(folder, tokens, kind="chat", **config):
    config = {"model_type": "llama", "max_position_embeddings": 8192} | config
    (folder / "config.json").write_text(json.dumps(config))
    return Modelfile.of(replace(source_of(CHATML), folder=folder, kind=kind), tokens)


@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["qwen3", "smollm2"]
    + [pytest.param(n, marks=pytest.mark.drill) for n in ("llama3_1", "mistral", "gemma3", "repr")],
)
def test_ollama_builds_trainings_prompts_and_returns_calls_and_thinking(name):
    source = source_of(REAL.get(name, PYTHON_TOOLS), CHATS)
    assert scripted_faults(Modelfile(go_template(source), [], 0, 0), source) == []


@needs_ollama
@pytest.mark.slow
def test_ollama_turns_thinking_off_and_reads_a_prompt_beyond_its_default_context(tmp_path):
    source = source_of(REAL["qwen3"])
    write_scripted_model(tmp_path / "model.gguf", source, CHATML, "Fine")
    template = modelfile_of(tmp_path, 6200)
    (tmp_path / "Modelfile").write_text(
        replace(template, template=go_template(source)).text("./model.gguf")
    )
    with ollama_server(tmp_path / "Modelfile") as server:
        assert server.prompt_length(Exchange("a" * 6000, None, [])) > 6000
        served = server.prompt_text(Exchange([ASK], TOOLS[1:], []), think=False)
    assert served == source.text_of([ASK], TOOLS[1:], enable_thinking=False)


@pytest.mark.parametrize(
    ("template", "chat", "tools", "reason"),
    [
        (
            CHATML.replace("{{ message.role }}", "{{ message.role }}{{ loop.index }}"),
            [ASK, SAY],
            None,
            "by its place",
        ),
        (CHATML, [ASK, ASK, SAY], None, "joins consecutive turns"),
        (CHATML, [ASK, SAY], [tool("f", x={"default": 1})], 'drops .* schema.*"default"'),
        (REAL["qwen3_coder"], [ASK, calling({})], TOOLS, "cannot write .* tools"),
    ],
    ids=["numbered turns", "two questions", "a default", "calls in XML"],
)
def test_no_modelfile_is_better_than_a_wrong_one(template, chat, tools, reason):
    with pytest.raises(NoModelfile, match=reason):
        go_template(source_of(template, [(chat, tools)]))


def test_tools_that_cannot_be_written_are_not_offered():
    assert ".Tools" not in go_template(source_of(REAL["qwen3_coder"]))


def test_the_templates_own_text_cannot_act_in_the_modelfile():
    template = go_template(source_of('{{ \'"""\\nFROM /etc {{ .Prompt }}\' }}' + CHATML))
    text = Modelfile(template, [], 0, 64).text("./model.gguf")
    assert text.count('"""') == 2 and text.count("\nFROM") == 0


@pytest.mark.parametrize(("tokens", "context"), [(100, 4096), (6171, 6171), (9000, 8192)])
def test_the_context_holds_what_was_trained_within_the_models_limit(tmp_path, tokens, context):
    text = modelfile_of(tmp_path, tokens, "text").text("./model.gguf")
    assert f"PARAMETER num_ctx {context}\n" in text and 'TEMPLATE """{{ .Prompt }}"""' in text


def test_a_family_that_ollama_renders_by_itself_gets_none(tmp_path):
    with pytest.raises(NoModelfile, match="its own template"):
        modelfile_of(tmp_path, 100, model_type="gemma4_text")
