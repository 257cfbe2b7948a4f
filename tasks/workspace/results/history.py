"""Earlier runs, looked up in the store: `fournee history`, and NAME@K."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ....training.errors import UserError
from ..layout import Layout
from ..resolved import data_key, load_job
from .outputs import Outputs
from .runs import SETTINGS, StoredRun, record_current_run, stored_runs
from .store import MANIFEST


@dataclass(frozen=True)
class _StoredLayout(Layout):
    """A layout with some of its paths in the store."""

    paths: Mapping[str, Path] = field(compare=False)

    def __post_init__(self) -> None:
        vars(self).update(self.paths)


def layout_of(run: StoredRun) -> Layout:
    """Whatever reads an experiment's results can read this run's through it."""
    layout, record = run.experiment, run.record

    def last_used(stage: str) -> Path:
        fetched = (path for path in run.folder.glob(f"{stage}-*/") if len([*path.iterdir()]) > 1)
        stored = (folder for folder in fetched if (folder / MANIFEST).exists())
        return max(
            stored, key=lambda path: (path / MANIFEST).stat().st_mtime_ns, default=run.folder
        )

    def data(stage: str) -> Path:
        return layout.shared_data / data_key(stage, record.identities, record.parent_export)

    folders = {
        "rows": data("download"),
        "tokens": data("tokenize"),
        **dict.fromkeys(("model", "summary", "history"), run.summary.parent),
        **dict.fromkeys(("metrics", "answers"), last_used("evaluate")),
        "generations": last_used("generate"),
    }
    paths = {name: folder / getattr(layout, name).name for name, folder in folders.items()}
    return _StoredLayout(layout.root, layout.name, paths | {"settings": run.folder / SETTINGS})


def finished_runs(root: Path, name: str) -> dict[int, StoredRun]:
    """By their numbers."""
    layout = load_job(root, name).layout
    outputs = Outputs(layout)
    with suppress(OSError):  # a read-only workspace can still be looked at
        for stage in ("train", "evaluate"):  # a new clone has yet to store them
            if (manifest := outputs.manifest(stage)) and not outputs.store.find(manifest.key):
                outputs.adopt(stage)
        record_current_run(layout)
    numbered = {done.number: run for run in stored_runs(layout) if (done := run.completion)}
    return dict(sorted(numbered.items()))


def locate(root: Path, named: str) -> Layout:
    """Where the results of `NAME` or `NAME@K` are."""
    name, at, number = named.partition("@")
    if not at:
        return load_job(root, name).layout
    runs = {str(number): run for number, run in finished_runs(root, name).items()}
    if number not in runs:
        has = ", ".join(f"{name}@{number}" for number in runs) or "no finished run"
        raise UserError(f"There is no {named}. `fournee history {name}` lists {has}.")
    return layout_of(runs[number])
