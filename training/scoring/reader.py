"""The one parser of answers. It reads each as its model's chat template writes it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from ..data.templates.response_template import is_derived
from ..errors import UserError
from .calls import as_arguments
from .grammar import COMMON, WORDS, Grammar, learn_grammar
from .literals import guess_types
from .response import Response, ToolCall

_PROMPT_END = 64  # tokens, which hold the opening of the assistant's turn


def read_response(
    answer: str,
    tokenizer: Any = None,
    prompt: str | Sequence[int] | None = None,
    ids: Sequence[int] = (),
) -> Response:
    """`prompt` is the text or the ids that `answer` continues, as it may open the reasoning.

    By default it is the template's default one. `ids` are the answer's, for rewards that want them.
    """
    response = reader_of(tokenizer).read(answer, prompt)
    return response.model_copy(update={"ids": list(ids)}) if len(ids) else response


def reader_of(tokenizer: Any) -> "ResponseReader":
    rules = [getattr(tokenizer, name, None) for name in ("chat_template", "response_template")]
    return _reader(tokenizer, repr(rules))


@lru_cache(maxsize=8)
def _reader(tokenizer: Any, _rules: str) -> "ResponseReader":
    return ResponseReader(tokenizer)


class ResponseReader:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.grammar: Grammar = COMMON
        if getattr(tokenizer, "chat_template", None):
            with suppress(UserError):  # no chat is trained with it, but plain text may be
                self.grammar = learn_grammar(tokenizer)

    def read(self, answer: str, prompt: str | Sequence[int] | None) -> Response:
        if prompt is None or isinstance(prompt, str):
            before = self.grammar.prompt if prompt is None else prompt
        else:
            before = self._tokenizer.decode([one for one in prompt[-_PROMPT_END:] if one >= 0])
        own = self.grammar.read(answer, before)
        return self._by_response_template(own, before) if self._has_response_template else own

    @cached_property
    def _has_response_template(self) -> bool:
        """A `response_template` says nothing of a chat template that replaced the model's own."""
        rules = getattr(self._tokenizer, "response_template", None)
        if not rules or is_derived(rules):
            return False
        message = self._parsed(self.grammar.sample, self.grammar.prompt)
        return str(message.get("content")).strip() == WORDS

    def _parsed(self, answer: str, prompt: str) -> dict[str, Any]:
        try:
            return self._tokenizer.parse_response(answer, prefix=prompt)
        except (ValueError, LookupError, TypeError, RecursionError):  # such as a broken call
            return {}

    def _by_response_template(self, own: Response, prompt: str) -> Response:
        """Parse with transformers' `parse_response`. What that leaves in the text, such as
        reasoning that fine-tuning taught a model that had none, is still parsed by the grammar."""
        # The parser would take in an earlier turn that the prompt's end holds a part of.
        is_open = not self.grammar.read("", prompt).is_answer
        is_default = is_open == (not self.grammar.read("", self.grammar.prompt).is_answer)
        message = self._parsed(own.raw, self.grammar.prompt) if is_default else {}
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        declared = [_call(each) for each in message.get("tool_calls") or []]
        if not (own.is_answer and (reasoning or declared or message.get("content"))):
            return own
        left = self.grammar.read(str(message.get("content") or ""), "")
        calls = own.tool_calls if len(own.tool_calls) >= len(declared) else declared
        return left.model_copy(
            update={
                "raw": own.raw,
                "reasoning": str(reasoning).strip() or own.reasoning,
                "body": own.body if calls else left.body,
                "text": own.text if calls and not declared else left.text,
                "tool_calls": calls,
                "is_answer": left.is_answer and bool(left.body or calls),
            }
        )


def _call(call: dict[str, Any]) -> ToolCall:
    function = call.get("function", call)
    function = function if isinstance(function, dict) else {}
    # Without the tools' schemas, the parser may leave numbers as text.
    arguments = guess_types(as_arguments(function.get("arguments")))
    return ToolCall(name=str(function.get("name", "")), arguments=arguments, typed=False)
