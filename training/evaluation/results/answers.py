"""answers.json: what two models did on each row, from which every comparison follows."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal

from ...disk.stored import Record, StoredRecord
from ...scoring.response import Response
from .classification import (
    ClassificationMetrics,
    ClassifiedRow,
    ClassifierAnswers,
    classification_metrics,
)
from .intervals import (
    MIN_INTERVAL_ROWS,
    Comparison,
    LossComparison,
    LossPart,
    mean_interval,
    paired,
    paired_losses,
)
from .metrics import (
    BASE,
    PREFERENCE,
    AnswerForm,
    Measures,
    Metrics,
    Score,
    Split,
    TaskResult,
    centred_tasks,
)

RowScores = dict[str, float]
"""By each row's key, which is the same in any experiment that holds the row out."""


def row_key(digest: str, images: Sequence[str]) -> str:
    """It ends in the row's first image, so that any comparison can tell which rows share one."""
    return "@".join([digest, *images[:1]])


def cluster_of(key: str) -> str:
    return key.rpartition("@")[2]


class EvalRow(Record):
    key: str
    where: str
    prompt: str
    reference: str | None
    fields: dict[str, Any]  # what a metric is handed


class Reply(Record):
    text: str
    stopped: bool
    response: Response | None = None  # the text as its template reads it; not in an old file
    ids: list[int] = []

    @property
    def for_metrics(self) -> Response | str:
        return self.response.model_copy(update={"ids": self.ids}) if self.response else self.text


class ScoredTask(Record):
    score: Score
    rows: RowScores


class Mistake(Record):
    """A held-out row that scored badly."""

    where: str
    prompt: str
    expected: str | None
    answer: str
    metric: str
    score: float
    confidence: float | None = None


class Agreement(Record):
    """With held-out pairs or labels: 1 for each that the model has right, and 0.5 for a tie."""

    rows: RowScores
    shorter_wins: float | None
    mistakes: list[Mistake] = []


class ModelResults(Record):
    """One model's results."""

    measures: Measures = Measures()
    samples: int = 0  # that the loss is taken over
    losses: list[LossPart] = []
    benchmarks: dict[str, RowScores] = {}
    replies: list[Reply] = []  # one for each asked row
    tasks: dict[str, RowScores] = {}  # the scores of those replies
    agreement: Agreement | None = None

    @property
    def all_tasks(self) -> dict[str, RowScores]:
        return ({PREFERENCE: self.agreement.rows} if self.agreement else {}) | self.tasks

    def loss_against(self, other: "ModelResults", in_bits: bool = False) -> LossComparison | None:
        """None unless both read the same text and, for per-token loss, the same tokens."""
        sizes = [
            [(part.bytes, in_bits or part.tokens) for part in findings.losses]
            for findings in (self, other)
        ]
        if sizes[0] != sizes[1] or not any(part.bytes for part in self.losses):
            return None
        return paired_losses(self.losses, other.losses, self.samples, in_bits)


class GeneralAnswer(Record):
    """How far the model has moved on one general prompt."""

    prompt: str
    drift: float
    base: str
    tuned: str | None = None  # written only for those that moved most


class Answers(StoredRecord):
    split: Split | None = None
    rows: list[EvalRow] = []
    max_new_tokens: int = 0
    chosen_metric: str | None = None
    learnt_answers: bool = True
    base: ModelResults = ModelResults()
    tuned: ModelResults = ModelResults()
    baselines: dict[str, ModelResults] = {}
    classifier: ClassifierAnswers | None = None  # then a reply is the likeliest label
    shots: int = 0
    commonest: dict[str, str] = {}  # by metric, the answer that this baseline gives
    near_copies: list[str] = []  # the keys of the rows whose prompts nearly copy a training row's
    answer_form: AnswerForm | None = None
    general: list[GeneralAnswer] = []  # those that moved most come first
    general_kind: Literal["chat", "text"] | None = None

    def metrics(self) -> Metrics:
        tuned, base = self.tuned, self.base
        changes = against(tuned.benchmarks, base.benchmarks)
        drifts = [answer.drift for answer in self.general]
        bounds = mean_interval(drifts, scale=0)
        return Metrics(
            **dict(tuned.measures),
            **{f"base_{key}": value for key, value in base.measures if key != "tokens"},
            split=self.split,
            tokens_agree=tuned.measures.tokens == base.measures.tokens,
            tasks={name: self._task(name) for name in tuned.all_tasks if name in base.all_tasks},
            classification=self._classification(),
            shots=self.shots,
            answer_form=self.answer_form,
            learnt_answers=self.learnt_answers,
            preference_accuracy=fmean(tuned.agreement.rows.values()) if tuned.agreement else None,
            shorter_wins=tuned.agreement.shorter_wins if tuned.agreement else None,
            chosen_metric=self.chosen_metric,
            loss_change=tuned.loss_against(base),
            bits_change=tuned.loss_against(base, in_bits=True),
            score_changes=changes,
            core_change=_core_change(tuned.measures, base.measures, changes),
            drift=fmean(drifts) if drifts else None,
            drift_range=bounds and (max(bounds[0], 0), bounds[1]),
            drift_kind=self.general_kind,
        )

    def _task(self, name: str) -> TaskResult:
        scores = self.tuned.all_tasks[name]

        def compared(rival: ModelResults, keys: list[str]) -> Comparison:
            return _compare(scores, rival.all_tasks[name], keys)

        copies = [key for key in self.near_copies if key in scores]
        keys = self._counted(list(scores))
        over_base = compared(self.base, keys)
        over = {
            baseline: compared(findings, keys)
            for baseline, findings in self.baselines.items()
            if name in findings.tasks
        }
        rivals = {BASE: over_base} | over
        return TaskResult(
            **dict(over_base),
            baselines={baseline: change.base for baseline, change in over.items()},
            over_baselines=over,
            best_baseline=max(rivals, key=lambda rival: rivals[rival].base),
            near_copies=compared(self.base, copies) if copies else None,
            rests_on_copies=bool(copies) and len(keys) == len(scores),
        )

    def _classification(self) -> ClassificationMetrics | None:
        if not (classifier := self.classifier):
            return None
        counted = set(self._counted([row.key for row in self.rows]))
        columns = self.rows, self.tuned.replies, classifier.confidences, classifier.unaided
        rows = [
            ClassifiedRow(
                (row.reference or "").strip(), reply.text, confidence, unaided, cluster_of(row.key)
            )
            for row, reply, confidence, unaided in zip(*columns, strict=True)
            if row.key in counted
        ]
        return classification_metrics(classifier, rows)

    def _counted(self, keys: list[str]) -> list[str]:
        """Without the near copies of training prompts, if enough rows are left."""
        copies = set(self.near_copies)
        new = [key for key in keys if key not in copies]
        return new if len(set(map(cluster_of, new))) >= MIN_INTERVAL_ROWS else keys


def against(ours: dict[str, RowScores], theirs: dict[str, RowScores]) -> dict[str, Comparison]:
    """Each metric that both have, on the rows that both have."""
    comparisons = {}
    for name, scores in ours.items():
        if keys := [key for key in scores if key in theirs.get(name, ())]:
            comparisons[name] = _compare(scores, theirs[name], keys)
    return comparisons


def _compare(ours: RowScores, theirs: RowScores, keys: list[str]) -> Comparison:
    values, bases = ([scores[key] for key in keys] for scores in (ours, theirs))
    return paired(values, bases, [cluster_of(key) for key in keys])


def _core_change(
    tuned: Measures, base: Measures, changes: dict[str, Comparison]
) -> Comparison | None:
    """Tasks are independent of each other, so their margins add in squares."""
    chances = centred_tasks(tuned.scores)
    if tuned.core is None or base.core is None or not chances.keys() <= changes.keys():
        return None
    margins = (
        (changes[name].most_gain - changes[name].least_gain) / 2 / (1 - chance)
        for name, chance in chances.items()
    )
    gap, margin = tuned.core - base.core, math.hypot(*margins) / len(chances)
    items = sum(changes[name].items for name in chances)
    low, high = (gap - margin, gap + margin) if math.isfinite(margin) else (None, None)
    return Comparison(value=tuned.core, base=base.core, low=low, high=high, items=items)
