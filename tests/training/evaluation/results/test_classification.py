import random

import pytest
from sklearn.metrics import f1_score, precision_recall_fscore_support

from fournee.training.evaluation.results.classification import (
    Calibration,
    ClassifiedRow,
    classification_metrics,
)
from fournee.training.evaluation.results.conclusion import tfidf_caveat
from fournee.training.evaluation.results.gates import check_gates
from fournee.training.evaluation.results.intervals import paired
from fournee.training.evaluation.results.metrics import TFIDF, Metrics, TaskResult
from fournee.training.settings.evaluation import GateSettings

LABELS = Calibration(labels=list("abcde"), temperature=1, calibration_rows=0)


def unrelated(rows):
    return [ClassifiedRow(*row, cluster=str(number)) for number, row in enumerate(rows)]


def test_the_scores_are_scikit_learn_s():
    draw = random.Random(0)
    truths, predictions = draw.choices("abcx", k=90), draw.choices("abd", k=90)
    rows = unrelated((t, p, 0.5, p) for t, p in zip(truths, predictions, strict=True))
    found = classification_metrics(LABELS, rows)
    order = [score.label for score in found.per_label]
    expected = precision_recall_fscore_support(truths, predictions, labels=order, zero_division=0)
    ours = [(s.precision or 0, s.recall or 0, s.f1, s.rows) for s in found.per_label]
    assert ours == [pytest.approx(scores) for scores in zip(*expected, strict=True)]
    assert found.macro_f1 == pytest.approx(f1_score(truths, predictions, average="macro"))
    assert (found.untested, found.unknown) == (["d", "e"], ["x"])


@pytest.mark.parametrize(
    ("right", "wrong", "covered", "proven"),
    [
        (20, 5, [21, 20], [False, False]),
        (59, 0, [59, 59], [True, False]),
        (0, 9, [0, 0], [False] * 2),
    ],
)
def test_coverage_is_proven_only_by_enough_rows(right, wrong, covered, proven):
    answers = "a" * right + "b" * wrong
    rows = unrelated(("a", answer, 1 - n / 100, answer) for n, answer in enumerate(answers))
    coverage = classification_metrics(LABELS, rows).coverage
    assert ([c.rows for c in coverage], [c.is_proven for c in coverage]) == (covered, proven)


def test_a_label_in_another_case_counts_as_the_accuracy_metric_counts_it():
    rows = unrelated([("A", "a", 1, "a"), ("B.", "c", 1, "c"), ("X", "a", 1, "a")])
    found = classification_metrics(LABELS, rows)
    assert (found.accuracy, found.unaided.value, found.unknown) == (1 / 3, 1 / 3, ["X"])
    assert [(one.label, one.prediction) for one in found.confusions] == [("b", "c"), ("X", "a")]


@pytest.mark.parametrize(
    ("tfidf", "said"),
    [(5, "12 rows are too few to prove"), (8, "SVM does as well"), (9, "SVM does better")],
)
def test_tfidf_is_recommended_only_if_it_scores_as_high(tfidf, said):
    change = paired([float(n < 8) for n in range(12)], [float(n < tfidf) for n in range(12)])
    task = TaskResult(**dict(change), over_baselines={TFIDF: change})
    assert said in tfidf_caveat(Metrics(tasks={"accuracy": task}))


def test_many_right_answers_on_a_few_images_prove_no_coverage():
    rows = [ClassifiedRow("a", "a", 1, "a", cluster=image) for image in "abcdefgh" * 10]
    coverage = classification_metrics(LABELS, rows).coverage[0]
    assert coverage.rows == 80 and coverage.accuracy_low == pytest.approx(0.05 ** (1 / 8))


def test_no_threshold_separates_rows_of_equal_confidence():
    rows = unrelated(("a", answer, 1, answer) for answer in "aaaaab")
    assert classification_metrics(LABELS, rows).coverage[0].rows == 0


@pytest.mark.parametrize(
    ("written", "passes"),
    [("", True), ("?", True), ("bb", True), ("?????", False), ("b" * 12, False)],
)
def test_a_classifier_that_a_server_would_get_wrong_is_held_back(written, passes):
    rows = unrelated(("a", "a", 1, unaided) for unaided in written.ljust(40, "a"))
    metrics = Metrics(classification=classification_metrics(LABELS, rows))
    gates = {gate.name: gate for gate in check_gates(GateSettings(), metrics, None)}
    assert gates["writes_labels"].holds_back != passes
