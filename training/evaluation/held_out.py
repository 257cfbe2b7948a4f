"""The held-out rows that a model is asked to answer, and how long its answers may be."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..data.rows import Row, read_index, rows_at
from ..data.turns import UNLEARNT, Message
from ..digests import digest_of
from ..errors import UserError
from ..generation.cases import spell
from .answers import AskedRow

_WITHOUT_REFERENCE = 256  # new tokens


@dataclass(frozen=True)
class Exercise:
    row: AskedRow
    turns: list[Message]
    tools: list[dict[str, Any]] | None
    written: str
    """All that the data's own answer has the model write."""

    def ids(self, encode: Callable[..., list[int]]) -> list[int]:
        return encode(self.turns, tools=self.tools)


def exercises(
    folder: Path, split: str, encode: Callable[..., list[int]], max_length: int, most: int
) -> list[Exercise]:
    """In the order of the rows' hashes, so that fewer are a fair sample and a part of more."""

    def usable() -> Iterator[Exercise]:
        index, asked = read_index(folder, split), set()
        for row in rows_at(folder, index[np.argsort(index["content"])]):
            exercise = _exercise(row)
            # One prompt has one answer, and counting that twice would narrow the interval.
            if exercise and exercise.row.prompt not in asked and fits(exercise):
                asked.add(exercise.row.prompt)
                yield exercise

    def fits(exercise: Exercise) -> bool:
        try:
            return len(exercise.ids(encode)) < max_length
        except UserError:  # the tokenize stage has reported this row
            return False

    return list(islice(usable(), most))


def answer_length(chosen: list[Exercise], tokenizer: Any, most: int) -> int:
    """Twice what nearly all of the data's own answers take, since a model may be wordier."""
    written = [exercise.written for exercise in chosen if exercise.written]
    if not written:
        return _WITHOUT_REFERENCE
    lengths = [len(ids) for ids in tokenizer(written, add_special_tokens=False)["input_ids"]]
    return min(most, max(16, int(2 * np.percentile(lengths, 95))))


def _exercise(row: Row) -> Exercise | None:
    """Asks for the chat's first tool call, or else its last answer."""
    messages = row.messages
    if not messages or getattr(row, "label", None) is False:
        return None
    learnt = [n for n, m in enumerate(messages) if m["role"] == "assistant" and UNLEARNT not in m]
    place = next((n for n in learnt if "tool_calls" in messages[n]), max(learnt, default=None))
    turns, answer = messages[:place], {} if place is None else messages[place]
    if not turns or turns[-1]["role"] not in ("user", "tool"):
        return None
    calls = answer.get("tool_calls")
    spelled = json.dumps(calls, ensure_ascii=False) if calls else ""
    reference = answer["content"] + spelled if answer else None
    given = {"completion": answer.get("content"), "tool_calls": calls}
    fields = {"prompt": turns[0]["content"] if len(turns) == 1 else turns, "messages": messages}
    fields |= getattr(row, "columns", {}) | {k: v for k, v in given.items() if v is not None}
    asked = AskedRow(
        key=digest_of([turns, row.tools, reference]),
        where=row.where,
        prompt=spell(turns),
        reference=reference,
        fields=fields,
    )
    return Exercise(
        asked, turns, row.tools, answer.get("reasoning_content", "") + (reference or "")
    )
