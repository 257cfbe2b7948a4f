"""sweep.json, and the page that shows it."""

from typing import Literal

from markupsafe import Markup

from .. import units
from ..reporting.charts import Series, line_chart
from ..reporting.page import page, render
from ..stored import Record, StoredRecord
from .scaling import ScalingLaw, fit_law

Objective = Literal["validation_loss", "bits_per_byte"]
DEPTH = "model.depth"
_LABELS = {"validation_loss": "Best validation loss", "bits_per_byte": "Bits per byte"}


class Trial(Record):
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
    objective: Objective
    trials: list[Trial]
    best: str | None
    law: ScalingLaw | None

    @classmethod
    def of(cls, name: str, objective: Objective, trials: list[Trial]) -> "SweepResults":
        """The trials are put in order, best first."""
        trials = sorted(
            trials, key=lambda t: (t.state != "finished", t.score is None, t.score or 0)
        )
        best = trials[0].experiment if trials and trials[0].state == "finished" else None
        law = fit_law([(trial.flops, trial.score or 0) for trial in _best_by_depth(trials)])
        return cls(name=name, objective=objective, trials=trials, best=best, law=law)

    @property
    def label(self) -> str:
        return _LABELS[self.objective]

    def table(self) -> list[list[str]]:
        """With a row of headings first."""
        keys = list(self.trials[0].values) if self.trials else []
        rows = [
            [t.experiment, *t.values.values(), units.number(t.score), f"{t.steps:,}", t.state]
            for t in self.trials
        ]
        return [["Experiment", *keys, self.label, "Steps", "State"], *rows]

    def page(self) -> str:
        curves = [Series(t.experiment, t.curve, dots=True) for t in self.trials[:8]]
        charts = [self._scaling_chart(), line_chart("Validation loss of the best trials", curves)]
        return page(self.name, Markup(render("sweep.html.jinja", sweep=self, charts=charts)))

    def _scaling_chart(self) -> Markup:
        points = sorted((t.flops, t.score or 0) for t in _best_by_depth(self.trials))
        if self.law is None:
            return Markup()
        least, most = points[0][0], points[-1][0]
        along = [least * (most / least) ** (n / 40) for n in range(41)]
        series = [
            Series("the best at each depth", points, line=False),
            Series(str(self.law), [(flops, self.law.at(flops)) for flops in along]),
        ]
        return line_chart(f"{self.label} against compute", series, "training FLOPs", log_x=True)


def _best_by_depth(best_first: list[Trial]) -> list[Trial]:
    finished = [t for t in best_first if t.state == "finished" and DEPTH in t.values]
    return list({trial.values[DEPTH]: trial for trial in reversed(finished)}.values())
