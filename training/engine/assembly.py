"""Puts together what the loop is handed. Fine-tuning, pretraining and sharding differ only here."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..allocator import keep_freed_memory
from ..errors import UserError
from ..memory import is_out_of_memory
from ..models.shape import ModelShape
from ..parallel.world import World
from ..parallel.wrapping import spread
from ..planning.devices import peak_flops
from ..recipe import Recipe
from ..records import Event, Method, Placement
from ..settings.hardware import HardwareSettings
from ..settings.train import CheckpointSettings, RepairSettings, ValidationSettings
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
        try:
            self.parallel = spread(module, world, placement, hardware, self.precision.dtype)
        except torch.OutOfMemoryError as error:
            raise nothing_fits("the model's weights") from error

        shape = self._choose_path(module) if isinstance(module, LanguageModelWithLoss) else None
        compile_by_default = shape is not None and world.device.type == "cuda"
        if {"auto": compile_by_default, "on": True, "off": False}[hardware.compile]:
            module.compile_layers()
        self.optimizers = build_optimizers(module.model, recipe, optimizer)
        self.stepper = Stepper(module, self.parallel, self.optimizers, self.precision)
        self.loader = Loader(examples, module.collate, world, hardware.workers, hardware.prefetch)
        self.fitting = Fitting(
            world.follow(first_limits(shape, recipe, hardware, placement, self.precision)),
            may_recompute=hardware.activation_checkpointing != "off",
            notes=folder and folder / f"limits-{conditions(hardware, placement)}.json",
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
            precision=self.precision.name,
            fast_path=self.module.padded_because is None,
            padded_because=self.module.padded_because,
            attention=self.module.attention,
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
                return batch, self.stepper.gradients(batch, self.fitting.limits, scale)
            except DoesNotFit as failure:
                tell(Event(step=step, kind="out_of_memory", message=self.fitting.tighten(failure)))
            self.stepper.release_memory()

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

    def _choose_path(self, module: LanguageModelWithLoss) -> ModelShape:
        if self.settings.hardware.fast_path:
            first = [self.examples.get(index) for index in range(min(2, len(self.examples)))]
            choose_path(module, first, self.precision)
            self.parallel.rest()
        else:
            module.padded_because = "hardware.fast_path is off"
        return module.shape


def conditions(hardware: HardwareSettings, placement: Placement) -> str:
    """A digest of what a run's speed and memory depend on, beside the experiment itself."""
    where = placement.model_dump(exclude={"reason", "device"})
    described = f"{hardware.identity('dry_run')} {where} {torch.get_num_threads()}"
    return hashlib.sha256(described.encode()).hexdigest()[:12]
