"""An extension starts with the last checkpoint of the run that it extends."""

import logging
import shutil
from pathlib import Path

from ...training.checkpoints import folder as disk
from ...training.errors import UserError
from ...training.recipe import Recipe, span_of
from ..workspace.job import Job
from ..workspace.results.store import has_trained_model

log = logging.getLogger(__name__)


def inherit(job: Job, run_folder: Path) -> None:
    """Copy it in with the best one, unless the run has come that far. Hold the run's lock."""
    if not (after := job.settings.train.after):
        return
    if any(disk.step_of(path) >= after.step for path in disk.list_checkpoints(run_folder)):
        return
    if has_trained_model(job.layout):
        return
    everyones = job.layout.checkpoints.parent
    copies = everyones.glob(f"*/{after.run}/step-{after.step}")
    if not (last := next((path for path in copies if not disk.find_damage(path)), None)):
        raise UserError(
            f"This run resumes from checkpoints/*/{after.run}/step-{after.step}, which is missing "
            "or damaged. If a bucket has it, give the `fournee extend` command again."
        )
    disk.clear_temporaries(run_folder)
    if (rehearsal := last.with_name("rehearsal.json")).exists():  # it spares a second dry run
        shutil.copyfile(rehearsal, run_folder / rehearsal.name)
    best = last.with_name(f"step-{disk.Manifest.of(last).best_step}")
    if best != last and best.is_dir() and not disk.find_damage(best):
        disk.copy_in(best, run_folder)
    disk.copy_in(last, run_folder)


def refuse_nothing_added(recipe: Recipe, steps: int) -> None:
    if steps <= recipe.start:
        raise UserError(
            f"The run that is extended has {recipe.start} steps, and the new length comes to "
            f"{steps}. A length counts from the start of that run: give a greater one."
        )


def tell_schedule(recipe: Recipe, steps: int) -> None:
    if not recipe.start:
        return
    start, warmup, horizon = span_of(recipe, steps)
    if start:
        rise = f"rises to {recipe.lr:g} in {warmup} steps" if warmup else f"starts at {recipe.lr:g}"
        rate = (
            f"begins a new {recipe.schedule} schedule: it {rise}, and ends at {recipe.final_lr:g}"
        )
    else:
        end = f", which ends at step {horizon}" if recipe.horizon else ""
        rate = f"continues along its {recipe.schedule} schedule{end}"
    log.info(
        "Steps %d to %d are added, with the optimizer's state and the place in the data kept. The "
        "rate %s.",
        *(recipe.start + 1, steps, rate),
    )
