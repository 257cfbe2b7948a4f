"""What a model learns from a chat, by one rule for every template.

An assistant turn's context is what the template gives for the earlier turns with the generation
prompt. Its target is all that a model would then write, through the token that it stops on. Turns
share a passage as long as each one's context starts with the last one's context and target.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...errors import UserError
from ...images.markers import MARKER
from ..shapes.turns import UNLEARNT, Message
from ..sources.records import RowError
from .adapting import Chat
from .dialect import Dialect
from .probes import ANSWER, ASK, NAME, REPLY, USER, between
from .reasoning import split_inline
from .template import Template

Span = tuple[int, int]


class Passage(NamedTuple):
    text: str
    spans: list[Span]
    """The characters that are learnt. With none given, all are."""


class TargetFinder:
    def __init__(self, template: Template, dialect: Dialect, tokens: Iterable[str]) -> None:
        """`tokens` are those that could end a turn."""
        self._template, self._dialect, self._tokens = template, dialect, tuple(tokens)
        self._style = dialect.reasoning

    def passages(self, chat: Chat) -> list[Passage]:
        """One, unless the template rewrites earlier turns. Adds to `chat.notes`."""
        whole = self._template.render(chat.messages, chat.tools)
        passages = [Passage(whole, [])]
        for number, turn in reversed(list(enumerate(chat.messages))):
            if turn["role"] != "assistant" or UNLEARNT in turn:
                continue
            context, target = self._turn(chat, number, whole)
            text = context + target
            home = next((one for one in reversed(passages) if one.text.startswith(text)), None)
            if home is None:
                passages.append(home := Passage(text, []))
            home.spans.insert(0, (len(context), len(text)))
        passages = [one for one in reversed(passages) if one.spans]
        if len(passages) > 1:
            chat.notes.add("several samples, as the template rewrites earlier turns")
        return passages

    def _turn(self, chat: Chat, number: int, whole: str) -> tuple[str, str]:
        """The context of an assistant turn, and its target."""
        style, render, tools = self._style, self._template.render, chat.tools
        history, turn = chat.messages[:number], chat.messages[number]
        inline, answer = split_inline(turn["content"])
        reasons = "reasoning_content" in turn or bool(inline and inline.strip())
        options = style.switched_on if reasons else {}
        context = render(history, tools, True, **options) if history else ""
        if reasons and style.block_of(context) == "closed":
            chat.notes.add("reasoning is left out, as the template's prompt closes its block")
            turn, whole = _without_reasoning(turn) | {"content": answer}, ""
        elif options:
            chat.notes.add(f"reasoning is learnt with the template option {style.switch} on")
        if options or not whole or number < len(chat.messages) - 1:
            whole = render([*history, turn], tools, False, **options)
        if not history:  # no template gives a prompt for no turns
            alone = self._rebuilt(render([USER], tools, True, **options), turn, chat, options)
            context = whole[: max(0, whole.rfind(alone))]
        target = whole[len(context) :]
        if not (whole.startswith(context) and self._shows_reasoning(turn, target)):
            target = self._rebuilt(context, turn, chat, options)
        self._check_context(chat, number, context, options)
        self._check_target(chat, turn, target, options)
        return context, self._through_stop(target)

    def _shows_reasoning(self, turn: Message, target: str) -> bool:
        if "reasoning_content" not in turn:
            return True
        return self._style.is_written(turn) and turn["reasoning_content"].strip() in target

    def _rebuilt(self, context: str, turn: Message, chat: Chat, options: dict[str, Any]) -> str:
        """The target where the template's text for a turn does not continue its own prompt.

        The turn is written after a made-up question, and given the reasoning block that fits.
        """
        style, render = self._style, self._template.render
        thought = "" if style.is_written(turn) else turn.get("reasoning_content", "").strip("\n")
        turn = _without_reasoning(turn) if thought else turn
        prompt = between(render([USER], chat.tools, True, **options), ASK)
        text = between(render([USER, turn], chat.tools, False, **options), ASK)
        block = style.block_of(context)
        if not thought and text.startswith(prompt) and style.block_of(prompt) == block:
            return text[len(prompt) :]
        before_answer = between(render([USER, REPLY], chat.tools, False, **options), ASK, ANSWER)
        openers = style.without_block(prompt), style.without_block(before_answer)
        _refuse_unknown_ending(*openers)
        if (opener := next(filter(text.startswith, openers), None)) is None:
            raise RowError("the chat template opens a turn otherwise than its generation prompt")
        text = text[len(opener) :]
        if empty := style.empty_block.match(text):
            text = text[empty.end() :]
        if thought:
            chat.notes.add("reasoning written into the answer")
            text = f"{style.opening}\n{thought}\n{style.closing}{style.gap}{text}"
        if block != "open":
            return text
        if not text.lstrip().startswith(style.opening):
            chat.notes.add("an answer without reasoning closes the block that the template opens")
            return f"{style.closing}{style.gap}{text}"
        text = text.lstrip().removeprefix(style.opening)
        return text.lstrip() if context[-1].isspace() else text

    def _through_stop(self, target: str) -> str:
        ended = target.removesuffix(self._dialect.trailer).rstrip()
        return ended if ended.endswith(self._tokens) else ended + (self._dialect.stop or "")

    def _check_context(
        self, chat: Chat, number: int, context: str, options: dict[str, Any]
    ) -> None:
        """The turns that this one answers must be in its context."""
        history = chat.messages[:number]
        for at, turn in reversed(list(enumerate(history))):
            role = turn["role"]
            if role == "assistant":
                return
            if turn.get("name", "") not in context:
                chat.notes.add(f"the template drops the name of a {role} turn")
            if all(text.strip() in context for text in MARKER.split(turn["content"])[::2]):
                continue
            marked = [*history[:at], _marked(turn), *history[at + 1 :]]
            if NAME not in self._template.render(marked, chat.tools, True, **options):
                raise RowError(f"the chat template drops the text of a {role} turn")
            chat.notes.add(f"the template changes the text of a {role} turn")

    def _check_target(
        self, chat: Chat, turn: Message, target: str, options: dict[str, Any]
    ) -> None:
        calls = Counter(call["function"]["name"] for call in turn.get("tool_calls", ()))
        if any(target.count(name) < count for name, count in calls.items()):
            raise RowError("the chat template drops a tool call")
        inline, answer = split_inline(turn["content"])
        if answer.strip() in target and (inline or "").strip() in target:
            return
        if NAME in self._template.render([USER, _marked(turn)], chat.tools, False, **options):
            chat.notes.add("the template changes the text of a model turn")
        elif calls:
            chat.notes.add("the template leaves out the words beside a tool call")
        else:
            raise RowError("the chat template drops the text of a model turn")


def _refuse_unknown_ending(prompt: str, before_answer: str) -> None:
    """A prompt that goes beyond an answer's opening has begun something that must be finished."""
    if not before_answer.startswith(prompt.rstrip()):
        raise UserError(
            f"The chat template's generation prompt ends in {prompt[-60:]!r}, and an answer "
            f"follows {before_answer[-60:]!r}, so what a model should write after the prompt is "
            "unknown. Use a Jinja file in which the two agree, or set data.template: chatml."
        )


def _without_reasoning(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != "reasoning_content"}


def _marked(turn: Message) -> Message:
    """With a word that shows whether the template writes the turn's text at all."""
    return turn | {"content": turn["content"] + NAME}
