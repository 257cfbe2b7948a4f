"""Chooses the fastest way to decode that gives a model's own logits, on this device."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..forward.attention import Options, per_sample
from ..forward.packing import Boundaries
from ..models.shape import ModelShape
from ..planning.memory_estimate import KV_BLOCK_SIZE
from ..system.memory import is_out_of_memory
from .decoder import DecodePath, Decoder, read_prompts
from .kv_cache import KVLayer, KVLayout
from .paged_attention import BlockTables, gathered, kernels_for
from .requests import Request
from .scheduler import Scheduler, blocks_needed

log = logging.getLogger(__name__)

_NEW_TOKENS = 5  # one from the prefill, one from the warm-up, and three from a graph's replays
_PATTERN = [3, 9, 4, 7, 5, 8, 6]  # on repetitive text, a model is least sensitive to rounding


@dataclass(frozen=True)
class SamplerTrial:
    path: DecodePath | None
    """None for a model that can only use transformers' own cache."""
    fallbacks: tuple[str, ...] = ()
    """A sentence for each faster path that should have worked, and did not."""


_TRIALS: WeakKeyDictionary[nn.Module, dict[Any, SamplerTrial]] = WeakKeyDictionary()


def trial_of(model: Any) -> SamplerTrial:
    """Run once for each model, device and precision. The model must be set up for inference."""
    trials, setup = _TRIALS.setdefault(model, {}), (model.device, model.dtype, compute_dtype(model))
    if setup not in trials:
        trials[setup] = _run_trial(model)
        for fallback in trials[setup].fallbacks:
            log.warning("%s", fallback)
    return trials[setup]


def compute_dtype(model: Any) -> torch.dtype:
    kind = model.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype


def _run_trial(model: Any) -> SamplerTrial:
    paths: dict[str, DecodePath] = {}
    _failure_of(lambda: paths.update(_candidates(model)))
    fallbacks = []
    for name, path in paths.items():
        if failure := _failure_of(partial(_check, model, path)):
            fallbacks.append(f"Sampling is slower without {name}: {failure}.")
            continue
        if model.device.type == "cuda":
            graphed = replace(path, cuda_graphs=True)
            if failure := _failure_of(partial(_check_logits, model, graphed)):
                fallbacks.append(f"Sampling is slower without CUDA graphs: {failure}.")
            else:
                path = graphed
        return SamplerTrial(path, tuple(fallbacks))
    return SamplerTrial(None)  # where no kernel serves, the cause is the architecture


def _failure_of(attempt: Callable[[], None]) -> str | None:
    try:
        attempt()
    except Exception as error:  # an architecture or a kernel may object in any way at all
        if is_out_of_memory(error):
            raise
        return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return None


def _candidates(model: Any) -> dict[str, DecodePath]:
    """None where a short comparison might miss a fault: with layers that have a state of their
    own, with chunked attention, or with a window or a mask that attention is not told of."""
    chunked = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    if chunked or any(isinstance(part, nn.Conv1d) for part in model.modules()):
        return {}
    stored: list[tuple[Tensor, Tensor]] = []

    def note(q: Tensor, k: Tensor, v: Tensor, bounds: Boundaries, options: Options) -> Tensor:
        stored.append((k[0], v[0]))
        return per_sample(q, k, v, bounds, options)

    shape, (_, seen) = ModelShape.of(model), read_prompts(model, [_PATTERN[:2]], note)
    hidden_window = any(shape.windows) and not any(call.window for call in seen.calls)
    if seen.unknown or len(seen.calls) < shape.layers or hidden_window:
        return {}
    layout = KVLayout(tuple((k.shape, v.shape) for k, v in stored), stored[0][1].dtype)
    kernels = kernels_for(model.device, layout, any(call.softcap for call in seen.calls))
    block_size = KV_BLOCK_SIZE[model.device.type]
    return {name: DecodePath(layout, kernel, block_size) for name, kernel in kernels.items()}


def _check(model: Any, path: DecodePath) -> None:
    if path.kernel is not gathered:
        _check_kernel(path, model.device)
    _check_logits(model, path)


def _check_kernel(path: DecodePath, device: torch.device) -> None:
    """On random values, with blocks out of order and a window, which a real model's short prompts
    would never fill."""
    size, (key, value) = path.block_size, path.layout.shapes[0]
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, path.layout.dtype)

    layer = KVLayer(random(4, size, *key), random(4, size, *value))
    q = 3 * random(3, 2 * key[0], key[1])
    integers = partial(torch.tensor, dtype=torch.int32, device=device)
    blocks, lengths = [[3, 1, 2], [3, 2, 0], [1, 0, 0]], [2 * size + 2, size + 9, 3]
    tables = BlockTables(integers(blocks), integers(lengths), size, 3 * size)
    for window in (None, 5, size + 3):
        options = Options(key[1] ** -0.5, window, softcap=None, dropout=0.0)
        found, expected = (kernel(q, layer, tables, options) for kernel in (path.kernel, gathered))
        _require_close(found, expected, path, "its results differ from plain attention's")


def _check_logits(model: Any, path: DecodePath) -> None:
    """Two answers share a block of their prompt, and a third grows into a new block."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    size = min(path.block_size, (context or 2 * path.block_size) - 2 * _NEW_TOKENS)
    text, draws = _PATTERN * path.block_size, np.random.default_rng(0).random((3, _NEW_TOKENS))
    prompts = [text[: size + 2], text[: size + 2], text[1 : size - 1]]
    requests = [Request(prompt, own, stops=[]) for prompt, own in zip(prompts, draws, strict=True)]
    blocks = blocks_needed(requests, len(requests), path.block_size)
    with closing(Decoder(model, path, requests, 1.0, len(requests) + 1, blocks)) as decoder:
        Scheduler(decoder, requests).run(lambda advanced: None)
        if decoder.graphs and decoder.graphs.failure:
            raise RuntimeError(decoder.graphs.failure)
        assert decoder.logits_BV is not None
        found = decoder.logits_BV[: len(requests)].clone()
    inputs = (torch.tensor([r.prompt + r.ids[:-1]], device=model.device) for r in requests)
    own = [model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[0, -1] for ids in inputs]
    _require_close(found, torch.stack(own), path, "its logits differ from the model's own")


def _require_close(found: Tensor, expected: Tensor, path: DecodePath, otherwise: str) -> None:
    exact = path.layout.dtype == torch.float32 and found.device.type == "cpu"
    gap, size = (x.float().norm().item() for x in (found - expected, expected))
    if not gap <= (1e-3 if exact else 5e-2) * size:  # NaN too
        raise RuntimeError(otherwise)
