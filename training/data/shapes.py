"""Recognises what a record's columns hold, and makes a row of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import did_you_mean
from ..settings.data import ChatFormat, Source
from .fields import as_text, fill, find_column, places, plain_name, split_path, value_at
from .reading.records import RowError
from .rows import Row
from .store import Kind
from .turns import Message, check_turns, read_tools, read_turns

_USUAL = {
    "messages": "messages conversations conversation chat dialog dialogue turns",
    "prompt": "prompt question instruction query request problem input inputs user human q",
    "completion": "completion acceptedcompletion response reponse answer output outputs solution "
    "target targets reply assistant a",
    "text": "text content document body",
    "system": "system systemprompt",
    "context": "input context",
    "tools": "tools functions",
    "history": "history",
}
_CHOICES = {"choices", "options", "b", "optionb", "choiceb"}
_OF_A_CHAT = {"role", "from", "speaker", "prompt", "question", "instruction"}
_OPENHERMES_FLAGS = ("bad_entry", "bad_prompt_detected", "bad_response_detected")


class UnclearShape(RowError):
    """The columns do not say what to learn."""


@dataclass(frozen=True)
class Shape:
    name: str
    kind: Kind
    columns: dict[str, str]
    """The column for each part of a row."""
    source: Source
    names: tuple[str, ...]
    """All the columns that it was recognised among."""
    flags: tuple[str, ...] = ()
    """Columns by which the data set itself marks rows as bad."""

    def __str__(self) -> str:
        columns = ", ".join(self.columns.values())
        return self.name if columns in ("text", "messages") else f"{self.name} ({columns})"

    def fits(self, fields: dict[str, Any]) -> bool:
        needed = [self.columns.get(part) for part in ("messages", "prompt", "completion", "text")]
        return all(value_at(fields, column) is not None for column in needed if column)

    def row(self, fields: dict[str, Any], where: str) -> Row:
        if self.source.format is not None:
            values = _formatted(self.source.format, fields)
        else:
            values = {part: value_at(fields, column) for part, column in self.columns.items()}
        if self.kind == "text":
            return Row(where, text=as_text(values["text"], "the text"))
        roles = self.source.roles
        messages = (
            read_turns(values["messages"], roles) if "messages" in values else _pair(values, roles)
        )
        system = as_text(values.get("system"), "the system prompt")
        if system.strip() and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        check_turns(messages)
        return Row(where, messages, tools=read_tools(values.get("tools")))


def recognise(names: tuple[str, ...], source: Source) -> Shape:
    """The shape that the settings give, or that these column names leave no doubt about."""
    if source.format is not None:
        return _format_shape(names, source, source.format)
    given = source.columns.model_dump(exclude_none=True)
    _require(names, list(given.values()), "data.columns")
    used = {split_path(names, path)[0] for path in given.values()}
    found = {
        part: [name for name in names if plain_name(name) in usual.split() and name not in used]
        for part, usual in _USUAL.items()
    } | {part: [path] for part, path in given.items()}
    if len(found["prompt"]) > 1:  # beside an instruction, `input` is its context
        found["prompt"] = [name for name in found["prompt"] if name not in found["context"]]
    found["context"] = [name for name in found["context"] if name not in found["prompt"]]
    plain = set(map(plain_name, names))

    def columns(*parts: str) -> dict[str, str]:
        return {part: found[part][0] for part in parts if found.get(part)}

    wants_pair = "prompt" in given or "completion" in given
    if "text" in given:
        return Shape("plain text", "text", columns("text"), source, names)
    if len(found["messages"]) == 1 and not wants_pair:
        name = "ShareGPT" if plain_name(found["messages"][0]) == "conversations" else "messages"
        return Shape(name, "chat", columns("messages", "system", "tools"), source, names)
    would_lose_text = not given and (len(found["context"]) > 1 or plain & _CHOICES)
    if len(found["prompt"]) == len(found["completion"]) == 1 and not would_lose_text:
        parts = ("prompt", "context", "completion", "reasoning", "system", "history", "tools")
        return _pair_shape(names, columns(*parts), source)
    if len(found["text"]) == 1 and not (wants_pair or plain & _OF_A_CHAT or found["completion"]):
        return Shape("plain text", "text", columns("text"), source, names)
    raise UnclearShape(_what_to_write(names, found))


def names_columns(names: Sequence[str], source: Source) -> bool:
    """Whether a table's row is its header. Positions fit any row, so they prove nothing."""
    paths = _paths(source)
    if any(path.isdecimal() for path in paths):
        source = Source(source=source.source)
    try:
        recognise(tuple(names), source)
    except UnclearShape:
        return False
    return True


def _paths(source: Source) -> list[str]:
    if isinstance(source.format, ChatFormat):
        return places(" ".join(source.format.model_dump(exclude_none=True).values()))
    if source.format is not None:
        return places(source.format)
    return list(source.columns.model_dump(exclude_none=True).values())


def _format_shape(names: tuple[str, ...], source: Source, format: str | ChatFormat) -> Shape:
    paths = _paths(source)
    if not paths:
        raise UnclearShape("data.format names no column, as {text} would")
    _require(names, paths, "data.format")
    kind = "text" if isinstance(format, str) else "chat"
    return Shape(f"formatted {kind}", kind, {f"{{{path}}}": path for path in paths}, source, names)


def _pair_shape(names: tuple[str, ...], columns: dict[str, str], source: Source) -> Shape:
    if plain_name(columns["completion"]) == "acceptedcompletion":
        flags = tuple(flag for flag in _OPENHERMES_FLAGS if find_column(names, flag))
        return Shape("openhermes-fr", "chat", columns, source, names, flags)
    name = "Alpaca" if plain_name(columns["prompt"]) == "instruction" else "prompt and completion"
    return Shape(name, "chat", columns, source, names)


def _require(names: Sequence[str], paths: list[str], setting: str) -> None:
    for path in paths:
        if split_path(names, path)[0] is None:
            raise UnclearShape(no_such_column(names, path, setting))


def no_such_column(names: Sequence[str], path: str, setting: str) -> str:
    hint = did_you_mean(path, names).rstrip("?")
    return f"{setting} names {path!r}, but the columns are {_listed(names)}" + (
        f" ({hint.strip()}?)" if hint else ""
    )


def _what_to_write(names: Sequence[str], found: dict[str, list[str]]) -> str:
    if any(len(name) > 60 for name in names):
        return (
            "the first row looks like data, not a header. Name the columns by position, as in "
            "data.columns: {prompt: 1, completion: 2}"
        )
    answers = [name for name in names if any(w in plain_name(name) for w in ("answer", "respon"))]
    prompt, completion = (
        json.dumps(guesses[0], ensure_ascii=False) if guesses else "COLUMN"
        for guesses in (found["prompt"], found["completion"] or answers)
    )
    return (
        f"cannot tell what to learn from the columns {_listed(names)}. Set "
        f"data.columns: {{prompt: {prompt}, completion: {completion}}} for chats, "
        "data.columns: {text: COLUMN} for plain text, or data.format to combine columns. "
        "Without a header, the columns are 1, 2 and so on"
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) + (", ..." if len(names) > 30 else "")


def _formatted(format: str | ChatFormat, fields: dict[str, Any]) -> dict[str, Any]:
    parts = {"text": format} if isinstance(format, str) else format.model_dump(exclude_none=True)
    for part, template in parts.items():
        paths = places(template)
        if paths and part != "system" and all(value_at(fields, p) in (None, "") for p in paths):
            raise RowError(f"no value for {', '.join(paths)}")
    return {part: fill(template, fields) for part, template in parts.items()}


def _pair(values: dict[str, Any], roles: dict[str, Any]) -> list[Message]:
    messages = []
    history = values.get("history")
    for exchange in history if isinstance(history, list) else []:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RowError("the history is not a list of [prompt, answer] pairs")
        messages += _side(exchange[0], "user", roles) + _side(exchange[1], "assistant", roles)
    messages += _side(values["prompt"], "user", roles)
    if (context := as_text(values.get("context"), "the context")).strip():
        messages[-1]["content"] += f"\n\n{context}"
    messages += _side(values["completion"], "assistant", roles)
    if (reasoning := as_text(values.get("reasoning"), "the reasoning")).strip():
        messages[-1]["reasoning_content"] = reasoning
    return messages


def _side(value: Any, role: str, roles: dict[str, Any]) -> list[Message]:
    """A prompt or a completion: text, or in TRL's conversational form a list of turns."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return read_turns(value, roles)
    what = "the prompt" if role == "user" else "the answer"
    return [{"role": role, "content": as_text(value, what)}]
