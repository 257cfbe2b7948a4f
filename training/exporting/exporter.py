"""What a format must offer: a way to write its files, and the engine that serves them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..data.shapes.turns import Message
from ..data.store import Kind
from ..records import Answer
from ..scoring.calls import as_arguments
from ..scoring.response import Response, ToolCall, spell
from .exchanges import Exchange, Tools


@dataclass(frozen=True)
class ExportSource:
    """The model to export, and what its files are compared with."""

    folder: Path
    """A whole transformers model, and not an adapter. Before training it has no weights."""
    tokenizer: Any
    kind: Kind
    exchanges: list[Exchange]
    temperature: float
    """That of the generation tests, which becomes each server's default."""

    @property
    def opening(self) -> int | None:
        """The token that an engine has to put before each prompt. A chat's template writes its own
        first token, but engines leave that to the tokenizer if it is one that adds it."""
        first, tokenizer = self.exchanges[0].ids[0], self.tokenizer
        is_added = tokenizer.encode("a")[0] == first == tokenizer.bos_token_id
        return first if self.kind == "text" or is_added else None

    def text_of(self, messages: list[Message], tools: Tools = None, **options: Any) -> str:
        """A chat that awaits its answer, without the token that the engine adds."""
        text = self.tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=True, **options
        )
        if (opening := self.opening) is None:
            return text
        return text.removeprefix(self.tokenizer.convert_ids_to_tokens(opening))


class ChatServer(Protocol):
    """An engine's chat API, with the defaults that its users will get."""

    def prompt_text(self, exchange: Exchange) -> str: ...

    def reply(self, exchange: Exchange, tokens: int, seed: int) -> tuple[Response, bool]:
        """The answer as the engine parses it, and whether it stopped."""
        ...


class Server(Protocol):
    """One file, running in its engine with the defaults that its users will get."""

    @property
    def stop_token(self) -> str: ...

    @property
    def tokens_per_second(self) -> float | None:
        """Over the answers so far."""

    def prompt_ids(self, exchange: Exchange) -> list[int]:
        """By the file's own template and tokenizer."""
        ...

    def loss(self, context: list[int], token: int) -> float:
        """The nats of `token`, which holds whole characters, after `context`."""
        ...

    def answer(self, exchange: Exchange, tokens: int, seed: int) -> Answer:
        """All that the model writes, unparsed."""
        ...

    def reply(self, exchange: Exchange, tokens: int, seed: int) -> tuple[Response, bool]: ...


class Exporter(Protocol):
    """`formats.py` chooses them by the settings."""

    @property
    def engine(self) -> str:
        """The name of the program that serves its files."""
        ...

    def refuse_unfit(self, source: ExportSource) -> None:
        """Before training, raise UserError if `write` would lack a tool or not know the model, or
        if the engine would build other prompts than training does, or not parse the answers."""

    def write(self, source: ExportSource, folder: Path) -> dict[str, Path]:
        """Returns the files by their variant, such as a quantization."""
        ...

    def faults(self, file: Path, source: ExportSource) -> Iterable[str]:
        """Where what `file` says of itself differs from `source`."""
        ...

    def serving(
        self, file: Path, source: ExportSource, context: int
    ) -> AbstractContextManager[Server]: ...


def parsed_message(message: dict[str, Any]) -> Response:
    """An assistant's message, from OpenAI's API or from Ollama's."""
    functions = (call["function"] for call in message.get("tool_calls") or [])
    calls = [ToolCall(name=f["name"], arguments=as_arguments(f["arguments"])) for f in functions]
    text = (message.get("content") or "").strip()
    reasoning = (message.get("reasoning_content") or message.get("thinking") or "").strip()
    body = spell(text, [call.function for call in calls])
    raw = "\n\n".join(filter(None, [reasoning, body]))
    return Response(raw=raw, reasoning=reasoning, body=body, text=text, tool_calls=calls)
