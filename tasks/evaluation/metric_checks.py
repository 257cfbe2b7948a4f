"""Tries each of an experiment's metrics and rewards on the data's own answers, before training."""

from typing import Any

from ...training.evaluation.held_out.examples import EvalExample, load_examples
from ...training.evaluation.held_out.metric_check import TokenLimit, check_metric
from ...training.scoring.built_in import BUILT_IN
from ...training.scoring.metric import load_metric
from ..workspace.job import Job
from .cached_models import encoder

_TRAINING_ROWS = 200


def check_metrics(
    job: Job, tokenizer: Any, names: list[str], asked: list[EvalExample], max_new_tokens: int
) -> None:
    """`names` are the metrics that will score the answers to `asked`."""
    settings = job.settings
    train, evaluate = settings.train, settings.evaluate
    # The dry run tries a user's own reward on real samples.
    if rewards := [name for name in train.reward_weights if name in BUILT_IN]:
        encode, max_length = encoder(job, tokenizer), settings.data.max_length
        rows = load_examples(job.layout.rows, "train", encode, max_length, _TRAINING_ROWS)
        limit = TokenLimit(train.sampling.max_new_tokens, "train.sampling.max_new_tokens")
        for name in rewards:
            check_metric(
                load_metric(name, "train.rewards"), "train.rewards", rows, tokenizer, limit
            )
    limit = TokenLimit(max_new_tokens, "evaluate.max_new_tokens")
    for name in names if asked else []:
        if name in BUILT_IN or name not in train.reward_weights:
            metric = load_metric(name, "evaluate.metrics", evaluate.metric_seconds)
            check_metric(metric, "evaluate.metrics", asked, tokenizer, limit)
