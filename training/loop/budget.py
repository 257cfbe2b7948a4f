"""The time that a run has left, and the length that keeps it inside its budget.

Both follow from the run's history and the seconds that it has spent, and from no other clock.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

from ..checkpoints.state import Resize, RunState
from ..display.units import duration
from ..records import Event, StepRecord

_RECENT_STEPS = range(4, 200)  # a quarter of those to come: steady early on, and quick at the end
_STALL, _MAX_STALLS = 3.0, 2  # a compile after a resume is not the machine's speed
_AIM = 0.97  # of the budget
_NOISE = 0.1  # of the time to come. A smaller miss may be noise, and can be corrected later
_MIN_EVIDENCE = 0.1  # of the budget, unless there are enough steps
_MIN_GAIN = 0.03  # of the budget, for steps that were cut to be taken back


@dataclass(frozen=True)
class Forecast:
    """What the dry run expected. All of it is taken to slow down as the steps do."""

    step_seconds: float
    upkeep_seconds: float  # each step's share of the validations and saves on the way
    closing_seconds: float  # the last validation and save, and the export
    later_seconds: float = 0.0  # the stages after training


@dataclass(frozen=True)
class Budget:
    seconds: float
    price: float | None = None  # an hour's, if the budget is in dollars


class RunLength:
    """`planned` is the run's length, unless a budget cuts it. Steps to `start` are inherited."""

    def __init__(
        self,
        state: RunState,
        planned: int,
        start: int = 0,
        forecast: Forecast | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.state, self.planned, self.start = state, planned, start
        self.forecast, self.budget = forecast, budget

    @property
    def total_steps(self) -> int:
        resizes = self._resizes()
        return resizes[-1].total_steps if resizes else self.planned

    def position(self, step: int) -> float:
        """Where `step` lies in the planned schedule. A resize squeezes all that is left of it."""
        since, reached, stride = 0, 0.0, 1.0
        for resize in self._resizes():
            since, reached = resize.step, reached + (resize.step - since) * stride
            stride = (self.planned - reached) / (resize.total_steps - since)
        return reached + (step - 1 - since) * stride + 1

    def seconds_left(self) -> float | None:
        """Until the last stage ends."""
        if not (self.forecast and (recent := self._recent())):
            return None
        training = self._seconds_for(self.total_steps - self.state.step, _typical_seconds(recent))
        return training + self.forecast.later_seconds

    def refit(self, spent: float) -> Resize | None:
        """A new length, if the steps to come no longer suit what is left of the budget."""
        state, budget, recent = self.state, self.budget, self._recent()
        if not (budget and self.forecast and recent):
            return None
        if len(recent) < self._window() and spent < _MIN_EVIDENCE * budget.seconds:
            return None
        seconds_for = partial(self._seconds_for, step_seconds=_typical_seconds(recent))
        left = _AIM * budget.seconds - spent - state.surcharge / (budget.price or 1) * 3600
        to_come = self.total_steps - state.step
        possible = range(1, self.planned - state.step + 1)
        fitting = max(1, bisect_right(possible, left, key=seconds_for))
        gain = seconds_for(fitting) - seconds_for(to_come)
        noise = _NOISE * (seconds_for(to_come) - seconds_for(0))
        if -noise <= gain <= max(noise, _MIN_GAIN * budget.seconds):
            return None
        return Resize(step=state.step, total_steps=state.step + fitting)

    def resize(self, resize: Resize) -> Event:
        assert self.budget
        before = self.total_steps
        self.state.resizes.append(resize)
        why = "To end inside" if resize.total_steps < before else "As there is room again in"
        message = (
            f"{why} its budget of {duration(self.budget.seconds)}, the run now ends at step "
            f"{resize.total_steps} in place of {before}. The lr schedule ends with it."
        )
        level = "warning" if len(self._resizes()) == 1 else "info"  # one alert is enough
        return Event(step=resize.step, kind="resized", message=message, level=level)

    def reprice(self, earlier_seconds: float) -> None:
        """At a resume. The hours that are spent keep the price that they had."""
        state, price = self.state, self.budget and self.budget.price
        if not price:
            state.surcharge = 0.0
        elif state.price:
            state.surcharge += (state.price - price) * earlier_seconds / 3600
        state.price = price

    def _resizes(self) -> list[Resize]:
        return [resize for resize in self.state.resizes if resize.step >= self.start]

    def _window(self) -> int:
        quarter = (self.total_steps - self.state.step) // 4
        return min(max(quarter, _RECENT_STEPS.start), _RECENT_STEPS.stop)

    def _recent(self) -> list[StepRecord]:
        last = self.state.history.steps[-self._window() :]
        return [step for step in last if step.samples and step.step > self.start]

    def _seconds_for(self, steps: int, step_seconds: float) -> float:
        forecast = self.forecast
        assert forecast
        overhead = steps * forecast.upkeep_seconds + forecast.closing_seconds
        return steps * step_seconds + overhead * step_seconds / forecast.step_seconds


def _typical_seconds(steps: list[StepRecord]) -> float:
    seconds = [step.seconds for step in steps]
    limit = _STALL * median(seconds)
    steady = [each for each in seconds if each <= limit]
    return fmean(steady if len(seconds) - len(steady) <= _MAX_STALLS else seconds)
