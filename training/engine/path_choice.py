"""Takes each way to speed a model up only if it gives the model's own loss and gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.store import Sample
from ..distributed.world import World
from ..forward.attention import kernels_for
from ..forward.cpu.lean import lean_forwards
from ..forward.working_copies import worth_copying
from ..models.layers import text_model
from ..models.lora import has_adapter
from .compile_trial import compile_and_check
from .cutting import Limits
from .language import LanguageModelWithLoss
from .precision import Precision
from .trial import KernelCheck, Trial

_TRIAL_LENGTH = 32


def choose_path(
    module: LanguageModelWithLoss,
    examples: Sequence[Any],
    precision: Precision,
    world: World | None = None,
    *,
    packed: bool = True,
    compile_for: Limits | None = None,
    sharded: bool = False,
    gradients: bool = True,
) -> None:
    """Set `module` up by trials on the start of the `examples`. All devices choose alike.

    With `compile_for`, its layers are compiled for micro-batches within those limits.
    """
    compiled = compile_for is not None
    module.padded_because = _ruled_out(module) if packed else "hardware.fast_path is off"
    copies = gradients and not sharded and _copies_for(module, precision)
    if module.padded_because and not (copies or compiled):
        return
    first = [sample for example in examples for sample in module.objective.sequences(example)]
    samples = [_start_of(sample, _TRIAL_LENGTH - 7 * n) for n, sample in enumerate(first[:2])]
    was_training = module.training
    world = world or World(precision.device)
    trial = _first_trial(module, samples, precision, world, gradients)
    trained = sum(parameter.requires_grad for parameter in module.parameters())
    module.has_idle_weights = 0 < len(trial.expected.gradients) < trained
    if not module.padded_because:
        _choose_kernel(module, trial, compiled)
    if copies:
        module.copied = copies
        if fault := trial.check().fault:
            module.copied = []
            module.fallbacks.append(f"Weights are cast for each micro-batch, not once: {fault}.")
    if compile_for and (
        fault := compile_and_check(module, first, compile_for, precision, world, sharded)
    ):
        module.fallbacks.append(f"The layers are not compiled: {fault}.")
    module.train(was_training)


def check_kernels(
    model: nn.Module, samples: Sequence[Sample], precision: Precision, compiled: bool = False
) -> list[KernelCheck]:
    """Hold every kernel that the device offers against the model's own computation, on the
    samples and on a tree of branches from the first."""
    module, was_training = LanguageModelWithLoss(model), model.training
    trial = _first_trial(module, samples, precision, World(precision.device), gradients=True)
    module.share_prefix, module.lean = not trial.noisy, _lean_for(module, precision)
    module.copied = _copies_for(module, precision)
    module.compile_layers(compiled)
    checks = []
    for name, module.kernel in kernels_for(precision.device, precision.dtype, compiled).items():
        checks.append(trial.check(name))
    model.train(was_training)
    return checks


def _choose_kernel(module: LanguageModelWithLoss, trial: Trial, compiled: bool) -> None:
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


def _first_trial(
    module: LanguageModelWithLoss,
    samples: Sequence[Sample],
    precision: Precision,
    world: World,
    gradients: bool,
) -> Trial:
    """Against the plain model."""
    tree = _with_branches(samples)
    return Trial(
        module, tree, precision, world, gradients, training=gradients, may_drop_gradients=True
    )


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
