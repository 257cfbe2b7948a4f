"""With no checkpoints, a run's folder keeps its export, so that a finished run is never repeated.

DVC deletes a stage's outputs before it runs it, which it does again after a kill or a rename. The
files are hard links where the disk allows, and then take no more room.
"""

import logging
import os
import shutil
from pathlib import Path

from ...training.checkpoints.folder import FileEntry, Manifest, find_damage, put_aside, seal
from ..workspace.layout import Layout

log = logging.getLogger(__name__)


def kept_export(run_folder: Path) -> Path:
    """Laid out as the train stage's outputs are."""
    return run_folder / "export"


def keep(draft: Path, step: int) -> None:
    paths = sorted(path for path in draft.rglob("*") if path.is_file())
    files = {str(path.relative_to(draft)): FileEntry.of(path) for path in paths}
    seal(draft, Manifest(step=step, files=files))
    kept = kept_export(draft.parent)
    if kept.exists():  # the run was taken up again from a named checkpoint
        log.info("The run's earlier export is now %s.", put_aside(kept))
    draft.rename(kept)


def keep_files(files: dict[str, Path], run_folder: Path, step: int) -> None:
    """Give a run's folder its export from elsewhere. The keys are paths under `outputs/NAME`."""
    draft = run_folder / ".draft-export"
    shutil.rmtree(draft, ignore_errors=True)
    for name, path in files.items():
        _link(path, draft / name)
    keep(draft, step)


def restore(run_folder: Path, layout: Layout) -> bool:
    """Give the train stage its outputs, if the run's folder has them intact."""
    kept = kept_export(run_folder)
    if not kept.exists():
        return False
    if damage := find_damage(kept):
        log.warning("The run's export is damaged (%s). It is now %s.", damage, put_aside(kept))
        return False
    for name in Manifest.of(kept).files:
        _link(kept / name, layout.outputs / name)
    return True


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
