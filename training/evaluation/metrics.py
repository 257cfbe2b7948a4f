"""metrics.json, and how its figures follow from what was measured."""

import math
from statistics import fmean
from typing import Literal

from ..stored import Record, StoredRecord


class Score(Record):
    """One model's result on one benchmark."""

    value: float
    metric: str = "accuracy"
    items: int
    chance: float | None = None  # None for a harness task, which stays out of the CORE score
    others: dict[str, float] = {}  # the harness task's further metrics


class Measures(Record):
    """One model's figures. The losses are None when nothing was held out."""

    loss: float | None = None
    perplexity: float | None = None
    bits_per_byte: float | None = None
    tokens: int = 0
    core: float | None = None
    scores: dict[str, Score] = {}


class Metrics(Measures, StoredRecord):
    """The trained model's figures, and under `base_` those of the model that it started from."""

    export: str | None = None  # a digest of the model that was measured; None for a checkpoint
    split: Literal["test", "validation"] | None = None
    base_loss: float | None = None
    base_perplexity: float | None = None
    base_bits_per_byte: float | None = None
    base_core: float | None = None
    base_scores: dict[str, Score] = {}

    @classmethod
    def comparing(
        cls, tuned: Measures, base: Measures, split: Literal["test", "validation"] | None
    ) -> "Metrics":
        of_base = {f"base_{key}": value for key, value in base if key != "tokens"}
        return cls.model_validate(dict(tuned) | of_base | {"split": split})

    def side_by_side(self) -> list[tuple[str, float | None, float]]:
        """Each figure that was measured: its name, the base model's value and the trained one's."""
        figures = [
            ("Held-out loss", self.base_loss, self.loss),
            ("Perplexity", self.base_perplexity, self.perplexity),
            ("Bits per byte", self.base_bits_per_byte, self.bits_per_byte),
            *(
                (f"{name} ({score.metric})", self.base_scores[name].value, score.value)
                for name, score in self.scores.items()
            ),
            ("CORE score", self.base_core, self.core),
        ]
        return [(what, base, tuned) for what, base, tuned in figures if tuned is not None]


def perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def bits_per_byte(nats: float, size: int) -> float | None:
    return nats / (math.log(2) * size) if size else None


def core_score(scores: dict[str, Score]) -> float | None:
    """The mean over tasks of how far accuracy lies from chance (0) towards perfect (1)."""
    centred = [
        (s.value - s.chance) / (1 - s.chance) for s in scores.values() if s.chance is not None
    ]
    return fmean(centred) if centred else None
