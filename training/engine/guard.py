"""Tells a bad step from a good one, and decides which steps a rollback leaves out."""

import math
from statistics import median

from ..checkpoints.state import RunState
from ..errors import DivergedError
from ..records import StepRecord
from ..settings.train import RepairSettings

_RECENT_STEPS = 50
_FEWEST_STEPS = 5  # the median of fewer says nothing


def is_bad(record: StepRecord, state: RunState, repair: RepairSettings) -> bool:
    """Judged against the steps before the current run of bad ones."""
    if not record.applied:
        return True
    end = len(state.history.steps) - state.bad_steps
    before = state.history.steps[max(0, end - _RECENT_STEPS) : end]
    losses = [step.loss for step in before if step.applied]
    if len(losses) < _FEWEST_STEPS:
        return False
    return record.loss > max(median(losses) * repair.spike, median(losses) + 1)


def offending_steps(state: RunState, repair: RepairSettings) -> range:
    """The bad steps and the one before them, whose update may be what did the harm."""
    steps = range(max(1, state.step - state.bad_steps), state.step + 1)
    if state.rollbacks >= repair.rollbacks:
        raise divergence(state, f"repair.rollbacks ({repair.rollbacks}) is used up")
    return steps


def divergence(state: RunState, why_final: str) -> DivergedError:
    loss = state.history.steps[-1].loss
    symptom = f"spiked to {loss:.3g}" if math.isfinite(loss) else "was not finite"
    return DivergedError(
        f"Training diverged at step {state.step}: the loss {symptom} for {state.bad_steps} steps "
        f"in a row, and {why_final}. The last good checkpoint is kept. Divide train.lr by 10, "
        "lengthen train.warmup, or use bf16 in place of fp16."
    )
