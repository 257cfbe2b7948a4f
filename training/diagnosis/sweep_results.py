"""sweep.json: the trials of a sweep, best first."""

from typing import Literal

from ..disk.stored import Record, StoredRecord
from ..display import units
from .scaling import ScalingLaw, fit_law

Ranking = Literal["validation_loss", "bits_per_byte"]
DEPTH = "model.depth"
_LABELS = {"validation_loss": "Best validation loss", "bits_per_byte": "Bits per byte"}


class SweepTrial(Record):
    experiment: str
    values: dict[str, str]
    state: Literal["finished", "stopped early", "diverged", "failed"]
    score: float | None = None  # lower is better
    steps: int = 0
    flops: float = 0.0
    curve: list[tuple[int, float]] = []  # the validation loss by step
    reason: str = ""  # why it did not finish


class SweepResults(StoredRecord):
    name: str
    objective: Ranking
    trials: list[SweepTrial]
    best: str | None  # the first in the ranking
    tied: list[str] = []  # finished trials that it does not beat beyond the noise
    law: ScalingLaw | None

    @classmethod
    def of(cls, name: str, objective: Ranking, trials: list[SweepTrial]) -> "SweepResults":
        """The trials are put in order, best first."""
        trials = sorted(
            trials, key=lambda t: (t.state != "finished", t.score is None, t.score or 0)
        )
        best = trials[0].experiment if trials and trials[0].state == "finished" else None
        law = fit_law(best_by_depth(trials))
        return cls(name=name, objective=objective, trials=trials, best=best, law=law)

    @property
    def label(self) -> str:
        return _LABELS[self.objective]

    @property
    def conclusion(self) -> str:
        if self.tied:
            return (
                f"No clear winner: {self.best} ranks first, but the held-out data cannot tell it "
                f"from {', '.join(self.tied)}."
            )
        return f"The best is {self.best}." if self.best else "No trial finished."

    def table(self) -> list[list[str]]:
        """With a row of headings first."""
        keys = list(self.trials[0].values) if self.trials else []
        rows = [
            [t.experiment, *t.values.values(), units.number(t.score), f"{t.steps:,}", t.state]
            for t in self.trials
        ]
        return [["Experiment", *keys, self.label, "Steps", "State"], *rows]


def best_by_depth(best_first: list[SweepTrial]) -> list[tuple[float, float]]:
    """The FLOPs and the score of each depth's best trial."""
    finished = [t for t in best_first if t.state == "finished" and DEPTH in t.values]
    return sorted({t.values[DEPTH]: (t.flops, t.score or 0) for t in reversed(finished)}.values())
