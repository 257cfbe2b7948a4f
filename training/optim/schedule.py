"""The learning rate and the batch's growth, as pure functions of the run so far."""

import math
from statistics import fmean

from ..checkpoints.state import RunState
from ..recipe import Recipe, span_of
from ..records import ValidationRecord
from ..settings.train import GrowthSettings


def lr_factor(
    recipe: Recipe, step: float, total_steps: int, validations: list[ValidationRecord]
) -> float:
    """The share of the peak learning rate that `step` uses."""
    start, warmup, horizon = span_of(recipe, total_steps)
    step, horizon = step - start, horizon - start
    if step <= warmup:
        return max(0, step - 1 if recipe.warmup_from_zero else step) / warmup
    final = recipe.final_lr / recipe.lr if recipe.lr else 0.0
    if recipe.schedule == "plateau":
        return max(final, 0.5 ** _plateaus(validations, recipe.patience))
    # Progress is taken at the start of the step, so that no step is spent at a rate of zero.
    left = max(0.0, 1 - (step - 1 - warmup) / max(1, horizon - warmup))
    shape = {
        "constant": 1.0,
        "linear": left,
        "polynomial": left**recipe.power,
        "cosine": (1 - math.cos(math.pi * left)) / 2,
        "flat-decay": min(1.0, left / recipe.decay_share),
    }[recipe.schedule or "cosine"]
    return final + (1 - final) * shape


def _plateaus(validations: list[ValidationRecord], patience: int) -> int:
    best, waited, plateaus = math.inf, 0, 0
    for validation in validations:
        waited = 0 if validation.loss < best else waited + 1
        best = min(best, validation.loss)
        if waited == patience:
            plateaus, waited = plateaus + 1, 0
    return plateaus


def batch_should_double(growth: GrowthSettings | None, state: RunState, batch_size: int) -> bool:
    """Whether the loss has reached a plateau since the batch last doubled."""
    if not (growth and growth.on_plateau and batch_size < growth.max_batch_size):
        return False
    steps, reach = state.history.steps, growth.window * (growth.lookback + 1)
    if len(steps) < max(reach, max(state.doublings, default=0) + growth.patience):
        return False
    earlier = [step.loss for step in steps[-reach:][: growth.window] if step.applied]
    recent = [step.loss for step in steps[-growth.window :] if step.applied]
    return bool(earlier and recent) and fmean(recent) > fmean(earlier) * (1 - growth.min_gain)
