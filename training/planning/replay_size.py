"""Whether and how much a run replays of its base model's own answers."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

from ..algorithms.base import Algorithm
from ..recipe import DEFAULT_REPLAY, Recipe, chooses_replay
from ..settings.experiment import Experiment
from ..settings.model import ModelSettings
from .lr_search import is_untrained

REPLAYED_TOKENS = 96  # of an answer, at most
_MAX_ANSWERS = 2048
_FRESH_ANSWERS_EDITION = 4  # answers that come again each epoch are memorised, which is drift too


class ReplaySize(NamedTuple):
    samples: int  # in an epoch
    stride: int  # how much further on in the answers each epoch starts
    answers: int  # that the base has to write

    @classmethod
    def of(cls, train: Recipe, examples: int) -> Self:
        samples = max(1, round(examples * train.replay / (1 - train.replay)))
        stride = samples if train.edition >= _FRESH_ANSWERS_EDITION else 0
        wanted = samples + stride * (math.ceil(train.passes or 1) - 1)
        met = train.steps * train.batch_size * train.replay if train.steps else wanted
        return cls(samples, stride, min(wanted, max(16, round(2 * met)), _MAX_ANSWERS))


def may_get_replay(
    settings: Experiment, algorithm: Algorithm, count_parameters: Callable[[ModelSettings], int]
) -> bool:
    """By default, if its data trains an assistant."""
    model = settings.model
    if settings.rounds or not chooses_replay(settings.train, model, algorithm):
        return False
    return not is_untrained(model, count_parameters(model))


def default_replay(examples: int) -> float:
    """An assistant's share. It falls on large data, so that an epoch has no answer twice."""
    return min(DEFAULT_REPLAY, _MAX_ANSWERS / (_MAX_ANSWERS + examples))
