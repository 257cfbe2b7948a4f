"""What becomes of a row that is longer than `data.max_length`."""

from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..settings.data import DataSettings
from .cleaning import IDENTICAL_PAIR
from .encoding import Encoded
from .store import Kind, Sample, StoredRow


class Fate(NamedTuple):
    """A row is kept, or has the reason why not."""

    kept: StoredRow | None
    dropped: str = ""
    is_truncated: bool = False


def fate_of(encoded: Encoded, settings: DataSettings, kind: Kind) -> Fate:
    row, samples, _ = encoded
    most, longest = settings.max_length, max(len(sample.ids) for sample in samples)
    if row.is_prompt:  # it is never cut, and its own answer is only for comparison
        ids, mask = samples[0]
        if np.count_nonzero(~mask) >= most:
            return _too_long(encoded, settings, "no room for an answer within data.max_length")
        return Fate(StoredRow([Sample(ids[:most], mask[:most])], [True], row))
    is_long = kind == "chat" and longest > most
    if is_long and settings.too_long != "truncate":
        return _too_long(encoded, settings, "longer than data.max_length")
    if is_long:
        samples = [Sample(ids[:most], mask[:most]) for ids, mask in samples if mask[1:most].any()]
    if len(samples) < (2 if row.rejected else 1):
        return Fate(None, "no answer within data.max_length")
    if row.rejected and np.array_equal(samples[0].ids, samples[1].ids):
        return Fate(None, IDENTICAL_PAIR + " within data.max_length" * is_long)
    labels = [True, False] if row.rejected else [row.label is not False] * len(samples)
    return Fate(StoredRow(samples, labels), is_truncated=is_long)


def _too_long(encoded: Encoded, settings: DataSettings, reason: str) -> Fate:
    if settings.too_long == "stop":
        longest = max(len(sample.ids) for sample in encoded.samples)
        raise UserError(
            f"{encoded.row.where}: {longest:,} tokens, and data.max_length is "
            f"{settings.max_length:,}. Raise it, or set data.too_long to truncate or drop."
        )
    return Fate(None, reason)
