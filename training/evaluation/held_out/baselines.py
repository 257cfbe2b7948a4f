"""Baselines that need no training: the commonest answer, and the base with few-shot examples.

A base that was never told the task scores 0, so beating it alone proves nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from ...data.shapes.turns import Message
from ...errors import UserError
from ...scoring.built_in import expected
from ...scoring.metric import Metric
from .examples import EvalExample

_SHOTS, _MAX_SHOTS = 5, 32
_SHOT_TOKENS = 1024  # of all the shots together, unless the first alone has more
_CANDIDATES = 10

Encode = Callable[..., list[int]]


def commonest_answer(sample: Sequence[EvalExample], metric: Metric) -> str | None:
    """Of the commonest training answers, the one that scores best on the rows that give them.

    So where no two answers are the same, it is the one that is most like the others.
    """
    examples = {answer: example.row for example in sample if (answer := _answer_of(example))}
    common = Counter(filter(None, map(_answer_of, sample))).most_common(_CANDIDATES)

    def worth(candidate: str) -> float:
        total = 0.0
        for answer, count in common:
            with suppress(UserError):  # a metric need not suit rows that it is never to score
                row = examples[answer]
                total += count * metric.score(candidate, row.fields, row.where)
        return total

    return max(dict(common), key=worth, default=None)


@dataclass(frozen=True)
class FewShot:
    """Training rows, put before a question as the earlier turns of its chat."""

    shots: list[list[Message]]
    room: float
    """The most tokens that a prompt may have."""

    @classmethod
    def of(
        cls, sample: Sequence[EvalExample], are_labels: bool, encode: Encode, room: float
    ) -> "FewShot | None":
        """Different answers come first. Each label gets a row, as no model can guess its name,
        so there is no such baseline for more labels than a prompt can show."""
        by_answer: dict[str, list[EvalExample]] = defaultdict(list)
        for example in sample:
            if answer := _answer_of(example):
                by_answer[answer].append(example)
        if are_labels and len(by_answer) > _MAX_SHOTS:
            return None
        groups = sorted(by_answer.values(), key=len, reverse=True)
        in_turn = filter(None, chain.from_iterable(zip_longest(*groups)))
        shots: list[list[Message]] = []
        for example in islice(in_turn, _MAX_SHOTS):
            more = [*shots, _exchange(example)]
            limit = min(room, _SHOT_TOKENS) if shots else room
            if _fitting([*_joined(more), {"role": "user", "content": "?"}], None, encode, limit):
                shots = more
            if len(shots) >= max(_SHOTS, are_labels * len(groups)):
                break
        return cls(shots, room) if shots else None

    def ids(self, example: EvalExample, encode: Encode) -> list[int]:
        """A long question gets fewer shots."""
        system, turns = _split_system(example.turns)
        for count in range(len(self.shots), 0, -1):
            chat = [*system, *_joined(self.shots[:count]), *turns]
            if ids := _fitting(chat, example.tools, encode, self.room):
                return ids
        return example.ids(encode)


def _answer_of(example: EvalExample) -> str | None:
    """A prompt for rewards has no answer to learn, and may have one to check against."""
    return example.written or expected(example.row.fields)


def _exchange(example: EvalExample) -> list[Message]:
    answer = example.answer or {"role": "assistant", "content": _answer_of(example)}
    return [*_split_system(example.turns)[1], answer]


def _split_system(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """The opening system prompt, if there is one, and the rest."""
    opening = turns[0]["role"] == "system"
    return turns[:opening], turns[opening:]


def _joined(shots: list[list[Message]]) -> list[Message]:
    """The commonest answer comes last, since a model leans towards the latest."""
    return [turn for shot in reversed(shots) for turn in shot]


def _fitting(
    chat: list[Message], tools: list[dict] | None, encode: Encode, room: float
) -> list[int] | None:
    with suppress(UserError):  # a template may refuse a call that has no result
        if len(ids := encode(chat, tools=tools)) <= room:
            return ids
    return None
