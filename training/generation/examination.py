"""Puts the generation tests to a model."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ..data.store import Kind, TokenStore
from ..progress import Progress
from ..settings.evaluation import GenerateSettings
from . import checks
from .cases import Case, Prompt
from .results import Attempt, Check
from .sampling import Answer, generate, temperature_for

_TOKENS_SEARCHED = 1_000_000


@dataclass(frozen=True)
class Examination:
    cases: list[Case]
    tokenizer: Any
    encode: Callable[[Prompt], list[int]]
    kind: Kind
    markers: list[str]
    settings: GenerateSettings

    def sit(self, model: Any, label: str) -> list[Attempt]:
        settings = self.settings
        with Progress(label, len(self.cases), unit="prompts") as progress:
            answers = generate(
                model,
                self.tokenizer,
                [self.encode(case.prompt) for case in self.cases],
                settings.max_new_tokens,
                temperature_for(self.kind, settings.temperature),
                settings.seed,
                settings.batch_size,
                progress.advance,
            )
        return [self._mark(case, answer) for case, answer in zip(self.cases, answers, strict=True)]

    def _mark(self, case: Case, answer: Answer) -> Attempt:
        found: list[Check] = [*checks.own_checks(case.test, answer.text)]
        found.append(checks.says_something(answer.text))
        if self.kind == "chat" and case.must_stop:
            found.append(checks.stops(answer.stopped, len(answer.ids)))
        found += [checks.does_not_loop(answer.ids), checks.leaks_nothing(answer.text, self.markers)]
        return Attempt(text=answer.text, passed=all(check.passed for check in found), checks=found)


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
