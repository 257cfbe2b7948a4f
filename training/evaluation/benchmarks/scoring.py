"""Scores a model on a multiple-choice or completion task."""

import logging
import random
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any

from ...disk.digests import digest_of
from ...display.progress import Progress
from ...sampling.sampler import context_length
from ..likelihood import Continuation, Likelihood, encode, encode_for_core, likelihoods
from ..results.answers import ScoredTask
from ..results.metrics import Score
from .tasks import Benchmark, Question

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredQuestion:
    """A model's likelihoods for one question's options."""

    index: int
    options: list[Likelihood]
    correct: bool


def score(
    model: Any, tokenizer: Any, benchmark: Benchmark, max_items: int | None, max_tokens: int
) -> ScoredTask:
    responses = respond(model, tokenizer, benchmark, max_items, max_tokens)
    chance = benchmark.chance
    if chance is None:
        chance = fmean(benchmark.questions[response.index].chance for response in responses)
    accuracy = fmean(response.correct for response in responses)
    return ScoredTask(
        score=Score(
            value=accuracy, items=len(responses), chance=chance, in_bundle=benchmark.in_bundle
        ),
        rows={digest_of([r.index, benchmark.texts(r.index)]): r.correct for r in responses},
    )


def respond(
    model: Any, tokenizer: Any, benchmark: Benchmark, max_items: int | None, max_tokens: int
) -> list[ScoredQuestion]:
    asked = _ask(tokenizer, benchmark, context_length(model), max_items, max_tokens)
    requests = [request for options in asked.values() for request in options]
    with Progress(benchmark.name, len(requests), unit="options") as progress:
        found = iter(likelihoods(model, requests, progress.advance))
    scored = {index: list(islice(found, len(options))) for index, options in asked.items()}
    return [
        ScoredQuestion(
            index, options, _is_right(benchmark.questions[index], options, benchmark.rule)
        )
        for index, options in sorted(scored.items())
    ]


def _ask(
    tokenizer: Any, benchmark: Benchmark, limit: int | None, max_items: int | None, max_tokens: int
) -> dict[int, list[Continuation]]:
    """Each question's options by its index. A cap takes a sample, since files are often sorted."""
    indices = list(range(len(benchmark.questions)))
    if not benchmark.in_bundle:  # those are shuffled already
        random.Random(0).shuffle(indices)
    asked: dict[int, list[Continuation]] = {}
    for index in indices[:max_items]:
        if benchmark.in_bundle:
            options = encode_for_core(tokenizer, benchmark.texts(index), limit)
        else:
            options = [encode(tokenizer, *pair, limit) for pair in benchmark.texts(index)]
        max_tokens -= sum(len(option.ids) for option in options)
        if max_tokens < 0 and asked:
            log.warning(
                "%s: evaluate.tokens allows %d of %d items",
                benchmark.name,
                len(asked),
                len(indices),
            )
            break
        asked[index] = options
    return asked


def _is_right(question: Question, options: list[Likelihood], rule: str) -> bool:
    if len(options) == 1:
        return options[0].greedy
    losses = [option.nats / (option.targets if rule == "mean" else 1) for option in options]
    # NaN losses would otherwise pick the first option, and be right by luck.
    return losses.index(min(losses)) == question.gold and losses[question.gold] >= 0
