"""Experiments with the same data settings prepare it, and keep it on disk, once."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from ....training.errors import UserError
from ....training.system.locks import file_lock, try_file_lock
from ..inputs.watching import unchanged_inputs
from ..layout import Layout, experiments_in
from ..resolved import ParentExport, data_key, last_resolved
from ..table import DATA_STAGES
from .outputs import Outputs
from .runs import stored_runs
from .store import StageResult, files_at, link

log = logging.getLogger(__name__)


def build_once(layout: Layout, stage: str, output: Path, build: Callable[[Path], object]) -> None:
    """Link `output` from the store, where `build` fills it if need be.

    After a kill, `build` is handed its folder as it left it.
    """
    outputs = Outputs(layout)
    store, key = outputs.store, outputs.key(stage)
    waiting = "Waiting for another run that is preparing the same data."
    with file_lock(store.folder(f"{key}.building"), waiting):
        if result := store.retrieve(key):
            log.info("Reusing the data that an earlier run prepared.")
        else:
            partial = store.folder(f"{key}.partial")
            files = _build(layout, stage, partial / output.name, build)
            store.replace(result := StageResult(key=key, files=store.digests(files)), files)
            shutil.rmtree(partial)
        shutil.rmtree(output, ignore_errors=True)
        for name, path in store.files(result).items():
            link(path, output.parent / name)


def _build(
    layout: Layout, stage: str, folder: Path, build: Callable[[Path], object]
) -> dict[str, Path]:
    def discard() -> None:
        shutil.rmtree(folder.parent, ignore_errors=True)

    if any(path.stat().st_nlink > 1 for path in files_at(folder).values()):
        discard()  # it was finished, and killed while it was being stored
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with unchanged_inputs(layout, stage, undo=discard):
            build(folder)
    except UserError:  # its remedy changes the key, so nothing would resume from here
        discard()
        raise
    return files_at(folder)


def delete_unused_data(layout: Layout) -> None:
    """Delete the prepared data that no experiment in the workspace, and no run of one, needs."""
    wanted = set()
    for experiment in experiments_in(layout.root):
        users = [
            (run.record.identities, run.record.parent_export) for run in stored_runs(experiment)
        ]
        if (resolved := last_resolved(experiment)) and resolved.identities:
            users.append((resolved.identities, ParentExport.of(experiment).content))
        wanted |= {data_key(stage, *user) for stage in DATA_STAGES for user in users}
    for folder in layout.shared_data.glob("*/"):
        if folder.stem not in wanted:
            with try_file_lock(folder.with_suffix(".building")) as is_free:
                if is_free:
                    shutil.rmtree(folder, ignore_errors=True)
