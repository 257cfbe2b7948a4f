"""Times a model's prefill and decoding, for the forecast of the stages after training."""

import time
from collections.abc import Callable
from typing import Any

import torch

from ..models.sdpa import without_cudnn
from ..records import Inference
from .batch_size import default_batch_size
from .sampler import generate

_READ_TOKENS = 128
_MANY_ANSWERS = {"cpu": 16, "cuda": default_batch_size("cuda")}  # a GPU's cost shows only when full
_NEW_TOKENS = {"cpu": 6, "cuda": 128}  # a call on a GPU starts by capturing its graph
_ROWS_ON_A_GPU = 16


def time_inference(load: Callable[[], Any], tokenizer: Any, text: list[int]) -> Inference:
    """`text` is any sample that the model can take."""
    began = time.perf_counter()
    model = load()
    generate(model, tokenizer, [text[:1]], 1)  # the weights are read from disk at their first use
    load_seconds = time.perf_counter() - began

    rows = 2 if model.device.type == "cpu" else _ROWS_ON_A_GPU
    ids = torch.tensor([text[:_READ_TOKENS]] * rows, device=model.device)
    began = time.perf_counter()
    with torch.inference_mode(), without_cudnn():
        model(input_ids=ids, use_cache=False).logits.logsumexp(-1).sum().item()
    read_seconds = (time.perf_counter() - began) / ids.numel()

    def step_seconds(answers: int) -> float:
        """Hot enough that no answer is likely to stop."""
        began, tokens = time.perf_counter(), _NEW_TOKENS[model.device.type]
        written = generate(model, tokenizer, [text[:1]] * answers, tokens, temperature=10)
        return (time.perf_counter() - began) / max(1, *(len(answer.ids) for answer in written))

    answers = _MANY_ANSWERS[model.device.type]
    few, many = step_seconds(2), step_seconds(answers)
    token_seconds = max(0.0, many - few) / (answers - 2)
    return Inference(
        load_seconds=load_seconds,
        read_seconds=read_seconds,
        step_seconds=max(0.0, few - 2 * token_seconds),
        token_seconds=token_seconds,
    )
