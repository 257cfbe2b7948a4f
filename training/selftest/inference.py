"""The sampler and the export, against plain transformers in fp32."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.export import export_trained
from ..models.weights import cast_weights
from ..sample import Sample
from ..sampling.requests import Request
from ..sampling.sampler import check_sampler, complete, requests_for
from ..settings.model import LoraSettings
from .machine import CheckFailed, Machine, Mismatch, within
from .pretrained import (
    model_folder,
    of_targets,
    plain_logprobs,
    plain_model,
    settings_on,
    size_on,
    tokenizer_on,
    trainable,
)
from .random_runs import PLAIN_SGD, chat_lengths, random_chats, store_of, trainer_for

_ROWS_ON_A_GPU = 64
_STANDARD_ERRORS = 5  # a sound sampler passes this once in a million times


def sampler(machine: Machine) -> str:
    """As evaluation samples, and as training does, under autocast."""
    folder, precision = model_folder(machine), machine.precision
    plain, cast = (
        plain_model(folder, machine),
        cast_weights(plain_model(folder, machine), precision.dtype),
    )
    greedy = _answers(cast, machine, temperature=0)
    with precision.autocast():
        greedy += _answers(plain, machine, temperature=0)
        sampled = _answers(plain, machine, temperature=1)

    # A near tie may go either way, so a greedy token need only be about as likely as the best.
    shortfalls = torch.cat([rows.amax(-1) - own for rows, own in _scored(plain, greedy)]).cpu()
    # A sampled token's logprob is on average minus the entropy.
    excess_surprisal = torch.cat(
        [(rows.exp() * rows).sum(-1) - own for rows, own in _scored(plain, sampled)]
    ).cpu()
    errors = float(
        excess_surprisal.mean().abs() / excess_surprisal.std() * len(excess_surprisal) ** 0.5
    )
    best = within("greedy tokens miss the best", float(shortfalls.max()), 5 * machine.tolerance)
    if not errors <= _STANDARD_ERRORS:
        raise Mismatch(f"sampled tokens lie {errors:.1f} standard errors from the model's entropy")
    return (
        f"{best} nats, and {len(excess_surprisal):,} sampled ones follow the model's distribution"
    )


def export(machine: Machine, lora: LoraSettings | None = None) -> str:
    """Train a step, export, and load the files again. An adapter is merged."""
    dtype, folder = machine.precision.dtype, Path(mkdtemp(dir=machine.scratch), "export")
    chats = random_chats([150, 64, 201], vocabulary=size_on(machine).vocab_size)
    model = trainable(machine, lora, dtype)
    trainer_for(model, store_of(chats, machine.scratch), lr=0.1, **PLAIN_SGD).train()
    with machine.precision.autocast():
        expected = _centred_logits(model, chats)
    made_of = model, tokenizer_on(machine), settings_on(machine, lora)
    export_trained(*made_of, folder, dtype=dtype, device=machine.device, samples=chats)
    found = _centred_logits(plain_model(folder, machine), chats)
    return machine.close("loaded again, its logits differ", found, expected)


INFERENCE: dict[str, Callable[[Machine], str]] = {
    "sampler": sampler,
    "export": export,
    "lora_export": partial(export, lora=LoraSettings()),
}


def _answers(model: Any, machine: Machine, temperature: float) -> list[Request]:
    """More than there are rows, and of several lengths, so that blocks are shared and reused."""
    rows, lengths = (_ROWS_ON_A_GPU, chat_lengths(24)) if machine.has_gpu else (8, [40, 9, 75, 22])
    prompts = [
        chat.ids.tolist() for chat in random_chats(lengths, 6, 0, size_on(machine).vocab_size)
    ]
    requests = [
        request
        for tokens in (24, 7, 40, 16)
        for request in requests_for(model, tokenizer_on(machine), prompts, tokens, seed=tokens)
    ]
    trial = check_sampler(model)
    if not trial.path:
        raise CheckFailed("the sampler's own trial failed, so it would use transformers' generate")
    if trial.fallbacks:
        raise CheckFailed(" ".join(trial.fallbacks).rstrip("."))
    complete(model, requests, temperature, rows)
    return requests


@torch.no_grad()
def _scored(model: Any, requests: list[Request]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each answer, the logprobs of the whole vocabulary, and those of its own tokens."""
    for request in requests:
        ids = np.array(request.prompt + request.ids)
        sample = Sample(ids, np.arange(len(ids)) >= len(request.prompt))
        logprobs = plain_logprobs(model, sample)
        yield logprobs, of_targets(logprobs, sample)


@torch.no_grad()
def _centred_logits(model: Any, chats: list[Sample]) -> Tensor:
    logprobs = torch.cat([plain_logprobs(model, chat) for chat in chats])
    return logprobs - logprobs.mean(-1, keepdim=True)
