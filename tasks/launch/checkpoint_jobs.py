"""Evaluates each new checkpoint in a Slurm job of its own, while training continues."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from ...training.checkpoints.folder import list_checkpoints
from ...training.disk.files import link_or_copy
from ...training.errors import TransientError, UserError
from ...training.settings.slurm import SlurmSettings
from ..logs import log_to_console
from ..runs.past_runs import run_folder
from ..workspace.job import Job
from .slurm import submit

log = logging.getLogger(__name__)

Evaluate = Callable[[Job, Path], object]


class CheckpointJobs:
    def __init__(self, job: Job, slurm: SlurmSettings, evaluate: Evaluate) -> None:
        self._job, self._folder, self._evaluate = job, run_folder(job.layout), evaluate
        self._seen = set(list_checkpoints(self._folder))
        self._slurm = slurm.for_one_device()

    def submit_new(self) -> None:
        """A checkpoint that cannot be submitted is skipped: training matters more."""
        layout = self._job.layout
        for checkpoint in list_checkpoints(self._folder):
            if checkpoint in self._seen:
                continue
            self._seen.add(checkpoint)
            # The job may wait in the queue until long after the checkpoint is pruned.
            kept = layout.state / "slurm" / "to-evaluate" / self._folder.name / checkpoint.name
            try:
                shutil.rmtree(kept, ignore_errors=True)
                shutil.copytree(checkpoint, kept, copy_function=link_or_copy)
                purpose = f"evaluate-{checkpoint.name}"
                submit(layout, purpose, self._slurm, 1, _evaluate, self._evaluate, self._job, kept)
            except (OSError, TransientError, UserError) as error:
                shutil.rmtree(kept, ignore_errors=True)
                log.warning("%s will not be evaluated. %s", checkpoint.name, error)


def _evaluate(evaluate: Evaluate, job: Job, checkpoint: Path) -> None:
    log_to_console()
    try:
        evaluate(job, checkpoint)
    except Exception:
        shutil.rmtree(checkpoint)
        raise
    shutil.rmtree(checkpoint)  # not in a `finally`: a requeue exits, and needs it again
