"""Writes an answer as training has a model write it, so that reading it back can be tried."""

from typing import Any, NamedTuple

from ..data.shapes.turns import Message, as_context
from ..data.templates.adapting import adapt
from ..data.templates.dialect import learn
from ..data.templates.special_tokens import turn_tokens
from ..data.templates.targets import Targets
from ..data.templates.template import Template


class Written(NamedTuple):
    prompt: str
    target: str
    """Through its stop token."""


class Writer:
    def __init__(self, tokenizer: Any) -> None:
        template, self.tokens = Template(tokenizer), turn_tokens(tokenizer)
        self._dialect = learn(template, self.tokens, tokenizer.eos_token)
        self._targets = Targets(template, self._dialect, self.tokens)

    def last_turn(self, turns: list[Message], tools: Any) -> Written:
        """Raises RowError if the template cannot write it."""
        chat = adapt([*as_context(turns[:-1]), turns[-1]], tools, None, self._dialect)
        text, spans = self._targets.passages(chat)[-1]
        start, stop = spans[-1]
        return Written(text[:start], text[start:stop])
