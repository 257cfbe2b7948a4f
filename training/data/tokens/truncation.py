"""The maximum length of a sample, and the truncation or dropping of longer rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ...sample import Sample
from ...settings.data import USUAL_LENGTH, DataSettings
from ..shapes.cleaning import IDENTICAL_PAIR
from ..store import Kind, StoredRow
from .encoding import Encoded

UNKNOWN_CONTEXT = 32_768
"""The most that the default length becomes, for a new model or one that states no context."""
_ANSWER_TOKENS = 1024  # tokens that the default leaves after the longest prompt


class TruncationResult(NamedTuple):
    """A row is kept, or has the reason why not."""

    kept: StoredRow | None
    dropped: str = ""
    is_truncated: bool = False


def within_context(settings: DataSettings, kind: Kind, context: int | None) -> DataSettings:
    """`settings` with the length to truncate at. `context` is the model's, if it is known."""
    if not settings.length_follows_data:
        return settings
    max_length = context or UNKNOWN_CONTEXT
    return settings.with_max_length(max_length if kind == "chat" else min(max_length, USUAL_LENGTH))


@dataclass
class LengthStats:
    """The lengths of the rows so far. `settings` are always those that `within_context` gives."""

    rows: int = 0
    cut: int = 0
    """Rows whose answers lose their end, or all of it."""
    longest: int = 0
    longest_kept: int = 0

    def add(self, encoded: Encoded, result: TruncationResult, settings: DataSettings) -> None:
        row, samples, _ = encoded
        if not row.messages:
            return
        if row.is_prompt:
            needed = np.count_nonzero(~samples[0].mask) + _ANSWER_TOKENS
            is_cut = result.kept is None
        else:
            needed = max(len(sample.ids) for sample in samples)
            is_cut = any(mask[settings.max_length :].any() for _, mask in samples)
        self.rows, self.cut = self.rows + 1, self.cut + is_cut
        self.longest = max(self.longest, int(needed))
        self.longest_kept = max(self.longest_kept, int(needed) if result.kept else 0)

    def max_length(self, settings: DataSettings) -> int:
        """The length that is trained with."""
        if not settings.length_follows_data:
            return settings.max_length
        return min(settings.max_length, max(USUAL_LENGTH, self.longest_kept))

    def refuse_cutting_most(
        self, settings: DataSettings, context: int | None, overhead: int
    ) -> None:
        """Answers with no end teach a model never to stop. A `too_long` that is given stands."""
        if 2 * self.cut <= self.rows or "too_long" in settings.model_fields_set:
            return
        max_length = settings.max_length
        limit = f"data.max_length is {max_length}"
        if settings.length_follows_data:
            subject = "The model takes" if context else "The default length is"
            limit = f"{subject} {max_length} tokens at most"
        if not context or self.longest <= context:
            advice = f"Set data.max_length: {self.longest}, which fits them all"
        elif max_length < context:
            advice = f"Set data.max_length: {context}, which is all that the model takes"
        else:
            advice = "Choose a model with a longer context, or shorten the rows"
            advice += ", or set data.too_long: drop to leave those out" * (self.cut < self.rows)
        raise UserError(
            f"{limit}, and the chat template alone takes {overhead}. That would cut the answers of "
            f"{self.cut:,} of {self.rows:,} rows, of which the longest needs {self.longest} "
            f"tokens. {advice}."
        )


def truncate(encoded: Encoded, settings: DataSettings, kind: Kind) -> TruncationResult:
    row, samples, _ = encoded
    max_length, longest = settings.max_length, max(len(sample.ids) for sample in samples)
    if row.is_prompt:  # it is never cut, and its own answer is only for comparison
        ids, mask = samples[0]
        if np.count_nonzero(~mask) >= max_length:
            return _too_long(encoded, settings, "no room for an answer within data.max_length")
        return TruncationResult(
            StoredRow([Sample(ids[:max_length], mask[:max_length])], [True], row)
        )
    is_long = kind == "chat" and longest > max_length
    if is_long and settings.too_long != "truncate":
        return _too_long(encoded, settings, "longer than data.max_length")
    if is_long:
        samples = [
            Sample(ids[:max_length], mask[:max_length])
            for ids, mask in samples
            if mask[1:max_length].any()
        ]
        samples = list(map(_through_last_target, samples)) if row.images else samples
    if len(samples) < (2 if row.rejected else 1):
        return TruncationResult(None, "no answer within data.max_length")
    if row.rejected and np.array_equal(samples[0].ids, samples[1].ids):
        return TruncationResult(None, IDENTICAL_PAIR + " within data.max_length" * is_long)
    labels = [True, False] if row.rejected else [row.label is not False] * len(samples)
    return TruncationResult(StoredRow(samples, labels), is_truncated=is_long)


def _through_last_target(sample: Sample) -> Sample:
    """What follows it may be a part of an image."""
    end = int(np.flatnonzero(sample.mask)[-1]) + 1
    return Sample(sample.ids[:end], sample.mask[:end])


def _too_long(encoded: Encoded, settings: DataSettings, reason: str) -> TruncationResult:
    if settings.too_long == "stop":
        longest = max(len(sample.ids) for sample in encoded.samples)
        limit = "the model takes" if settings.length_follows_data else "data.max_length is"
        advice = "Shorten the row" if settings.length_follows_data else "Raise it"
        raise UserError(
            f"{encoded.row.where}: {longest:,} tokens, and {limit} {settings.max_length:,}. "
            f"{advice}, or set data.too_long: drop."
        )
    return TruncationResult(None, reason)
