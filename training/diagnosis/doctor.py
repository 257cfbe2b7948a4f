"""Name the most important problem of a run, from its record alone."""

from . import learning, preferences, rewards, speed
from .past_run import Diagnosis, PastRun

# A spoilt model matters more than a slow run, and a cause comes before its symptoms.
_CHECKS = (
    learning.not_finite,
    learning.unstable,
    preferences.wrong_reference,
    preferences.collapsing_chosen,
    preferences.length_shortcut,
    *rewards.CHECKS,
    learning.overfitting,
    learning.forgetting,
    learning.flat,
    speed.slow_loader,
    speed.out_of_memory,
    speed.poor_scaling,
    speed.frequent_validation,
)


def diagnose(run: PastRun) -> Diagnosis | None:
    """None is a clean bill."""
    return next(filter(None, (check(run) for check in _CHECKS)), None)
