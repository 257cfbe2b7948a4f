"""A stored run, as the doctor and comparisons read it, and a diagnosis of it."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from ..algorithms.base import Algorithm
from ..disk.stored import Record
from ..evaluation.generation.results import Generations
from ..evaluation.results.answers import Answers
from ..evaluation.results.conclusion import drift_limit
from ..evaluation.results.gates import Gate, check_gates
from ..evaluation.results.metrics import Metrics
from ..exporting.gates import export_gates
from ..exporting.results import Exports
from ..planning.lr_search import estimate_lr
from ..recipe import Recipe, recipe_of, searches_lr, settle
from ..records import History, Method, Placement, Profile, RunSummary
from ..settings.experiment import Experiment


class Diagnosis(Record):
    kind: str
    problem: str
    evidence: str
    remedy: str  # one change, so that its effect can be measured
    command: str


@dataclass(frozen=True)
class PastRun:
    """An experiment that has made at least one step."""

    name: str
    settings: Experiment
    history: History
    account: RunSummary | Profile | None
    """An unfinished run has only its profile, and one that failed in its dry run has neither."""
    metrics: Metrics | None = None
    mark: str | None = None
    answers: Answers | None = None
    generations: Generations | None = None
    exports: Exports | None = None

    @cached_property
    def gates(self) -> list[Gate]:
        """The gates that can be checked from what has been measured so far."""
        rounds = self.settings.rounds
        if not self.metrics or (rounds and rounds.after and not self.generations):
            return []
        gates = check_gates(self.settings.gates, self.metrics, self.generations, self.drift_limit)
        if self.generations and self.exports:
            gates += export_gates(self.settings, self.exports, self.generations)
        return gates

    @property
    def drift_limit(self) -> float | None:
        answer_form = self.metrics.answer_form if self.metrics else None
        return drift_limit(self.settings, self.method.parameters, answer_form)

    @property
    def summary(self) -> RunSummary | None:
        return self.account if isinstance(self.account, RunSummary) else None

    @cached_property
    def method(self) -> Method:
        if self.account:
            return self.account.method
        first = self.history.steps[0]
        parameters = round(first.flops / max(1, first.tokens) / 6)  # six FLOPs a parameter a token
        return Method(
            placement=Placement(),
            lr=max(step.lr for step in self.history.steps),
            batch_size=first.samples,
            precision=self.settings.train.precision,
            fast_path=self.settings.hardware.fast_path,
            attention="unknown",
            micro_batch_tokens=first.tokens,
            parameters=parameters,
            trainable_parameters=parameters,
            peak_flops=None,
        )

    @cached_property
    def train(self) -> Recipe:
        """The training settings, with defaults filled in."""
        return recipe_of(self.settings, self.method, self._mean_length)

    @property
    def algorithm(self) -> Algorithm:
        return self.train.algorithm

    @property
    def default_lr(self) -> float:
        """Before any trial."""
        model, unset = self.settings.model, {"lr": None, "final_lr": 0}
        train = self.settings.train.model_copy(update=unset | {"objective": self.method.objective})
        recipe = settle(train, model, self._mean_length)
        if searches_lr(train, model, self.algorithm):
            return estimate_lr(recipe, model, self.method.parameters)
        return recipe.lr

    @property
    def lr_was_chosen(self) -> bool:
        return searches_lr(self.settings.train, self.settings.model, self.algorithm)

    @property
    def stops_early_by_design(self) -> bool:
        """The default length repeats small data, and relies on the best checkpoint."""
        return not (self.settings.train.has_length or self.settings.model.from_scratch)

    @property
    def learns_own_answers(self) -> bool:
        """Then the reward shows progress, and the loss does not."""
        rounds = self.settings.rounds
        return not self.algorithm.loss_shows_progress or bool(rounds and rounds.after)

    def results(self) -> dict[str, Any]:
        """None stands for what was not measured."""
        steps, summary, metrics = self.history.steps, self.summary, self.metrics
        training = sum(step.seconds for step in steps)
        seconds = summary.seconds if summary else training
        validated = [record.loss for record in self.history.validations if record.step]
        return {
            "mark": self.mark,
            "finished": summary is not None,
            "steps": steps[-1].step,
            "validation_loss": min((loss for loss in validated if loss == loss), default=None),
            "tasks": {name: task.value for name, task in metrics.tasks.items()} if metrics else {},
            "drift": metrics and metrics.drift,
            "loss": metrics and metrics.loss,
            "bits_per_byte": metrics and metrics.bits_per_byte,
            "tokens_per_second": sum(step.tokens for step in steps) / training,
            "mfu": summary and summary.mfu,
            "peak_memory_bytes": summary.peak_memory_bytes if summary else steps[-1].memory_bytes,
            "seconds": seconds,
            "dollars": self.settings.cost.dollars(seconds) or (summary and summary.dollars) or None,
        }

    def command(self, key: str, value: Any) -> str:
        words = ["fournee", "run", self.name, "--set", f"{key}={value}"]
        if key == "train.lr" and self.settings.train.replay is None and self.method.replay:
            words += ["--set", f"train.replay={self.method.replay:.2g}"]  # a given lr would end it
        if key.startswith(("hardware.", "checkpoint.")):
            # These change no result, so under the old name there would be nothing to do.
            words += ["--name", f"{self.name}-{key.rpartition('.')[2].replace('_', '-')}"]
        return shlex.join(words)

    @property
    def _mean_length(self) -> float:
        return fmean(step.tokens / max(1, step.samples) for step in self.history.steps) or 1
