"""The `response_template` by which transformers parses an answer into reasoning and tool calls."""

import json
import re
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from ...errors import UserError
from ..shapes.turns import Message
from ..sources.records import RowError
from .probes import AGAIN, ANSWER, ASIDE, ASK, LAST, NAME, REPLY, TOOLS, USER, calling
from .writer import Writer

_DERIVED = "(?#derived from the chat template)"
_ARGUMENTS = {ASK: AGAIN, ASIDE: AGAIN}
_NESTED_CALL = calling({ASK: {ASIDE: [7]}, ASIDE: f"{AGAIN}\n{AGAIN}"})
_ANSWERS = (
    REPLY,
    REPLY | {"reasoning_content": LAST},
    _NESTED_CALL,
    _NESTED_CALL | {"tool_calls": _NESTED_CALL["tool_calls"] * 2},
)
_JSON = {"allow_non_json": True}  # a model's broken call is then its client's to refuse


def response_template(tokenizer: Any) -> dict[str, Any] | None:
    """The tokenizer's own if it parses what training writes, or else a derived one that does.

    With neither, it stays as it is: transformers has parsers of its own for some families.
    """
    own = getattr(tokenizer, "response_template", None)
    own = None if is_derived(own) else own
    with suppress(UserError, RowError):  # tokenizing reports these, with the row
        writer = Writer(tokenizer)
        for candidate in filter(None, (own, _derived(writer, tokenizer.eos_token))):
            if all(_parses_back(tokenizer, candidate, writer, answer) for answer in _ANSWERS):
                return candidate
    return own


def is_derived(rules: dict[str, Any] | None) -> bool:
    return bool(rules) and rules.get("start_anchor_pattern", "").startswith(_DERIVED)


def _derived(writer: Writer, eos: str) -> dict[str, Any] | None:
    style = writer.dialect.reasoning
    call = writer.last_turn([USER, calling(_ARGUMENTS)], TOOLS).target.rpartition(style.closing)[2]
    stop = max(filter(call.endswith, [*writer.tokens, eos]), key=len, default=eos)
    stops = "|".join(map(re.escape, dict.fromkeys([eos, stop])))
    lead, _, rest = call.removesuffix(stop).partition(NAME)
    if not (arguments := _json_arguments(rest) or _tagged_arguments(rest)):
        return None
    middle, content, tail = arguments
    end = _loosely(tail)
    if not tail.strip("}] \n"):  # brackets also end a nested argument
        end += rf"\s*(?={stops})" if lead.startswith("{") else rf"\s*(?={stops}|{_loosely(lead)})"
    name = r'(?P<name>[^\s"<>{}\[\]]+)'
    calls = content | {
        "open_pattern": rf"\s*{_loosely(lead)}\s*{name}\s*{_loosely(middle) or '(?=<)'}",
        "close_pattern": end,
        "repeats": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    return {
        # The whole prompt is skipped, but for a reasoning block that it opens.
        "start_anchor_pattern": rf"{_DERIVED}\A.*?(?=(?:{re.escape(style.opening)}\s*)?\Z)",
        "defaults": {"role": "assistant"},
        "fields": {
            "reasoning_content": {"open": style.opening, "close": style.closing},
            "tool_calls": calls,
            "content": {"close_pattern": stops},
        },
    }


def _json_arguments(text: str) -> tuple[str, dict[str, Any], str] | None:
    """Splits the `text` after a call's name: what precedes the arguments, a parser, the rest."""
    before, found, after = text.partition(json.dumps(_ARGUMENTS))
    return (before, {"content": "json", "content_args": _JSON}, after) if found else None


def _tagged_arguments(text: str) -> tuple[str, dict[str, Any], str] | None:
    """The same, where each key and each value stands between tags."""
    if not (found := re.fullmatch("(.*)".join(["", ASK, AGAIN, ASIDE, AGAIN, ""]), text, re.S)):
        return None
    before, assign, onward, _, after = found.groups()
    value_end = "".join(commonprefix([onward, after]).rpartition(">")[:2])  # noqa: RUF071
    key_start = onward.removeprefix(value_end).strip()
    pattern = rf"{_loosely(key_start)}(?P<key>[^<>]+?){_loosely(assign)}(?P<value>.*?)"
    options = {
        "tag_pattern": pattern + _loosely(value_end),
        "value_parser": {"name": "json", "args": _JSON},
    }
    parser = {"content": "xml-inline", "content_args": options}
    return before.rstrip().removesuffix(key_start), parser, after.removeprefix(value_end)


def _loosely(text: str) -> str:
    """A pattern for `text` with any white space."""
    return r"\s*".join(map(re.escape, text.split()))


def _parses_back(tokenizer: Any, rules: dict[str, Any], writer: Writer, answer: Message) -> bool:
    try:
        prompt, target = writer.last_turn([USER, answer], TOOLS)
    except RowError:  # some templates take one call a turn
        return True
    try:
        parsed = tokenizer.parse_response(target, rules, prefix=prompt)
    except (ValueError, LookupError, TypeError):
        return False
    reasoning = parsed.get("reasoning_content") or parsed.get("thinking") or ""
    functions = [call.get("function") for call in parsed.get("tool_calls") or []]
    return (
        (parsed.get("content") or "").strip() == ANSWER * (ANSWER in target)
        and reasoning.strip() == LAST * (LAST in target)
        and functions == [call["function"] for call in answer.get("tool_calls", [])]
    )
