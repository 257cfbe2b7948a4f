"""What an experiment's training has left in the workspace, finished or not."""

from pathlib import Path

from ...training.diagnosis.past_run import PastRun
from ...training.errors import UserError
from ...training.evaluation.generation.results import Generations
from ...training.evaluation.results.answers import Answers
from ...training.evaluation.results.metrics import Metrics
from ...training.loop.journal import read_journal
from ...training.records import History, Profile, RunSummary
from ..evaluation.results import export_digest
from ..workspace.bookkeeping.marks import mark_of
from ..workspace.layout import Layout
from ..workspace.resolved import fingerprint, job_at
from ..workspace.results.history import locate


def run_folder(layout: Layout) -> Path:
    return layout.checkpoints / fingerprint(layout)


def read_run(root: Path, name: str) -> PastRun:
    """`name` is an experiment's, or NAME@K for one of its earlier runs."""
    job = job_at(locate(root, name))
    layout = job.layout
    folder = run_folder(layout)
    live = read_journal(folder)
    if layout.summary.is_file() and layout.history.is_file():
        history = History.read(layout.history)
        # Outputs outlive a change of settings, until the new run reaches its train stage.
        if not live.steps or _same_run(live, history):
            metrics = _metrics(layout)
            return PastRun(
                name,
                job.settings,
                history,
                RunSummary.read(layout.summary),
                metrics,
                mark_of(layout),
                read_answers(layout),
                metrics and _generations(layout, metrics),
            )
    if not live.steps:
        raise UserError(
            f"{name} has no training to look at yet. `fournee status` shows how far it came, and "
            f"`fournee run {name}` resumes it."
        )
    profile = Profile.cached(folder / "rehearsal.json")
    return PastRun(name, job.settings, live, profile, mark=mark_of(layout))


def read_answers(layout: Layout) -> Answers | None:
    return Answers.read(layout.answers) if _metrics(layout) and layout.answers.is_file() else None


def _metrics(layout: Layout) -> Metrics | None:
    """None also for those of an earlier model, which stay until the evaluate stage runs again."""
    if not layout.metrics.is_file():
        return None
    metrics = Metrics.read(layout.metrics)
    return None if layout.model.is_dir() and metrics.export != export_digest(layout) else metrics


def _generations(layout: Layout, metrics: Metrics) -> Generations | None:
    found = Generations.read(layout.generations) if layout.generations.is_file() else None
    return found if found and found.export == metrics.export else None


def _same_run(live: History, finished: History) -> bool:
    def ends(history: History) -> list[tuple[int, str]]:
        return [(s.step, f"{s.loss} {s.lr}") for s in history.steps[:1] + history.steps[-1:]]

    return ends(live) == ends(finished)
