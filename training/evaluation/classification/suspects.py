"""Ranks the rows whose label is probably wrong.

A model memorises its training rows, wrong labels too. So out-of-fold TF-IDF, which has not seen a
row's label, picks the candidates, and the trained model gives a second opinion on those alone.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..held_out.examples import EvalExample
from ..results.classification import Suspect
from .tfidf import out_of_fold_probabilities

_MIN_CANDIDATES, _MAX_CANDIDATES, _CANDIDATE_SHARE = 60, 1_000, 0.1
_CLEAR_ODDS = 2  # on small data TF-IDF often prefers another label, but only just
_SHOWN_CHARACTERS = 500

ModelProbabilities = Callable[[list[EvalExample]], np.ndarray]


def candidate_count(rows: int) -> int:
    """The most rows that the model is asked about."""
    return min(rows, _MAX_CANDIDATES, max(_MIN_CANDIDATES, round(_CANDIDATE_SHARE * rows)))


def find_suspects(
    examples: Sequence[EvalExample], labels: Sequence[str], ask_model: ModelProbabilities
) -> list[Suspect]:
    """The rows for which TF-IDF clearly prefers another label, or its average with the model does,
    the most doubtful first. Alone, a model that has learnt little would dispute most labels."""
    numbers = {label: number for number, label in enumerate(labels)}
    given = np.array([numbers[example.label] for example in examples])
    texts = [example.row.prompt for example in examples]
    by_tfidf = out_of_fold_probabilities(texts, given, len(labels))
    candidates = np.argsort(-_doubt(by_tfidf, given), kind="stable")
    candidates = candidates[: candidate_count(len(examples))].tolist()
    by_tfidf, given = by_tfidf[candidates], given[candidates]
    by_model = ask_model([examples[number] for number in candidates])

    combined = (by_tfidf + by_model) / 2
    is_unlikely = _CLEAR_ODDS * by_tfidf[np.arange(len(given)), given] < by_tfidf.max(1)
    is_disputed = is_unlikely | (combined.argmax(1) != given)
    doubts, suggestions = _doubt(combined, given), _others(combined, given).argmax(1)
    return [
        Suspect(
            where=examples[candidates[index]].row.where,
            text=texts[candidates[index]][:_SHOWN_CHARACTERS],
            label=labels[int(given[index])],
            suggestion=labels[int(suggestions[index])],
            doubt=round(float(doubts[index]), 4),
        )
        for index in np.argsort(-doubts, kind="stable").tolist()
        if is_disputed[index]
    ]


def _doubt(probabilities: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The normalised margin: 0 if the given label is certain, and 1 if another one is."""
    own = probabilities[np.arange(len(given)), given]
    return (1 + _others(probabilities, given).max(1) - own) / 2


def _others(probabilities: np.ndarray, given: np.ndarray) -> np.ndarray:
    return np.where(np.arange(probabilities.shape[1]) == given[:, None], -1, probabilities)
