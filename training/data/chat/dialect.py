"""Learns a template's ways by having it write a few made-up chats."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...errors import UserError
from ..reading.records import RowError
from ..special_tokens import any_of
from ..turns import Message
from .template import Template

_ASK, _ANSWER, _AGAIN, _LAST, _ASIDE, _NAME = (f"Zq{word}qz" for word in "abcdef")
_USER, _USER_AGAIN = ({"role": "user", "content": text} for text in (_ASK, _AGAIN))
_REPLY, _LAST_REPLY = ({"role": "assistant", "content": text} for text in (_ANSWER, _LAST))
_CALL_ID = "call00001"  # Mistral's templates insist on nine characters
_RESULT = {"role": "tool", "content": _AGAIN, "tool_call_id": _CALL_ID, "name": "f"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": _ASIDE, "parameters": _SCHEMA}}
]
_PIECE = re.compile(r"<[^<>\s]*>|\w+|.", re.S)


@dataclass(frozen=True)
class Dialect:
    opener: re.Pattern[str]
    """Matches what stands before an answer."""
    stop: str | None
    """The token after a chat's last answer."""
    stops: frozenset[str]
    """Every token that can end an answer: an earlier one, or a tool call, may have its own."""
    stops_earlier_answers: bool
    sample: str
    """A plain chat as the template writes it."""
    writes_system: bool
    writes_tools: bool
    writes_calls: bool
    wants_text_arguments: bool
    writes_results: bool
    writes_reasoning: bool


def learn(template: Template, tokens: Iterable[str]) -> Dialect:
    """`tokens` are the tokenizer's added tokens, among which the stop token is sought."""
    single = _exchange(template)
    chat = template.attempt([_USER, _REPLY, _USER_AGAIN, _LAST_REPLY]) or single
    token = any_of(tokens)
    stop = _first(token, _between(single, _ANSWER))
    earlier = _first(token, _between(chat, _ANSWER, _AGAIN))
    before, _, after = template.attempt([_USER]).partition(_ASK)
    if earlier and earlier != stop and earlier in before and earlier not in after:
        earlier = None  # it opens the user's turn, and does not end the assistant's

    forms = [_call({"x": _ANSWER}), _call(json.dumps({"x": _ANSWER}))]
    call = next((form for form in forms if _shows(template, [_USER, form], _NAME, _ANSWER)), None)
    with_result = [_USER, call or _REPLY, _RESULT, _LAST_REPLY]
    after_call = _between(template.attempt([_USER, call], _TOOLS), _ANSWER) if call else ""
    openers = [_opener(template, chat), _between(template.attempt(with_result), _AGAIN, _LAST)]
    return Dialect(
        opener=any_of(opener.rstrip(" ") for opener in openers if opener.strip()),
        stop=stop,
        stops=frozenset(filter(None, [stop, earlier, *token.findall(after_call)[-1:]])),
        stops_earlier_answers=earlier is not None,
        sample=chat,
        writes_system=_ASIDE
        in template.attempt([{"role": "system", "content": _ASIDE}, _USER, _REPLY]),
        writes_tools=_shows(template, [_USER, _REPLY], _ASIDE),
        writes_calls=call is not None,
        wants_text_arguments=call is forms[1],
        writes_results=_shows(template, with_result, _AGAIN),
        writes_reasoning=_shows(template, [_USER, _REPLY | {"reasoning_content": _NAME}], _NAME),
    )


def overhead(template: Template) -> str:
    """What the template writes around one question and its answer."""
    return _exchange(template).replace(_ASK, "").replace(_ANSWER, "")


def _exchange(template: Template) -> str:
    advice = "Fix it, or set data.template to a Jinja file, chatml or plain."
    try:
        text = template.render([_USER, _REPLY])
    except RowError as error:
        raise UserError(f"A simple chat was tried, and {error}. {advice}") from error
    if _ASK not in text or _ANSWER not in text:
        raise UserError(f"The chat template leaves out the prompt or the answer. {advice}")
    return text


def _opener(template: Template, chat: str) -> str:
    """The part of the generation prompt that earlier answers have too."""
    closing = _between(template.attempt([_USER]), _ASK)
    prompt = _between(template.attempt([_USER], prompt=True), _ASK)
    between = _between(chat, _ASK, _ANSWER)
    opener = _common(prompt, between)[len(_common(prompt, closing)) :]
    return opener if opener.strip() else between


def _call(arguments: Any) -> Message:
    function = {"name": _NAME, "arguments": arguments}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _shows(template: Template, messages: list[Message], *words: str) -> bool:
    text = template.attempt(messages, _TOOLS)
    return all(word in text for word in words)


def _between(text: str, first: str, second: str | None = None) -> str:
    after = text.partition(first)[2]
    if second is None:
        return after
    return after.partition(second)[0] if second in after else ""


def _first(pattern: re.Pattern[str], text: str) -> str | None:
    return match[0] if (match := pattern.search(text)) else None


def _common(one: str, other: str) -> str:
    """Their common start, in whole tags and words."""
    shared = ""
    for mine, theirs in zip(_PIECE.findall(one), _PIECE.findall(other), strict=False):
        if mine != theirs:
            break
        shared += mine
    return shared
