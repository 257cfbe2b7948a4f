"""A chat template reduced to a table, from which a Go template can be written.

A prompt is a sequence of slots, such as a user's text, a call's name or its arguments. The text
between two slots is taken to depend on their kinds alone, and is learnt from made-up chats. Whether
that holds for a template is found out by comparing `render` with it.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, pairwise, product
from typing import Any, NamedTuple

from ...data.shapes.turns import Message
from ..exchanges import Tools

SPACE = " \t\n\r"
_WORD = "Zq{}qZ"
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": _WORD.format(name),
            "parameters": {
                "type": "object",
                "properties": {"x": {"type": "string", "description": "x"}},
            },
        },
    }
    for name in "fg"
]

Render = Callable[[list[Message], Tools, bool], str | None]
"""The template's prompt for a chat, its tools and whether thinking is on. None if it refuses."""


class Slot(NamedTuple):
    kind: str
    text: str


class Filter(NamedTuple):
    """What the template does to a slot's text."""

    left: str = ""
    right: str = ""
    """The characters that it strips."""
    escapes: bool = False
    """Whether it writes the text as a JSON string."""

    def __call__(self, text: str) -> str:
        if self.escapes:
            return json.dumps(text, ensure_ascii=False)[1:-1]
        return text.lstrip(self.left).rstrip(self.right)


class Listing(NamedTuple):
    """How the template lists tools."""

    notation: str
    """Either json or python."""
    indent: int | None
    functions_only: bool
    separator: str = ""
    precedes_system: bool = False

    def __call__(self, tools: list[dict[str, Any]]) -> str:
        as_json = partial(json.dumps, ensure_ascii=False, indent=self.indent)
        listed = (tool["function"] if self.functions_only else tool for tool in tools)
        return self.separator.join(map(as_json if self.notation == "json" else repr, listed))


class Gap(NamedTuple):
    has_tools: bool
    thinks: bool
    before: str
    after: str


@dataclass(frozen=True)
class ChatLayout:
    listing: Listing | None
    dropped: frozenset[str] = frozenset()
    """The kinds of slot that the template leaves out, such as earlier reasoning."""
    gaps: dict[Gap, str] = field(default_factory=dict)
    filters: dict[str, Filter] = field(default_factory=dict)

    def render(self, messages: list[Message], tools: Tools, thinks: bool) -> str | None:
        """None if the chat has a turn for which the template has no place."""
        pieces, before = [], "start"
        for kind, text in self.slots(messages, tools):
            if (gap := self.gaps.get(Gap(bool(tools), thinks, before, kind))) is None:
                return None
            pieces += [gap, self.filters.get(kind, Filter())(text)]
            before = kind
        return "".join(pieces)

    def slots(self, messages: list[Message], tools: Tools) -> list[Slot]:
        asked = max((n for n, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
        slots = [slot for n, turn in enumerate(messages) for slot in _slots(turn, n, n < asked)]
        if tools and self.listing:
            has_system = slots[0].kind == "system"
            listed = Slot("system tools" if has_system else "tools", self.listing(tools))
            slots.insert(has_system and not self.listing.precedes_system, listed)
        return [*(slot for slot in slots if slot.kind not in self.dropped), Slot("end", "")]


def _slots(turn: Message, index: int, is_earlier: bool) -> Iterator[Slot]:
    """An assistant's turn is earlier if the user has spoken since."""
    role, content, calls = turn["role"], turn["content"], turn.get("tool_calls", [])
    if role != "assistant":
        yield Slot("later system" if role == "system" and index else role, content)
        return
    when = "earlier " * is_earlier
    if reasoning := turn.get("reasoning_content"):
        yield Slot(f"{when}{'call reasoning' if calls else 'reasoning'}", reasoning)
    if content or not calls:
        yield Slot(f"{when}{'preface' if calls else 'answer'}", content)
    for call in calls:
        function = call["function"]
        yield Slot(f"{when}name", function["name"])
        yield Slot(f"{when}arguments", json.dumps(function["arguments"], ensure_ascii=False))


def learn_layout(render: Render, with_tools: bool, can_stop_thinking: bool) -> ChatLayout:
    layout = ChatLayout(_listing(render) if with_tools else None)
    layout = replace(layout, dropped=_dropped(layout, render))
    offers, examples = [None, _TOOLS] if layout.listing else [None], {}
    for tools, thinks, turns in product(offers, {True, not can_stop_thinking}, _sequences()):
        if not layout.listing and "C" in turns:
            continue
        slots = layout.slots(messages := made_up_chat(turns), tools)
        kinds = ["start", *(slot.kind for slot in slots)]
        wanted = [Gap(bool(tools), thinks, *pair) for pair in pairwise(kinds)]
        if layout.gaps.keys() >= set(wanted):
            continue
        if texts := _between(render(messages, tools, thinks), slots):
            for gap, text in zip(wanted, texts, strict=True):
                layout.gaps.setdefault(gap, text)
            for slot in reversed(slots[:-1]):
                examples.setdefault(slot.kind, (messages, tools, thinks, slot.text))
    for kind, example in examples.items():
        if (found := _filter(layout, render, kind, *example)) != Filter():
            layout.filters[kind] = found
    return layout


def made_up_chat(turns: str, word: str = _WORD, call_id: str = "call00001") -> list[Message]:
    """`turns` are words such as "S U RC T". S, U and T are the turns of the system, the user and a
    tool. An assistant's has any of R for reasoning, A for text and C for each call."""
    words = map(word.format, count())

    def call() -> dict[str, Any]:
        function = {"name": next(words), "arguments": {"x": next(words)}}
        return {"id": call_id, "type": "function", "function": function}

    def turn(parts: str) -> Message:
        if role := {"S": "system", "U": "user", "T": "tool"}.get(parts):
            identity = {"tool_call_id": call_id} if role == "tool" else {}
            return {"role": role, "content": next(words)} | identity
        made = {
            "reasoning_content": "R" in parts and next(words),
            "content": "A" in parts and next(words),
            "tool_calls": [call() for _ in range(parts.count("C"))],
        }
        return {"role": "assistant", "content": ""} | {k: v for k, v in made.items() if v}

    return list(map(turn, turns.split()))


def _sequences() -> Iterator[str]:
    """Chats that hold every pair of slots. The typical come first, as the first one counts."""
    endings = {
        ("A", "RA"): ("U", "S U", "S"),
        ("C", "AC", "RC", "RAC", "CC"): (
            "T",
            "T T",
            "T A U",
            "T T A U",
            "T U",
            "T S U",
            "T S",
            "U",
        ),
    }
    for system in ("", "S "):
        yield from (f"{system}{turns}" for turns in ("U A U", "U", "U S"))
    for before, system in product(("U", "U C T", "", "U S", "U A S"), ("", "S")):
        for answers, after in endings.items():
            yield from (" ".join([system, before, *rest]) for rest in product(answers, after))


def _between(text: str | None, slots: list[Slot]) -> list[str] | None:
    """The text before each slot, if all are there, once and in order."""
    if text is None:
        return None
    gaps = []
    for slot in slots[:-1]:
        gap, found, text = text.partition(slot.text)
        if not found:
            return None
        gaps.append(gap)
    gaps.append(text)
    return None if any(_WORD[:2] in gap for gap in gaps) else gaps


def _listing(render: Render) -> Listing | None:
    system, user = made_up_chat("S U")
    text = render([system, user], _TOOLS, True) or ""
    forms = (("json", None), ("json", 4), ("json", 2), ("python", None))
    for (notation, indent), functions_only in product(forms, (False, True)):
        listing = Listing(notation, indent, functions_only)
        before, first, rest = text.partition(listing(_TOOLS[:1]))
        separator, second, _ = rest.partition(listing(_TOOLS[1:]))
        if first and second:
            return listing._replace(
                separator=separator, precedes_system=system["content"] not in before
            )
    return None


def _dropped(layout: ChatLayout, render: Render) -> frozenset[str]:
    dropped = set()
    for turns in ("U RA U", "U RA S", "U RC T", "U RC T A U", "U AC T", "U AC T A U"):
        if text := render(messages := made_up_chat(turns), None, True):
            missing = (kind for kind, word in layout.slots(messages, None) if word not in text)
            dropped |= {kind for kind in missing if kind.endswith(("reasoning", "preface"))}
    return frozenset(dropped)


def _filter(
    layout: ChatLayout,
    render: Render,
    kind: str,
    messages: list[Message],
    tools: Tools,
    thinks: bool,
    word: str,
) -> Filter:
    padded = [{k: f"\n {v} \n" if v == word else v for k, v in turn.items()} for turn in messages]
    expected = render(padded, tools, thinks)
    strips = ("", "\n", SPACE)
    for one in [*(Filter(*sides) for sides in product(strips, strips)), Filter(escapes=True)]:
        if replace(layout, filters={kind: one}).render(padded, tools, thinks) == expected:
            return one
    return Filter()
