"""The project's one sampler. A prompt's answer does not depend on its neighbours."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..data.store import Kind
from ..errors import UserError
from ..forward.cpu.products import few_row_forwards
from ..images.processor import locate
from ..models.layers import swapped
from ..models.lora import without_adapter_shell
from ..models.sdpa import without_cudnn
from ..models.shape import ModelShape
from ..planning.memory_estimate import CPU_KV_CACHE_BYTES, kv_cache_budget, sampler_workspace
from ..records import Answer
from ..system.memory import is_out_of_memory, usable_gpu_memory
from .batch_size import default_batch_size
from .decoder import DecodePath, Decoder
from .padded import complete_padded
from .requests import Request
from .scheduler import Report, Scheduler, blocks_needed
from .trial import SamplerTrial, trial_of

log = logging.getLogger(__name__)


def generate(
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    temperature: float = 0,
    seed: int | Sequence[int] = 0,
    batch_size: int | None = None,
    on_batch: Callable[[int], None] | None = None,
    streamer: Any = None,
) -> list[Answer]:
    """Answer each prompt. Draws follow from `seed` and the prompt's index in the list alone.

    `on_batch` gets the number of prompts just answered. `streamer` is one of transformers', for a
    single prompt.
    """
    requests = requests_for(model, tokenizer, prompts, max_new_tokens, seed)
    return answer_requests(model, tokenizer, requests, temperature, batch_size, on_batch, streamer)


def answer_requests(
    model: Any,
    tokenizer: Any,
    requests: list[Request],
    temperature: float,
    batch_size: int | None = None,
    on_batch: Callable[[int], None] | None = None,
    streamer: Any = None,
) -> list[Answer]:
    """`generate`, for requests that are already seeded."""
    streamed = 0

    def report(advanced: list[Request]) -> None:
        nonlocal streamed
        if streamer:
            for token in advanced[0].ids[streamed:]:
                streamer.put(torch.tensor([token]))
            streamed = len(advanced[0].ids)
        if on_batch and (ended := sum(request.done for request in advanced)):
            on_batch(ended)

    if streamer:
        streamer.put(torch.tensor([request.prompt for request in requests]).clamp(min=0))
    complete(model, requests, temperature, batch_size or default_batch_size(model.device), report)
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
    """Each has its own random numbers, so its answer is the same in any batch, on any rank."""
    declared = np.atleast_1d(without_adapter_shell(model).generation_config.eos_token_id).tolist()
    stops = [token for token in (tokenizer.eos_token_id, *declared) if token is not None]
    seeds = seed if isinstance(seed, Sequence) else [seed]
    return [
        Request(
            prompt,
            np.random.default_rng([*seeds, index]).random(_room(model, prompt, max_new_tokens)),
            stops,
        )
        for index, prompt in enumerate(prompts)
    ]


def complete(
    model: Any,
    requests: list[Request],
    temperature: float,
    batch_size: int,
    report: Report = lambda advanced: None,
    trial: SamplerTrial | None = None,
) -> None:
    """Finish the requests, with the weights as they are. Out of memory, it tries again with half
    the rows and half the cache. The `trial` of another copy of this model saves running one."""
    if not requests:
        return
    with _inference(model) as causal:
        path = None if _has_position_axes(requests) else (trial or trial_of(causal)).path
        attempt = (
            partial(_complete_paged, path, causal) if path else partial(complete_padded, causal)
        )
        rows, share = min(batch_size, len(requests)), 1.0
        while unfinished := [request for request in requests if not request.done]:
            try:
                with _spare_memory(causal, unfinished, rows) as spare:
                    attempt(unfinished, temperature, rows, share * spare, report)
            except (RuntimeError, MemoryError) as error:
                if rows == 1 or not is_out_of_memory(error):
                    raise
                rows, share = rows // 2, share / 2


def check_sampler(model: Any) -> SamplerTrial:
    """Run the trial now that the first sampling would run, in the precision that is in force."""
    with _inference(model) as causal:
        return trial_of(causal)


def answer_of(request: Request, tokenizer: Any) -> Answer:
    before, ids = max(0, request.prompt[-1]), request.ids[: len(request.ids) - request.stopped]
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


def _has_position_axes(requests: list[Request]) -> bool:
    """After such an image a token's position is not its index, which the paged cache assumes."""
    lowest = min(min(request.prompt) for request in requests)
    return lowest < 0 and locate(lowest)[0].family.has_position_axes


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


def _complete_paged(
    path: DecodePath,
    model: Any,
    requests: list[Request],
    temperature: float,
    rows: int,
    cache_limit: float,
    report: Report,
) -> None:
    size = path.block_size
    longest = blocks_needed([max(requests, key=lambda request: request.max_length)], 1, size)
    affordable = int(cache_limit / (size * path.layout.token_bytes))
    blocks = max(longest, min(affordable, blocks_needed(requests, rows, size)))
    eager_fp32 = model.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    with (
        swapped(few_row_forwards(model) if eager_fp32 else {}),
        closing(Decoder(model, path, requests, temperature, rows, blocks)) as decoder,
    ):
        Scheduler(decoder, requests).run(report)
    if decoder.graphs and (failure := decoder.graphs.failure):
        log.debug("Some decode steps ran without a CUDA graph: %s.", failure)


@contextmanager
def _spare_memory(model: Any, requests: list[Request], rows: int) -> Generator[float]:
    """The bytes that the cache may take. A GPU gets them back afterwards, with the graphs' pool."""
    if (device := model.device).type != "cuda":
        yield CPU_KV_CACHE_BYTES
        return
    torch.cuda.empty_cache()  # a capture cannot release what the allocator has cached
    longest = max(request.length for request in requests)
    workspace = sampler_workspace(ModelShape.of(model), rows, longest)
    taken = torch.cuda.memory_reserved(device) + workspace
    try:
        yield kv_cache_budget(usable_gpu_memory(device), taken)
    finally:
        torch.cuda.empty_cache()


@contextmanager
def _inference(model: Any) -> Generator[Any]:
    causal, was_training = without_adapter_shell(model), model.training
    config = causal.config.get_text_config()
    if balances := getattr(config, "output_router_logits", False):
        config.output_router_logits = False  # the experts' balancing loss cannot use a cache
    model.eval()
    try:
        with torch.no_grad(), without_cudnn(), _token_rows_merged(causal):
            yield causal
    finally:
        if balances:
            config.output_router_logits = True
        model.train(was_training)


@contextmanager
def _token_rows_merged(model: Any) -> Generator[None]:
    """In every pass, peft uploads the indices of an adapter's trained tokens and copies the whole
    embedding matrix to merge their rows. The upload alone would rule out a CUDA graph."""
    layers = [layer for layer in model.modules() if hasattr(type(layer), "get_merged_weights")]
    try:
        for layer in layers:
            merged = layer.get_merged_weights(layer.active_adapters)
            vars(layer)["get_merged_weights"] = lambda _, merged=merged: merged
        yield
    finally:
        for layer in layers:
            vars(layer).pop("get_merged_weights", None)
