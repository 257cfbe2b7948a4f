"""A model's label scores, cached on disk."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from ...display.progress import Progress
from ..cached_model import CachedModel
from ..held_out.examples import EvalExample
from .calibration import fit_temperature
from .classifier import Classifier, LabelTree

_CHUNK = 64  # prompts that are saved together, and so the most that a kill can lose


def label_logprobs(
    model: CachedModel, labels: Sequence[str], examples: Sequence[EvalExample]
) -> np.ndarray:
    """[examples, labels]. The model is loaded only for those that are not cached."""
    prompts = [example.ids(model.encode) for example in examples]

    @cache
    def classifier() -> Classifier:
        return Classifier(model.model, LabelTree.of(labels, model.tokenizer))

    def key(chunk: list[list[int]]) -> object:
        return ["label logprobs", list(labels), chunk]

    def score(chunk: list[list[int]]) -> list[list[float]]:
        scores = classifier().logprobs(chunk).round(4).tolist()
        progress.advance(len(chunk))
        return scores

    chunks = [prompts[start : start + _CHUNK] for start in range(0, len(prompts), _CHUNK)]
    done = sum(len(chunk) for chunk in chunks if model.has(key(chunk)))
    rows: list[list[float]] = []
    with Progress(f"{model.label}, scoring labels", len(prompts), done=done) as progress:
        for chunk in chunks:
            rows += model.cached(list[list[float]], key(chunk), partial(score, chunk))
    return np.array(rows).reshape(len(prompts), len(labels))


def calibrate(model: CachedModel, labels: Sequence[str], examples: Sequence[EvalExample]) -> float:
    """The temperature for these validation rows. One with an unknown label is a mistake."""
    numbers = {label: number for number, label in enumerate(labels)}
    truths = np.array([numbers.get(example.label, -1) for example in examples])
    return fit_temperature(label_logprobs(model, labels, examples), truths)
