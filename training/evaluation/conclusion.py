"""The two questions in plain words: is it better at the task, and did anything break?"""

from dataclasses import dataclass

from ..planning.advice import starts_blank
from ..settings.experiment import Experiment
from ..units import number
from .intervals import Comparison, Outcome, signed
from .metrics import Metrics, label

HIGH_DRIFT = 0.2  # docs/evaluation.md has the runs on either side of it


@dataclass(frozen=True)
class Conclusion:
    outcome: Outcome
    headline: str
    findings: dict[str, Comparison]
    """What it rests on, by label."""

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", *(in_words(*f) for f in self.findings.items())])


def conclude(metrics: Metrics, settings: Experiment) -> Conclusion | None:
    """From the task metrics, or with none from the loss. None if nothing can tell."""
    if settings.rounds and settings.rounds.after:  # its held-out rows are its own answers
        return None
    findings: dict[str, Comparison] = {label(name): task for name, task in metrics.tasks.items()}
    if not findings and metrics.loss_change and metrics.learnt_answers:
        findings["Held-out loss"] = metrics.loss_change
    outcomes = {comparison.outcome for comparison in findings.values()}
    if {"better", "worse"} <= outcomes:
        return Conclusion("worse", "Better than its base in part, and worse in part", findings)
    if "worse" in outcomes:
        return Conclusion("worse", "Worse than its base", findings)
    if "better" in outcomes:
        return Conclusion("better", "Better than its base", findings)
    return (
        Conclusion("unclear", "Too few rows to tell if it is better", findings)
        if findings
        else None
    )


def in_words(what: str, comparison: Comparison, other: str = "the base") -> str:
    rows = "1 row" if comparison.items == 1 else f"{comparison.items:,} rows"
    said = (
        f"{what} is {number(comparison.value)} against {number(comparison.base)} for {other}, on "
        f"{rows}: {signed(comparison.value - comparison.base)} (95% interval "
        f"{comparison.interval})."
    )
    if comparison.outcome == "unclear" and (needed := comparison.rows_needed()):
        said += (
            f" That may be chance. About {needed[0]:,} rows would settle a gap of {needed[1]:.2g}."
        )
    return said


def drift_limit(settings: Experiment, parameters: int) -> float | None:
    """Drift above this is high. A model that starts blank has nothing to forget."""
    if settings.gates.max_drift is not None:
        return settings.gates.max_drift
    return None if starts_blank(settings.model, parameters) else HIGH_DRIFT


def forgets(metrics: Metrics, limit: float | None) -> bool:
    return metrics.drift is not None and limit is not None and not metrics.drift <= limit
