"""Where an experiment's files lie in a workspace."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Layout:
    root: Path
    name: str

    @property
    def state(self) -> Path:
        """Resolved settings, progress and logs."""
        return self.root / ".fournee" / "experiments" / self.name

    @property
    def settings(self) -> Path:
        """Every setting, as resolved. No stage depends on this file, though all read it."""
        return self.state / "settings.json"

    def identity(self, stage: str) -> Path:
        """What can change the result of `stage`. DVC compares this file."""
        return self.state / "identity" / f"{stage}.json"

    @property
    def origin(self) -> Path:
        """The content of the export that this experiment starts from, if there is one."""
        return self.state / "origin.json"

    @property
    def attempt(self) -> Path:
        """The stage that ran last: how far it has come, or how it ended."""
        return self.state / "attempt.json"

    @property
    def log(self) -> Path:
        return self.state / "stages.log"

    def lock(self, purpose: str) -> Path:
        """Outside `state`, since a lock has to outlive the removal that it guards."""
        return self.root / ".fournee" / "locks" / f"{self.name}.{purpose}"

    @property
    def prepared(self) -> Path:
        return self.root / "prepared" / self.name

    @property
    def rows(self) -> Path:
        """The download stage's output: clean rows, split three ways."""
        return self.prepared / "rows"

    @property
    def trained_tokenizer(self) -> Path:
        """The tokenizer stage's output."""
        return self.prepared / "tokenizer"

    @property
    def tokens(self) -> Path:
        """The tokenize stage's output: a token store for each split, and the tokenizer as used."""
        return self.prepared / "tokens"

    @property
    def tokenizer(self) -> Path:
        return self.tokens / "tokenizer"

    @property
    def length(self) -> Path:
        """The run's step count: all that the train stage takes from the dry run."""
        return self.prepared / "length.json"

    @property
    def samples(self) -> Path:
        """The answers that the generate stage kept for the next round of rejection sampling."""
        return self.prepared / "samples.jsonl"

    @property
    def checkpoints(self) -> Path:
        """Holds one folder for each fingerprint that was trained under this name."""
        return self.root / "checkpoints" / self.name

    @property
    def outputs(self) -> Path:
        return self.root / "outputs" / self.name

    @property
    def model(self) -> Path:
        return self.outputs / "model"

    @property
    def plan(self) -> Path:
        return self.outputs / "plan.json"

    @property
    def summary(self) -> Path:
        return self.outputs / "train.json"

    @property
    def history(self) -> Path:
        return self.outputs / "history.json"

    @property
    def metrics(self) -> Path:
        return self.outputs / "metrics.json"

    @property
    def generations(self) -> Path:
        return self.outputs / "generations.json"

    @property
    def report(self) -> Path:
        return self.outputs / "report.html"

    @property
    def curves(self) -> Path:
        """The loss by step, for `dvc plots`."""
        return self.outputs / "curves.csv"

    @property
    def receipt(self) -> Path:
        """What the push stage did."""
        return self.outputs / "push.json"
