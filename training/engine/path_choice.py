"""Puts a model on the fast path only when that gives the model's own loss."""

import logging
import math

import numpy as np
import torch
from torch import nn

from ..data.store import Sample
from ..fastpath.attention import kernels_for
from ..fastpath.cpu.lean import lean_forwards
from .language import LanguageObjective
from .objective import map_tensors
from .precision import Precision

log = logging.getLogger(__name__)

_TRIAL_LENGTH = 48


def choose_path(objective: LanguageObjective, first: list[Sample], precision: Precision) -> None:
    """Try the fast path on the start of the `first` samples, and keep it if it is exact."""
    objective.padded_because = _ruled_out(objective)
    if objective.padded_because:
        return
    was_training = objective.training
    samples = [_trial_sample(sample, _TRIAL_LENGTH - 7 * n) for n, sample in enumerate(first[:2])]
    expected = _loss(objective.eval(), samples, precision)
    if precision.device.type == "cpu" and precision.dtype == torch.float32:
        objective.lean = lean_forwards(objective.model)
    for name, objective.kernel in kernels_for(precision.device, precision.dtype).items():
        objective.padded_because = _mismatch(objective, samples, expected, precision)
        if not objective.padded_because:
            objective.attention = name
            objective.share_prefix = not _draws_random_numbers(objective, samples, precision)
            break
        log.debug("%s was passed over: %s", name, objective.padded_because)
    else:
        objective.kernel, objective.lean = None, {}
    objective.train(was_training)


def _ruled_out(objective: LanguageObjective) -> str | None:
    """What a short trial would not reveal."""
    model = objective.causal
    config = model.config.get_text_config()
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "its state-space or convolution layers would mix packed samples"
    if type(model.get_output_embeddings()) is not nn.Linear:
        return "its output head is not a plain linear layer"
    if getattr(config, "output_router_logits", False):
        return "it adds an auxiliary router loss"
    if getattr(config, "attention_chunk_size", None):
        return "it uses chunked attention"
    return None


def _mismatch(
    objective: LanguageObjective, samples: list[Sample], expected: float, precision: Precision
) -> str | None:
    try:
        found = _loss(objective, samples, precision)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an architecture may object in any way at all
        return f"it fails on packed input ({type(error).__name__}: {error})"
    seen = objective.last_attention
    if seen is None or len(seen.calls) < objective.shape.layers:
        return "some of its layers do not use transformers' attention interface"
    if seen.unknown:
        return f"its attention takes {', '.join(sorted(seen.unknown))}"
    if any(objective.shape.windows) and not any(call.window for call in seen.calls):
        return "its sliding window exists only as a mask"
    if not math.isclose(found, expected, rel_tol=precision.tolerance, abs_tol=1e-4):
        return f"the packed loss ({found:.6g}) differs from its own ({expected:.6g})"
    return None


def _draws_random_numbers(
    objective: LanguageObjective, samples: list[Sample], precision: Precision
) -> bool:
    """With dropout or noise, each sample's copy of a shared prefix is different."""
    on_gpu = precision.device.type == "cuda"
    state = torch.cuda.get_rng_state if on_gpu else torch.get_rng_state
    before = state()
    _loss(objective.train(), samples, precision)
    return not torch.equal(before, state())


def _trial_sample(sample: Sample, length: int) -> Sample:
    ids = sample.ids[:length]
    return Sample(ids, np.ones(len(ids), bool))


@torch.no_grad()
def _loss(objective: LanguageObjective, samples: list[Sample], precision: Precision) -> float:
    batch = map_tensors(objective.collate(samples), lambda tensor: tensor.to(precision.device))
    with objective.engaged(), precision.products(), precision.autocast():
        return float(objective(batch))
