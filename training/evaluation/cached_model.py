"""A model whose results are kept on disk, and which is loaded only for one that is missing."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..disk.cache_file import read_cached, write_cached
from ..disk.digests import digest_of
from ..display.progress import Progress
from ..records import Answer
from ..sampling.sampler import generate

T = TypeVar("T")

BATCH_SIZE = 64
_FORMAT = 1  # raise it when a kept result changes its meaning
_CHUNK = 128  # answers that are saved together, and so the most that a kill can lose


@dataclass
class CachedModel:
    label: str
    load: Callable[[], Any]
    tokenizer: Any
    encode: Callable[..., list[int]]
    """The ids of a prompt, given `tools=` if it has any."""
    folder: Path
    """Named after all that decides the model's output."""

    @cached_property
    def model(self) -> Any:
        return self.load()

    def unload(self) -> None:
        """Make room for another model."""
        if vars(self).pop("model", None) is not None:
            gc.collect()  # a model holds cycles
            torch.cuda.empty_cache()

    def cached(self, kind: type[T], question: object, work: Callable[[], T]) -> T:
        """What `work` gives. `question` holds all that decides it, apart from the model."""
        path = self.folder / f"{digest_of([_FORMAT, question], 32)}.json"
        if (result := read_cached(path, kind)) is None:
            write_cached(path, kind, result := work())
        return result

    def answers(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        temperature: float = 0,
        seed: int = 0,
        batch_size: int = BATCH_SIZE,
    ) -> list[Answer]:
        @cache
        def progress() -> Progress:
            """Begun by the first answer that has to be written, once the model is loaded."""
            return shown.enter_context(Progress(self.label, len(prompts), "answers", len(answers)))

        def write(*how: Any) -> list[Answer]:
            model, advance = self.model, progress().advance
            advance(len(answers) - progress().done)
            return generate(model, self.tokenizer, *how, batch_size=batch_size, on_batch=advance)

        answers: list[Answer] = []
        with ExitStack() as shown:
            for start in range(0, len(prompts), _CHUNK):
                how = (prompts[start:][:_CHUNK], max_new_tokens, temperature, seed + start)
                answers += self.cached(list[Answer], ["answers", *how], partial(write, *how))
        return answers
