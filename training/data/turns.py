"""Turns in OpenAI's, ShareGPT's or Anthropic's form, brought to the one that templates read."""

from collections.abc import Mapping
from typing import Any

from .fields import as_text, is_true
from .reading.json_files import parse
from .reading.records import RowError

Message = dict[str, Any]
"""`role` and text `content`; maybe `reasoning_content`, `tool_calls`, `tool_call_id`, `name`."""

UNLEARNT = "unlearnt"
"""The key, on an assistant's turn, that keeps it as context only: OpenAI's `weight: 0`."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}


def read_turns(value: Any, roles: Mapping[str, str]) -> list[Message]:
    turns = parse(value) if isinstance(value, str) and value.strip() else value
    if not turns:
        raise RowError("no turns")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RowError("the turns are not a list of objects, each with a role and content")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        message = _message(turn, roles, f"turn {number}")
        last = messages[-1] if messages else {}
        if "tool_calls" in message and not message["content"] and last.get("role") == "assistant":
            # ShareGPT gives each call a turn of its own, even after words of the same answer.
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def check_turns(messages: list[Message]) -> None:
    """Refuse a chat that has nothing to learn, or that would teach an empty answer."""
    for number, message in enumerate(messages, 1):
        is_blank = not message["content"].strip() and "tool_calls" not in message
        if is_blank and message["role"] in ("user", "assistant"):
            what = "prompt" if message["role"] == "user" else "answer"
            raise RowError(f"an empty {what}" + (f" in turn {number}" * (len(messages) > 2)))
    if not any(turn["role"] == "assistant" and UNLEARNT not in turn for turn in messages):
        raise RowError("no assistant turn")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = parse(value) if isinstance(value, str) and value.strip() else value
    if not tools or isinstance(tools, str):
        return None
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("the tools are not a list of objects")
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]


def _message(turn: dict[str, Any], roles: Mapping[str, str], what: str) -> Message:
    turn = {key.casefold(): value for key, value in turn.items() if value is not None}
    speaker = as_text(_first(turn, "role", "from", "speaker"), f"the role of {what}")
    role = roles.get(speaker) or _ROLES.get(speaker.strip().casefold())
    if not speaker:
        raise RowError(f"{what} has no role")
    if role is None:
        raise RowError(f"the unknown role {speaker[:40]!r} in {what} (data.roles can map it)")
    content = _first(turn, "content", "value", "text", "refusal")
    if role == "call":
        return {"role": "assistant", "content": "", "tool_calls": _calls(content, what)}
    text, reasoning, calls = _parts(content, what)
    message: Message = {"role": role, "content": text}
    message |= {key: as_text(turn[key], key) for key in ("name", "tool_call_id") if key in turn}
    if role != "assistant":
        return message
    reasoning = (
        as_text(_first(turn, "reasoning_content", "reasoning", "thinking"), what) or reasoning
    )
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls := calls or _first(turn, "tool_calls", "function_call"):
        message["tool_calls"] = _calls(calls, what)
    if "weight" in turn and not is_true(turn["weight"]):
        message[UNLEARNT] = True
    return message


def _parts(content: Any, what: str) -> tuple[str, str, list[Any]]:
    """The text, the reasoning and the tool calls in a string or a list of parts."""
    if not isinstance(content, list):
        return as_text(content, f"the content of {what}"), "", []
    text, reasoning, calls = [], [], []
    for part in content:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        if kind in ("text", "input_text", "output_text") and "text" in part:
            text.append(as_text(part["text"], what))
        elif kind in ("thinking", "reasoning"):
            reasoning.append(as_text(_first(part, "thinking", "reasoning", "text"), what))
        elif kind == "tool_use":
            calls.append(part)
        else:
            raise RowError(f"{what} has a part that is not text ({str(kind)[:40]})")
    return "".join(text), "".join(reasoning), calls


def _calls(value: Any, what: str) -> list[dict[str, Any]]:
    calls = parse(value) if isinstance(value, str) else value
    return [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(function, dict) or not isinstance(name, str) or not name.strip():
        raise RowError(f"a tool call in {what} has no name")
    arguments = _first(function, "arguments", "parameters", "input") or {}
    if isinstance(arguments, str):
        try:
            arguments = parse(arguments)
        except RowError as error:
            raise RowError(f"the arguments of a tool call in {what} are {error}") from None
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _first(fields: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None
