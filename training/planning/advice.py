"""Warnings about a plan: settings that are likely to waste the money that it will cost."""

import math
from collections.abc import Iterator

from ..display.units import duration, money
from ..recipe import Recipe
from ..records import Method, Profile
from ..settings.experiment import Experiment
from .lr_search import typical_lr_range
from .timeline import Timeline, settled

OVERHEAD_SHARE = 0.1  # validation, or saving, that takes more of a run than this is a problem
_MIN_SAVING_SECONDS = 10


def warnings_for(settings: Experiment, profile: Profile, run: Timeline) -> list[str]:
    train = settled(settings, profile)
    return [
        *profile.method.fallbacks,
        *_flat_rewards(profile),
        *_overheads(settings, profile, run),
        *_repetition(settings, profile, run),
        *_learning_rate(settings, train, profile.method),
        *_stability(train, profile.method),
        *_schedule(train, run.steps),
        *_cost_risks(settings, profile.method, run),
    ]


def cheap_validation_interval(
    steps: int, other_seconds: float, seconds_per_validation: float
) -> int | None:
    """The shortest round interval at which validation stays within its share of the run.

    None when the two validations at the start and at the end are already too many.
    """
    allowed = int(other_seconds * OVERHEAD_SHARE / (1 - OVERHEAD_SHARE) / seconds_per_validation)
    if allowed < 2:
        return None
    shortest = math.ceil(steps / (allowed - 1))
    unit = 10 ** max(0, len(str(shortest)) - 2) * (5 if shortest >= 10 else 1)
    return math.ceil(shortest / unit) * unit


def _flat_rewards(profile: Profile) -> Iterator[str]:
    if all(step.figures.get("flat_group_share") == 1 for step in profile.steps):
        yield (
            "In the dry run no group's rewards differed, so nothing was learnt. Check the reward "
            "on the model's real answers, give partial credit, or raise "
            "train.sampling.max_new_tokens."
        )


def _overheads(settings: Experiment, profile: Profile, run: Timeline) -> Iterator[str]:
    share = run.validation_seconds / run.seconds
    if share > OVERHEAD_SHARE:
        # Fewer validations also mean fewer saves of a new best, so saving is not counted on.
        other = run.training_seconds + run.overhead_seconds
        interval = cheap_validation_interval(run.steps, other, profile.validation_seconds)
        remedy = (
            f"validation.every: {interval} keeps it under {OVERHEAD_SHARE:.0%}."
            if interval
            else "No interval is enough in so short a run: lower validation.tokens."
        )
        yield (
            f"Validation takes {share:.0%} of the run ({run.validations} times "
            f"{duration(profile.validation_seconds)}). {remedy}"
        )
    share = run.saving_seconds / run.seconds
    if share > OVERHEAD_SHARE and run.saves > 2 and run.saving_seconds > _MIN_SAVING_SECONDS:
        yield (
            f"Saving takes {share:.0%} of the run ({run.saves} times "
            f"{duration(profile.save_seconds)}). Lengthen checkpoint.every (now "
            f"{settings.checkpoint.every}), or validation.every, since a new best is saved too."
        )


def _repetition(settings: Experiment, profile: Profile, run: Timeline) -> Iterator[str]:
    epochs, model = run.samples / profile.samples, settings.model
    by_design = not (settings.train.has_length or model.from_scratch)
    if epochs <= 1 and settings.train.word_dropout:
        yield "train.word_dropout starts with the second pass, and this run has none. Lengthen it."
    if epochs < 1.05:
        return
    if by_design and run.validations and settings.train.export == "best":
        return  # the default length expects it
    if epochs > 4:
        effect = "Past about 4 passes a model mostly memorises: add data, or shorten the run."
    elif model.from_scratch:
        effect = "Fresh text would teach more."
    else:
        effect = "Watch the validation loss for overfitting."
    yield f"The data repeats: the run makes {epochs:,.1f} passes over it. {effect}"


def _learning_rate(settings: Experiment, train: Recipe, method: Method) -> Iterator[str]:
    low, high = typical_lr_range(train, settings.model, method.parameters)
    if low <= train.lr <= high:
        return
    usual = f"runs of this kind usually take {low:g} to {high:g}"
    if settings.train.lr is None:
        yield (
            f"No learning rate was given, and the default of {train.lr:g} does not suit this "
            f"model: {usual}. Set train.lr: {math.sqrt(low * high):.0e}."
        )
    else:
        yield f"train.lr is {train.lr:g}; {usual}."


def _stability(train: Recipe, method: Method) -> Iterator[str]:
    if not train.clip:
        yield "train.clip is 0, so one bad batch can undo the run; 1.0 is usual."
    if method.precision == "fp16":
        yield "fp16 overflows easily; bf16 is the usual choice on a GPU that has it."
    if method.precision == "fp32" and method.placement.device != "cpu":
        yield "fp32 leaves a GPU's tensor cores idle; train.precision: auto is much faster."
    if method.precision.endswith("16") and method.placement.device == "cpu":
        yield f"{method.precision} is slower than fp32 on most CPUs; set train.precision: auto."


def _schedule(train: Recipe, steps: int) -> Iterator[str]:
    horizon = train.horizon or steps
    warmup = train.warmup * horizon if train.warmup < 1 else train.warmup
    if warmup > steps / 2:
        yield (
            f"Warm-up takes {warmup:,.0f} steps of a run of {steps:,}; up to a tenth is usual. "
            "Set train.warmup: 0.03."
        )
    if horizon > steps and (train.hours or train.dollars):
        yield f"train.horizon is past the budget's {steps:,} steps, so the LR will not decay."
    if train.growth and train.growth.on_plateau:
        yield (
            "The forecast is for a batch that never grows. Each doubling on a plateau about "
            "doubles the time of the steps after it; cost.cap bounds the bill."
        )


def _cost_risks(settings: Experiment, method: Method, run: Timeline) -> Iterator[str]:
    if run.saves <= 1 and run.seconds > 3600:
        yield f"Nothing is saved for {duration(run.seconds)}: set checkpoint.every."
    if not method.fast_path and method.padded_because:
        yield f"Samples are padded, not packed, which is slower: {method.padded_because}"
    cap, cost = settings.cost.cap, settings.cost.dollars(run.seconds)
    if cap and cost > cap:
        yield f"The cost exceeds cost.cap ({money(cap)}), so the run will be refused."
    elif cap and cost > 0.9 * cap and not settings.train.dollars:
        yield f"The cost is close to cost.cap ({money(cap)}), which may stop the run early."
