"""How a model delimits reasoning, text and tool calls, inferred from its chat template."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..data.sources.records import RowError
from ..data.templates.writer import Writer, Written
from . import calls
from .calls import ARGUMENTS, NAME, ODD_ARGUMENTS, Block, CallSyntax, json_call, learn_syntax
from .markup import CALL_ID, TAG, atoms, pattern_of
from .response import Response

WORDS, _THOUGHT = "Zqrqz", "Zqsqz"


class Tags(NamedTuple):
    """The delimiters of reasoning."""

    opening: str
    closing: str
    may_be_open: bool = True
    """Whether a prompt could have opened the block, so that the closing tag alone shows it."""


_THINK = Tags("<think>", "</think>")  # a prompt can ask this of any model


@dataclass(frozen=True)
class Grammar:
    tags: tuple[Tags, ...]
    syntaxes: tuple[CallSyntax, ...] = ()
    frames: tuple[str, ...] = ()
    """Template text before or after the answer's text."""
    call_frames: tuple[str, ...] = ()
    """The same, in an answer that makes calls."""
    call_tags: tuple[str, ...] = ()
    """Tags that show that a call was attempted."""
    prompt: str = ""
    """The template's default generation prompt."""
    sample: str = WORDS
    """What a model writes after it, to say WORDS."""

    def read(self, raw: str, prompt: str) -> Response:
        reasoning, rest = self._split(raw, prompt)
        if rest is None:
            return Response(raw=raw, reasoning=reasoning, is_answer=False)
        body = text = _trimmed(rest, self._frames)
        if blocks := next(filter(None, (list(s.blocks(rest)) for s in self.syntaxes)), []):
            pieces = (_trimmed(piece, self._call_frames) for piece in _outside(blocks, rest))
            text = "\n".join(filter(None, pieces))
        return Response(
            raw=raw,
            reasoning=reasoning,
            body=body,
            text=text,
            tool_calls=[call for block in blocks for call in block.calls],
            has_broken_call=any(tag in text for tag in self.call_tags),
        )

    def ends_within_a_mark(self, text: str) -> bool:
        """Whether `text` ends in a partial delimiter, which the next tokens may complete."""
        marks = [*self.frames, *(mark for tags in self.tags for mark in tags[:2])]
        starts = (mark.strip()[:end] for mark in marks for end in range(1, len(mark.strip())))
        return text.rstrip().endswith(tuple(starts))

    def _split(self, raw: str, prompt: str) -> tuple[str, str | None]:
        """The reasoning and the rest of the answer. The rest is None if a block never closes."""
        for opening, closing, may_be_open in self.tags:
            opens, closes = raw.find(opening), raw.find(closing)
            is_bare = may_be_open and closes >= 0 and not 0 <= opens < closes
            if is_bare or prompt.rstrip().endswith(opening):
                text = opening + raw.lstrip().removeprefix(opening)
            elif opens >= 0:
                text = raw
            else:
                continue
            thoughts, outside = [], []
            while opening in text:
                before, _, text = text.partition(opening)
                thought, is_closed, text = text.partition(closing)
                if is_closed and may_be_open and closing in text.partition(opening)[0]:
                    more, _, text = text.rpartition(closing)  # it closed the block too early
                    thought += more
                thoughts.append(thought.strip())
                outside.append(before)
                if not is_closed:
                    return "\n".join(thoughts), None
            return "\n".join(thoughts).strip(), "".join([*outside, text])
        return "", raw

    @cached_property
    def _frames(self) -> list[re.Pattern[str]]:
        return _edges(self.frames)

    @cached_property
    def _call_frames(self) -> list[re.Pattern[str]]:
        return _edges(self.frames + self.call_frames)


def learn_grammar(tokenizer: Any) -> Grammar:
    """Render probe answers with the chat template, as training would, and infer their grammar."""
    writer = Writer(tokenizer)

    def write(**turn: Any) -> Written:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", **turn}]
        with suppress(RowError):
            return writer.last_turn(turns, [_TOOL] if "tool_calls" in turn else None)
        return Written("", "")

    prompt, plain = write(content=WORDS)
    reasoning_prompt, reasoned = write(content=WORDS, reasoning_content=_THOUGHT)
    own = _tags(reasoning_prompt, reasoned)
    grammar = Grammar((own, _THINK) if own else (_THINK,), prompt=prompt, sample=plain)

    def without_reasoning(prompt: str, target: str) -> str:
        return grammar._split(target, prompt)[1] or ""

    answers = [without_reasoning(prompt, plain), without_reasoning(reasoning_prompt, reasoned)]
    ending = answers[0].partition(WORDS)[2]
    frames = [piece for answer in answers for piece in answer.split(WORDS)]
    grammar = replace(grammar, frames=(*frames, *TAG.findall(ending), tokenizer.eos_token or ""))

    def calling(*arguments: dict[str, Any], **turn: str) -> str:
        functions = ({"name": NAME, "arguments": each} for each in arguments)
        made = [{"id": CALL_ID, "type": "function", "function": each} for each in functions]
        return without_reasoning(*write(**{"content": "", "tool_calls": made} | turn))

    beside = [{}, {"content": WORDS}, {"reasoning_content": _THOUGHT}]
    singles = [text for turn in beside if (text := calling(ARGUMENTS, **turn))]
    unended = [_strip_ending(text, ending, writer.tokens) for text in singles]
    more = (calling(ARGUMENTS, ARGUMENTS), calling(ODD_ARGUMENTS))
    if not singles or not (syntax := learn_syntax(unended, *more)):
        return grammar
    around = [piece for text in singles for piece in _outside(list(syntax.blocks(text)), text)]
    call_tags = [tag for tag in TAG.findall(unended[0]) if tag not in plain + reasoned]
    is_harmony = "<|channel|>" in call_tags or "<|channel|>" in plain
    return replace(
        grammar,
        syntaxes=(syntax, *_HARMONY) if is_harmony else (syntax,),
        call_frames=tuple(frame for piece in around for frame in piece.split(WORDS)),
        call_tags=tuple(call_tags[:1]),
    )


def _strip_ending(target: str, ending: str, tokens: list[str]) -> str:
    """Strip the template's ending, or else the stop token, which the sampler leaves out."""
    if ending and target.endswith(ending):
        return target.removesuffix(ending)
    return target.removesuffix(max(filter(target.endswith, tokens), key=len, default=""))


def _tags(prompt: str, target: str) -> Tags | None:
    if not (found := re.search(f"(.*){_THOUGHT}(.*){WORDS}", target, re.DOTALL)):
        return None
    before, after = found[1].strip(), found[2].strip()
    last_line = prompt.rstrip().rpartition("\n")[2]
    last_tag = re.search(rf"(?:{TAG.pattern})\w*$", last_line)  # such as `<|channel>thought`
    opening = before or (last_tag[0] if last_tag else last_line)
    closing = first[0] if (first := TAG.match(after)) else after
    ends_text_too = closing in target[found.end() :] or len(TAG.findall(before)) > 1
    is_channel = ends_text_too or (bool(before) and not TAG.match(before))
    return Tags(opening, closing, not is_channel) if opening and closing else None


def _outside(blocks: list[Block], text: str) -> list[str]:
    edges = [0, *(edge for block in blocks for edge in (block.start, block.end)), len(text)]
    return [text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _edges(frames: tuple[str, ...]) -> list[re.Pattern[str]]:
    parts = sorted({tuple(atoms(frame)) for frame in frames} - {()}, key=lambda p: (-len(p), p))
    either = "|".join(pattern_of(list(each)) for each in parts) or "(?!)"
    return [re.compile(rf"\A(?:{either})"), re.compile(rf"(?:{either})\Z")]


def _trimmed(text: str, edges: list[re.Pattern[str]]) -> str:
    text = text.strip()
    for edge in edges:
        while len(shorter := edge.sub("", text, count=1).strip()) < len(text):
            text = shorter
    return text


def _known_syntaxes(*samples: str) -> tuple[CallSyntax, ...]:
    """In a sample, N stands for the name, and K, V, L and W for two keys and their values."""
    words = {
        "N": NAME,
        "K": calls.KEY,
        "V": calls.VALUE,
        "L": calls.LAST_KEY,
        "W": calls.LAST_VALUE,
    }
    expanded = (re.sub(r"\b[NKVLW]\b", lambda letter: words[letter[0]], text) for text in samples)
    return tuple(filter(None, (learn_syntax([text]) for text in expanded)))


_PROPERTIES = {key: {"type": "string", "description": "x"} for key in ARGUMENTS}
_SCHEMA = {"type": "object", "properties": _PROPERTIES}
_TOOL = {"type": "function", "function": {"name": "f", "description": "x", "parameters": _SCHEMA}}

_JSON = '{"K": "V", "L": "W"}'
# gpt-oss generates its calls in another syntax than its template renders.
_HARMONY = _known_syntaxes(
    f"<|channel|>commentary to=functions.N <|constrain|>json<|message|>{_JSON}",
    f"to=functions.N<|channel|>commentary <|constrain|>json<|message|>{_JSON}",
    f"to=functions.N<|channel|>commentary json<|message|>{_JSON}",
)
_ANY_JSON = CallSyntax(
    re.compile(r"(?:<tool_call>\s*)?(?=\{)"),
    partial(json_call, names=("name",), parts=("arguments", "parameters")),
    None,
    re.compile(r"(?:\s*</tool_call>)?"),
)
COMMON = Grammar(
    tags=(
        _THINK,
        Tags("[THINK]", "[/THINK]"),
        Tags("<seed:think>", "</seed:think>"),
        Tags("<|channel>thought", "<channel|>"),
        Tags("<|channel|>analysis<|message|>", "<|end|>", may_be_open=False),
    ),
    syntaxes=(
        *_known_syntaxes(
            "<tool_call><function=N><parameter=K>V</parameter><parameter=L>W</parameter>"
            "</function></tool_call>",
            "<tool_call>N<arg_key>K</arg_key><arg_value>V</arg_value><arg_key>L</arg_key>"
            "<arg_value>W</arg_value></tool_call>",
            '<|tool_call>call:N{K:<|"|>V<|"|>,L:<|"|>W<|"|>}<tool_call|>',
            f"[TOOL_CALLS]N[ARGS]{_JSON}",
        ),
        *_HARMONY,
        _ANY_JSON,
    ),
    frames=("<|start|>assistant", "<|channel|>final<|message|>", "<|return|>", "<|call|>"),
    call_tags=("<tool_call>", "<|tool_call>"),
)
"""For an answer whose template is not known: the delimiters of the common model families."""
