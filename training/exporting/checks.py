"""Compares a file, in its engine, with the model that it was made from."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ..display.progress import Progress
from ..evaluation.generation.suite import GenerationSuite
from ..records import Answer
from .exchanges import Exchange, id_faults
from .exporter import Exporter, ExportSource, Server
from .loopback import RequestError, ServerError
from .reference import ReferenceLoss
from .results import CheckedFile


def exchanges_of(suite: GenerationSuite) -> list[Exchange]:
    return [Exchange(case.prompt, case.tools, suite.prompt_ids(case)) for case in suite.cases]


def unserved(error: ServerError) -> str:
    return f"it cannot be served: {' '.join(str(error).split())}"


@dataclass(frozen=True)
class FileChecker:
    source: ExportSource
    suite: GenerationSuite
    reference: ReferenceLoss
    stopped: list[bool]
    """Whether the model itself was seen to end each of its answers."""

    def run(self, exporter: Exporter, variant: str, file: Path) -> CheckedFile:
        faults, tests = list(exporter.faults(file, self.source)), exchanges_of(self.suite)
        measured: dict[str, Any] = {}
        try:
            with exporter.serving(file, self.source, self._context(tests)) as server:
                compared = [*self.source.exchanges, *tests]
                faults += id_faults(compared, self.source.tokenizer, server.prompt_ids)
                loss, answers = self._loss(server, variant), self._answers(server, tests, variant)
                faults += self._stop_faults(server, answers)
                faults += self._parsing_faults(server, tests, answers)
                measured = {
                    "loss": loss,
                    "tokens_per_second": server.tokens_per_second,
                    "answers": self.suite.mark(answers),
                }
        except ServerError as error:
            faults.append(unserved(error))
        return CheckedFile(
            name=file.name,
            variant=variant,
            engine=exporter.engine,
            size=file.stat().st_size,
            faults=faults,
            **measured,
        )

    def _context(self, tests: list[Exchange]) -> int:
        answered = (len(test.ids) + self.suite.max_new_tokens for test in tests)
        return max([0, *answered, *(len(sample.ids) for sample in self.reference.samples)]) + 1

    def _loss(self, server: Server, label: str) -> float | None:
        losses = []
        with Progress(f"{label}, held-out loss", len(self.reference.losses), "tokens") as progress:
            for ids, targets in self.reference.samples:
                for index in np.flatnonzero(targets):
                    losses.append(server.loss(ids[:index].tolist(), int(ids[index])))
                    progress.advance()
        return fmean(losses) if losses else None

    def _answers(self, server: Server, tests: list[Exchange], label: str) -> list[Answer]:
        answers = []
        with Progress(f"{label}, generation tests", len(tests), "prompts") as progress:
            for seed, test in enumerate(tests, self.suite.settings.seed):
                answers.append(server.answer(test, self.suite.max_new_tokens, seed))
                progress.advance()
        return answers

    def _stop_faults(self, server: Server, answers: list[Answer]) -> Iterator[str]:
        trained = self.suite.tokenizer.eos_token
        if server.stop_token != trained:
            yield f"its stop token is {server.stop_token!r}, and training's was {trained!r}"
        # One answer may grow past the limit by chance. The generation tests count those.
        due = [answer for answer, stopped in zip(answers, self.stopped, strict=True) if stopped]
        if due and not any(answer.stopped for answer in due):
            yield f"none of its answers stops, and {len(due)} of the model's do"

    def _parsing_faults(
        self, server: Server, tests: list[Exchange], answers: list[Answer]
    ) -> Iterator[str]:
        """What the model generates must reach a client of the chat API in its own field."""
        responses = self.suite.read(answers)

        def returns(field: str, index: int) -> bool:
            how = self.suite.max_new_tokens, self.suite.settings.seed + index
            with suppress(RequestError):
                return bool(getattr(server.reply(tests[index], *how)[0], field))
            return False

        for field in ("tool_calls", "reasoning"):
            due = [
                index
                for index, response in enumerate(responses)
                if getattr(response, field) and answers[index].stopped
                if tests[index].tools or field == "reasoning"
            ]
            if due and not any(returns(field, index) for index in due):
                yield f"its chat API returns no {field} for the {len(due)} answers that have them"
