"""Name the most important problem of a run, from its record alone."""

from . import held_back, learning, preferences, rewards, speed
from .past_run import Diagnosis, PastRun

# A damaged model matters more than a slow run, and a cause comes before its symptoms.
_CHECKS = (
    learning.not_finite,
    held_back.not_finite,
    learning.unstable,
    preferences.wrong_reference,
    preferences.collapsing_chosen,
    preferences.length_shortcut,
    *rewards.CHECKS,
    learning.overfitting,
    held_back.undertrained,
    held_back.broken_answers,
    held_back.worse_than_base,
    learning.forgetting,
    learning.flat,
    held_back.failed_tests,
    held_back.not_learnt,
    held_back.unfit_file,
    held_back.unmeasured,
    speed.slow_loader,
    speed.out_of_memory,
    speed.poor_scaling,
    speed.frequent_validation,
)


def diagnose(run: PastRun) -> Diagnosis | None:
    """The first problem found, or None for a healthy run. A run that failed a gate has one."""
    return next(filter(None, (check(run) for check in _CHECKS)), None)
