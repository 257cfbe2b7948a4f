"""Which samples make up step N. The answer follows from the seed and N alone."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class SampleOrder:
    """Passes over the data, each shuffled anew, laid end to end and cut into steps."""

    samples: int
    batch_size: int
    seed: int
    limit: int | None = None  # samples in the whole run; the last step may be short
    doublings: tuple[int, ...] = ()  # steps after which the batch doubles
    max_batch_size: int | None = None
    inherited: tuple[int, int] = (0, 0)  # the steps and samples of a run that this one extends

    def batch_size_at(self, step: int) -> int:
        grown = self.batch_size << sum(doubling < step for doubling in self.doublings)
        return min(grown, self.max_batch_size or grown)

    def samples_until(self, step: int) -> int:
        """How many samples steps 1 to `step` hold."""
        done, seen = self.inherited
        if step < done:
            return min(seen, replace(self, inherited=(0, 0)).samples_until(step))
        for end in [*(doubling for doubling in self.doublings if done < doubling < step), step]:
            seen += (end - done) * self.batch_size_at(end)
            done = end
        return seen if self.limit is None else min(seen, self.limit)

    def steps_for(self, samples: int) -> int:
        """The fewest steps that hold this many samples."""
        ends = (*self.doublings, self.inherited[0])
        done = max((end for end in ends if self.samples_until(end) < samples), default=0)
        return done + -(-(samples - self.samples_until(done)) // self.batch_size_at(done + 1))

    def passes_until(self, step: int) -> float:
        return self.samples_until(step) / self.samples

    def draws(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """For each sample of `step`: the pass that it belongs to, and its index in the data."""
        positions = np.arange(self.samples_until(step - 1), self.samples_until(step))
        passes, places = np.divmod(positions, self.samples)
        indices = np.empty_like(places)
        for number in np.unique(passes):
            order = shuffled(self.samples, self.seed, int(number))
            indices[passes == number] = order[places[passes == number]]
        return passes, indices

    def first_seen(self, step: int) -> np.ndarray:
        """The indices of the samples that steps 1 to `step` meet."""
        return shuffled(self.samples, self.seed, 0)[: self.samples_until(step)]

    def doubled_after(self, steps: list[int]) -> "SampleOrder":
        return replace(self, doublings=(*self.doublings, *steps))


@lru_cache(maxsize=2)
def shuffled(samples: int, seed: int, number: int) -> np.ndarray:
    # NumPy promises this generator's stream for good, so an upgrade cannot change a resumed run.
    return np.random.RandomState([seed % 2**32, number]).permutation(samples)
