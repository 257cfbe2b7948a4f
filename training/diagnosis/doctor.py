"""Name the most important problem of a run, from its record alone."""

from ..records import History, Method, Placement, Profile, RunSummary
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
    history: History, summary: RunSummary | Profile | None, settings: Experiment, name: str
) -> Diagnosis | None:
    """None is a clean bill. A run that did not finish has its profile in place of a summary,
    and one that failed in its dry run has neither."""
    if not history.steps:
        return None
    method = summary.method if summary else _likely_method(history, settings)
    case = Case(name, settings, history, method)
    return next(filter(None, (check(case) for check in _CHECKS)), None)


def _likely_method(history: History, settings: Experiment) -> Method:
    first = history.steps[0]
    parameters = round(first.flops / max(1, first.tokens) / 6)  # six FLOPs a parameter and token
    return Method(
        placement=Placement(),
        precision=settings.train.precision,
        fast_path=settings.hardware.fast_path,
        attention="unknown",
        micro_batch_tokens=first.tokens,
        parameters=parameters,
        trainable_parameters=parameters,
        peak_flops=None,
    )
