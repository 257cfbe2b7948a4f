"""A classifier's results: by label, by confidence, and as it writes with no help."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from ...disk.stored import Record
from ...scoring.parsing import plain_label
from .intervals import Comparison, paired

ACCURACY_TARGETS = (0.95, 0.99)
_CONFUSIONS = 10
_RISK = 0.05  # that the accuracy lies below its one-sided lower bound


class Suspect(Record):
    """A row whose label is probably wrong."""

    where: str
    text: str
    label: str
    suggestion: str
    doubt: float  # from 0 to 1


class Calibration(Record):
    """All that turns the model into a classifier. `fournee predict` reads it."""

    labels: list[str]
    temperature: float
    calibration_rows: int


class ClassifierAnswers(Calibration):
    """The part of answers.json. The first two lists have an entry for each asked row."""

    confidences: list[float]
    unaided: list[str]  # what the model writes by greedy decoding, as a server would return it
    suspects: list[Suspect] = []
    checked_rows: int = 0  # for suspects


class LabelScore(Record):
    label: str
    rows: int
    predicted: int
    precision: float | None  # None if it was never predicted
    recall: float | None  # None if no row has it
    f1: float


class Confusion(Record):
    label: str
    prediction: str
    rows: int


class Coverage(Record):
    """The most rows that reach `target` accuracy, taken in the order of their confidence."""

    target: float
    rows: int
    share: float
    threshold: float | None  # the lowest confidence among them
    accuracy_low: float | None  # their accuracy's one-sided 95% lower bound
    rows_needed: int  # without a mistake, for that bound to reach the target

    @property
    def is_proven(self) -> bool:
        return (self.accuracy_low or 0) >= self.target


class ClassificationMetrics(Calibration):
    """The part of metrics.json."""

    rows: int
    accuracy: float
    macro_f1: float
    mean_confidence: float
    per_label: list[LabelScore]  # the weakest first
    confusions: list[Confusion]
    coverage: list[Coverage]
    unaided: Comparison  # its accuracy, with that of scoring the labels as `base`
    invented: int  # unaided answers that are no label

    @property
    def untested(self) -> list[str]:
        tested = {score.label for score in self.per_label if score.rows}
        return [label for label in self.labels if label not in tested]

    @property
    def unknown(self) -> list[str]:
        """The labels of held-out rows that training never had."""
        return [score.label for score in self.per_label if score.label not in self.labels]


class ClassifiedRow(NamedTuple):
    label: str
    prediction: str
    confidence: float
    unaided: str
    cluster: str  # rows of one are not independent

    @property
    def is_right(self) -> bool:
        return self.prediction == self.label


def classification_metrics(
    calibration: Calibration, rows: Sequence[ClassifiedRow]
) -> ClassificationMetrics:
    rows = _spelt_as_in_training(rows, calibration.labels)
    per_label, labels = _per_label(rows), set(calibration.labels)
    confusions = Counter((row.label, row.prediction) for row in rows if not row.is_right)
    right = [float(row.is_right) for row in rows]
    right_unaided = [float(row.unaided == row.label) for row in rows]
    return ClassificationMetrics(
        labels=calibration.labels,
        temperature=calibration.temperature,
        calibration_rows=calibration.calibration_rows,
        rows=len(rows),
        accuracy=fmean(right),
        macro_f1=fmean(score.f1 for score in per_label),
        mean_confidence=fmean(row.confidence for row in rows),
        per_label=per_label,
        confusions=[
            Confusion(label=label, prediction=prediction, rows=count)
            for (label, prediction), count in confusions.most_common(_CONFUSIONS)
        ],
        coverage=[_coverage(rows, target) for target in ACCURACY_TARGETS],
        unaided=paired(right_unaided, right, [row.cluster for row in rows]),
        invented=sum(row.unaided not in labels for row in rows),
    )


def _spelt_as_in_training(rows: Sequence[ClassifiedRow], labels: list[str]) -> list[ClassifiedRow]:
    """So that a row is right here whenever the `accuracy` metric says so."""
    spellings = {plain_label(label): label for label in labels}

    def spelling(row: ClassifiedRow) -> str:
        if (plain := plain_label(row.label)) == plain_label(row.prediction):
            return row.prediction
        return row.label if row.label in labels else spellings.get(plain, row.label)

    return [row._replace(label=spelling(row)) for row in rows]


def _per_label(rows: Sequence[ClassifiedRow]) -> list[LabelScore]:
    """For each label that a row has or is given, as in scikit-learn's macro average."""
    actual, predicted = Counter(r.label for r in rows), Counter(r.prediction for r in rows)
    right = Counter(row.label for row in rows if row.is_right)
    scores = (
        LabelScore(
            label=label,
            rows=actual[label],
            predicted=predicted[label],
            precision=right[label] / predicted[label] if predicted[label] else None,
            recall=right[label] / actual[label] if actual[label] else None,
            f1=2 * right[label] / (actual[label] + predicted[label]),
        )
        for label in actual | predicted
    )
    return sorted(scores, key=lambda score: (score.f1, -score.rows, score.label))


def _coverage(rows: Sequence[ClassifiedRow], target: float) -> Coverage:
    from scipy.stats import beta

    ordered = sorted(rows, key=lambda row: -row.confidence)
    right = [0, *accumulate(int(row.is_right) for row in ordered)]
    cuts = (  # a threshold cannot separate rows of equal confidence
        count
        for count in range(len(rows), 0, -1)
        if count == len(rows) or ordered[count].confidence < ordered[count - 1].confidence
    )
    count = next((count for count in cuts if right[count] / count >= target), 0)
    weight = len({row.cluster for row in ordered[:count]}) / max(count, 1)  # a cluster counts once
    clopper_pearson = beta.ppf(_RISK, weight * right[count], weight * (count - right[count]) + 1)
    return Coverage(
        target=target,
        rows=count,
        share=count / len(rows),
        threshold=ordered[count - 1].confidence if count else None,
        accuracy_low=float(clopper_pearson) if count else None,
        rows_needed=math.ceil(math.log(_RISK) / math.log(target)),
    )
