"""Parse tool calls in a syntax that is inferred from rendered samples.

A block of calls is `lead call (between call)* end`. A call is a JSON object that holds its name, or
a name and then its arguments, either as one literal or each between tags.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from .literals import Literals, guess_type
from .markup import atoms, common_prefix, common_suffix, pattern_of
from .response import ToolCall

NAME, KEY, VALUE, LAST_KEY, LAST_VALUE = (f"Zq{word}qz" for word in "mnopq")
ARGUMENTS = {KEY: VALUE, LAST_KEY: LAST_VALUE}
ODD_ARGUMENTS = {KEY: 7, LAST_KEY: f"{VALUE}\n{LAST_VALUE}"}
"""These reveal how a number is rendered, and whether a string is escaped."""

_ANY_NAME = r"""(?P<name>[^\s<>"(){}\[\]][^\n<>"(){}\[\]]{0,127})"""

CallParser = Callable[[str, int], tuple[ToolCall, int]]
"""Returns the call at an offset and its end offset, or raises ValueError."""


class Block(NamedTuple):
    calls: list[ToolCall]
    start: int
    end: int


@dataclass(frozen=True)
class CallSyntax:
    lead: re.Pattern[str]
    call_at: CallParser
    between: re.Pattern[str] | None
    end: re.Pattern[str]

    def blocks(self, text: str) -> Iterator[Block]:
        done = 0
        for lead in self.lead.finditer(text):
            if lead.start() >= done and (block := self._block(text, lead)):
                done = block.end
                yield block

    def _block(self, text: str, lead: re.Match[str]) -> Block | None:
        calls, at, following = [], 0, lead
        with suppress(ValueError, RecursionError):
            while following:
                call, at = self.call_at(text, following.end())
                calls.append(call)
                following = self.between and self.between.match(text, at)
        end = self.end.match(text, at) if calls else None
        return Block(calls, lead.start(), end.end()) if end else None


def learn_syntax(singles: list[str], double: str = "", odd: str = "") -> CallSyntax | None:
    """Infer the syntax from answers that call NAME: once, twice, and with ODD_ARGUMENTS."""
    sample = singles[0]
    if not all(word in sample for word in (NAME, *ARGUMENTS, *ARGUMENTS.values())):
        return None
    with suppress(ValueError):
        whole = _object_around_name(sample)
        call_at = whole[1] if whole else _named_call(sample, odd)

        def span(text: str, after: int = 0) -> tuple[int, int]:
            start = text.index(NAME, after) - (sample.index(NAME) - whole[0] if whole else 0)
            return start, call_at(text, start)[1]

        spans = [(text, *span(text)) for text in singles]
        lead = common_suffix(atoms(text[:start]) for text, start, _ in spans)
        end = common_prefix(atoms(text[stop:]) for text, _, stop in spans)
        between = None
        with suppress(ValueError):  # some templates take one call a turn
            first_end = span(double)[1]
            between = _spaced(atoms(double[first_end : span(double, first_end)[0]]))
        opening = pattern_of(lead) + r"\s*" if lead else r"(?=\{)" if whole else r"(?m:^)"
        return CallSyntax(re.compile(opening), call_at, between, _spaced(end))
    return None


def json_call(
    text: str, at: int, names: tuple[str, ...], parts: tuple[str, ...]
) -> tuple[ToolCall, int]:
    """An object with the name under one of `names`, and the arguments under one of `parts`."""
    found, end = json.JSONDecoder().raw_decode(text, at)
    if isinstance(found, dict):
        for name, part in ((name, part) for name in names for part in parts):
            if isinstance(found.get(name), str) and part in found:
                return ToolCall(name=found[name], arguments=as_arguments(found[part])), end
    raise ValueError("not a call")


def as_arguments(given: Any) -> Any:
    """Decode a call's arguments, which OpenAI's format holds as JSON in a string."""
    with suppress(TypeError, ValueError, RecursionError):
        given = json.loads(given)
    return given or {}


def _object_around_name(sample: str) -> tuple[int, CallParser] | None:
    offset = sample.index(NAME)
    for start in (at for at in range(offset, -1, -1) if sample[at] == "{"):
        with suppress(ValueError):
            found = json.JSONDecoder().raw_decode(sample, start)[0]
            names = tuple(key for key, value in found.items() if value == NAME)
            parts = tuple(key for key, value in found.items() if as_arguments(value) == ARGUMENTS)
            if names and parts:
                return start, partial(json_call, names=names, parts=parts)
    return None


def _named_call(sample: str, odd: str) -> CallParser:
    pieces = re.search("(.*?)".join([NAME, KEY, VALUE, LAST_KEY, LAST_VALUE, "$"]), sample, re.S)
    if not pieces:
        raise ValueError("the name does not come first")
    head, assign, onward, _, tail = pieces.groups()
    if literal := re.fullmatch(r"""(.*)[({]\s*["']?""", head, re.S):
        head_parts = atoms(literal[1])
        arguments_at = _literal_arguments(sample, pieces.start(1) + literal.end(1), assign, odd)
    else:
        value_end = common_prefix([atoms(onward), atoms(tail)])
        key_start = atoms(onward)[len(value_end) :]
        head_parts = atoms(head)[: len(atoms(head)) - len(key_start)]
        assigns = [assign, *re.findall(f"{KEY}(.*?)7", odd, re.S)[:1]]
        arguments_at = _tagged_arguments(key_start, assigns, value_end)
    name = re.compile(rf"{_ANY_NAME}\s*" + pattern_of(head_parts).replace(NAME, "(?P=name)"))

    def call_at(text: str, at: int) -> tuple[ToolCall, int]:
        if not (found := name.match(text, at)):
            raise ValueError("no name")
        arguments, end = arguments_at(text, found.end())
        if not isinstance(arguments, dict):
            raise ValueError("no arguments")
        return ToolCall(name=found["name"].strip(), arguments=arguments, typed=bool(literal)), end

    return call_at


def _literal_arguments(
    sample: str, start: int, assign: str, odd: str
) -> Callable[[str, int], tuple[Any, int]]:
    decode = json.JSONDecoder().raw_decode
    with suppress(ValueError):
        decode(sample, start)
        return lambda text, at: decode(text, len(text) - len(text[at:].lstrip()))
    quote = re.sub(r"""^["']?\s*[:=]\s*""", "", assign)
    return Literals(quote or '"', escapes=f"{VALUE}\n" not in odd).value_at


def _tagged_arguments(
    key_start: list[str], assigns: list[str], value_end: list[str]
) -> Callable[[str, int], tuple[Any, int]]:
    assign = "|".join(pattern_of(atoms(each)) for each in assigns)
    closing = pattern_of(value_end) or r"(?m:$)"
    argument = re.compile(
        rf'\s*{pattern_of(key_start)}([^\n<>"]+?)\s*(?:{assign})(.*?){closing}', re.S
    )

    def arguments_at(text: str, at: int) -> tuple[Any, int]:
        arguments = {}
        while found := argument.match(text, at):
            arguments[found[1].strip()], at = guess_type(found[2]), found.end()
        return arguments, at

    return arguments_at


def _spaced(parts: list[str]) -> re.Pattern[str]:
    return re.compile(rf"\s*{pattern_of(parts)}\s*")
