"""Chats from the columns of a prompt and of its answer, or of its two answers."""

from collections.abc import Mapping
from typing import Any

from ..sources.json_files import parse
from ..sources.records import RowError
from .fields import as_text, is_blank
from .transcripts import spoken_turns
from .turns import UNLEARNT, Message, as_context, is_turn, read_turns

Roles = Mapping[str, str]


def exchange(values: dict[str, Any], roles: Roles) -> list[Message]:
    return _asking(values, roles) + _side(values["completion"], "assistant", roles)


def prompt_of(values: dict[str, Any], roles: Roles, is_good: bool) -> list[Message]:
    """A chat in which only a last answer is a target, if the row has a good one."""
    if "chosen" in values:
        messages = sides_of_pair(values, roles)[0]
    elif "messages" in values:
        messages = read_turns(values["messages"], roles)
    else:
        messages = _asking(values, roles)
    if messages[-1]["role"] != "assistant" and _is_answer(values.get("completion")):
        messages += _side(values["completion"], "assistant", roles)
    *asking, last = messages
    if last["role"] != "assistant":
        return as_context(messages)
    has_answer = is_good and UNLEARNT not in last and (last["content"] or "tool_calls" in last)
    return as_context(asking) + ([last] if has_answer else [])


def sides_of_pair(values: dict[str, Any], roles: Roles) -> list[list[Message]]:
    """The chosen chat and the rejected one. The turns that they share are context only."""
    has_prompt = bool(values.get("messages") or values.get("prompt"))
    asking = _spoken(values.get("prompt"), roles) or (_asking(values, roles) if has_prompt else [])
    while asking and asking[-1]["role"] == "assistant":  # `messages` may repeat the chosen answer
        asking.pop()
    sides = []
    for value in (values["chosen"], values["rejected"]):
        side = _spoken(value, roles) or _side(value, "assistant", roles)
        if side[0]["role"] == "assistant" and not asking and sides:  # ms-swift's
            asking = _before_the_answer(sides[0])
        if side[0]["role"] == "assistant" and not asking:
            raise RowError("the pair has no prompt")
        sides.append(asking + side if side[0]["role"] == "assistant" else side)
    same = [one == other for one, other in zip(*sides, strict=False)]
    shared = [*same[:-1], False].index(False)
    if any(side[shared]["role"] != "assistant" for side in sides):
        raise RowError("the two sides of the pair do not answer the same prompt")
    return [as_context(side[:shared]) + side[shared:] for side in sides]


def _before_the_answer(chat: list[Message]) -> list[Message]:
    asked = (number for number, turn in enumerate(chat, 1) if turn["role"] == "user")
    return chat[: max(asked, default=0)]


def _asking(values: dict[str, Any], roles: Roles) -> list[Message]:
    """The turns before the answer. Those of Alpaca's history are learnt, and a prompt's are not."""
    if "messages" in values:
        return as_context(read_turns(values["messages"], roles))
    messages = []
    for earlier in _history(values.get("history")):
        messages += _side(earlier[0], "user", roles) + _side(earlier[1], "assistant", roles)
    messages += as_context(_side(values["prompt"], "user", roles))
    if (context := as_text(values.get("context"), "the context")).strip():
        messages[-1]["content"] += f"\n\n{context}"
    return messages


def _history(value: Any) -> list[list[Any]]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # as a table holds it
        value = parse(value)
    if is_blank(value):
        return []
    if not isinstance(value, list) or any(not isinstance(v, list) or len(v) != 2 for v in value):
        raise RowError(
            "the history is not a list of [prompt, answer] pairs (data.ignore_columns can leave "
            "the column out)"
        )
    return value


def _is_answer(value: Any) -> bool:
    """Text or turns. Any other structure is for a reward to read."""
    first = value[0] if isinstance(value, list) and value else value
    return is_turn(first) or not isinstance(value, list | dict | None)


def _spoken(value: Any, roles: Roles) -> list[Message]:
    turns = spoken_turns(value) if isinstance(value, str) else None
    return read_turns(turns, roles) if turns else []


def _side(value: Any, role: str, roles: Roles) -> list[Message]:
    """A prompt or an answer: text, one turn, or in TRL's conversational form a list of turns."""
    if is_turn(value):
        return read_turns([value], roles)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        is_parts = "type" in value[0] and not is_turn(value[0])
        return read_turns([{"role": role, "content": value}] if is_parts else value, roles)
    what = "the prompt" if role == "user" else "the answer"
    return [{"role": role, "content": as_text(value, what)}]
