"""The two questions in plain words: is it better at the task, and did anything break?"""

import math
from dataclasses import dataclass

from ...display.units import number
from ...planning.lr_search import is_untrained
from ...settings.experiment import Experiment
from .intervals import Comparison, Outcome, signed
from .metrics import BASELINE_NAMES, COMMONEST, FEW_SHOT, TFIDF, WITHOUT_IMAGES, Metrics, label

HIGH_DRIFT = 0.2  # see docs/evaluation.md#drift
MIXED = "Better than its base in part, worse in part"
_ENOUGH_ROWS = 200  # with as many, a gain that does not show is a small one
_REAL_SHARE = 0.25  # of the way from the commonest answer's score to full marks


@dataclass(frozen=True)
class Finding:
    what: str
    change: Comparison
    baseline: str = BASELINE_NAMES["base"]

    def __str__(self) -> str:
        return in_words(self.what, self.change, self.baseline)


@dataclass(frozen=True)
class Conclusion:
    outcome: Outcome
    headline: str
    findings: list[Finding]
    """What it rests on: each metric against the best of its baselines."""

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", *map(str, self.findings)])


def conclude(metrics: Metrics, settings: Experiment) -> Conclusion | None:
    """From the task metrics. The loss counts with none, or if it rose. None if nothing can tell."""
    if not math.isfinite(metrics.loss or 0):
        return Conclusion("worse", "Its held-out loss is not finite", [])
    if settings.rounds and settings.rounds.after:  # its held-out rows are its own answers
        return None
    findings = [_finding(metrics, name) for name in metrics.tasks]
    over_base: list[Comparison] = [*metrics.tasks.values()]
    loss = metrics.loss_change if metrics.learnt_answers else None
    if loss and (not findings or loss.outcome == "worse"):
        findings.append(Finding("Held-out loss", loss))
        over_base.append(loss)
    if not findings:
        return None
    outcomes = {change.outcome for change in over_base}
    over_best = {finding.change.outcome for finding in findings}
    ahead = {finding.baseline for finding in findings if finding.change.outcome == "worse"}
    rows = max(change.items for change in over_base)
    cases: tuple[tuple[bool, Outcome, str], ...] = (
        ({"better", "worse"} <= outcomes, "worse", MIXED),
        ("worse" in outcomes, "worse", "Worse than its base"),
        (not beats_commonest(metrics), "worse", "No better than the commonest answer"),
        (ignores_images(metrics), "unclear", "No clear gain from seeing the images"),
        ("better" in over_best, "better", "Better than its base"),
        (
            BASELINE_NAMES[FEW_SHOT] in ahead,
            "unclear",
            "Its base does better when shown a few examples",
        ),
        ("better" in outcomes, "unclear", "Better than its base, but not than every baseline"),
        (rows >= _ENOUGH_ROWS, "unclear", "No clear gain over its base"),
        (True, "unclear", "Too few rows to tell if it is better"),
    )
    return next(Conclusion(outcome, words, findings) for holds, outcome, words in cases if holds)


def _finding(metrics: Metrics, name: str) -> Finding:
    task = metrics.tasks[name]
    rivals = {"base": task} | {
        baseline: change
        for baseline, change in task.over_baselines.items()
        if baseline != TFIDF and not (baseline == COMMONEST and _is_unbeatable(change))
    }
    best = "base" if task.outcome == "worse" else max(rivals, key=lambda key: rivals[key].base)
    return Finding(label(name), rivals[best], BASELINE_NAMES[best])


def over_commonest(metrics: Metrics) -> dict[str, Comparison]:
    """By metric. One that gives any well-formed answer full marks counts only if all do."""
    changes = {
        name: task.over_baselines[COMMONEST]
        for name, task in metrics.tasks.items()
        if COMMONEST in task.over_baselines
    }
    return {name: c for name, c in changes.items() if not _is_unbeatable(c)} or changes


def beats_commonest(metrics: Metrics) -> bool:
    """On any metric. True where there is no such baseline."""

    def beats(change: Comparison) -> bool:
        if _is_unbeatable(change):
            return change.value >= 1 - _REAL_SHARE
        # A model that guesses among a few labels leads the commonest one half of the time.
        least = _REAL_SHARE * max(0, 1 - change.base) if metrics.answer_form else 0
        return change.outcome == "better" or change.gain > least

    changes = over_commonest(metrics).values()
    return not changes or any(map(beats, changes))


def ignores_images(metrics: Metrics) -> bool:
    """Whether no metric is clearly better with the images than with blank ones."""
    tasks = metrics.tasks.values()
    changes = [change for task in tasks if (change := task.over_baselines.get(WITHOUT_IMAGES))]
    return bool(changes) and all(change.outcome != "better" for change in changes)


def _is_unbeatable(change: Comparison) -> bool:
    return change.base == 1 and change.value <= 1


def tfidf_caveat(metrics: Metrics) -> str | None:
    """Unless the model clearly beats TF-IDF. It is not a gate: the model may still be wanted."""
    for name, task in metrics.tasks.items():
        if (change := task.over_baselines.get(TFIDF)) and change.outcome != "better":
            rival, rows = BASELINE_NAMES[TFIDF], f"{change.items:,} rows"
            scores = f"its {label(name)} is {number(change.base)} against the model's "
            scores += number(change.value)
            if change.gain > 0:
                return f"{rows} are too few to prove the model's lead over {rival}: {scores}."
            verb = "does better" if change.gain else "does as well"
            return f"{rival} {verb}: {scores}, on {rows}. It trains in seconds and needs no GPU."
    return None


def goes_by_length(metrics: Metrics) -> bool:
    """Whether always choosing the shorter answer, or the longer, does as well as the model."""
    if metrics.shorter_wins is None or metrics.preference_accuracy is None:
        return False
    by_length = max(metrics.shorter_wins, 1 - metrics.shorter_wins)
    return by_length >= max(0.65, metrics.preference_accuracy)


def in_words(what: str, comparison: Comparison, other: str = "the base") -> str:
    rows = "1 row" if comparison.items == 1 else f"{comparison.items:,} rows"
    said = (
        f"{what} is {number(comparison.value)} against {number(comparison.base)} for {other}, on "
        f"{rows}"
    )
    if not comparison.has_interval:
        return f"{said}: too few to tell a gain from chance."
    said += f": {signed(comparison.value - comparison.base)} (95% interval {comparison.interval})."
    if comparison.outcome == "unclear":
        said += " That may be chance."
        if needed := comparison.rows_needed():
            said += f" About {needed[0]:,} rows would settle a gap of {needed[1]:.2g}."
    return said


def drift_limit(
    settings: Experiment, parameters: int, answer_form: str | None = None
) -> float | None:
    """Drift above this is high. A model that starts blank has nothing to forget, and a specialist
    in one `answer_form` is not meant for general prompts."""
    if settings.gates.max_drift is not None:
        return settings.gates.max_drift
    return None if answer_form or is_untrained(settings.model, parameters) else HIGH_DRIFT


def forgets(metrics: Metrics, limit: float | None) -> bool:
    return metrics.drift is not None and limit is not None and not metrics.drift <= limit
