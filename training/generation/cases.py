"""The prompts that a model is tested on: the user's, or else a few of the held-out ones."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..data.reading.listings import as_typed, parse_rows
from ..data.rows import Row, prompt_hash, read_index, read_rows
from ..errors import did_you_mean
from ..settings.evaluation import GenerateSettings, GenerationTest
from .checks import refuse_unknown_language

Prompt = str | list[dict[str, Any]]

_HELD_OUT_CASES = 6
_ROWS_SEARCHED = 200
_OPENING_TOKENS = 12


@dataclass(frozen=True)
class Case:
    test: GenerationTest
    reference: str | None = None
    must_stop: bool = True

    @property
    def prompt(self) -> Prompt:
        return self.test.model_dump()["prompt"]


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
    folder: Path,
    tokenizer: Any,
    encode: Callable[[Prompt], list[int]],
    max_length: int,
    max_new_tokens: int,
) -> list[Case]:
    """Prompts with short answers come first: only there is a failure to stop the model's fault."""
    rows = chain(read_rows(folder, "test"), read_rows(folder, "validation"))
    cases = []
    for row in islice(rows, _ROWS_SEARCHED):
        if row.tools:
            continue  # a test cannot offer them
        if row.messages:
            case = _first_exchange(row.messages, tokenizer, max_new_tokens)
        else:
            case = _opening(row.text, tokenizer)
        if case and len(encode(case.prompt)) < max_length:
            cases.append(case)
    return sorted(cases, key=lambda case: not case.must_stop)[:_HELD_OUT_CASES]


def _first_exchange(
    messages: list[dict[str, Any]], tokenizer: Any, max_new_tokens: int
) -> Case | None:
    roles = [turn["role"] for turn in messages]
    answer = roles.index("assistant") if "assistant" in roles else len(roles)
    if not answer or roles[answer - 1] != "user" or "tool" in roles[:answer]:
        return None
    turns = [{"role": turn["role"], "content": turn["content"]} for turn in messages[:answer]]
    if answer == len(roles):
        return Case(GenerationTest.model_validate({"prompt": turns}), must_stop=False)
    reference = messages[answer]["content"]
    written = messages[answer].get("reasoning_content", "") + reference
    is_short = 0 < len(tokenizer.encode(written, add_special_tokens=False)) <= max_new_tokens / 2
    return Case(GenerationTest.model_validate({"prompt": turns}), reference, must_stop=is_short)


def _opening(document: str, tokenizer: Any) -> Case:
    """A document's first words. The cut is between two tokens, as in training."""
    start = document[:1000]
    spans = tokenizer(start, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    cut = spans[min(_OPENING_TOKENS, len(spans) // 2)][0] if spans else 0
    return Case(GenerationTest(prompt=start[:cut]), start[cut:][:400], must_stop=False)
