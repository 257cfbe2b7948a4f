"""The engine: a model on its devices, and one step of it. Draw a batch, get gradients, update."""

import gc
import logging
import math
import time
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..algorithms.on_policy import OnPolicy
from ..batching.loader import Loader, MicroBatch, Prepare, StepBatch
from ..batching.micro_batches import MicroBatchLimits
from ..batching.order import SampleOrder
from ..checkpoints.origin import starting_weights
from ..distributed import shards
from ..distributed.world import World
from ..distributed.wrapping import distribute
from ..forward.cpu.products import matmul_backend
from ..forward.fast_path import CompileFor, choose_path
from ..forward.language_model import LanguageModelWithLoss
from ..forward.long_context import MIN_LONG_TOKENS
from ..forward.model import ModelWithLoss
from ..models.shape import ModelShape
from ..models.weights import cast_weights
from ..optim.optimizers import OptimizerChoice, build_optimizers
from ..optim.precision import Precision
from ..planning.devices import peak_flops
from ..planning.placement import require_shardable
from ..records import Event, Method, OnEvent, Placement
from ..settings.hardware import Recompute
from ..system.allocator import keep_freed_memory
from ..system.internals import enable_expandable_segments
from ..system.memory import is_out_of_memory
from .forward_only import ForwardOnly, LossSums
from .memory import DoesNotFit, MicroBatchSizer, conditions, estimate_limits, must_fit
from .reference_cache import ReferenceCache
from .reference_model import load_reference
from .rollouts import RolloutSampler
from .setup import Setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gradients:
    """The totals of a step whose gradients are now on the parameters."""

    batch: StepBatch
    loss: float
    norm: float
    flops: float = 0.0
    scale: float = 1.0  # fp16's loss scale
    figures: Mapping[str, float] = field(default_factory=dict)
    wait_seconds: float = 0.0  # for the loader

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class Engine:
    """Every device builds one, and calls its methods together.

    `folder` is the run's, and keeps the memory limits that it finds. `reference_folder` keeps the
    precomputed reference scores, and may be shared by runs that start from the same model.
    """

    def __init__(
        self,
        module: ModelWithLoss,
        setup: Setup,
        total_steps: int,
        placement: Placement,
        world: World,
        *,
        optimizer: OptimizerChoice = None,
        folder: Path | None = None,
        reference_folder: Path | None = None,
    ) -> None:
        hardware, recipe = setup.settings.hardware, setup.recipe
        self.module, self.setup, self.total_steps = module, setup, total_steps
        self.placement, self.world = placement, world
        self.precision = Precision.choose(recipe.precision, world.device)
        self.start = world.broadcast(world.is_main and starting_weights(module.model, folder))
        if world.device.type == "cpu":
            keep_freed_memory()
        else:
            enable_expandable_segments()
        if placement.sharded:
            require_shardable(ModelShape.of_any(module.model), recipe)
        with must_fit("the model's weights"):
            if self.precision.trained_dtype != torch.float32:
                cast_weights(module, self.precision.trained_dtype)
            self.parallel = distribute(module, world, placement, hardware, self.precision.dtype)
            shape = self._choose_path()
            self.parallel.begin(module.has_unused_weights)
        # Counted now, as an export merges an adapter away.
        self._size = shape or ModelShape.of_any(module.model)
        self.optimizers = build_optimizers(module.model, recipe, optimizer)
        self.loader = Loader(
            setup.examples, module, world, workers=hardware.workers, prefetch=hardware.prefetch
        )
        self.sizer = MicroBatchSizer(
            self._estimate_limits(shape, module.compiled),
            max_recompute=min(hardware.recompute_levels[-1], module.max_recompute),
            path=folder and folder / f"limits-{conditions(hardware, placement)}.json",
            retry_is_cheap=world.size == 1 and not self.parallel.sharded,
            is_main=world.is_main,
        )
        self.references = ReferenceCache(
            setup, total_steps, reference_folder, self.start, self.forward_only
        )
        self.sampler: RolloutSampler | None = None
        if isinstance(module, LanguageModelWithLoss):
            if setup.algorithm.holds_reference:
                reference = load_reference(setup, self.parallel, self.precision, self.start)
                module.set_reference(reference)
            if isinstance(setup.algorithm, OnPolicy):
                self.sampler = RolloutSampler(module, setup, self.parallel, self.precision)

    @property
    def model(self) -> nn.Module:
        return self.module.model

    @property
    def method(self) -> Method:
        module, recipe, one_device = self.module, self.setup.recipe, None
        if isinstance(module, LanguageModelWithLoss):
            one_device = peak_flops(self.placement.device_name, self.precision.name)
        return Method(
            placement=self.placement,
            objective=recipe.objective,
            lr=recipe.lr,
            batch_size=recipe.batch_size,
            passes=recipe.passes,
            replay=recipe.replay,
            word_dropout=recipe.word_dropout,
            precision=self.precision.name,
            fast_path=module.padded_because is None,
            padded_because=module.padded_because,
            attention=module.attention,
            compiled=module.compiled,
            fallbacks=module.fallbacks,
            micro_batch_tokens=self.sizer.limits.tokens,
            parameters=self._size.parameters,
            trainable_parameters=self._size.trainable,
            peak_flops=one_device and one_device * self.world.size,
        )

    def restart(self, setup: Setup, total_steps: int) -> None:
        """Take another length and lr, with a new optimizer. The weights stay as they are."""
        self.setup, self.total_steps = setup, total_steps
        self.optimizers.reset()
        self.optimizers = build_optimizers(self.model, setup.recipe, None)

    def draw(self, step: int, last: int, order: SampleOrder, on_event: OnEvent) -> Prepare:
        """Fix the step's examples: stored ones, or answers sampled from the current weights."""
        if self.sampler:
            return self.sampler.draw(step, last, order.draws(step)[1], on_event)
        return partial(self.loader.step, step, last, order)

    def worst_case(self, indices: np.ndarray, limits: MicroBatchLimits) -> StepBatch:
        """A batch of these examples, to measure memory on. Nothing is sampled for it."""
        return (self.sampler.longest_batch if self.sampler else self.loader.prepare)(
            indices, limits
        )

    def gradients(
        self, step: int, prepare: Prepare, on_event: OnEvent, scale: float = 1.0
    ) -> Gradients:
        """Of the mean loss over the whole step. Out of memory, the same examples are cut finer."""
        waited = 0.0
        while True:
            began, batch = time.perf_counter(), prepare(self.sizer.limits)
            waited += time.perf_counter() - began
            # Dropout and noise, like the samples, follow from the seed and the step alone.
            entropy = np.random.SeedSequence([self.setup.recipe.seed, step, self.world.rank])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            try:
                gradients = self._gradients(batch, scale, waited)
                self.sizer.record_success()
                return gradients
            except DoesNotFit as failure:
                message = self.sizer.tighten(failure)
                on_event(Event(step=step, kind="out_of_memory", message=message))
            gc.collect()
            self.parallel.abandon_step()
            torch.cuda.empty_cache()

    def update(self, gradients: Gradients, lr_factor: float) -> None:
        """Unscale and clip the gradients, and take the optimizer's step."""
        clip = self.setup.recipe.clip
        shrink = min(1.0, clip / (gradients.norm + 1e-6)) if clip else 1.0
        with must_fit("the optimizer's state"):
            if (factor := shrink / gradients.scale) != 1:
                for gradient in self._all_gradients():
                    shards.local(gradient).mul_(factor)
            self.optimizers.step(lr_factor)

    @contextmanager
    def forward_only(self) -> Generator[ForwardOnly]:
        limits = self.sizer.limits.model_copy(update={"passes": 1})
        yield ForwardOnly(self.module, self.precision, self.world, limits)
        self.parallel.reshard()

    def whole_model(self) -> Any:
        """The model with all its weights and no wrapper, on the main process; elsewhere None."""
        assembled = self.parallel.assemble()
        return assembled and assembled.model

    def _gradients(self, batch: StepBatch, scale: float, waited: float) -> Gradients:
        world, limits = self.world, self.sizer.limits
        self.module.train()
        self.parallel.clear_gradients()
        real = [micro.batch for micro in batch.micro_batches if micro.sizes]
        weight, flops = world.sum([sum(b.weight for b in real), sum(b.flops for b in real)])
        factor = scale * world.size / (weight or 1)  # the all-reduce averages, and a sum is wanted
        with self.module.weights_cast(self.precision.dtype):
            no_grad = ForwardOnly(self.module, self.precision, world, limits)
            sums = self._accumulate(no_grad.with_prepass(batch.micro_batches), limits, factor)
        norm = shards.whole(torch.nn.utils.get_total_norm(self._all_gradients()))
        mean, (norm,) = sums.read(norm.to(world.device))  # the step's one device synchronisation
        return Gradients(batch, mean.loss, norm / scale, flops, scale, mean.figures, waited)

    def _accumulate(
        self, micro_batches: list[MicroBatch], limits: MicroBatchLimits, factor: float
    ) -> LossSums:
        sums, device = LossSums(self.world), self.world.device
        too_large: list[int] = []
        reducing = self.parallel.sharded  # whether other devices are waiting on this one
        for micro in micro_batches:
            last = micro is micro_batches[-1]
            batch = micro.batch._replace(factor=factor if micro.sizes else 0.0)
            try:
                with (
                    self.parallel.accumulating(last),
                    self.module.patched(limits.recomputes(sum(micro.sizes))),
                    matmul_backend(device),
                ):
                    with self.precision.autocast():
                        loss = self.parallel.forward(batch.to(device))
                    # The last backward pass reduces, so this is the last moment to back out.
                    if last and not self.parallel.sharded:
                        self._agree_that_it_fits(too_large)
                        reducing = self.world.size > 1
                    (loss.summed * batch.factor).backward()
                    sums.add(micro, loss)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                too_large, loss = micro.sizes or [1], None
                break
        if too_large and reducing:
            raise DoesNotFit(too_large, agreed=False)
        if too_large:
            self._agree_that_it_fits(too_large)
        return sums

    def _agree_that_it_fits(self, too_large: list[int]) -> None:
        if self.world.max([bool(too_large)])[0]:
            raise DoesNotFit(max(self.world.gather(too_large), key=sum), agreed=True)

    def _all_gradients(self) -> list[Tensor]:
        return [p.grad for p in self.module.parameters() if p.grad is not None]

    def _estimate_limits(self, shape: ModelShape | None, compiled: bool) -> MicroBatchLimits:
        limits = estimate_limits(shape, self.setup, self.placement, self.precision, compiled)
        return self.world.broadcast(limits)

    def _choose_path(self) -> ModelShape | None:
        """Returns the shape of a language model."""
        module, hardware, compile_for = self.module, self.setup.settings.hardware, None
        if not isinstance(module, LanguageModelWithLoss):
            module.compile_layers(hardware.compile == "on")
            return None
        if hardware.compiles(self.placement.device):
            limits = self._estimate_limits(module.shape, compiled=True)
            compile_for = CompileFor(limits.tokens, hardware.activation_checkpointing != "off")
        choose_path(
            module,
            self.setup.examples.first_samples(),
            self.precision,
            self.world,
            packed=hardware.fast_path,
            compile_for=compile_for,
            sharded=self.parallel.sharded,
            long_context=self._may_need_tiles(),
        )
        self.parallel.reshard()
        for fallback in module.fallbacks if self.world.is_main else ():
            log.warning("%s", fallback)
        return module.shape

    def _may_need_tiles(self) -> bool:
        levels = self.setup.settings.hardware.recompute_levels
        is_long = self.setup.examples.longest >= MIN_LONG_TOKENS
        return levels[-1 if is_long else 0] >= Recompute.TILES
