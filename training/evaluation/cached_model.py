"""A model whose results are cached on disk, and which is loaded only for one that is missing."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..disk.cache_file import read_cached, write_cached
from ..disk.digests import digest_of
from ..display.progress import Progress
from ..records import Answer
from ..sampling.batch_size import default_batch_size
from ..sampling.sampler import answer_requests, requests_for

T = TypeVar("T")

_FORMAT = 1  # raise it when a cached result changes its meaning
_CHUNK = 128  # answers that are seeded and saved together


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
        path = self._path(question)
        if (result := read_cached(path, kind)) is None:
            write_cached(path, kind, result := work())
        return result

    def has(self, question: object) -> bool:
        return self._path(question).is_file()

    def answers(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        temperature: float = 0,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> list[Answer]:
        """Each chunk is cached by itself, so the batch size changes no key and no seed."""
        chunks = {start: prompts[start:][:_CHUNK] for start in range(0, len(prompts), _CHUNK)}
        paths = {
            start: self._path(["answers", chunk, max_new_tokens, temperature, seed + start])
            for start, chunk in chunks.items()
        }
        found = {start: read_cached(path, list[Answer]) or [] for start, path in paths.items()}
        if missing := [start for start in chunks if not found[start]]:
            sampler = self.model, self.tokenizer
            rows = batch_size or default_batch_size(self.model.device)
            together = math.ceil(2 * rows / _CHUNK)  # enough to refill the batch as answers end
            done = sum(map(len, found.values()))
            with Progress(self.label, len(prompts), "answers", done) as progress:
                for first in range(0, len(missing), together):
                    starts = missing[first : first + together]
                    requests = [
                        request
                        for start in starts
                        for request in requests_for(
                            *sampler, chunks[start], max_new_tokens, seed + start
                        )
                    ]
                    new = iter(
                        answer_requests(*sampler, requests, temperature, rows, progress.advance)
                    )
                    for start in starts:
                        found[start] = list(islice(new, len(chunks[start])))
                        write_cached(paths[start], list[Answer], found[start])
        return list(chain(*found.values()))

    def _path(self, question: object) -> Path:
        return self.folder / f"{digest_of([_FORMAT, question], 32)}.json"
