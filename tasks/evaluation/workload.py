"""The work that the evaluate and generate stages have to do, for a forecast of their time."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import compress, pairwise, starmap
from statistics import fmean
from typing import Any, NoReturn

import numpy as np

from ...training.batching.examples import examples_of
from ...training.data.splits.rows import read_summary
from ...training.data.store import TokenStore
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.evaluation.cached_model import CachedModel
from ...training.evaluation.classification.classifier import LabelTree
from ...training.evaluation.classification.suspects import candidate_count
from ...training.evaluation.drift import ANSWER_TOKENS, SHOWN
from ...training.evaluation.evaluator import Evaluation
from ...training.forward.packing import overlap
from ...training.planning.bill import InferenceWork
from ...training.planning.memory_estimate import PREFILL_TOKENS
from ...training.records import Method
from ...training.sampling.batch_size import default_batch_size
from ..workspace.job import Job
from .cached_models import cached_base
from .classification import CALIBRATION_ROWS
from .generation_tests import generation_suite
from .held_out import drift_probe, evaluation_of, held_out_split

_PLAUSIBLE_LABELS = 10


class _NotCached(Exception):
    pass


def evaluation_work(job: Job, method: Method, most: bool = False) -> dict[str, InferenceWork]:
    """By stage. The trained model is expected to answer as briefly as the data does, and the base
    to run to the limit. With `most` both do, and nothing is cached or shared."""
    tokenizer, tests = load_tokenizer(job.layout.tokenizer), job.settings.generate
    evaluation, probe = evaluation_of(job, tokenizer), drift_probe(job, tokenizer)
    suite, base = generation_suite(job, tokenizer), cached_base(job, tokenizer)
    held_out = TokenStore(job.layout.tokens / held_out_split(job))

    def decoding(
        prompts: list[list[int]], lengths: list[int], batch_size: int | None = None
    ) -> InferenceWork:
        """A batch lasts as long as its longest answer."""
        size = batch_size or default_batch_size(method.placement.device)
        steps = sum(max(lengths[n : n + size]) for n in range(0, len(lengths), size))
        shared = _shared_tokens(prompts) if method.fast_path and not most else 0
        return InferenceWork(sum(map(len, prompts)) - shared, sum(lengths), steps)

    def lengths(references: list[str | None], limit: int) -> list[int]:
        return [
            min(limit, len(tokenizer.encode(text)) + 1) if text and not most else limit
            for text in references
        ]

    def of_base(ask: Callable[[CachedModel], object], *work: InferenceWork) -> list[InferenceWork]:
        return list(work) if most or not _is_cached(base, ask) else []

    asked = [example.ids(suite.encode) for example in evaluation.examples]
    limit = evaluation.max_new_tokens
    reading = InferenceWork(_read_tokens(evaluation, held_out, tokenizer))
    parts = [reading, decoding(asked, lengths([e.written for e in evaluation.examples], limit))]
    answering = decoding(asked, [limit] * len(asked))
    if evaluation.labels and asked:
        answering, by_trained = _label_scoring(job, evaluation.labels, tokenizer, asked, most)
        parts.append(by_trained)
    parts += of_base(lambda model: evaluation.measure(model, held_out), reading, answering)
    if any(min(ids) < 0 for ids in asked):  # and again with the images withheld
        parts.append(answering if evaluation.labels else parts[1])
    prompted = evaluation.few_shot_prompts(suite.encode)
    parts += of_base(evaluation.prompted, decoding(prompted, [limit] * len(prompted)))
    if probe:
        reading = InferenceWork(sum(len(ids) + ANSWER_TOKENS for ids in probe.ids))
        parts += [reading, decoding(probe.ids[:SHOWN], [ANSWER_TOKENS] * SHOWN)]
        writing = decoding(probe.ids, [ANSWER_TOKENS] * len(probe.ids))
        parts += of_base(probe.ask_base, reading, writing)

    cases, limit = suite.cases, suite.max_new_tokens
    prompts = [suite.prompt_ids(case) for case in cases]
    expected = lengths([case.reference or case.test.exact for case in cases], limit)
    testing = [decoding(prompts, expected, tests.batch_size)]
    testing += of_base(suite.run, decoding(prompts, [limit] * len(cases), tests.batch_size))
    return {"evaluate": _total(parts), "generate": _total(testing)}


def _shared_tokens(prompts: list[list[int]]) -> int:
    """One prefill computes a common prefix once, such as the few-shot examples."""
    passes = np.cumsum([len(ids) for ids in prompts]) // PREFILL_TOKENS
    neighbours = compress(pairwise(map(np.array, prompts)), np.diff(passes) == 0)
    return sum(starmap(overlap, neighbours))


def _is_cached(model: CachedModel, ask: Callable[[CachedModel], object]) -> bool:
    def refuse() -> NoReturn:
        raise _NotCached

    try:
        ask(replace(model, load=refuse))
    except _NotCached:
        return False
    return True


def _label_scoring(
    job: Job, labels: tuple[str, ...], tokenizer: Any, asked: list[list[int]], most: bool
) -> tuple[InferenceWork, InferenceWork]:
    """The base's work, and the trained model's, which is also calibrated and asked about suspect
    rows. Only the trained model rules out most labels by their first token."""
    nodes, prompt = LabelTree.of(labels, tokenizer).nodes, fmean(map(len, asked))
    whole = prompt * (1 + (prompt < nodes)) + nodes
    pruned = whole if most else min(whole, 2 * prompt + _PLAUSIBLE_LABELS * nodes / len(labels))
    rows = read_summary(job.layout.rows).rows
    more = min(rows["validation"], CALIBRATION_ROWS) + candidate_count(sum(rows.values()))
    return InferenceWork(round(len(asked) * whole)), InferenceWork(
        round((len(asked) + more) * pruned)
    )


def _read_tokens(evaluation: Evaluation, held_out: TokenStore, tokenizer: Any) -> int:
    cap, learn_from = evaluation.settings.tokens, held_out.learn_from
    read = 0 if learn_from == "prompts" else min(cap, int(examples_of(held_out).sizes.sum()))
    if learn_from in ("pairs", "labels"):  # a labelled answer is read beside another row's
        read += min(cap, int(held_out.lengths.sum())) * (2 if learn_from == "labels" else 1)
    for benchmark in evaluation.benchmarks:
        items = min(len(benchmark.questions), evaluation.settings.items or math.inf)
        sample = range(0, len(benchmark.questions), math.ceil(len(benchmark.questions) / 20))
        texts = ["".join(option) for place in sample for option in benchmark.texts(place)]
        read += min(cap, round(sum(map(len, tokenizer(texts)["input_ids"])) * items / len(sample)))
    return read


def _total(parts: list[InferenceWork]) -> InferenceWork:
    return InferenceWork(*map(sum, zip(*parts, strict=True)))
