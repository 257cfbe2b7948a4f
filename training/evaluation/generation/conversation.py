"""A conversation with a model, one streamed answer at a time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformers import TextStreamer

from ...data.store import Kind
from ...images.markers import marker
from ...sampling.sampler import context_length, generate
from ...scoring.reader import read_response, reader_of
from ...scoring.response import Response
from .cases import Prompt

log = logging.getLogger(__name__)

Show = Callable[[str], None]


@dataclass
class Conversation:
    """A chat model sees the earlier turns. A plain-text model continues each line by itself."""

    model: Any
    tokenizer: Any
    encode: Callable[[Prompt], list[int]]
    kind: Kind
    max_new_tokens: int
    temperature: float
    seed: int
    turns: list[dict[str, Any]] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    """The keys of those that the next line is about."""

    def say(self, line: str, show: Show, show_reasoning: Show = lambda piece: None) -> None:
        """Stream the answer. An interrupted exchange is left out of the history."""
        line, self.images = "".join(map(marker, self.images)) + line, []
        turns = self._fitting([*self.turns, {"role": "user", "content": line}])
        prompt = self.encode(turns if self.kind == "chat" else line)
        self.seed += 1
        how = (self.max_new_tokens, self.temperature, self.seed)
        parts = _ResponseStream(self.tokenizer, prompt, show, show_reasoning)
        streamer = _Streamer(self.tokenizer, parts.add if self.kind == "chat" else show)
        (answer,) = generate(self.model, self.tokenizer, [prompt], *how, streamer=streamer)
        if self.kind == "chat":
            response = parts.end(answer.text)
            if response.is_answer:
                self.turns = [*turns, response.as_message()]
            else:
                log.warning("The answer ends within its reasoning. Raise --max-new-tokens.")

    def _fitting(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        limit = context_length(self.model)
        room = limit - min(self.max_new_tokens, limit // 2) if limit else None
        while room and len(turns) > 1 and len(self.encode(turns)) > room:
            log.info("The model's context is full, so it forgets the oldest exchange.")
            turns = turns[2:]
        return turns


class _ResponseStream:
    """Shows an answer's reasoning and its body apart as they grow, without the template's marks."""

    def __init__(self, tokenizer: Any, prompt: list[int], show: Show, show_reasoning: Show) -> None:
        self._tokenizer, self._prompt, self._shows = tokenizer, prompt, (show_reasoning, show)
        self._written, self._shown = "", ["", ""]

    def add(self, piece: str) -> None:
        self._written += piece
        if not reader_of(self._tokenizer).grammar.ends_within_a_mark(self._written):
            self._show(read_response(self._written, self._tokenizer, self._prompt), False)

    def end(self, answer: str) -> Response:
        response = read_response(answer, self._tokenizer, self._prompt)
        self._show(response, True)
        return response

    def _show(self, response: Response, is_last: bool) -> None:
        for index, part in enumerate((response.reasoning, response.body)):
            shown = self._shown[index]
            if part.startswith(shown):
                piece = part[len(shown) :]
            else:  # what looked like the answer has turned out to be reasoning
                piece = f"\n{part}" if is_last and not shown.startswith(part) else ""
            if piece:
                self._shows[index](piece)
                self._shown[index] = part


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Show) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.show, self.stop = show, tokenizer.eos_token

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text.replace(self.stop, ""))
