"""Measures how much of a held-out split the training split gives away."""

import numpy as np

from .store import Sample, TokenStore

_RUN = 8  # tokens in a row that count as the same text; a power of two
_NEARLY_ALL = 0.8
_MOST_TOKENS = 4_000_000  # of a held-out split
_CHUNK = 1 << 18
_SIEVE_BITS = 25


def near_copies(train: TokenStore, held_out: dict[str, TokenStore]) -> dict[str, int]:
    """Each split's samples with 80% of their runs of 8 supervised tokens somewhere in `train`."""
    samples = {split: _samples(store) for split, store in held_out.items()}
    every = [runs for split in samples.values() for runs in split]
    if not every:
        return dict.fromkeys(held_out, 0)
    sought = np.unique(np.concatenate(every))
    seen = np.zeros(len(sought), bool)
    sieve = np.zeros(1 << _SIEVE_BITS, bool)  # spares nearly every run the binary search
    sieve[_slot(sought)] = True
    for chunk in train.stream(_CHUNK):
        runs = _runs(chunk)
        runs = np.sort(runs[sieve[_slot(runs)]])
        places = np.searchsorted(sought, runs).clip(max=len(sought) - 1)
        seen[places[sought[places] == runs]] = True
    return {
        split: sum(int(seen[np.searchsorted(sought, runs)].mean() >= _NEARLY_ALL) for runs in own)
        for split, own in samples.items()
    }


def _samples(store: TokenStore) -> list[np.ndarray]:
    within = np.flatnonzero(np.cumsum(store.lengths) - store.lengths < _MOST_TOKENS)
    return [runs for index in within if len(runs := _runs(store[int(index)]))]


def _runs(sample: Sample) -> np.ndarray:
    """A hash of each run of supervised tokens, made by joining runs of half the length."""
    hashes, whole, width = sample.ids.astype(np.uint64), sample.mask, 1
    while width < _RUN:
        mixed = (hashes[:-width] + np.uint64(width)) * np.uint64(0x9E3779B97F4A7C15)
        hashes = (mixed ^ (mixed >> np.uint64(29))) + hashes[width:]
        whole = whole[:-width] & whole[width:]
        width *= 2
    return hashes[whole]


def _slot(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _SIEVE_BITS)).astype(np.int64)
