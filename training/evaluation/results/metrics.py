"""metrics.json, and how its metrics follow from what was measured."""

import math
from statistics import fmean
from typing import Literal

from pydantic import ConfigDict

from ...disk.stored import Record, StoredRecord
from ...display.units import number
from .classification import ClassificationMetrics
from .intervals import Comparison, LossComparison

JUDGE, PREFERENCE = "judge", "preference_accuracy"
BASE, COMMONEST, FEW_SHOT, TFIDF = "base", "commonest", "few_shot", "tfidf"
WITHOUT_IMAGES = "without_images"
BASELINE_NAMES = {
    BASE: "the base",
    COMMONEST: "always giving the commonest answer",
    FEW_SHOT: "the base prompted with a few training rows",
    TFIDF: "TF-IDF with a linear SVM",
    WITHOUT_IMAGES: "the trained model with the images withheld",
}
Split = Literal["test", "validation"]
AnswerForm = Literal["labels", "JSON", "tool calls", "SQL", "numbers", "short answers"]


class TaskResult(Comparison):
    """One metric's scores beside the base's, on the rows whose prompts training has not given."""

    model_config = ConfigDict(from_attributes=True)  # so a Comparison is one with no baselines

    baselines: dict[str, float] = {}
    over_baselines: dict[str, Comparison] = {}  # there `base` is the baseline's score
    best_baseline: str = BASE  # which scores highest, of the baselines and the base
    near_copies: Comparison | None = None  # the rows whose prompts nearly copy a training row's
    rests_on_copies: bool = False  # too few other rows were left, so the scores include those


class Score(Record):
    """One model's result on one benchmark."""

    value: float
    metric: str = "accuracy"
    higher_is_better: bool = True
    items: int
    chance: float | None = None  # None for a harness task, which stays out of `core`
    in_bundle: bool = False  # a task of evaluate.core, scored by its rules
    others: dict[str, float] = {}  # the harness task's further metrics


class Measures(Record):
    """One model's metrics. The losses are None when nothing was held out."""

    loss: float | None = None
    perplexity: float | None = None
    bits_per_byte: float | None = None
    tokens: int = 0
    core: float | None = None
    scores: dict[str, Score] = {}


class Metrics(Measures, StoredRecord):
    """The trained model's metrics, and under `base_` those of the model that it started from."""

    format: int = 2  # an interval may be null
    export: str | None = None  # a digest of the model that was measured; None for a checkpoint
    split: Split | None = None
    base_loss: float | None = None
    base_perplexity: float | None = None
    base_bits_per_byte: float | None = None
    base_core: float | None = None
    base_scores: dict[str, Score] = {}

    tokens_agree: bool = True  # False for another model, with a tokenizer of its own
    tasks: dict[str, TaskResult] = {}  # the scores of generated answers, by metric
    classification: ClassificationMetrics | None = None
    shots: int = 0  # the training rows in the prompt of the few_shot baseline
    answer_form: AnswerForm | None = None  # that the data teaches; None for a general assistant
    chosen_metric: str | None = None  # the one that was picked for the data, where none is named
    learnt_answers: bool = True  # False after preferences or rewards, which may raise the loss
    preference_accuracy: float | None = None
    shorter_wins: float | None = None  # the accuracy of always choosing the shorter answer
    loss_change: LossComparison | None = None
    bits_change: LossComparison | None = None
    score_changes: dict[str, Comparison] = {}
    core_change: Comparison | None = None
    drift: float | None = None
    drift_range: tuple[float, float] | None = None
    drift_kind: Literal["chat", "text"] | None = None  # how the general prompts were put

    @property
    def core_label(self) -> str:
        is_core = any(score.in_bundle for score in self.scores.values())
        return "CORE score" if is_core else "Centred score"

    @property
    def fallen_benchmarks(self) -> dict[str, Comparison]:
        return {name: c for name, c in self.score_changes.items() if c.outcome == "worse"}

    def side_by_side(self) -> list[tuple[str, float | None, float]]:
        """Each metric that was measured: its name, the base model's value and the trained one's."""
        return [row[:3] for row in self._metric_rows(with_baselines=False)]

    def table(self, base: str = "Base", trained: str = "Trained") -> list[list[str]]:
        """With a row of headings first."""
        rows = [
            [what, number(before), number(after), change.interval if change else "–"]
            for what, before, after, change in self._metric_rows(with_baselines=True)
            # Per-token loss cannot be compared across tokenizers.
            if self.tokens_agree or what not in ("Held-out loss", "Perplexity")
        ]
        if self.drift_range:
            rows.append(
                ["Drift", "0", number(self.drift), " to ".join(map(number, self.drift_range))]
            )
        return [["", base, trained, "Change, 95% interval"], *rows]

    def _metric_rows(
        self, with_baselines: bool
    ) -> list[tuple[str, float | None, float, Comparison | None]]:
        comparisons = [
            *(
                (what, change.base, change.value, change)
                for name, task in self.tasks.items()
                for what, change in self._task_rows(label(name), task, with_baselines).items()
            ),
            ("Held-out loss", self.base_loss, self.loss, self.loss_change),
            ("Perplexity", self.base_perplexity, self.perplexity, None),
            ("Bits per byte", self.base_bits_per_byte, self.bits_per_byte, self.bits_change),
            *(
                (
                    f"{name} ({s.metric})",
                    self.base_scores[name].value,
                    s.value,
                    self.score_changes.get(name),
                )
                for name, s in self.scores.items()
            ),
            (self.core_label, self.base_core, self.core, self.core_change),
        ]
        return [
            (what, base, tuned, change)
            for what, base, tuned, change in comparisons
            if tuned is not None
        ]

    def _task_rows(
        self, name: str, task: TaskResult, with_baselines: bool
    ) -> dict[str, Comparison]:
        rivals = {
            COMMONEST: "the commonest answer",
            FEW_SHOT: f"the base, {self.shots}-shot",
            TFIDF: "TF-IDF",
            WITHOUT_IMAGES: "blank images",
        }
        comparisons: dict[str, Comparison] = {name: task}
        for baseline, change in task.over_baselines.items() if with_baselines else ():
            comparisons[f"{name}, against {rivals[baseline]}"] = change
        if copies := task.near_copies:
            comparisons[f"{name}, on near copies of training prompts ({copies.items:,})"] = copies
        return comparisons


def label(metric: str) -> str:
    """For a reader. A user's file loses its folders, which tell of the machine."""
    names = {JUDGE: "Model-judged wins", PREFERENCE: "Preference accuracy"}
    return names.get(metric, metric.rpartition("/")[2])


def perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def bits_per_byte(nats: float, size: int) -> float | None:
    return nats / (math.log(2) * size) if size else None


def centred_tasks(scores: dict[str, Score]) -> dict[str, float]:
    """The chance of each task that counts in `core`: the bundle's, or with none the user's own."""
    bundled = {name: score for name, score in scores.items() if score.in_bundle}
    return {name: s.chance for name, s in (bundled or scores).items() if s.chance is not None}


def core_score(scores: dict[str, Score]) -> float | None:
    """The mean over tasks of how far accuracy lies from chance (0) towards perfect (1)."""
    centred = [
        (scores[name].value - chance) / (1 - chance)
        for name, chance in centred_tasks(scores).items()
    ]
    return fmean(centred) if centred else None
