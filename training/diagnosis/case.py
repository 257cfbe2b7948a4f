"""What the doctor examines, and what it says."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from ..recipe import Recipe, settle
from ..records import History, Method
from ..settings.experiment import Experiment
from ..settings.model import ModelSettings
from ..settings.train import TrainSettings
from ..stored import Record


class Diagnosis(Record):
    kind: str
    problem: str
    evidence: str
    remedy: str  # one change, so that its effect can be told
    command: str


@dataclass(frozen=True)
class Case:
    """A run that has made at least one step."""

    name: str
    settings: Experiment
    history: History
    method: Method

    @cached_property
    def train(self) -> Recipe:
        """With its defaults filled in."""
        return recipe_of(self.settings.train, self.settings.model, self.history)

    @property
    def default_rate(self) -> float:
        unset = self.settings.train.model_copy(update={"lr": None, "final_lr": 0})
        return recipe_of(unset, self.settings.model, self.history).lr

    @property
    def learns_own_answers(self) -> bool:
        """In a round of rejection sampling the reward shows progress, and the loss does not."""
        return bool(self.settings.rounds and self.settings.rounds.after)

    def command(self, key: str, value: Any) -> str:
        words = ["fournee", "run", self.name, "--set", f"{key}={value}"]
        if key.startswith(("hardware.", "checkpoint.")):
            # These change no result, so under the old name there would be nothing to do.
            words += ["--name", f"{self.name}-{key.rpartition('.')[2].replace('_', '-')}"]
        return shlex.join(words)


def recipe_of(train: TrainSettings, model: ModelSettings, history: History) -> Recipe:
    length = fmean(step.tokens / max(1, step.samples) for step in history.steps)
    return settle(train, model, length or 1)
