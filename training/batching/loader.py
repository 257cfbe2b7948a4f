"""Prepares each step's micro-batches ahead of the loop."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..algorithms.base import Algorithm
from ..distributed.world import World
from ..forward.language_model import LanguageModelWithLoss
from ..forward.model import Batch, ModelWithLoss
from ..records import ShownAnswer
from .examples import Examples
from .micro_batches import MicroBatchLimits, Parts
from .order import SampleOrder


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    sizes: list[int]  # empty for a filler, which keeps this device in lockstep and has no weight


@dataclass(frozen=True)
class StepBatch:
    """This device's share of a step, and the totals over all devices."""

    micro_batches: list[MicroBatch]
    samples: int
    tokens: int
    figures: Mapping[str, float] = field(default_factory=dict)  # of the step's rollouts
    answers: Sequence[ShownAnswer] = ()


Prepare = Callable[[MicroBatchLimits], StepBatch]
"""Cuts a step whose examples are fixed. It is called again when memory runs out."""


class Loader:
    """Threads are enough here: tokens are memory-mapped, and NumPy does the packing.

    Batches are for the module's own algorithm, unless another is given.
    """

    def __init__(
        self,
        examples: Examples,
        module: ModelWithLoss,
        world: World,
        algorithm: Algorithm | None = None,
        *,
        workers: int = 0,
        prefetch: int = 1,
    ) -> None:
        self.examples, self.module, self.world, self.algorithm = examples, module, world, algorithm
        self.depth = workers * prefetch
        self._pool = ThreadPoolExecutor(workers, "loader") if workers else None
        self._ahead: dict[tuple[int, SampleOrder, MicroBatchLimits], Future[StepBatch]] = {}

    def step(self, step: int, last: int, order: SampleOrder, limits: MicroBatchLimits) -> StepBatch:
        """What was prefetched under another order or other limits is dropped."""
        if self._pool is None:
            return self._prepare_step(step, order, limits)
        wanted = [(n, order, limits) for n in range(step, min(step + self.depth, last) + 1)]
        self._ahead = {
            key: self._ahead.get(key) or self._pool.submit(self._prepare_step, *key)
            for key in wanted
        }
        return self._ahead.pop(wanted[0]).result()

    def prepare(
        self, indices: np.ndarray, limits: MicroBatchLimits, epochs: np.ndarray | None = None
    ) -> StepBatch:
        examples = self.examples.in_step(indices)
        sizes = examples.sizes[indices].tolist()
        epochs = np.zeros_like(indices) if epochs is None else epochs
        parts = self._parts(lambda at: examples.get(int(indices[at]), int(epochs[at])), sizes)
        micro_batches = []
        for members in parts.partition(self.world.size, limits)[self.world.rank]:
            chosen = members or [int(np.argmin(parts.sizes))]
            batch = self.module.collate([parts.get(index) for index in chosen], self.algorithm)
            if self.world.device.type == "cuda":
                with torch.cuda.device(self.world.device):  # or a thread would open the first GPU
                    batch = batch.map(torch.Tensor.pin_memory)
            micro_batches.append(MicroBatch(batch, parts.costs(members)))
        return StepBatch(micro_batches, len(indices), sum(sizes))

    def _prepare_step(self, step: int, order: SampleOrder, limits: MicroBatchLimits) -> StepBatch:
        epochs, indices = order.draws(step)
        return self.prepare(indices, limits, epochs)

    def _parts(self, get: Callable[[int], Any], sizes: list[int]) -> Parts:
        module = self.module
        if not (isinstance(module, LanguageModelWithLoss) and self.examples.clusters_by_prefix):
            return Parts.unrelated(get, sizes)
        algorithm, parts = self.algorithm or module.algorithm, list(map(get, range(len(sizes))))
        samples = [sample for example in parts for sample in algorithm.sequences(example)]
        if algorithm.is_cross_entropy:  # no target's loss depends on another sample
            parts, sizes = samples, [len(sample.ids) for sample in samples]
        if module.shares_prefixes(samples):
            return Parts.by_prefix(parts, algorithm.sequences)
        return Parts.unrelated(parts.__getitem__, sizes)
