"""What a metric is, and how a setting names one. A scorer or a reward is a metric too."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, SupportsFloat

from ..digests import file_digest
from ..errors import UserError, did_you_mean
from ..stored import Record
from ..user_code import explaining, load_user_code, user_file
from .built_in import BUILT_IN, Fields
from .isolation import IsolatedFunction


class ScoreFunction(Protocol):
    """Returns a number (higher is better), that and a canonical form, or None if invalid."""

    def __call__(self, answer: str, row: Fields, /) -> Any: ...


class Reward(Record):
    value: float
    identity: str
    """Two answers to one prompt with the same identity count as the same answer."""


@dataclass(frozen=True)
class Metric:
    name: str
    function: ScoreFunction
    digest: str = ""  # of a user's file

    def __call__(self, answer: str, row: Fields) -> Reward | None:
        with explaining(f"{self.name} failed on the answer {answer[:200]!r}"):
            returned = self.function(answer, dict(row))
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        value, identity = returned if is_pair else (returned, answer.strip())
        if value is None:
            return None
        if not isinstance(value, SupportsFloat):
            raise UserError(
                f"{self.name} returned {returned!r:.80}. Return a number, a pair of a number and "
                "the answer's canonical form, or None for an invalid answer."
            )
        reward = float(value)
        return Reward(value=reward, identity=str(identity)) if math.isfinite(reward) else None

    def score(self, answer: str, row: Fields, where: str) -> float:
        """For a mean over rows, where every answer needs a number. `where` names the row."""
        try:
            reward = self(answer, row)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if reward is None:
            raise UserError(
                f"{where}: {self.name} gave no finite number for the answer {answer[:200]!r}. "
                "Return one for every answer, such as 0 for an invalid one."
            )
        return reward.value


def load_metric(name: str, setting: str, seconds: float | None = None) -> Metric:
    """A built-in metric, or a user's function. With `seconds`, a call may take no longer."""
    if name in BUILT_IN:
        return Metric(name, BUILT_IN[name])
    if ":" not in name:
        raise UserError(
            f"{setting}: there is no built-in metric {name}.{did_you_mean(name, BUILT_IN)} Name "
            f"one of {', '.join(BUILT_IN)}, or your own as file.py:function."
        )
    if seconds:
        function = IsolatedFunction(name, setting, seconds)
        function.start()
    else:
        function = load_user_code(name, setting)
    file = user_file(name)
    return Metric(name, function, file_digest(Path(file)) if file else "")
