import pytest

from fournee.training.data.templates.template import Template
from tests.training.data.known_templates import TEMPLATES, tokenizer_with
from tests.training.data.samples import assistant, user

THINKING = "{% for m in messages %}{{ m.thinking }}{{ m.content | tojson }}{% endfor %}"


@pytest.mark.parametrize("source", [THINKING, TEMPLATES["markers"][0]])
@pytest.mark.parametrize("prompt", [False, True])
def test_transformers_private_compiler_still_renders_as_its_public_way_in(source, prompt):
    """If this breaks, `Template` must follow what `render_jinja_template` now does."""
    tokenizer, chat = tokenizer_with(source), [user("<é>"), assistant("A", reasoning_content="R")]
    official = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=prompt)
    assert Template(tokenizer).render(chat, prompt=prompt) == official
