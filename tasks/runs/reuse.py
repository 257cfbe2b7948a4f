"""Before a stage runs: find the work that is already done, or say why training starts anew."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...training.checkpoints.folder import list_checkpoints, run_lock, step_of
from ...training.disk.files import set_aside
from ...training.errors import UserError
from ...training.records import RunSummary
from ..config.params import Params
from ..workspace.identity.changes import changes_between
from ..workspace.identity.matching import choose_run
from ..workspace.layout import Layout, former_experiments
from ..workspace.resolved import ParentExport, Resolved, TrainingData, write_if_changed
from ..workspace.results.outputs import Outputs
from ..workspace.results.runs import (
    COMPLETION,
    SETTINGS,
    StoredRun,
    begun_runs,
    record_current_run,
    stored_runs,
)
from ..workspace.results.store import MANIFEST, link
from ..workspace.table import DATA_STAGES
from .storage import fetch_files

log = logging.getLogger(__name__)

TRAINING_STAGES = ("dry_run", "train")


def reuse_result(layout: Layout, stage: str, force: bool = False) -> bool:
    """Give the stage its outputs if its result exists. If not, clear the way for it to run."""
    if stage in TRAINING_STAGES:
        begin_run(layout)
    outputs, resolved = Outputs(layout), Resolved.read(layout.settings)
    storage = resolved.settings.get("storage")
    fetch = partial(fetch_files, layout, storage, stage) if storage else None
    if stage in DATA_STAGES and not resolved.run.data and not outputs.is_intact(stage):
        # The stage links what another experiment prepared, but checks and describes it anew.
        outputs.store.retrieve(outputs.key(stage), fetch)
    elif not force and (outputs.is_intact(stage) or outputs.restore(stage, fetch)):
        return True
    outputs.clear(stage)
    run = StoredRun(layout, resolved.run)
    is_lost = run.completion and not (storage or _saved_steps(run.checkpoints))
    if stage == "train" and is_lost and not force:  # a bucket may yet have checkpoints
        log.warning(
            "%s has finished training before, but neither a checkpoint nor an intact model is "
            "left, so it starts from step 0.",
            layout.name,
        )
    return False


def settle_run(layout: Layout) -> Resolved:
    """Choose the run again, now that the parent's export and the tokens may be known."""
    resolved, names = Resolved.read(layout.settings), [layout, *former_names(layout)]
    parent_export, edition = ParentExport.of(layout).content, resolved.run.edition
    run = choose_run(
        names, resolved.experiment, lambda _: resolved.identities, parent_export, edition
    )
    write_if_changed(resolved := resolved.model_copy(update={"run": run}), layout.settings)
    take_over_renamed_run(layout, run.fingerprint)
    return resolved


def begin_run(layout: Layout) -> None:
    """From here on, the run keeps its fingerprint and its edition."""
    resolved = settle_run(layout)
    if not (resolved.run.data or _saved_steps(layout.checkpoints / resolved.run.fingerprint)):
        _explain_new_run(layout, resolved)
    data = TrainingData.at(layout.tokens) or resolved.run.data
    run = resolved.run.model_copy(update={"data": data})
    write_if_changed(resolved.model_copy(update={"run": run}), layout.settings)
    record_current_run(layout)


def former_names(layout: Layout) -> list[Layout]:
    try:
        return former_experiments(layout, Params.read(layout.root).names)
    except UserError:  # params.yaml is being edited
        return []


def take_over_renamed_run(layout: Layout, fingerprint: str) -> None:
    """An experiment that params.yaml no longer has, and that had this same run, was renamed."""
    for old in former_names(layout):
        if any(run.fingerprint == fingerprint for run in begun_runs(old)):
            Outputs(old).secure()
            _take_over_results(old.runs / fingerprint, layout.runs / fingerprint)
        source, target = old.checkpoints / fingerprint, layout.checkpoints / fingerprint
        if (steps := _saved_steps(source)) > _saved_steps(target):
            with run_lock(source):
                if target.exists():
                    log.info("%s is now %s.", target, set_aside(target, layout.aside))
                _move(source, target)
            log.info("%s takes over the %d steps that it made as %s.", layout.name, steps, old.name)


def _take_over_results(source: Path, target: Path) -> None:
    """By hard links, so the old name keeps its history until it is removed."""
    records = (path for path in source.glob("*.json") if path.name != COMPLETION)
    files = [*records, *filter(Path.is_file, source.glob("train/**/*"))]
    has_result = (target / "train" / MANIFEST).exists()
    for path in sorted(files, key=lambda path: path.name == MANIFEST):
        copy = target / path.relative_to(source)
        if not copy.exists() and (path.parent == source or not has_result):
            link(path, copy)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except OSError:  # it is on another disk, where it was put for a reason
        target.symlink_to(source.resolve())


def _saved_steps(checkpoints: Path) -> int:
    return max(map(step_of, list_checkpoints(checkpoints)), default=0)


def _trained_steps(run: StoredRun) -> int:
    with suppress(OSError, ValueError):
        return RunSummary.read(run.summary).steps
    return _saved_steps(run.checkpoints)


def _explain_new_run(layout: Layout, resolved: Resolved) -> None:
    for earlier in stored_runs(layout):
        if (steps := _trained_steps(earlier)) and (earlier.folder / SETTINGS).exists():
            changes = changes_between(Resolved.read(earlier.folder / SETTINGS), resolved)
            kept = f" Their checkpoints stay in {earlier.checkpoints.relative_to(layout.root)}."
            log.warning(
                "%s starts from step 0, without its %d earlier steps, because %s. Undoing that "
                "brings them back.%s",
                *(layout.name, steps, ", and ".join(changes), kept * earlier.checkpoints.exists()),
            )
            return
