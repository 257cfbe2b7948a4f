"""Tells a shape from the names of the columns, or says which setting would."""

import json
from collections.abc import Sequence
from itertools import chain

from ..errors import did_you_mean
from ..settings.data import ChatFormat, Source
from .fields import find_column, places, plain_name, split_path
from .reading.records import RowError
from .shapes import Shape
from .turns import PROMPTS_ALONE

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
    "reasoning": "reasoning reasoningcontent thinking thought thoughts cot complexcot "
    "chainofthought",
    "chosen": "chosen chosenresponse responsechosen chosenanswer chosencompletion preferredoutput",
    "rejected": "rejected rejectedresponse responserejected rejectedanswer rejectedcompletion "
    "nonpreferredoutput",
    "label": "label ktotag isgood desirable thumbsup",
}
_CHOICES = {"choices", "options", "b", "optionb", "choiceb"}
_OF_A_CHAT = {"role", "from", "speaker", "prompt", "question", "instruction"}
OPENHERMES_FLAGS = ("bad_entry", "bad_prompt_detected", "bad_response_detected")


class UnclearShape(RowError):
    """The columns do not say what to learn."""


def recognise(names: tuple[str, ...], source: Source) -> Shape:
    """The shape that the settings give, or that these column names leave no doubt about."""
    shape = _by_names(names, source)
    needed = {"pairs": {"chosen"}, "labels": {"chosen", "label"}}.get(source.learn_from or "")
    if needed and not needed & shape.columns.keys():
        example = "label: COLUMN" if "label" in needed else "chosen: COLUMN, rejected: COLUMN"
        raise UnclearShape(
            f"the objective, or data.learn_from, needs {source.learn_from}, and the columns are "
            f"{_listed(names)}. Set data.columns: {{{example}}}"
        )
    return shape


def candidates(names: Sequence[str], source: Source) -> dict[str, list[str]]:
    """The columns that could hold each part of a row."""
    given = source.columns.model_dump(exclude_none=True)
    used = {split_path(names, path)[0] for path in _paths(source)}
    found = {
        part: [name for name in names if plain_name(name) in usual.split() and name not in used]
        for part, usual in _USUAL.items()
    } | {part: [path] if path else [] for part, path in given.items()}
    if len(found["prompt"]) > 1:  # beside an instruction, `input` is its context
        found["prompt"] = [name for name in found["prompt"] if name not in found["context"]]
    found["context"] = [name for name in found["context"] if name not in found["prompt"]]
    return found


def may_use(names: Sequence[str], source: Source) -> set[str]:
    """The columns that a row could be made from, or filtered by."""
    if source.learn_from == "prompts":  # a reward may read any
        return set(names)
    paths = [*_paths(source), *source.keep_if, *(source.drop_if or ())]
    paths += chain.from_iterable(candidates(names, source).values())
    return {column for path in paths if (column := split_path(names, path)[0])}


def _by_names(names: tuple[str, ...], source: Source) -> Shape:
    found, plain = candidates(names, source), set(map(plain_name, names))
    given = {part for part, path in source.columns if path}

    def columns(*parts: str) -> dict[str, str]:
        return {part: found[part][0] for part in parts if found.get(part)}

    _require(names, [path for _, path in source.columns if path], "data.columns")
    if source.format is not None:
        return _format_shape(names, source, source.format, columns("label"))
    if source.learn_from == "prompts":
        return _prompt_shape(names, found, source)
    if "text" in given:
        return Shape("plain text", "text", columns("text"), source, names)
    names_sides = bool(given & {"prompt", "completion"})
    has_turns = len(found["messages"]) == 1 and not names_sides
    would_lose_text = not given and (len(found["context"]) > 1 or plain & _CHOICES)
    has_answer = len(found["prompt"]) == len(found["completion"]) == 1 and not would_lose_text
    asking = ("prompt", "context", "system", "history", "tools")
    wants_pairs = source.learn_from in ("pairs", "labels") or given & {"chosen", "rejected"}
    if found["rejected"] and (wants_pairs or not (has_turns or has_answer)):
        found["chosen"] = found["chosen"] or found["completion"]
        parts = ("messages", "system", "tools") if has_turns else asking
        if found["chosen"] and (has_turns or len(found["prompt"]) < 2):
            return Shape("pairs", "chat", columns(*parts, "chosen", "rejected"), source, names)
    if has_turns:
        name = "ShareGPT" if plain_name(found["messages"][0]) == "conversations" else "messages"
        parts = ("messages", "reasoning", "system", "tools", "label")
        return Shape(name, "chat", columns(*parts), source, names)
    if has_answer:
        parts = (*asking[:2], "completion", "reasoning", *asking[2:], "label")
        return _exchange_shape(names, columns(*parts), source)
    if len(found["text"]) == 1 and not (names_sides or plain & _OF_A_CHAT or found["completion"]):
        return Shape("plain text", "text", columns("text"), source, names)
    raise UnclearShape(_what_to_write(names, found))


def _prompt_shape(names: tuple[str, ...], found: dict[str, list[str]], source: Source) -> Shape:
    """Any other column is a reward's, so doubt about the answer only leaves the row without one."""
    sure = {part: columns[0] for part, columns in found.items() if len(columns) == 1}
    has_choices = set(map(plain_name, names)) & _CHOICES and not source.columns.prompt
    if not found["prompt"] and not found["messages"] and "text" in sure:
        sure["prompt"] = sure["text"]
    if "messages" in sure and not source.columns.prompt:
        parts = ["messages"]
    elif "prompt" in sure and not has_choices:
        parts = ["prompt", "context", "history"]
    elif {"chosen", "rejected"} <= sure.keys() and not found["prompt"]:
        parts = []
    else:
        raise UnclearShape(
            f"cannot tell the prompt among the columns {_listed(names)}. Set "
            "data.columns: {prompt: COLUMN}, or data.format to combine columns"
        )
    is_pair = {"chosen", "rejected"} <= sure.keys()
    parts += [*(("chosen", "rejected") if is_pair else ("completion", "label")), "system", "tools"]
    return Shape("prompts", "chat", {p: sure[p] for p in parts if p in sure}, source, names)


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
    return [path for _, path in source.columns if path]


def _format_shape(
    names: tuple[str, ...], source: Source, format: str | ChatFormat, label: dict[str, str]
) -> Shape:
    paths = _paths(source)
    if not paths:
        raise UnclearShape("data.format names no column, as {text} would")
    _require(names, paths, "data.format")
    kind = "text" if isinstance(format, str) and source.learn_from != "prompts" else "chat"
    columns = {f"{{{path}}}": path for path in paths} | (label if kind == "chat" else {})
    return Shape(f"formatted {kind}", kind, columns, source, names)


def _exchange_shape(names: tuple[str, ...], columns: dict[str, str], source: Source) -> Shape:
    if plain_name(columns["completion"]) == "acceptedcompletion":
        is_overruled = source.drop_if == [] or {*(source.drop_if or ())} & {*OPENHERMES_FLAGS}
        flags = tuple(f for f in OPENHERMES_FLAGS if find_column(names, f) and not is_overruled)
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
        + f"; {PROMPTS_ALONE}"
        * bool(found["prompt"] and not found["completion"])
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) + (", ..." if len(names) > 30 else "")
