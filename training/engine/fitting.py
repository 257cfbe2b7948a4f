"""How many tokens one forward pass may hold on this device, and what to do when it may not."""

from contextlib import suppress
from pathlib import Path

import torch

from ..errors import TransientError, UserError
from ..models.shape import ModelShape, teacher_shape
from ..planning.memory_estimate import activation_bytes
from ..planning.placement import Workload
from ..recipe import Recipe
from ..records import Placement
from ..settings.hardware import HardwareSettings
from ..system.memory import free_host_memory
from .cutting import Limits
from .precision import Precision
from .stepper import DoesNotFit

# On a CPU the budget does not depend on free memory, so that every run adds in the same order.
_CPU_ACTIVATION_BYTES = 3 * 2**29
_CPU_ADAPTER_BYTES = 2**29  # an adapter is chosen to save memory
_CPU_BUSY = range(512, 4096)
_TREE_BUDGETS = 3
_CUTS = (7 / 8, 3 / 4, 1 / 2)  # of the budget, for each failure in a row
_STEPS_TO_TRY_AGAIN = 100


def first_limits(
    shape: ModelShape | None,
    recipe: Recipe,
    hardware: HardwareSettings,
    placement: Placement,
    precision: Precision,
    longest: int,
) -> Limits:
    """An estimate, which the dry run tests on the longest batch.

    `shape` is a language model's, and `longest` the size of the largest sample.
    """
    if shape is None:
        tokens, fits = recipe.growth.max_batch_size if recipe.growth else recipe.batch_size, None
    elif precision.device.type == "cuda":
        memory = torch.cuda.get_device_properties(precision.device).total_memory
        work = Workload(hardware, shape, recipe, longest, teacher=teacher_shape(recipe))
        tokens, fits = work.gpu_budget(placement, memory)
    else:
        each = activation_bytes(shape, "fp32", checkpointing=False)
        mostly_frozen = 2 * shape.trainable < shape.parameters
        room = _CPU_ADAPTER_BYTES if mostly_frozen else _CPU_ACTIVATION_BYTES
        tokens = _within(_CPU_BUSY, room // each)
        fits = free_host_memory() // (2 * each * placement.devices // placement.nodes)
    # A GPU has room for more only by recomputing, which costs less than repeating a long start.
    roomy = precision.device.type == "cpu" or hardware.activation_checkpointing == "auto"
    tree_tokens = max(_TREE_BUDGETS * tokens, longest + tokens)  # the longest may have branches too
    return Limits(
        tokens=hardware.micro_batch_tokens or tokens,
        tree_tokens=tree_tokens if roomy and not hardware.micro_batch_tokens else None,
        samples=hardware.micro_batch_size,
        passes=hardware.accumulation or 1,
        recompute_above={"auto": fits, "on": 0, "off": None}[hardware.activation_checkpointing],
    )


class Fitting:
    """The limits in force. Changed ones are noted in a file, so a restart begins with them.

    Memory may have run out for a passing reason, such as another program on the card. Where a
    second failure `costs_little`, the earlier budget is tried again, at ever longer intervals.
    """

    def __init__(
        self,
        limits: Limits,
        may_recompute: bool,
        notes: Path | None,
        costs_little: bool = False,
        leads: bool = True,
    ) -> None:
        self.limits = _noted(notes) or limits
        self.may_recompute, self.notes, self.costs_little = may_recompute, notes, costs_little
        self.leads = leads  # every device has the same limits, and one writes them
        self._roomiest = max(self.limits, limits, key=lambda each: each.tokens)
        self._failures, self._calm_steps, self._patience = 0, 0, _STEPS_TO_TRY_AGAIN

    def note_fit(self) -> None:
        self._failures, self._calm_steps = 0, self._calm_steps + 1
        if (
            self.costs_little
            and self.limits != self._roomiest
            and self._calm_steps >= self._patience
        ):
            self._adopt(self._roomiest)
            self._patience *= 4

    def widen(self, tokens: int) -> None:
        """To a budget that was measured. Micro-batches that are not recomputed stay so."""
        limits = self.limits
        above = limits.recompute_above
        if above is not None and not limits.recomputes(limits.tokens):
            above = max(above, tokens)
        self._roomiest = limits.model_copy(update={"tokens": tokens, "recompute_above": above})
        self._adopt(self._roomiest)

    def _adopt(self, limits: Limits) -> None:
        self.limits = limits
        if self.notes and self.leads:
            limits.write(self.notes)

    def tighten(self, failure: DoesNotFit) -> str:
        """Make room for the micro-batch that failed, and say how."""
        tokens, before = sum(failure.sizes), self.limits
        # Most failures are near misses. One that restarts all devices must not come twice.
        share = _CUTS[min(self._failures + (not failure.agreed), len(_CUTS) - 1)]
        self._failures, self._calm_steps = self._failures + 1, 0
        tighter = self.limits.tightened(failure.sizes, self.may_recompute, share)
        if tighter is None:
            raise nothing_fits(f"one sample of {tokens:,} tokens", self.may_recompute)
        self._adopt(tighter)
        most = (tighter.tokens == before.tokens and tighter.tree_tokens) or tighter.tokens
        remedy = f"Steps are now cut into micro-batches of {most:,} tokens"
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


def _noted(path: Path | None) -> Limits | None:
    """Limits can be found again, so a damaged file counts as missing."""
    with suppress(OSError, ValueError, UserError):
        return Limits.read(path) if path else None
    return None


def _within(bounds: range, value: int) -> int:
    return min(max(value, bounds.start), bounds.stop)
