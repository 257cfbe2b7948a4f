"""All that the evaluate stage measures of one model."""

from typing import Any

from ..data.store import TokenStore
from ..data.tokenizer import token_bytes
from ..engine.validation import held_out_loss
from ..settings.evaluation import EvaluateSettings
from .benchmarks import score
from .harness import harness_scores
from .metrics import Measures, bits_per_byte, core_score, perplexity
from .questions import Benchmark


def measure(
    model: Any,
    tokenizer: Any,
    held_out: TokenStore,
    benchmarks: list[Benchmark],
    settings: EvaluateSettings,
) -> Measures:
    nats, tokens, size = held_out_loss(model, held_out, settings.tokens, token_bytes(tokenizer))
    scores = {
        benchmark.name: score(model, tokenizer, benchmark, settings.items, settings.tokens)
        for benchmark in benchmarks
    }
    if settings.harness:
        scores |= harness_scores(model, tokenizer, settings)
    return Measures(
        loss=nats / tokens if tokens else None,
        perplexity=perplexity(nats / tokens) if tokens else None,
        bits_per_byte=bits_per_byte(nats, size),
        tokens=tokens,
        core=core_score(scores),
        scores=scores,
    )
