"""Before training starts: take over what an earlier name left, or say why it starts from step 0."""

import logging
from contextlib import suppress
from pathlib import Path

from fournee.training.disk.files import set_aside, write_atomically

from ...training.checkpoints.folder import Manifest, holding_run, list_checkpoints, step_of
from ...training.errors import UserError
from ...training.records import RunSummary
from ..config.params import Params
from ..workspace.changes import changes_between
from ..workspace.history import KeptRun, keep_run, kept_runs
from ..workspace.job import Job
from ..workspace.layout import Layout, former_experiments
from ..workspace.outputs import Outputs
from ..workspace.resolved import fingerprint
from .kept_export import keep_files, kept_export

log = logging.getLogger(__name__)


def account_for_earlier_work(job: Job, stage: str) -> None:
    layout, run = job.layout, fingerprint(job.layout)
    folder, former = layout.checkpoints / run, _former_names(layout)
    for other in former:
        keep_run(other)
        _take_over(other, layout, run)
    if job.resume:
        return
    finished = [
        earlier
        for name in (layout, *former)
        for earlier in kept_runs(name)
        if earlier.fingerprint == run and earlier.result
    ]
    if stage == "train" or not _saved_steps(folder):
        for earlier in finished:
            _recover_export(earlier, layout)
    if _saved_steps(folder):
        return
    if not finished:
        _say_once(_change_notice(layout, run), layout, stage)
    elif stage == "train" and not job.settings.storage:  # a bucket may yet have checkpoints
        log.warning(
            "%s has made these %d steps before, but neither a checkpoint nor an intact model is "
            "left, so it starts from step 0.",
            *(finished[0].layout.name, _trained_steps(layout, finished[0])),
        )


def _say_once(notice: str | None, layout: Layout, stage: str) -> None:
    """The train stage does not repeat what the dry run has just said."""
    said = layout.state / "notice.txt"
    if notice and not (stage == "train" and said.exists() and said.read_text("utf-8") == notice):
        log.warning("%s", notice)
    write_atomically(said, notice if notice and stage != "train" else "")


def _former_names(layout: Layout) -> list[Layout]:
    try:
        return former_experiments(layout, Params.read(layout.root).names)
    except UserError:  # params.yaml is being edited
        return []


def _take_over(old: Layout, new: Layout, run: str) -> None:
    """An experiment that params.yaml no longer has, and that had this same run, was renamed."""
    source, target = old.checkpoints / run, new.checkpoints / run
    for record in old.state.glob(f"*-{run}.json"):  # its length, and what it has cost
        if not (new.state / record.name).exists():
            write_atomically(new.state / record.name, record.read_bytes())
    if (steps := _saved_steps(source)) > _saved_steps(target):
        with holding_run(source):
            if target.exists():
                log.info("%s is now %s.", target, set_aside(target, new.aside))
            _move(source, target)
        log.info("%s takes over the %d steps that it made as %s.", new.name, steps, old.name)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except OSError:  # it is on another disk, where it was put for a reason
        target.symlink_to(source.resolve())


def _recover_export(run: KeptRun, layout: Layout) -> None:
    """DVC finds a result only under its own name, and with its parent under the same name too."""
    folder = layout.checkpoints / run.fingerprint
    if kept_export(folder).exists() or not run.result:
        return
    files = Outputs(layout).intact_in_cache(run.result.files)
    if files and any(name.startswith(f"{layout.model.name}/") for name in files):
        with holding_run(folder):
            keep_files(files, folder, _trained_steps(layout, run))


def _saved_steps(folder: Path) -> int:
    steps = [step_of(checkpoint) for checkpoint in list_checkpoints(folder)]
    with suppress(FileNotFoundError, ValueError):
        steps.append(Manifest.of(kept_export(folder)).step)
    return max(steps, default=0)


def _trained_steps(layout: Layout, run: KeptRun) -> int:
    if run.result:
        return RunSummary.read(run.layout.summary).steps
    return _saved_steps(layout.checkpoints / run.fingerprint)


def _change_notice(layout: Layout, run: str) -> str | None:
    for earlier in reversed(kept_runs(layout)):
        if earlier.fingerprint == run or not (steps := _trained_steps(layout, earlier)):
            continue
        folder = layout.checkpoints / earlier.fingerprint
        kept = f" Their checkpoints stay in {folder.relative_to(layout.root)}."
        return (
            f"{layout.name} starts from step 0, without its {steps} earlier steps, because "
            f"{', and '.join(changes_between(earlier.layout, layout))}. "
            f"Undoing that brings them back.{kept if folder.exists() else ''}"
        )
    return None
