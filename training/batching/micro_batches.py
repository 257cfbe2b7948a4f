"""How a step is balanced across devices and cut into micro-batches.

Samples with a common prefix go to the same micro-batch, where that prefix is computed once.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ..disk.stored import StoredRecord
from ..forward.packing import inputs_of, overlap
from ..sample import Sample
from ..settings.hardware import Recompute

_SAVED_SHARE = 7 / 8  # of a shared token's memory: each sample still keeps its keys and values
_MIN_CLUSTERS_PER_BATCH = 4  # where devices or micro-batches must be balanced
_THRESHOLDS = {
    Recompute.LAYERS: "recompute_above",
    Recompute.TILES: "tile_above",
    Recompute.OFFLOAD: "offload_above",
}


class MicroBatchLimits(StoredRecord):
    """What one forward pass may hold."""

    tokens: int
    samples: int | None = None
    tree_tokens: int | None = None  # for samples that are mostly one long shared prefix
    passes: int = 1  # the minimum of micro-batches per step and device
    recompute_above: int | None = None  # larger micro-batches use activation checkpointing
    tile_above: int | None = None  # and tiles too
    offload_above: int | None = None  # and offloading too

    def recomputes(self, tokens: int) -> Recompute:
        above = self._thresholds().items()
        return max((level for level, most in above if tokens > most), default=Recompute.NOTHING)

    def with_thresholds(self, above: Mapping[Recompute, int]) -> "MicroBatchLimits":
        """Micro-batches of more tokens than `above[level]` take that level."""
        return self.model_copy(update={_THRESHOLDS[level]: most for level, most in above.items()})

    def widened(self, tokens: int) -> "MicroBatchLimits":
        """With a larger budget, at the level of recomputation that the present one has."""
        own, above = self.recomputes(self.tokens), self._thresholds().items()
        raised = {level: max(most, tokens) for level, most in above if level > own}
        return self.with_thresholds(raised).model_copy(update={"tokens": tokens})

    def tightened(
        self, sizes: Sequence[int], max_recompute: Recompute, share: float
    ) -> "MicroBatchLimits | None":
        """Limits under which a micro-batch of these sizes needs less memory, if there are any.

        Several samples are cut to this `share` of their tokens.
        """
        tokens = sum(sizes)
        if len(sizes) > 1 and tokens > self.tokens:
            return self.model_copy(update={"tree_tokens": int(tokens * share)})
        if len(sizes) > 1:
            fewer = max(1, int(tokens * share))
            # A larger tree would fail as well, unless it is recomputed and this one was not.
            spared = not self.recomputes(tokens) and self.recomputes(self.tokens + 1)
            trees = self.tree_tokens if spared else None
            return self.model_copy(update={"tokens": fewer, "tree_tokens": trees})
        if (level := self.recomputes(tokens)) < max_recompute:
            # Packs must shrink too, or they would all be recomputed along with this one sample.
            fits = tokens * 3 // 4
            smaller = self.model_copy(update={"tokens": max(1, min(self.tokens, fits))})
            return smaller.with_thresholds({Recompute(level + 1): fits})
        return None

    def _thresholds(self) -> dict[Recompute, int]:
        found = {level: getattr(self, key) for level, key in _THRESHOLDS.items()}
        return {level: most for level, most in found.items() if most is not None}


class Parts(NamedTuple):
    """The indivisible units of a step: examples, or single samples where the loss allows."""

    get: Callable[[int], Any]
    sizes: list[int]  # of each in a micro-batch of its own
    savings: list[int]  # the tokens that each shares with the one before it

    @classmethod
    def unrelated(cls, get: Callable[[int], Any], sizes: list[int]) -> "Parts":
        return cls(get, sizes, [0] * len(sizes))

    @classmethod
    def by_prefix(cls, parts: list[Any], sequences: Callable[[Any], Sequence[Sample]]) -> "Parts":
        """Sorted by their tokens, which puts each next to those with the longest common prefix."""
        found = [(part, [inputs_of(sample) for sample in sequences(part)]) for part in parts]
        found.sort(key=lambda entry: entry[1][0].tobytes())
        sizes = [
            sum(len(sample.ids) for sample in sequences(part))
            - sum(int(_SAVED_SHARE * overlap(*pair)) for pair in pairwise(inputs))
            for part, inputs in found
        ]
        firsts = (inputs[0] for _, inputs in found)
        savings = [0, *(int(_SAVED_SHARE * overlap(*pair)) for pair in pairwise(firsts))]
        return cls([part for part, _ in found].__getitem__, sizes, savings)

    def costs(self, indices: Sequence[int]) -> list[int]:
        """What each adds to a micro-batch of these parts, whose indices are in rising order."""
        saved = [0, *(min(self.savings[a + 1 : b + 1]) for a, b in pairwise(indices))]
        return [self.sizes[index] - less for index, less in zip(indices, saved, strict=False)]

    def partition(self, devices: int, limits: MicroBatchLimits) -> list[list[list[int]]]:
        """Indices by device and micro-batch, as `cut` gives them."""
        common = min(self.savings[1:], default=0)  # each micro-batch pays for this once
        clusters = self._clusters(devices, limits, common)
        sizes = [sum(self.costs(cluster)) - common for cluster in clusters]
        room = limits.model_copy(update={"tokens": max(1, limits.tokens - common)})
        return [
            [[index for number in pack for index in clusters[number]] for pack in device]
            for device in cut(sizes, devices, room)
        ]

    def _clusters(self, devices: int, limits: MicroBatchLimits, common: int) -> list[list[int]]:
        """Group the parts that share a long prefix."""
        total, passes = sum(self.sizes) - sum(self.savings), devices * limits.passes
        even = (
            total if passes == 1 else common + (total - common) / passes / _MIN_CLUSTERS_PER_BATCH
        )
        clusters: list[list[int]] = []
        held = 0
        for index, (size, saving) in enumerate(zip(self.sizes, self.savings, strict=True)):
            # Passing the budget may cost recomputation, which a long sample has to pay anyway.
            mostly_shared = 2 * saving >= size and 3 * saving >= limits.tokens
            past_budget = max(held, size) > limits.tokens
            if mostly_shared or (past_budget and 4 * saving >= size):
                room = max(limits.tokens, limits.tree_tokens or 0)
            else:
                room = limits.tokens if 8 * (saving - common) >= size else 0
            if clusters and not limits.samples and held + size - saving <= min(room, even):
                clusters[-1].append(index)
                held += size - saving
            else:
                clusters.append([index])
                held = size
        return clusters


def cut(sizes: Sequence[int], devices: int, limits: MicroBatchLimits) -> list[list[list[int]]]:
    """Indices into `sizes`, by device and micro-batch.

    Devices get about the same number of tokens, and exactly the same number of micro-batches, as
    sharded layers must run in lockstep. So a micro-batch may be empty when there are several.
    """
    shares = _balance(range(len(sizes)), sizes, devices)
    count = max(_min_micro_batches(share, sizes, limits) for share in shares)
    count = min(max(count, limits.passes), max(len(share) for share in shares))
    while True:
        plan = [_balance(share, sizes, count, limits.samples) for share in shares]
        packs = (pack for device in plan for pack in device if len(pack) > 1)
        if all(sum(sizes[index] for index in pack) <= limits.tokens for pack in packs):
            return plan
        count += 1


def _min_micro_batches(share: list[int], sizes: Sequence[int], limits: MicroBatchLimits) -> int:
    tokens = sum(min(sizes[index], limits.tokens) for index in share)
    return max(-(-tokens // limits.tokens), -(-len(share) // (limits.samples or len(sizes))))


def _balance(
    indices: Sequence[int], sizes: Sequence[int], count: int, most: int | None = None
) -> list[list[int]]:
    """Longest first, each into the lightest group that has room."""
    groups: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for index in sorted(indices, key=lambda index: -sizes[index]):
        load, number = heapq.heappop(lightest)
        groups[number].append(index)
        if len(groups[number]) != most:
            heapq.heappush(lightest, (load + sizes[index], number))
    return [sorted(group) for group in groups]
