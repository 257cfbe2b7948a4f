"""The arithmetic of one step: gradients from micro-batches, then one update."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..distributed import shards
from ..distributed.world import World
from ..distributed.wrapping import Unwrapped
from ..objectives.protocol import Loss
from ..system.memory import is_out_of_memory
from .cutting import Limits
from .loader import MicroBatch, StepBatch
from .model_with_loss import Batch, ModelWithLoss, map_tensors
from .optimizers import Optimizers
from .precision import Precision


class DoesNotFit(Exception):
    """A micro-batch ran out of memory. If `agreed`, every device raises this and can try again."""

    def __init__(self, sizes: list[int], agreed: bool) -> None:
        self.sizes, self.agreed = sizes, agreed


@dataclass(frozen=True)
class Gradients:
    """What a step's gradients, which lie on the parameters, came to."""

    loss: float
    norm: float
    flops: float
    scale: float
    figures: Mapping[str, float] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class Means(NamedTuple):
    loss: float
    weight: float
    figures: dict[str, float]


class Tally:
    """Sums that stay on the device until they are all read at once."""

    def __init__(self, world: World) -> None:
        self.world = world
        zero = torch.zeros((), dtype=torch.float64, device=world.device)
        self.sums: dict[str, Tensor] = defaultdict(lambda: zero, loss=zero)
        self.counts: dict[str, float] = defaultdict(float)

    def add(self, loss: Loss, micro: MicroBatch) -> None:
        for name, values in {**loss.figures, "loss": loss.summed}.items() if micro.sizes else ():
            self.sums[name] = self.sums[name] + values.detach().sum()
            self.counts[name] += micro.batch.weight if name == "loss" else values.numel()

    def read(self, *others: Tensor) -> tuple[Means, list[float]]:
        """The means over all devices, and this device's `others`."""
        values = torch.stack([*self.sums.values(), *others]).tolist()
        own = {name: (values.pop(0), self.counts[name]) for name in self.sums}
        totals = defaultdict(lambda: np.zeros(2))
        for name, pair in (item for each in self.world.gather(own) for item in each.items()):
            totals[name] += pair
        means = {name: float(total / count) for name, (total, count) in totals.items() if count}
        return Means(means.pop("loss", 0.0), float(totals["loss"][1]), means), values


@torch.no_grad()
def forward_only(
    module: ModelWithLoss, micro_batches: Sequence[MicroBatch], precision: Precision
) -> Iterator[Loss]:
    for micro in micro_batches:
        with module.engaged(), precision.products(), precision.autocast():
            loss = module(_on(precision.device, micro.batch))
        yield loss


def surveyed(
    module: ModelWithLoss, micro_batches: list[MicroBatch], precision: Precision, world: World
) -> list[MicroBatch]:
    """The micro-batches, each with the figures of the objective's survey of them all."""
    surveys = [replace(m, batch=b) for m in micro_batches if (b := module.survey_of(m.batch))]
    if not surveys:
        return micro_batches
    tally = Tally(world)
    for micro, loss in zip(surveys, forward_only(module, surveys, precision), strict=True):
        tally.add(loss, micro)
    figures = tally.read()[0].figures
    return [replace(micro, batch=micro.batch._replace(survey=figures)) for micro in micro_batches]


def _on(device: torch.device, batch: Batch) -> Batch:
    return map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=True))


class Stepper:
    def __init__(
        self,
        module: ModelWithLoss,
        parallel: Unwrapped,
        optimizers: Optimizers,
        precision: Precision,
    ) -> None:
        self.module, self.parallel, self.optimizers = module, parallel, optimizers
        self.precision, self.world = precision, parallel.world

    def gradients(self, step: StepBatch, limits: Limits, scale: float = 1.0) -> Gradients:
        """Of the mean loss over the whole step's weight, however it was cut and shared out."""
        self.module.train()
        self.parallel.clear_gradients()
        real = [micro.batch for micro in step.micro_batches if micro.sizes]
        weight, flops = self.world.sum([sum(b.weight for b in real), sum(b.flops for b in real)])
        # Reduction takes the mean over devices, and a sum is wanted.
        factor = scale * self.world.size / (weight or 1)
        with self.module.weights_cast(self.precision.dtype):
            micro_batches = surveyed(self.module, step.micro_batches, self.precision, self.world)
            tally = self._accumulate(micro_batches, limits, factor)
        norm = shards.whole(torch.nn.utils.get_total_norm(self._all_gradients()))
        means, (norm,) = tally.read(norm.to(self.world.device))  # the step's one read
        return Gradients(means.loss, norm / scale, flops, scale, means.figures)

    def update(self, gradients: Gradients, clip: float, rate_factor: float) -> None:
        shrink = min(1.0, clip / (gradients.norm + 1e-6)) if clip else 1.0
        if (factor := shrink / gradients.scale) != 1:
            for gradient in self._all_gradients():
                shards.local(gradient).mul_(factor)
        self.optimizers.step(rate_factor)

    def _accumulate(self, micro_batches: list[MicroBatch], limits: Limits, factor: float) -> Tally:
        tally = Tally(self.world)
        too_large: list[int] = []
        reducing = self.parallel.sharded  # whether other devices are waiting on this one
        for micro in micro_batches:
            last = micro is micro_batches[-1]
            batch = micro.batch._replace(factor=factor if micro.sizes else 0.0)
            recompute = limits.recomputes(sum(micro.sizes))
            try:
                with (
                    self.parallel.accumulating(last),
                    self.module.engaged(recompute),
                    self.precision.products(),
                ):
                    with self.precision.autocast():
                        loss = self.parallel.forward(_on(self.world.device, batch))
                    # The last backward pass reduces, so this is the last moment to back out.
                    if last and not self.parallel.sharded:
                        self._agree_that_it_fits(too_large)
                        reducing = self.world.size > 1
                    (loss.summed * batch.factor).backward()
                    tally.add(loss, micro)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                too_large, loss = micro.sizes or [1], None
                break
        if too_large and reducing:
            raise DoesNotFit(too_large, agreed=False)
        if too_large:
            self._agree_that_it_fits(too_large)
        return tally

    def _agree_that_it_fits(self, too_large: list[int]) -> None:
        if self.world.max([bool(too_large)])[0]:
            raise DoesNotFit(max(self.world.gather(too_large), key=sum), agreed=True)

    def release_memory(self) -> None:
        gc.collect()
        self.parallel.abandon_step()
        torch.cuda.empty_cache()

    def _all_gradients(self) -> list[Tensor]:
        return [p.grad for p in self.module.parameters() if p.grad is not None]
