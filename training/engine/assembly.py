"""Puts together what the loop is handed. Fine-tuning, pretraining and sharding differ only here."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..distributed.world import World
from ..distributed.wrapping import spread
from ..errors import UserError
from ..models.shape import ModelShape
from ..planning.devices import peak_flops
from ..planning.placement import EFFICIENT_TOKENS, USABLE_SHARE, require_shardable
from ..recipe import Recipe
from ..records import Event, Method, Placement
from ..settings.hardware import HardwareSettings
from ..settings.train import CheckpointSettings, RepairSettings, ValidationSettings
from ..system.allocator import keep_freed_memory
from ..system.internals import enable_expandable_segments
from ..system.memory import is_out_of_memory, usable_gpu_memory
from .cutting import Limits
from .examples import Examples
from .fitting import Fitting, first_limits, nothing_fits
from .language import LanguageModelWithLoss
from .loader import Loader, StepBatch
from .model_with_loss import ModelWithLoss
from .optimizers import OptimizerChoice, build_optimizers
from .path_choice import choose_path
from .precision import Precision
from .stepper import DoesNotFit, Gradients, Means, Stepper
from .validation import mean_loss

log = logging.getLogger(__name__)

_BUDGET_TRIALS = 3
_EXAMPLES_TO_FILL_FROM = 2**16


@dataclass(frozen=True)
class RunSettings:
    recipe: Recipe
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    repair: RepairSettings = field(default_factory=RepairSettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)


class Engine:
    """A model on its devices, with its data and optimizer: all that a step needs.

    `folder` keeps the memory limits that a run finds, for each kind of hardware.
    """

    def __init__(
        self,
        module: ModelWithLoss,
        examples: Examples,
        held_out: Examples | None,
        settings: RunSettings,
        placement: Placement,
        world: World,
        *,
        optimizer: OptimizerChoice = None,
        folder: Path | None = None,
    ) -> None:
        if not len(examples):
            raise UserError("There is nothing to train on: the training data is empty.")
        hardware, recipe = settings.hardware, settings.recipe
        self.module, self.examples, self.held_out = module, examples, held_out
        self.settings, self.placement, self.world = settings, placement, world
        self.precision = Precision.choose(recipe.precision, world.device)
        if world.device.type == "cpu":
            keep_freed_memory()
        else:
            enable_expandable_segments()
        if placement.sharded:
            require_shardable(ModelShape.of_any(module.model), recipe)
        try:
            self.parallel = spread(module, world, placement, hardware, self.precision.dtype)
            shape = self._choose_path()
            self.parallel.begin(module.has_idle_weights)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise nothing_fits("the model's weights") from error
            raise
        self.optimizers = build_optimizers(module.model, recipe, optimizer)
        self.stepper = Stepper(module, self.parallel, self.optimizers, self.precision)
        self.loader = Loader(
            examples, module.collate, world, hardware.workers, hardware.prefetch, module.divide
        )
        self.fitting = Fitting(
            self._first_limits(shape, module.compiled),
            may_recompute=hardware.activation_checkpointing != "off",
            notes=folder and folder / f"limits-{conditions(hardware, placement)}.json",
            costs_little=world.size == 1 and not self.parallel.sharded,
            leads=world.leads,
        )
        # Counted now, as an export merges an adapter away.
        size = shape or ModelShape.of_any(module.model)
        self._parameters, self._trainable = size.parameters, size.trainable
        one_device = peak_flops(placement.device_name, self.precision.name) if shape else None
        self._peak_flops = one_device and one_device * world.size

    @property
    def model(self) -> nn.Module:
        return self.module.model

    @property
    def method(self) -> Method:
        return Method(
            placement=self.placement,
            objective=self.settings.recipe.objective,
            precision=self.precision.name,
            fast_path=self.module.padded_because is None,
            padded_because=self.module.padded_because,
            attention=self.module.attention,
            compiled=self.module.compiled,
            fallbacks=self.module.fallbacks,
            micro_batch_tokens=self.fitting.limits.tokens,
            parameters=self._parameters,
            trainable_parameters=self._trainable,
            peak_flops=self._peak_flops,
        )

    def gradients(
        self,
        step: int,
        fetch: Callable[[Limits], StepBatch],
        scale: float,
        tell: Callable[[Event], None],
    ) -> tuple[StepBatch, Gradients]:
        """Cut the same samples finer until they fit."""
        while True:
            batch = fetch(self.fitting.limits)
            # Dropout and noise, like the samples, follow from the seed and the step alone.
            entropy = np.random.SeedSequence([self.settings.recipe.seed, step, self.world.rank])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            try:
                gradients = self.stepper.gradients(batch, self.fitting.limits, scale)
                self.fitting.note_fit()
                return batch, gradients
            except DoesNotFit as failure:
                tell(Event(step=step, kind="out_of_memory", message=self.fitting.tighten(failure)))
            self.stepper.release_memory()

    def raise_budget(self, step: int, tell: Callable[[Event], None]) -> None:
        """On a GPU, fill the memory that the estimate left idle, by measuring full micro-batches.

        Every device must call this together, once an update has made the optimizer's state.
        """
        device, fitting = self.world.device, self.fitting
        chosen = self.settings.hardware.micro_batch_tokens
        if device.type != "cuda" or chosen or not isinstance(self.module, LanguageModelWithLoss):
            return
        for trial in range(_BUDGET_TRIALS):
            before = fitting.limits
            torch.cuda.reset_peak_memory_stats(device)
            batch, _ = self.gradients(step, self._full_micro_batches, 1.0, tell)
            peak, resting = (
                torch.cuda.max_memory_allocated(device),
                torch.cuda.memory_allocated(device),
            )
            held = max(micro.batch.tokens for micro in batch.micro_batches)
            # All that comes and goes is put down to the tokens, so this errs on the safe side.
            room = USABLE_SHARE * usable_gpu_memory(device) - resting
            fit = min(held * room / max(1, peak - resting), EFFICIENT_TOKENS.stop)
            tokens = int(-self.world.max([-fit])[0])
            last = trial == _BUDGET_TRIALS - 1  # it only tries the budget that the others found
            if last or fitting.limits != before or tokens < 1.02 * before.tokens:
                return
            fitting.widen(tokens)

    def _full_micro_batches(self, limits: Limits) -> StepBatch:
        """Two a device, as the second must fit beside the first one's gradients."""
        sizes = self.examples.sizes[:_EXAMPLES_TO_FILL_FROM]
        usual = np.flatnonzero(sizes <= max(limits.tokens, sizes.min()))
        count = np.searchsorted(np.cumsum(sizes[usual]), 1.9 * limits.tokens * self.world.size)
        return self.loader.prepare(usual[: max(1, int(count))], limits)

    def update(self, gradients: Gradients, rate_factor: float) -> None:
        try:
            self.stepper.update(gradients, self.settings.recipe.clip, rate_factor)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise nothing_fits("the optimizer's state") from error
            raise

    def validate(self, indices: np.ndarray) -> Means:
        """On these of the held-out examples."""
        assert self.held_out is not None
        limits = self.fitting.limits.model_copy(update={"passes": 1})
        means = mean_loss(self.module, self.held_out, indices, limits, self.precision, self.world)
        self.parallel.rest()
        return means

    def whole_model(self) -> Any:
        """The model with all its weights and no wrapper, on the leader; elsewhere None."""
        assembled = self.parallel.assemble()
        return assembled and assembled.model

    def _first_limits(self, shape: ModelShape | None, compiled: bool) -> Limits:
        recipe, longest = self.settings.recipe, self.examples.longest
        hardware = self.settings.hardware.model_copy(
            update={"compile": "on" if compiled else "off"}
        )
        return self.world.follow(
            first_limits(shape, recipe, hardware, self.placement, self.precision, longest)
        )

    def _choose_path(self) -> ModelShape | None:
        """Returns the shape of a language model."""
        module, hardware = self.module, self.settings.hardware
        if not isinstance(module, LanguageModelWithLoss):
            module.compile_layers(hardware.compile == "on")
            return None
        compiles = hardware.compiles(self.placement.device)
        choose_path(
            module,
            [self.examples.get(index) for index in range(min(2, len(self.examples)))],
            self.precision,
            self.world,
            packed=hardware.fast_path,
            compile_for=self._first_limits(module.shape, compiled=True) if compiles else None,
            sharded=self.parallel.sharded,
        )
        self.parallel.rest()
        for fallback in module.fallbacks if self.world.leads else ():
            log.warning("%s", fallback)
        return module.shape


def conditions(hardware: HardwareSettings, placement: Placement) -> str:
    """A digest of what a run's speed and memory depend on, beside the experiment itself."""
    where = placement.model_dump(exclude={"reason", "device"})
    described = f"{hardware.identity('dry_run')} {where} {torch.get_num_threads()}"
    return hashlib.sha256(described.encode()).hexdigest()[:12]
