"""The project's one sampler. A prompt's answer does not depend on its neighbours."""

import gc
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..data.store import Kind
from ..errors import UserError
from ..models.compiling import Compiled
from ..models.lora import without_adapter_shell
from ..models.sdpa import without_cudnn
from ..models.shape import ModelShape
from ..planning.memory_estimate import CACHE_SHARE_OF_A_GPU, cache_bytes
from ..records import Answer
from ..system.memory import is_out_of_memory
from .padded import write_padded
from .refilling import agrees, suits, write_refilling
from .requests import Request
from .rows import Rows, compile_writing

_CACHE_BYTES_ON_A_CPU = 2**31


def generate(
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    temperature: float = 0,
    seed: int | Sequence[int] = 0,
    batch_size: int = 64,
    on_batch: Callable[[int], None] | None = None,
    streamer: Any = None,
) -> list[Answer]:
    """Answer each prompt. Draws follow from `seed` and the prompt's place in the list alone.

    `on_batch` hears how many prompts were just answered. `streamer` is transformers' kind, for a
    single prompt.
    """

    def report(moved: list[Request]) -> None:
        if streamer:
            streamer.put(torch.tensor(moved[0].ids[-1:]))
        if on_batch and (ended := sum(request.done for request in moved)):
            on_batch(ended)

    requests = requests_for(model, tokenizer, prompts, max_new_tokens, seed)
    if streamer:
        streamer.put(torch.tensor(prompts))
    write(model, requests, temperature, batch_size, report)
    if streamer:
        streamer.end()
    return [answer_of(request, tokenizer) for request in requests]


def requests_for(
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    seed: int | Sequence[int],
) -> list[Request]:
    """Each has its own random numbers, so any of them can be written anywhere, beside any other."""
    declared = np.atleast_1d(without_adapter_shell(model).generation_config.eos_token_id).tolist()
    stops = [token for token in (tokenizer.eos_token_id, *declared) if token is not None]
    seeds = seed if isinstance(seed, Sequence) else [seed]
    return [
        Request(
            prompt,
            np.random.default_rng([*seeds, place]).random(_room(model, prompt, max_new_tokens)),
            stops,
        )
        for place, prompt in enumerate(prompts)
    ]


def write(
    model: Any,
    requests: list[Request],
    temperature: float,
    batch_size: int,
    report: Callable[[list[Request]], None] = lambda moved: None,
    compiled: Compiled | None = None,
) -> None:
    """Finish the requests, with the weights as they are. Out of memory, it writes fewer at once."""
    if not requests:
        return
    with _decoding(model) as decoder:
        way = partial(write_refilling, compiled=compiled) if suits(decoder) else write_padded
        most_tokens = max(request.most_tokens for request in requests)
        count = min(batch_size, len(requests), _rows_that_fit(decoder, most_tokens))
        while unfinished := [request for request in requests if not request.done]:
            for request in unfinished:
                request.ids, request.entropy = [], 0.0
            try:
                way(decoder, unfinished, temperature, count, report)
            except (RuntimeError, MemoryError) as error:
                if count == 1 or not is_out_of_memory(error):
                    raise
                count //= 2


def compile_sampler(model: Any, batch_size: int, most_tokens: int) -> Compiled | None:
    """What `write` takes as `compiled`: tuned to these sizes, good for any, and checked.

    None for a model that samples through its own cache. It fails with a RuntimeError.
    """
    with _decoding(model) as decoder:
        if not suits(decoder):
            return None
        count, compiled = min(batch_size, _rows_that_fit(decoder, most_tokens)), compile_writing()
        if not agrees(Rows(decoder, count, most_tokens, compiled)):
            raise RuntimeError("its logits differ from the model's own")
    compiled.frozen = True
    gc.collect()  # the compiler's own cycles hold the trial's cache
    return compiled


def answer_of(request: Request, tokenizer: Any) -> Answer:
    before, ids = request.prompt[-1], request.ids[: len(request.ids) - request.stopped]
    # Decoded alone, a first word would lose its space in SentencePiece's tokenizers.
    lead, whole = tokenizer.batch_decode(
        [[before], [before, *ids]], clean_up_tokenization_spaces=False
    )
    return Answer(text=whole.removeprefix(lead), ids=ids, stopped=request.stopped)


def temperature_for(kind: Kind, asked: float | None) -> float:
    """By default a chat is greedy. That would make even a sound plain-text model loop."""
    if asked is not None:
        return asked
    return 0.8 if kind == "text" else 0.0


def context_length(model: Any) -> int | None:
    """The most tokens that the model can read, where its config says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _room(model: Any, prompt: list[int], max_new_tokens: int) -> int:
    limit = context_length(model)
    if limit is None:
        return max_new_tokens
    if len(prompt) >= limit:
        raise UserError(
            f"A prompt of {len(prompt):,} tokens leaves no room for an answer: the model reads "
            f"at most {limit:,}. Shorten the prompt."
        )
    return min(max_new_tokens, limit - len(prompt))


def _rows_that_fit(model: Any, most_tokens: int) -> int:
    """By the device's size, not by what is free: a resumed run must cut its batches the same."""
    shape, device = ModelShape.of(model), model.device
    if device.type == "cuda":
        room = CACHE_SHARE_OF_A_GPU * torch.cuda.get_device_properties(device).total_memory
    else:
        room = _CACHE_BYTES_ON_A_CPU
    mixed = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if mixed else model.dtype
    a_token = cache_bytes(shape, dtype.itemsize)
    return max(1, int(room / a_token / most_tokens))


@contextmanager
def _decoding(model: Any) -> Generator[Any]:
    decoder, was_training = without_adapter_shell(model), model.training
    config = decoder.config.get_text_config()
    if balances := getattr(config, "output_router_logits", False):
        config.output_router_logits = False  # the experts' balancing loss cannot use a cache
    model.eval()
    try:
        with torch.no_grad(), without_cudnn():
            yield decoder
    finally:
        if balances:
            config.output_router_logits = True
        model.train(was_training)
