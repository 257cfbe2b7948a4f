"""Puts a model on the fast path only when that gives the model's own loss."""

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.store import Sample
from ..fastpath.attention import kernels_for
from ..fastpath.cpu.lean import lean_forwards
from ..objectives.sft import SFT
from .language import LanguageModelWithLoss
from .model_with_loss import map_tensors
from .precision import Precision

log = logging.getLogger(__name__)

_TRIAL_LENGTH = 48


def choose_path(module: LanguageModelWithLoss, examples: list[Any], precision: Precision) -> None:
    """Try the fast path on the start of the `examples`, and keep it if it is exact."""
    module.padded_because = _ruled_out(module)
    if module.padded_because:
        return
    was_training = module.training
    first = [sample for example in examples for sample in module.objective.sequences(example)]
    samples = [_trial_sample(sample, _TRIAL_LENGTH - 7 * n) for n, sample in enumerate(first[:2])]
    expected = _loss(module.eval(), samples, precision)
    if precision.device.type == "cpu" and precision.dtype == torch.float32:
        module.lean = lean_forwards(module.model)
    for name, module.kernel in kernels_for(precision.device, precision.dtype).items():
        module.padded_because = _mismatch(module, samples, expected, precision)
        if not module.padded_because:
            module.attention = name
            module.share_prefix = not _draws_random_numbers(module, samples, precision)
            break
        log.debug("%s was passed over: %s", name, module.padded_because)
    else:
        module.kernel, module.lean = None, {}
    module.train(was_training)


def _ruled_out(module: LanguageModelWithLoss) -> str | None:
    """What a short trial would not reveal."""
    model = module.causal
    config = model.config.get_text_config()
    if any(isinstance(part, nn.Conv1d) for part in model.modules()):
        return "its state-space or convolution layers would mix packed samples"
    if type(model.get_output_embeddings()) is not nn.Linear:
        return "its output head is not a plain linear layer"
    if getattr(config, "output_router_logits", False):
        return "it adds an auxiliary router loss"
    if getattr(config, "attention_chunk_size", None):
        return "it uses chunked attention"
    return None


def _mismatch(
    module: LanguageModelWithLoss, samples: list[Sample], expected: float, precision: Precision
) -> str | None:
    try:
        found = _loss(module, samples, precision)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an architecture may object in any way at all
        return f"it fails on packed input ({type(error).__name__}: {error})"
    seen = module.last_attention
    if seen is None or len(seen.calls) < module.shape.layers:
        return "some of its layers do not use transformers' attention interface"
    if seen.unknown:
        return f"its attention takes {', '.join(sorted(seen.unknown))}"
    if any(module.shape.windows) and not any(call.window for call in seen.calls):
        return "its sliding window exists only as a mask"
    if not math.isclose(found, expected, rel_tol=precision.tolerance, abs_tol=1e-4):
        return f"the packed loss ({found:.6g}) differs from its own ({expected:.6g})"
    return None


def _draws_random_numbers(
    module: LanguageModelWithLoss, samples: list[Sample], precision: Precision
) -> bool:
    """With dropout or noise, each sample's copy of a shared prefix is different."""
    on_gpu = precision.device.type == "cuda"
    state = torch.cuda.get_rng_state if on_gpu else torch.get_rng_state
    before = state()
    _loss(module.train(), samples, precision)
    return not torch.equal(before, state())


def _trial_sample(sample: Sample, length: int) -> Sample:
    ids = sample.ids[:length]
    return Sample(ids, np.ones(len(ids), bool))


@torch.no_grad()
def _loss(module: LanguageModelWithLoss, samples: list[Sample], precision: Precision) -> float:
    batch = map_tensors(module.collate(samples, SFT()), lambda tensor: tensor.to(precision.device))
    with module.engaged(), precision.products(), precision.autocast():
        return float(module(batch).summed)
