"""Holds a file, in its engine, to the model that it was made from."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ..display.progress import Progress
from ..evaluation.generation.cases import Prompt, spell
from ..evaluation.generation.suite import GenerationSuite
from ..records import Answer
from ..sampling.sampler import temperature_for
from .exporter import Exporter, Server, Source
from .loopback import ServerError
from .reference import Reference
from .results import CheckedFile

# The user's tests may all be single questions, which leave most of a template unused.
_CHATS: list[Prompt] = [
    [
        {"role": "user", "content": "What do 12 rolls cost?"},
        {"role": "assistant", "content": "It's $4.50."},
        {"role": "user", "content": "Thanks!"},
    ],
    "Hello",
]


@dataclass(frozen=True)
class Trial:
    source: Source
    suite: GenerationSuite
    reference: Reference
    stopped: list[bool]
    """Whether the model itself was seen to end each of its answers."""

    def run(self, exporter: Exporter, variant: str, file: Path) -> CheckedFile:
        faults = list(exporter.faults(file, self.source))
        measured: dict[str, Any] = {}
        try:
            with exporter.serving(file, self.suite.kind, self._context()) as server:
                faults += self._prompt_faults(server)
                loss, answers = self._loss(server, variant), self._answers(server, variant)
                faults += self._stop_faults(server, answers)
                measured = {
                    "loss": loss,
                    "tokens_per_second": server.tokens_per_second,
                    "answers": self.suite.mark(answers),
                }
        except ServerError as error:
            faults.append(f"it cannot be served: {' '.join(str(error).split())}")
        return CheckedFile(
            name=file.name,
            variant=variant,
            engine=exporter.engine,
            size=file.stat().st_size,
            faults=faults,
            **measured,
        )

    def _prompts(self) -> list[Prompt]:
        chats = _CHATS if self.suite.kind == "chat" else _CHATS[-1:]
        return [*(case.prompt for case in self.suite.cases), *chats]

    def _context(self) -> int:
        suite = self.suite
        prompts = [*map(suite.encode, self._prompts())]
        prompts += map(suite.prompt_ids, suite.cases)
        samples = (len(sample.ids) for sample in self.reference.samples)
        return max([max(map(len, prompts)) + suite.max_new_tokens, *samples]) + 1

    def _loss(self, server: Server, label: str) -> float | None:
        losses = []
        with Progress(f"{label}, held-out loss", len(self.reference.losses), "tokens") as progress:
            for ids, targets in self.reference.samples:
                for place in np.flatnonzero(targets):
                    losses.append(server.loss(ids[:place].tolist(), int(ids[place])))
                    progress.advance()
        return fmean(losses) if losses else None

    def _answers(self, server: Server, label: str) -> list[Answer]:
        cases, settings = self.suite.cases, self.suite.settings
        temperature = temperature_for(self.suite.kind, settings.temperature)
        answers, longest = [], self.suite.max_new_tokens
        with Progress(f"{label}, generation tests", len(cases), "prompts") as progress:
            for seed, case in enumerate(cases, settings.seed):
                answers.append(server.answer(case, longest, temperature, seed))
                progress.advance()
        return answers

    def _prompt_faults(self, server: Server) -> Iterator[str]:
        """Without tools, as an engine writes their keys in an order of its own."""
        for prompt in self._prompts():
            trained, served = self.suite.encode(prompt), server.prompt_ids(prompt)
            if served != trained:
                pairs = enumerate(zip([*served, None], [*trained, None], strict=False))
                first = next(place for place, (one, other) in pairs if one != other)
                theirs, ours = (
                    self.suite.tokenizer.convert_ids_to_tokens(ids[first:][:4])
                    for ids in (served, trained)
                )
                yield (
                    f"it turns {spell(prompt)[:40]!r} into other ids than training did: "
                    f"token {first} on is {theirs}, and should be {ours}"
                )
                return

    def _stop_faults(self, server: Server, answers: list[Answer]) -> Iterator[str]:
        trained = self.suite.tokenizer.eos_token
        if server.stop_token != trained:
            yield f"its stop token is {server.stop_token!r}, and training's was {trained!r}"
        # One answer may grow past the limit by chance. The generation tests count those.
        due = [answer for answer, stopped in zip(answers, self.stopped, strict=True) if stopped]
        if due and not any(answer.stopped for answer in due):
            yield f"none of its answers stops, and {len(due)} of the model's do"
