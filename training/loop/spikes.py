"""Detects loss spikes and non-finite steps, and decides which steps a rollback skips."""

import math
from statistics import median

from ..checkpoints.state import RunState
from ..errors import DivergedError
from ..settings.train import RepairSettings

_RECENT_STEPS = 50
_MIN_STEPS = 5  # the median of fewer says nothing


def count_bad_step(state: RunState, repair: RepairSettings) -> None:
    """Count the last step if it is bad, compared with the steps before the current bad ones."""
    steps = state.history.steps
    end = len(steps) - 1 - state.bad_steps
    losses = [step.loss for step in steps[max(0, end - _RECENT_STEPS) : end] if step.applied]
    typical = median(losses) if len(losses) >= _MIN_STEPS else math.inf
    bad = not steps[-1].applied or steps[-1].loss > max(typical * repair.spike, typical + 1)
    state.bad_steps = state.bad_steps + 1 if bad else 0


def has_diverged(state: RunState, repair: RepairSettings, total_steps: int) -> bool:
    if state.step == total_steps and not any(step.applied for step in state.history.steps):
        raise divergence(state, "no step at all could be applied")
    return state.bad_steps >= repair.patience


def offending_steps(state: RunState, repair: RepairSettings) -> range:
    """The bad steps and the one before them, whose update may be what did the harm."""
    if state.rollbacks >= repair.rollbacks:
        raise divergence(state, f"repair.rollbacks ({repair.rollbacks}) is used up")
    return range(max(1, state.step - state.bad_steps), state.step + 1)


def divergence(state: RunState, why_final: str) -> DivergedError:
    loss = state.history.steps[-1].loss
    symptom = f"spiked to {loss:.3g}" if math.isfinite(loss) else "was not finite"
    return DivergedError(
        f"Training diverged at step {state.step}: the loss {symptom} for {state.bad_steps} steps "
        f"in a row, and {why_final}. The last good checkpoint is kept. Divide train.lr by 10, "
        "lengthen train.warmup, or use bf16 in place of fp16."
    )
