"""Name the most important problem of a run, from its record alone."""

from . import gate_failures, learning, preferences, rewards, speed
from .past_run import Diagnosis, PastRun

# A damaged model matters more than a slow run, and a cause comes before its symptoms.
_CHECKS = (
    learning.not_finite,
    gate_failures.not_finite,
    learning.unstable,
    preferences.wrong_reference,
    preferences.collapsing_chosen,
    preferences.length_shortcut,
    *rewards.CHECKS,
    learning.overfitting,
    gate_failures.undertrained,
    gate_failures.broken_answers,
    gate_failures.worse_than_base,
    learning.forgetting,
    learning.flat,
    gate_failures.failed_tests,
    gate_failures.not_learnt,
    gate_failures.unfit_file,
    gate_failures.unmeasured,
    speed.slow_loader,
    speed.out_of_memory,
    speed.poor_scaling,
    speed.frequent_validation,
)


def diagnose(run: PastRun) -> Diagnosis | None:
    """The first problem found, or None for a healthy run. A run that failed a gate has one."""
    return next(filter(None, (check(run) for check in _CHECKS)), None)
