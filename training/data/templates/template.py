"""Runs a chat template. This is the only use of a private name of transformers in the data code."""

import re
from functools import cached_property
from typing import Any

from ..shapes.turns import Message
from ..sources.records import RowError

REASONING_FIELDS = ("thinking", "reasoning", "thought")
"""Beside `reasoning_content`, the fields from which a template may read a turn's reasoning."""

_ADAPTER = re.compile(r"\{#- Fournée's adapter.*?\{%- set messages = adapted\.turns %\}\n", re.S)


class Template:
    """Renders an adapted chat as `apply_chat_template` renders the original, with less work."""

    def __init__(self, tokenizer: Any) -> None:
        whole: str = tokenizer.get_chat_template()
        adapter = _ADAPTER.search(whole)
        self.head = whole[: adapter.end()] if adapter else ""
        """The template through its adapter (see adapting.py), if it has one."""
        self.source = without_adapter(whole)
        self._tokens: dict[str, Any] = tokenizer.special_tokens_map

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any]]:
        """In transformers' sandbox. Its own way in copies every chat, which takes most time."""
        compiled = _compile(self.source)
        return compiled, {**compiled.globals, **self._tokens, "documents": None}

    def render(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, **options: Any
    ) -> str:
        """`prompt` adds the opening of the assistant's next turn."""
        turns = list(map(_with_every_spelling, messages))
        given = {"messages": turns, "tools": tools, "add_generation_prompt": prompt, **options}
        try:
            compiled, constants = self._compiled
            context = compiled.new_context(constants | given, shared=True)
            return "".join(compiled.root_render_func(context))
        except Exception as error:  # a template is a program, and can fail as any can
            raise RowError(f"the chat template fails on it ({str(error)[:200]})") from error

    def attempt(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, **options: Any
    ) -> str:
        try:
            return self.render(messages, tools, prompt, **options)
        except RowError:
            return ""


def without_adapter(source: str) -> str:
    return _ADAPTER.sub("", source)


def run_for_variables(source: str, **given: Any) -> dict[str, Any]:
    """The variables that `source` sets at its top level."""
    try:
        compiled = _compile(source)
        context = compiled.new_context(given)
        "".join(compiled.root_render_func(context))
    except Exception as error:
        raise RowError(f"the chat template fails on it ({str(error)[:200]})") from error
    return context.vars


def _compile(source: str) -> Any:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)  # which keeps what it has compiled


def _with_every_spelling(turn: Message) -> Message:
    if "reasoning_content" not in turn:
        return turn
    return dict.fromkeys(REASONING_FIELDS, turn["reasoning_content"]) | turn
