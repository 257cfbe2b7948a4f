"""Which samples make up step N, which follows from the seed and N, and how many steps there are."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ..errors import UserError
from ..recipe import Recipe
from .examples import ImageGroups

_MIN_IMAGES_PER_STEP, _MAX_RUN = 2, 4  # longer runs save little more, and make a step less diverse


@dataclass(frozen=True)
class SampleOrder:
    """Epochs, each shuffled anew, concatenated and cut into steps."""

    samples: int
    batch_size: int
    seed: int
    limit: int | None = None  # samples in the whole run; the last step may be short
    doublings: tuple[int, ...] = ()  # steps after which the batch doubles
    max_batch_size: int | None = None
    inherited: tuple[int, int] = (0, 0)  # the steps and samples of a run that this one extends
    short_last_batch: bool = False  # no step spans two epochs; the batch cannot grow
    by_image: ImageGroups | None = None

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def batch_size_at(self, step: int) -> int:
        grown = self.batch_size << sum(doubling < step for doubling in self.doublings)
        return min(grown, self.max_batch_size or grown)

    def samples_until(self, step: int) -> int:
        """How many samples steps 1 to `step` hold."""
        if self.short_last_batch:
            epochs, steps = divmod(step, self.steps_per_epoch)
            seen = epochs * self.samples + steps * self.batch_size
            return seen if self.limit is None else min(seen, self.limit)
        done, seen = self.inherited
        if step < done:
            return min(seen, replace(self, inherited=(0, 0)).samples_until(step))
        for end in [*(doubling for doubling in self.doublings if done < doubling < step), step]:
            seen += (end - done) * self.batch_size_at(end)
            done = end
        return seen if self.limit is None else min(seen, self.limit)

    def steps_for(self, samples: int) -> int:
        """The fewest steps that hold this many samples."""
        if self.short_last_batch:
            epochs, rest = divmod(samples, self.samples)
            return epochs * self.steps_per_epoch + -(-rest // self.batch_size)
        ends = (*self.doublings, self.inherited[0])
        done = max((end for end in ends if self.samples_until(end) < samples), default=0)
        return done + -(-(samples - self.samples_until(done)) // self.batch_size_at(done + 1))

    def epochs_until(self, step: int) -> float:
        return self.samples_until(step) / self.samples

    def draws(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """For each sample of `step`: the epoch that it belongs to, and its index in the data."""
        positions = np.arange(self.samples_until(step - 1), self.samples_until(step))
        epochs, offsets = np.divmod(positions, self.samples)
        indices = np.empty_like(offsets)
        for epoch in np.unique(epochs):
            order = self._epoch(int(epoch))
            indices[epochs == epoch] = order[offsets[epochs == epoch]]
        return epochs, indices

    def first_seen(self, step: int) -> np.ndarray:
        """The indices of the samples that steps 1 to `step` meet."""
        return self._epoch(0)[: self.samples_until(step)]

    def _epoch(self, epoch: int) -> np.ndarray:
        run = min(self.batch_size // _MIN_IMAGES_PER_STEP, _MAX_RUN)
        if self.by_image is None or run < 2:
            return shuffled(self.samples, self.seed, epoch)
        return _in_runs(self.by_image, run, self.seed, epoch)

    def doubled_after(self, steps: list[int]) -> "SampleOrder":
        return replace(self, doublings=(*self.doublings, *steps))


@lru_cache(maxsize=2)
def shuffled(samples: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps this generator's stream stable, so an upgrade cannot change a resumed run.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(samples)


@lru_cache(maxsize=2)
def _in_runs(groups: ImageGroups, run: int, seed: int, epoch: int) -> np.ndarray:
    """Shuffled in runs of up to so many questions on one image, which a step computes once."""
    order = shuffled(len(groups.of_example), seed, epoch)
    order = order[np.argsort(groups.of_example[order], kind="stable")]
    images = groups.of_example[order]
    within = np.arange(len(order)) - np.searchsorted(images, images)
    runs = np.cumsum(within % run == 0) - 1
    turns = np.random.RandomState([seed % 2**32, epoch, 2]).permutation(runs[-1] + 1)
    return order[np.argsort(turns[runs], kind="stable")]


def order_of(recipe: Recipe, samples: int) -> SampleOrder:
    if recipe.short_last_batch:
        order = SampleOrder(samples, recipe.batch_size, recipe.seed, short_last_batch=True)
        steps = math.ceil((recipe.passes or 0) * order.steps_per_epoch)
        return replace(order, limit=order.samples_until(steps) or None)
    limit = max(1, round(recipe.passes * samples)) if recipe.passes else None
    inherited = recipe.start, round(recipe.after.passes * samples) if recipe.after else 0
    order = SampleOrder(samples, recipe.batch_size, recipe.seed, limit, inherited=inherited)
    if not (growth := recipe.growth):
        return order
    count = math.ceil(math.log2(growth.max_batch_size / recipe.batch_size))
    fixed = () if growth.on_plateau else tuple(growth.patience * (n + 1) for n in range(count))
    return replace(order, doublings=fixed, max_batch_size=growth.max_batch_size)


def count_steps(recipe: Recipe, samples: int, tokens: int, parameters: int) -> int:
    """The steps of a run over data with this many `samples` and `tokens` in one pass."""
    if recipe.steps:
        return recipe.steps
    order = order_of(recipe, samples)
    if order.limit:
        return order.steps_for(order.limit)
    wanted = recipe.tokens or (recipe.tokens_per_parameter or 0) * parameters
    if not wanted:
        raise UserError(
            "A length in hours or dollars needs the pipeline's dry run. Give steps, passes or "
            "tokens here, or use `fournee run`."
        )
    return order.steps_for(math.ceil(wanted * samples / tokens))
