"""How many tokens one forward pass may hold on this device, and what to do when it may not."""

import hashlib
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ..batching.micro_batches import MicroBatchLimits
from ..errors import TransientError, UserError
from ..models.shape import ModelShape, teacher_shape
from ..optim.precision import Precision
from ..planning.memory_estimate import activation_bytes
from ..planning.placement import Workload
from ..records import Placement
from ..settings.hardware import HardwareSettings, Recompute
from ..system.memory import free_host_memory, is_out_of_memory
from .setup import Setup

# On a CPU the budget does not depend on free memory, so that every run adds in the same order.
_CPU_ACTIVATION_BYTES = 3 * 2**29
_CPU_ADAPTER_BYTES = 2**29  # an adapter is chosen to save memory
_CPU_TOKENS = range(512, 4096)
_TREE_BUDGETS = 3
_CUTS = (7 / 8, 3 / 4, 1 / 2)  # of the budget, for each failure in a row
_STEPS_TO_TRY_AGAIN = 100


class DoesNotFit(Exception):
    """A micro-batch ran out of memory. If `agreed`, every device raises this and can try again."""

    def __init__(self, sizes: list[int], agreed: bool) -> None:
        self.sizes, self.agreed = sizes, agreed


def estimate_limits(
    shape: ModelShape | None,
    setup: Setup,
    placement: Placement,
    precision: Precision,
    compiled: bool,
) -> MicroBatchLimits:
    """The dry run tests this estimate on the longest batch. `shape` is a language model's."""
    recipe, longest = setup.recipe, setup.examples.longest
    hardware = setup.settings.hardware.model_copy(update={"compile": "on" if compiled else "off"})
    if shape is None:
        tokens, fits = recipe.growth.max_batch_size if recipe.growth else recipe.batch_size, {}
    elif precision.device.type == "cuda":
        memory = torch.cuda.get_device_properties(precision.device).total_memory
        work = Workload(hardware, shape, recipe, longest, teacher=teacher_shape(recipe))
        tokens, fits = work.gpu_budget(placement, memory)[0], work.max_tokens(placement, memory)
    else:
        each = activation_bytes(shape, "fp32", checkpointing=False)
        mostly_frozen = 2 * shape.trainable < shape.parameters
        room = _CPU_ADAPTER_BYTES if mostly_frozen else _CPU_ACTIVATION_BYTES
        tokens = _clamp(_CPU_TOKENS, room // each)
        free = free_host_memory() // (2 * placement.devices // placement.nodes)
        levels = Recompute.NOTHING, Recompute.LAYERS  # offloading frees nothing on a CPU
        fits = {level: free // activation_bytes(shape, "fp32", level) for level in levels}
    # A GPU has room for more only by recomputing, which costs less than repeating a long prefix.
    allows_trees = precision.device.type == "cpu" or hardware.activation_checkpointing == "auto"
    tree_tokens = max(_TREE_BUDGETS * tokens, longest + tokens)  # the longest may have branches too
    limits = MicroBatchLimits(
        tokens=hardware.micro_batch_tokens or tokens,
        tree_tokens=tree_tokens if allows_trees and not hardware.micro_batch_tokens else None,
        samples=hardware.micro_batch_size,
        passes=hardware.accumulation or 1,
    )
    first, *further = hardware.recompute_levels
    above = {level: fits[Recompute(level - 1)] for level in further if level - 1 in fits}
    return limits.with_thresholds(above | ({first: 0} if first else {}))


class MicroBatchSizer:
    """The limits in force. Changed ones are saved to `path`, so a restart begins with them.

    Memory may have run out for a transient reason, such as another program on the GPU. Where a
    `retry_is_cheap`, the earlier budget is tried again, at ever longer intervals.
    """

    def __init__(
        self,
        limits: MicroBatchLimits,
        max_recompute: Recompute,
        path: Path | None,
        retry_is_cheap: bool = False,
        is_main: bool = True,
    ) -> None:
        self.limits = _saved_limits(path) or limits
        self.max_recompute, self.path, self.retry_is_cheap = max_recompute, path, retry_is_cheap
        self.is_main = is_main  # every device has the same limits, and one writes them
        self._largest = max(self.limits, limits, key=lambda each: each.tokens)
        self._failures, self._steps_since_failure, self._patience = 0, 0, _STEPS_TO_TRY_AGAIN

    def record_success(self) -> None:
        self._failures, self._steps_since_failure = 0, self._steps_since_failure + 1
        if (
            self.retry_is_cheap
            and self.limits != self._largest
            and self._steps_since_failure >= self._patience
        ):
            self._adopt(self._largest)
            self._patience *= 4

    def widen(self, tokens: int) -> None:
        """To a budget that was measured. Micro-batches that are not recomputed stay so."""
        self._largest = self.limits.widened(tokens)
        self._adopt(self._largest)

    def _adopt(self, limits: MicroBatchLimits) -> None:
        self.limits = limits
        if self.path and self.is_main:
            limits.write(self.path)

    def tighten(self, failure: DoesNotFit) -> str:
        """Make room for the micro-batch that failed, and say how."""
        tokens, before = sum(failure.sizes), self.limits
        # Most failures are near misses. One that restarts all devices must not come twice.
        share = _CUTS[min(self._failures + (not failure.agreed), len(_CUTS) - 1)]
        self._failures, self._steps_since_failure = self._failures + 1, 0
        tighter = self.limits.tightened(failure.sizes, self.max_recompute, share)
        if tighter is None:
            raise _out_of_memory(f"one sample of {tokens:,} tokens", bool(self.max_recompute))
        self._adopt(tighter)
        most = (tighter.tokens == before.tokens and tighter.tree_tokens) or tighter.tokens
        remedy = f"Steps are now cut into micro-batches of {most:,} tokens"
        if len(failure.sizes) == 1:
            remedy += f", with {tighter.recomputes(tokens).description} for longer samples"
        message = f"A micro-batch of {tokens:,} tokens ran out of memory. {remedy}."
        if not failure.agreed:  # the other devices are inside a collective, and cannot back out
            raise TransientError(f"{message} All devices restart from the last checkpoint.")
        return message


@contextmanager
def must_fit(what: str) -> Generator[None]:
    """For memory that smaller micro-batches would not free."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise _out_of_memory(what) from error
        raise


def conditions(hardware: HardwareSettings, placement: Placement) -> str:
    """A digest of what a run's speed and memory depend on, apart from the experiment itself."""
    where = placement.model_dump(exclude={"reason", "device"})
    described = f"{hardware.identity('dry_run')} {where} {torch.get_num_threads()}"
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def _out_of_memory(what: str, may_recompute: bool = True) -> UserError:
    first = "" if may_recompute else "hardware.activation_checkpointing: auto, "
    return UserError(
        f"The device's memory does not hold {what}. What would make room: {first}a lower "
        "data.max_length, model.lora, train.precision: pure-bf16, train.optimizer: adamw-8bit, "
        "hardware.strategy: full on more devices, or hardware.offload. `fournee plan NAME --gpu "
        "GPU` estimates each."
    )


def _saved_limits(path: Path | None) -> MicroBatchLimits | None:
    """Limits can be found again, so a damaged file counts as missing."""
    with suppress(OSError, ValueError, UserError):
        return MicroBatchLimits.read(path) if path else None
    return None


def _clamp(bounds: range, value: int) -> int:
    return min(max(value, bounds.start), bounds.stop)
