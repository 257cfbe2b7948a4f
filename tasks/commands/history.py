"""An experiment's results, each with what changed since the one before."""

from datetime import datetime
from pathlib import Path

from ...training.disk.stored import Record
from ...training.evaluation.results.metrics import Metrics
from ...training.records import RunSummary
from ..workspace.identity.changes import changes_between
from ..workspace.layout import Layout
from ..workspace.resolved import Resolved, fingerprint
from ..workspace.results.history import finished_runs, layout_of


class ResultLine(Record):
    name: str  # NAME@K
    current: bool
    finished: datetime
    steps: int
    loss: float | None  # held out; None if the model was never evaluated
    tasks: dict[str, float]  # each task metric's held-out score
    changes: list[str]


def result_lines(root: Path, name: str) -> list[ResultLine]:
    lines, previous = [], None
    for number, run in finished_runs(root, name).items():
        layout, completion = layout_of(run), run.completion
        assert completion
        resolved = Resolved.read(layout.settings)
        metrics = Metrics.read(layout.metrics) if layout.metrics.exists() else Metrics()
        lines.append(
            ResultLine(
                name=f"{name}@{number}",
                current=run.record.fingerprint == fingerprint(Layout(root, name)),
                finished=completion.finished,
                steps=RunSummary.read(layout.summary).steps,
                loss=metrics.loss,
                tasks={metric: task.value for metric, task in metrics.tasks.items()},
                changes=changes_between(previous, resolved) if previous else [],
            )
        )
        previous = resolved
    return lines
