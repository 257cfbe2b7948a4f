import pytest

from benchmarks.chat_templates import byte_tokenizer, templates
from fournee.training.data.templates.template import without_adapter
from fournee.training.exporting import gguf_files
from tests.servable import needs_llama_cpp
from tests.tiny import CHATML
from tests.training.exporting.chats import ASK, CHATS, SAY, TOOLS, calling, source_for

pytestmark = [needs_llama_cpp, pytest.mark.slow]


@pytest.mark.parametrize(
    "name",
    ["qwen3", "smollm2"]
    + [pytest.param(n, marks=pytest.mark.drill) for n in ("llama3_1", "mistral", "gemma3")],
)
def test_llama_server_builds_trainings_prompts_and_returns_calls_and_reasoning(name):
    assert gguf_files.scripted_faults(source_for(byte_tokenizer(templates()[name]), CHATS)) == []


def test_a_template_that_loses_the_tools_is_found_out(monkeypatch):
    source = source_for(byte_tokenizer(CHATML), [([ASK, calling({})], TOOLS)])
    lossy = without_adapter(source.tokenizer.chat_template)
    monkeypatch.setattr(gguf_files, "gguf_template", lambda _: lossy)
    prompt, call = gguf_files.scripted_faults(source)
    assert "with its tools it writes" in prompt and "finds no tool call" in call


def test_a_long_template_does_not_hide_why_it_is_refused():
    lines = 20 * ["{# Error: a line of the template itself #}"]
    template = "\n".join([*lines, "{% set _ = range(*[1, 2]) %}", *lines, CHATML])
    (fault,) = gguf_files.scripted_faults(
        source_for(byte_tokenizer(template), [([ASK, SAY], None)])
    )
    assert "cannot exec SpreadExpression" in fault
