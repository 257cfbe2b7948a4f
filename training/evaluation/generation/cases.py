"""The prompts that a model is tested on: the user's, or else a few of the held-out ones."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...data.sources.listings import as_typed, parse_rows
from ...data.splits.rows import Row, prompt_hash, read_index, read_rows, rows_at
from ...errors import UserError, did_you_mean
from ...settings.evaluation import GenerateSettings, GenerationTest
from .checks import refuse_unknown_language
from .loops import repeats_itself

Prompt = str | list[dict[str, Any]]

_HELD_OUT_CASES = 6
_ROWS_SEARCHED = 200
_OPENING_TOKENS = 12
_TAG_TOKENS = 16  # that a template may put around reasoning and calls
_OFTEN = 0.05


@dataclass(frozen=True)
class Case:
    test: GenerationTest
    reference: str | None = None
    tools: list[dict[str, Any]] | None = None

    @property
    def prompt(self) -> Prompt:
        return self.test.model_dump()["prompt"]


@dataclass(frozen=True)
class Habits:
    """What the data's own answers are like, so that a model which has learnt them is not blamed."""

    room: int
    """Tokens in which to stop: twice what nearly all of the answers take."""
    repeats: bool
    """They often say nearly the same thing three times, as lists of records do."""

    @classmethod
    def of(cls, folder: Path, tokenizer: Any) -> "Habits":
        index = read_index(folder, "train")
        rows = rows_at(folder, index[np.argsort(index["content"])[:_ROWS_SEARCHED]])
        answers = [_written(t) for row in rows for t in row.messages if t["role"] == "assistant"]
        if not answers:
            return cls(room=0, repeats=False)
        lengths = list(map(len, tokenizer(answers, add_special_tokens=False)["input_ids"]))
        return cls(
            room=int(2 * np.percentile(lengths, 95)) + _TAG_TOKENS,
            repeats=sum(map(repeats_itself, answers)) >= _OFTEN * len(answers),
        )


def seen_in_training(rows: Path, prompts: list[Prompt]) -> list[bool]:
    """Whether a training row opens with the same question."""
    known = read_index(rows, "train")["prompt"]
    chats = ([{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts)
    return [np.uint64(prompt_hash(Row("", chat).prompt or "")) in known for chat in chats]


def spell(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return prompt[0]["content"]
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def own_tests(settings: GenerateSettings) -> list[GenerationTest]:
    tests = settings.tests + (parse_rows(settings.file, _test) if settings.file else [])
    for language in {test.language for test in tests if test.language}:
        refuse_unknown_language(language)
    return tests


def _test(row: dict[str, Any]) -> GenerationTest:
    known = GenerationTest.model_fields
    for key in sorted(row.keys() - known):
        advice = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
        raise ValueError(f"{key} is not a key of a test.{advice}")
    return GenerationTest.model_validate({key: as_typed(value) for key, value in row.items()})


def held_out_cases(
    folder: Path, tokenizer: Any, encode: Callable[..., list[int]], max_length: int, room: int
) -> list[Case]:
    """Rows whose own answer leaves room to spare come first. With none held out, training's."""

    def cases_of(*splits: str) -> list[Case]:
        rows = chain.from_iterable(read_rows(folder, split) for split in splits)
        cases = (
            _first_exchange(row) if row.messages else _opening(row.text, tokenizer)
            for row in islice(rows, _ROWS_SEARCHED)
        )
        return [case for case in cases if case and fits(case)]

    def fits(case: Case) -> bool:
        try:
            return len(encode(case.prompt, tools=case.tools)) < max_length
        except UserError:  # the tokenize stage has reported this row
            return False

    def is_long(case: Case) -> bool:
        chat_answer = "" if isinstance(case.prompt, str) else case.reference or ""
        return len(tokenizer.encode(chat_answer, add_special_tokens=False)) > room / 2

    cases = cases_of("test", "validation") or cases_of("train")
    return sorted(cases, key=is_long)[:_HELD_OUT_CASES]


def _first_exchange(row: Row) -> Case | None:
    """The chat up to the first answer to its user."""
    roles = [turn["role"] for turn in row.messages]
    pairs = enumerate(pairwise([*roles, "assistant"]), 1)
    place = next((place for place, pair in pairs if pair == ("user", "assistant")), None)
    if place is None or "tool" in roles[:place]:
        return None
    turns = [{"role": turn["role"], "content": turn["content"]} for turn in row.messages[:place]]
    reference = _said(row.messages[place]) if place < len(roles) else None
    return Case(GenerationTest.model_validate({"prompt": turns}), reference, row.tools or None)


def _said(turn: dict[str, Any]) -> str:
    calls = turn.get("tool_calls")
    return turn["content"] + (json.dumps(calls, ensure_ascii=False) if calls else "")


def _written(turn: dict[str, Any]) -> str:
    return turn.get("reasoning_content", "") + _said(turn)


def _opening(document: str, tokenizer: Any) -> Case:
    """A document's first words. The cut is between two tokens, as in training."""
    start = document[:1000]
    spans = tokenizer(start, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    cut = spans[min(_OPENING_TOKENS, len(spans) // 2)][0] if spans else 0
    return Case(GenerationTest(prompt=start[:cut]), start[cut:][:400])
