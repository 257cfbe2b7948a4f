"""The Go template with which Ollama builds training's prompts, or the reason why none can."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from jinja2 import Environment

from ...data.shapes.turns import Message
from ...data.sources.records import RowError
from ...data.templates import probes
from ...data.templates.template import without_adapter
from ...data.templates.writer import Writer
from ...errors import FourneeError, UserError
from ..exchanges import Exchange, Tools, answers_with, text_fault
from ..exporter import ExportSource
from .layout import ChatLayout, learn_layout, made_up_chat
from .requests import PARAMETER_FIELDS, PROPERTY_FIELDS, KeyOrder

# Chats that any client may send, whatever the data holds, in the notation of `made_up_chat`.
_CHATS = ("U", "S U A U A U", "U A U A U", "U RA U RA U", "A U A U", "U A S U A U")
_TOOL_CHATS = ("U", "S U A U", "U C T", "S U AC T C T A U RCC T T", "U RC T RA U C T")
_TAG = re.compile(r'[^"{}\s]+(\s[^"{}\s]+)*')  # which can stand in a Modelfile as it is


class NoModelfile(FourneeError):
    """Ollama cannot be made to serve the model as it was trained. The message says why."""


def go_template(source: ExportSource) -> str:
    """Raises NoModelfile unless it writes all of `source.exchanges` as training did.

    It offers tools only if it can write them, so that Ollama refuses them otherwise.
    """
    writer = Writer(source.tokenizer)
    call_tag, thinking_tags = _call_tag(writer), _thinking_tags(source, writer)
    comparison = _Comparison(source, KeyOrder.of(source.exchanges), bool(thinking_tags))
    layout = learn_layout(comparison.trained, call_tag is not None, bool(thinking_tags))
    fault = "it has a notation of its own for them"
    if not layout.listing or (fault := comparison.made_up_fault(layout, _TOOL_CHATS, probes.TOOLS)):
        if any(exchange.tools for exchange in source.exchanges):
            raise NoModelfile(f"a Go template cannot write this chat template's tools: {fault}")
        layout, call_tag = learn_layout(comparison.trained, False, bool(thinking_tags)), None
    if fault := comparison.made_up_fault(layout, _CHATS, None):
        raise NoModelfile(f"the chat template writes a turn by its place in the chat: {fault}")
    comparison.refuse_unlike_data(layout)
    return _written(layout, comparison.order, call_tag, thinking_tags)


@dataclass(frozen=True)
class _Comparison:
    """Compares what the Go template would write with what the chat template does."""

    source: ExportSource
    order: KeyOrder
    has_thinking: bool

    def trained(self, messages: list[Message], tools: Tools, thinks: bool) -> str | None:
        options = {} if thinks else {"enable_thinking": False, "thinking": False}
        try:
            return self.source.text_of(messages, tools, **options)
        except Exception:  # a template is a program, and refuses a chat with any error
            return None

    def made_up_fault(self, layout: ChatLayout, chats: tuple[str, ...], tools: Tools) -> str | None:
        """A chat that the layout has no place for is an error in Ollama, and not a wrong prompt."""
        for turns, thinks in product(chats, {True, not self.has_thinking}):
            messages = made_up_chat(turns, "turn{}", "other0002")
            exchange, trained = Exchange(messages, tools, []), self.trained(messages, tools, thinks)
            served = layout.render(self.order.messages(messages), tools, thinks)
            if served is None and turns in chats[:3] and trained:
                return f"it has no fixed place for the turns of {exchange.label}"
            if served and trained and (fault := text_fault(exchange, served, trained)):
                return fault
        return None

    def refuse_unlike_data(self, layout: ChatLayout) -> None:
        for exchange in self.source.exchanges:
            messages, tools = exchange.messages, exchange.tools
            received = self.order.messages(messages), self.order.tools(tools)
            trained, served = self.source.text_of(messages, tools), layout.render(*received, True)
            if served is None:
                raise NoModelfile(f"a Go template has no place for a turn of {exchange.label}")
            if not (fault := text_fault(exchange, served, trained)):
                continue
            if len(received[0]) < len(messages):
                raise NoModelfile(f"Ollama joins consecutive turns of one role: {fault}")
            if self.trained(messages, received[1], True) != trained:
                raise NoModelfile(f"Ollama drops or reorders keys of a tool's schema: {fault}")
            raise NoModelfile(f"Ollama would build another prompt: {fault}")


def _call_tag(writer: Writer) -> str | None:
    """What Ollama's parser looks for. It is empty for a bare JSON object."""
    with suppress(RowError, UserError):
        target = writer.last_turn([probes.USER, probes.calling({})], probes.TOOLS).target
        call = target.rpartition(writer.dialect.reasoning.closing)[2]
        tag = call.partition(probes.NAME)[0].partition("{")[0].strip()
        return tag if not tag or _TAG.fullmatch(tag) else None
    return None


def _thinking_tags(source: ExportSource, writer: Writer) -> tuple[str, str] | None:
    """None for a model that does not reason by default. Ollama then refuses `think`."""
    style = writer.dialect.reasoning
    is_native = style.closing in without_adapter(source.tokenizer.get_chat_template())
    is_taught = answers_with("reasoning_content", source.exchanges)
    if not (is_native or is_taught) or style.block_of(source.text_of([probes.USER])) == "closed":
        return None
    if not (_TAG.fullmatch(style.opening) and _TAG.fullmatch(style.closing)):
        raise NoModelfile("a Modelfile cannot hold the chat template's reasoning tags")
    return style.opening, style.closing


def _written(
    layout: ChatLayout, order: KeyOrder, call_tag: str | None, tags: tuple[str, str] | None
) -> str:
    environment = Environment("<%", "%>", "<<", ">>", "<#", "#>", trim_blocks=True)
    environment.filters["go"] = _go_string
    template = Path(__file__).with_name("template.go.jinja").read_text("utf-8")
    text = environment.from_string(template).render(
        layout=layout,
        gaps=_grouped_gaps(layout),
        filters=list(dict.fromkeys(layout.filters.values())),
        assistant_may_open=any(gap[2:] == ("start", "earlier answer") for gap in layout.gaps),
        order=order,
        parameter_fields=PARAMETER_FIELDS,
        property_fields=PROPERTY_FIELDS,
        call_tag=call_tag,
        thinking_tags=tags,
    )
    return text.strip()


def _grouped_gaps(layout: ChatLayout) -> dict[tuple[bool, str], list[str]]:
    """The keys that give each text. A key starts with the request's mode where that matters."""
    by_pair: dict[str, dict[str, str]] = defaultdict(dict)
    for gap, text in layout.gaps.items():
        mode = ("T" if gap.has_tools else "-") + ("-" if gap.thinks else "N")
        by_pair[f"{gap.before}>{gap.after}"][mode] = text
    grouped = defaultdict(list)
    for pair, texts in by_pair.items():
        if len(distinct := set(texts.values())) == 1:
            grouped[False, distinct.pop()].append(pair)
        else:
            for mode, text in texts.items():
                grouped[True, text].append(mode + pair)
    return grouped


def _go_string(text: str) -> str:
    """So that neither the template nor the Modelfile acts on anything in `text`."""
    known = {"\n": r"\n", "\t": r"\t", "\r": r"\r", '"': r"\"", "\\": r"\\"}
    escaped = (known.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(escaped)}"'
