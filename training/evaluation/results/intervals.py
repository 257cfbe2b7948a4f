"""Paired comparisons: two models on the same rows, with a 95% interval for their difference.

scipy is imported where it is used, as most readers of a comparison compute none.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import ClassVar, Literal, NamedTuple

from ...disk.stored import Record
from ...display.units import number

Outcome = Literal["better", "worse", "unclear"]

MIN_INTERVAL_ROWS = 6
"""For an interval. Five rows all favour the same one of two equal models once in 16 times."""
_MIN_ROWS_TO_EXTRAPOLATE = 20  # with fewer rows, their spread is itself a guess
_UPPER, _POWER = 0.975, 0.8


class Comparison(Record):
    """`low` and `high` bound value less base, where the rows allow. Higher is better."""

    value: float
    base: float
    low: float | None
    high: float | None
    items: int

    direction: ClassVar[int] = 1

    @property
    def has_interval(self) -> bool:
        return self.low is not None and self.high is not None

    @property
    def gain(self) -> float:
        return self.direction * (self.value - self.base)

    @property
    def least_gain(self) -> float:
        return self._gains[0]

    @property
    def most_gain(self) -> float:
        return self._gains[1]

    @property
    def outcome(self) -> Outcome:
        if self.least_gain > 0:
            return "better"
        return "worse" if self.most_gain < 0 else "unclear"

    @property
    def interval(self) -> str:
        if self.low is None or self.high is None:
            return number(None)
        return f"{signed(self.low)} to {signed(self.high)}"

    def rows_needed(self) -> tuple[int, float] | None:
        """For an unclear outcome: about how many rows would show a gap four times in five, and
        that gap, which is the one seen unless it is tiny."""
        from scipy.stats import norm

        margin = self.gain - self.least_gain if self.gain > 0 else self.most_gain - self.gain
        can_tell = self.items >= _MIN_ROWS_TO_EXTRAPOLATE and 0 < margin < math.inf
        if self.outcome != "unclear" or not can_tell:
            return None
        gap = max(abs(self.gain), margin / 4)
        rows = self.items * (margin / gap * (1 + norm.ppf(_POWER) / norm.ppf(_UPPER))) ** 2
        return int(float(f"{rows:.2g}")), gap

    @property
    def _gains(self) -> tuple[float, float]:
        if self.low is None or self.high is None:
            return -math.inf, math.inf
        return (self.low, self.high) if self.direction > 0 else (-self.high, -self.low)


class LossComparison(Comparison):
    direction = -1


class LossPart(NamedTuple):
    """The summed loss on some of the held-out samples."""

    nats: float
    tokens: int
    bytes: int


def paired(
    values: Sequence[float], bases: Sequence[float], clusters: Sequence[Hashable] = ()
) -> Comparison:
    """Rows of one cluster, such as the questions on an image, may fail together. So the interval
    counts clusters, where they are given for each row."""
    gaps = [value - base for value, base in zip(values, bases, strict=True)]
    scores = {*values, *bases}
    are_shares = all(0 <= score <= 1 for score in scores)
    scale = 1 if are_shares else max(map(abs, scores))
    if len(set(clusters)) < len(clusters):
        by_cluster = defaultdict(list)
        for cluster, gap in zip(clusters, gaps, strict=True):
            by_cluster[cluster].append(gap)
        own = by_cluster.values()
        bounds = mean_interval(_linearized([*map(sum, own)], [*map(len, own)]), scale)
    else:
        bounds = _proportions_interval(gaps) if scores <= {0, 1} else mean_interval(gaps, scale)
    if bounds and are_shares:
        bounds = max(bounds[0], -1), min(bounds[1], 1)
    low, high = bounds or (None, None)
    return Comparison(value=fmean(values), base=fmean(bases), low=low, high=high, items=len(gaps))


def paired_losses(
    parts: Sequence[LossPart], bases: Sequence[LossPart], items: int, in_bits: bool = False
) -> LossComparison:
    """Nats per token, or bits per byte. Each is a ratio of sums, so longer parts count for more."""

    def ratio(parts: Sequence[LossPart]) -> tuple[float, list[float]]:
        nats = [part.nats for part in parts]
        sizes = [part.bytes * math.log(2) if in_bits else part.tokens for part in parts]
        return sum(nats) / sum(sizes), _linearized(nats, sizes)

    (value, ours), (base, theirs) = ratio(parts), ratio(bases)
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    low, high = mean_interval(gaps, scale=0) or (None, None)
    return LossComparison(value=value, base=base, low=low, high=high, items=items)


def _linearized(sums: Sequence[float], sizes: Sequence[float]) -> list[float]:
    """Values whose mean is the ratio of the two totals, and whose spread gives its error."""
    ratio, mean_size = sum(sums) / sum(sizes), fmean(sizes)
    return [ratio + (own - ratio * size) / mean_size for own, size in zip(sums, sizes, strict=True)]


def mean_interval(gaps: Sequence[float], scale: float) -> tuple[float, float] | None:
    """Student's interval, widened in two ways where it would miss too often.

    The largest gap is added once for each side, which matters when few rows differ; `scale` stands
    in when none does. And skewed gaps hide a long tail, so the end on that side moves out by
    Johnson's correction, taken half as large again because a small sample understates its skew.
    """
    from scipy import stats

    if len(gaps) < MIN_INTERVAL_ROWS or not all(map(math.isfinite, gaps)):
        return None
    largest = max(map(abs, gaps)) or scale
    padded = [*gaps, largest, -largest]
    mean, error, reach = fmean(padded), stats.sem(padded), stats.t.ppf(_UPPER, len(padded) - 1)
    skew = stats.skew(gaps) if max(gaps) - min(gaps) > 1e-6 * largest else 0
    tail = 1.5 * skew * (2 * reach**2 + 1) / (6 * math.sqrt(len(gaps)))
    low, high = mean - (reach - min(tail, 0)) * error, mean + (reach + max(tail, 0)) * error
    return float(low), float(high)


def _proportions_interval(gaps: Sequence[float]) -> tuple[float, float] | None:
    """For scores of 0 or 1: Bonett and Price's interval, which adds a win and a loss. Student's t
    and a correction for continuity keep it from a claim that McNemar's exact test would refuse."""
    from scipy import stats

    if len(gaps) < MIN_INTERVAL_ROWS:
        return None
    padded = [*gaps, 1, -1]
    margin = stats.t.ppf(_UPPER, len(padded) - 1) * stats.sem(padded) + 1 / len(padded)
    return fmean(padded) - float(margin), fmean(padded) + float(margin)


def signed(value: float) -> str:
    return f"{'−' if value < 0 else '+'}{number(abs(value))}"
