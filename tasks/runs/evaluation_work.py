"""The most work that the evaluate and generate stages can do, for a forecast of their time."""

import math
from typing import NamedTuple

from ...training.data.store import TokenStore
from ...training.data.tokenizer import load_tokenizer
from ...training.engine.examples import examples_of
from ...training.evaluation.drift import ANSWER_TOKENS, SHOWN
from ...training.generation.cached_model import BATCH_SIZE
from ..workspace.job import Job
from .evaluation import drift_probe, evaluation_of, held_out_split
from .examination import examination_of


class Work(NamedTuple):
    """Over both models, with nothing cached. It leaves out harness tasks, a judge and rounds."""

    read_tokens: int = 0
    """Passed through a model in batches, with no gradient: losses, benchmarks and prompts."""
    new_tokens: int = 0
    decode_steps: int = 0
    """Forward passes that each write one token for a batch of answers."""


def evaluation_work(job: Job) -> dict[str, Work]:
    """By stage."""
    tokenizer, cap = load_tokenizer(job.layout.tokenizer), job.settings.evaluate.tokens
    evaluation, probe = evaluation_of(job, tokenizer), drift_probe(job, tokenizer)
    examination, tests = examination_of(job, tokenizer), job.settings.generate
    held_out = examples_of(TokenStore(job.layout.tokens / held_out_split(job)))

    read = min(cap, int(held_out.sizes.sum()))
    for benchmark in evaluation.benchmarks:
        items = min(len(benchmark.questions), job.settings.evaluate.items or math.inf)
        sample = range(0, len(benchmark.questions), math.ceil(len(benchmark.questions) / 20))
        texts = ["".join(option) for place in sample for option in benchmark.texts(place)]
        read += min(cap, round(sum(map(len, tokenizer(texts)["input_ids"])) * items / len(sample)))
    asked = [exercise.ids(examination.encode) for exercise in evaluation.exercises]
    parts = 2 * [Work(read), _writing(asked, evaluation.max_new_tokens, BATCH_SIZE)]
    if probe:
        parts += 2 * [Work(sum(len(ids) + ANSWER_TOKENS for ids in probe.ids))]
        parts += [
            _writing(ids, ANSWER_TOKENS, BATCH_SIZE) for ids in (probe.ids, probe.ids[:SHOWN])
        ]
    prompts = [examination.encode(case.prompt) for case in examination.cases]
    testing = 2 * [_writing(prompts, tests.max_new_tokens, tests.batch_size)]
    return {"evaluate": _total(parts), "generate": _total(testing)}


def _writing(prompts: list[list[int]], length: int, batch_size: int) -> Work:
    batches = math.ceil(len(prompts) / batch_size)
    return Work(sum(map(len, prompts)), len(prompts) * length, batches * length)


def _total(parts: list[Work]) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))
