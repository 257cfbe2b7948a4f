"""`train.best_by`: the metric that chooses the checkpoint to export."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.errors import UserError
from ...training.evaluation.held_out.examples import answer_length, load_examples
from ...training.evaluation.held_out.metric_check import check_metric
from ...training.evaluation.held_out.task_scores import task_scores
from ...training.sampling.sampler import generate
from ...training.scoring.metric import load_metric
from ...training.scoring.reader import read_response
from ..workspace.job import Job
from .cached_models import encoder

# Not `evaluate`'s settings, since a change to those must never change the weights.
_ROWS, _LONGEST_ANSWER, _BATCH = 128, 512, 32


def validation_metric(job: Job, sharded: bool = False) -> Callable[[Any], float] | None:
    """A model's mean score on validation rows. The test rows stay unseen by the choice."""
    settings = job.settings
    if not (name := settings.train.best_by):
        return None
    if sharded:
        raise UserError("train.best_by generates answers, which a sharded model cannot. Remove it.")
    if settings.validation.every == "never":
        raise UserError("train.best_by scores each validation. Set validation.every, or remove it.")
    tokenizer = load_tokenizer(job.layout.tokenizer)
    encode = encoder(job, tokenizer)
    asked = load_examples(job.layout.rows, "validation", encode, settings.data.max_length, _ROWS)
    if not asked:
        raise UserError(
            "train.best_by needs validation chats. Set data.validation_size, or remove it."
        )
    metric = load_metric(name, "train.best_by", settings.evaluate.metric_seconds)
    prompts = [example.ids(encode) for example in asked]
    length = answer_length(asked, tokenizer, _LONGEST_ANSWER)
    check_metric(metric, "train.best_by", asked, tokenizer)

    def score(model: Any) -> float:
        answers = generate(model, tokenizer, prompts, length, batch_size=_BATCH)
        responses = [
            read_response(answer.text, tokenizer, prompt, answer.ids)
            for answer, prompt in zip(answers, prompts, strict=True)
        ]
        (scores,) = task_scores(metric, [example.row for example in asked], responses)
        return fmean(scores.values())

    return score
