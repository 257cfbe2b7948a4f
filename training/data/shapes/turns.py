"""Converts OpenAI's, ShareGPT's and Anthropic's turns to the form that chat templates read."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from ..sources.json_files import parse
from ..sources.records import RowError
from .fields import as_text, is_true
from .transcripts import turns_in

Message = dict[str, Any]
"""`role` and text `content`; maybe `reasoning_content`, `tool_calls`, `tool_call_id`, `name`."""

UNLEARNT = "unlearnt"
"""The key, on an assistant's turn, that keeps it as context only: OpenAI's `weight: 0`."""

PROMPTS_ALONE = "prompts alone need train.rewards or train.teacher"

_LEARN_FLAGS = (
    *("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "learn"),
)
_SKIP_FLAGS = ("masked", "skip_loss", "no_loss")
_TEXT_KEYS = ("content", "value", "text", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_response", "function_call_output")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}


def read_turns(value: Any, roles: Mapping[str, str]) -> list[Message]:
    """`value` is a list of turns, that list as JSON, or text with a known template applied."""
    turns = (turns_in(value) or parse(value)) if isinstance(value, str) and value.strip() else value
    if not turns:
        raise RowError("no turns")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RowError("the turns are not a list of objects, each with a role and content")
    messages: list[Message] = []
    for number, turn in enumerate(chain.from_iterable(map(_split_exchange, turns)), 1):
        for message in _messages(turn, roles, f"turn {number}"):
            if not (messages and _join(messages[-1], message)):
                messages.append(message)
    return messages


def as_context(messages: list[Message]) -> list[Message]:
    return [turn | {UNLEARNT: True} if turn["role"] == "assistant" else turn for turn in messages]


def check_turns(messages: list[Message], needs_answer: bool = True) -> None:
    """Refuse a chat that has nothing to learn, or that would teach an empty answer."""
    for number, message in enumerate(messages, 1):
        is_blank = not message["content"].strip() and "tool_calls" not in message
        if is_blank and message["role"] in ("user", "assistant"):
            what = "prompt" if message["role"] == "user" else "answer"
            raise RowError(f"an empty {what}" + (f" in turn {number}" * (len(messages) > 2)))
    answers = [turn for turn in messages if turn["role"] == "assistant"]
    if not needs_answer:
        if not any(turn["role"] == "user" for turn in messages):
            raise RowError("no prompt")
    elif not answers:
        raise RowError(f"no assistant turn ({PROMPTS_ALONE})")
    elif all(UNLEARNT in turn for turn in answers):
        raise RowError("no assistant turn that is to be learnt")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = parse(value) if isinstance(value, str) and value.strip() else value
    if not tools or isinstance(tools, str):
        return None
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("the tools are not a list of objects")
    return list(map(_tool, tools))


def _split_exchange(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """ms-swift may keep a prompt and its answer in one object."""
    if "role" in turn or not turn.keys() >= {"human", "assistant"}:
        return [turn]
    speakers = ("system", "human", "assistant") if turn.get("system") else ("human", "assistant")
    return [{"role": speaker, "content": turn[speaker]} for speaker in speakers]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
    return {"type": "function", "function": function}


def _join(last: Message, message: Message) -> bool:
    """Some forms give each call, or the reasoning, a turn of its own. Says whether it was one."""
    if not last["role"] == message["role"] == "assistant":
        return False
    if last.keys() == {"role", "content", "reasoning_content"} and not last["content"]:
        last |= message | {"reasoning_content": _reasoning(last, message)}
    elif "tool_calls" in message and not message["content"]:
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        last |= {"reasoning_content": both} if (both := _reasoning(last, message)) else {}
        last |= {UNLEARNT: True} if UNLEARNT in message else {}
    else:
        return False
    return True


def _reasoning(*turns: Message) -> str:
    return "\n\n".join(turn["reasoning_content"] for turn in turns if "reasoning_content" in turn)


def _messages(turn: dict[str, Any], roles: Mapping[str, str], what: str) -> list[Message]:
    """The messages of one turn: several only in Anthropic's form, where tool results are parts of a
    user's turn."""
    turn = {key.casefold(): value for key, value in turn.items() if value is not None}
    speaker = as_text(_first(turn, "role", "from", "speaker"), f"the role of {what}")
    role = roles.get(speaker) or _ROLES.get(speaker.strip().casefold())
    content = _first(turn, *_TEXT_KEYS)
    if not speaker and turn.get("type") in (*_CALLS, *_RESULTS, "reasoning"):
        role, content = "assistant", [turn]  # an item of OpenAI's Responses
    elif not speaker:
        raise RowError(f"{what} has no role")
    elif role is None:
        raise RowError(f"the unknown role {speaker[:40]!r} in {what} (data.roles can map it)")
    elif role == "call":
        role, content = "assistant", [{"type": "tool_call", "value": content}]
    text, reasoning, calls, results = _parts(content, what)
    if results and not text and not calls:
        return results
    message: Message = {"role": role, "content": text}
    if speaker:
        named = (key for key in ("name", "tool_call_id") if key in turn)
        message |= {key: as_text(turn[key], key) for key in named}
    if role != "assistant":
        return [*results, message]
    if results:
        raise RowError(f"{what} holds a tool's result; give that a turn of its own")
    reasoning = (
        as_text(_first(turn, "reasoning_content", "reasoning", "thinking"), what) or reasoning
    )
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if given := calls or _first(turn, *_CALL_KEYS):
        message["tool_calls"] = calls or _calls(given, what)
    if len(turn) > 2 and (
        any(not is_true(turn[flag]) for flag in _LEARN_FLAGS if flag in turn)
        or any(is_true(turn.get(flag)) for flag in _SKIP_FLAGS)
    ):
        message[UNLEARNT] = True
    return [message]


def is_turn(value: Any) -> bool:
    """It has a speaker and says something. A journey's `from` or a job's `role` is just a field."""
    if not (isinstance(value, dict) and value.keys() & {"role", "from"}):
        return False
    return any(key.casefold() in (*_TEXT_KEYS, *_CALL_KEYS) for key in value)


def text_of(content: Any, what: str) -> str:
    """The text of a string, or of a list of text parts."""
    return _parts(content, what)[0]


def _parts(content: Any, what: str) -> tuple[str, str, list[dict[str, Any]], list[Message]]:
    """The text, the reasoning, the tool calls and their results in a string or a list of parts."""
    if not isinstance(content, list):
        return as_text(content, f"the content of {what}"), "", [], []
    text, reasoning, calls, results = [], [], [], []
    for part in content:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        words = _first(part, "text", "value", "refusal", "content")
        if kind in ("text", "input_text", "output_text", "refusal") and words is not None:
            text.append(as_text(words, what))
        elif kind in ("thinking", "reasoning", "reasoning_text", "summary_text"):
            thought = _first(part, "thinking", "reasoning") or words or part.get("summary")
            reasoning.append("".join(_parts(thought, what)[:2]))
        elif kind in _CALLS:
            calls += _calls(_first(part, "value", "tool_call") or part, what)
        elif kind in _RESULTS:
            results.append(_result(part, part.get("output") if words is None else words, what))
        elif kind != "redacted_thinking":  # that one is encrypted, and no model could learn it
            raise RowError(f"{what} has a part that is not text ({str(kind)[:40]})")
    return "".join(text), "".join(reasoning), calls, results


def _result(part: dict[str, Any], content: Any, what: str) -> Message:
    call = _first(part, "tool_use_id", "tool_call_id", "call_id")
    identity = {"tool_call_id": as_text(call, what)} if call else {}
    return {"role": "tool", "content": text_of(content, what)} | identity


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
    identity = {"id": given} if (given := _first(call, "call_id", "id")) else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _first(fields: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None
