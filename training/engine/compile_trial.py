"""Compiles and checks every graph that a run will use, before its first step.

The compiler tunes its kernels to the sizes that it first sees, so those are a real micro-batch's.
"""

import gc
from collections.abc import Sequence

import numpy as np
import torch

from ..data.store import Sample
from ..distributed.world import World
from ..system.memory import is_out_of_memory
from .cutting import Limits
from .language import LanguageModelWithLoss
from .precision import Precision
from .trial import Trial

_MOST_TOKENS = 8192  # more would be tuned alike
_SHORTEST_SAMPLE = 32  # half of it is a prefix that is worth sharing
_FEWEST_SAMPLES = 3


def compile_and_check(
    module: LanguageModelWithLoss,
    data: Sequence[Sample],
    limits: Limits,
    precision: Precision,
    world: World,
    sharded: bool,
) -> str | None:
    """Returns the fault, if the module has to stay as it was. All devices come to the same."""
    # Whole models are tried apart, so that one device alone may run out of memory and go on.
    together = world if sharded else World(world.device)
    tokens, fault = min(limits.tokens, _MOST_TOKENS), "its trial ran out of memory"
    while tokens:
        try:
            batches = _micro_batches(module, data, tokens)
            fault = _first_fault(module, batches, limits, precision, together)
            break
        except (RuntimeError, MemoryError) as error:
            if sharded or not is_out_of_memory(error):
                raise
        tokens = tokens // 2 if tokens > _FEWEST_SAMPLES * _SHORTEST_SAMPLE else 0
        gc.collect()
        torch.cuda.empty_cache()
    if fault := next(filter(None, world.gather(fault)), None):
        module.compile_layers(False)
    module.freeze_graphs()
    return fault


def _first_fault(
    module: LanguageModelWithLoss,
    batches: list[list[Sample]],
    limits: Limits,
    precision: Precision,
    world: World,
) -> str | None:
    modes = [{"training": True, "gradients": True}, {"training": False, "gradients": False}]
    if module.objective.survey:
        modes.append({"training": True, "gradients": False})
    recompute = limits.recompute_above is not None  # layers that are not compiled keep more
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
    words, draw = np.concatenate([sample.ids for sample in data]), np.random.default_rng(0)
    context = getattr(module.causal.config.get_text_config(), "max_position_embeddings", None)
    longest = min(max(len(sample.ids) for sample in data), tokens // _FEWEST_SAMPLES)
    longest = min(max(longest, _SHORTEST_SAMPLE), context or tokens + _SHORTEST_SAMPLE)
    count = max(_FEWEST_SAMPLES, tokens // longest)
    uneven = [draw.choice(words, longest - n % (longest // 4)) for n in range(count)]
    prefix = uneven[0][: longest // 2]
    tree = [np.concatenate([prefix, ids[len(prefix) :]]) for ids in uneven]
    even = [ids[: len(prefix)] for ids in uneven[:_FEWEST_SAMPLES]]
    forms = [uneven, *([tree] if module.kernel and module.share_prefix else []), even, even[:1]]
    return [[Sample(ids, np.ones(len(ids), bool)) for ids in form] for form in forms]
