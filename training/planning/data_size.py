"""The estimated size of a run's data, before it is prepared."""

import math
from dataclasses import dataclass

from ..data.splits.sizes import DEFAULT_SHARE, MAX_CHATS, default_rows
from ..data.store import LearnFrom
from ..settings.data import DataSettings


@dataclass(frozen=True)
class DataSize:
    samples: int  # in one epoch: chats, pairs, or blocks of text
    tokens: int
    validation_tokens: float
    origin: str  # a sentence on how this is known
    learn_from: LearnFrom = "answers"
    max_length: int | None = None  # what a `data.max_length` that is not given will grow to
    labels: int = 0  # a classifier's
    has_images: bool = False
    trains_an_assistant: bool = False  # a chat model, on answers of no narrow form

    @classmethod
    def of_rows(
        cls,
        data: DataSettings,
        rows: float,
        row_tokens: float,
        is_text: bool,
        origin: str,
        learn_from: LearnFrom | None = None,
        row_samples: float = 1,
        labels: int = 0,
    ) -> "DataSize":
        """What is left of `rows` after the limits, truncation and the held-out splits.

        A row gives `row_samples` samples on average. A pair is one, with both sides' tokens.
        """
        learn_from = learn_from or data.learn_from or "answers"
        longest = data.max_length * (2 if learn_from == "pairs" else row_samples)
        length = row_tokens if is_text else min(row_tokens, longest)
        rows = min(rows, data.limit.rows or rows)
        validation, test = (
            _held_out(split, getattr(data, f"{split}_size"), rows, is_text, labels)
            for split in ("validation", "test")
        )
        tokens = min((rows - validation - test) * length, data.limit.tokens or math.inf)
        samples = max(1, round(tokens / (data.max_length if is_text else length / row_samples)))
        tokens = max(samples, round(tokens))
        return cls(samples, tokens, validation * length, origin, learn_from, labels=labels)


def _held_out(split: str, size: float | None, rows: float, is_text: bool, labels: int) -> float:
    if size is None and is_text:
        return min(DEFAULT_SHARE * rows, MAX_CHATS)
    if size is None:
        return max(default_rows(split, rows), min(labels, rows / 4))
    return size * rows if size < 1 else min(size, rows / 3)
