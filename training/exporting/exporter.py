"""What a format must offer: a way to write its files, and the engine that serves them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..data.store import Kind
from ..evaluation.generation.cases import Case, Prompt
from ..records import Answer


@dataclass(frozen=True)
class Source:
    """The model to export."""

    folder: Path
    """A whole transformers model, and not an adapter. Before training it has no weights."""
    tokenizer: Any
    kind: Kind
    opening: int | None
    """The token that an engine has to put before each prompt, so that it is as in training."""

    @classmethod
    def of(cls, folder: Path, tokenizer: Any, kind: Kind, prompt: list[int]) -> "Source":
        """`prompt` is any, as training writes it. A chat's template writes its own first token,
        but engines leave that to the tokenizer if it is one that adds it."""
        added = kind == "text" or tokenizer.encode("a")[0] == prompt[0] == tokenizer.bos_token_id
        return cls(folder, tokenizer, kind, prompt[0] if added else None)

    def text_of(self, turns: list[dict[str, str]]) -> str:
        """A chat that awaits its answer, without the token that the engine adds."""
        text = self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        if self.opening is None:
            return text
        return text.removeprefix(self.tokenizer.convert_ids_to_tokens(self.opening))


class Server(Protocol):
    """One file, running in its engine with the defaults that its users will get."""

    @property
    def stop_token(self) -> str: ...

    @property
    def tokens_per_second(self) -> float | None:
        """Over the answers so far."""

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """By the file's own template and tokenizer."""
        ...

    def loss(self, context: list[int], token: int) -> float:
        """The nats of `token`, which holds whole characters, after `context`."""
        ...

    def answer(self, case: Case, tokens: int, temperature: float, seed: int) -> Answer: ...


class Exporter(Protocol):
    """`formats.py` chooses them by the settings."""

    @property
    def engine(self) -> str:
        """The name of the program that serves its files."""
        ...

    def refuse_unfit(self, source: Source, question: str, ids: list[int]) -> None:
        """Before training, raise UserError if `write` would lack a tool or not know the model, or
        if the engine would not turn `question` into `ids`, as training does."""

    def write(self, source: Source, folder: Path) -> dict[str, Path]:
        """Returns the files by their variant, such as a quantization."""
        ...

    def faults(self, file: Path, source: Source) -> Iterable[str]:
        """Where what `file` says of itself differs from `source`."""
        ...

    def serving(self, file: Path, kind: Kind, context: int) -> AbstractContextManager[Server]: ...
