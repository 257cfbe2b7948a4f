"""Name the most important problem of a run, from its record alone."""

from ..records import History, Rehearsal, RunSummary
from ..settings.experiment import Experiment
from . import learning, speed
from .case import Case, Diagnosis

# A spoilt model matters more than a slow run, and a cause comes before its symptoms.
_CHECKS = (
    learning.not_finite,
    learning.unstable,
    learning.overfitting,
    learning.flat,
    speed.slow_loader,
    speed.out_of_memory,
    speed.poor_scaling,
    speed.frequent_validation,
)


def diagnose(
    history: History, summary: RunSummary | Rehearsal, settings: Experiment, name: str
) -> Diagnosis | None:
    """None is a clean bill. A run that did not finish has its rehearsal in place of a summary."""
    if not history.steps:
        return None
    case = Case(name, settings, history, summary.method)
    return next(filter(None, (check(case) for check in _CHECKS)), None)
