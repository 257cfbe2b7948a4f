"""Scores every label after a prompt, so that a prediction is always one of the labels.

A label's score is the log-probability of its tokens and of the stop token. Its requests share the
prompt and their common starts, which `likelihoods` computes once.
Shapes are named by suffix: P prompts, L labels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from ...data.row import Row
from ...data.sources.records import BadRow
from ...data.tokens.encoding import Encoder
from ...errors import UserError
from ...sampling.sampler import context_length
from ...settings.data import DataSettings
from ..likelihood import Continuation, Scorer
from .calibration import probabilities

_PROMPTS_AT_ONCE = 32
# A label is scored in full if its first token leaves it this share of the best label's probability.
# A pass takes in ten times less, so that another is seldom needed.
_NEGLIGIBLE, _MARGIN = math.log(1e-2), math.log(10)
_LOWEST = -1e4  # stands for NaN, so that a broken model is evaluated and held back


class Prediction(NamedTuple):
    label: str
    confidence: float


@dataclass(frozen=True)
class LabelTree:
    """The labels, and their tokens as training writes them."""

    labels: tuple[str, ...]
    ids: list[list[int]]

    @classmethod
    def of(cls, labels: Sequence[str], tokenizer: Any) -> "LabelTree":
        question = {"role": "user", "content": "?"}
        rows = [Row(name, [question, {"role": "assistant", "content": name}]) for name in labels]
        (encoded,) = Encoder(tokenizer, "chat").encode([rows], DataSettings(source="labels"))
        ids = []
        for outcome in encoded:
            if isinstance(outcome, BadRow):
                raise UserError(
                    f"The chat template cannot write the label {outcome.where[:80]!r}: "
                    f"{outcome.reason}. Rename it, or set data.classification: false."
                )
            sample = outcome.samples[-1]
            ids.append(sample.ids[sample.mask].tolist())
        return cls(tuple(labels), ids)

    @property
    def nodes(self) -> int:
        """The tokens that the model reads to score all labels, beside the prompt's."""
        return len({tuple(ids[:end]) for ids in self.ids for end in range(1, len(ids))})

    @property
    def stem(self) -> list[int]:
        """What all labels start with, such as an empty reasoning block."""
        return list(commonprefix([ids[:-1] for ids in self.ids]))  # pyright: ignore  # noqa: RUF071


@dataclass(frozen=True)
class Classifier:
    model: Any
    tree: LabelTree
    temperature: float = 1.0

    @property
    def max_label_tokens(self) -> int:
        """The room that a prompt must leave in the context. A longer one loses its start."""
        return max(map(len, self.tree.ids))

    def predict(self, prompts: Sequence[list[int]]) -> list[Prediction]:
        return best_labels(self.logprobs(prompts), self.tree.labels, self.temperature)

    def logprobs(self, prompts: Sequence[list[int]]) -> np.ndarray:
        """[P, L], up to a constant for each prompt. A prompt's do not depend on the others."""
        if limit := context_length(self.model):
            prompts = [prompt[-max(1, limit - self.max_label_tokens) :] for prompt in prompts]
        starts = range(0, len(prompts), _PROMPTS_AT_ONCE)
        chunks = [self._search(prompts[start : start + _PROMPTS_AT_ONCE]) for start in starts]
        return np.concatenate([np.empty((0, len(self.tree.ids))), *chunks])

    def _search(self, prompts: Sequence[list[int]]) -> np.ndarray:
        """Branch and bound. No label is likelier than its first token, and a trained model gives
        most first tokens nothing, so the best label is exact at a fraction of the tree's cost."""
        ids, stem = self.tree.ids, self.tree.stem
        bounds_PL = self._bounds(prompts)
        scores_PL = np.full_like(bounds_PL, -np.inf)
        pending_PL = bounds_PL >= bounds_PL.max(1, keepdims=True) + _NEGLIGIBLE - _MARGIN
        while pending_PL.any():
            requests = [
                Continuation(prompts[prompt] + ids[label], len(ids[label]) - len(stem))
                for prompt, label in np.argwhere(pending_PL)
            ]
            scores_PL[pending_PL] = _finite(
                [-one.nats for one in self._scorer.likelihoods(requests)]
            )
            floor_P1 = scores_PL.max(1, keepdims=True) + _NEGLIGIBLE
            open_PL = np.isinf(scores_PL)
            is_unsettled_P1 = (open_PL & (bounds_PL >= floor_P1)).any(1, keepdims=True)
            pending_PL = is_unsettled_P1 & open_PL & (bounds_PL >= floor_P1 - _MARGIN)
        _, branch_L, sizes = np.unique(self._forks, return_inverse=True, return_counts=True)
        return np.where(np.isinf(scores_PL), bounds_PL - np.log(sizes[branch_L]), scores_PL)

    def _bounds(self, prompts: Sequence[list[int]]) -> np.ndarray:
        """The log-probability of each label's first token after the stem, or 0 where reading the
        prompt twice would cost more than the whole tree."""
        forks, stem, nodes = self._forks, self.tree.stem, self.tree.nodes
        bounds_PL = np.zeros((len(prompts), len(forks)))
        short = [number for number, prompt in enumerate(prompts) if len(prompt) < nodes]
        requests = [Continuation([*prompts[number], *stem, forks[0]], 1) for number in short]
        for index, logprobs in self._scorer.predictions(requests):
            bounds_PL[short[index]] = _finite(logprobs[0, forks].tolist())
        return bounds_PL

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.model)

    @property
    def _forks(self) -> list[int]:
        depth = len(self.tree.stem)
        return [ids[depth] for ids in self.tree.ids]


def best_labels(
    logprobs_PL: np.ndarray, labels: Sequence[str], temperature: float
) -> list[Prediction]:
    """Rounded here, so that a report's threshold divides the rows just as it does in a file."""
    confidences = probabilities(logprobs_PL, temperature).max(1).astype(float).round(4).tolist()
    best = (labels[int(number)] for number in logprobs_PL.argmax(1))
    return list(map(Prediction, best, confidences))


def _finite(logprobs: list[float]) -> np.ndarray:
    return np.nan_to_num(logprobs, nan=_LOWEST, neginf=_LOWEST)
