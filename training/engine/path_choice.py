"""Takes each way to speed a model up only if it gives the model's own loss and gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.store import Sample
from ..fastpath.attention import kernels_for
from ..fastpath.cpu.lean import lean_forwards
from ..fastpath.working_copies import worth_copying
from ..memory import is_out_of_memory
from ..models.layers import text_model
from ..models.lora import has_adapter
from ..objectives.sft import SFT
from ..parallel import shards
from ..parallel.world import World
from .language import LanguageModelWithLoss
from .model_with_loss import map_tensors
from .precision import Precision

_TRIAL_LENGTH = 32
_ELEMENTS_COMPARED = 2**16  # of each gradient; a second copy of them all might not fit


class KernelCheck(NamedTuple):
    name: str
    loss_gap: float  # relative
    gradient_gap: float  # relative, for the weight that is furthest off
    fault: str | None


class _Outcome(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


def choose_path(
    module: LanguageModelWithLoss,
    examples: Sequence[Any],
    precision: Precision,
    world: World | None = None,
    *,
    packed: bool = True,
    compiled: bool = False,
    sharded: bool = False,
    gradients: bool = True,
) -> None:
    """Set `module` up by trials on the start of the `examples`. All devices choose alike."""
    module.padded_because = _ruled_out(module) if packed else "hardware.fast_path is off"
    copies = gradients and not sharded and _copies_for(module, precision)
    if module.padded_because and not (copies or compiled):
        return
    first = [sample for example in examples for sample in module.objective.sequences(example)]
    samples = [_start_of(sample, _TRIAL_LENGTH - 7 * n) for n, sample in enumerate(first[:2])]
    was_training = module.training
    world = world or World(precision.device)
    trial = _Trial(module, _with_branches(samples), precision, world, gradients)
    if not module.padded_because:
        _choose_kernel(module, trial, compiled)
    if copies:
        module.copied = copies
        if fault := trial.check().fault:
            module.copied = []
            module.fallbacks.append(f"Weights are cast for each micro-batch, not once: {fault}.")
    if compiled:
        module.compile_layers()
        if fault := trial.check().fault:
            module.compile_layers(False)
            module.fallbacks.append(f"The layers are not compiled: {fault}.")
    module.train(was_training)


def check_kernels(
    model: nn.Module, samples: Sequence[Sample], precision: Precision, compiled: bool = False
) -> list[KernelCheck]:
    """Hold every kernel that the device offers against the model's own computation, on the
    samples and on a tree of branches from the first."""
    module, was_training = LanguageModelWithLoss(model), model.training
    trial = _Trial(module, _with_branches(samples), precision, World(precision.device), True)
    module.share_prefix, module.lean = not trial.noisy, _lean_for(module, precision)
    module.copied = _copies_for(module, precision)
    module.compile_layers(compiled)
    checks = []
    for name, module.kernel in kernels_for(precision.device, precision.dtype, compiled).items():
        checks.append(trial.check(name))
    model.train(was_training)
    return checks


def _choose_kernel(module: LanguageModelWithLoss, trial: "_Trial", compiled: bool) -> None:
    precision, passed_over = trial.precision, []
    module.lean = _lean_for(module, precision)
    for name, module.kernel in kernels_for(precision.device, precision.dtype, compiled).items():
        # With dropout or noise, each sample's copy of a shared prefix is different.
        module.share_prefix = not trial.noisy
        fault = trial.check().fault
        if fault and module.share_prefix:
            module.share_prefix, as_tree = False, fault
            if not (fault := trial.check().fault):
                module.fallbacks.append(f"Shared prefixes are computed for each sample: {as_tree}.")
        module.padded_because = fault
        if not fault:
            module.attention = name
            module.fallbacks += [f"{name} takes the place of {each}." for each in passed_over]
            return
        passed_over.append(f"{name}: {fault}")
    module.kernel, module.lean = None, {}


def _lean_for(module: LanguageModelWithLoss, precision: Precision) -> Any:
    serves = precision.device.type == "cpu" and precision.dtype == torch.float32
    return lean_forwards(module.model) if serves else {}


def _copies_for(module: LanguageModelWithLoss, precision: Precision) -> list[nn.Linear]:
    """An adapter's matrices are too small for their casts to matter."""
    serves = precision.dtype != torch.float32 and not has_adapter(module.model)
    return worth_copying(module.model) if serves else []


def _ruled_out(module: LanguageModelWithLoss) -> str | None:
    """What a short trial would not reveal."""
    model = module.causal
    config, head = model.config.get_text_config(), type(model.get_output_embeddings())
    if any(isinstance(part, nn.Conv1d) for part in text_model(model).modules()):
        return "its state-space or convolution layers would mix packed samples"
    if head is not nn.Linear and head.__name__ != "TrainableTokensWrapper":  # peft's, and linear
        return "its output head is not a plain linear layer"
    if getattr(config, "output_router_logits", False):
        return "it adds an auxiliary router loss"
    if getattr(config, "attention_chunk_size", None):
        return "it uses chunked attention"
    return None


@dataclass
class _Trial:
    """Compares the module as it is set up now with the plain one that it was at first."""

    module: LanguageModelWithLoss
    samples: Sequence[Sample]
    precision: Precision
    world: World
    gradients: bool

    def __post_init__(self) -> None:
        self.noisy = self.gradients and self._draws_random_numbers()
        self.expected = self._outcome()
        trained = sum(parameter.requires_grad for parameter in self.module.parameters())
        self.module.has_idle_weights = 0 < len(self.expected.gradients) < trained

    def check(self, name: str = "") -> KernelCheck:
        try:
            if self.noisy:  # dropout cannot be compared, but it must run
                self._run(training=True, backward=False)
            found = self._outcome()
        except Exception as error:  # an architecture or a kernel may object in any way at all
            if is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:300].rstrip(".")
            check = KernelCheck(
                name, math.nan, math.nan, f"it fails ({type(error).__name__}: {cause})"
            )
        else:
            check = self._judge(name, found)
        return check._replace(fault=next(filter(None, self.world.gather(check.fault)), None))

    def _judge(self, name: str, found: _Outcome) -> KernelCheck:
        loss, own = found.loss, self.expected.loss
        loss_gap = abs(loss - own) / max(abs(own), 1.0)
        gaps = _gradient_gaps(found.gradients, self.expected.gradients)
        worst = max(gaps, key=gaps.__getitem__, default="")
        gap, fault = gaps.get(worst, 0.0), self._unseen_attention()
        if not (fault or loss_gap <= self.precision.tolerance):
            fault = f"the loss ({loss:.6g}) differs from its own ({own:.6g})"
        if not fault and gap > self.precision.gradient_tolerance:
            fault = f"the gradient of {worst} differs from its own by {gap:.1%}"
        return KernelCheck(name, loss_gap, gap, fault)

    def _unseen_attention(self) -> str | None:
        module, seen = self.module, self.module.last_attention
        if module.kernel is None or module.compiled:  # compiled layers take no notes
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
            return self._run(self.gradients and not self.noisy, self.gradients)
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and self.gradients):
                raise
        self.gradients = False  # a step has its own remedies, and says what would make room
        self.module.fallbacks.append("Gradients were not checked: the trial ran out of memory.")
        return self._run(training=False, backward=False)

    def _run(self, training: bool, backward: bool) -> _Outcome:
        module, precision = self.module.train(training), self.precision
        batch = map_tensors(module.collate(self.samples, SFT()), lambda t: t.to(precision.device))
        batch = batch._replace(factor=1.0 if isinstance(module.objective, SFT) else None)
        module.zero_grad()
        try:
            with (
                torch.set_grad_enabled(backward),
                module.weights_cast(precision.dtype),
                module.engaged(),
                precision.products(),
            ):
                with precision.autocast():
                    loss = module(batch).summed
                if backward:
                    loss.backward()
            named = module.model.named_parameters()
            kept = {name: _thinned(p.grad) for name, p in named if p.grad is not None}
            return _Outcome(loss.item(), kept)
        finally:
            module.zero_grad()


def _start_of(sample: Sample, length: int) -> Sample:
    ids = sample.ids[:length]
    return Sample(ids, np.ones(len(ids), bool))


def _with_branches(samples: Sequence[Sample]) -> list[Sample]:
    """One leaves the first sample before its middle, and another leaves that one near its end."""
    branches = [samples[0]]
    for share in (0.4, 0.8):
        ids = branches[-1].ids
        fork = int(share * len(ids))
        ids = np.concatenate([ids[:fork], ids[fork:][::-1]])
        branches.append(Sample(ids, np.ones(len(ids), bool)))
    return [*samples, *branches[1:]]


def _thinned(gradient: Tensor) -> Tensor:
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
