"""The held-out rows that a model is asked to answer, and how long its answers may be."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...data.shapes.turns import UNLEARNT, Message
from ...data.sources.records import RowError
from ...data.splits.rows import Row, read_index, rows_at
from ...data.templates.writer import Writer, Written
from ...disk.digests import digest_of
from ...errors import UserError
from ..generation.cases import spell
from ..results.answers import EvalRow, row_key

_WITHOUT_REFERENCE = 256  # new tokens


@dataclass(frozen=True)
class EvalExample:
    row: EvalRow
    turns: list[Message]
    tools: list[dict[str, Any]] | None
    written: str
    """The data's own answer with its reasoning and calls, in a form that needs no template."""
    answer: Message = field(default_factory=dict)
    """That answer's turn, if the row has one."""
    is_prompt: bool = False
    """Whether that answer is only there to be checked against, and is never learnt."""

    @property
    def label(self) -> str:
        """The data's own answer, as a classifier's label."""
        return (self.row.reference or "").strip()

    def ids(self, encode: Callable[..., list[int]]) -> list[int]:
        return encode(self.turns, tools=self.tools)

    def target(self, writer: Writer) -> Written:
        """The data's own answer as the model is taught to write it."""
        try:
            return writer.last_turn([*self.turns, self.answer], self.tools)
        except RowError as error:
            raise UserError(f"{self.row.where}: {error}.") from None


def load_examples(
    folder: Path, split: str, encode: Callable[..., list[int]], max_length: int, most: int
) -> list[EvalExample]:
    """In the order of the rows' hashes, so that fewer are a fair sample and a part of more."""

    def usable() -> Iterator[EvalExample]:
        index, asked = read_index(folder, split), set()
        for example in examples_at(folder, index[np.argsort(index["content"])]):
            # One prompt has one answer, and counting that twice would narrow the interval.
            if example.row.prompt not in asked and fits(example):
                asked.add(example.row.prompt)
                yield example

    def fits(example: EvalExample) -> bool:
        try:
            # A model that never sees the end of so long an answer is not expected to write it.
            learnt = [example.answer] if example.answer and not example.is_prompt else []
            return len(encode([*example.turns, *learnt], tools=example.tools)) < max_length
        except UserError:  # the tokenize stage has reported this row
            return False

    return list(islice(usable(), most))


def examples_at(folder: Path, entries: np.ndarray) -> Iterator[EvalExample]:
    """For those of these entries of the rows' index that ask something."""
    return filter(None, map(example_of, rows_at(folder, entries)))


def answer_length(chosen: list[EvalExample], tokenizer: Any, most: int) -> int:
    """Twice what nearly all of the data's own answers take, since a model may be wordier.

    `most` limits only that margin: the longest of them always fits, with the template's tags.
    """
    if not (answered := [example for example in chosen if example.answer]):
        return _WITHOUT_REFERENCE
    writer = Writer(tokenizer)
    targets = [example.target(writer).target for example in answered]
    lengths = [len(ids) for ids in tokenizer(targets, add_special_tokens=False)["input_ids"]]
    return max(16, *lengths, min(most, int(2 * np.percentile(lengths, 95))))


def example_of(row: Row) -> EvalExample | None:
    """Asks for the chat's first tool call, or else its last answer."""
    messages = row.messages
    if not messages or getattr(row, "label", None) is False:
        return None
    learnt = [n for n, m in enumerate(messages) if m["role"] == "assistant" and UNLEARNT not in m]
    target_index = next(
        (n for n in learnt if "tool_calls" in messages[n]), max(learnt, default=None)
    )
    turns, answer = messages[:target_index], {} if target_index is None else messages[target_index]
    if not turns or turns[-1]["role"] not in ("user", "tool"):
        return None
    calls = answer.get("tool_calls")
    spelled = json.dumps(calls, ensure_ascii=False) if calls else ""
    reference = answer["content"] + spelled if answer else None
    given = {"completion": answer.get("content"), "tool_calls": calls}
    fields = {"prompt": turns[0]["content"] if len(turns) == 1 else turns, "messages": messages}
    fields |= getattr(row, "columns", {}) | {k: v for k, v in given.items() if v is not None}
    asked = EvalRow(
        key=row_key(digest_of([turns, row.tools, reference]), row.images),
        where=row.where,
        prompt=spell(turns),
        reference=reference,
        fields=fields,
    )
    return EvalExample(asked, turns, row.tools, _written(answer), answer, row.is_prompt)


def _written(answer: Message) -> str:
    thought = answer.get("reasoning_content")
    functions = (call["function"] for call in answer.get("tool_calls", ()))
    calls = (f"<tool_call>{json.dumps(each, ensure_ascii=False)}</tool_call>" for each in functions)
    return "".join(
        [f"<think>{thought}</think>" if thought else "", answer.get("content", ""), *calls]
    )
