"""How many tokens one forward pass may hold on this device, and what to do when it may not."""

from pathlib import Path

import torch

from ..errors import TransientError, UserError
from ..memory import free_host_memory
from ..models.shape import ModelShape
from ..planning.memory_estimate import activation_bytes
from ..planning.placement import Workload
from ..recipe import Recipe
from ..records import Placement
from ..settings.hardware import HardwareSettings
from .cutting import Limits
from .precision import Precision
from .stepper import DoesNotFit

# On a CPU the budget depends on the model alone, so that every run adds in the same order.
_CPU_ACTIVATION_BYTES = 3 * 2**29
_CPU_BUSY = range(512, 4096)


def first_limits(
    shape: ModelShape | None,
    recipe: Recipe,
    hardware: HardwareSettings,
    placement: Placement,
    precision: Precision,
) -> Limits:
    """An estimate, which the dry run tests on the longest batch. `shape` is a language model's."""
    if shape is None:
        tokens, fits = recipe.growth.max_batch_size if recipe.growth else recipe.batch_size, None
    elif precision.device.type == "cuda":
        memory = torch.cuda.get_device_properties(precision.device).total_memory
        tokens, fits = Workload(hardware, shape, recipe, 0).gpu_budget(placement, memory)
    else:
        each = activation_bytes(shape, "fp32", checkpointing=False)
        tokens = _within(_CPU_BUSY, _CPU_ACTIVATION_BYTES // each)
        fits = free_host_memory() // (2 * each * placement.devices // placement.nodes)
    return Limits(
        tokens=hardware.micro_batch_tokens or tokens,
        samples=hardware.micro_batch_size,
        passes=hardware.accumulation or 1,
        recompute_above={"auto": fits, "on": 0, "off": None}[hardware.activation_checkpointing],
    )


class Fitting:
    """The limits in force. Tightened ones are noted in a file, so a restart begins with them."""

    def __init__(self, limits: Limits, may_recompute: bool, notes: Path | None) -> None:
        self.limits = Limits.read(notes) if notes and notes.exists() else limits
        self.may_recompute, self.notes = may_recompute, notes

    def tighten(self, failure: DoesNotFit) -> str:
        """Make room for the micro-batch that failed, and say how."""
        tokens = sum(failure.sizes)
        tighter = self.limits.tightened(failure.sizes, self.may_recompute)
        if tighter is None:
            raise nothing_fits(f"one sample of {tokens:,} tokens", self.may_recompute)
        self.limits = tighter
        if self.notes:
            tighter.write(self.notes)
        remedy = f"Steps are now cut into micro-batches of {tighter.tokens:,} tokens"
        if len(failure.sizes) == 1:
            remedy += ", with activation checkpointing for longer samples"
        message = f"A micro-batch of {tokens:,} tokens ran out of memory. {remedy}."
        if not failure.agreed:  # the other devices are inside a collective, and cannot back out
            raise TransientError(f"{message} All devices start again from the last checkpoint.")
        return message


def nothing_fits(what: str, may_recompute: bool = True) -> UserError:
    first = "" if may_recompute else "hardware.activation_checkpointing: auto, "
    return UserError(
        f"The device's memory does not hold {what}. What would make room: {first}a lower "
        "data.max_length, model.lora, train.optimizer: adamw-8bit, hardware.strategy: full on more "
        "devices, or hardware.offload. `fournee plan NAME --gpu GPU` estimates each."
    )


def _within(bounds: range, value: int) -> int:
    return min(max(value, bounds.start), bounds.stop)
