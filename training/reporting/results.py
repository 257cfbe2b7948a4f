"""Everything that is known about a finished run, in a form that is safe to send to others."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ..data.summary import DataSummary
from ..evaluation.conclusion import Conclusion, conclude, drift_limit, forgets
from ..evaluation.gates import Verdict, check_gates
from ..evaluation.metrics import Metrics
from ..exporting.gates import export_gates
from ..exporting.results import Exports
from ..generation.results import Generations
from ..recipe import settle
from ..records import RunSummary
from ..settings.experiment import Experiment
from .page import dotted
from .secrets import without_secrets

_PATH_KEY = re.compile(
    r"name|file|template|scorer|prompts|after|core|callbacks|metrics|best_by|.*(source|folder|config)"
)


@dataclass(frozen=True)
class Results:
    name: str
    parent: str | None
    settings: Experiment
    data: DataSummary
    summary: RunSummary
    metrics: Metrics
    generations: Generations
    exports: Exports

    @property
    def rounds_left(self) -> int:
        """The rounds of rejection sampling that are still to follow this run."""
        rounds = self.settings.rounds
        return max(0, rounds.count + 1 - len(self.generations.rounds)) if rounds else 0

    @property
    def verdict(self) -> Verdict:
        publishing = self.settings.push.repo is not None
        verdict = check_gates(self.settings.gates, self.metrics, self.generations, publishing)
        verdict = Verdict(
            [*verdict.gates, *export_gates(self.settings, self.exports, self.generations)]
        )
        return verdict.as_advice() if self.rounds_left else verdict

    @property
    def drift_limit(self) -> float | None:
        return drift_limit(self.settings, self.summary.method.parameters)

    @property
    def forgets(self) -> bool:
        return forgets(self.metrics, self.drift_limit)

    @property
    def conclusion(self) -> Conclusion | None:
        return conclude(self.metrics, self.settings)

    @property
    def decision(self) -> tuple[str, str]:
        """Whether to publish, and the tone to say it in."""
        verdict, outcome = self.verdict, self.conclusion and self.conclusion.outcome
        reasons = (
            (verdict.blocking, "Not fit to publish", "bad"),
            (self.rounds_left, f"Trained, with {self.rounds_left} round(s) to go", "warn"),
            (self.forgets, "Do not publish yet: it has lost general skills", "bad"),
            (outcome == "worse", "Do not publish yet", "bad"),
            (verdict.failed, "Trained, but not ready to publish", "warn"),
            (outcome == "unclear", "It passes its gates, but its gain is not proven", "warn"),
            (self.metrics.fallen_benchmarks, "It passes its gates, but a benchmark fell", "warn"),
        )
        found = ((words, tone) for holds, words, tone in reasons if holds)
        return next(found, ("Ready to publish", "good"))

    @property
    def in_words(self) -> str:
        return f"{self.conclusion or ''} {self.decision[0]}.".strip()

    @property
    def origin(self) -> str:
        """The starting point, in words."""
        model = self.settings.model
        if model.from_scratch:
            design = f"depth {model.depth}" if model.depth else model.family or model.name or ""
            return f"random weights ({_without_folders(design)})"
        return self.parent or _without_folders(model.name or "")

    def chosen_settings(self) -> dict[str, Any]:
        """By dotted key: what the user set, and the training defaults that followed from it."""
        mean_length = self.data.splits["train"].lengths.mean
        if self.data.kind == "text":
            mean_length = self.data.max_length
        given = self.settings.train.model_copy(update={"objective": self.summary.method.objective})
        train = settle(given, self.settings.model, mean_length)
        chosen = self.settings.model_copy(update={"train": train}).model_dump(
            mode="json",
            exclude_defaults=True,
            exclude={"generate": {"tests"}, "tracking": True, "storage": True},
        )
        return dotted({key: _portable(key, section) for key, section in chosen.items() if section})


def _portable(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_folders(inner): _portable(inner, item) for inner, item in value.items()}
    if isinstance(value, list):
        return [_portable(key, item) for item in value]
    if not isinstance(value, str):
        return value
    return without_secrets(_without_folders(value) if _PATH_KEY.fullmatch(key) else value)


def _without_folders(path: str) -> str:
    """A path that leaves the workspace tells of the machine and its users: keep only its end."""
    return PurePath(path).name if path.startswith(("/", "~", "..")) else path
