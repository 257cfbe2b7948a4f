"""The log-likelihood of a continuation, given its context."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithms.base import Loss, Objective, Scores
from ..batching.examples import Examples, answered
from ..errors import UserError
from ..loop.forward_only import ForwardOnly
from ..sample import Sample


@dataclass(frozen=True)
class Continuation:
    ids: list[int]
    targets: int
    """How many of the last ids are scored."""

    @property
    def sample(self) -> Sample:
        return answered(self.ids[: -self.targets], self.ids[-self.targets :])


@dataclass(frozen=True)
class Likelihood:
    nats: float
    targets: int
    greedy: bool
    """Each target is the model's first choice."""


def encode(tokenizer: Any, context: str, ending: str, limit: int | None) -> Continuation:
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
    return Continuation(ids[-(limit + 1) :] if limit else ids, len(targets))


def encode_for_core(
    tokenizer: Any, texts: list[tuple[str, str]], limit: int | None
) -> list[Continuation]:
    """By nanochat's rules, which find the part to score by comparing the options' tokens."""
    opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    wholes = [[opening, *tokenizer.encode("".join(t), add_special_tokens=False)] for t in texts]
    shortest = min(map(len, wholes))
    if len(texts) == 1:
        stem = 1 + len(tokenizer.encode(texts[0][0].strip(), add_special_tokens=False))
        counts = [max(1, shortest - stem)]
    elif len({context for context, _ in texts}) == 1:
        counts = [len(ids) - min(_shared(wholes), shortest - 1) for ids in wholes]
    else:
        counts = [max(1, min(_shared([ids[::-1] for ids in wholes]), shortest - 1))] * len(wholes)
    cut = [ids[-limit:] if limit else ids for ids in wholes]
    return [
        Continuation(ids, min(count, len(ids) - 1)) for ids, count in zip(cut, counts, strict=True)
    ]


def _shared(sequences: list[list[int]]) -> int:
    """The length of their common start."""
    return len(list(takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False))))


class Scorer:
    """Scores requests on trees of prefixes, so that a prompt is computed once for all its endings.

    Keep one for many calls: it tries the model's fast path once, on the first.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._forward: ForwardOnly | None = None

    def likelihoods(
        self, requests: Sequence[Continuation], on_batch: Callable[[int], None] = lambda done: None
    ) -> list[Likelihood]:
        found: dict[int, Likelihood] = {}
        for indices, scores in self._scores(requests, _TargetsAndRanks()):
            rows = scores.cpu().split([requests[index].targets for index in indices])
            for index, own in zip(indices, rows, strict=True):
                found[index] = Likelihood(-own[:, 0].sum().item(), len(own), bool(own[:, 1].all()))
            on_batch(len(indices))
        return [found[index] for index in range(len(requests))]

    def predictions(self, requests: Sequence[Continuation]) -> Iterator[tuple[int, Tensor]]:
        """Each request's index, and the [targets, vocabulary] log-probabilities at its targets."""
        for indices, scores in self._scores(requests, _Distributions()):
            rows = scores.split([requests[index].targets for index in indices])
            yield from zip(indices, rows, strict=True)

    def _scores(
        self, requests: Sequence[Continuation], algorithm: Objective
    ) -> Iterator[tuple[list[int], Tensor]]:
        """By micro-batch: the indices of its requests, and a row for each of their targets."""
        if not requests:
            return
        self._forward = self._forward or ForwardOnly.of(self._model, [_trial_sample(requests)])
        by_prefix = np.array(sorted(range(len(requests)), key=lambda index: requests[index].ids))
        for micro, loss in self._forward.losses(_Requests(requests), by_prefix, algorithm):
            yield [index for index, _ in micro.batch.examples], loss.figures["rows"]


def likelihoods(
    model: Any, requests: Sequence[Continuation], on_batch: Callable[[int], None]
) -> list[Likelihood]:
    return Scorer(model).likelihoods(requests, on_batch)


def predictions(model: Any, requests: Sequence[Continuation]) -> Iterator[tuple[int, Tensor]]:
    return Scorer(model).predictions(requests)


def _trial_sample(requests: Sequence[Continuation]) -> Sample:
    """The longest, as only a prefix of some length is shared."""
    return max(requests, key=lambda request: len(request.ids)).sample.without_images()


class _Requests(Examples):
    def __init__(self, requests: Sequence[Continuation]) -> None:
        self.requests, self.sizes = requests, np.array([len(each.ids) for each in requests])

    def get(self, index: int, epoch: int = 0) -> tuple[int, Sample]:
        return index, self.requests[index].sample


class _Distributions(Objective):
    needs_distributions = True

    def sequences(self, example: tuple[int, Sample]) -> Sequence[Sample]:
        return example[1:]

    def per_token(self, log_probs: Tensor, ref_log_probs: Tensor | None, targets: Tensor) -> Tensor:
        return log_probs

    def loss(self, scores: Scores) -> Loss:
        return Loss(scores.log_probs.new_zeros(()), {"rows": scores.log_probs})


class _TargetsAndRanks(_Distributions):
    def per_token(self, log_probs: Tensor, ref_log_probs: Tensor | None, targets: Tensor) -> Tensor:
        """Each target's log-probability, and 1 if it is the most likely token."""
        own = log_probs.gather(-1, targets[:, None])[:, 0]
        return torch.stack([own, (log_probs.argmax(-1) == targets).float()], -1)
