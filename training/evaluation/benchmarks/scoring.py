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
from ..likelihood import Likelihood, Request, encode, encode_for_core, likelihoods
from ..results.answers import ScoredTask
from ..results.metrics import Score
from .tasks import Benchmark, Question

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Response:
    """A model's response to one question."""

    place: int
    options: list[Likelihood]
    correct: bool


def score(
    model: Any, tokenizer: Any, benchmark: Benchmark, max_items: int | None, max_tokens: int
) -> ScoredTask:
    responses = respond(model, tokenizer, benchmark, max_items, max_tokens)
    chance = benchmark.chance
    if chance is None:
        chance = fmean(benchmark.questions[response.place].chance for response in responses)
    accuracy = fmean(response.correct for response in responses)
    return ScoredTask(
        score=Score(
            value=accuracy, items=len(responses), chance=chance, in_bundle=benchmark.in_bundle
        ),
        rows={digest_of([r.place, benchmark.texts(r.place)]): r.correct for r in responses},
    )


def respond(
    model: Any, tokenizer: Any, benchmark: Benchmark, max_items: int | None, max_tokens: int
) -> list[Response]:
    asked = _ask(tokenizer, benchmark, context_length(model), max_items, max_tokens)
    requests = [request for options in asked.values() for request in options]
    with Progress(benchmark.name, len(requests), unit="options") as progress:
        found = iter(likelihoods(model, requests, progress.advance))
    scored = {place: list(islice(found, len(options))) for place, options in asked.items()}
    return [
        Response(place, options, _is_right(benchmark.questions[place], options, benchmark.rule))
        for place, options in sorted(scored.items())
    ]


def _ask(
    tokenizer: Any, benchmark: Benchmark, limit: int | None, max_items: int | None, max_tokens: int
) -> dict[int, list[Request]]:
    """Each question's options by its place. A cap takes a sample, since files are often sorted."""
    places = list(range(len(benchmark.questions)))
    if not benchmark.in_bundle:  # those are shuffled already
        random.Random(0).shuffle(places)
    asked: dict[int, list[Request]] = {}
    for place in places[:max_items]:
        if benchmark.in_bundle:
            options = encode_for_core(tokenizer, benchmark.texts(place), limit)
        else:
            options = [encode(tokenizer, *pair, limit) for pair in benchmark.texts(place)]
        max_tokens -= sum(len(option.ids) for option in options)
        if max_tokens < 0 and asked:
            log.warning(
                "%s: evaluate.tokens allows %d of %d items", benchmark.name, len(asked), len(places)
            )
            break
        asked[place] = options
    return asked


def _is_right(question: Question, options: list[Likelihood], rule: str) -> bool:
    if len(options) == 1:
        return options[0].greedy
    losses = [option.nats / (option.targets if rule == "mean" else 1) for option in options]
    # NaN losses would otherwise pick the first option, and be right by luck.
    return losses.index(min(losses)) == question.gold and losses[question.gold] >= 0
