"""A conversation with a model, one streamed answer at a time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformers import TextStreamer

from ..data.store import Kind
from .cases import Prompt
from .sampling import context_length, generate

log = logging.getLogger(__name__)


@dataclass
class Conversation:
    """A chat model sees the earlier turns. A plain-text model goes on from each line alone."""

    model: Any
    tokenizer: Any
    encode: Callable[[Prompt], list[int]]
    kind: Kind
    max_new_tokens: int
    temperature: float
    seed: int
    turns: list[dict[str, Any]] = field(default_factory=list)

    def say(self, line: str, show: Callable[[str], None]) -> None:
        """Pass the answer to `show` piece by piece. An interrupted exchange is not remembered."""
        turns = self._fitting([*self.turns, {"role": "user", "content": line}])
        prompt = self.encode(turns if self.kind == "chat" else line)
        self.seed += 1
        how = (self.max_new_tokens, self.temperature, self.seed)
        streamer = _Streamer(self.tokenizer, show)
        (answer,) = generate(self.model, self.tokenizer, [prompt], *how, streamer=streamer)
        if self.kind == "chat":
            self.turns = [*turns, {"role": "assistant", "content": answer.text}]

    def _fitting(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        limit = context_length(self.model)
        room = limit - min(self.max_new_tokens, limit // 2) if limit else None
        while room and len(turns) > 1 and len(self.encode(turns)) > room:
            log.info("The model's context is full, so it forgets the oldest exchange.")
            turns = turns[2:]
        return turns


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.show, self.stop = show, tokenizer.eos_token

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text.replace(self.stop, ""))
