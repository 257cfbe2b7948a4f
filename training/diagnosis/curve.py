"""What a noisy loss curve says once its noise is allowed for."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from ..records import History


@dataclass(frozen=True)
class Rise:
    low: float
    high: float
    step: int  # at the high


@dataclass(frozen=True)
class Curve:
    """The finite training losses, cut into about twenty stretches."""

    steps: list[int]
    losses: list[float]
    start: float  # before training changed anything

    @classmethod
    def of(cls, history: History) -> "Curve":
        kept = [step for step in history.steps if math.isfinite(step.loss) and step.tokens]
        # One batch may be an easy one, and so may the validation data: believe the higher.
        before = [record.loss for record in history.validations if record.step == 0]
        start = max([step.loss for step in kept[:1]] + before, default=math.nan)
        return cls([step.step for step in kept], [step.loss for step in kept], start)

    @property
    def stretch(self) -> int:
        return max(3, len(self.losses) // 20)

    @property
    def noise(self) -> float:
        """The standard deviation from one batch to the next, unmoved by trends and spikes."""
        jumps = [abs(after - before) for before, after in pairwise(self.losses)]
        return 1.05 * median(jumps) if jumps else 0.0

    def around(self, step: int) -> float:
        """The mean loss of the stretch that ends at `step`."""
        upto = [loss for at, loss in zip(self.steps, self.losses, strict=True) if at <= step]
        return fmean(upto[-self.stretch :]) if upto else self.start

    def lasting_rise(self) -> Rise | None:
        """The largest climb of a stretch above an earlier one, if chance does not explain it."""
        width, low, rises = self.stretch, self.start, []
        for first in range(0, len(self.losses) - width + 1, width // 3):
            level = median(self.losses[first : first + width])
            rises.append(Rise(low, level, self.steps[first + width // 2]))
            low = min(low, level)
        least = max(0.5, 6 * self.noise / math.sqrt(width))
        # The start may be one batch's loss, which is noisier than a stretch's.
        real = [
            rise
            for rise in rises
            if rise.high - rise.low > max(least, rise.low / 5)
            and (rise.low < self.start or rise.high - rise.low > 4 * self.noise)
        ]
        return max(real, key=lambda rise: rise.high - rise.low, default=None)

    def spikes(self) -> list[Rise]:
        """Single steps far above the ten before them, and above where the run started."""
        least, found = max(1.0, 8 * self.noise), []
        for index, loss in enumerate(self.losses[1:], 1):
            usual = median(self.losses[max(0, index - 10) : index])
            if loss > max(usual + least, self.start):
                found.append(Rise(usual, loss, self.steps[index]))
        return found
