"""Lays samples out in one row as a tree of prefixes: a shared prefix is computed once.

Each sample adds to the row only what follows its longest overlap with an earlier one. Those tokens
are its queries, and its keys are the whole sample, so attention needs no mask but a causal one
that is aligned at the end.
"""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..sample import Sample

_SHORTEST_SHARED_PREFIX = 8  # below this, gathering it for attention costs more than it saves


class Boundaries(NamedTuple):
    """Where each sample's queries lie in the row, and its keys once they are spread out."""

    starts: np.ndarray  # [2, samples + 1]: of the queries and of the keys; they stay on the host
    offsets: Tensor  # the queries' in int32, as flash attention takes them
    key_offsets: Tensor
    longest: int
    spread: Tensor | None  # row positions that spell out every sample; None if nothing is shared

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts[1])

    @property
    def shared(self) -> np.ndarray:
        """How many of each sample's tokens an earlier one has computed."""
        return np.diff(self.starts[1] - self.starts[0])


class Pack(NamedTuple):
    ids: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens]
    boundaries: Boundaries
    predictors: Tensor  # [targets]: the row position that predicts each target
    targets: Tensor  # [targets]


class Padded(NamedTuple):
    """One sample a row, for a model that cannot take a pack."""

    ids: Tensor  # [samples, longest]
    attention_mask: Tensor
    predictors: Tensor  # [targets]: positions in the flattened rows
    targets: Tensor


def pad(samples: Sequence[Sample]) -> Padded:
    """Masks go by position, so it does not matter which token fills the padding."""
    ids = [torch.tensor(sample.ids, dtype=torch.long) for sample in samples]
    width = max(map(len, ids))
    return Padded(
        pad_sequence(ids, batch_first=True),
        pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        _joined([n * width + np.flatnonzero(sample.mask[1:]) for n, sample in enumerate(samples)]),
        _joined([sample.at_targets(sample.ids) for sample in samples]),
    )


def pack(samples: Sequence[Sample], share_prefix: bool) -> Pack:
    inputs = [inputs_of(sample) for sample in samples]
    parents = _parents(inputs) if share_prefix else [(0, 0)] * len(inputs)
    paths: list[np.ndarray] = []  # the row position of each token of each sample
    positions, ends = [], [0]
    for ids, (shared, parent) in zip(inputs, parents, strict=True):
        positions.append(np.arange(shared, len(ids)))
        ends.append(ends[-1] + len(ids) - shared)
        own = np.arange(*ends[-2:])
        paths.append(np.concatenate([paths[parent][:shared], own]) if shared else own)

    starts = np.array([ends, np.cumsum([0, *map(len, inputs)])])
    boundaries = Boundaries(
        starts,
        *(torch.tensor(row, dtype=torch.int32) for row in starts),
        longest=max(map(len, inputs)),
        spread=_joined(paths) if starts[0, -1] < starts[1, -1] else None,
    )
    predicting = [np.flatnonzero(sample.mask[1:]) for sample in samples]
    return Pack(
        ids=_joined([ids[own] for ids, own in zip(inputs, positions, strict=True)])[None],
        positions=_joined(positions)[None],
        boundaries=boundaries,
        predictors=_joined([path[at] for path, at in zip(paths, predicting, strict=True)]),
        targets=_joined([sample.at_targets(sample.ids) for sample in samples]),
    )


def inputs_of(sample: Sample) -> np.ndarray:
    """Nothing after the last predictor can change the loss."""
    predictors = np.flatnonzero(sample.mask[1:])
    return np.asarray(sample.ids[: predictors[-1] + 1 if len(predictors) else 1], np.int64)


def overlap(earlier: np.ndarray, later: np.ndarray) -> int:
    """The tokens that `later` takes from `earlier`. It keeps one, as a kernel expects a query."""
    most = min(len(earlier), len(later) - 1)
    differing = np.flatnonzero(earlier[:most] != later[:most])
    shared = int(differing[0]) if len(differing) else most
    return shared if shared >= _SHORTEST_SHARED_PREFIX else 0


def _parents(inputs: list[np.ndarray]) -> list[tuple[int, int]]:
    """For each, its longest overlap with an earlier one, which is a neighbour in sorted order."""
    earlier: list[tuple[bytes, int]] = []
    parents = []
    for number, ids in enumerate(inputs):
        entry = ids.tobytes(), number
        place = bisect(earlier, entry)
        neighbours = (other for _, other in earlier[max(0, place - 1) : place + 1])
        parents.append(max(((overlap(inputs[n], ids), n) for n in neighbours), default=(0, 0)))
        earlier.insert(place, entry)
    return parents


def _joined(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64))
