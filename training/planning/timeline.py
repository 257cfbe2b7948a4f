"""Extrapolate a profile's timings to a whole run."""

import math
from dataclasses import dataclass
from statistics import fmean, linear_regression, median, stdev

from ..batching.order import order_of
from ..recipe import Recipe, recipe_of
from ..records import Profile, StepRecord
from ..settings.experiment import Experiment
from ..settings.interval import Interval

_STALL_FACTOR = 3.0  # a step this many times slower than the median was a late compile or a hiccup
_MAX_STALLS = 2  # more than this are typical of the machine, and will recur
_DASHBOARD_SECONDS = 1.0  # what importing its client takes


@dataclass(frozen=True)
class StepCost:
    """A step's time as a fixed part (the optimizer, mostly) and a part that grows with its work."""

    fixed_seconds: float
    seconds_per_flop: float
    error: float  # the standard error of the mean step, as a share of it

    @classmethod
    def fit(cls, steps: list[StepRecord]) -> "StepCost":
        steps = _without_stalls(steps)
        flops, seconds = [step.flops for step in steps], [step.seconds for step in steps]
        slope = fmean(seconds) / (fmean(flops) or math.inf)
        if len(steps) > 3 and len(set(flops)) > 1:
            # Noise may tilt the line either way, but neither part of the time can be negative.
            slope = min(max(linear_regression(flops, seconds).slope, 0.0), slope)
        fixed = fmean(seconds) - slope * fmean(flops)
        residuals = [step.seconds - fixed - slope * step.flops for step in steps]
        spread = stdev(residuals) / fmean(seconds) if len(steps) > 1 else 0.25
        return cls(fixed, slope, spread / math.sqrt(len(steps)))


@dataclass(frozen=True)
class Timeline:
    """A whole run of `steps`."""

    steps: int
    samples: int
    flops: float
    validations: int
    saves: int
    training_seconds: float
    validation_seconds: float
    saving_seconds: float
    overhead_seconds: float

    @property
    def seconds(self) -> float:
        parts = (self.validation_seconds, self.saving_seconds, self.overhead_seconds)
        return self.training_seconds + sum(parts)


def timeline(settings: Experiment, profile: Profile, steps: int) -> Timeline:
    train = settled(settings, profile)
    cost = StepCost.fit(profile.steps)
    samples = order_of(train, profile.samples).samples_until(steps)
    flops = profile.flops * samples / profile.samples
    training = steps * cost.fixed_seconds + flops * cost.seconds_per_flop
    logging = steps * profile.between_seconds + _dashboard_seconds(settings, profile)

    steps_per_epoch = profile.samples / train.batch_size
    validating = Interval.parse(settings.validation.every, steps_per_epoch, steps)
    saving = Interval.parse(settings.checkpoint.every, steps_per_epoch, steps)
    # One is made before the first step and one after the last.
    validates = profile.validation_seconds > 0 and validating != Interval()
    validations = 2 + _times_within(validating, steps, training) if validates else 0
    validation = validations * profile.validation_seconds
    saves = (saving != Interval()) + _times_within(saving, steps, training + validation)
    if validates and train.export == "best":
        saves += _saves_for_a_new_best(validating, saving, steps, training)
    reference = profile.reference_seconds * min(1, samples / profile.samples)
    return Timeline(
        steps=steps,
        samples=samples,
        flops=flops,
        validations=validations,
        saves=saves,
        training_seconds=training,
        validation_seconds=validation,
        saving_seconds=saves * profile.save_seconds,
        overhead_seconds=profile.startup_seconds + reference + logging + profile.export_seconds,
    )


def settled(settings: Experiment, profile: Profile) -> Recipe:
    return recipe_of(settings, profile.method, profile.tokens / profile.samples)


def _dashboard_seconds(settings: Experiment, profile: Profile) -> float:
    """The dry run starts no dashboard. On a CPU, one takes training's own cores as it starts."""
    dashboards = settings.tracking.trackio + (settings.tracking.wandb != "off")
    return dashboards * _DASHBOARD_SECONDS if profile.method.placement.device == "cpu" else 0.0


def _times_within(interval: Interval, steps: int, seconds: float) -> int:
    """How often the interval falls due before the last step."""
    if interval.steps:
        return (steps - 1) // interval.steps
    return min(steps - 1, int(seconds / interval.seconds)) if interval.seconds else 0


def _saves_for_a_new_best(
    validating: Interval, saving: Interval, steps: int, seconds: float
) -> int:
    """In a healthy run each validation is a new best, and some fall on a step that saves anyway."""
    bests = _times_within(validating, steps, seconds)
    if validating.steps and saving.steps:
        return bests - (steps - 1) // math.lcm(validating.steps, saving.steps)
    return bests


def _without_stalls(steps: list[StepRecord]) -> list[StepRecord]:
    median_seconds = median(step.seconds for step in steps)
    median_flops = median(step.flops for step in steps) or 1
    steady = [
        s
        for s in steps
        if s.seconds <= _STALL_FACTOR * median_seconds * max(1, s.flops / median_flops)
    ]
    return steady if len(steps) - len(steady) <= _MAX_STALLS else steps
