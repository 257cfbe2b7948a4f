"""Paired comparisons: two models on the same rows, with a 95% interval for their difference."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import ClassVar, Literal, NamedTuple

from ..stored import Record
from ..units import number

Outcome = Literal["better", "worse", "unclear"]

_Z = NormalDist().inv_cdf(0.975)
_Z_POWER = NormalDist().inv_cdf(0.8)  # enough rows show a real gap four times in five


class Comparison(Record):
    """`low` and `high` bound value less base. Higher is better."""

    value: float
    base: float
    low: float
    high: float
    items: int

    direction: ClassVar[int] = 1

    @property
    def gain(self) -> float:
        return self.direction * (self.value - self.base)

    @property
    def least_gain(self) -> float:
        return min(self.direction * self.low, self.direction * self.high)

    @property
    def outcome(self) -> Outcome:
        if self.least_gain > 0:
            return "better"
        return "worse" if self.low > 0 or self.high < 0 else "unclear"

    @property
    def interval(self) -> str:
        return f"{signed(self.low)} to {signed(self.high)}"

    def rows_needed(self) -> tuple[int, float] | None:
        """About how many rows would settle a gap, and that gap: the one seen, unless it is tiny."""
        margin = (self.high - self.low) / 2
        gap = max(abs(self.value - self.base), margin / 4)
        if not 0 < margin < math.inf:
            return None
        rows = self.items * (margin / gap * (_Z + _Z_POWER) / _Z) ** 2
        return int(float(f"{rows + 1:.2g}")), gap


class LossComparison(Comparison):
    direction = -1


class LossPart(NamedTuple):
    """The summed loss on some of the held-out samples."""

    nats: float
    tokens: int
    bytes: int


def paired(values: Sequence[float], bases: Sequence[float]) -> Comparison:
    gaps = [value - base for value, base in zip(values, bases, strict=True)]
    scores = [*values, *bases]
    are_shares = all(0 <= score <= 1 for score in scores)
    low, high = mean_interval(gaps, scale=1 if are_shares else max(map(abs, scores)))
    if are_shares:
        low, high = max(low, -1), min(high, 1)
    return Comparison(value=fmean(values), base=fmean(bases), low=low, high=high, items=len(gaps))


def paired_losses(
    parts: Sequence[LossPart], bases: Sequence[LossPart], items: int, in_bits: bool = False
) -> LossComparison:
    """Nats a token, or bits a byte. Each is a ratio of sums, so longer parts count for more."""

    def ratio(parts: Sequence[LossPart]) -> tuple[float, list[float]]:
        sizes = [part.bytes * math.log(2) if in_bits else part.tokens for part in parts]
        whole, usual = sum(part.nats for part in parts) / sum(sizes), fmean(sizes)
        pulls = (
            (part.nats - whole * size) / usual for part, size in zip(parts, sizes, strict=True)
        )
        return whole, [whole + pull for pull in pulls]

    (value, ours), (base, theirs) = ratio(parts), ratio(bases)
    low, high = mean_interval([a - b for a, b in zip(ours, theirs, strict=True)], scale=0)
    return LossComparison(value=value, base=base, low=low, high=high, items=items)


def mean_interval(gaps: Sequence[float], scale: float) -> tuple[float, float]:
    """Student's interval, widened in two ways where it would miss too often.

    The largest gap is added once for each side, which matters when few rows differ. For scores of
    0 or 1 that is Bonett and Price's adjustment; `scale` stands in when no row differs. And skewed
    gaps hide a long tail, so the end on that side moves out by Johnson's correction,
    taken half as large again because a small sample understates its skew.
    """
    if not all(map(math.isfinite, gaps)):
        return math.nan, math.nan
    largest = max(map(abs, gaps)) or scale
    padded = [*gaps, largest, -largest]
    mean, freedom = fmean(padded), len(padded) - 1
    error = math.hypot(*(gap - mean for gap in padded)) / math.sqrt(freedom * len(padded))
    reach = _student(freedom)
    tail = 1.5 * _skewness(gaps) * (2 * reach**2 + 1) / (6 * math.sqrt(len(gaps)))
    return mean - (reach - min(tail, 0)) * error, mean + (reach + max(tail, 0)) * error


def _skewness(values: Sequence[float]) -> float:
    mean = fmean(values)
    spread = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values))
    return fmean(((value - mean) / spread) ** 3 for value in values) if spread > 1e-12 else 0.0


def signed(value: float) -> str:
    return f"{'−' if value < 0 else '+'}{number(abs(value))}"


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, by Fisher's expansion: within 1% from 2 degrees on."""
    terms = (_Z, 2.37227, 2.82250, 2.55585, 1.58953)
    return sum(term / freedom**power for power, term in enumerate(terms))
