"""Moves whatever a template would leave out of a chat into text that it does write."""

import json
from typing import Any, NamedTuple

from ..shapes.turns import Message
from .dialect import Dialect
from .reasoning import Reasoning, inlined, split_inline


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    notes: set[str]


def adapt(messages: list[Message], tools: Any, system_prompt: str | None, dialect: Dialect) -> Chat:
    """Tools, calls and results take the Hermes form, which most open models have seen."""
    notes: set[str] = set()
    if system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    if tools and not dialect.writes_tools:
        listing = _tagged("tools", "\n".join(map(_as_json, tools)))
        has_system = messages[0]["role"] == "system"
        system = _joined(messages[0]["content"] if has_system else "", listing)
        messages, tools = [{"role": "system", "content": system}, *messages[has_system:]], None
        notes.add("tools written into the system prompt")
    adapted: list[Message] = []
    last_was_moved = False
    for message in messages:
        turn = _turn(message, not adapted, dialect, notes)
        was_moved = turn["role"] != message["role"]
        follows_user = bool(adapted) and adapted[-1]["role"] == turn["role"] == "user"
        if follows_user and (was_moved or last_was_moved):  # many templates want turns to alternate
            turn["content"] = _joined(adapted.pop()["content"], turn["content"])
        adapted.append(turn)
        last_was_moved = was_moved
    return Chat(adapted, tools, notes)


def _turn(message: Message, is_first: bool, dialect: Dialect, notes: set[str]) -> Message:
    role, content = message["role"], message["content"]
    if role == "system" and not (
        dialect.writes_system if is_first else dialect.writes_later_system
    ):
        notes.add("system prompt written into the user's turn")
        return {"role": "user", "content": content}
    if role == "tool" and not dialect.writes_results:
        notes.add("tool results written as the user's turn")
        return {"role": "user", "content": _tagged("tool_response", content)}
    if role != "assistant":
        return message
    turn = dict(message)
    if "tool_calls" in turn and not dialect.writes_calls:
        notes.add("tool calls written into the answer")
        calls = [
            _tagged("tool_call", _as_json(call["function"])) for call in turn.pop("tool_calls")
        ]
        turn["content"] = _joined(content, "\n".join(calls))
    elif "tool_calls" in turn and dialect.wants_text_arguments:
        turn["tool_calls"] = [_with_text_arguments(call) for call in turn["tool_calls"]]
    _place_reasoning(turn, dialect.reasoning, notes)
    return turn


def _place_reasoning(turn: Message, style: Reasoning, notes: set[str]) -> None:
    """Leaves it in one place: the answer's text where that works, or else its own field."""
    inline, answer = split_inline(turn["content"])
    field = turn.pop("reasoning_content", "")
    if inline is None and not field:
        return
    if not field and style.takes_inline(turn):
        if style.switch and not (inline or "").strip():  # the prompt has an empty block already
            turn["content"] = answer
        return
    thought = field if (inline or "").strip() in field else _joined(field, inline or "")
    if "tool_calls" in turn and thought and answer.strip() and not style.beside_words:
        notes.add("the words beside a tool call are added to its reasoning")
        thought, answer = _joined(thought, answer), ""
    if style.takes_inline(turn) and not style.is_written(turn):
        notes.add("reasoning written into the answer")
        answer = inlined(thought, answer)
    elif thought.strip():
        turn["reasoning_content"] = thought
    turn["content"] = answer


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": _as_json(function["arguments"])}}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _joined(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first else second
