"""verdict.json: the one decision on a model. Whatever speaks of it, or publishes it, reads this."""

from collections.abc import Iterator
from typing import Literal

from ..data.shapes.advice import listed
from ..disk.stored import StoredRecord
from ..display.units import number
from ..evaluation.results.conclusion import (
    MIXED,
    Conclusion,
    conclude,
    goes_by_length,
    tfidf_caveat,
)
from ..evaluation.results.gates import Gate
from ..evaluation.results.metrics import Metrics, label
from .doctor import diagnose
from .past_run import Diagnosis, PastRun

_HELD_BACK = {
    "undertrained": "Held back as undertrained",
    "overfitting": "Held back as overfitted",
    "high_drift": "Held back: it has lost general skills",
    "unmeasured": "Held back: a gate had nothing to measure",
}


class Verdict(StoredRecord):
    publish: bool
    headline: str
    reasons: list[str]
    """Sentences: why the model is held back, or else what speaks for it, and any caveat."""
    tone: Literal["good", "warn", "bad"]
    gates: list[Gate]
    diagnosis: Diagnosis | None
    specialist: str | None
    """The one narrow form of answer that the data teaches, if it does."""
    rounds_left: int
    grounds: str
    """A digest of the results and settings that it was decided on."""

    @property
    def failed(self) -> list[Gate]:
        return [gate for gate in self.gates if gate.holds_back]

    def fails_run(self, publishing: bool) -> bool:
        """A run that was asked neither to publish nor to reach a gate has done its job."""
        return not self.rounds_left and any(publishing or gate.binds for gate in self.failed)

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"- {reason}" for reason in self.reasons)])


def decide(run: PastRun, metrics: Metrics, rounds_left: int, grounds: str) -> Verdict:
    """It does not depend on `push`, so naming a repository never changes it."""
    conclusion, diagnosis = conclude(metrics, run.settings), diagnose(run)
    failed = [gate for gate in run.gates if gate.holds_back]
    caveats = list(_caveats(run, metrics))
    if rounds_left:
        tone, decision = "warn", f"Not published yet, with {rounds_left} round(s) to go"
        reasons = ["Only the last round of rejection sampling is published."]
    elif failed:
        tone, decision = "bad", _HELD_BACK.get(diagnosis.kind if diagnosis else "", "Held back")
        reasons = [f"{gate.name}: {gate.finding}." for gate in failed]
        reasons += [f"{diagnosis.problem}."] if diagnosis else []
    else:
        is_proven = not conclusion or conclusion.outcome == "better"
        tone, decision = "good" if is_proven and not caveats else "warn", "Ready to publish"
        reasons = [*_support(run, conclusion), *caveats]
    if metrics.answer_form and not failed:
        reasons.append(as_specialist(metrics.answer_form))
    return Verdict(
        publish=not (failed or rounds_left),
        headline=f"{_comparison(run, conclusion)}. {decision}." if conclusion else f"{decision}.",
        reasons=reasons,
        tone=tone,
        gates=run.gates,
        diagnosis=diagnosis,
        specialist=metrics.answer_form,
        rounds_left=rounds_left,
        grounds=grounds,
    )


def as_specialist(form: str) -> str:
    return f"The model is now a specialist in {form}: do not use it as a general assistant."


def _comparison(run: PastRun, conclusion: Conclusion) -> str:
    """A model that ranks pairs well may yet write gibberish."""
    tests = run.generations
    missed = any(gate.name == "min_tests" and not gate.passed for gate in run.gates)
    has_broken = missed and tests is not None and tests.passed < tests.base_passed
    return MIXED if has_broken and conclusion.outcome == "better" else conclusion.headline


def _support(run: PastRun, conclusion: Conclusion | None) -> list[str]:
    if conclusion:
        return [str(finding) for finding in conclusion.findings]
    return [gate.sentence for gate in run.gates if gate.passed]


def _caveats(run: PastRun, metrics: Metrics) -> Iterator[str]:
    for gate in run.gates:
        if gate.overruled:
            yield f"{gate.sentence} You overruled that with gates.{gate.name}: false."
    for name, change in metrics.fallen_benchmarks.items():
        yield (
            f"The benchmark {name} went from {number(change.base)} to {number(change.value)}, "
            "which is worse beyond the noise."
        )
    if goes_by_length(metrics):
        yield "Choosing by length alone would agree with the held-out preferences as often."
    for name, task in metrics.tasks.items():
        if task.rests_on_copies:
            yield f"{label(name)} rests on rows that nearly copy training prompts."
    if caveat := tfidf_caveat(metrics):
        yield caveat
    if found := metrics.classification:
        if found.untested:
            yield f"No held-out row tests the labels {listed(found.untested)}."
        if found.unknown:
            yield f"No training row has the labels {listed(found.unknown)}, which held-out rows do."
