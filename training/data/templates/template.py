"""Runs a chat template. This is the only use of a private name of transformers in the data code."""

from functools import cached_property
from typing import Any

from ..shapes.turns import Message
from ..sources.records import RowError

_REASONING_FIELDS = ("thinking", "reasoning", "thought")


class Template:
    """Renders as `apply_chat_template` does, with less work for each call."""

    def __init__(self, tokenizer: Any) -> None:
        self.source: str = tokenizer.get_chat_template()
        self._tokens: dict[str, Any] = tokenizer.special_tokens_map

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any]]:
        """In transformers' sandbox. Its own way in copies every chat, which takes most time."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(self.source)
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


def _with_every_spelling(turn: Message) -> Message:
    """Templates differ in the field from which they read a turn's reasoning."""
    if "reasoning_content" not in turn:
        return turn
    return dict.fromkeys(_REASONING_FIELDS, turn["reasoning_content"]) | turn
