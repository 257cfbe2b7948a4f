"""Faults of releases 0.1 and 0.2 that have since been fixed, and which of them affected a run.

Such a run is kept as it is, so its user is told.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ....training.errors import UserError
from ....training.settings.data import USUAL_LENGTH
from ....training.user_code import source_of
from ..inputs.code import sources_by_stage
from ..job import Job
from ..layout import Layout
from ..resolved import Resolved, current_run, job_at

if TYPE_CHECKING:
    from ....training.data.summary import DataSummary


def known_faults(layout: Layout) -> list[str]:
    """A sentence for each one that affected the experiment's training."""
    if current_run(layout).edition > 2:
        return []
    job, faults = job_at(layout), []
    for check in _CHECKS:
        with suppress(OSError, ValueError, UserError):  # what would tell is not on this machine
            faults += filter(None, [check(job)])
    return faults


def faults_notice(layout: Layout) -> str | None:
    if not (faults := known_faults(layout)):
        return None
    name = layout.name
    return (
        f"{name} was trained by an earlier release, with a fault that has since been fixed. "
        f"{' '.join(faults)} The run is kept as it is. To train it anew beside the old one: "
        f"`fournee run {name} --name {name[:74]}-anew`."
    )


def _summary(job: Job) -> "DataSummary":
    from ....training.data.summary import DataSummary

    return DataSummary.read(job.layout.tokens / "summary.json")


def _misread_columns(job: Job) -> str | None:
    from ....training.data.misreadings import read_differently

    return read_differently(job.settings.data, _summary(job))


def _cut_answers(job: Job) -> str | None:
    summary = _summary(job)
    rows = sum(split.rows for split in summary.splits.values())
    by_default = summary.truncated and summary.max_length == USUAL_LENGTH
    if not (by_default or 2 * summary.truncated > rows):
        return None
    return (
        f"{summary.truncated:,} of its {rows:,} rows were cut at {summary.max_length:,} tokens, so "
        "the model may not have learnt to stop."
    )


def _unwatched_code(job: Job) -> str | None:
    code = Resolved.read(job.layout.settings).code
    sources = sources_by_stage(job.settings)["train"]
    files = {file: None for one in sources for file in list(code[one])[one.endswith(".py") :]}
    return f"An edit of {', '.join(files)} would have gone unnoticed." if files else None


def _dropped_router_loss(job: Job) -> str | None:
    if not (job.settings.train.rewards or job.settings.train.teacher):
        return None
    has_router = b"auxiliary router loss" in job.layout.plan.read_bytes()
    return "The router's auxiliary loss was left out." if has_router else None


def _dropped_rejected_answers(job: Job) -> str | None:
    from ....training.data.store import TokenStore

    if not source_of(objective := job.settings.train.objective or ""):
        return None
    if TokenStore(job.layout.tokens / "train").learn_from not in ("pairs", "labels"):
        return None
    return f"{objective} was given only the chosen or good answers."


_CHECKS: tuple[Callable[[Job], str | None], ...] = (
    _misread_columns,
    _cut_answers,
    _unwatched_code,
    _dropped_router_loss,
    _dropped_rejected_answers,
)
"""Each is asked at every launch of such a run, so it is quick and imports no torch."""
