"""The weighted rewards of a run. One that fails on an answer costs only that answer."""

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import UserError
from .built_in import Fields
from .metric import load_metric


class Verdict(NamedTuple):
    total: float | None
    """None if a reward raised, hung or gave no finite number. `failure` then says which."""
    parts: Mapping[str, float] = {}
    failure: str = ""


class Rewards:
    def __init__(self, weights: Mapping[str, float], seconds: float) -> None:
        self.weights = weights
        self._metrics = {name: load_metric(name, "train.rewards", seconds) for name in weights}

    def __call__(self, answer: str, row: Fields, where: str) -> Verdict:
        try:
            parts = {name: each.score(answer, row, where) for name, each in self._metrics.items()}
        except UserError as error:
            return Verdict(None, failure=str(error))
        return Verdict(sum(self.weights[name] * value for name, value in parts.items()), parts)
