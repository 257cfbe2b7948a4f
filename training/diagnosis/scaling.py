"""Fit a scaling law: loss = floor + scale * FLOPs ** -exponent."""

import math
from collections.abc import Sequence
from statistics import fmean, linear_regression

from ..disk.stored import Record

_FLOORS_TRIED = 1000


class ScalingLaw(Record):
    floor: float  # the irreducible loss
    scale: float
    exponent: float
    error: float = 0.0  # the root mean square of the residuals

    def at(self, flops: float) -> float:
        return self.floor + self.scale * flops**-self.exponent

    def __str__(self) -> str:
        floor = f"{self.floor:.3g} + " if self.floor else ""
        return f"{floor}{self.scale:.3g} × FLOPs^{-self.exponent:.3g}"


def fit_law(points: Sequence[tuple[float, float]]) -> ScalingLaw | None:
    """Fit (FLOPs, loss) pairs. Three would fit any floor exactly, so it takes four to have one."""
    points = [(flops, loss) for flops, loss in points if flops > 0 and 0 < loss < math.inf]
    distinct = len({flops for flops, _ in points})
    if distinct < 2:
        return None
    lowest = min(loss for _, loss in points)
    floors = [lowest * n / _FLOORS_TRIED for n in range(_FLOORS_TRIED if distinct > 3 else 1)]
    laws = filter(None, (_fit_above(floor, points) for floor in floors))
    return min(laws, key=lambda law: law.error, default=None)


def _fit_above(floor: float, points: Sequence[tuple[float, float]]) -> ScalingLaw | None:
    line = linear_regression(
        [math.log(flops) for flops, _ in points], [math.log(loss - floor) for _, loss in points]
    )
    try:
        law = ScalingLaw(floor=floor, scale=math.exp(line.intercept), exponent=-line.slope)
        error = math.sqrt(fmean((law.at(flops) - loss) ** 2 for flops, loss in points))
    except OverflowError:  # runs of nearly equal compute make the line all but vertical
        return None
    return law.model_copy(update={"error": error})
