"""An experiment whose answers are labels: its classifier, TF-IDF baseline and suspect rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...training.data.splits.classes import read_labels
from ...training.data.splits.rows import read_index, read_summary, skipped_rows
from ...training.data.summary import SPLITS
from ...training.evaluation.cached_model import CachedModel
from ...training.evaluation.classification import tfidf
from ...training.evaluation.classification.cached_scores import calibrate, label_logprobs
from ...training.evaluation.classification.calibration import probabilities
from ...training.evaluation.classification.classifier import Classifier, LabelTree
from ...training.evaluation.classification.suspects import find_suspects
from ...training.evaluation.held_out.examples import EvalExample, examples_at, load_examples
from ...training.evaluation.results.answers import Answers, ModelResults, Reply
from ...training.evaluation.results.metrics import TFIDF, Metrics
from ..workspace.job import Job
from .cached_models import cached_export, encoder
from .results import export_digest

CALIBRATION_ROWS = 500


def labels_of(job: Job) -> tuple[str, ...]:
    """Empty unless the experiment trains a classifier."""
    rounds = job.settings.rounds
    if rounds and rounds.after:  # its rows are the model's own answers
        return ()
    return read_labels(job.layout.rows, job.settings.data)


def load_classifier(job: Job, model: Any, tokenizer: Any) -> Classifier | None:
    """The exported `model` as a classifier, calibrated now if evaluation has not done so."""
    if not (labels := labels_of(job)):
        return None
    layout = job.layout
    metrics = Metrics.read(layout.metrics) if layout.metrics.is_file() else None
    if metrics and metrics.classification and metrics.export == export_digest(layout):
        temperature = metrics.classification.temperature
    else:
        export = replace(cached_export(job, tokenizer), load=lambda: model)
        temperature = calibrate(export, labels, calibration_examples(job, tokenizer))
    return Classifier(model, LabelTree.of(labels, tokenizer), temperature)


def calibration_examples(job: Job, tokenizer: Any) -> list[EvalExample]:
    encode, max_length = encoder(job, tokenizer), job.settings.data.max_length
    return load_examples(job.layout.rows, "validation", encode, max_length, CALIBRATION_ROWS)


def with_tfidf(job: Job, answers: Answers) -> Answers:
    """Adds the baseline's answers. It learns from the rows that the model learnt from."""
    if not answers.classifier or read_summary(job.layout.rows).has_images:
        return answers
    labels, training = answers.classifier.labels, _labelled(job, "train")
    numbers = {label: number for number, label in enumerate(labels)}
    texts = [example.row.prompt for example in training]
    classes = np.array([numbers[example.label] for example in training])
    found = tfidf.predict(texts, classes, len(labels), [row.prompt for row in answers.rows])
    baseline = ModelResults(replies=[Reply(text=labels[n], stopped=True) for n in found])
    return answers.model_copy(update={"baselines": answers.baselines | {TFIDF: baseline}})


def with_suspects(job: Job, answers: Answers, model: CachedModel) -> Answers:
    """Checks all rows of the training sources: a wrong label that is held out misleads too."""
    if not (classifier := answers.classifier) or read_summary(job.layout.rows).has_images:
        return answers  # TF-IDF, which picks the candidates, cannot see

    def ask_model(examples: list[EvalExample]) -> np.ndarray:
        logprobs = label_logprobs(model, classifier.labels, examples)
        return probabilities(logprobs, classifier.temperature)

    skipped = skipped_rows(job.layout.tokens)
    examples = [example for example in _labelled(job, *SPLITS) if example.row.where not in skipped]
    suspects = find_suspects(examples, classifier.labels, ask_model)
    found = classifier.model_copy(update={"suspects": suspects, "checked_rows": len(examples)})
    return answers.model_copy(update={"classifier": found})


def _labelled(job: Job, *splits: str) -> list[EvalExample]:
    """The rows of these splits that come from a training source, or a fixed sample of them."""
    folder = job.layout.rows
    own = [n for n, source in enumerate(read_summary(folder).sources) if source.feeds == "train"]
    index = np.concatenate([read_index(folder, split) for split in splits])
    index = index[np.isin(index["source"], own)]
    return list(examples_at(folder, index[np.argsort(index["content"])[: tfidf.MAX_ROWS]]))
