"""What a metric is, and how a setting names one. A scorer or a reward is a metric too."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, SupportsFloat

from ..disk.stored import Record
from ..errors import UserError, did_you_mean
from ..user_code import code_digest, load_user_code, user_code_errors
from .built_in import BUILT_IN, Fields
from .isolation import IsolatedFunction
from .reader import read_response
from .response import Response
from .signatures import AnswerGroup, AnswerText, ScoreFunction, adapted

_VERSION = "3"  # of the built-in metrics: raise it when one would score an answer otherwise


class Reward(Record):
    value: float
    identity: str
    """Two answers to one prompt with the same identity count as the same answer."""


class NoScore(UserError):
    """A metric returned None: the answer is invalid, or the metric is not meant for the row."""


@dataclass(frozen=True)
class Metric:
    """Scores a parsed answer, or raw text, which is parsed without a template."""

    name: str
    function: ScoreFunction
    digest: str = ""
    """Changes whenever its scores could."""

    def __call__(self, answer: Response | str, row: Fields) -> Reward | None:
        reward = self._reward(_as_answer_text(answer), row)
        return reward if reward and math.isfinite(reward.value) else None

    def score(self, answer: Response | str, row: Fields, where: str) -> float:
        """For a mean over rows, where every answer needs a number. `where` names the row."""
        answer = _as_answer_text(answer)
        try:
            reward = self._reward(answer, row)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if reward is None or not math.isfinite(reward.value):
            raise (UserError if reward else NoScore)(
                f"{where}: {self.name} gave no finite number for the answer {answer[:200]!r}. "
                "Return one for every answer, such as 0 for an invalid one."
            )
        return reward.value

    def outcomes(self, group: AnswerGroup, row: Fields, where: str) -> list[float | UserError]:
        """Each answer's score, or why it has none."""
        outcomes: list[float | UserError] = []
        for answer in group.answers():
            try:
                outcomes.append(self.score(answer, row, where))
            except UserError as error:
                outcomes.append(error)
        return outcomes

    def _reward(self, answer: AnswerText, row: Fields) -> Reward | None:
        with user_code_errors(f"{self.name} failed on the answer {answer[:200]!r}"):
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
        return Reward(value=float(value), identity=str(identity))


def score(metric: str, answer: str, row: Fields, tokenizer: Any = None) -> float:
    """A built-in metric's score, from 0 to 1, for all that a model wrote.

    `row` holds the expected answer, as `completion`, or the expected `tool_calls`. The tokenizer's
    template says how reasoning and calls are marked. The answer that a reward is handed needs none.
    """
    if metric not in BUILT_IN:
        raise UserError(
            f"There is no built-in metric {metric}.{did_you_mean(metric, BUILT_IN)} Name one of "
            f"{', '.join(BUILT_IN)}."
        )
    if isinstance(answer, AnswerText):  # already parsed with its own prompt
        response = answer.response
    else:
        response = read_response(str(answer), tokenizer)
    return float(BUILT_IN[metric](response, row)) * response.is_answer


def load_metric(name: str, setting: str, seconds: float | None = None) -> Metric:
    """A built-in metric, or a user's function. With `seconds`, a call may take no longer."""
    if name in BUILT_IN:
        return Metric(name, partial(score, name), _VERSION)
    if ":" not in name:
        raise UserError(
            f"{setting}: there is no built-in metric {name}.{did_you_mean(name, BUILT_IN)} Name "
            f"one of {', '.join(BUILT_IN)}, or your own as file.py:function."
        )
    if seconds:
        function = IsolatedFunction(name, setting, seconds)
        function.start()
    else:
        function = adapted(load_user_code(name, setting))
    return Metric(name, function, code_digest(name))


def _as_answer_text(answer: Response | str) -> AnswerText:
    if isinstance(answer, AnswerText):
        return answer
    return AnswerText(
        AnswerGroup([read_response(answer) if isinstance(answer, str) else answer]), 0
    )
