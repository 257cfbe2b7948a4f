"""How likely a model finds the end of a text, given its start."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from ..errors import UserError
from ..models.lora import without_adapter_shell

_BATCH_TOKENS = 2048  # their logits take 1 GB at most, with a vocabulary of 128,000


@dataclass(frozen=True)
class Request:
    ids: list[int]
    targets: int
    """How many of the last ids are scored."""

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(self.ids[:-1])


@dataclass(frozen=True)
class Likelihood:
    nats: float
    targets: int
    greedy: bool
    """Each target is the model's first choice."""


def encode(tokenizer: Any, context: str, ending: str, limit: int | None) -> Request:
    """Tokenize as one text. Past `limit`, the start is cut: the examples go before the question."""
    stem = context.rstrip()  # a space belongs to the token that follows it
    start, whole = tokenizer([stem, context + ending], add_special_tokens=False)["input_ids"]
    targets = whole[len(start) :] or tokenizer.encode(ending, add_special_tokens=False)
    opening = [tokenizer.bos_token_id] if tokenizer.bos_token_id in tokenizer.encode("") else []
    ids = ((opening + start) or [tokenizer.eos_token_id]) + targets
    if limit and len(targets) > limit:
        raise UserError(
            f"A benchmark answer of {len(targets):,} tokens is longer than the {limit:,} that the "
            f"model can read: “{ending[:60]}”. Remove that row."
        )
    return Request(ids[-(limit + 1) :] if limit else ids, len(targets))


def likelihoods(
    model: Any, requests: list[Request], on_batch: Callable[[int], None]
) -> list[Likelihood]:
    """Options that differ in their last token alone, such as A to D, share one forward pass."""
    found: dict[int, Likelihood] = {}
    for places in _batches(requests):
        found.update(zip(places, _score(model, [requests[p] for p in places]), strict=True))
        on_batch(len(places))
    return [found[place] for place in range(len(requests))]


def _batches(requests: list[Request]) -> Iterator[list[int]]:
    sharing: dict[tuple[int, ...], list[int]] = {}
    for place, request in enumerate(requests):
        sharing.setdefault(request.inputs, []).append(place)
    longest_first = sorted(sharing, key=len, reverse=True)
    start = 0
    while start < len(longest_first):
        size = max(1, _BATCH_TOKENS // len(longest_first[start]))
        yield [place for row in longest_first[start : start + size] for place in sharing[row]]
        start += size


@torch.inference_mode()
def _score(model: Any, batch: list[Request]) -> list[Likelihood]:
    rows = list(dict.fromkeys(request.inputs for request in batch))
    width = max(map(len, rows))
    # Padding on the right needs no mask: no real token can see it.
    ids = torch.tensor([row + (0,) * (width - len(row)) for row in rows], device=model.device)
    first = min(len(request.inputs) - request.targets for request in batch)
    logits = dict(zip(rows, _last_logits(model, ids, width - first), strict=True))
    scored = []
    for request in batch:
        row, end = logits[request.inputs], len(request.inputs) - first
        predicted = row[end - request.targets : end].float()
        targets = torch.tensor(request.ids[-request.targets :], device=row.device)
        nats = cross_entropy(predicted, targets, reduction="sum").item()
        scored.append(Likelihood(nats, request.targets, predicted.argmax(-1).equal(targets)))
    return scored


def _last_logits(model: Any, ids: torch.Tensor, count: int) -> torch.Tensor:
    decoder = without_adapter_shell(model)
    can_skip = "logits_to_keep" in inspect.signature(decoder.forward).parameters
    options = {"logits_to_keep": count} if can_skip else {}
    return decoder(input_ids=ids, use_cache=False, **options).logits[:, -count:]
