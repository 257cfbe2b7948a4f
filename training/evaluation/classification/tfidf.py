"""The baseline that needs no language model: a linear SVM on TF-IDF of words and characters.

scikit-learn is imported where it is used, as only classifiers need it.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .calibration import fit_temperature, probabilities

MAX_ROWS = 20_000  # a fit on these takes seconds
_WORD_CHARACTERS, _NGRAM_CHARACTERS = 10_000, 400  # read of each text
_FOLDS = 5
_ABSENT = -2.0  # the margin of a class that no training row has; an SVM's negatives lie near -1
_TEMPERATURE_PRIOR = 0.2, 1.5  # a wide one, as on some tasks TF-IDF only guesses


def predict(
    texts: Sequence[str], classes: np.ndarray, count: int, new_texts: Sequence[str]
) -> np.ndarray:
    """The class, of `count`, of each new text."""
    features = _features([*texts, *new_texts], fitted_on=len(texts))
    return _margins(features[: len(texts)], classes, count, features[len(texts) :]).argmax(1)


def out_of_fold_probabilities(texts: Sequence[str], classes: np.ndarray, count: int) -> np.ndarray:
    """[texts, count], each from a model that has not seen that text's label."""
    features = _features(texts, fitted_on=len(texts))
    folds = np.empty(len(texts), int)
    folds[np.argsort(classes, kind="stable")] = np.arange(len(texts)) % _FOLDS
    margins = np.zeros((len(texts), count))
    for fold in np.unique(folds):
        inside, outside = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        margins[inside] = _margins(features[outside], classes[outside], count, features[inside])
    return probabilities(margins, fit_temperature(margins, classes, *_TEMPERATURE_PRIOR))


def _features(texts: Sequence[str], fitted_on: int) -> Any:
    from scipy.sparse import hstack
    from sklearn.feature_extraction.text import TfidfVectorizer

    words = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True)
    ngrams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    parts = []
    for vectorizer, length in ((words, _WORD_CHARACTERS), (ngrams, _NGRAM_CHARACTERS)):
        starts = [text.strip()[:length] for text in texts]
        parts.append(
            vectorizer.set_params(max_features=200_000).fit(starts[:fitted_on]).transform(starts)
        )
    return hstack(parts, format="csr")


def _margins(features: Any, classes: np.ndarray, count: int, new_features: Any) -> np.ndarray:
    from sklearn.svm import LinearSVC

    present = np.unique(classes)
    margins = np.full((new_features.shape[0], count), _ABSENT)
    if len(present) < 2:
        margins[:, present] = 1
        return margins
    with warnings.catch_warnings(action="ignore"):  # it takes many rare classes for a regression
        found = LinearSVC(random_state=0).fit(features, classes).decision_function(new_features)
    margins[:, present] = np.stack([-found, found], 1) if len(present) == 2 else found
    return margins
