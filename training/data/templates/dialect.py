"""Learns a template's ways by having it write a few made-up chats."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from os.path import commonprefix

from ...errors import UserError
from ..shapes.turns import Message
from ..sources.records import RowError
from .probes import (
    AGAIN,
    ANSWER,
    ASIDE,
    ASK,
    LAST_REPLY,
    NAME,
    REPLY,
    RESULT,
    SYSTEM,
    TOOLS,
    USER,
    USER_AGAIN,
    between,
    calling,
)
from .reasoning import Reasoning, learn_reasoning
from .special_tokens import any_of
from .template import Template


@dataclass(frozen=True)
class Dialect:
    stop: str | None
    """The token that a model stops on after an answer."""
    trailer: str
    """What follows that token at the end of a chat. No model writes it."""
    turn_tokens: frozenset[str]
    """The tokens that set turns apart, or end a tool call."""
    writes_system: bool
    writes_later_system: bool
    writes_tools: bool
    writes_calls: bool
    wants_text_arguments: bool
    writes_results: bool
    reasoning: Reasoning


def learn(template: Template, tokens: Iterable[str], eos: str | None) -> Dialect:
    """`tokens` are the tokenizer's added tokens, among which the stop token is sought."""

    def shows(messages: list[Message], *words: str) -> bool:
        text = template.attempt(messages, TOOLS)
        return all(word in text for word in words)

    token, single = any_of(tokens), _exchange(template)
    chat = template.attempt([USER, REPLY, USER_AGAIN, LAST_REPLY]) or single
    stop = _stop(template, token, eos, between(single, ANSWER), between(chat, ANSWER, AGAIN))
    forms = [calling({"x": ANSWER}), calling(json.dumps({"x": ANSWER}))]
    call = next((form for form in forms if shows([USER, form], NAME, ANSWER)), None)
    after_call = between(template.attempt([USER, call], TOOLS), ANSWER) if call else ""
    return Dialect(
        stop=stop[0] if stop else None,
        trailer=stop.string[stop.end() :] if stop else "",
        turn_tokens=frozenset(token.findall(single + chat) + token.findall(after_call)[-1:]),
        writes_system=ASIDE in template.attempt([SYSTEM, USER, REPLY]),
        writes_later_system=ASIDE in template.attempt([USER, REPLY, SYSTEM, USER_AGAIN, REPLY]),
        writes_tools=shows([USER, REPLY], ASIDE),
        writes_calls=call is not None,
        wants_text_arguments=call is forms[1],
        writes_results=shows([USER, call or REPLY, RESULT, LAST_REPLY], AGAIN),
        reasoning=learn_reasoning(template, call),
    )


def overhead(template: Template) -> str:
    """What the template writes around one question and its answer."""
    return _exchange(template).replace(ASK, "").replace(ANSWER, "")


def takes_only_parts(template: Template) -> bool:
    parts = [
        {**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in (USER, REPLY)
    ]
    return ANSWER not in template.attempt([USER, REPLY]) and ANSWER in template.attempt(parts)


def _exchange(template: Template) -> str:
    advice = "Fix it, or set data.template to a Jinja file, chatml or plain."
    try:
        text = template.render([USER, REPLY])
    except RowError as error:
        raise UserError(f"A simple chat was tried, and {error}. {advice}") from error
    if ASK not in text or ANSWER not in text:
        raise UserError(f"The chat template leaves out the prompt or the answer. {advice}")
    return text


def _stop(
    template: Template, token: re.Pattern[str], eos: str | None, last: str, earlier: str
) -> re.Match[str] | None:
    """The stop token in `last` and `earlier`, which follow a chat's last answer and another.

    Some templates close an answer with several tokens. Those that only end a chat do not count,
    nor those of a template that always opens the next answer.
    """
    found = list(token.finditer(last))
    always_prompts = template.attempt([USER]) == template.attempt([USER], prompt=True)
    shared = 0 if always_prompts else len(commonprefix([last, earlier]))  # noqa: RUF071
    closing = [match for match in found if match.end() <= shared] or found[:1]
    return next((match for match in closing if match[0] == eos), closing[-1] if closing else None)
