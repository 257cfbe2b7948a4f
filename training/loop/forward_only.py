"""Passes without gradients: validation, prepasses, reference scores and evaluation."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..algorithms.base import Algorithm, Loss, MeanLoss, Objective, Scores
from ..batching.examples import Examples, Preferences
from ..batching.loader import Loader, MicroBatch
from ..batching.micro_batches import MicroBatchLimits
from ..distributed.world import World
from ..forward.cpu.products import matmul_backend
from ..forward.fast_path import choose_path
from ..forward.language_model import LanguageModelWithLoss
from ..forward.model import ModelWithLoss
from ..optim.precision import Precision
from ..sample import Preference, Sample

_EXAMPLES_AT_ONCE = 256  # so that memory does not grow with the data
_EVALUATION_TOKENS = {"cpu": 1024, "cuda": 8192}  # in a micro-batch

Advance = Callable[[int], None]
"""Is told how many tokens were just done."""


class LossSums:
    """Sums of losses and metrics, which stay on the device until they are all read at once."""

    def __init__(self, world: World) -> None:
        self.world = world
        zero = torch.zeros((), dtype=torch.float64, device=world.device)
        self.sums: dict[str, Tensor] = defaultdict(lambda: zero, loss=zero)
        self.counts: dict[str, float] = defaultdict(float)

    def add(self, micro: MicroBatch, loss: Loss) -> None:
        for name, values in {**loss.figures, "loss": loss.summed}.items() if micro.sizes else ():
            self.sums[name] = self.sums[name] + values.detach().sum()
            self.counts[name] += micro.batch.weight if name == "loss" else values.numel()

    def read(self, *others: Tensor) -> tuple[MeanLoss, list[float]]:
        """The means over all devices, and this device's `others`."""
        values = torch.stack([*self.sums.values(), *others]).tolist()
        own = {name: (values.pop(0), self.counts[name]) for name in self.sums}
        totals = defaultdict(lambda: np.zeros(2))
        for name, pair in (item for each in self.world.gather(own) for item in each.items()):
            totals[name] += pair
        means = {name: float(total / count) for name, (total, count) in totals.items() if count}
        return MeanLoss(means.pop("loss", 0.0), float(totals["loss"][1]), means), values


@dataclass(frozen=True)
class ForwardOnly:
    """Every device must call each method together."""

    module: ModelWithLoss
    precision: Precision
    world: World
    limits: MicroBatchLimits

    @classmethod
    def of(cls, model: Any, samples: Sequence[Sample]) -> Self:
        """For a finished model on one device. The fast path is tried on the `samples`."""
        device = model.device
        module = LanguageModelWithLoss(model).train(model.training)
        precision, on_gpu = Precision.choose("auto", device), device.type == "cuda"
        choose_path(module, samples, precision, gradients=False, long_context=on_gpu)
        limits = MicroBatchLimits(tokens=_EVALUATION_TOKENS[device.type])
        return cls(module, precision, World(device), limits)

    def losses(
        self,
        examples: Examples,
        indices: np.ndarray,
        algorithm: Algorithm | None = None,
        advance: Advance | None = None,
    ) -> Iterator[tuple[MicroBatch, Loss]]:
        """This device's micro-batches, in evaluation mode. By default under the module's own
        algorithm."""
        module, was_training = self.module, self.module.training
        loader = Loader(examples, module.eval(), self.world, algorithm)
        with ExitStack() as held:
            held.callback(module.train, was_training)  # also if the caller stops early
            held.enter_context(module.weights_cast(self.precision.dtype))
            for start in range(0, len(indices), _EXAMPLES_AT_ONCE):
                step = loader.prepare(indices[start:][:_EXAMPLES_AT_ONCE], self.limits)
                micros = self.with_prepass(step.micro_batches)
                # Shared prefixes make micro-batches smaller than their examples.
                done = np.linspace(0, step.tokens // self.world.size, len(micros) + 1, dtype=int)
                for micro, tokens in zip(micros, np.diff(done).tolist(), strict=True):
                    yield micro, self._loss(micro)
                    if advance:
                        advance(tokens)

    def mean_loss(
        self,
        examples: Examples,
        indices: np.ndarray,
        advance: Advance | None = None,
        algorithm: Algorithm | None = None,
    ) -> MeanLoss:
        sums = LossSums(self.world)
        for micro, loss in self.losses(examples, indices, algorithm, advance):
            sums.add(micro, loss)
        return sums.read()[0]

    def summed_log_probs(
        self, examples: Preferences, indices: np.ndarray, advance: Advance | None = None
    ) -> np.ndarray:
        """[examples, 2]: of both answers of each. It is the same on every device."""
        scored, sums = [], []
        for micro, loss in self.losses(examples, indices, _BothAnswers(), advance):
            scored += [example.index for example in micro.batch.examples]
            sums.append(loss.figures["sums"])
        own = dict(zip(scored, torch.cat(sums).view(-1, 2).tolist(), strict=True))
        found = {index: pair for each in self.world.gather(own) for index, pair in each.items()}
        return np.array([found[index] for index in indices.tolist()], "<f4")

    def with_prepass(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """The micro-batches, each with the metrics of their algorithm's prepass over them all."""
        algorithm = micro_batches[0].batch.algorithm
        if not (algorithm and algorithm.prepass):
            return micro_batches
        sums = LossSums(self.world)
        for micro in micro_batches:
            batch = self.module.collate(micro.batch.examples, algorithm.prepass)
            prepass = replace(micro, batch=batch)
            sums.add(prepass, self._loss(prepass))
        metrics = sums.read()[0].figures
        return [replace(m, batch=m.batch._replace(prepass=metrics)) for m in micro_batches]

    @torch.no_grad()
    def _loss(self, micro: MicroBatch) -> Loss:
        precision, tiles = self.precision, self.module.recompute_without_gradients(sum(micro.sizes))
        with self.module.patched(tiles), matmul_backend(precision.device), precision.autocast():
            return self.module(micro.batch.to(precision.device))


class _BothAnswers(Objective):
    def sequences(self, example: Preference) -> Sequence[Sample]:
        return example.samples

    def loss(self, scores: Scores) -> Loss:
        sums = scores.sums()
        return Loss(-sums.sum(), {"sums": sums})
