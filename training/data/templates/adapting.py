"""The adapter: Jinja at the head of a chat template that rewrites the chat for the rest of it.

It moves whatever the rest would drop into text that it keeps. Tools, calls and results take the
Hermes form, which most open models have seen. Training runs the same Jinja as a server does, so the
two cannot disagree.
"""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment

from ..shapes.turns import UNLEARNT, Message
from .dialect import Dialect, learn
from .pinning import split_after_system_prompt
from .special_tokens import turn_tokens
from .template import REASONING_FIELDS, Template, run_for_variables


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    notes: set[str]


class Adapter:
    """Gives the chat that the rest of the template is handed."""

    def __init__(self, template: Template, dialect: Dialect) -> None:
        self._source = template.head or _head(template.source, dialect, standard_tools=False)[0]
        self._writes_system = dialect.writes_system

    def __call__(self, messages: list[Message], tools: Any, system_prompt: str | None) -> Chat:
        if system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system_prompt}, *messages]
        if not tools and self._is_plain(messages):  # most chats, for which Jinja would cost time
            return Chat(messages, tools, set())
        found = run_for_variables(self._source, messages=messages, tools=tools)
        unlearnt = iter([UNLEARNT in turn for turn in messages if turn["role"] == "assistant"])
        turns = [
            {key: value for key, value in turn.items() if key not in REASONING_FIELDS}
            | ({UNLEARNT: True} if turn["role"] == "assistant" and next(unlearnt) else {})
            for turn in found["messages"]
        ]
        return Chat(turns, found.get("tools", tools), set(found["adapted"].notes))

    def _is_plain(self, messages: list[Message]) -> bool:
        has_system = self._writes_system and messages[0]["role"] == "system"
        return all(
            len(turn) == 2
            and turn["role"] in ("user", "assistant")
            and "<think>" not in turn["content"]
            for turn in messages[has_system:]
        )


def with_adapter(tokenizer: Any, standard_tools: bool = True) -> str:
    """The tokenizer's chat template, with an adapter unless it has one.

    `standard_tools` writes each tool's outer keys in OpenAI's order, as llama.cpp and Ollama do
    whatever a request says. A tokenizer that was fitted without an adapter trained without that.
    """
    template = Template(tokenizer)
    if template.head:
        return tokenizer.get_chat_template()
    dialect = learn(template, turn_tokens(tokenizer), tokenizer.eos_token)
    return "".join(_head(template.source, dialect, standard_tools))


def _head(source: str, dialect: Dialect, standard_tools: bool) -> tuple[str, str]:
    """The template through its adapter, and the rest. A default system prompt has to come first."""
    before, rest = split_after_system_prompt(source)
    fields = ("reasoning_content", *REASONING_FIELDS)
    adapter = _adapter_template().render(
        dialect=dialect,
        style=dialect.reasoning,
        standard_tools=standard_tools,
        thought=", ".join(f"'{field}': turn.thought" for field in fields),
    )
    return before + adapter, rest


@cache
def _adapter_template() -> Any:
    environment = Environment(
        *("<%", "%>", "<<", ">>", "<#", "#>"),
        trim_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: str(value).lower() if isinstance(value, bool) else value,
    )
    return environment.from_string(Path(__file__).with_name("adapter.jinja").read_text("utf-8"))
