"""Batched generation in which a prompt's answer does not depend on its neighbours."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ..data.store import Kind
from ..errors import UserError
from ..models.lora import without_adapter_shell
from .results import Answer


def generate(
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    temperature: float = 0,
    seed: int | Sequence[int] = 0,
    batch_size: int = 16,
    on_batch: Callable[[int], None] | None = None,
    streamer: Any = None,
) -> list[Answer]:
    """Answer each prompt. Draws follow from `seed` and the prompt's place in the list alone.

    `on_batch` hears how many prompts were just answered. `streamer` is transformers' kind.
    """
    rooms = [_room(model, prompt, max_new_tokens) for prompt in prompts]
    answers: dict[int, Answer] = {}
    with _plain_decoding(model, tokenizer) as (decoder, stops):
        for places in _batches(prompts, rooms, batch_size):
            room = rooms[places[0]]
            draws = [np.random.default_rng([*np.atleast_1d(seed), p]).random(room) for p in places]
            sampler = [_Sampler(temperature, np.stack(draws))] if temperature else []
            ids, mask = _pad_left([prompts[place] for place in places], stops[0])
            written = decoder.generate(
                input_ids=ids.to(decoder.device),
                attention_mask=mask.to(decoder.device),
                max_new_tokens=room,
                logits_processor=LogitsProcessorList(sampler),
                streamer=streamer,
            )
            for place, row in zip(places, written[:, ids.shape[1] :].tolist(), strict=True):
                answers[place] = _answer(tokenizer, prompts[place][-1], row, stops)
            if on_batch:
                on_batch(len(places))
    return [answers[place] for place in range(len(prompts))]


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


def _batches(prompts: list[list[int]], rooms: list[int], size: int) -> Iterator[list[int]]:
    """Places of prompts of like length. A batch has one room, or a row would pass the context."""
    longest_first = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
    for _, group in groupby(longest_first, key=rooms.__getitem__):
        places = list(group)
        yield from (places[start : start + size] for start in range(0, len(places), size))


def _pad_left(prompts: list[list[int]], filler: int) -> tuple[torch.Tensor, torch.Tensor]:
    width = max(map(len, prompts))
    ids = [[filler] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(ids), torch.tensor(mask)


def _answer(tokenizer: Any, before: int, row: list[int], stops: list[int]) -> Answer:
    end = next((place for place, token in enumerate(row) if token in stops), None)
    # Decoded alone, a first word would lose its space in SentencePiece's tokenizers.
    lead, whole = tokenizer.batch_decode(
        [[before], [before, *row[:end]]], clean_up_tokenization_spaces=False
    )
    return Answer(text=whole.removeprefix(lead), ids=row[:end], stopped=end is not None)


@contextmanager
def _plain_decoding(model: Any, tokenizer: Any) -> Generator[tuple[Any, list[int]]]:
    """Set aside the model's shipped settings: a repetition penalty would also count padding."""
    decoder = without_adapter_shell(model)
    shipped, was_training = decoder.generation_config, model.training
    declared = np.atleast_1d(shipped.eos_token_id).tolist()
    stops = [token for token in (tokenizer.eos_token_id, *declared) if token is not None]
    decoder.generation_config = GenerationConfig(
        do_sample=False, use_cache=True, eos_token_id=stops, pad_token_id=stops[0]
    )
    model.eval()
    try:
        yield decoder, stops
    finally:
        decoder.generation_config = shipped
        model.train(was_training)


class _Sampler(LogitsProcessor):
    """Picks each row's token with that row's own random numbers, for greedy decoding to take."""

    def __init__(self, temperature: float, draws: np.ndarray) -> None:
        self.temperature = temperature
        self.draws = iter(torch.from_numpy(draws.T.copy()))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        cumulative = (scores.double() / self.temperature).softmax(-1).cumsum(-1)
        picked = torch.searchsorted(cumulative, next(self.draws).to(scores.device)[:, None])
        picked.clamp_(max=scores.shape[-1] - 1)
        return torch.full_like(scores, -torch.inf).scatter_(-1, picked, 0.0)
