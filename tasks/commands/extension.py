"""The settings that turn a finished experiment into a longer one."""

import json
from collections.abc import Sequence

from ...training.checkpoints.folder import checkpoint_path, find_damage, run_lock
from ...training.errors import UserError
from ...training.records import RunSummary
from ...training.settings.experiment import Experiment
from ...training.settings.train import EXTENDABLE, LENGTHS
from ..config.params import Params
from ..runs.mirror import restore
from ..runs.past_runs import run_folder
from ..runs.training import Length, setup_of
from ..workspace.identity.changes import shaping_settings
from ..workspace.job import Job


def extension_of(job: Job, overrides: Sequence[str]) -> list[str]:
    """`overrides`, with those that tie the new experiment to the end of `job`, which is trained."""
    layout, params = job.layout, Params.read(job.layout.root)
    wanted = params.load(layout.name, overrides)
    _refuse_other_changes(layout.name, params.load(layout.name), wanted)
    summary = RunSummary.read(layout.summary)
    _require_checkpoint(job, summary.steps)

    after = {"run": run_folder(layout).name, "step": summary.steps, "passes": summary.passes}
    planned = Length.read(layout.length).steps
    ties: dict[str, object] = {
        "train.after": after,
        # The same rows, so that the best step is chosen among the old and the new ones alike.
        "validation.tokens": setup_of(job).validation_tokens(planned),
    }
    if summary.method.replay:  # by default it would end with a new lr
        ties["train.replay"] = summary.method.replay
    own_repo = ["push.repo=null"] if job.settings.push.repo else []  # unless the user names one
    return [*own_repo, *overrides, *(f"{key}={json.dumps(value)}" for key, value in ties.items())]


def _refuse_other_changes(name: str, before: Experiment, wanted: Experiment) -> None:
    old, new = shaping_settings(before), shaping_settings(wanted)
    changed = {key for key in old | new if old.get(key) != new.get(key)}
    if others := sorted(changed - EXTENDABLE):
        raise UserError(
            f"An extension can change the length and the lr schedule, but not {others[0]}. To "
            f"continue with other settings, start an experiment with model.experiment: {name}."
        )
    if not changed & {f"train.{key}" for key in LENGTHS}:
        raise UserError(
            "Give the new length, counted from the start of the run, as in "
            f"`fournee extend {name} --set train.steps=N`."
        )


def _require_checkpoint(job: Job, step: int) -> None:
    folder = run_folder(job.layout)
    last = checkpoint_path(folder, step)
    if job.settings.storage and find_damage(last):
        with run_lock(folder):
            restore(folder, job.settings.storage)
    if damage := find_damage(last):
        why = f"is damaged ({damage})" if last.exists() else "was deleted or never saved"
        raise UserError(
            f"The optimizer's state is in the run's last checkpoint, and {last} {why}. To continue "
            f"from the export, start an experiment with model.experiment: {job.layout.name}."
        )
