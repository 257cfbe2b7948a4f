"""The parts of a step, shared out so that those with a common start meet in one micro-batch."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ..data.store import Sample
from ..forward.packing import inputs_of, overlap
from .cutting import Limits, cut

_SAVED_SHARE = 7 / 8  # of a shared token's memory: each sample still keeps its keys and values
_FAMILIES_IN_A_PASS = 4  # where devices or passes must come out even, as they do with small pieces


class Parts(NamedTuple):
    """What micro-batches are made of. No part is split between two."""

    get: Callable[[int], Any]
    sizes: list[int]  # of each in a micro-batch of its own
    savings: list[int]  # of each beside the one before it

    @classmethod
    def unrelated(cls, get: Callable[[int], Any], sizes: list[int]) -> "Parts":
        return cls(get, sizes, [0] * len(sizes))

    @classmethod
    def by_prefix(cls, parts: list[Any], sequences: Callable[[Any], Sequence[Sample]]) -> "Parts":
        """Sorted by their tokens, which puts each beside those that it shares most with."""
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

    def costs(self, places: Sequence[int]) -> list[int]:
        """What each adds to a micro-batch of these parts, whose places are in rising order."""
        saved = [0, *(min(self.savings[a + 1 : b + 1]) for a, b in pairwise(places))]
        return [self.sizes[place] - less for place, less in zip(places, saved, strict=False)]

    def share_out(self, devices: int, limits: Limits) -> list[list[list[int]]]:
        """Places by device and micro-batch, as `cut` gives them."""
        common = min(self.savings[1:], default=0)  # each micro-batch pays for this once
        families = self._families(devices, limits, common)
        sizes = [sum(self.costs(family)) - common for family in families]
        room = limits.model_copy(update={"tokens": max(1, limits.tokens - common)})
        return [
            [[place for number in pack for place in families[number]] for pack in device]
            for device in cut(sizes, devices, room)
        ]

    def _families(self, devices: int, limits: Limits, common: int) -> list[list[int]]:
        """Runs of parts that save much by staying together."""
        total, passes = sum(self.sizes) - sum(self.savings), devices * limits.passes
        even = total if passes == 1 else common + (total - common) / passes / _FAMILIES_IN_A_PASS
        families: list[list[int]] = []
        held = 0
        for place, (size, saving) in enumerate(zip(self.sizes, self.savings, strict=True)):
            # Passing the budget may cost recomputation, which a long sample has to pay anyway.
            mostly_shared = 2 * saving >= size and 3 * saving >= limits.tokens
            past_budget = max(held, size) > limits.tokens
            if mostly_shared or (past_budget and 4 * saving >= size):
                room = max(limits.tokens, limits.tree_tokens or 0)
            else:
                room = limits.tokens if 8 * (saving - common) >= size else 0
            if families and not limits.samples and held + size - saving <= min(room, even):
                families[-1].append(place)
                held += size - saving
            else:
                families.append([place])
                held = size
        return families


Divide = Callable[[Callable[[int], Any], list[int]], Parts]
"""Gives a step's parts, from a way to get each of its examples and from their sizes."""
