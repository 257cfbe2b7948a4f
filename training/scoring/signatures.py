"""Adapt a user's reward function to one signature, from ours, TRL's or verl's."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, SupportsIndex

from ..errors import UserError
from .built_in import Fields, expected_answer
from .response import Response

ScoreFunction = Callable[["AnswerText", Fields], Any]
"""Returns a number (higher is better), that and a canonical form, or None if there is none."""


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' TrainerState that rewards read. The default is a finished run."""

    global_step: int = 1
    max_steps: int = 1


@dataclass(frozen=True)
class AnswerGroup:
    """Answers to one prompt."""

    responses: Sequence[Response]
    state: TrainerState = TrainerState()

    def answers(self) -> list["AnswerText"]:
        return [AnswerText(self, index) for index in range(len(self.responses))]


class AnswerText(str):
    """All that a model wrote. `text`, `reasoning` and `tool_calls` are its parts."""

    group: AnswerGroup
    position: int

    def __new__(cls, group: AnswerGroup, index: int) -> Self:
        answer = super().__new__(cls, group.responses[index].raw)
        answer.group, answer.position = group, index
        return answer

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.group, self.position

    @property
    def response(self) -> Response:
        return self.group.responses[self.position]

    @property
    def text(self) -> str:
        return self.response.text

    @property
    def reasoning(self) -> str:
        return self.response.reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.response.as_message().get("tool_calls", [])


def adapted(function: Callable[..., Any]) -> ScoreFunction:
    """Recognise the function's convention by the names of its parameters."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # compiled, with no signature to read
        return function
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def call(given: Fields) -> Any:
        return _awaited(
            function(**{k: v for k, v in given.items() if takes_all or k in parameters})
        )

    if "solution_str" in parameters:
        return lambda answer, row: _call_verl(call, answer, row)
    only_keywords = takes_all and len(parameters) == 1
    if only_keywords or {"completions", "completion_ids", "prompts"} & parameters.keys():
        return _TrlAdapter(call)
    return lambda answer, row: _awaited(function(answer, row))


def _call_verl(call: Callable[[Fields], Any], answer: AnswerText, row: Fields) -> Any:
    rules = row.get("reward_model")
    truth = rules.get("ground_truth") if isinstance(rules, Mapping) else expected_answer(row)
    given = {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
    returned = call(given | {"solution_str": answer, "ground_truth": truth})
    return returned["score"] if isinstance(returned, Mapping) else returned


class _TrlAdapter:
    """The function is called once for a group, as it may compare the answers or batch them."""

    def __init__(self, call: Callable[[Fields], Any]) -> None:
        self._call, self._last_call, self._rewards = call, None, []

    def __call__(self, answer: AnswerText, row: Fields) -> Any:
        if answer.position == 0 or self._last_call != (answer.group, row):
            self._last_call = None
            self._rewards = self._score(answer.group, row)
            self._last_call = answer.group, row
        return self._rewards[answer.position]

    def _score(self, group: AnswerGroup, row: Fields) -> list[Any]:
        count, prompt = len(group.responses), row.get("prompt", "")
        if isinstance(prompt, str):
            prompt = _TextOrChat(prompt, {"role": "user"})
        returned = self._call(
            {column: [value] * count for column, value in row.items() if column != "prompt"}
            | {
                "prompts": [prompt] * count,
                "completions": [_TextOrChat(r.raw, r.as_message()) for r in group.responses],
                "completion_ids": [response.ids for response in group.responses],
                "trainer_state": group.state,
                **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
            }
        )
        if not hasattr(returned, "__len__") or len(returned) != count:
            raise UserError(
                f"A function that takes `completions` returned {returned!r:.80} for {count} of "
                "them. Return a list with one number for each."
            )
        rewards = [None if each is None or math.isnan(each) else float(each) for each in returned]
        applies = any(reward is not None for reward in rewards)
        return [reward or 0.0 for reward in rewards] if applies else rewards  # as TRL sums them


class _TextOrChat(str):
    """TRL passes text or a list of turns, by how a script shaped its data, which we cannot know.

    So this is the text, and its first and last item are the turn as well: `text[0]["content"]`.
    """

    turn: Fields

    def __new__(cls, text: str, turn: Fields | None = None) -> Self:
        made = super().__new__(cls, text)
        made.turn = (turn or {}) | {"content": text}
        return made

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        if key not in (0, -1):
            return super().__getitem__(key)
        character = _CharacterOrTurn(str(self)[key] if self else "")
        character.turn = self.turn
        return character


class _CharacterOrTurn(str):
    turn: Fields

    def __getitem__(self, key: Any) -> Any:
        return self.turn[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        return key in self.turn or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.turn.get(key, default)


def _awaited(returned: Any) -> Any:
    return _runner().run(returned) if inspect.iscoroutine(returned) else returned


@cache
def _runner() -> asyncio.Runner:
    """One event loop for all calls, since a client that a function keeps is bound to it."""
    return asyncio.Runner()
