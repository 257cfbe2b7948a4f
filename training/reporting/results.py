"""Everything that is known about a finished run, in a form that is safe to send to others."""

from dataclasses import dataclass
from typing import Any

from ..data.summary import DataSummary, SourceSummary
from ..evaluation.generation.results import Generations
from ..evaluation.results.metrics import Metrics
from ..exporting.results import Exports
from ..recipe import Recipe, recipe_of
from ..records import RunSummary
from ..settings.experiment import Experiment
from .page import dotted
from .public_settings import file_name, public_settings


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
    def hub_base(self) -> str | None:
        """The starting model, if others can get it."""
        model = self.settings.model
        return model.name if model.revision and not model.from_scratch else None

    @property
    def origin(self) -> str:
        """The starting point, in words."""
        model = public_settings(self.settings.model, defaults=True, path="model")
        if self.settings.model.from_scratch:
            design = f"depth {depth}" if (depth := model["depth"]) else model["family"]
            return f"random weights ({design or model['name']})"
        return self.parent or model["name"]

    @property
    def sources(self) -> list[SourceSummary]:
        return [
            s if s.place == "hub" else s.model_copy(update={"source": file_name(s.source)})
            for s in self.data.sources
        ]

    @property
    def recipe(self) -> Recipe:
        mean_length = self.data.splits["train"].lengths.mean
        if self.data.kind == "text":
            mean_length = self.data.max_length
        return recipe_of(self.settings, self.summary.method, mean_length)

    def chosen_settings(self) -> dict[str, Any]:
        """By dotted key: what the user set, and the training defaults that followed from it."""
        chosen = public_settings(self.settings.model_copy(update={"train": self.recipe}))
        chosen.get("generate", {}).pop("tests", None)  # they are shown with their answers
        return dotted({key: section for key, section in chosen.items() if section})
