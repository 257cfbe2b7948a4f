"""An experiment's results, each with what changed since the one before."""

from datetime import datetime
from pathlib import Path

from fournee.training.disk.stored import Record
from fournee.training.evaluation.results.metrics import Metrics

from ...training.records import RunSummary
from ..workspace.changes import changes_between
from ..workspace.history import finished_runs
from ..workspace.layout import Layout
from ..workspace.resolved import fingerprint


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
        layout, result = run.layout, run.result
        assert result
        metrics = Metrics.read(layout.metrics) if layout.metrics.exists() else Metrics()
        lines.append(
            ResultLine(
                name=f"{name}@{number}",
                current=run.fingerprint == fingerprint(Layout(root, name)),
                finished=result.finished,
                steps=RunSummary.read(layout.summary).steps,
                loss=metrics.loss,
                tasks={metric: task.value for metric, task in metrics.tasks.items()},
                changes=changes_between(previous, layout) if previous else [],
            )
        )
        previous = layout
    return lines
