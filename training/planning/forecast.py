"""Turn a profile into a plan, fit a run to its budget, and refuse one that is unaffordable."""

import math
from bisect import bisect_right

from ..display.units import duration, money, size
from ..errors import UserError
from ..records import Profile
from ..settings.experiment import Experiment
from .advice import warnings_for
from .bill import conversion_disk_bytes
from .plan import Plan
from .timeline import StepCost, Timeline, timeline

# The middle of "within a tenth of the budget, and never over it".
BUDGET_SHARE = 0.95
# Relative change in a machine's throughput after the dry run, however many steps were timed.
_THROUGHPUT_DRIFT = 0.1
_MAX_STEPS = 10**9
_MAX_TIMING_SECONDS = 30
_HISTORY_BYTES_PER_STEP = 300  # in each checkpoint, and in the journal


def forecast(settings: Experiment, profile: Profile, steps: int) -> Plan:
    run = timeline(settings, profile, steps)
    margin = min(0.9, math.hypot(_THROUGHPUT_DRIFT, 2 * StepCost.fit(profile.steps).error))
    low, high = run.seconds * (1 - margin), run.seconds * (1 + margin)
    passes = run.samples / profile.samples
    peak = profile.method.peak_flops
    return Plan(
        seconds=run.seconds,
        peak_memory_bytes=profile.peak_memory_bytes,
        disk_bytes=_disk_bytes(settings, profile, run),
        dollars=settings.cost.dollars(run.seconds),
        seconds_range=(low, high),
        dollars_range=(settings.cost.dollars(low), settings.cost.dollars(high)),
        steps=steps,
        passes=passes,
        tokens=round(passes * profile.tokens),
        tokens_per_second=passes * profile.tokens / run.training_seconds,
        mfu=run.flops / run.training_seconds / peak if peak else None,
        training_seconds=run.training_seconds,
        validation_seconds=run.validation_seconds,
        saving_seconds=run.saving_seconds,
        overhead_seconds=run.overhead_seconds,
        validations=run.validations,
        saves=run.saves,
        method=profile.method,
        inference=profile.inference,
        export_bytes=profile.export_bytes,
        host_memory_bytes=profile.host_memory_bytes,
        warnings=warnings_for(settings, profile, run),
    )


def steps_within_budget(settings: Experiment, profile: Profile) -> int:
    """The most steps that end inside `train.hours` or `train.dollars`, with room for error."""
    key, budget = (
        "train.hours" if settings.train.hours else "train.dollars",
        budget_seconds(settings),
    )

    def seconds(steps: int) -> float:
        return timeline(settings, profile, steps).seconds

    steps = bisect_right(range(1, _MAX_STEPS), budget * BUDGET_SHARE, key=seconds)
    if steps == 0:
        raise UserError(
            f"{key} allows {duration(budget)}, but loading the model, one step, validation and "
            f"saving already take {duration(seconds(1))}. Raise {key}."
        )
    return steps


def timing_seconds(settings: Experiment) -> float:
    """The minimum time for which a dry run measures steps. A budget is only as exact as that."""
    return min(budget_seconds(settings) / 10, _MAX_TIMING_SECONDS)


def refuse_if_unaffordable(
    plan: Plan,
    settings: Experiment,
    free_disk_bytes: int,
    spent_seconds: float = 0.0,
    search_seconds: float = 0.0,
) -> None:
    """`search_seconds` is for the learning-rate trials that are still to come."""
    cost, seconds = settings.cost, spent_seconds + search_seconds + plan.total_seconds
    if cost.cap is not None and cost.dollars(seconds) > cost.cap:
        others = spent_seconds + search_seconds + plan.later_seconds
        for_training = cost.cap - cost.dollars(others)
        within = math.floor(100 * for_training) / 100
        shorter = f", or set train.dollars: {within:g} for the longest run within it"
        raise UserError(
            f"The whole run is forecast to cost {money(cost.dollars(seconds))} "
            f"({duration(seconds)} at {money(cost.per_hour)} an hour, of which "
            f"{duration(spent_seconds)} is spent), and cost.cap is {money(cost.cap)}. Raise the "
            f"cap{shorter if within > 0 else ''}."
        )
    if (needed := plan.disk_bytes + conversion_disk_bytes(plan, settings)) > free_disk_bytes:
        raise UserError(
            f"Checkpoints and the export need {size(needed)} of disk, and the workspace "
            f"has {size(free_disk_bytes)} free. Free some space, or lower checkpoint.keep "
            f"(now {settings.checkpoint.keep})."
        )


def budget_seconds(settings: Experiment) -> float:
    """The run's time budget, or 0 for a run of a fixed length."""
    train = settings.train
    return 3600 * (train.dollars / settings.cost.per_hour if train.dollars else train.hours or 0)


def _disk_bytes(settings: Experiment, profile: Profile, run: Timeline) -> int:
    """Peak disk: the kept checkpoints, an older best one, and the next checkpoint or the export."""
    best = bool(run.validations) and settings.train.export == "best"
    history = run.steps * _HISTORY_BYTES_PER_STEP
    saves, each = run.saves + 1, profile.checkpoint_bytes + history  # the dry run saves too
    kept = min(saves, settings.checkpoint.keep + best)
    copies = run.saves if settings.tracking.artifacts else 0
    last = max(each if saves > kept else 0, profile.export_bytes)
    return (kept + copies) * each + last + history
