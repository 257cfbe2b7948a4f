"""Lays samples end to end in one row, with the prefix that they share written once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.store import Sample

_SHORTEST_SHARED_PREFIX = 8  # below this, gathering it for attention costs more than it saves


class Boundaries(NamedTuple):
    """Where each sample lies for attention, which sees every sample whole, prefix included."""

    starts: np.ndarray  # [samples + 1], which stay on the host
    offsets: Tensor  # the same in int32, as flash attention takes them
    longest: int
    spread: Tensor | None  # row positions that spell out every sample; None with no shared prefix
    gather: Tensor | None  # the way back from the spread-out samples to the row

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)


class Pack(NamedTuple):
    ids: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens]
    boundaries: Boundaries
    predictors: Tensor  # [targets]: the row position that predicts each target
    targets: Tensor  # [targets]


def pack(samples: list[Sample], share_prefix: bool) -> Pack:
    predictors = [np.flatnonzero(sample.mask[1:]) for sample in samples]
    # Nothing after the last predictor can change the loss.
    inputs = [
        sample.ids[: places[-1] + 1 if len(places) else 1]
        for sample, places in zip(samples, predictors, strict=True)
    ]
    shared = _shared_length(inputs) if share_prefix else 0

    lengths = np.array([len(ids) for ids in inputs])
    row_starts = shared + np.cumsum([0, *(lengths - shared)])
    in_row = [
        np.concatenate([np.arange(shared), np.arange(start, start + length - shared)])
        for start, length in zip(row_starts, lengths, strict=False)
    ]
    spread = np.concatenate(in_row)
    gather = np.unique(spread, return_index=True)[1] if shared else spread
    starts = np.cumsum([0, *lengths])
    boundaries = Boundaries(
        starts,
        offsets=torch.tensor(starts, dtype=torch.int32),
        longest=int(lengths.max()),
        spread=_longs(spread) if shared else None,
        gather=_longs(gather) if shared else None,
    )
    return Pack(
        ids=_longs(np.concatenate(inputs)[gather])[None],
        positions=_longs(np.concatenate([np.arange(n) for n in lengths])[gather])[None],
        boundaries=boundaries,
        predictors=_longs(np.concatenate([r[p] for r, p in zip(in_row, predictors, strict=True)])),
        targets=_longs(np.concatenate([sample.ids[1:][sample.mask[1:]] for sample in samples])),
    )


def _shared_length(inputs: list[np.ndarray]) -> int:
    if len(inputs) == 1:
        return 0
    shortest = min(len(ids) for ids in inputs)
    heads = np.stack([ids[:shortest] for ids in inputs])
    differs = (heads != heads[0]).any(axis=0)
    shared = int(differs.argmax()) if differs.any() else shortest
    return shared if shared >= _SHORTEST_SHARED_PREFIX else 0


def _longs(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int64))
