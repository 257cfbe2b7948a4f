"""The arithmetic of one step: gradients from micro-batches, then one update."""

import gc
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..memory import is_out_of_memory
from ..parallel import shards
from ..parallel.wrapping import Whole
from .cutting import Limits
from .loader import MicroBatch, StepBatch
from .objective import Objective, map_tensors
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

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class Stepper:
    def __init__(
        self, objective: Objective, parallel: Whole, optimizers: Optimizers, precision: Precision
    ) -> None:
        self.objective, self.parallel, self.optimizers = objective, parallel, optimizers
        self.precision, self.world = precision, parallel.world

    def gradients(self, step: StepBatch, limits: Limits, scale: float = 1.0) -> Gradients:
        """Of the mean loss over the whole step's weight, however it was cut and shared out."""
        self.objective.train().zero_grad()
        # Reduction takes the mean over devices, and a sum is wanted.
        factor = scale * self.world.size / max(1, step.weight)
        summed = self._accumulate(step.micro_batches, limits, factor)
        norm = shards.whole(torch.nn.utils.get_total_norm(self._all_gradients()))
        # The step's one read from the device.
        own_loss, norm = torch.stack([summed, norm.to(summed)]).tolist()
        own_flops = sum(micro.batch.flops for micro in step.micro_batches if micro.sizes)
        loss, flops = self.world.sum([own_loss, own_flops])
        return Gradients(loss / max(1, step.weight), norm / scale, flops, scale)

    def update(self, gradients: Gradients, clip: float, rate_factor: float) -> None:
        shrink = min(1.0, clip / (gradients.norm + 1e-6)) if clip else 1.0
        if (factor := shrink / gradients.scale) != 1:
            gradients_here = [shards.local(each) for each in self._all_gradients()]
            torch._foreach_mul_(gradients_here, factor)  # pyright: ignore[reportPrivateImportUsage]
        self.optimizers.step(rate_factor)

    def _accumulate(self, micro_batches: list[MicroBatch], limits: Limits, factor: float) -> Tensor:
        summed = torch.zeros((), device=self.world.device)
        too_large: list[int] = []
        reducing = self.parallel.sharded  # whether other devices are waiting on this one
        for micro in micro_batches:
            last = micro is micro_batches[-1]
            recompute = limits.recomputes(sum(micro.sizes))
            try:
                with (
                    self.parallel.accumulating(last),
                    self.objective.engaged(recompute),
                    self.precision.products(),
                ):
                    loss = self._forward(micro)
                    # The last backward pass reduces, so this is the last moment to back out.
                    if last and not self.parallel.sharded:
                        self._agree_that_it_fits(too_large)
                        reducing = self.world.size > 1
                    (loss * factor).backward()
                    summed += loss.detach()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                too_large, loss = micro.sizes or [1], None
                break
        if too_large and reducing:
            raise DoesNotFit(too_large, agreed=False)
        if too_large:
            self._agree_that_it_fits(too_large)
        return summed

    def _forward(self, micro: MicroBatch) -> Tensor:
        device = self.world.device
        batch = map_tensors(micro.batch, lambda tensor: tensor.to(device, non_blocking=True))
        with self.precision.autocast():
            loss = self.parallel.forward(batch).float()
        return loss if micro.sizes else loss * 0

    def _agree_that_it_fits(self, too_large: list[int]) -> None:
        if self.world.max([bool(too_large)])[0]:
            raise DoesNotFit(max(self.world.gather(too_large), key=sum), agreed=True)

    def release_memory(self) -> None:
        self.parallel.abandon_step()
        gc.collect()
        torch.cuda.empty_cache()

    def _all_gradients(self) -> list[Tensor]:
        return [p.grad for p in self.objective.parameters() if p.grad is not None]
