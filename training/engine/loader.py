"""Prepares each step's micro-batches ahead of the loop."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..distributed.world import World
from ..order import SampleOrder
from ..records import ShownAnswer
from .cutting import Limits
from .examples import Examples
from .model_with_loss import Batch, map_tensors
from .parts import Divide, Parts


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    sizes: list[int]  # empty for a filler, which keeps this device in step and counts for nothing


@dataclass(frozen=True)
class StepBatch:
    """This device's share of a step, and the totals over all devices."""

    micro_batches: list[MicroBatch]
    samples: int
    tokens: int
    figures: Mapping[str, float] = field(default_factory=dict)  # of the answers that it sampled
    answers: Sequence[ShownAnswer] = ()


class Loader:
    """Threads are enough here: tokens are memory-mapped, and NumPy does the packing."""

    def __init__(
        self,
        examples: Examples,
        collate: Callable[[list[Any]], Batch],
        world: World,
        workers: int = 0,
        prefetch: int = 1,
        divide: Divide = Parts.unrelated,
    ) -> None:
        self.examples, self.collate, self.world = examples, collate, world
        self.depth, self.divide = workers * prefetch, divide
        self._pool = ThreadPoolExecutor(workers, "loader") if workers else None
        self._ahead: dict[tuple[int, SampleOrder, Limits], Future[StepBatch]] = {}

    def step(self, step: int, last: int, order: SampleOrder, limits: Limits) -> StepBatch:
        """Work done ahead under another order or other limits is dropped."""
        if self._pool is None:
            return self._prepare_step(step, order, limits)
        wanted = [(n, order, limits) for n in range(step, min(step + self.depth, last) + 1)]
        self._ahead = {
            key: self._ahead.get(key) or self._pool.submit(self._prepare_step, *key)
            for key in wanted
        }
        return self._ahead.pop(wanted[0]).result()

    def prepare(
        self, indices: np.ndarray, limits: Limits, passes: np.ndarray | None = None
    ) -> StepBatch:
        examples = self.examples.in_step(indices)
        sizes = examples.sizes[indices].tolist()
        passes = np.zeros_like(indices) if passes is None else passes
        parts = self.divide(lambda at: examples.get(int(indices[at]), int(passes[at])), sizes)
        micro_batches = []
        for places in parts.share_out(self.world.size, limits)[self.world.rank]:
            chosen = places or [int(np.argmin(parts.sizes))]
            batch = self.collate([parts.get(place) for place in chosen])
            if self.world.device.type == "cuda":
                with torch.cuda.device(self.world.device):  # or a thread would open the first GPU
                    batch = map_tensors(batch, torch.Tensor.pin_memory)
            micro_batches.append(MicroBatch(batch, parts.costs(places)))
        return StepBatch(micro_batches, len(indices), sum(sizes))

    def _prepare_step(self, step: int, order: SampleOrder, limits: Limits) -> StepBatch:
        passes, indices = order.draws(step)
        return self.prepare(indices, limits, passes)
