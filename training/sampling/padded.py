"""The fallback for any model: transformers' own cache, in batches that are padded on the left."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ..forward.images import ImageBatch, Placed
from ..models.shape import ModelShape
from ..planning.memory_estimate import cache_bytes
from .requests import Request, extend
from .scheduler import Report
from .trial import compute_dtype


def complete_padded(
    model: Any,
    requests: list[Request],
    temperature: float,
    rows: int,
    cache_limit: float,
    report: Report,
) -> None:
    """The model's shipped settings are set aside: a repetition penalty would also count padding."""
    for request in requests:  # an earlier attempt may have run out of memory
        request.ids, request.entropy = [], 0.0
    token_bytes = cache_bytes(ModelShape.of(model), compute_dtype(model).itemsize)
    fitting = int(cache_limit / token_bytes / max(request.max_length for request in requests))
    shipped, stops = model.generation_config, requests[0].stops
    model.generation_config = GenerationConfig(
        do_sample=False, use_cache=True, eos_token_id=stops, pad_token_id=stops[0]
    )
    try:
        for batch in _batches(requests, max(1, min(rows, fitting))):
            width = len(batch[0].prompt)
            ids = [[stops[0]] * (width - len(r.prompt)) + r.prompt for r in batch]
            mask = [[0] * (width - len(r.prompt)) + [1] * len(r.prompt) for r in batch]
            images = _images_of(model, batch, width)
            inputs = (
                images.inputs() if images else {"input_ids": torch.tensor(ids, device=model.device)}
            )
            with images.shown() if images else nullcontext():
                model.generate(
                    **inputs,
                    attention_mask=torch.tensor(mask, device=model.device),
                    max_new_tokens=len(batch[0].draws),
                    logits_processor=LogitsProcessorList([_Chooser(batch, temperature, report)]),
                )
    finally:
        model.generation_config = shipped


def _images_of(model: Any, batch: list[Request], width: int) -> ImageBatch | None:
    if all(min(request.prompt) >= 0 for request in batch):
        return None
    prompts = [np.array(request.prompt) for request in batch]
    placed = [Placed(ids, 0, len(ids), (n + 1) * width - len(ids)) for n, ids in enumerate(prompts)]
    return ImageBatch(model, placed, (len(batch), width))


def _batches(requests: list[Request], count: int) -> Iterator[list[Request]]:
    """Prompts of similar length. A batch has one token limit, or a row would pass the context."""
    longest_first = sorted(requests, key=lambda request: -len(request.prompt))
    for _, group in groupby(longest_first, key=lambda request: len(request.draws)):
        alike = list(group)
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


class _Chooser(LogitsProcessor):
    """Leaves one token possible in each row, for greedy decoding to take."""

    def __init__(self, batch: list[Request], temperature: float, report: Report) -> None:
        self.batch, self.temperature, self.report = batch, temperature, report

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        rows = [row for row, request in enumerate(self.batch) if not request.done]
        running = [self.batch[row] for row in rows]
        extend(running, scores[rows], self.temperature)
        self.report(running)
        chosen = input_ids.new_tensor([request.ids[-1:] for request in self.batch])
        return torch.full_like(scores, -torch.inf).scatter_(-1, chosen, 0.0)
