"""Render an answer as a training target, to infer a grammar from and to test its parser."""

from typing import Any, NamedTuple

from ..shapes.turns import Message, as_context
from .adapting import Adapter
from .dialect import learn
from .special_tokens import turn_tokens
from .targets import TargetFinder
from .template import Template


class Written(NamedTuple):
    prompt: str
    target: str
    """Through its stop token."""


class Writer:
    def __init__(self, tokenizer: Any) -> None:
        template, self.tokens = Template(tokenizer), turn_tokens(tokenizer)
        self.dialect = learn(template, self.tokens, tokenizer.eos_token)
        self._adapt = Adapter(template, self.dialect)
        self._targets = TargetFinder(template, self.dialect, self.tokens)

    def last_turn(self, turns: list[Message], tools: Any) -> Written:
        """Raises RowError if the template cannot write it."""
        chat = self._adapt([*as_context(turns[:-1]), turns[-1]], tools, None)
        text, spans = self._targets.passages(chat)[-1]
        start, stop = spans[-1]
        return Written(text[:start], text[start:stop])
