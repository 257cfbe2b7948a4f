"""How often something happens during training."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator

_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*(step|pass|minute|hour|%)(?:e?s)?")


@dataclass(frozen=True)
class Interval:
    """A number of steps or of seconds; with neither, never."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, every: int | str, steps_per_epoch: float, total_steps: int) -> "Interval":
        if every == "never":
            return cls()
        if every == "auto":  # a run of many epochs can overfit long before its first fifth ends
            per_epoch = max(steps_per_epoch, total_steps / 25, 100)
            return cls(steps=max(1, round(min(total_steps / 5, per_epoch))))
        amount, unit = _split(every)
        if unit in ("minute", "hour"):
            return cls(seconds=amount * (60 if unit == "minute" else 3600))
        steps_per_unit = {"step": 1, "pass": steps_per_epoch, "%": total_steps / 100}[unit]
        return cls(steps=max(1, round(amount * steps_per_unit)))

    def due(self, step: int, seconds_since_last: float) -> bool:
        if self.steps is not None:
            return step % self.steps == 0
        return self.seconds is not None and seconds_since_last >= self.seconds


def _split(every: object) -> tuple[float, str]:
    text = str(every).strip().lower()
    match = _PATTERN.fullmatch(f"{text} steps" if text.isdigit() else text)
    if not match or float(match[1]) == 0:
        raise ValueError('write a number of steps, "2 passes", "30 minutes", "10%", auto or never')
    return float(match[1]), match[2]


def _normalise(every: object) -> int | str:
    if str(every).lower() in ("never", "no", "off", "false", "0"):
        return "never"
    if every == "auto":
        return "auto"
    amount, unit = _split(every)
    return max(1, round(amount)) if unit == "step" else str(every).strip().lower()


Every = Annotated[int | str, BeforeValidator(_normalise)]
"""A setting that `Interval.parse` reads."""
