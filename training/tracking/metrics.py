"""The logged metrics, and the user's alert thresholds on them."""

import math
from collections.abc import Iterator
from statistics import fmean

from ..records import StepRecord, ValidationRecord
from ..settings.tracking import AlertSettings
from .messages import Alert


def summarise(steps: list[StepRecord], peak_flops: float | None) -> dict[str, float]:
    """One point for the steps since the last one. A NaN among them shows as NaN."""
    seconds = sum(step.seconds for step in steps) or math.inf
    tried = [step for step in steps if step.tokens] or steps  # a rollback skips some
    values = {
        "loss": fmean(step.loss for step in tried),
        "lr": steps[-1].lr,
        "grad_norm": fmean(step.grad_norm for step in tried),
        "passes": steps[-1].passes,
        "tokens_per_second": sum(step.tokens for step in steps) / seconds,
        "memory_gib": steps[-1].memory_bytes / 2**30,
        "data_wait": sum(step.wait_seconds for step in steps) / seconds,
    }
    for key in {key for step in tried for key in step.figures}:
        values[key] = fmean(step.figures[key] for step in tried if key in step.figures)
    if peak_flops:
        values["mfu"] = sum(step.flops for step in steps) / seconds / peak_flops
    return values


def validation_values(record: ValidationRecord) -> dict[str, float]:
    measured = {"loss": record.loss} | record.figures
    return {f"validation_{key}": value for key, value in measured.items()}


class Thresholds:
    """Alerts when a metric crosses a threshold, and not again until it has come back."""

    def __init__(self, rules: list[AlertSettings]) -> None:
        self._rules = rules
        self._crossed: set[AlertSettings] = set()

    def check(self, step: int, values: dict[str, float]) -> Iterator[Alert]:
        for rule in self._rules:
            if rule.metric not in values:
                continue
            breach = _breach(rule, values[rule.metric])
            if breach is None:
                self._crossed.discard(rule)
            elif rule not in self._crossed:
                self._crossed.add(rule)
                text = f"{rule.metric} is {values[rule.metric]:.4g} at step {step}."
                yield Alert(step=step, title=f"{rule.metric} {breach}", text=text, level="warning")


def _breach(rule: AlertSettings, value: float) -> str | None:
    if rule.above is not None and not value <= rule.above:  # NaN counts as above
        return f"above {rule.above:g}"
    if rule.below is not None and value < rule.below:
        return f"below {rule.below:g}"
    return None
