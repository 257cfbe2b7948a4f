"""Runs the generation tests on a model."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ...data.store import Kind, TokenStore
from ...records import Answer
from ...sampling.sampler import temperature_for
from ...scoring.reader import read_response
from ...scoring.response import Response
from ...settings.evaluation import GenerateSettings
from ..cached_model import CachedModel
from .cases import Case
from .checks import built_in_checks, call_check, own_checks
from .results import MarkedAnswer

_TOKENS_SEARCHED = 1_000_000


@dataclass(frozen=True)
class GenerationSuite:
    cases: list[Case]
    tokenizer: Any
    encode: Callable[..., list[int]]
    kind: Kind
    markers: list[str]
    settings: GenerateSettings
    max_new_tokens: int
    may_repeat: bool

    def prompt_ids(self, case: Case) -> list[int]:
        return self.encode(case.prompt, tools=case.tools)

    def run(self, model: CachedModel) -> list[MarkedAnswer]:
        settings, prompts = self.settings, [self.prompt_ids(case) for case in self.cases]
        temperature = temperature_for(self.kind, settings.temperature)
        how = (self.max_new_tokens, temperature, settings.seed, settings.batch_size)
        return self.mark(model.answers(prompts, *how))

    def mark(
        self, answers: list[Answer], parsed: list[Response] | None = None
    ) -> list[MarkedAnswer]:
        """`parsed` are the answers as a server has already taken them apart."""
        marked = []
        for case, answer, response in zip(
            self.cases, answers, parsed or self.read(answers), strict=True
        ):
            checks = [
                *own_checks(case.test, response.body),
                *call_check(case.test, response),
                *built_in_checks(
                    answer, response, self.kind == "chat", self.may_repeat, self.markers
                ),
            ]
            passed = all(check.passed for check in checks)
            marked.append(MarkedAnswer(text=answer.text, passed=passed, checks=checks))
        return marked

    def read(self, answers: list[Answer]) -> list[Response]:
        if self.kind == "text":
            return [Response(raw=one.text, body=one.text, text=one.text) for one in answers]
        pairs = zip(self.cases, answers, strict=True)
        return [
            read_response(one.text, self.tokenizer, self.prompt_ids(case)) for case, one in pairs
        ]


def forbidden_markers(tokenizer: Any, train: TokenStore, frame: list[int]) -> list[str]:
    """Special tokens that have no place in an answer.

    Those that the data teaches, such as a molecule's tags, are allowed, unless they are in
    `frame`, the template around a prompt.
    """
    taught: set[int] = set()
    for sample in islice(train.stream(_TOKENS_SEARCHED), 1):
        taught.update(np.unique(sample.ids[sample.mask]).tolist())
    allowed = taught - {*frame, tokenizer.eos_token_id}
    added = tokenizer.added_tokens_decoder.items()
    return [token.content for number, token in added if token.special and number not in allowed]
