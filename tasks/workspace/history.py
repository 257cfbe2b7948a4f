"""An experiment's runs: one for each set of settings that gives other weights.

Each is kept as a workspace in small, with its settings and its results but no model, so whatever
reads an experiment's results reads an earlier run's as well.
"""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fournee.training.disk.files import write_atomically
from fournee.training.disk.stored import StoredRecord
from fournee.training.system.locks import file_lock

from ...training.errors import UserError
from .layout import Layout
from .outputs import Outputs
from .resolved import fingerprint, load_job
from .table import STAGES


class Result(StoredRecord):
    number: int  # the K of NAME@K; the first run to finish has 1
    finished: datetime
    files: dict[str, str]  # the train stage's outputs, by which DVC's cache may still have them


@dataclass(frozen=True)
class KeptRun:
    layout: Layout

    @property
    def fingerprint(self) -> str:
        return self.layout.root.name

    @property
    def result(self) -> Result | None:
        """None until it has finished training."""
        path = self.layout.root / "result.json"
        return Result.read(path) if path.exists() else None


def keep_run(layout: Layout) -> None:
    """Record the run of the identities as they are written now, if it has begun to train."""
    try:
        run = KeptRun(Layout(layout.runs / fingerprint(layout), layout.name))
    except (FileNotFoundError, ValueError):
        return
    outputs, results = Outputs(layout), {}
    if outputs.is_current("train"):
        results = dict.fromkeys((layout.summary, layout.history), "train")
    if outputs.is_current("evaluate"):
        results |= dict.fromkeys((layout.metrics, layout.answers), "evaluate")
    intact = [path for path, stage in results.items() if outputs.holds_as_written(stage, path)]
    is_finished = {layout.summary, layout.history} <= set(intact)
    if not (is_finished or (layout.checkpoints / run.fingerprint).exists()):
        return
    with file_lock(layout.lock("history")):
        has_news = is_finished and _copy(intact, layout, run)
        if has_news or not run.layout.settings.exists():
            described = [*map(layout.identity, STAGES), layout.origin, layout.settings]
            _copy(list(filter(Path.exists, described)), layout, run)
        if is_finished and (has_news or not run.result):
            files = outputs.recorded("train")
            Result(
                number=run.result.number if run.result else 1 + max(_results(layout), default=0),
                finished=datetime.fromtimestamp(layout.summary.stat().st_mtime, UTC),
                files={str(path.relative_to(layout.outputs)): md5 for path, md5 in files.items()},
            ).write(run.layout.root / "result.json")
        os.utime(run.layout.root)


def kept_runs(layout: Layout) -> list[KeptRun]:
    """The one that was last in use comes last."""
    folders = sorted(layout.runs.glob("*/"), key=lambda folder: folder.stat().st_mtime_ns)
    runs = [KeptRun(Layout(folder, layout.name)) for folder in folders]
    return [run for run in runs if run.layout.settings.exists()]


def finished_runs(root: Path, name: str) -> dict[int, KeptRun]:
    """By their numbers, with the present run if it is finished."""
    layout = load_job(root, name).layout
    keep_run(layout)
    return _results(layout)


def locate(root: Path, named: str) -> Layout:
    """Where the results of `NAME` or `NAME@K` lie."""
    name, at, number = named.partition("@")
    if not at:
        return Layout(root, name)
    runs = {str(number): run for number, run in finished_runs(root, name).items()}
    if number not in runs:
        has = ", ".join(f"{name}@{number}" for number in runs) or "no finished run"
        raise UserError(f"There is no {named}. `fournee history {name}` lists {has}.")
    return runs[number].layout


def _results(layout: Layout) -> dict[int, KeptRun]:
    numbered = {result.number: run for run in kept_runs(layout) if (result := run.result)}
    return dict(sorted(numbered.items()))


def _copy(paths: list[Path], layout: Layout, run: KeptRun) -> bool:
    """Returns whether the run's record lacked any of it."""
    has_news = False
    for path in paths:
        copy, content = run.layout.root / path.relative_to(layout.root), path.read_bytes()
        if not copy.exists() or copy.read_bytes() != content:
            write_atomically(copy, content)
            has_news = True
    return has_news
