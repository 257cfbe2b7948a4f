"""The prompts that a model is tested on: the user's, or else a few of the held-out ones."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ...data.shapes.images import place_images
from ...data.shapes.turns import read_tools, read_turns
from ...data.sources.images import ImageReader
from ...data.sources.listings import as_typed, parse_rows
from ...data.sources.records import RowError
from ...data.splits.rows import Row, prompt_hash, read_index, read_rows, rows_at
from ...disk.files import expand_home
from ...errors import UserError, did_you_mean
from ...settings.evaluation import GenerateSettings, GenerationTest, Turn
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

    @property
    def prompt(self) -> Prompt:
        if isinstance(self.test.prompt, str):
            return self.test.prompt
        return read_turns([turn.model_dump(exclude_defaults=True) for turn in self.test.prompt], {})

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return read_tools(self.test.tools)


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
    """Whether a training row opens with the same question, or has the same image."""
    known = read_index(rows, "train")["prompt"]
    chats = ([{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts)

    def hash_of(row: Row) -> int:
        return (
            min(int(key, 16) for key in row.images) if row.images else prompt_hash(row.prompt or "")
        )

    return [np.uint64(hash_of(Row("", chat))) in known for chat in chats]


def spell(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return prompt[0]["content"]
    return "\n".join(f"{turn['role']}: {_answer_text(turn)}" for turn in prompt)


def own_tests(settings: GenerateSettings) -> list[GenerationTest]:
    tests = settings.tests + (parse_rows(settings.file, _test) if settings.file else [])
    for language in {test.language for test in tests if test.language}:
        refuse_unknown_language(language)
    for number, test in enumerate(tests, 1):
        try:
            _ = Case(test).prompt
            if test.image:
                file = "params.yaml" if number <= len(settings.tests) else str(settings.file)
                tests[number - 1] = _with_images(test, ImageReader.beside(expand_home(file)))
        except RowError as error:
            raise UserError(f"Generation test {number} cannot be used: {error}.") from None
    return tests


def _with_images(test: GenerationTest, read: ImageReader) -> GenerationTest:
    given = (
        [Turn(role="user", content=test.prompt)] if isinstance(test.prompt, str) else test.prompt
    )
    turns = [turn.model_dump(exclude_unset=True) | {"content": turn.content} for turn in given]
    turns = place_images(turns, list(map(read, test.image)), has_column=True)
    return test.model_copy(update={"prompt": list(map(Turn.model_validate, turns)), "image": []})


def _test(row: dict[str, Any]) -> GenerationTest:
    known = GenerationTest.model_fields
    for key in sorted(row.keys() - known):
        advice = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
        raise ValueError(f"{key} is not a key of a test.{advice}")
    return GenerationTest.model_validate({key: as_typed(value) for key, value in row.items()})


def held_out_cases(
    folder: Path, tokenizer: Any, encode: Callable[..., list[int]], max_length: int, room: int
) -> list[Case]:
    """Plain answers, calls and answers to a result take turns. Within each kind, rows whose own
    answer leaves room to spare come first. With none held out, training's rows are taken."""

    def cases_of(*splits: str) -> list[Case]:
        rows = chain.from_iterable(read_rows(folder, split) for split in splits)
        cases = (
            _first_exchanges(row) if row.messages else [_opening(row.text, tokenizer)]
            for row in islice(rows, _ROWS_SEARCHED)
        )
        return list(filter(fits, chain.from_iterable(cases)))

    def fits(case: Case) -> bool:
        try:
            return len(encode(case.prompt, tools=case.tools)) < max_length
        except UserError:  # the tokenize stage has reported this row
            return False

    def is_long(case: Case) -> bool:
        chat_answer = "" if isinstance(case.prompt, str) else case.reference or ""
        return len(tokenizer.encode(chat_answer, add_special_tokens=False)) > room / 2

    kinds: dict[object, list[Case]] = {}
    for case in sorted(cases_of("test", "validation") or cases_of("train"), key=is_long):
        after_result = not isinstance(case.prompt, str) and case.prompt[-1]["role"] == "tool"
        kinds.setdefault((bool(case.tools), bool(case.test.tool_calls), after_result), []).append(
            case
        )
    in_turns = chain.from_iterable(zip_longest(*kinds.values()))
    return list(filter(None, in_turns))[:_HELD_OUT_CASES]


def _first_exchanges(row: Row) -> Iterator[Case]:
    """The chat up to the first answer to its user, and up to the first to a tool's result."""
    roles = [turn["role"] for turn in row.messages]
    pairs = list(pairwise([*roles, "assistant" if roles[-1] == "user" else None]))
    for asker in ("user", "tool"):
        if (asker, "assistant") not in pairs:
            continue
        end = pairs.index((asker, "assistant")) + 1
        turns = [
            {k: turn[k] for k in Turn.model_fields if k in turn} for turn in row.messages[:end]
        ]
        test: dict[str, Any] = {"prompt": turns, "tools": row.tools or []}
        answer = row.messages[end] if end < len(roles) else None
        if answer and row.tools:  # other arguments may be as good, so only the names are checked
            calls = answer.get("tool_calls", [])
            test["tool_calls"] = [{"name": call["function"]["name"]} for call in calls]
        yield Case(GenerationTest.model_validate(test), _answer_text(answer) if answer else None)


def _answer_text(turn: dict[str, Any]) -> str:
    calls = turn.get("tool_calls")
    return turn["content"] + (json.dumps(calls, ensure_ascii=False) if calls else "")


def _written(turn: dict[str, Any]) -> str:
    return turn.get("reasoning_content", "") + _answer_text(turn)


def _opening(document: str, tokenizer: Any) -> Case:
    """A document's first words. The cut is between two tokens, as in training."""
    start = document[:1000]
    spans = tokenizer(start, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    cut = spans[min(_OPENING_TOKENS, len(spans) // 2)][0] if spans else 0
    return Case(GenerationTest(prompt=start[:cut]), start[cut:][:400])
