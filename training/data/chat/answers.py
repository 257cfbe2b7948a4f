"""Finds the assistant's answers in what any template writes, with or without generation markers.

A chat is rendered twice: as it is, and with a mark after each piece of its text. The marks say
where each turn went, whatever it holds, and a missing one shows that the template dropped a piece.
"""

import re
from typing import NamedTuple

from ..reading.records import RowError
from ..special_tokens import any_of
from ..turns import UNLEARNT, Message
from .adapting import Chat
from .dialect import Dialect
from .template import Template

_MARK = re.compile("\ud800(\\d+)\ud801")  # no row can hold a lone surrogate
Span = tuple[int, int]


class _Piece(NamedTuple):
    turn: int
    part: str
    text: str


class _Found(NamedTuple):
    start: int
    end: int
    is_whole: bool
    part: str


class AnswerFinder:
    def __init__(self, template: Template, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect
        self._stop = any_of(dialect.stops)

    def find(self, chat: Chat) -> tuple[str, list[Span]]:
        """The chat's text, and in it each answer with its stop token. Adds to `chat.notes`."""
        text = self._template.render(chat.messages, chat.tools)
        turns = self._locate(chat, text)
        spans, floor = [], 0
        for number, (message, found) in enumerate(zip(chat.messages, turns, strict=True)):
            if message["role"] == "assistant":
                start = self._start(chat, number, text, floor, found[0])
                following = next((later[0].start for later in turns[number + 1 :] if later), None)
                floor = self._end(text, found[-1], following)
                spans += [] if UNLEARNT in message else [(start, floor)]
            elif found:
                floor = found[-1].end
        return text, spans

    def _locate(self, chat: Chat, text: str) -> list[list[_Found]]:
        """Where each turn's pieces stand in `text`, in their order there."""
        # A template may act on how a user's turn ends, so those go unmarked on a second try.
        for roles in (("user", "tool", "assistant"), ("assistant",)):
            marked, pieces = _marked(chat.messages, roles)
            parts = _MARK.split(self._template.render(marked, chat.tools))
            if "".join(parts[::2]) == text:
                break
        else:
            raise RowError("the chat template rewrites an answer, so it cannot be found")
        ends, position = {}, 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            ends.setdefault(int(number), position)
        turns: list[list[_Found]] = [[] for _ in chat.messages]
        for number, (turn, part, piece) in enumerate(pieces):
            if (end := ends.get(number)) is None:
                _note_loss(chat, turn, part)
                continue
            is_whole = text.endswith(piece, 0, end)
            turns[turn].append(_Found(end - len(piece) * is_whole, end, is_whole, part))
            if not is_whole:
                chat.notes.add(f"the template changes the text of a {_role(chat, turn)} turn")
        for turn, message in enumerate(chat.messages):
            if message["role"] not in roles and message["content"].strip() not in text:
                chat.notes.add(f"the template changes or drops a {_role(chat, turn)} turn")
            if message.get("name", "") not in text:
                chat.notes.add(f"the template drops the name of a {_role(chat, turn)} turn")
        return [sorted(found) for found in turns]

    def _start(self, chat: Chat, turn: int, text: str, floor: int, first: _Found) -> int:
        """Where the model would begin to write this answer."""
        openers = list(self._dialect.opener.finditer(text, floor, first.start))
        if not openers:
            if first.is_whole and first.part != "tool call":
                return first.start
            raise RowError(f"the start of turn {turn + 1} cannot be found in the template's text")
        opener = openers[-1 if first.is_whole else 0]
        if opener.end() == first.start:
            return first.start
        # More stands before the answer, such as an empty <think> block. It is the model's to
        # write unless the generation prompt has it.
        prompt = self._template.attempt(chat.messages[:turn], chat.tools, prompt=True)
        given = prompt.rpartition(opener[0])[2] if opener[0] in prompt else ""
        return opener.end() + len(given) * text.startswith(given, opener.end(), first.start)

    def _end(self, text: str, last: _Found, following: int | None) -> int:
        bound = len(text) if following is None else following
        may_stop = following is None or self._dialect.stops_earlier_answers
        if may_stop and (stop := self._stop.search(text, last.end, bound)):
            return stop.end()
        # Only a call's name is marked. With no stop token, its arguments run up to the next turn.
        return len(text[:bound].rstrip()) if last.part == "tool call" else last.end


def _marked(messages: list[Message], roles: tuple[str, ...]) -> tuple[list[Message], list[_Piece]]:
    pieces: list[_Piece] = []

    def mark(turn: int, part: str, text: str) -> str:
        """The mark goes before any trailing space, which a template may trim."""
        body = text.rstrip()
        if not body:
            return text
        pieces.append(_Piece(turn, part, body.lstrip()))
        return f"{body}\ud800{len(pieces) - 1}\ud801{text[len(body) :]}"

    marked = [dict(message) for message in messages]
    for turn, message in enumerate(marked):
        if message["role"] not in roles:
            continue
        message["content"] = mark(turn, "text", message["content"])
        if "reasoning_content" in message:
            message["reasoning_content"] = mark(turn, "reasoning", message["reasoning_content"])
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": f | {"name": mark(turn, "tool call", f["name"])}}
                for call in message["tool_calls"]
                for f in [call["function"]]
            ]
    return marked, pieces


def _note_loss(chat: Chat, turn: int, part: str) -> None:
    if part != "reasoning":
        raise RowError(f"the chat template drops the {part} of a {_role(chat, turn)} turn")
    chat.notes.add("the template drops the reasoning of an earlier answer")


def _role(chat: Chat, turn: int) -> str:
    role = chat.messages[turn]["role"]
    return "model" if role == "assistant" else role
