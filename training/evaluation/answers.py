"""answers.json: what two models did on each row, from which every comparison follows."""

import math
from statistics import fmean
from typing import Any, Literal

from ..stored import Record, StoredRecord
from .intervals import Comparison, LossComparison, LossPart, mean_interval, paired, paired_losses
from .metrics import PREFERENCE, Measures, Metrics, Score, Split, centred_tasks

RowScores = dict[str, float]
"""By each row's key, which is the same in any experiment that holds the row out."""


class AskedRow(Record):
    key: str
    where: str
    prompt: str
    reference: str | None
    fields: dict[str, Any]  # what a metric is handed


class Reply(Record):
    text: str
    stopped: bool


class ScoredTask(Record):
    score: Score
    rows: RowScores


class Agreement(Record):
    """With held-out pairs or labels: 1 for each that the model has right, and 0.5 for a tie."""

    rows: RowScores
    shorter_wins: float | None


class Findings(Record):
    """One model's results."""

    measures: Measures = Measures()
    samples: int = 0  # that the loss is taken over
    losses: list[LossPart] = []
    benchmarks: dict[str, RowScores] = {}
    replies: list[Reply] = []  # one for each asked row
    tasks: dict[str, RowScores] = {}  # the scores of those replies
    agreement: Agreement | None = None

    @property
    def all_tasks(self) -> dict[str, RowScores]:
        return ({PREFERENCE: self.agreement.rows} if self.agreement else {}) | self.tasks

    def loss_against(self, other: "Findings", in_bits: bool = False) -> LossComparison | None:
        """None unless both read the same text and, for a loss a token, the same tokens."""
        sizes = [
            [(part.bytes, in_bits or part.tokens) for part in findings.losses]
            for findings in (self, other)
        ]
        if sizes[0] != sizes[1] or not any(part.bytes for part in self.losses):
            return None
        return paired_losses(self.losses, other.losses, self.samples, in_bits)


class GeneralAnswer(Record):
    """How far the model has moved on one general prompt."""

    prompt: str
    drift: float
    base: str
    tuned: str | None = None  # written only for those that moved most


class Answers(StoredRecord):
    split: Split | None = None
    rows: list[AskedRow] = []
    max_new_tokens: int = 0
    chosen_metric: str | None = None
    learnt_answers: bool = True
    base: Findings = Findings()
    tuned: Findings = Findings()
    general: list[GeneralAnswer] = []  # those that moved most come first
    general_kind: Literal["chat", "text"] | None = None

    def metrics(self) -> Metrics:
        tuned, base = self.tuned, self.base
        changes = against(tuned.benchmarks, base.benchmarks)
        drifts = [answer.drift for answer in self.general]
        low, high = mean_interval(drifts, scale=0) if drifts else (0, 0)
        return Metrics(
            **dict(tuned.measures),
            **{f"base_{key}": value for key, value in base.measures if key != "tokens"},
            split=self.split,
            tokens_agree=tuned.measures.tokens == base.measures.tokens,
            tasks=against(tuned.all_tasks, base.all_tasks),
            learnt_answers=self.learnt_answers,
            preference_accuracy=fmean(tuned.agreement.rows.values()) if tuned.agreement else None,
            shorter_wins=tuned.agreement.shorter_wins if tuned.agreement else None,
            chosen_metric=self.chosen_metric,
            loss_change=tuned.loss_against(base),
            bits_change=tuned.loss_against(base, in_bits=True),
            score_changes=changes,
            core_change=_core_change(tuned.measures, base.measures, changes),
            drift=fmean(drifts) if drifts else None,
            drift_range=(max(low, 0), high) if drifts else None,
            drift_kind=self.general_kind,
        )


def against(ours: dict[str, RowScores], theirs: dict[str, RowScores]) -> dict[str, Comparison]:
    """Each metric that both have, on the rows that both have."""
    comparisons = {}
    for name, scores in ours.items():
        if keys := [key for key in scores if key in theirs.get(name, ())]:
            comparisons[name] = paired([scores[k] for k in keys], [theirs[name][k] for k in keys])
    return comparisons


def _core_change(
    tuned: Measures, base: Measures, changes: dict[str, Comparison]
) -> Comparison | None:
    """Tasks are independent of each other, so their margins add in squares."""
    chances = centred_tasks(tuned.scores)
    if tuned.core is None or base.core is None or not chances.keys() <= changes.keys():
        return None
    margins = ((changes[n].high - changes[n].low) / 2 / (1 - chances[n]) for n in chances)
    gap, margin = tuned.core - base.core, math.hypot(*margins) / len(chances)
    items = sum(changes[name].items for name in chances)
    return Comparison(
        value=tuned.core, base=base.core, low=gap - margin, high=gap + margin, items=items
    )
