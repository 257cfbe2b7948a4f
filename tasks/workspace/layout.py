"""Where an experiment's files are in a workspace."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_STATE = ".fournee/experiments/{name}"


class _At:
    """A path under the workspace, in which `{name}` stands for the experiment."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern

    def __get__(self, layout: "Layout", _: Any = None) -> Path:
        return layout.root / self._pattern.format(name=layout.name)


@dataclass(frozen=True)
class Layout:
    root: Path
    name: str

    state = _At(_STATE)
    settings = _At(f"{_STATE}/settings.json")
    """Every setting as resolved, each stage's identity, and the run that they mean."""
    identities = _At(f"{_STATE}/identity")
    origin = _At(f"{_STATE}/origin.json")
    """The content of the export that this experiment starts from, if there is one."""
    attempt = _At(f"{_STATE}/attempt.json")
    """The stage that ran last: how far it has come, or how it ended."""
    manifests = _At(f"{_STATE}/results")
    committed = _At(f"{_STATE}/committed")
    """Exists while dvc.lock and DVC's cache have the outputs as they are."""
    log = _At(f"{_STATE}/stages.log")

    store = _At(".fournee/store")
    shared_data = _At(".fournee/store/data")
    runs = _At(".fournee/store/runs/{name}")
    """The record and the results of each fingerprint that was trained under this name."""

    prepared = _At("prepared/{name}")
    rows = _At("prepared/{name}/rows")
    """The download stage's output: clean rows, split three ways."""
    trained_tokenizer = _At("prepared/{name}/tokenizer")
    tokens = _At("prepared/{name}/tokens")
    """The tokenize stage's output: a token store for each split, and the tokenizer as used."""
    tokenizer = _At("prepared/{name}/tokens/tokenizer")
    length = _At("prepared/{name}/length.json")
    """The run's step count: all that the train stage takes from the dry run."""
    samples = _At("prepared/{name}/samples.jsonl")
    """The answers that the generate stage kept for the next round of rejection sampling."""

    checkpoints = _At("checkpoints/{name}")
    """Holds one folder for each fingerprint that was trained under this name."""

    outputs = _At("outputs/{name}")
    model = _At("outputs/{name}/model")
    adapter = _At("outputs/{name}/adapter")
    """A link to a LoRA run's adapter, which is in `model` and is stored with it."""
    plan = _At("outputs/{name}/plan.json")
    summary = _At("outputs/{name}/train.json")
    history = _At("outputs/{name}/history.json")
    metrics = _At("outputs/{name}/metrics.json")
    answers = _At("outputs/{name}/answers.json")
    """Each held-out row's answers and scores."""
    mistakes = _At("outputs/{name}/mistakes.csv")
    """The held-out rows that scored badly."""
    suspects = _At("outputs/{name}/suspects.csv")
    """A classifier's rows whose label is probably wrong."""
    generations = _At("outputs/{name}/generations.json")
    export = _At("outputs/{name}/export")
    verdict = _At("outputs/{name}/verdict.json")
    """Whether to publish, and why."""
    report = _At("outputs/{name}/report.html")
    curves = _At("outputs/{name}/curves.csv")
    """The loss by step, for `dvc plots`."""
    receipt = _At("outputs/{name}/push.json")
    """What the push stage did."""

    aside = _At("set-aside/{name}")
    """Where files go that would otherwise be deleted as a side effect."""

    # Caches that experiments share. Deleting one costs only time.
    shared_answers = _At(".fournee/answers")
    image_features = _At(".fournee/image_features")
    shared_references = _At(".fournee/references")

    def identity(self, stage: str) -> Path:
        """A copy of the stage's identity, for DVC to compare."""
        return self.identities / f"{stage}.json"

    def manifest(self, stage: str) -> Path:
        """Which result the stage's outputs are. Git tracks it, so that a clone knows too."""
        return self.manifests / f"{stage}.json"

    def lock(self, purpose: str) -> Path:
        """Outside `state`, since a lock has to outlive the removal that it guards."""
        return self.root / ".fournee" / "locks" / f"{self.name}.{purpose}"


def experiments_in(root: Path) -> list[Layout]:
    """All that have run in this workspace."""
    states = (root / _STATE).parent.glob("*/")
    return [Layout(root, name) for name in sorted(state.name for state in states)]


def former_experiments(layout: Layout, present: Container[str]) -> list[Layout]:
    """Those that have run in this workspace, and that its settings no longer name."""
    others = (other for other in experiments_in(layout.root) if other.name != layout.name)
    return [other for other in others if other.name not in present]
