"""The weighted rewards of a run. One that fails on an answer costs only that answer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import UserError
from .built_in import Fields
from .metric import NoScore, load_metric
from .response import Response
from .signatures import AnswerGroup, TrainerState


class RewardResult(NamedTuple):
    total: float | None
    """None if a reward raised, hung or gave no finite number. `failure` then says which."""
    parts: Mapping[str, float] = {}
    """The score of each reward that applies to the row."""
    failure: str = ""


class Rewards:
    def __init__(self, weights: Mapping[str, float], seconds: float) -> None:
        self.weights, self._state = weights, TrainerState(global_step=0)
        self._metrics = {name: load_metric(name, "train.rewards", seconds) for name in weights}

    def begin_step(self, step: int, last: int) -> None:
        self._state = TrainerState(global_step=step - 1, max_steps=last)

    def score(self, responses: Sequence[Response], row: Fields, where: str) -> list[RewardResult]:
        """Score a group. A reward that gives None for all its answers is meant for other rows."""
        group = AnswerGroup(responses, self._state)
        found = {name: each.outcomes(group, row, where) for name, each in self._metrics.items()}
        applying = {
            name: outcomes
            for name, outcomes in found.items()
            if not all(isinstance(outcome, NoScore) for outcome in outcomes)
        }
        return [
            self._combine({name: outcomes[index] for name, outcomes in (applying or found).items()})
            for index in range(len(responses))
        ]

    def _combine(self, outcomes: Mapping[str, float | UserError]) -> RewardResult:
        parts = {}
        for name, outcome in outcomes.items():
            if isinstance(outcome, UserError):
                return RewardResult(None, failure=str(outcome))
            parts[name] = outcome
        return RewardResult(sum(self.weights[name] * value for name, value in parts.items()), parts)
