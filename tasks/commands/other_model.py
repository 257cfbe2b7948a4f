"""Scores any model on an experiment's held-out data and tests."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ...training.data.store import TokenStore
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.data.tokens.tokenizing import tokenize_split
from ...training.disk.digests import text_digest
from ...training.errors import UserError
from ...training.evaluation.generation.results import Generations
from ...training.evaluation.results.answers import Answers, against
from ...training.evaluation.results.intervals import Comparison
from ...training.evaluation.results.metrics import JUDGE, Metrics
from ..evaluation.cached_models import cached_base, cached_other
from ..evaluation.generation_tests import generation_suite
from ..evaluation.held_out import evaluation_of, held_out_split, scored
from ..runs.past_runs import read_answers
from ..workspace.job import Job


class OtherMetrics(Metrics):
    """The metrics are the other model's, and those under `base` the experiment's base's."""

    model: str
    tests: int
    tests_passed: int
    trained_tests_passed: int | None
    against_trained: dict[str, Comparison]  # here `base` is the experiment's trained model


def evaluate_other(job: Job, name: str) -> OtherMetrics:
    layout = job.layout
    if not (layout.tokens / "summary.json").is_file():
        raise UserError(
            f"{layout.name} has no held-out data yet. Run `fournee run {layout.name} --until "
            "tokenize`, which trains nothing."
        )
    tokenizer, split = load_tokenizer(layout.tokenizer), held_out_split(job)
    other, base = cached_other(job, name), cached_base(job, tokenizer)
    evaluation = evaluation_of(job, tokenizer)

    before = evaluation.measure(base, TokenStore(layout.tokens / split))
    prompted = evaluation.prompted(base)
    base.unload()
    with TemporaryDirectory() as folder:
        held_out = tokenize_split(
            layout.rows, split, other.tokenizer, job.settings.data, Path(folder)
        )
        after = evaluation.measure(other, held_out)
    tests = generation_suite(job, other.tokenizer).run(other)
    other.unload()

    results, file = layout.outputs / "evaluations", f"{Path(name).name}-{text_digest(name, 6)}.json"
    answers = evaluation.pair(after, before, prompted, split, layout.rows)
    answers = scored(job, answers, results / "answers" / file)
    trained = read_answers(layout)
    tested = trained and layout.generations.is_file() and Generations.read(layout.generations)
    metrics = OtherMetrics(
        **dict(answers.metrics()),
        model=name,
        tests=len(tests),
        tests_passed=sum(test.passed for test in tests),
        trained_tests_passed=tested.passed if tested else None,
        against_trained=_against_trained(answers, trained) if trained else {},
    )
    metrics.write(results / file)
    return metrics


def _against_trained(other: Answers, trained: Answers) -> dict[str, Comparison]:
    """The judge held each of the two against the base, and not against the other."""
    ours, theirs = (a.tuned.tasks | a.tuned.benchmarks for a in (other, trained))
    return against({name: rows for name, rows in ours.items() if name != JUDGE}, theirs)
