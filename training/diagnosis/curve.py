"""Detect trends and spikes in a noisy loss curve."""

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
    """The finite training losses, smoothed over windows of about a twentieth of the run."""

    steps: list[int]
    losses: list[float]
    start: float  # before training changed anything

    @classmethod
    def of(cls, history: History) -> "Curve":
        kept = [step for step in history.steps if math.isfinite(step.loss) and step.tokens]
        # One batch may be an easy one, and so may the validation data: take the higher.
        before = [record.loss for record in history.validations if record.step == 0]
        start = max([step.loss for step in kept[:1]] + before, default=math.nan)
        return cls([step.step for step in kept], [step.loss for step in kept], start)

    @property
    def window(self) -> int:
        return max(3, len(self.losses) // 20)

    @property
    def noise(self) -> float:
        """The standard deviation from one batch to the next, robust to trends and spikes."""
        differences = [abs(after - before) for before, after in pairwise(self.losses)]
        return 1.05 * median(differences) if differences else 0.0

    def around(self, step: int) -> float:
        """The mean loss of the window that ends at `step`."""
        upto = [loss for at, loss in zip(self.steps, self.losses, strict=True) if at <= step]
        return fmean(upto[-self.window :]) if upto else self.start

    def sustained_rise(self) -> Rise | None:
        """The largest rise of a window above an earlier one, if noise does not explain it."""
        width, low, rises = self.window, self.start, []
        for first in range(0, len(self.losses) - width + 1, width // 3):
            level = median(self.losses[first : first + width])
            rises.append(Rise(low, level, self.steps[first + width // 2]))
            low = min(low, level)
        threshold = max(0.5, 6 * self.noise / math.sqrt(width))
        # The start may be one batch's loss, which is noisier than a window's.
        significant = [
            rise
            for rise in rises
            if rise.high - rise.low > max(threshold, rise.low / 5)
            and (rise.low < self.start or rise.high - rise.low > 4 * self.noise)
        ]
        return max(significant, key=lambda rise: rise.high - rise.low, default=None)

    def spikes(self) -> list[Rise]:
        """Single steps far above the ten before them, and above where the run started."""
        threshold, found = max(1.0, 8 * self.noise), []
        for index, loss in enumerate(self.losses[1:], 1):
            baseline = median(self.losses[max(0, index - 10) : index])
            if loss > max(baseline + threshold, self.start):
                found.append(Rise(baseline, loss, self.steps[index]))
        return found
