"""How one step is shared between devices and cut into micro-batches."""

import heapq
from collections.abc import Sequence

from ..disk.stored import StoredRecord


class Limits(StoredRecord):
    """What one forward pass may hold."""

    tokens: int
    samples: int | None = None
    tree_tokens: int | None = None  # for samples that are mostly one long start, which they share
    passes: int = 1  # forward passes a step, at the least
    recompute_above: int | None = None  # larger micro-batches use activation checkpointing

    def recomputes(self, tokens: int) -> bool:
        return self.recompute_above is not None and tokens > self.recompute_above

    def tightened(self, sizes: Sequence[int], may_recompute: bool, share: float) -> "Limits | None":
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
        if may_recompute and not self.recomputes(tokens):
            # Packs must shrink too, or they would all be recomputed along with this one sample.
            fits = tokens * 3 // 4
            smaller = {"tokens": max(1, min(self.tokens, fits)), "recompute_above": fits}
            return self.model_copy(update=smaller)
        return None


def cut(sizes: Sequence[int], devices: int, limits: Limits) -> list[list[list[int]]]:
    """Places in `sizes`, by device and micro-batch.

    Devices get about the same number of tokens, and exactly the same number of micro-batches, as
    sharded layers must run in lockstep. So a micro-batch may be empty when there are several.
    """
    shares = _balance(range(len(sizes)), sizes, devices)
    count = max(_fewest_passes(share, sizes, limits) for share in shares)
    count = min(max(count, limits.passes), max(len(share) for share in shares))
    while True:
        plan = [_balance(share, sizes, count, limits.samples) for share in shares]
        packs = (pack for device in plan for pack in device if len(pack) > 1)
        if all(sum(sizes[place] for place in pack) <= limits.tokens for pack in packs):
            return plan
        count += 1


def _fewest_passes(share: list[int], sizes: Sequence[int], limits: Limits) -> int:
    tokens = sum(min(sizes[place], limits.tokens) for place in share)
    return max(-(-tokens // limits.tokens), -(-len(share) // (limits.samples or len(sizes))))


def _balance(
    places: Sequence[int], sizes: Sequence[int], count: int, most: int | None = None
) -> list[list[int]]:
    """Longest first, each into the lightest group that has room."""
    groups: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for place in sorted(places, key=lambda place: -sizes[place]):
        load, number = heapq.heappop(lightest)
        groups[number].append(place)
        if len(groups[number]) != most:
            heapq.heappush(lightest, (load + sizes[place], number))
    return [sorted(group) for group in groups]
