"""How a template has a model reason before it answers."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from ..shapes.turns import Message
from .probes import ANSWER, ASK, LAST, REPLY, TOOLS, USER, between
from .template import Template

_THINK = ("<think>", "</think>")
_KNOWN_TAGS = (
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    _THINK,
)
_TAG = r"(<[^<>\s]+>|\[[^][\s]+\]|◁[^▷\s]+▷)"
_SWITCHES = ("enable_thinking", "thinking")
_INLINE = re.compile(r"\s*<think>(.*?)</think>\s*", re.S)

Block = Literal["open", "closed"] | None
"""The reasoning block that a prompt ends in: the model reasons, may not, or is left to choose."""


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    switch: str | None = None
    """The option that lets the model reason, where the template's default does not."""
    gap: str = "\n\n"
    """Between the block and the answer."""
    in_answers: bool = False
    """Whether the template writes a plain answer's `reasoning_content`."""
    in_calls: bool = False
    beside_words: bool = True
    """False where a tool call may come with reasoning or with words, but not with both."""
    inline_in_answers: bool = False
    """Whether a <think> block that starts a plain answer's text comes out as the one block."""
    inline_in_calls: bool = False

    @cached_property
    def empty_block(self) -> re.Pattern[str]:
        return re.compile(rf"\s*({re.escape(self.opening)}\s*)?{re.escape(self.closing)}\s*")

    @property
    def switched_on(self) -> dict[str, bool]:
        return {self.switch: True} if self.switch else {}

    def is_written(self, turn: Message) -> bool:
        return self.in_calls if "tool_calls" in turn else self.in_answers

    def takes_inline(self, turn: Message) -> bool:
        return self.inline_in_calls if "tool_calls" in turn else self.inline_in_answers

    def block_of(self, prompt: str) -> Block:
        end = prompt[-64:].rstrip()
        if end.endswith(self.opening):
            return "open"
        return "closed" if end.endswith(self.closing) else None

    def without_block(self, prompt: str) -> str:
        for tag in (self.closing, self.opening):
            if prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt


def split_inline(content: str) -> tuple[str | None, str]:
    """The reasoning in the <think> block that `content` starts with, and the answer after it."""
    if match := _INLINE.match(content):
        return match[1].strip("\n"), content[match.end() :]
    return None, content


def learn_reasoning(template: Template, call: Message | None) -> Reasoning:
    """`call` is a tool call in the form that the template takes, if it takes any."""
    style = Reasoning(*_tags_written(template) or _tags_in_source(template))

    def is_closed(**options: bool) -> bool:
        return style.block_of(template.attempt([USER], None, True, **options)) == "closed"

    if is_closed():
        switches = (name for name in _SWITCHES if not is_closed(**{name: True}))
        style = replace(style, switch=next(switches, None))

    def written(turn: Message) -> str:
        return between(template.attempt([USER, turn], TOOLS, False, **style.switched_on), ASK)

    def takes_inline(turn: Message, with_field: str) -> bool:
        inline = written(turn | {"content": inlined(LAST, ASK)})
        return (
            LAST in inline
            and inline.startswith(prompt)
            and all(inline.count(tag) == 1 for tag in _THINK)
            and (LAST not in with_field or _THINK[1] in with_field)
            and style.closing == _THINK[1]
        )

    thought = {"reasoning_content": LAST}
    answer, with_call = written(REPLY | thought), written(call | thought) if call else ""
    prompt = between(template.attempt([USER], TOOLS, True, **style.switched_on), ASK)
    gap = re.search(rf"{LAST}\s*{re.escape(style.closing)}(\s*)", answer + with_call)
    return replace(
        style,
        gap=gap[1] if gap else style.gap,
        in_answers=LAST in answer,
        in_calls=LAST in with_call,
        beside_words=not (call and with_call) or bool(written(call | thought | REPLY)),
        inline_in_answers=takes_inline(REPLY, answer),
        inline_in_calls=call is not None and takes_inline(call, with_call),
    )


def _tags_written(template: Template) -> tuple[str, str] | None:
    """The two tags around a turn's reasoning, if they are all that reasoning adds to it."""
    plain = between(template.attempt([USER, REPLY]), ASK, ANSWER)
    reasoned = between(template.attempt([USER, REPLY | {"reasoning_content": LAST}]), ASK, ANSWER)
    if not (block := re.search(rf"{_TAG}\s*{LAST}\s*{_TAG}", reasoned)):
        return None
    without = (reasoned.replace(part, "") for part in (block[0], LAST))
    return (block[1], block[2]) if _unspaced(plain) in map(_unspaced, without) else None


def _tags_in_source(template: Template) -> tuple[str, str]:
    """A tag that the prompt ends in is taken only if the template spells its other half too."""
    if known := next((tags for tags in _KNOWN_TAGS if tags[0] in template.source), None):
        return known
    last = re.search(rf"{_TAG}\s*$", template.attempt([USER], None, True))
    opening = last[1].replace("/", "", 1) if last else ""
    closing = re.sub(r"^\W+", r"\g<0>/", opening)
    plain = template.attempt([USER, REPLY])
    is_pair = opening != closing and opening in template.source and closing in template.source
    return (opening, closing) if is_pair and opening not in plain else _THINK


def _unspaced(text: str) -> str:
    return "".join(text.split())


def inlined(reasoning: str, answer: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n{answer}"
