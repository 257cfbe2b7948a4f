"""Enables each optimisation only if a trial gives the model's own loss and gradients.

They are packing, prefix sharing, weights cast once a step, experts in half precision, tiles,
offloaded activations and compiled layers. Every graph that a run will use is compiled here, before
its first step, on sizes like those of a real micro-batch.
"""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..distributed.world import World
from ..models.layers import text_model
from ..models.lora import has_adapter
from ..optim.precision import Precision
from ..sample import Sample
from ..settings.hardware import Recompute
from ..system.memory import is_out_of_memory
from .attention import kernels_for
from .cpu.lean import lean_forwards
from .experts import has_wider_experts
from .language_model import LanguageModelWithLoss
from .long_context import tokenwise_blocks
from .trial import Trial, TrialResult
from .working_copies import worth_copying

_TRIAL_LENGTH = 32
_TRIAL_TILE_TOKENS = 24
_MAX_TOKENS = 8192  # more would be tuned alike
_MIN_LENGTH = 32  # half of it is a prefix that is worth sharing
_MIN_SAMPLES = 3


class CompileFor(NamedTuple):
    """The micro-batches that the layers are compiled for."""

    tokens: int
    may_recompute: bool


def choose_path(
    module: LanguageModelWithLoss,
    data: Sequence[Sample],
    precision: Precision,
    world: World | None = None,
    *,
    packed: bool = True,
    compile_for: CompileFor | None = None,
    sharded: bool = False,
    gradients: bool = True,
    long_context: bool = False,
) -> None:
    """Set `module` up by trials on the first tokens of `data`. All devices choose alike.

    With `long_context`, tiles and offloaded activations are tried too.
    """
    compiled = compile_for is not None
    module.padded_because = _ruled_out(module) if packed else "hardware.fast_path is off"
    copies = gradients and not sharded and _copies_for(module, precision)
    # FSDP gathers every weight in half precision already.
    casts_experts = not sharded and has_wider_experts(module.model, precision.dtype)
    if module.padded_because and not (copies or compiled or casts_experts or long_context):
        return
    samples = [_prefix_of(sample, _TRIAL_LENGTH - 7 * n) for n, sample in enumerate(data[:2])]
    was_training = module.training
    world = world or World(precision.device)
    trial = _first_trial(module, samples, precision, world, gradients)
    trained = sum(parameter.requires_grad for parameter in module.parameters())
    module.has_unused_weights = 0 < len(trial.expected.gradients) < trained
    if not module.padded_because:
        _choose_kernel(module, trial, compiled)
    if copies:
        module.copied = copies
        if fault := trial.check().fault:
            module.copied = []
            module.fallbacks.append(f"Weights are cast for each micro-batch, not once: {fault}.")
    if casts_experts:
        module.casts_experts = True
        if fault := trial.check().fault:
            module.casts_experts = False
            module.fallbacks.append(f"The experts are computed in fp32: {fault}.")
    if long_context:
        _choose_long_context(module, trial)
    if compile_for and (fault := _compile(module, data, compile_for, precision, world, sharded)):
        module.fallbacks.append(f"The layers are not compiled: {fault}.")
    module.train(was_training)


def check_kernels(
    model: nn.Module, samples: Sequence[Sample], precision: Precision, compiled: bool = False
) -> list[TrialResult]:
    """Compare every kernel that the device offers with the model's own computation, on the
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
    precision, rejected = trial.precision, []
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
            module.fallbacks += [f"{name} takes the place of {each}." for each in rejected]
            return
        rejected.append(f"{name}: {fault}")
    module.kernel, module.lean = None, {}


def _choose_long_context(module: LanguageModelWithLoss, trial: Trial) -> None:
    own_tile, module.tile_tokens = module.tile_tokens, _TRIAL_TILE_TOKENS
    module.max_recompute, trial.recompute = Recompute.OFFLOAD, Recompute.TILES
    module.tiled = tokenwise_blocks(module.layers.modules)
    if fault := _never_tiled(module) or trial.check().fault:
        module.tiled = []
        module.fallbacks.append(f"Long samples are not computed in tiles: {fault}.")
    trial.recompute = Recompute.OFFLOAD
    if trial.gradients and (fault := trial.check().fault):
        module.max_recompute = Recompute.TILES if module.tiled else Recompute.LAYERS
        module.fallbacks.append(f"Activations are not moved to the host: {fault}.")
    module.tile_tokens, trial.recompute = own_tile, Recompute.NOTHING


def _never_tiled(module: LanguageModelWithLoss) -> str | None:
    """What a trial would not reveal."""
    parts = (part for block in module.tiled for part in block.modules() if part is not block)
    if any(hasattr(part, "reshard") for part in parts):  # devices differ in their count of tiles
        return "hardware.wrap_size shards parts of a feed-forward block"
    if getattr(module.causal.config.get_text_config(), "output_router_logits", False):
        return "its router loss needs all tokens together"
    return None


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


def _prefix_of(sample: Sample, length: int) -> Sample:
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


def _compile(
    module: LanguageModelWithLoss,
    data: Sequence[Sample],
    limits: CompileFor,
    precision: Precision,
    world: World,
    sharded: bool,
) -> str | None:
    """Returns the fault, if the module has to stay as it was. All devices agree on it."""
    # Replicas are tried independently, so that one device alone may run out of memory and retry.
    together = world if sharded else World(world.device)
    tokens, fault = min(limits.tokens, _MAX_TOKENS), "its trial ran out of memory"
    while tokens:
        try:
            batches = _micro_batches(module, data, tokens)
            fault = _first_fault(module, batches, limits, precision, together)
            break
        except (RuntimeError, MemoryError) as error:
            if sharded or not is_out_of_memory(error):
                raise
        tokens = tokens // 2 if tokens > _MIN_SAMPLES * _MIN_LENGTH else 0
        gc.collect()
        torch.cuda.empty_cache()
    if fault := next(filter(None, world.gather(fault)), None):
        module.compile_layers(False)
    module.freeze_graphs()
    return fault


def _first_fault(
    module: LanguageModelWithLoss,
    batches: list[list[Sample]],
    limits: CompileFor,
    precision: Precision,
    world: World,
) -> str | None:
    modes = [{"training": True, "gradients": True}, {"training": False, "gradients": False}]
    if module.algorithm.prepass:
        modes.append({"training": True, "gradients": False})
    recompute = Recompute(limits.may_recompute)  # layers that are not compiled keep more
    module.compile_layers(False)
    trials = [
        Trial(module, samples, precision, world, recompute=recompute, **mode)
        for samples in batches
        for mode in modes
    ]
    module.compile_layers()
    return next(filter(None, (trial.check().fault for trial in trials)), None)


def _micro_batches(
    module: LanguageModelWithLoss, data: Sequence[Sample], tokens: int
) -> list[list[Sample]]:
    """One of each form that may need its own graph, made of the data's tokens: samples of uneven
    lengths, a tree of them, samples of one length, and a sample alone."""
    vocabulary, draw = np.concatenate([sample.ids for sample in data]), np.random.default_rng(0)
    context = getattr(module.causal.config.get_text_config(), "max_position_embeddings", None)
    longest = min(max(len(sample.ids) for sample in data), tokens // _MIN_SAMPLES)
    longest = min(max(longest, _MIN_LENGTH), context or tokens + _MIN_LENGTH)
    count = max(_MIN_SAMPLES, tokens // longest)
    uneven = [draw.choice(vocabulary, longest - n % (longest // 4)) for n in range(count)]
    prefix = uneven[0][: longest // 2]
    tree = [np.concatenate([prefix, ids[len(prefix) :]]) for ids in uneven]
    even = [ids[: len(prefix)] for ids in uneven[:_MIN_SAMPLES]]
    forms = [uneven, *([tree] if module.kernel and module.share_prefix else []), even, even[:1]]
    return [[Sample(ids, np.ones(len(ids), bool)) for ids in form] for form in forms]
