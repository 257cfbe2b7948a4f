"""The trial: does a faster path give the loss and the gradients of the plain one?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..algorithms.base import CrossEntropy
from ..distributed import shards
from ..distributed.world import World
from ..optim.precision import Precision
from ..sample import Sample
from ..settings.hardware import Recompute
from ..system.memory import is_out_of_memory
from .cpu.products import matmul_backend
from .language_model import LanguageModelWithLoss

_ELEMENTS_COMPARED = 2**16  # of each gradient; a second copy of them all might not fit


class TrialResult(NamedTuple):
    name: str
    loss_gap: float  # relative
    gradient_gap: float  # relative, for the weight that is furthest off
    fault: str | None


class _Outcome(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


@dataclass
class Trial:
    """Compares the module as it is set up now with what it was when the trial was made."""

    module: LanguageModelWithLoss
    samples: Sequence[Sample]
    precision: Precision
    world: World
    gradients: bool
    training: bool
    recompute: Recompute = Recompute.NOTHING
    may_drop_gradients: bool = False  # if they do not fit in memory

    def __post_init__(self) -> None:
        self.noisy = self.training and self._draws_random_numbers()
        self.expected = self._outcome()

    def check(self, name: str = "") -> TrialResult:
        try:
            if self.noisy:  # dropout cannot be compared, but it must run
                self._run(training=True, backward=self.gradients)
            found = self._outcome()
        except Exception as error:  # an architecture or a kernel may object in any way at all
            if is_out_of_memory(error):
                raise
            check = TrialResult(name, math.nan, math.nan, describe_failure(error))
        else:
            check = self._compare(name, found)
        return check._replace(fault=next(filter(None, self.world.gather(check.fault)), None))

    def _compare(self, name: str, found: _Outcome) -> TrialResult:
        loss, own = found.loss, self.expected.loss
        loss_gap = abs(loss - own) / max(abs(own), 1.0)
        gaps = _gradient_gaps(found.gradients, self.expected.gradients)
        worst = max(gaps, key=gaps.__getitem__, default="")
        gap, fault = gaps.get(worst, 0.0), self._unsupported_attention()
        if not (fault or loss_gap <= self.precision.tolerance):
            fault = f"the loss ({loss:.6g}) differs from its own ({own:.6g})"
        if not fault and gap > self.precision.gradient_tolerance:
            fault = f"the gradient of {worst} differs from its own by {gap:.1%}"
        return TrialResult(name, loss_gap, gap, fault)

    def _unsupported_attention(self) -> str | None:
        module, seen = self.module, self.module.last_attention
        if module.kernel is None or module.compiled:  # compiled layers record no calls
            return None
        if seen is None or len(seen.calls) < module.shape.layers:
            return "some of its layers do not use transformers' attention interface"
        if seen.unknown:
            return f"its attention takes {', '.join(sorted(seen.unknown))}"
        if any(module.shape.windows) and not any(call.window for call in seen.calls):
            return "its sliding window exists only as a mask"
        return None

    def _draws_random_numbers(self) -> bool:
        on_gpu = self.precision.device.type == "cuda"
        state = torch.cuda.get_rng_state if on_gpu else torch.get_rng_state
        before = state()
        self._run(training=True, backward=False)
        return not torch.equal(before, state())

    def _outcome(self) -> _Outcome:
        """In training mode where that is repeatable, so that what is compiled here serves later."""
        try:
            return self._run(self.training and not self.noisy, self.gradients)
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and self.gradients and self.may_drop_gradients):
                raise
        self.gradients = False  # a step has its own remedies, and says what would make room
        self.module.fallbacks.append("Gradients were not checked: the trial ran out of memory.")
        return self._outcome()

    def _run(self, training: bool, backward: bool) -> _Outcome:
        module, precision = self.module.train(training), self.precision
        # The head runs as it will in training, so that what is compiled here serves later.
        probe = CrossEntropy()
        probe.logit_temperature = module.algorithm.logit_temperature
        batch = module.collate(self.samples, probe).to(precision.device)
        batch = batch._replace(factor=1.0 if module.algorithm.is_cross_entropy else None)
        module.zero_grad()
        try:
            with (
                torch.set_grad_enabled(backward),
                module.weights_cast(precision.dtype),
                module.patched(self.recompute),
                matmul_backend(precision.device),
            ):
                with precision.autocast():
                    loss = module(batch).summed
                if backward:
                    loss.backward()
            named = module.model.named_parameters()
            kept = {name: _subsampled(p.grad) for name, p in named if p.grad is not None}
            return _Outcome(loss.item(), kept)
        finally:
            module.zero_grad()


def describe_failure(error: Exception) -> str:
    cause = " ".join(str(error).split())[:300].rstrip(".")
    return f"it fails ({type(error).__name__}: {cause})"


def _subsampled(gradient: Tensor) -> Tensor:
    own = shards.local(gradient).flatten()
    return own[:: len(own) // _ELEMENTS_COMPARED | 1].to(torch.float32, copy=True)


def _gradient_gaps(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """Some gradients, such as that of a key's bias, are rounding alone. So a gap counts against
    the weight's own gradient or a typical one, whichever is larger."""
    if not (found and expected):
        return {}
    pairs = [
        torch.stack([(found.get(n, 0) - own).norm(), own.norm()]) for n, own in expected.items()
    ]
    errors, sizes = np.array(torch.stack(pairs).flatten().tolist()).reshape(-1, 2).T
    if not (sizes.any() and np.isfinite(sizes).all()):  # fp16 may overflow, and has its own remedy
        return {}
    gaps = errors / np.maximum(sizes, np.median(sizes[sizes > 0]))
    return dict(zip(expected, np.nan_to_num(gaps, nan=math.inf).tolist(), strict=True))
