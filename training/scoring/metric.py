"""What a metric is, and how a setting names one. A scorer or a reward is a metric too."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, SupportsFloat

from ..digests import file_digest
from ..errors import UserError
from ..stored import Record
from ..user_code import explaining, load_user_code, user_file

Fields = dict[str, Any]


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


def load_metric(name: str, setting: str) -> Metric:
    function, file = load_user_code(name, setting), user_file(name)
    return Metric(name, function, file_digest(Path(file)) if file else "")
